"""Finding the message that kills its worker.

A delivery count proves nothing: deploys, rebalances and outages raise it too, and for every message
that the worker held. So before a redelivered message runs, a marker on the broker says so, and a
worker that lives takes its markers back. A marker that stays is a death with that message running.

Suspects run at full speed until they have `max_crashes` + 2 such deaths, which clears all but
those beside a killer. Then each runs alone, and a further death convicts it.
"""

from __future__ import annotations

import asyncio
import heapq
import itertools
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any

from unibus._api.subscription import Subscription
from unibus._codec import wire
from unibus._engine.consume.holds import Hold
from unibus._engine.consume.job import QUEUED, WAITING, Job, State
from unibus._engine.consume.markers import MAX_MARKED, Marker, Markers
from unibus._engine.runtime import Runtime
from unibus._engine.steps.attempt import Dead
from unibus._util.logs import log
from unibus.driver import GroupSpec, cancel_and_wait, spawn

_SECOND_LOOK = 3.0


class Isolation:
    """Keeps a suspect that runs alone apart from the others, over all of a bus's subscriptions."""

    def __init__(self) -> None:
        self.worker = wire.new_id()
        """This process's name in markers."""
        self.latest_death = (0.0, "")
        """The time and the worker of the newest marker that a suspect here has."""
        self._queue: list[tuple[bool, int, int, asyncio.Future[None]]] = []
        self._order = itertools.count()
        self._inside, self._alone = 0, False

    async def enter(self, deaths: int, *, alone: bool) -> None:
        """The least accused go first. In a crash loop that no message causes, none stands out."""
        loop = asyncio.get_running_loop()
        granted = loop.create_future()
        heapq.heappush(self._queue, (alone, deaths, next(self._order), granted))
        loop.call_soon(self._grant)
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():
                self.leave()
            raise

    def leave(self) -> None:
        self._inside -= 1
        self._grant()

    def _grant(self) -> None:
        while self._queue:
            alone, _, _, granted = self._queue[0]
            if not granted.cancelled():
                if self._inside and (alone or self._alone):
                    return
                self._inside, self._alone = self._inside + 1, alone
                granted.set_result(None)
            heapq.heappop(self._queue)


@dataclass(eq=False)
class _OwnMarker:
    """Names the suspects that began together, and stays until the last of them has ended."""

    entry: str = field(default_factory=wire.new_id)
    fingerprints: list[str] = field(default_factory=list)
    running: int = 0
    writing: asyncio.Task[None] = field(init=False)


@dataclass(eq=False)
class _Suspect:
    fingerprint: str
    deaths: list[Marker]
    """One marker for each worker that died while it ran this message, the oldest first."""
    marker: _OwnMarker | None = None
    isolated: bool = False


class CrashDetector:
    """For each attempt, the dispatcher goes through `holds` and then calls `mark` and `ended`."""

    def __init__(
        self, runtime: Runtime, subscription: Subscription, group: GroupSpec, isolation: Isolation
    ) -> None:
        holds = [Hold(self._unexamined, self._examine), Hold(self._accused, self._isolate)]
        self.holds = holds if subscription.keeps_failures else []
        self._runtime = runtime
        self._label = subscription.label
        self._isolation = isolation
        self._second_look = min(group.lease, _SECOND_LOOK)
        self._alone_from = subscription.max_crashes + 2
        ttl = max(86_400, subscription.max_lease * 2)
        self._markers = Markers(runtime, group, subscription.label, isolation.worker, ttl)
        self._suspects: dict[Job, _Suspect] = {}
        self._with_deaths = 0
        self._cleared: dict[str, set[str]] = {}
        """For other workers' markers, the messages in each that have been finished here."""
        self._gathering: _OwnMarker | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    async def mark(self, job: Job) -> None:
        """Return once the broker has a marker for a suspect that is about to run."""
        if (suspect := self._suspects.get(job)) is None:
            return
        marker, alone = self._gathering, job.attempt.alone
        if alone or marker is None or len(marker.fingerprints) == MAX_MARKED:
            marker = _OwnMarker()
            marker.writing = self._spawn(self._write(marker, alone))
            self._gathering = None if alone else marker
        marker.fingerprints.append(suspect.fingerprint)
        marker.running += 1
        suspect.marker = marker
        await asyncio.shield(marker.writing)

    def ended(self, job: Job, *, for_good: bool) -> None:
        """A job's attempt is over, and with `for_good` the job has left this worker."""
        if (suspect := self._suspects.get(job)) is None:
            return
        if (marker := suspect.marker) is not None:
            suspect.marker = None
            marker.running -= 1
            if not marker.running:
                marker.writing.add_done_callback(lambda _: self._markers.discard(marker.entry))
        finished = for_good and not (job.abandoned or job.delivery.lost)
        if suspect.isolated:
            suspect.isolated = False
            leaving = self._spawn(self._make_safe(job, finished, job.attempt.alone))
            leaving.add_done_callback(lambda _: self._isolation.leave())
        if for_good:
            del self._suspects[job]
            if suspect.deaths:
                self._count_with_deaths(-1)
                if finished:
                    self._clear(suspect)
            if not self._suspects:
                self._cleared.clear()

    async def close(self) -> None:
        """Take back this worker's markers: it is stopping, not dying."""
        for job in list(self._suspects):
            self.ended(job, for_good=True)
        await cancel_and_wait(list(self._tasks))
        await asyncio.sleep(0)  # For the callbacks that `ended` has added.
        await self._markers.close()

    def _unexamined(self, job: Job) -> State | None:
        return QUEUED if job.delivery.count > 1 and job not in self._suspects else None

    async def _examine(self, job: Job) -> None:
        fingerprint, deaths = job.fingerprint(), []
        # A first delivery runs without a marker.
        if job.delivery.count > 2:
            deaths = await self._deaths(fingerprint, job.received_at)
        self._suspects[job] = _Suspect(fingerprint, deaths)
        if deaths:
            latest = deaths[-1].written_at, deaths[-1].worker
            self._isolation.latest_death = max(self._isolation.latest_death, latest)
            self._count_with_deaths(+1)

    def _accused(self, job: Job) -> State | None:
        if (suspect := self._suspects.get(job)) is None or not suspect.deaths:
            return None
        return WAITING if len(suspect.deaths) >= self._alone_from else QUEUED

    async def _isolate(self, job: Job) -> Dead | None:
        suspect = self._suspects[job]
        job.attempt.alone = len(suspect.deaths) >= self._alone_from
        await self._isolation.enter(len(suspect.deaths), alone=job.attempt.alone)
        suspect.isolated = True
        if not self._is_guilty(suspect):
            return None
        # A worker that only lost the message is about to take its marker back.
        await asyncio.sleep(self._second_look)
        still = await self._deaths(suspect.fingerprint, self._runtime.clock.now())
        suspect.deaths = still or suspect.deaths[:1]
        if not self._is_guilty(suspect):
            return None
        return Dead(
            "crashed",
            f"WorkerCrashed: {len(still)} workers died or froze while they ran this message, "
            "the last with no other suspect beside it.",
        )

    def _is_guilty(self, suspect: _Suspect) -> bool:
        alone = [marker.worker for marker in suspect.deaths if marker.alone]
        # If workers have gone on dying without it, its one death alone may be a coincidence.
        repeated = len(alone) > 1 or self._isolation.latest_death[1] in alone
        return len(suspect.deaths) > self._alone_from and repeated

    async def _make_safe(self, job: Job, finished: bool, alone: bool) -> None:
        """If the next suspect kills this worker, this one must not come back looking guilty."""
        if alone and not (finished and await job.session.flush()):
            await self._markers.scan()

    async def _write(self, marker: _OwnMarker, alone: bool) -> None:
        # By now, all that got a slot in the same pass of the event loop have added themselves.
        if self._gathering is marker:
            self._gathering = None
        await self._markers.write(marker.entry, marker.fingerprints, alone)

    async def _deaths(self, fingerprint: str, since: float) -> list[Marker]:
        markers = sorted(await self._markers.naming(fingerprint, since), key=lambda m: m.written_at)
        return list({marker.worker: marker for marker in markers}.values())

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := spawn(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _clear(self, suspect: _Suspect) -> None:
        """Remove the markers whose messages are all finished. Others go when they are old."""
        for marker in suspect.deaths:
            cleared = self._cleared.setdefault(marker.entry, set())
            cleared.add(suspect.fingerprint)
            if len(cleared) == len(marker.fingerprints):
                self._markers.discard(marker.entry)

    def _count_with_deaths(self, change: int) -> None:
        self._with_deaths += change
        if self._with_deaths:
            text = (
                "A search is on for a message that may be crashing workers: some that were running "
                "when a worker died have come back. They run under a marker, and one at a time if "
                "workers keep dying."
            )
            self._runtime.conditions.show(self._label, "crashes", text)
        elif self._runtime.conditions.hide(self._label, "crashes"):
            log.info("%s: the search for a crashing message is over.", self._label)
