"""Counting every group, once for all viewers."""

import asyncio
import dataclasses
import time
from collections.abc import Mapping, Sequence

from unibus import Bus, Disconnected
from unibus._admin import KeyStatus, operations
from unibus._admin.application import Group
from unibus._admin.groups import GroupStatus, overview
from unibus._admin.trend import Trend
from unibus.console.charts import History
from unibus.console.tasks import explained
from unibus.driver import cancel_and_wait, spawn, wait_for

_INTERVAL = 2.0
_SLOW = 2.0
_SILENCE = 10.0
_LAGGING = 300.0
_STALLED = 30.0
_LOSING, _STOPPED, _SLOWED, _TO_SEE, _WELL = range(5)
"""Degrees of harm, worst first."""


class Row:
    """What is known of one group. If it cannot be counted, the last figures stand."""

    def __init__(self, status: GroupStatus) -> None:
        self.topic, self.group = status.info.topic, status.info.group
        self.status, self.trend = status, Trend()
        self.backlogs, self.deaths, self.ages = History(), History(), History()
        self.error: str | None = None
        self.paused = status.info.paused
        self.stale = False
        """The broker cannot be read, so none of this is known to hold."""
        self.silent = False
        """A worker's heartbeat has lapsed. It may be dead, or unable to write."""
        self.counted_at = self.moved_at = time.time()
        """`moved_at` is when it was last not known to be standing still with work to do."""
        self.stalled = False
        self.keys: Sequence[KeyStatus] = ()
        self.keys_read_at = self.counted_at
        self._paused_at, self._still_since = 0.0, time.monotonic()

    def update(self, status: GroupStatus, began: float, hidden: bool, lag: float) -> None:
        """`hidden` says that a pass may have kept dead letters out of the count."""
        self.status, self.stale = status, False
        if began > self._paused_at:
            self.paused = status.info.paused
        if status.count.error:
            self.error = str(status.count.error)
            self.record(known=False)
            return
        stats, before = status.count.stats, self.trend.stats.dead
        if hidden:
            dead = None if before is None else max(before, stats.dead or 0)
            stats = dataclasses.replace(stats, dead=dead)
        self.error, self.counted_at, backlog = None, time.time(), self.trend.backlog or 0
        if status.count.keys or not stats.keys_aside:
            self.keys, self.keys_read_at = status.count.keys, self.counted_at
        self.trend.add(time.monotonic(), stats)
        self.trend.near_retention = status.count.near_retention
        self.record(known=True)
        due = (stats.ready or stats.in_flight) and not (self.paused or self.breaker_open)
        if not due or self.throughput != 0 or (self.trend.backlog or 0) < backlog:
            self.moved_at, self._still_since = self.counted_at, began
        self.stalled = began - self._still_since > max(_STALLED, lag)

    def record(self, *, known: bool) -> None:
        now, stats = time.time(), self.trend.stats
        self.backlogs.add(now, self.trend.backlog if known else None)
        self.deaths.add(now, stats.dead if known else None)
        self.ages.add(now, stats.oldest_age if known else None)

    def set_paused(self, paused: bool) -> None:
        """Show it at once, and let no sample that is under way undo that."""
        self.paused, self._paused_at = paused, time.monotonic()

    @property
    def throughput(self) -> float | None:
        """Messages finished in a second, if its workers have said."""
        told = [w.throughput for w in self.status.info.workers or () if w.throughput is not None]
        return sum(told) if told else None

    @property
    def held(self) -> list[KeyStatus]:
        return [key for key in self.keys if key.entry_id]

    @property
    def breaker_open(self) -> bool:
        label, workers = f"{self.topic}/{self.group}", self.status.info.workers or ()
        return any("breaker is open" in w.health.warnings.get(label, "") for w in workers)

    def _states(self) -> list[tuple[int, str, str]]:
        """Those that apply, worst first, each with its harm, its label and its colour."""
        if self.stale:
            return [(_STOPPED, "Unknown", "quiet")]
        if self.error:
            return [(_STOPPED, "Cannot count", "bad")]
        trend, workers = self.trend, self.status.info.workers or ()
        stopped = self.paused or self.breaker_open or self.status.unattended or self.stalled
        explained_already = stopped or trend.near_retention or self.held
        # More than what arrives in a few seconds, so that a healthy group's jitter is no alarm.
        waiting = (trend.stats.ready or 0) > max(10, 3 * (trend.backlog_rate or 0))
        growing, old = (trend.backlog_rate or 0) > 0, (trend.stats.oldest_age or 0) > _LAGGING
        warned = any(worker.health.warnings for worker in workers)
        halt = _STOPPED if trend.backlog else _TO_SEE  # A stop harms only what waits behind it.
        behind_holds = any(key.messages != 1 for key in self.held)
        every = [
            (_LOSING, "Near retention", "bad", trend.near_retention),
            (halt, "Stalled", "bad", self.stalled),
            (halt, "Breaker open", "bad", self.breaker_open),
            (halt, "Unhealthy", "bad", any(not worker.health.ok for worker in workers)),
            (halt, "Worker silent" if self.silent else "No worker", "bad", self.status.unattended),
            (halt, "Paused", "held", self.paused),
            (_STOPPED if behind_holds else _SLOWED, "Keys held", "bad", self.held),
            (_SLOWED, "Falling behind", "warn", not stopped and waiting and growing),
            (_SLOWED, "Lagging", "warn", not stopped and old),
            (_TO_SEE, "Warning", "warn", warned and not explained_already),
            (_TO_SEE, "Dead letters", "warn", trend.stats.dead),
        ]
        if states := [(harm, label, colour) for harm, label, colour, applies in every if applies]:
            return states
        if self.throughput:
            return [(_WELL, "Working", "good")]
        return [(_WELL, "Pending" if trend.backlog else "Idle", "quiet")]

    @property
    def states(self) -> list[tuple[str, str]]:
        return [(label, colour) for _, label, colour in self._states()]

    @property
    def needs_attention(self) -> bool:
        return min(self._states())[0] < _WELL

    def rank(self) -> tuple[int, int, int, str, str]:
        # Sizes by their order of magnitude, so that rows do not swap places under the pointer.
        backlog, dead = (len(str(n or "")) for n in (self.trend.backlog, self.trend.stats.dead))
        harm = min(self._states())[0]
        if harm >= _TO_SEE:
            return harm, -dead, -max(2, backlog), self.topic, self.group
        return harm, -backlog, -dead, self.topic, self.group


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
        self._took = self._keys_due = 0.0

    def sample_now(self) -> None:
        self._keys_due = 0.0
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
                self._took = time.monotonic() - began
            # A broker that is slow to count is left alone for at least half of the time.
            took = 0 if self.outage else time.monotonic() - began
            await wait_for(self._wake, max(self._interval, min(took, 10)))

    def fail(self, reason: str) -> None:
        self.outage = reason
        for row in self.rows.values():
            row.stale = True
            row.record(known=False)
        self.tried.set()

    async def _sample(self) -> Mapping[str, Sequence[GroupStatus]]:
        # Counting rides out an outage in silence, so ask meanwhile why it is slow.
        counting, began = spawn(self._count()), time.monotonic()
        try:
            while not (await asyncio.wait([counting], timeout=_SLOW))[0]:
                if reasons := (await self._bus.health()).reasons:
                    self.fail(" ".join(reasons.values()))
                elif (waited := time.monotonic() - began) > max(_SILENCE, 2 * self._took):
                    self.fail(f"It has not answered for {waited:,.0f} s.")
            return counting.result()
        finally:
            await cancel_and_wait([counting])

    async def _count(self) -> Mapping[str, Sequence[GroupStatus]]:
        began, keys_due = time.monotonic(), self._keys_due
        listed = {name for name, row in self.rows.items() if row.keys and began < keys_due}
        found = await overview(self._bus, None, listed)
        # Listing keys can read a long journal, so it gets a tenth of the time.
        if not listed and keys_due == self._keys_due:
            self._keys_due = began + 10 * (time.monotonic() - began)
        fewer = (
            (status.count.stats.dead or 0) < (row.trend.stats.dead or 0)
            for each in found.values()
            for status in each
            if not status.count.error
            and (row := self.rows.get((status.info.topic, status.info.group)))
        )
        if self._bus.capabilities.browsing_hides and any(fewer):
            await operations(self._bus).directory()  # A reader may have only just taken the lock.
        return found

    def _keep(self, found: Mapping[str, Sequence[GroupStatus]], began: float) -> None:
        statuses = {(s.info.topic, s.info.group): s for each in found.values() for s in each}
        if statuses and all(isinstance(s.count.error, Disconnected) for s in statuses.values()):
            self.fail(str(next(iter(statuses.values())).count.error))
            return
        self.rows = {name: self.rows.get(name) or Row(s) for name, s in statuses.items()}
        hidden, silent = operations(self._bus).being_read(began), operations(self._bus).silent()
        for name, status in statuses.items():
            self.rows[name].update(status, began, name in hidden, self._bus.capabilities.count_lag)
            self.rows[name].silent = "/".join(name) in silent
        self.topics, self.outage, self.sampled_at = list(found), None, time.time()
        self.tried.set()
