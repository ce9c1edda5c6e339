"""The relay's gauges."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable

from opentelemetry.metrics import CallbackOptions, MeterProvider, Observation

from unibus._telemetry import conventions as names
from unibus._telemetry.instruments import instruments_for
from unibus.outbox.store import OutboxStats

LAG = "unibus.outbox.lag"
ROWS = "unibus.outbox.rows"


class Gauges:
    """One set for each provider, because an SDK keeps only a gauge's first callback."""

    def __init__(self, provider: MeterProvider | None) -> None:
        self.latest: dict[object, tuple[str, OutboxStats]] = {}
        """For each running relay, its namespace and what it last counted."""
        gauge = instruments_for(provider).meter.create_observable_gauge
        gauge(LAG, [self._lag], "s", "Age of the oldest row that the relay has yet to send.")
        gauge(ROWS, [self._rows], "{message}", "Rows in the outbox.")

    def _lag(self, options: CallbackOptions) -> Iterable[Observation]:
        for namespace, stats in list(self.latest.values()):
            yield Observation(stats.lag, {names.NAMESPACE: namespace})

    def _rows(self, options: CallbackOptions) -> Iterable[Observation]:
        for namespace, stats in list(self.latest.values()):
            for state, number in dataclasses.asdict(stats).items():
                if state != "lag":
                    yield Observation(number, {names.NAMESPACE: namespace, names.STATE: state})


gauges_for = functools.cache(Gauges)
