"""A span and metrics around each attempt."""

import time
from collections.abc import Awaitable
from typing import Any

from opentelemetry import context, propagate, trace
from opentelemetry.trace import Span, SpanKind

from unibus._api.subscription import Subscription
from unibus._codec import wire
from unibus._engine.steps.attempt import Attempt, Dead, Outcome, Reply, Skip, Step
from unibus._telemetry import Telemetry, continued, described, fail, set_error
from unibus._telemetry import conventions as names


def trace_attempt(telemetry: Telemetry, subscription: Subscription, inner: Step) -> Step:
    topic, instruments = subscription.topic_name, telemetry.instruments
    plain = telemetry.attributes(topic, subscription.group)
    processing = telemetry.attributes(topic, subscription.group, "process")
    span_name = f"process {topic}"
    counters = {"retry": instruments.retries, "waiting": instruments.postponed}
    counters |= {"duplicate": instruments.duplicates, "expired": instruments.expired}

    def begin(attempt: Attempt) -> Span:
        attributes = {**processing, **described(attempt.headers)}
        attributes |= {names.MESSAGE_ID: attempt.id, names.ATTEMPT: attempt.number}
        if attempt.partition is not None:
            attributes[names.PARTITION] = str(attempt.partition)
        carrier = {**attempt.headers, **attempt.trace} if attempt.trace else attempt.headers
        parent, links = continued(carrier)
        span = telemetry.tracer.start_span(span_name, parent, SpanKind.CONSUMER, attributes, links)
        current = trace.set_span_in_context(span, parent)
        if not (links or trace.get_current_span(parent).get_span_context().is_valid):
            attempt.trace = {}
            propagate.inject(attempt.trace, current)
        # Never detached: each attempt runs in a context of its own, which ends with it.
        context.attach(current)
        return span

    def measure(attempt: Attempt, result: str, attributes: dict[str, Any], duration: float) -> None:
        instruments.in_flight.add(-1, plain)
        instruments.consumed.add(1, attributes)
        instruments.processing.record(duration, attributes)
        if result in counters:
            counters[result].add(1, plain)
        elif result == "done":
            headers = attempt.headers
            if due := wire.parse_time(wire.first_due(headers) or headers.get(wire.TIME)):
                instruments.latency.record(max(0.0, time.time() - due.timestamp()), plain)

    async def observed(attempt: Attempt) -> Outcome:
        span = begin(attempt) if telemetry.tracing else trace.INVALID_SPAN
        if metering := telemetry.metering:
            instruments.in_flight.add(1, plain)
        result, attributes, started = "cancelled", processing, time.perf_counter()
        try:
            outcome = await inner(attempt)
            if outcome is None or isinstance(outcome, Reply):
                result = "cancelled" if attempt.abandoned else "done"
            elif isinstance(outcome, Skip):
                result = outcome.reason
            elif outcome.cause is not None:
                waits = "retry" if outcome.reason == "retry" else "waiting"
                result = "dead" if isinstance(outcome, Dead) else waits
                attributes = {**processing, names.ERROR_TYPE: fail(span, outcome.cause)}
            elif isinstance(outcome, Dead):
                result, attributes = "dead", {**processing, names.ERROR_TYPE: "InvalidMessage"}
                set_error(span, "InvalidMessage", outcome.error)
            else:
                result = "waiting"
            return outcome
        finally:
            if metering:
                measure(attempt, result, attributes, time.perf_counter() - started)
            span.set_attribute(names.OUTCOME, result)
            span.end()

    def step(attempt: Attempt) -> Awaitable[Outcome]:
        return observed(attempt) if telemetry.on else inner(attempt)

    return step
