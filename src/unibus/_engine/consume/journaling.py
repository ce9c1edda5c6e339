"""Setting keys aside on a broker that cannot: a receiver that copies them to the journal."""

import asyncio
import contextlib
import functools
import heapq
import itertools
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, TypeVar

from unibus._engine.connection.connection import OPERATION_TIMEOUT, Connection
from unibus._engine.consume.tenure import Tenure, key_of
from unibus._engine.keys.journal import CLOSED, Entry, Reading
from unibus._engine.keys.notes import DYING, Note, is_order, order
from unibus._util.faults import Backoff
from unibus.driver import Delivery, Envelope, GroupSpec, Receiver, SideQueue, Tasks, cancel_and_wait
from unibus.errors import NotFound, UnibusError

T = TypeVar("T")

_ENTRY_BYTES = 256_000
_READ_TIMEOUT = 600.0
_SWEEP_DELAY = 2.0
_LEAVE_TIMEOUT = 5.0
_QUIET_FAILURE = 5.0
"""Workers that read at the same moment turn each other away, which is no fault."""


class Session(Protocol):
    partition_window: int

    def admit(self, deliveries: Sequence[Delivery]) -> None: ...

    def require_lease(self) -> None: ...

    async def guard(self, work: Callable[[], Awaitable[None]]) -> None: ...


class JournalingReceiver(Receiver):
    """Passes on the messages of free keys, and of a key that is aside a copy of the first."""

    def __init__(
        self, inner: Receiver, session: Session, connection: Connection, group: GroupSpec
    ) -> None:
        self.lease, self.partition_window = inner.lease, inner.partition_window
        self.entry_bytes = min(_ENTRY_BYTES, connection.max_message_bytes() * 9 // 10 - 1024)
        self.now, self.require_lease = connection.backend.config.clock.now, session.require_lease
        self.window, self.asking = session.partition_window, False
        """Whether the broker could have given more than it has."""
        self.tenures: dict[int, Tenure] = {}
        self._inner, self._session = inner, session
        self._connection, self._group = connection, group
        label = f"{group.topic.name}/{group.name}"
        self._fault = connection.conditions.fault(label, f"Setting keys of {label} aside")
        self._clear: set[int | None] = set()
        """Partitions whose journal this worker has seen closed since it last took them over."""
        self._owning: dict[Tenure, asyncio.Task[None]] = {}
        """Also those that are ending."""
        self._floors: dict[int, Entry] = {}
        self._due: list[tuple[float, int, Tenure, str]] = []
        self._numbers, self._queued = itertools.count(), asyncio.Event()
        self._reading = asyncio.Lock()
        self._next_reading: asyncio.Future[Reading] | None = None
        self._settling = asyncio.Lock()
        self._tasks = Tasks()
        self._sweeping = False
        self._timer, self._timer_due = self._tasks.spawn(asyncio.sleep(0)), math.inf
        self._start(self._survey)

    @property
    def working(self) -> bool:
        return any(each.working or each not in self.tenures.values() for each in self._owning)

    @property
    def has_due(self) -> bool:
        return self.next_due() <= self.now()

    # As a receiver

    async def receive(self, limit: int) -> Sequence[Delivery]:
        self.asking = True
        deliveries = await self._inner.receive(limit)
        self.asking = len(deliveries) < limit
        return self._sift(deliveries)

    async def set_aside(self, deliveries: Sequence[Delivery], note: str, until: float) -> None:
        """The first stays out if there is no note, and with a dying one until `amend`."""
        first, key, partition = deliveries[0], key_of(deliveries[0]), deliveries[0].partition or 0
        if (tenure := self.tenures.get(partition)) is None or not tenure.originals:
            tenure = self._take_over(partition)
        for delivery in deliveries[self._tenure_of(first) is not None :]:
            tenure.hold(delivery)
        tenure.out[key] = first
        if note:
            tenure.annotate(key, note, until)
            if Note.parse(note).reason != DYING:
                tenure.take_back(key, done=False)
        await tenure.confirmed()

    async def amend(self, first: Delivery, old: str, note: str, until: float) -> None:
        if (tenure := self._tenure_of(first)) is not None:
            if tenure.spool.note(key := key_of(first)) == old:
                tenure.annotate(key, note, until)
            tenure.take_back(key, done=False)
            await tenure.confirmed()

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        originals = self._take_back(deliveries, done=True) if self.tenures else deliveries
        for tenure in [tenure for tenure in self.tenures.values() if tenure.emptied]:
            if not tenure.emptied.keys().isdisjoint(map(key_of, originals)):
                await tenure.confirmed()
        await self.settle(originals, ack=True)

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        await self.settle(self._take_back(deliveries, done=False), ack=False)

    async def flush(self) -> None:
        for tenure in list(self.tenures.values()):
            await tenure.confirmed()
        await self.flush_originals()

    def leased(self, deliveries: Sequence[Delivery] = ()) -> list[Delivery]:
        """What the broker has given out, when the dispatcher has these."""
        others = [delivery for delivery in deliveries if self._tenure_of(delivery) is None]
        return others + [d for tenure in self._owning for d in tenure.originals if not d.lost]

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        await self._inner.extend(deliveries)

    async def leave(self) -> None:
        """Finish each partition's journal, before a clean `close`."""
        for tenure in self._owning:
            tenure.leaving = True
            tenure.changed.set()
        if tasks := [task for tenure, task in self._owning.items() if tenure.spool.size]:
            await asyncio.wait(tasks, timeout=_LEAVE_TIMEOUT)

    async def close(self) -> None:
        held = self.leased()
        try:
            await cancel_and_wait(self._tasks)
            with contextlib.suppress(UnibusError, TimeoutError):
                async with asyncio.timeout(1):
                    await self.settle(held, ack=False)
        finally:
            for tenure in self._owning:
                tenure.close()
            self.tenures, self._owning = {}, {}
            self._fault.drop()
            await self._inner.close()

    def _sift(self, deliveries: Sequence[Delivery], *, read: bool = False) -> list[Delivery]:
        """`read`: the journal was read after these had come."""
        free = []
        for delivery in deliveries:
            partition, moved = delivery.partition or 0, delivery.takeover and not read
            tenure = self.tenures.get(partition)
            if tenure is None and partition in self._clear and not moved:
                if is_order(delivery):
                    self._start(functools.partial(self.settle, [delivery], ack=True))
                else:
                    free.append(delivery)
                continue
            wanted = tenure is not None and tenure.loaded and tenure.wants(delivery)
            if tenure is None or ((moved or (wanted and not read)) and not tenure.originals):
                tenure = self._take_over(partition)
            if not tenure.loaded:
                tenure.arrivals.append(delivery)
            elif wanted:
                tenure.take(delivery)
            else:
                free.append(delivery)
        return free

    def _tenure_of(self, delivery: Delivery) -> Tenure | None:
        """The one whose journal has a delivery's message."""
        tenure = self.tenures.get(delivery.partition or 0)
        return tenure if tenure and tenure.out.get(key_of(delivery)) is delivery else None

    def _take_back(self, deliveries: Sequence[Delivery], *, done: bool) -> Sequence[Delivery]:
        """Returns the others, which are the broker's."""
        others = []
        for delivery in deliveries:
            if (tenure := self._tenure_of(delivery)) is None:
                others.append(delivery)
            else:
                tenure.take_back(key_of(delivery), done=done)
        return others

    # Keys that are due

    def queue(self, tenure: Tenure, key: str) -> None:
        """Have a key's first message given out when it is due, after those that are due now."""
        if (backlog := tenure.spool.keys.get(key)) is not None and backlog.due < math.inf:
            due = max(backlog.due, self.now())
            heapq.heappush(self._due, (due, next(self._numbers), tenure, key))
            self._queued.set()

    def next_due(self) -> float:
        while self._due:
            due, _, tenure, key = self._due[0]
            backlog, owned = tenure.spool.keys.get(key), tenure.anchor and not tenure.recalled
            if owned and backlog and backlog.due <= due and key not in tenure.out:
                return due
            heapq.heappop(self._due)
        return math.inf

    async def until_due(self) -> None:
        clock = self._connection.backend.config.clock
        while (due := self.next_due()) > self.now():
            if due != self._timer_due:
                self._timer.cancel()
                self._timer_due = due
                if due < math.inf:
                    self._timer = self._start(functools.partial(clock.sleep_until, due))
                    self._timer.add_done_callback(lambda _: self._queued.set())
            self._queued.clear()
            await self._queued.wait()

    def take_due(self, limit: int) -> list[Delivery]:
        found: list[Delivery] = []
        while len(found) < limit and self.has_due:
            _, _, tenure, key = heapq.heappop(self._due)
            found.append(tenure.give(key))
        return found

    # Owning partitions

    def _take_over(self, partition: int) -> Tenure:
        if (old := self.tenures.get(partition)) is not None:  # With no anchor it heard nothing.
            self._owning.pop(old).cancel()
            old.close()
        self._clear.discard(partition)
        tenure = self.tenures[partition] = Tenure(self, partition)
        self._owning[tenure] = self._start(functools.partial(self._own, tenure))
        return tenure

    async def _own(self, tenure: Tenure) -> None:
        if await tenure.load(await self._read()):
            self._pass_on(tenure)
            await tenure.keep()
        del self.tenures[tenure.partition]
        if tenure.is_empty:
            self._clear.add(tenure.partition)
        self._pass_on(tenure)
        if tenure.loaded:
            await tenure.end()
        del self._owning[tenure]
        tenure.close()

    def _pass_on(self, tenure: Tenure) -> None:
        arrivals, tenure.arrivals = tenure.arrivals, []
        if free := self._sift(arrivals, read=True):
            self._session.admit(free)

    async def _survey(self) -> None:
        """An anchor can run out by retention while no worker runs, so each start sends others."""
        tips = (await self._read()).tips
        for partition in [partition for partition in tips if tips[partition].state != CLOSED]:
            await self.store(order(partition))

    async def _read(self) -> Reading:
        """A pass that begins after this call. All who are waiting share it."""

        async def read() -> Reading:
            async with self._reading:
                self._next_reading, transport = None, self._connection.transport
                browse = functools.partial(Reading.of, transport, self._group, self._floors)
                reading = await self._insist(browse, _READ_TIMEOUT)
            for partition, tip in reading.tips.items():
                if tip.state == CLOSED and reading.oldest[partition][:2] < tip[:2]:
                    self.sweep(tip)
            return reading

        self._next_reading = self._next_reading or self._tasks.spawn(read())
        return await asyncio.shield(self._next_reading)

    def sweep(self, root: Entry) -> None:
        """Soon remove what is older than a whole snapshot's first entry."""

        async def soon() -> None:
            await asyncio.sleep(_SWEEP_DELAY)
            self._sweeping = False
            await self._read()

        self._floors[root.partition] = max(root, self._floors.get(root.partition, root))
        if not self._sweeping:
            self._sweeping = True
            self._start(soon)

    # Calls

    async def store(self, envelope: Envelope) -> None:
        """Send an entry to the journal, or an order to its partition."""
        to = SideQueue(self._group, "aside") if envelope.partition is None else self._group

        async def send() -> None:
            for error in filter(None, await self._connection.transport.send(to, [envelope])):
                raise error

        await self._insist(send, OPERATION_TIMEOUT)

    async def settle(self, deliveries: Sequence[Delivery], *, ack: bool) -> None:
        settle = self._inner.ack if ack else self._inner.release
        size = self._connection.capabilities.max_batch
        for start in range(0, len(deliveries), size):
            async with self._settling:
                await settle(deliveries[start : start + size])

    async def flush_originals(self) -> None:
        async with self._settling:
            await self._inner.flush()

    async def _insist(self, call: Callable[[], Awaitable[T]], timeout: float) -> T:
        backoff, began = Backoff(), time.monotonic()
        while True:
            try:
                result = await self._connection.once(call, timeout)
            except NotFound:
                raise  # The next session declares it again.
            except UnibusError as error:
                if time.monotonic() > began + _QUIET_FAILURE:
                    self._fault.report(error)
                await backoff.wait()
            else:
                self._fault.clear()
                return result

    def _start(self, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        """A failure of any of this work ends the session."""
        return self._tasks.spawn(self._session.guard(work))
