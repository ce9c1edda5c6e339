"""Counting every group, once for all viewers."""

from __future__ import annotations

import asyncio
import dataclasses
import math
import time
from collections.abc import Mapping, Sequence

from unibus import Bus, Disconnected, UnibusError
from unibus._admin import operations
from unibus._admin.application import Group
from unibus._admin.groups import GroupStatus, overview
from unibus._admin.trend import Trend
from unibus.console.charts import History
from unibus.console.tasks import explained
from unibus.driver import cancel_and_wait, spawn, wait_for

_INTERVAL = 2.0
_SLOW = 2.0
_LAGGING = 300.0


class Row:
    """What is known of one group. If it cannot be counted, the last figures stand."""

    def __init__(self, status: GroupStatus) -> None:
        self.topic, self.group = status.info.topic, status.info.group
        self.status, self.trend = status, Trend()
        self.backlogs, self.deaths, self.ages = History(), History(), History()
        self.error: str | None = None
        self.paused = status.info.paused
        self._paused_at = 0.0

    def update(self, status: GroupStatus, began: float, hidden: bool) -> None:
        """`hidden` says that a pass may have kept dead letters out of the count."""
        self.status = status
        if began > self._paused_at:
            self.paused = status.info.paused
        if isinstance(status.count, UnibusError):
            self.error = str(status.count)
            self.record(known=False)
            return
        stats, before = status.count.stats, self.trend.stats.dead
        if hidden and before is not None:
            stats = dataclasses.replace(stats, dead=max(before, stats.dead or 0))
        self.error = None
        self.trend.add(time.monotonic(), stats)
        self.trend.near_retention = status.count.near_retention
        self.record(known=True)

    def record(self, *, known: bool) -> None:
        now, stats = time.time(), self.trend.stats
        self.backlogs.add(now, self.trend.backlog if known else None)
        self.deaths.add(now, stats.dead if known else None)
        self.ages.add(now, stats.oldest_age if known else None)

    def set_paused(self, paused: bool) -> None:
        """Show it at once, and let no sample that is under way undo that."""
        self.paused, self._paused_at = paused, time.monotonic()

    @property
    def breaker_open(self) -> bool:
        label, workers = f"{self.topic}/{self.group}", self.status.info.workers or ()
        return any("breaker is open" in w.health.warnings.get(label, "") for w in workers)

    def _states(self) -> list[tuple[str, str, object]]:
        """Every state, worst first: its label, its colour, and whether it applies."""
        trend, workers = self.trend, self.status.info.workers or ()
        stopped = self.paused or self.breaker_open or self.status.unattended
        explained_already = stopped or trend.near_retention
        # More than what arrives in a few seconds, so that a healthy group's jitter is no alarm.
        waiting = (trend.stats.ready or 0) > max(10, 3 * (trend.backlog_rate or 0))
        return [
            ("Cannot count", "bad", self.error),
            ("Breaker open", "bad", self.breaker_open),
            ("Unhealthy", "bad", any(not worker.health.ok for worker in workers)),
            ("No worker", "bad", self.status.unattended),
            ("Near retention", "bad", trend.near_retention),
            ("Paused", "held", self.paused),
            ("Falling behind", "warn", not stopped and waiting and (trend.backlog_rate or 0) > 0),
            ("Lagging", "warn", not stopped and (trend.stats.oldest_age or 0) > _LAGGING),
            ("Warning", "warn", not explained_already and any(w.health.warnings for w in workers)),
            ("Dead letters", "warn", trend.stats.dead),
        ]

    @property
    def states(self) -> list[tuple[str, str]]:
        """Those that apply, worst first, each with its colour."""
        well = ("Working", "good") if self.trend.backlog else ("Idle", "quiet")
        return [(label, colour) for label, colour, applies in self._states() if applies] or [well]

    @property
    def needs_attention(self) -> bool:
        return self.states[0][1] not in ("good", "quiet")

    def rank(self) -> tuple[float, int, int, str, str]:
        # Sizes by their order of magnitude, so that rows do not swap places under the pointer.
        backlog, dead = (len(str(n or "")) for n in (self.trend.backlog, self.trend.stats.dead))
        worst = next((n for n, (_, _, applies) in enumerate(self._states()) if applies), None)
        if worst is None:
            return math.inf, -max(2, backlog), 0, self.topic, self.group
        return worst, -dead, -backlog, self.topic, self.group


class Sampler:
    def __init__(self, bus: Bus, interval: float | None) -> None:
        self.rows: dict[Group, Row] = {}
        self.topics: list[str] = []
        self.outage: str | None = None
        self.sampled_at: float | None = None
        self.tried = asyncio.Event()
        """Set once there are figures, or a reason why there are none."""
        self._bus = bus
        # Counts that lag gain nothing from being asked for often, and each request may cost money.
        self._interval = interval or max(_INTERVAL, bus.capabilities.count_lag / 4)
        self._wake = asyncio.Event()

    def sample_now(self) -> None:
        """Take the next sample now."""
        self._wake.set()

    async def run(self) -> None:
        while True:
            self._wake.clear()
            began = time.monotonic()
            try:
                found = await self._sample()
            except Exception as error:
                self.fail(explained(error))
            else:
                self._keep(found, began)
            # A broker that is slow to count is left alone for at least half of the time.
            took = 0 if self.outage else time.monotonic() - began
            await wait_for(self._wake, max(self._interval, min(took, 10)))

    def fail(self, reason: str) -> None:
        self.outage = reason
        for row in self.rows.values():
            row.record(known=False)
        self.tried.set()

    async def _sample(self) -> Mapping[str, Sequence[GroupStatus]]:
        # Counting rides out an outage in silence, so ask meanwhile why it is slow.
        counting = spawn(overview(self._bus))
        try:
            while not (await asyncio.wait([counting], timeout=_SLOW))[0]:
                if reasons := (await self._bus.health()).reasons:
                    self.fail(" ".join(reasons.values()))
            return counting.result()
        finally:
            await cancel_and_wait([counting])

    def _keep(self, found: Mapping[str, Sequence[GroupStatus]], began: float) -> None:
        statuses = {(s.info.topic, s.info.group): s for each in found.values() for s in each}
        if statuses and all(isinstance(s.count, Disconnected) for s in statuses.values()):
            self.fail(str(next(iter(statuses.values())).count))
            return
        self.rows = {name: self.rows.get(name) or Row(s) for name, s in statuses.items()}
        hidden = operations(self._bus).being_read(since=began)
        for name, status in statuses.items():
            self.rows[name].update(status, began, name in hidden)
        self.topics, self.outage, self.sampled_at = list(found), None, time.time()
        self.tried.set()
