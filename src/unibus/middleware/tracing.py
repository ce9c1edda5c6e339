"""A span and metrics around each attempt."""

from __future__ import annotations

import time
from collections.abc import Awaitable
from typing import Any

from opentelemetry import context, propagate, trace
from opentelemetry.trace import Span, SpanKind, StatusCode

from unibus import wire
from unibus.middleware.outcome import Dead, Outcome, Step
from unibus.runtime.job import Job
from unibus.subscription import Subscription
from unibus.telemetry import Telemetry, fail
from unibus.telemetry import conventions as names


def observing(telemetry: Telemetry, subscription: Subscription, inner: Step) -> Step:
    topic, instruments = subscription.topic_name, telemetry.instruments
    plain = telemetry.attributes(topic, subscription.group)
    processing = telemetry.attributes(topic, subscription.group, "process")
    span_name = f"process {topic}"

    def begin(job: Job) -> Span:
        attributes = {**processing, names.MESSAGE_ID: job.id, names.ATTEMPT: job.attempt}
        if job.delivery.partition is not None:
            attributes[names.PARTITION] = str(job.delivery.partition)
        # From an empty context, so that a span around `bus.running()` adopts no message.
        carrier = {**job.headers, **job.trace} if job.trace else job.headers
        parent = propagate.extract(carrier, context.Context())
        span = telemetry.tracer.start_span(span_name, parent, SpanKind.CONSUMER, attributes)
        current = trace.set_span_in_context(span, parent)
        if not trace.get_current_span(parent).get_span_context().is_valid:
            job.trace = {}
            propagate.inject(job.trace, current)
        # Never detached: each attempt runs in a context of its own, which ends with it.
        context.attach(current)
        return span

    def measure(job: Job, result: str, attributes: dict[str, Any], duration: float) -> None:
        instruments.in_flight.add(-1, plain)
        instruments.consumed.add(1, attributes)
        instruments.processing.record(duration, attributes)
        if result == "retry":
            instruments.retries.add(1, plain)
        elif result == "duplicate":
            instruments.duplicates.add(1, plain)
        elif result == "expired":
            instruments.expired.add(1, plain)
        elif result == "done" and (published := wire.parse_time(job.headers.get(wire.TIME))):
            instruments.latency.record(max(0.0, time.time() - published.timestamp()), plain)

    async def observed(job: Job) -> Outcome:
        span = begin(job) if telemetry.tracing else trace.INVALID_SPAN
        if metering := telemetry.metering:
            instruments.in_flight.add(1, plain)
        result, attributes, started = "cancelled", processing, time.perf_counter()
        try:
            outcome = await inner(job)
            if outcome is None:
                result = job.dropped or "done"
            elif outcome.cause is not None:
                result = "dead" if isinstance(outcome, Dead) else "retry"
                attributes = {**processing, names.ERROR_TYPE: fail(span, outcome.cause)}
            elif isinstance(outcome, Dead):
                result, attributes = "dead", {**processing, names.ERROR_TYPE: "InvalidMessage"}
                span.set_attribute(names.ERROR_TYPE, "InvalidMessage")
                span.set_status(StatusCode.ERROR, outcome.error)
            else:
                result = "waiting"
            return outcome
        finally:
            if metering:
                measure(job, result, attributes, time.perf_counter() - started)
            span.set_attribute(names.OUTCOME, result)
            span.end()

    def step(job: Job) -> Awaitable[Outcome]:
        return observed(job) if telemetry.on else inner(job)

    return step
