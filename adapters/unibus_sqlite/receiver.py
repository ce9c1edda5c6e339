"""One worker's leases on one group."""

import asyncio
import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from sqlite3 import Connection

from unibus.driver import Busy, Clock, Delivery, GroupSpec, Receiver, SqliteFile, UnibusError
from unibus_sqlite import notes, queue, topology, upkeep
from unibus_sqlite.schema import encode, new_id
from unibus_sqlite.wakeups import Poller, Waiter, wake


@dataclass(eq=False, repr=False)
class SqliteReceiver(Receiver):
    lease: float = field(init=False)
    file: SqliteFile
    clock: Clock
    poller: Poller
    spec: GroupSpec
    group: topology.Group
    window: int
    on_close: Callable[[], object]

    def __post_init__(self) -> None:
        self.lease = self.spec.lease
        self._ordered = self.group.topic.spec.ordered
        self._lane_bytes = self.spec.prefetch_bytes / self.group.topic.spec.partitions
        self._waiter = Waiter(self.group)
        self._urgent: int | None = None
        self._held: dict[int, Delivery] = {}
        # Set on the connection's thread, which finishes a lease even if `receive` was cancelled.
        self._unseen: list[Delivery] = []

    async def receive(self, limit: int) -> Sequence[Delivery]:
        waiter = self._waiter
        self.poller.add(waiter)
        try:
            while True:
                waiter.event.clear()
                room = self._room(limit)
                waiter.lanes, waiter.due = encode(list(room)), math.inf
                try:
                    due = await self.file.read(self._take, room, waiter.lanes, limit)
                except Busy:
                    due = self.clock.now() + 0.1
                if self._unseen:
                    return self._hand_over()
                waiter.due = due
                if (wait := due - self.clock.now()) > 0:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(wait if wait < math.inf else None):
                            await waiter.event.wait()
        finally:
            self.poller.remove(waiter)

    def _room(self, limit: int) -> dict[int, int]:
        if not self._ordered:
            return dict.fromkeys(self.group.lanes, limit)
        room, weight = dict.fromkeys(self.group.lanes, self.window), Counter[int]()
        for delivery in self._held.values():
            if not delivery.lost and (lane := delivery.partition) in room:
                room[lane] -= 1
                weight[lane] += len(delivery.body)
        return {lane: n for lane, n in room.items() if n > 0 and weight[lane] < self._lane_bytes}

    def _take(self, db: Connection, room: dict[int, int], lanes: str, limit: int) -> float:
        due = queue.next_due(db, self.group, lanes)
        if due <= self.clock.now():
            # A lease need not outlive a power cut, since its holder does not.
            with self.file.transaction(db, sync=False):
                taken = self._lease(db, room, limit)
            self._unseen = taken
        return due

    def _lease(self, db: Connection, room: dict[int, int], limit: int) -> list[Delivery]:
        now = self.clock.now()
        if not self._ordered:
            # The aim stays put between steps, so that busy publishers cannot keep it out of reach.
            self._urgent = self._urgent or queue.newest_urgent(db, self.group)
            if self._urgent is None:
                room = {0: limit}
            elif not queue.catch_up(db, self.group, self._urgent, now):
                return []
            self._urgent = None
        return queue.lease(db, self.group, room, limit, new_id(), now, now + self.lease)

    def _hand_over(self) -> list[Delivery]:
        deliveries, self._unseen = self._unseen, []
        for delivery in deliveries:
            earlier = self._held.get(delivery.handle[0])
            self._held[delivery.handle[0]] = delivery
            if earlier is not None and not earlier.lost:
                earlier.lose()
        return deliveries

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        def finish(db: Connection, ids: str) -> None:
            queue.finish(db, self.group.topic.id, ids, self.clock.now())

        await self._change(deliveries, finish, sync=True)
        self._forget(deliveries)
        if self._ordered:
            wake(self.group.id)

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        await self._change(deliveries, queue.release)
        self._forget(deliveries)
        wake(self.group.id)

    async def set_aside(self, deliveries: Sequence[Delivery], note: str, until: float) -> None:
        def write(db: Connection, ids: str) -> None:
            for entry in json.loads(ids):
                notes.write(db, entry, note, max(until, self.clock.now()))

        await self._change(deliveries, write, sync=True)
        self._forget(deliveries)
        wake(self.group.id)

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        await self._change(
            deliveries, lambda db, ids: queue.extend(db, ids, self.clock.now() + self.lease)
        )

    async def _change(
        self,
        deliveries: Sequence[Delivery],
        change: Callable[[Connection, str], None],
        *,
        sync: bool = False,
    ) -> None:
        """Apply a change to the deliveries that are still ours, and lose the others."""
        live = [delivery for delivery in deliveries if not delivery.lost]

        def job(db: Connection) -> str:
            ids = queue.owned(db, live)
            change(db, ids)
            return ids

        while live:
            try:
                kept = set(json.loads(await self.file.write(job, sync=sync)))
            except Busy:
                await asyncio.sleep(0.1)
                continue
            # One that was settled while this call waited is gone, but not lost.
            gone = [d for d in live if d.handle[0] not in kept and self._held.get(d.handle[0]) is d]
            if gone:
                self._forget(gone)
                self._waiter.event.set()
                for delivery in gone:
                    delivery.lose()
            return

    def _forget(self, deliveries: Sequence[Delivery]) -> None:
        for delivery in deliveries:
            if self._held.get(delivery.handle[0]) is delivery:
                del self._held[delivery.handle[0]]

    async def close(self) -> None:
        self.on_close()
        held, self._held = list(self._held.values()), {}
        # Whatever cannot be done now happens when the leases, or the temporary group, expire.
        with suppress(UnibusError, TimeoutError):
            async with asyncio.timeout(1):
                if self.spec.temporary:
                    await self.file.write(topology.retire_group, self.group.id, sync=False)
                    await upkeep.clear(self.file, [self.group.id])
                else:
                    await self.file.read(self._hand_back, held)
                    wake(self.group.id)

    def _hand_back(self, db: Connection, held: list[Delivery]) -> None:
        if held or self._unseen:
            with self.file.transaction(db, sync=False):
                queue.release(db, queue.owned(db, self._unseen))
                queue.release(db, queue.owned(db, held), clean=False)
            self._unseen = []
