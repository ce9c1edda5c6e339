"""A worker's ownership of some partitions, until a rebalance finds none of them busy."""

import asyncio
import time
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import groupby
from math import inf
from operator import attrgetter
from typing import Any

from aiokafka import TopicPartition
from aiokafka.errors import CommitFailedError, IllegalStateError

from unibus.driver import Clock, Delivery, Header, wait_for
from unibus_kafka.client.consumer import Member, Poller
from unibus_kafka.client.tasks import outside
from unibus_kafka.partition import Fetched, Partition

_COMMIT_DELAY = 0.05
"""How long acknowledgements gather for one commit."""

_POLL_WAIT = 5.0
_CLOCK_WAIT = 1.0
"""The longest wait for a record that is due by a clock, which may be set."""

_QUIET_AFTER = 2.0
_VACATE_EVERY = 0.2

_LEAST_UNPACKED, _MOST_UNPACKED = 64, 192
"""Records that are unpacked at once. Many more would set the garbage collector off."""

_partition = attrgetter("handle")


class Assignment:
    """Hands out records and commits them. `lease` is None where nothing is committed."""

    def __init__(self, consumer: Any, member: Member, lease: float | None, cap: int | None) -> None:
        self.partitions: dict[TopicPartition, Partition] = {}
        self.poller = Poller(consumer)
        self.serving = False
        """Whether records may be handed out."""
        self.ended = False
        self._consumer = consumer
        self._member = member
        self._lease = lease
        self._cap = cap
        self._turn: deque[Partition] = deque()
        self._paused: set[TopicPartition] = set()
        self._leaving: set[Partition] = set()
        """Those whose next commit is their last."""
        self._closed: set[object] = set()
        """The units that hand out no more, so that another worker can have them."""
        self._gained: set[object] = set()
        """The ordered units whose next delivery, of either half, is a takeover."""
        self._recalled: set[Fetched] = set()
        """On an ordered topic, what is out and may be released at any moment."""
        self._behind: list[Fetched] = []
        """Taken and not delivered, because they could overtake one of those."""
        self._proved = -inf
        self._stirred = time.monotonic()
        self._finished = self._saved = 0
        self._changed = asyncio.Event()
        self._urgent = asyncio.Event()
        self._settled = asyncio.Event()
        self._waiters: list[asyncio.Future[bool]] = []

    def serve(self, partitions: Iterable[Partition]) -> None:
        """Begin, or begin again, to read these partitions."""
        for partition in partitions:
            if self._cap is not None and self.partitions.get(partition.tp) is not partition:
                self._gained.add(partition.unit)
            if (old := self.partitions.get(partition.tp, partition)) is not partition:
                self._let_follow(list(old.out))
                _lose(old)
            self.partitions[partition.tp] = partition
            self._consumer.seek(partition.tp, partition.fetched)
            self._consumer.resume(partition.tp)
            self._paused.discard(partition.tp)
        self._turn = deque(self.partitions.values())
        self.serving = not self.ended
        self._stirred = time.monotonic()
        self._changed.set()
        self.poller.interrupt()

    async def receive(self, limit: int, clock: Clock) -> list[Delivery]:
        """Up to `limit` records, or none if a wait for them has ended."""
        if not self.serving:
            await self.poller.idle(_POLL_WAIT)
            return []
        wait = _POLL_WAIT
        if self._buffered():
            await self._fetch(limit, 0)
            now = clock.now()
            if (batch := self._take(limit, now)) or not self.serving:
                return batch
            due = min((p.due for p in self._buffered() if p.unit not in self._closed), default=inf)
            wait = min(max(due - now, 0.01), _CLOCK_WAIT)
        await self._fetch(limit, wait)
        return self._take(limit, clock.now())

    async def _fetch(self, limit: int, wait: float) -> None:
        """Move records from the client into those buffers that have room."""
        full = [partition for partition in self._turn if not partition.needs_fetch]
        # A partition that is merely left out keeps one raw fetch in the client, ready for when it
        # is wanted. That fetch delays the others a little, which a parked record is not worth.
        self._pause({partition.tp for partition in full if partition.retries or partition.overfull})
        wanted = self.partitions.keys() - {p.tp for p in full} if full else self.partitions
        most = min(max(limit, _LEAST_UNPACKED), _MOST_UNPACKED)
        fetched = await self.poller.poll(wanted, wait, most)
        for tp, records in fetched.items():
            self.partitions[tp].add(records)
            self._stirred = time.monotonic()
        # The next call may be hours away, and the client goes on fetching meanwhile.
        self._pause(self._paused | {tp for tp in fetched if self.partitions[tp].overfull})
        for tp in fetched:
            await self.catch_up(tp)

    async def catch_up(self, tp: TopicPartition) -> None:
        """Commit past what the client has read over: transaction markers and aborted records."""
        # This does not wait, since every partition that is served has been given a position.
        if self.serving:
            self.skip_to(tp, await self._consumer.position(tp))

    def skip_to(self, tp: TopicPartition, offset: int) -> int:
        """As `Partition.skip_to`, and commit that."""
        if count := self.partitions[tp].skip_to(offset):
            self._changed.set()
        return count

    def _pause(self, paused: set[TopicPartition]) -> None:
        """Pause these partitions, and no others."""
        if paused != self._paused:
            assigned = self._consumer.assignment()
            self._consumer.resume(*(self._paused - paused) & assigned)
            self._consumer.pause(*paused & assigned)
            self._paused = paused

    def _buffered(self) -> list[Partition]:
        return [partition for partition in self._turn if partition.buffer]

    def _take(self, limit: int, now: float) -> list[Delivery]:
        """The partitions take turns."""
        batch: list[Delivery] = []
        ready = self._buffered() if self.serving else []
        while ready and len(batch) < limit:
            share, again = max(1, (limit - len(batch)) // len(ready)), []
            for partition in ready:
                if (room := min(share, limit - len(batch), self._room(partition))) > 0:
                    taken = partition.take(room, now)
                    batch += self._not_behind(taken) if self._recalled else taken
                    if len(taken) == room and partition.buffer:
                        again.append(partition)
            ready = again
        for delivery in batch if self._gained else ():
            delivery.takeover = delivery.handle.unit in self._gained
            self._gained.discard(delivery.handle.unit)
        if batch:
            self._turn.rotate(-1 - self._turn.index(batch[-1].handle))
            self._changed.set()
        return batch

    def _not_behind(self, taken: list[Fetched]) -> list[Fetched]:
        keys = set(map(_key, self._recalled))
        self._behind += [record for record in taken if _key(record) in keys]
        # The commit that claims them must not wait for a delivery.
        self._changed.set()
        return [record for record in taken if _key(record) not in keys]

    def _let_follow(self, settled: Sequence[Delivery]) -> None:
        if self._recalled and not self._recalled.isdisjoint(settled):
            self._recalled.difference_update(settled)
            self._put_back_behind()

    def _put_back_behind(self) -> None:
        behind, self._behind = self._behind, []
        for partition in self._turn:
            partition.put_back(behind)

    @property
    def quiet(self) -> bool:
        """Whether nothing has come for a while, and every partition is in the next fetch."""
        return (
            self.serving
            and time.monotonic() - self._stirred > _QUIET_AFTER
            and all(p.needs_fetch and all(d.anchor for d in p.out) for p in self._turn)
        )

    @property
    def covered(self) -> bool:
        """Whether what was taken may be delivered: a crash would be counted, and we own it."""
        if self._lease is None:
            return True
        # A process that was frozen must not hand out its buffer before it has heard the news.
        return time.monotonic() - self._proved < self._lease / 2 and all(
            partition.next <= partition.covered for partition in self._turn if partition.out
        )

    def finish(self, deliveries: Sequence[Delivery]) -> bool:
        """Returns whether any of them was still held."""
        held = [delivery for delivery in deliveries if not delivery.lost]
        for partition, run in groupby(held, _partition):
            partition.finish(run)
        self._finished += len(held)
        self._let_follow(deliveries)
        self._moved()
        # What a cap or a gap has held back may go now.
        if any(partition.buffer and not partition.parked for partition in self._turn):
            self.poller.interrupt()
        return bool(held)

    async def flush(self) -> bool:
        """Whether everything that is finished by now gets committed."""
        finished = self._finished
        if self._saved < finished:
            await self.commit()
        return self._lease is None or self._saved >= finished

    def put_back(self, deliveries: Sequence[Delivery]) -> None:
        self._gained.update(delivery.handle.unit for delivery in deliveries if delivery.takeover)
        for partition in self._turn:
            partition.put_back(deliveries)
        self._let_follow(deliveries)
        self._moved()
        self.poller.interrupt()

    async def commit(self) -> bool:
        """Commit now. False if the partitions are no longer this worker's."""
        if self.ended or self._lease is None:
            return not self.ended
        waiter = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        self._changed.set()
        self._urgent.set()
        try:
            return bool(await waiter)
        finally:
            self._waiters.remove(waiter)

    async def keep_committing(self) -> None:
        """Make every commit, one at a time, until the assignment ends."""
        assert self._lease is not None
        try:
            while not self.ended:
                await self._changed.wait()
                await wait_for(self._urgent, _COMMIT_DELAY)
                self._changed.clear()
                self._urgent.clear()
                waiting = list(self._waiters)
                # aiokafka would retry for ever.
                async with asyncio.timeout(max(self._lease, 10)):
                    await self._commit(proof=bool(waiting))
                _answer(waiting, True)
        except (CommitFailedError, IllegalStateError):
            pass  # The group went on without this worker. aiokafka is already joining it again.
        finally:
            self.end()

    async def narrow(self, drain: float) -> list[TopicPartition]:
        """Before a join: give up all but the partitions that are still busy after `drain`.

        Returns those, with the ones that are to move anyway last. If none, `hand_over` is next.
        """
        await self._drain(drain)
        if not (busy := {partition.unit for partition in self._turn if partition.out}):
            return []
        self._leaving = {partition for partition in self._turn if partition.unit not in busy}
        self._member.joining = True
        if not await self.commit():
            return []
        self._turn = deque(partition for partition in self._turn if partition.unit in busy)
        self.partitions = {partition.tp: partition for partition in self._turn}
        self._leaving = set()
        kept = sorted(self._turn, key=lambda p: (p.awaited is not None, p.tp.partition))
        return [partition.tp for partition in kept]

    async def vacate(self, surplus: Collection[TopicPartition]) -> bool:
        """Wait until one of these is idle, and will stay so. False if there are none.

        A partition goes on as usual while the handlers that kept it here run, so that one long
        job does not hold up the rest. Then it starts no more.
        """
        units: dict[object, list[Partition]] = {p.unit: [] for p in self._turn if p.tp in surplus}
        self._closed = set()
        for partition in self._turn:
            if partition.unit not in units:
                partition.awaited = None
            else:
                units[partition.unit].append(partition)
                if partition.awaited is None:
                    partition.awaited = set(partition.out)
        while units and not self.ended:
            for unit, partitions in units.items():
                if all(d.anchor for p in partitions for d in p.out.intersection(p.awaited or ())):
                    if unit not in self._closed:
                        self._closed.add(unit)
                        self._recall(partitions)
                    if not any(partition.out for partition in partitions):
                        return True
            await asyncio.sleep(_VACATE_EVERY)
        return False

    async def hand_over(self, drain: float, patience: float) -> None:
        """Let running handlers finish for up to `drain`, and leave no mark of a crash."""
        await self._drain(drain)
        for partition in self._turn:
            _lose(partition)
        self._leaving = set(self._turn)
        if any(partition.claimed or partition.dirty for partition in self._turn):
            with suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    await self.commit()
        self.end()

    async def _drain(self, drain: float) -> None:
        self.serving = False
        self._recall(self._turn)
        with suppress(TimeoutError):
            async with asyncio.timeout(drain):
                # A commit tells a rebalance that waits for us from one that is already over.
                while drain and self._holding and await self.commit() and self._holding:
                    self._settled.clear()
                    await wait_for(self._settled, 0.25)

    def _recall(self, partitions: Iterable[Partition]) -> None:
        self._put_back_behind()
        # The poll under way would otherwise read the next assignment before it is positioned.
        self.poller.interrupt()
        recalled = [delivery for partition in partitions for delivery in partition.out]
        if self._cap is not None:
            self._recalled.update(recalled)
        with outside():
            for delivery in recalled:
                delivery.recall()

    def stop_waiting(self) -> None:
        """Let whoever waits for a commit or for records go on without."""
        _answer(self._waiters, False)
        self.poller.interrupt()

    def end(self) -> None:
        self.ended = True
        self.serving = False
        for partition in self._turn:
            _lose(partition)
            partition.buffer.clear()
        self.stop_waiting()
        self._moved()

    @property
    def _holding(self) -> bool:
        return any(partition.out for partition in self._turn)

    async def _commit(self, *, proof: bool) -> None:
        chosen = [p for p in self._turn if p.dirty or (p.claimed and p in self._leaving)]
        if proof and not chosen:
            chosen = [p for p in self._turn if p.claimed][:1]
        if self.ended or not chosen:
            return
        began, finished = time.monotonic(), self._finished
        states = {p: p.snapshot(leaving=p in self._leaving) for p in chosen}
        await self._member.commit({p.tp: state.dump() for p, state in states.items()})
        self._proved, self._saved = began, finished
        for partition, state in states.items():
            partition.covered = state.held

    def _room(self, partition: Partition) -> int:
        if partition.unit in self._closed:
            return 0
        if self._cap is None:
            return len(partition.buffer)
        return self._cap - sum(len(p.out) for p in self._turn if p.unit == partition.unit)

    def _moved(self) -> None:
        self._changed.set()
        if not self.serving and not self._holding:
            self._settled.set()


def _key(record: Fetched) -> object:
    """As the core orders them."""
    return record.headers.get(Header.KEY) or record.partition


def _lose(partition: Partition) -> None:
    lost = partition.withdraw(partition.out)
    with outside():
        for delivery in lost:
            delivery.lose()


def _answer(waiters: Iterable[asyncio.Future[bool]], result: bool) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(result)
