"""Finding the message that kills its worker.

A delivery count proves nothing: deploys, rebalances and outages raise it too, and for every message
that the worker held. So before a redelivered message runs, a marker on the broker says so, and a
worker that lives takes its markers back. A marker that stays is a death with that message running.

Suspects run at full speed until they have `max_crashes` + 2 such deaths, which clears all but
those beside a killer. Then they are isolated: each runs alone, or in a batch that shrinks with
every death. A death alone convicts a message.
"""

import asyncio
import math
from collections.abc import Coroutine
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from unibus._codec import wire
from unibus._engine.consume.holds import Hold
from unibus._engine.consume.job import QUEUED, WAITING, Job, State
from unibus._engine.consume.markers import MAX_MARKED, Marker, Markers
from unibus._engine.runtime import Consumer
from unibus._engine.steps.attempt import Dead
from unibus._util.logs import log
from unibus.driver import cancel_and_wait, spawn

_SECOND_LOOK = 3.0
# Each death divides a batch of suspects by this. A smaller number costs deaths, a larger one time.
_SPLIT = 10


class _Entrant(NamedTuple):
    company: int
    """How many suspects may be isolated together, or 0 if it needs no isolation."""
    deaths: int
    subscription: object
    all_together: bool
    """Nothing says yet that the killer is in its subscription."""
    granted: asyncio.Future[int]


class Isolation:
    """Keeps isolated suspects apart from the others, over all of a bus's subscriptions."""

    def __init__(self) -> None:
        self.worker = wire.new_id()
        """This process's name in markers."""
        self.latest_death = (0.0, "")
        """The time and the worker of the newest marker that a suspect here has."""
        self._queue: list[_Entrant] = []
        self._inside, self._isolating = 0, False

    async def enter(self, entrant: _Entrant) -> int:
        """Return how many are isolated together with it, itself included. Then call `leave`."""
        self._queue.append(entrant)
        asyncio.get_running_loop().call_soon(self._grant)
        try:
            return await entrant.granted
        except asyncio.CancelledError:
            if not entrant.granted.cancelled():
                self.leave()
            raise

    def leave(self) -> None:
        self._inside -= 1
        if not self._inside:
            self._grant()

    def _grant(self) -> None:
        if self._inside and self._isolating:
            return
        queue = self._queue = [each for each in self._queue if not each.granted.done()]
        chosen = [each for each in queue if not each.company]
        self._isolating = bool(queue and not (chosen or self._inside))
        if self._isolating:
            # The least accused go first, so that in a crash loop with no killer none stands out.
            first = min(queue, key=lambda each: each.deaths)
            chosen = [each for each in queue if each[:3] == first[:3]]
            # One run at full speed clears a subscription when the killer is in another.
            others = any(each.subscription is not first.subscription for each in queue)
            if not (first.all_together and others):
                del chosen[first.company :]
        for each in chosen:
            each.granted.set_result(len(chosen) * self._isolating)
        self._inside += len(chosen)


@dataclass(eq=False)
class _OwnMarker:
    """Names the suspects that began together, and stays until the last of them has ended."""

    isolated: int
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
    entered: bool = False


class CrashDetector:
    """For each attempt, the dispatcher goes through `holds` and then calls `mark` and `ended`."""

    def __init__(self, consumer: Consumer, isolation: Isolation) -> None:
        runtime, subscription, _, group = consumer
        holds = [Hold(self._unexamined, self._examine), Hold(self._accused, self._isolate)]
        self.holds = holds if subscription.keeps_failures else []
        self._runtime = runtime
        self._subscription = subscription
        self._label = subscription.label
        self._isolation = isolation
        self._second_look = min(group.lease, _SECOND_LOOK)
        self._isolated_from = subscription.max_crashes + 2
        self._markers = Markers(consumer, isolation.worker)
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
        marker, isolated = self._gathering, job.attempt.isolated
        if marker is None or marker.isolated != isolated or len(marker.fingerprints) == MAX_MARKED:
            marker = self._gathering = _OwnMarker(isolated)
            marker.writing = self._spawn(self._write(marker))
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
        if suspect.entered:
            suspect.entered = False
            leaving = self._spawn(self._make_safe(job, finished, job.attempt.isolated))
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
        return WAITING if len(suspect.deaths) >= self._isolated_from else QUEUED

    async def _isolate(self, job: Job) -> Dead | None:
        suspect, subscription = self._suspects[job], self._subscription
        deaths, before, company = len(suspect.deaths), suspect.deaths[-1].isolated, 0
        if deaths >= self._isolated_from:
            company = min(
                math.ceil((before or subscription.slots) / _SPLIT), subscription.batch_size
            )
        granted = asyncio.get_running_loop().create_future()
        entrant = _Entrant(company, deaths, self, not before, granted)
        job.attempt.isolated = await self._isolation.enter(entrant)
        suspect.entered = True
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
        alone = [marker.worker for marker in suspect.deaths if marker.isolated == 1]
        # If workers have gone on dying without it, its one death alone may be a coincidence.
        repeated = len(alone) > 1 or self._isolation.latest_death[1] in alone
        return len(suspect.deaths) > self._isolated_from and repeated

    async def _make_safe(self, job: Job, finished: bool, isolated: int) -> None:
        """If the next suspect kills this worker, this one must not come back looking guilty."""
        if isolated and not (finished and await job.session.flush()):
            await self._markers.scan()

    async def _write(self, marker: _OwnMarker) -> None:
        # By now, all that got a slot in the same pass of the event loop have added themselves.
        if self._gathering is marker:
            self._gathering = None
        await self._markers.write(marker.entry, marker.fingerprints, marker.isolated)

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
                "when a worker died have come back. They run under a marker, and apart if "
                "workers keep dying."
            )
            self._runtime.conditions.show(self._label, "crashes", text)
        elif self._runtime.conditions.hide(self._label, "crashes"):
            log.info("%s: the search for a crashing message is over.", self._label)
