"""Spans and metrics, through the OpenTelemetry API alone. With no SDK, none of this runs."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from opentelemetry import context, metrics, propagate, trace
from opentelemetry.trace import Link, Span, SpanContext, SpanKind, StatusCode

from unibus._codec import wire
from unibus._telemetry import conventions as names
from unibus._telemetry.instruments import instruments_for
from unibus._util.logs import traceback_of
from unibus._util.text import describe_error, printable, withheld
from unibus.driver import Envelope, Service, Stats

_LOOK_FOR_SDK_INTERVAL = 1.0
_MAX_LINKS = 128
_LONGEST_TRACE = 600.0
_MAX_DESCRIPTION = 500

Providers: TypeAlias = tuple[trace.TracerProvider | None, metrics.MeterProvider | None]


class Telemetry:
    """One open bus's tracer and instruments."""

    def __init__(
        self, service: Callable[[str | None], Service], namespace: str, providers: Providers
    ) -> None:
        self._tracer_provider, self._meter_provider = providers
        self.tracer = trace.get_tracer("unibus", None, self._tracer_provider, names.SCHEMA_URL)
        self.instruments = instruments_for(self._meter_provider)
        self._service = functools.lru_cache(maxsize=1024)(service)
        self._namespace = namespace
        self._look_for_sdk()

    def _look_for_sdk(self) -> None:
        # The API's own providers, proxy and no-op alike, live in its own modules.
        tracing = type(self._tracer_provider or trace.get_tracer_provider())
        metering = type(self._meter_provider or metrics.get_meter_provider())
        self.tracing = not tracing.__module__.startswith("opentelemetry.trace")
        self.metering = not metering.__module__.startswith("opentelemetry.metrics")
        self.on = self.tracing or self.metering

    async def watch(self) -> None:
        """Notice an SDK that is configured after the bus has opened."""
        while not (self.tracing and self.metering):
            await asyncio.sleep(_LOOK_FOR_SDK_INTERVAL)
            self._look_for_sdk()

    def attributes(
        self, topic: str, group: str | None = None, operation: str | None = None, kind: str = ""
    ) -> dict[str, Any]:
        """Attributes of bounded cardinality, for spans and metrics alike."""
        service = self._service(topic if operation in ("send", "create") else None)
        attributes: dict[str, Any] = {
            names.SYSTEM: service.system,
            names.NAMESPACE: self._namespace,
            names.DESTINATION: topic,
        }
        if service.address is not None:
            attributes[names.SERVER_ADDRESS] = service.address
        if service.port is not None:
            attributes[names.SERVER_PORT] = service.port
        if group is not None:
            attributes[names.GROUP] = group
        if operation is not None:
            attributes[names.OPERATION_NAME] = operation
            attributes[names.OPERATION_TYPE] = kind or operation
        return attributes

    @contextlib.contextmanager
    def publishing(self, topic: str, envelopes: Sequence[Envelope]) -> Iterator[None]:
        """Give each envelope a trace context, and time the block that sends them."""
        attributes = self.attributes(topic, operation="send")
        span: Span = trace.INVALID_SPAN
        if self.tracing and len(envelopes) == 1:
            span = self._send(f"send {topic}", attributes, envelopes[0].headers)
        elif self.tracing:
            links, creating = [], self.attributes(topic, operation="create")
            for envelope in envelopes:
                if (created := _callers_span(envelope.headers)) is None:
                    created = self._create(f"create {topic}", creating, envelope.headers)
                    created.end()
                links.append(Link(created.get_span_context()))
            batch = {**attributes, names.BATCH_COUNT: len(envelopes)}
            del links[_MAX_LINKS:]
            span = self.tracer.start_span(f"send {topic}", None, SpanKind.CLIENT, batch, links)
        started = time.perf_counter()
        try:
            yield
        except BaseException as error:
            attributes[names.ERROR_TYPE] = fail(span, error)
            raise
        finally:
            span.end()
            if self.metering:
                self.instruments.sent.add(len(envelopes), attributes)
                self.instruments.sending.record(time.perf_counter() - started, attributes)

    def _send(self, name: str, attributes: dict[str, Any], headers: dict[str, str]) -> Span:
        if (own := _callers_span(headers)) is None:
            return self._create(name, attributes, headers)
        # The message keeps the caller's context, so this span is not its producer.
        current = trace.get_current_span()
        parent = trace.set_span_in_context(current if current.get_span_context().is_valid else own)
        attributes = attributes | described(headers)
        links = [Link(own.get_span_context())]
        return self.tracer.start_span(name, parent, SpanKind.CLIENT, attributes, links)

    def _create(self, name: str, attributes: dict[str, Any], headers: dict[str, str]) -> Span:
        # A context that the message already has, from an outbox or another broker, is the parent.
        parent = propagate.extract(headers) if "traceparent" in headers else None
        attributes = attributes | described(headers)
        span = self.tracer.start_span(name, parent, SpanKind.PRODUCER, attributes)
        propagate.inject(headers, trace.set_span_in_context(span, parent))
        return span

    @contextlib.contextmanager
    def batch(
        self, topic: str, group: str | None, members: Sequence[SpanContext], confidential: bool
    ) -> Iterator[None]:
        """A span for one call of a batch handler, linked to the span of each message in it."""
        if not self.tracing:
            yield
            return
        batch = {**self.attributes(topic, group, "process"), names.BATCH_COUNT: len(members)}
        links = [Link(member) for member in members[:_MAX_LINKS]]
        span = self.tracer.start_span(f"process {topic}", None, SpanKind.CONSUMER, batch, links)
        with trace.use_span(span, True, record_exception=False, set_status_on_exception=False):
            try:
                yield
            except Exception as error:
                fail(span, withheld(error) if confidential else error)
                raise

    def died(
        self, topic: str, group: str | None, headers: Mapping[str, str], reason: str, attempt: int
    ) -> None:
        """Record a dead letter that the broker has confirmed."""
        if self.on:
            why = {names.REASON: reason}
            self.instruments.dead.add(1, {**self.attributes(topic, group), **why})
            self.moved("dead-letter", topic, group, headers, {**why, names.ATTEMPT: attempt})

    def skipped(self, topic: str, group: str | None, reason: str) -> None:
        """Record a message that is acknowledged without its handler."""
        if self.metering:
            self.instruments.skipped.add(1, {**self.attributes(topic, group), names.REASON: reason})

    def cancelled(self, topic: str, group: str | None, reason: str) -> None:
        """Record a running handler that is given up."""
        self.instruments.cancelled.add(1, {**self.attributes(topic, group), names.REASON: reason})

    def lost(self, topic: str, group: str | None, count: int) -> None:
        """Record messages that the broker removed before a group had handled them."""
        self.instruments.lost.add(count, self.attributes(topic, group))

    def moved(
        self,
        operation: str,
        topic: str,
        group: str | None,
        headers: Mapping[str, str],
        extra: Mapping[str, Any] | None = None,
    ) -> None:
        """Mark in a message's own trace that it went into the dead letters, or out of them."""
        if self.tracing:
            attributes = self.attributes(topic, group, operation, "send")
            attributes |= {**(extra or {}), **described(headers)}
            parent, links = continued(headers)
            name = f"{operation} {topic}"
            self.tracer.start_span(name, parent, SpanKind.CLIENT, attributes, links).end()

    @contextlib.contextmanager
    def backlog(self, topic: str, group: str) -> Iterator[Callable[[Stats], None]]:
        """Within the block, the gauges show the latest counts that the function was given."""
        gauges, own, attributes = self.instruments, object(), self.attributes(topic, group)

        def report(stats: Stats) -> None:
            for state, count in stats.counts().items():
                gauges.backlog[own, state] = {**attributes, names.STATE: state}, count
            gauges.age[own] = attributes, stats.oldest_age
            gauges.keys[own] = attributes, None if stats.delayed is None else stats.keys_aside

        report(Stats())
        try:
            yield report
        finally:
            del gauges.age[own], gauges.keys[own]
            for state in Stats().counts():
                del gauges.backlog[own, state]


def described(headers: Mapping[str, str]) -> dict[str, str]:
    """What a span says of its message."""
    sources = (names.MESSAGE_ID, wire.ID), (names.EVENT_TYPE, wire.TYPE), (names.KEY, wire.KEY)
    return {name: printable(headers[header]) for name, header in sources if header in headers}


def continued(headers: Mapping[str, str]) -> tuple[context.Context, list[Link]]:
    """The parent of a message's span, and its links."""
    # From an empty context, so that a span around `bus.running()` adopts no message.
    parent = propagate.extract(headers, context.Context())
    due = wire.NOT_BEFORE in headers and wire.parse_time(headers[wire.NOT_BEFORE])
    published = due and wire.parse_time(headers.get(wire.TIME))
    producer = trace.get_current_span(parent).get_span_context()
    # Tracing systems close a trace within minutes, and would show a span of days later nowhere.
    if due and published and (due - published).total_seconds() > _LONGEST_TRACE:
        links = [Link(producer)] if producer.is_valid else []
        return trace.set_span_in_context(trace.INVALID_SPAN, parent), links
    return parent, []


def _callers_span(headers: Mapping[str, str]) -> Span | None:
    """The span of a valid `traceparent` that the caller passed among its own headers."""
    if wire.USER not in headers or "traceparent" not in wire.user_headers(headers):
        return None
    span = trace.get_current_span(propagate.extract(headers, context.Context()))
    return span if span.get_span_context().is_valid else None


def fail(span: Span, error: BaseException) -> str:
    """Mark a span as failed, and return the error's type."""
    kind = type(error).__qualname__
    set_error(span, kind, describe_error(error).partition(": ")[2])
    span.record_exception(error, {"exception.stacktrace": traceback_of(error)})
    return kind


def set_error(span: Span, kind: str, message: str) -> None:
    """The conventions want the description to say what `error.type` does not."""
    span.set_attribute(names.ERROR_TYPE, kind)
    span.set_status(StatusCode.ERROR, message.removeprefix(f"{kind}: ")[:_MAX_DESCRIPTION] or None)
