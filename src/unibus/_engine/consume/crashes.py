"""Finding the message that kills its worker.

A delivery count proves nothing: deploys, rebalances and outages raise it too, and for every message
that the worker held. So before a redelivered message runs, a marker on the broker says so, and a
worker that lives takes its markers back. A marker that stays is a death with that message running.

Suspects run at full speed until they have `max_crashes` + 2 such deaths, which clears all but
those beside a killer. Then they take turns: one at a time, or in ever smaller batches. A further
death in a turn of its own convicts a message.
"""

from __future__ import annotations

import asyncio
import math
from dataclasses import dataclass, field

from unibus._api.subscription import Subscription
from unibus._codec import wire
from unibus._engine.consume.isolation import IsolationLock
from unibus._engine.consume.job import Job
from unibus._engine.consume.markers import MAX_MARKED, Marker, Markers
from unibus._engine.services import Services
from unibus._engine.steps.attempt import Cohort, Dead
from unibus._util.logs import log
from unibus.driver import GroupSpec, cancel_and_wait, spawn

_SECOND_LOOK = 3.0
# Each death divides a batch of suspects by this. A smaller number costs deaths, a larger one turns.
_SPLIT = 10


@dataclass(eq=False)
class _OwnMarker:
    """Names the suspects that began together, and stays until the last of them has ended."""

    turn: int | None
    entry: str = field(default_factory=wire.new_id)
    fingerprints: list[str] = field(default_factory=list)
    running: int = 0
    writing: asyncio.Task[None] | None = None


@dataclass(eq=False)
class _Suspect:
    job: Job
    fingerprint: str
    deaths: list[Marker]
    """One marker for each worker that died while it ran this message, the oldest first."""
    marker: _OwnMarker | None = None
    sharing: bool = False
    verdict: asyncio.Future[Dead | None] | None = None
    """Set while it waits for its turn."""
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def last_death(self) -> tuple[str, int | None]:
        """The worker, and the size of the turn if it died in one."""
        return self.deaths[-1].worker, self.deaths[-1].turn


class CrashDetector:
    """The dispatcher calls `examine`, `wait_for_turn`, `mark` and `ended`, for each attempt."""

    def __init__(
        self, services: Services, subscription: Subscription, group: GroupSpec, lock: IsolationLock
    ) -> None:
        self._services = services
        self._subscription = subscription
        self._lock = lock
        self._second_look = min(group.lease, _SECOND_LOOK)
        self._turns_from = subscription.max_crashes + 2
        ttl = max(86_400, subscription.max_lease * 2)
        self._markers = Markers(services, group, subscription.label, lock.worker, ttl)
        self._suspects: dict[Job, _Suspect] = {}
        self._accused = 0
        """How many of the suspects have a death against them."""
        self._cleared: dict[str, set[str]] = {}
        """For other workers' markers, the messages in each that have been finished here."""
        self._waiting: list[_Suspect] = []
        self._turns: asyncio.Task[None] | None = None
        self._gathering: dict[Cohort | None, _OwnMarker] = {}
        self._writing: set[asyncio.Task[None]] = set()

    async def examine(self, job: Job) -> bool:
        """Look a redelivered message up, and say whether it will have to wait for a turn."""
        if job.delivery.count < 2 or not self._subscription.keeps_failures:
            return False
        if (suspect := self._suspects.get(job)) is None:
            fingerprint, deaths = job.fingerprint(), []
            # A first delivery runs without a marker.
            if job.delivery.count > 2:
                deaths = await self._deaths(fingerprint, job.received_at)
            suspect = self._suspects[job] = _Suspect(job, fingerprint, deaths)
            if deaths:
                latest = deaths[-1].written_at, deaths[-1].worker
                self._lock.latest_death = max(self._lock.latest_death, latest)
                self._count_accused(+1)
        return len(suspect.deaths) >= self._turns_from

    async def wait_for_turn(self, job: Job) -> Dead | None:
        """Return when a job may run, or with the verdict that it must not."""
        if (suspect := self._suspects.get(job)) is None or not suspect.deaths:
            return None
        if len(suspect.deaths) < self._turns_from:
            await self._lock.share()
            suspect.sharing = True
            return None
        suspect.ended.clear()
        suspect.verdict = asyncio.get_running_loop().create_future()
        self._waiting.append(suspect)
        if self._turns is None or self._turns.done():
            self._turns = spawn(self._take_turns())
        try:
            return await suspect.verdict
        finally:
            if suspect in self._waiting:
                self._waiting.remove(suspect)

    async def mark(self, job: Job) -> None:
        """Return once the broker has a marker for a suspect that is about to run."""
        if (suspect := self._suspects.get(job)) is None:
            return
        cohort = job.attempt.cohort
        marker = self._gathering.get(cohort)
        if marker is None or len(marker.fingerprints) == MAX_MARKED:
            marker = self._gathering[cohort] = _OwnMarker(cohort.size if cohort else None)
            marker.writing = spawn(self._write(marker, cohort))
            self._writing.add(marker.writing)
            marker.writing.add_done_callback(self._writing.discard)
        marker.fingerprints.append(suspect.fingerprint)
        marker.running += 1
        suspect.marker = marker
        assert marker.writing is not None
        await asyncio.shield(marker.writing)

    def ended(self, job: Job, *, for_good: bool) -> None:
        """A job's attempt is over, and with `for_good` the job has left this worker."""
        if (suspect := self._suspects.get(job)) is None:
            return
        if (marker := suspect.marker) is not None:
            suspect.marker = None
            marker.running -= 1
            if not marker.running and marker.writing is not None:
                marker.writing.add_done_callback(lambda _: self._markers.discard(marker.entry))
        if suspect.sharing:
            suspect.sharing = False
            self._lock.unshare()
        suspect.ended.set()
        if for_good:
            del self._suspects[job]
            if suspect.deaths:
                self._count_accused(-1)
                if not (job.abandoned or job.delivery.lost):
                    self._clear(suspect)
            if not self._suspects:
                self._cleared.clear()

    async def close(self) -> None:
        """Take back this worker's markers: it is stopping, not dying."""
        await cancel_and_wait([self._turns, *self._writing])
        for job in list(self._suspects):
            self.ended(job, for_good=True)
        await asyncio.sleep(0)  # For the callbacks that `ended` has added.
        await self._markers.close()

    async def _write(self, marker: _OwnMarker, cohort: Cohort | None) -> None:
        # By now, all that got a slot in the same turn of the loop have added themselves.
        if self._gathering.get(cohort) is marker:
            del self._gathering[cohort]
        await self._markers.write(marker.entry, marker.fingerprints, marker.turn)

    async def _deaths(self, fingerprint: str, since: float) -> list[Marker]:
        markers = sorted(await self._markers.naming(fingerprint, since), key=lambda m: m.written_at)
        return list({marker.worker: marker for marker in markers}.values())

    async def _take_turns(self) -> None:
        def fewest_deaths() -> int:
            return min((len(suspect.deaths) for suspect in self._waiting), default=0)

        # The least accused go first. A killer loses nothing by that, and in a crash loop that no
        # message causes, it spreads the deaths.
        while self._waiting:
            async with self._lock.turn(fewest_deaths):
                self._waiting.sort(key=lambda suspect: len(suspect.deaths))
                if self._waiting:
                    await self._turn(self._waiting[0])

    async def _turn(self, first: _Suspect) -> None:
        verdict = await self._judge(first)
        size = 1 if verdict else self._turn_size(first)
        members = [
            suspect
            for suspect in self._waiting
            if suspect.verdict is not None
            and not suspect.verdict.done()
            and (suspect is first or (size > 1 and suspect.last_death == first.last_death))
        ][:size]
        cohort = Cohort(len(members))
        for suspect in members:
            assert suspect.verdict is not None
            self._waiting.remove(suspect)
            suspect.job.attempt.cohort = cohort
            suspect.verdict.set_result(verdict)
        for suspect in members:
            await suspect.ended.wait()
        # If the next turn kills this worker, these must neither come back nor look guilty.
        for session in {suspect.job.session for suspect in members}:
            await session.flush()
        await self._markers.scan()

    def _turn_size(self, first: _Suspect) -> int:
        """How many may share a turn with a suspect."""
        subscription, (worker, company) = self._subscription, first.last_death
        # Where the killer may well be elsewhere, one turn at full speed clears a subscription.
        if company is None and (self._lock.contended or worker != self._lock.latest_death[1]):
            return subscription.slots
        return min(math.ceil((company or subscription.slots) / _SPLIT), subscription.batch_size)

    async def _judge(self, suspect: _Suspect) -> Dead | None:
        if not self._is_guilty(suspect):
            return None
        # A worker that only lost the message is about to take its marker back.
        await asyncio.sleep(self._second_look)
        still = await self._deaths(suspect.fingerprint, self._services.clock.now())
        suspect.deaths = still or suspect.deaths[:1]
        if not self._is_guilty(suspect):
            return None
        return Dead(
            "crashed",
            f"WorkerCrashed: {len(still)} workers died or froze while they ran this message, "
            "the last with no other suspect beside it.",
        )

    def _is_guilty(self, suspect: _Suspect) -> bool:
        alone = [marker.worker for marker in suspect.deaths if marker.turn == 1]
        # If workers have gone on dying without it, its one death alone may be a coincidence.
        repeated = len(alone) > 1 or self._lock.latest_death[1] in alone
        return len(suspect.deaths) > self._turns_from and repeated

    def _clear(self, suspect: _Suspect) -> None:
        """Remove the markers whose messages are all finished. Others go when they are old."""
        for marker in suspect.deaths:
            cleared = self._cleared.setdefault(marker.entry, set())
            cleared.add(suspect.fingerprint)
            if len(cleared) == len(marker.fingerprints):
                self._markers.discard(marker.entry)

    def _count_accused(self, change: int) -> None:
        self._accused += change
        label, warnings = self._subscription.label, self._services.warnings
        if self._accused:
            text = (
                "A search is on for a message that may be crashing workers: some that were running "
                "when a worker died have come back. They run under a marker, and take turns if "
                "workers keep dying."
            )
            warnings.show(label, "crashes", text)
        elif warnings.hide(label, "crashes"):
            log.info("%s: the search for a crashing message is over.", label)
