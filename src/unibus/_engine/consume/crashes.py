"""Finding the message that kills its worker.

A delivery count proves nothing: deploys, rebalances and outages raise it too, and for every message
that the worker held. So before a redelivered message runs, a marker on the broker says so, and a
worker that lives takes its markers back. A marker that stays is a death with that message running.

Suspects run at full speed until they have `max_crashes` + 2 such deaths, which clears all but
those beside a killer. Then they are isolated: each runs alone, or in a batch that shrinks with
every death. A death alone convicts a message.
"""

import asyncio
import contextlib
import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from unibus._codec import wire
from unibus._engine.conditions import RECENT
from unibus._engine.consume.holds import Hold
from unibus._engine.consume.job import QUEUED, WAITING, Job, State
from unibus._engine.runtime import Consumer
from unibus._engine.steps.attempt import Dead
from unibus._util.faults import Backoff
from unibus._util.logs import log
from unibus.driver import Delivery, Envelope, SideQueue, Tasks, cancel_and_wait, spawn, wait_for
from unibus.errors import NotFound, UnibusError

_SECOND_LOOK = 3.0
# Each death divides a batch of suspects by this. A smaller number costs deaths, a larger one time.
_SPLIT = 10
_WORKER = "unibus-worker"
_ISOLATED = "unibus-turn"
"""How many suspects were isolated together, if they were."""
_SUSPECT = "unibus-suspect"
"""The one fingerprint of a marker without a list. Its message ran alone."""

_MAX_MARKED = 1000
_WRITE_TIMEOUT = 5.0
_SCAN_TIMEOUT = 30.0
_REST_AFTER_FAILURE = 15.0
_SWEEP_DELAY = 1.0
_CLOSE_TIMEOUT = 5.0
_SEARCHES = 10


@dataclass(frozen=True)
class Marker:
    """Another worker's marker. Unless it goes soon, that worker died running these messages."""

    entry: str
    worker: str
    fingerprints: frozenset[str]
    isolated: int
    written_at: float


class Markers:
    """One group's markers.

    A scan of the side queue takes a second on some brokers, and one outage can make a suspect of
    every message that a worker holds. So one task scans, and each scan serves all who wait for it.
    """

    def __init__(self, consumer: Consumer, worker: str) -> None:
        self._runtime, self._label = consumer.runtime, consumer.subscription.label
        self._queue = SideQueue(consumer.group, "trial")
        self._worker = worker
        self._ttl = max(86_400, consumer.subscription.max_lease * 2)
        self._spent: dict[str, int] = {}
        """Entries to remove, and how many scans each has been missing from."""
        self._waiters: list[asyncio.Future[None]] = []
        self._wanted = asyncio.Event()
        self._urgent = asyncio.Event()
        self._scanner: asyncio.Task[None] | None = None
        self._found: dict[str, list[Marker]] = {}
        self._scanned_at = 0.0
        self._failed_at = -_REST_AFTER_FAILURE

    async def write(self, entry: str, fingerprints: Collection[str], isolated: int) -> None:
        """Store a marker if the broker takes it soon. A full broker needs its workers to go on."""
        runtime, loop = self._runtime, asyncio.get_running_loop()
        if loop.time() - self._failed_at < _REST_AFTER_FAILURE:
            return
        now = wire.format_time(runtime.clock.now())
        headers = {wire.ENTRY: entry, _WORKER: self._worker, wire.TIME: now}
        if isolated:
            headers[_ISOLATED] = str(isolated)
        envelope = Envelope(" ".join(fingerprints).encode(), headers, entry)
        deadline = loop.time() + _WRITE_TIMEOUT
        (error,) = await runtime.publisher.send(self._queue, [envelope], deadline)
        if error is not None:
            self._failed_at = loop.time()
            self._warn(error)

    def discard(self, entry: str) -> None:
        """Remove a marker soon. One that stays matters only if its messages come again."""
        self._spent.setdefault(entry, 0)
        self._want_scan()

    async def naming(self, fingerprint: str, since: float) -> list[Marker]:
        """Other workers' markers of a message, by a scan that began after `since`."""
        if self._scanned_at <= since:
            await self.scan()
        return self._found.get(fingerprint, [])

    async def scan(self) -> None:
        """Wait for a scan that has not begun yet. It may fail."""
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        self._want_scan()
        self._urgent.set()
        await waiter

    async def close(self) -> None:
        """Give the last markers a moment to be removed."""
        if self._spent and self._runtime.connection.up.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CLOSE_TIMEOUT):
                    while self._spent:
                        await self.scan()
        await cancel_and_wait([self._scanner])

    def _want_scan(self) -> None:
        self._scanner = self._scanner or spawn(self._keep_scanning())
        self._wanted.set()

    async def _keep_scanning(self) -> None:
        backoff = Backoff()
        while True:
            await self._wanted.wait()
            await wait_for(self._urgent, _SWEEP_DELAY)
            await self._runtime.connection.up.wait()
            self._wanted.clear()
            self._urgent.clear()
            waiters, self._waiters = self._waiters, []
            began, failed = self._runtime.clock.now(), False
            try:
                async with asyncio.timeout(_SCAN_TIMEOUT):
                    self._found = await self._scan(began)
                self._scanned_at = began
            except NotFound:
                self._spent.clear()
            except (UnibusError, TimeoutError) as error:
                failed = True
                self._warn(error)
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(None)
            if failed or self._spent:
                await backoff.wait()
            else:
                backoff = Backoff()
            if self._spent:
                self._wanted.set()

    async def _scan(self, now: float) -> dict[str, list[Marker]]:
        found: dict[str, list[Marker]] = {}
        due = list(self._spent)
        async with self._runtime.side_queues.browse(self._queue) as browser:
            while page := await browser.next(100):
                markers = {delivery: _read(delivery, now) for delivery in page}
                gone = [
                    delivery
                    for delivery, marker in markers.items()
                    if marker.entry in self._spent or marker.written_at < now - self._ttl
                ]
                if gone:
                    await browser.remove(gone)
                for delivery in gone:
                    self._spent.pop(markers.pop(delivery).entry, None)
                for marker in markers.values():
                    for fingerprint in marker.fingerprints if marker.worker != self._worker else ():
                        found.setdefault(fingerprint, []).append(marker)
        # Another worker's scan may be hiding a marker, or it was never stored.
        for entry in self._spent.keys() & due:
            self._spent[entry] += 1
            if self._spent[entry] == _SEARCHES:
                del self._spent[entry]
        return found

    def _warn(self, error: Exception) -> None:
        text = (
            "Redelivered messages run without the search for one that kills its worker. "
            f"{str(error) or 'The broker did not answer.'}"
        )
        self._runtime.conditions.show(self._label, "markers", text, RECENT / 10)


def _read(delivery: Delivery, now: float) -> Marker:
    headers = delivery.headers
    names = headers.get(_SUSPECT) or delivery.body.decode(errors="replace")
    isolated = headers.get(_ISOLATED, "1" if _SUSPECT in headers else "")
    written = wire.parse_time(headers.get(wire.TIME))
    return Marker(
        headers.get(wire.ENTRY, ""),
        headers.get(_WORKER, ""),
        frozenset(names.split()),
        int(isolated) if isolated.isdecimal() else 0,
        written.timestamp() if written else now,
    )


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
        self._isolation = isolation
        self._second_look = min(group.lease, _SECOND_LOOK)
        self._isolated_from = subscription.max_crashes + 2
        self._markers = Markers(consumer, isolation.worker)
        self._suspects: dict[Job, _Suspect] = {}
        self._with_deaths = 0
        self._cleared: dict[str, set[str]] = {}
        """For other workers' markers, the messages in each that have been finished here."""
        self._gathering: _OwnMarker | None = None
        self._tasks = Tasks()

    async def mark(self, job: Job) -> None:
        """Return once the broker has a marker for a suspect that is about to run."""
        if (suspect := self._suspects.get(job)) is None:
            return
        marker, isolated = self._gathering, job.attempt.isolated
        if marker is None or marker.isolated != isolated or len(marker.fingerprints) == _MAX_MARKED:
            marker = self._gathering = _OwnMarker(isolated)
            marker.writing = self._tasks.spawn(self._write(marker))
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
            leaving = self._tasks.spawn(self._make_safe(job, finished, job.attempt.isolated))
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
            part = math.ceil((before or subscription.slots) / _SPLIT)
            company = min(part, subscription.batch_size)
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
            self._runtime.conditions.show(self._subscription.label, "crashes", text)
        elif self._runtime.conditions.hide(self._subscription.label, "crashes"):
            log.info("%s: the search for a crashing message is over.", self._subscription.label)
