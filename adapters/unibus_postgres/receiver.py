"""One worker's leases on one group."""

import asyncio
import secrets
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from unibus.driver import (
    Busy,
    Clock,
    Delivery,
    GroupSpec,
    Receiver,
    UnibusError,
    cancel_and_wait,
    decode_headers,
    spawn,
    wait_for,
)
from unibus_postgres.database import Database
from unibus_postgres.wakeups import Wakeups
from unibus_postgres.wire import array

_PRIORITIES = range(9, -1, -1)


@dataclass(eq=False, repr=False)
class PostgresReceiver(Receiver):
    lease: float = field(init=False)
    database: Database
    clock: Clock
    wakeups: Wakeups
    spec: GroupSpec
    ids: tuple[int, int]
    window: int
    on_close: Callable[[], Awaitable[None]]

    def __post_init__(self) -> None:
        self.lease = self.spec.lease
        self._topic, self._group = self.ids
        self._ordered = self.spec.topic.ordered
        self._partitions = deque(range(self.spec.topic.partitions))
        self._partition_bytes = self.spec.prefetch_bytes / self.spec.topic.partitions
        self._held: dict[int, Delivery] = {}
        self._claiming: asyncio.Task[tuple[list[Delivery], float | None]] | None = None
        self._seen: str | None = None
        self._floors: str | None = None
        self._floors_until = 0.0
        # Two statements that change the same rows in another order would deadlock.
        self._settling = asyncio.Lock()
        self._news = asyncio.Event()
        self.wakeups.waiters[self._news] = str(self._topic), self.spec.name
        self.wakeups.wanted.set()

    async def receive(self, limit: int) -> Sequence[Delivery]:
        pause = 0.02
        while True:
            self._news.clear()
            # Shielded, so that `close` can hand back what a cancelled call had leased.
            self._claiming = self._claiming or spawn(self._claim(limit))
            deliveries, wait = await asyncio.shield(self._claiming)
            self._claiming = None
            for delivery in deliveries:
                earlier = self._held.get(delivery.handle[1])
                self._held[delivery.handle[1]] = delivery
                if earlier is not None and not earlier.lost:
                    earlier.lose()
            if deliveries:
                return deliveries
            await wait_for(self._news, pause if wait is None else min(pause, max(wait, 0.002)))
            pause = min(pause * 2, 0.5 if self.wakeups.listening else 0.1)

    def _room(self, limit: int) -> dict[int, int]:
        """How many to take from each lane, in the order in which to look."""
        if not self._ordered:
            return dict.fromkeys(_PRIORITIES, limit)
        self._partitions.rotate()
        room, weight = dict.fromkeys(self._partitions, self.window), Counter[int]()
        for delivery in self._held.values():
            if not delivery.lost and (lane := delivery.partition) in room:
                room[lane] -= 1
                weight[lane] += len(delivery.body)
        return {p: n for p, n in room.items() if n > 0 and weight[p] < self._partition_bytes}

    async def _claim(self, limit: int) -> tuple[list[Delivery], float | None]:
        room, token, began = self._room(limit), secrets.randbits(62), time.monotonic()
        # An entry that was slow to commit can lie below the floors, so look there now and then.
        floors = self._floors if began < self._floors_until else None
        try:
            first, *rows = await self.database.rows(
                "SELECT * FROM unibus_claim(%s, %s, %s, %s, %s, %s, %s, %s)",
                *(self._group, limit, self.lease, token, array(room), array(room.values())),
                *(self._seen, floors),
            )
        except Busy:
            return [], None
        self._seen, self._floors, wait = first[-3:]
        if floors is None:
            self._floors_until = began + min(max(1, 20 * (time.monotonic() - began)), 10)
        return [
            # A message that was deleted by hand comes empty, and so ends as a dead letter.
            Delivery(
                body or b"",
                decode_headers(headers or ""),
                count,
                lane if self._ordered else None,
                f"{self._topic}-{message}",
                (message, id, token),
                holds_back=followed,
                note=note or "",
            )
            for message, id, count, lane, headers, body, followed, note, _, _, _ in rows
        ], wait

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        await self._settle("ack", deliveries)
        if self._ordered:
            self._news.set()

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        await self._settle("release", deliveries)
        self.wakeups.announce(self._topic)

    async def set_aside(self, deliveries: Sequence[Delivery], note: str, until: float) -> None:
        await self._settle("aside", deliveries, max(0.0, until - self.clock.now()), note)
        self._news.set()

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        await self._settle("extend", deliveries, self.lease)

    async def _settle(
        self, action: str, deliveries: Sequence[Delivery], wait: float = 0, note: str | None = None
    ) -> None:
        """Apply an action to the deliveries that are still ours, and lose the others."""
        async with self._settling:
            # One that was settled while this call waited is gone, but not lost.
            live = [d for d in deliveries if not d.lost and self._held.get(d.handle[1]) is d]
            kept = await self._apply(action, live, wait, note)
            for delivery in live:
                id = delivery.handle[1]
                if (action != "extend" or id not in kept) and self._held.get(id) is delivery:
                    del self._held[id]
                if id not in kept and not delivery.lost:
                    delivery.lose()
                    self._news.set()

    async def _apply(
        self, action: str, deliveries: Sequence[Delivery], wait: float = 0, note: str | None = None
    ) -> set[int]:
        while deliveries:
            try:
                kept = await self.database.value(
                    "SELECT unibus_settle(%s, %s, %s, %s, %s, %s, %s, %s, %s)::text",
                    *(self._topic, self._group, self._ordered, action, float(wait), note),
                    *map(array, zip(*(d.handle for d in deliveries), strict=True)),
                )
                return {int(id) for id in kept[1:-1].split(",") if id}
            except Busy:
                await asyncio.sleep(0.1)
        return set()

    async def close(self) -> None:
        self.wakeups.waiters.pop(self._news, None)
        held, self._held = list(self._held.values()), {}
        claiming, self._claiming = self._claiming, None
        # Whatever cannot be done now happens when the leases expire.
        try:
            with suppress(UnibusError, TimeoutError):
                async with asyncio.timeout(2):
                    unseen = (await claiming)[0] if claiming else []
                    await self._apply("release", unseen)
                    await self._apply("abandon", held)
                    if unseen or held:
                        self.wakeups.announce(self._topic)
        finally:
            await cancel_and_wait([claiming])
            await self.on_close()
