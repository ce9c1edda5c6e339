"""The metric instruments."""

from __future__ import annotations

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
        counter = functools.partial(meter.create_counter, unit="{message}")
        histogram = functools.partial(
            meter.create_histogram,
            unit="s",
            explicit_bucket_boundaries_advisory=names.DURATION_BUCKETS,
        )
        self.sent = counter(names.SENT, description="Messages that publishers tried to send.")
        self.consumed = counter(names.CONSUMED, description="Messages given to the application.")
        self.retries = counter(names.RETRIES, description="Failed attempts that will be retried.")
        self.postponed = counter(names.POSTPONED, description="Waits that spent no attempt.")
        self.dead = counter(names.DEAD_LETTERS, description="Messages put in the dead letters.")
        self.duplicates = counter(names.DUPLICATES, description="Duplicates that were dropped.")
        self.expired = counter(names.EXPIRED, description="Messages dropped past their ttl.")
        self.skipped = counter(names.SKIPPED, description="Messages acknowledged unhandled.")
        self.lost = counter(names.LOST, description="Messages that the broker removed unhandled.")
        self.cancelled = counter(names.CANCELLED, description="Handlers that were given up.")
        self.sending = histogram(names.OPERATION_DURATION, description="Time that a publish took.")
        self.processing = histogram(
            names.PROCESS_DURATION, description="Time that an attempt took."
        )
        self.latency = histogram(
            names.LATENCY,
            description="Time from a publish to the end of its successful attempt.",
            explicit_bucket_boundaries_advisory=names.LATENCY_BUCKETS,
        )
        self.in_flight = meter.create_up_down_counter(
            names.IN_FLIGHT, "{message}", "Attempts that are running in this process."
        )
        self.backlogs: dict[object, tuple[dict[str, Any], Stats]] = {}
        """The attributes and the latest counts of each running subscription."""
        meter.create_observable_gauge(
            names.BACKLOG, [self._counts], "{message}", "A group's messages on the broker."
        )
        meter.create_observable_gauge(
            names.BACKLOG_AGE, [self._ages], "s", "Age of a group's oldest waiting message."
        )
        self.breakers: dict[object, tuple[dict[str, Any], bool]] = {}
        """The attributes of each running breaker, and whether it is open."""
        meter.create_observable_gauge(
            names.BREAKER_OPEN, [self._breakers], "", "1 while a subscription's breaker is open."
        )

    def _breakers(self, options: CallbackOptions) -> Iterable[Observation]:
        return [Observation(int(is_open), each) for each, is_open in list(self.breakers.values())]

    def _counts(self, options: CallbackOptions) -> Iterable[Observation]:
        return [
            Observation(count, {**attributes, names.STATE: state})
            for attributes, stats in list(self.backlogs.values())
            for state, count in stats.counts().items()
            if count is not None
        ]

    def _ages(self, options: CallbackOptions) -> Iterable[Observation]:
        return [
            Observation(stats.oldest_age, attributes)
            for attributes, stats in list(self.backlogs.values())
            if stats.oldest_age is not None
        ]


instruments_for = functools.cache(Instruments)
