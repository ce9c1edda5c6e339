"""The metric instruments."""

import functools
from collections.abc import Iterable
from typing import Any

from opentelemetry import metrics
from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation

from unibus._telemetry import conventions as names
from unibus.driver import Stats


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
        self.backlogs: dict[object, tuple[dict[str, Any], Stats]] = {}
        """The attributes and the latest counts of each running subscription."""
        meter.create_observable_gauge(
            "unibus.backlog", [self._counts], "{message}", "A group's messages on the broker."
        )
        meter.create_observable_gauge(
            "unibus.backlog.age", [self._ages], "s", "Age of a group's oldest waiting message."
        )
        meter.create_observable_gauge(
            "unibus.backlog.keys_aside", [self._keys], "{key}", "A group's keys that are set aside."
        )
        self.breakers: dict[object, tuple[dict[str, Any], bool]] = {}
        """The attributes of each running breaker, and whether it is open."""
        self.tenants: dict[object, tuple[dict[str, Any], int]] = {}
        self._gauge("unibus.breaker.open", self.breakers, "1 while a group's breaker is open.")
        self._gauge("unibus.tenants.waiting", self.tenants, "Tenants whose messages are put off.")

    def _gauge(self, name: str, table: dict[object, Any], description: str) -> None:
        def observe(options: CallbackOptions) -> Iterable[Observation]:
            return [Observation(int(value), each) for each, value in list(table.values())]

        self.meter.create_observable_gauge(name, [observe], "", description)

    def _counts(self, options: CallbackOptions) -> Iterable[Observation]:
        return [
            Observation(count, {**attributes, names.STATE: state})
            for attributes, stats in list(self.backlogs.values())
            for state, count in stats.counts().items()
            if count is not None
        ]

    def _keys(self, options: CallbackOptions) -> Iterable[Observation]:
        counted = [each for each in list(self.backlogs.values()) if each[1].delayed is not None]
        return [Observation(stats.keys_aside, attributes) for attributes, stats in counted]

    def _ages(self, options: CallbackOptions) -> Iterable[Observation]:
        return [
            Observation(stats.oldest_age, attributes)
            for attributes, stats in list(self.backlogs.values())
            if stats.oldest_age is not None
        ]


instruments_for = functools.cache(Instruments)
