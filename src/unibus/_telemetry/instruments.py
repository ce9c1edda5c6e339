"""The metric instruments."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from opentelemetry import metrics
from opentelemetry.metrics import CallbackOptions, Histogram, MeterProvider, Observation

from unibus._telemetry.conventions import DURATION_BUCKETS, LATENCY_BUCKETS, SCHEMA_URL

Gauge: TypeAlias = dict[object, tuple[dict[str, Any], float | None]]
"""The attributes and the latest value of each point, under a key of whoever reports it."""


class Instruments:
    """One set for each provider, because an SDK keeps only a gauge's first callback."""

    def __init__(self, provider: MeterProvider | None) -> None:
        meter = metrics.get_meter("unibus", "", provider, SCHEMA_URL)

        def counter(name: str, description: str) -> metrics.Counter:
            return meter.create_counter(name, "{message}", description)

        def histogram(name: str, text: str, bins: Sequence[float] = DURATION_BUCKETS) -> Histogram:
            return meter.create_histogram(name, "s", text, explicit_bucket_boundaries_advisory=bins)

        def gauge(name: str, description: str, unit: str = "") -> Gauge:
            table: Gauge = {}

            def observe(options: CallbackOptions) -> Iterable[Observation]:
                # The sign makes a number of a bool.
                return [Observation(+n, each) for each, n in list(table.values()) if n is not None]

            meter.create_observable_gauge(name, [observe], unit, description)
            return table

        self.sent = counter(
            "messaging.client.sent.messages", "Messages that publishers tried to send."
        )
        self.consumed = counter(
            "messaging.client.consumed.messages", "Messages given to the application."
        )
        self.retries = counter("unibus.retries", "Failed attempts that will be retried.")
        self.postponed = counter("unibus.postponed", "Waits that spent no attempt.")
        self.dead = counter("unibus.dead_letters", "Messages put in the dead letters.")
        self.duplicates = counter("unibus.duplicates", "Duplicates that were dropped.")
        self.expired = counter("unibus.expired", "Messages dropped past their ttl.")
        self.skipped = counter("unibus.skipped", "Messages acknowledged unhandled.")
        self.lost = counter("unibus.lost", "Messages that the broker removed unhandled.")
        self.cancelled = counter("unibus.cancelled", "Handlers that were given up.")
        self.sending = histogram("messaging.client.operation.duration", "Time that a publish took.")
        self.processing = histogram("messaging.process.duration", "Time that an attempt took.")
        self.latency = histogram(
            "unibus.latency",
            "Time from a publish to the end of its successful attempt.",
            LATENCY_BUCKETS,
        )
        self.in_flight = meter.create_up_down_counter(
            "unibus.in_flight", "{message}", "Attempts that are running in this process."
        )
        self.backlog = gauge("unibus.backlog", "A group's messages.", "{message}")
        self.age = gauge("unibus.backlog.age", "Age of the oldest waiting message.", "s")
        self.keys = gauge("unibus.backlog.keys_aside", "A group's keys aside.", "{key}")
        self.breakers = gauge("unibus.breaker.open", "1 while a group's breaker is open.")
        self.tenants = gauge("unibus.tenants.waiting", "Tenants whose messages are put off.")
        self.outbox_rows = gauge("unibus.outbox.rows", "Rows in the outbox.", "{message}")
        self.outbox_lag = gauge(
            "unibus.outbox.lag", "Age of the oldest row that the relay has yet to send.", "s"
        )


instruments_for = functools.cache(Instruments)
