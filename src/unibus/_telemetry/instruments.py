"""The metric instruments."""

import functools
from collections.abc import Iterable
from typing import Any, TypeAlias

from opentelemetry import metrics
from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation

from unibus._telemetry import conventions as names

Gauge: TypeAlias = dict[object, tuple[dict[str, Any], float | None]]
"""The attributes and the latest value of each point, under a key of whoever reports it."""


class Instruments:
    """One set for each provider, because an SDK keeps only a gauge's first callback."""

    def __init__(self, provider: MeterProvider | None) -> None:
        self.meter = meter = metrics.get_meter("unibus", "", provider, names.SCHEMA_URL)

        def counter(name: str, description: str) -> metrics.Counter:
            return meter.create_counter(name, "{message}", description)

        histogram = functools.partial(
            meter.create_histogram,
            unit="s",
            explicit_bucket_boundaries_advisory=names.DURATION_BUCKETS,
        )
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
        self.sending = histogram(
            "messaging.client.operation.duration", description="Time that a publish took."
        )
        self.processing = histogram(
            "messaging.process.duration", description="Time that an attempt took."
        )
        self.latency = histogram(
            "unibus.latency",
            description="Time from a publish to the end of its successful attempt.",
            explicit_bucket_boundaries_advisory=names.LATENCY_BUCKETS,
        )
        self.in_flight = meter.create_up_down_counter(
            "unibus.in_flight", "{message}", "Attempts that are running in this process."
        )
        self.backlog = self._gauge("unibus.backlog", "A group's messages.", "{message}")
        self.age = self._gauge("unibus.backlog.age", "Age of the oldest waiting message.", "s")
        self.keys = self._gauge("unibus.backlog.keys_aside", "A group's keys aside.", "{key}")
        self.breakers = self._gauge("unibus.breaker.open", "1 while a group's breaker is open.")
        self.tenants = self._gauge("unibus.tenants.waiting", "Tenants whose messages are put off.")

    def _gauge(self, name: str, description: str, unit: str = "") -> Gauge:
        table: Gauge = {}

        def observe(options: CallbackOptions) -> Iterable[Observation]:
            # The sign makes a number of a bool.
            return [Observation(+n, each) for each, n in list(table.values()) if n is not None]

        self.meter.create_observable_gauge(name, [observe], unit, description)
        return table


instruments_for = functools.cache(Instruments)
