"""Parts of the port for a broker that is a database, where a delivery is a lease on a row."""

import asyncio
from abc import abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from unibus.driver.config import Config
from unibus.driver.headers import decode_headers
from unibus.driver.model import Delivery, GroupSpec
from unibus.driver.tasks import cancel_and_wait, spawn, uninterrupted, wait_for
from unibus.driver.transport import Browser, Receiver, Transactional, Transport
from unibus.errors import Busy, UnibusError


class TableTransport(Transport, Transactional):
    """Keeps temporary groups for as long as their receivers, and reports what has expired."""

    sweep_interval = 2.0
    temporary_life = 60.0
    """Seconds for which a temporary group outlives its process's last sign of life."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.tasks: Sequence[asyncio.Task[None]] = ()
        self.joined: set[Any] = set()
        """The open receivers."""

    @abstractmethod
    async def join(self, group: GroupSpec, window: int) -> "LeasingReceiver":
        """As `receiver`, for a group that has been declared."""

    @abstractmethod
    async def tend(self, groups: dict[int, GroupSpec]) -> None:
        """Keep the temporary ones of these alive, and call `report_expired` for any."""

    def start(self, *jobs: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Call this in `open`. The jobs run until `stop`."""
        self.tasks = self.tasks or [spawn(job()) for job in (*jobs, self._keep_tending)]

    async def stop(self, closing: Awaitable[None]) -> None:
        tasks, self.tasks = self.tasks, ()
        try:
            await closing
        finally:
            for receiver in self.joined:
                receiver.news.set()  # It meets the error itself, and raises it.
            await uninterrupted(cancel_and_wait(tasks, timeout=1))

    async def _keep_tending(self) -> None:
        # A task of its own, because a sweep of a huge backlog can take longer than a group lives.
        while True:
            await asyncio.sleep(self.sweep_interval)
            if self.joined:
                with suppress(UnibusError):  # If a group expires meanwhile, its receiver says so.
                    await self.tend({receiver.id: receiver.group for receiver in self.joined})

    def report_expired(self, group: GroupSpec, count: int) -> None:
        if count:
            reason = f"they outlived the retention of {group.topic.retention:g} s"
            self.config.notices.lost(group, count, reason)

    async def receiver(self, group: GroupSpec, window: int) -> Receiver:
        try:
            if group.temporary:
                await self.declare_group(group)
            receiver = await self.join(group, window)
            with suppress(Busy):  # The next round will.
                await self.tend({receiver.id: group})
        except BaseException:
            await uninterrupted(self.leave(group))
            raise
        self.joined.add(receiver)
        return receiver

    async def leave(self, group: GroupSpec) -> None:
        if group.temporary:
            with suppress(UnibusError, TimeoutError):  # Failing this, it expires.
                async with asyncio.timeout(1):
                    await self.delete_group(group.topic.name, group.name)


class LeasingReceiver(Receiver):
    """One worker's leases on the group with this `id`. A handle begins with its entry's id."""

    lease: float
    close_timeout = 2.0

    def __init__(self, transport: TableTransport, group: GroupSpec, id: int, window: int) -> None:
        self.group, self.id, self.lease = group, id, group.lease
        self.clock = transport.config.clock
        self.news = asyncio.Event()
        """Set it to have `receive` look again."""
        self._transport, self._window = transport, window
        self._held: dict[int, Delivery] = {}
        self._claiming: asyncio.Task[tuple[list[Delivery], float | None]] | None = None
        # Two statements that change the same rows in another order would deadlock.
        self._settling = asyncio.Lock()

    @abstractmethod
    async def claim(self, limit: int) -> tuple[list[Delivery], float | None]:
        """Lease what is due, and say for how many seconds to wait for `news` if nothing is."""

    @abstractmethod
    async def apply(
        self, action: str, deliveries: Sequence[Delivery], wait: float, note: str | None
    ) -> Collection[int]:
        """Change the entries that are still ours, and return their ids. May raise `Busy`.

        "ack" deletes them. "release", "extend" and "aside" make them due after `wait`, as those
        methods of the port say. "abandon" is a release that counts as a delivery.
        """

    def room(self, partitions: Iterable[int]) -> dict[int, int]:
        """How many more to take of each partition that has not had its share."""
        room, weight = dict.fromkeys(partitions, self._window), Counter[int]()
        for delivery in self._held.values():
            if not delivery.lost and (partition := delivery.partition) in room:
                room[partition] -= 1
                weight[partition] += len(delivery.body)
        share = self.group.prefetch_bytes / len(room)
        return {p: count for p, count in room.items() if count > 0 and weight[p] < share}

    async def receive(self, limit: int) -> Sequence[Delivery]:
        while True:
            self.news.clear()
            # Shielded, so that `close` can hand back what a cancelled call had leased.
            self._claiming = self._claiming or spawn(self.claim(limit))
            deliveries, wait = await asyncio.shield(self._claiming)
            self._claiming = None
            for delivery in deliveries:
                earlier = self._held.get(delivery.handle[0])
                self._held[delivery.handle[0]] = delivery
                if earlier is not None and not earlier.lost:
                    earlier.lose()
            if deliveries:
                return deliveries
            await wait_for(self.news, wait)

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        await self._settle("ack", deliveries)

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        await self._settle("release", deliveries)

    async def set_aside(self, deliveries: Sequence[Delivery], note: str, until: float) -> None:
        await self._settle("aside", deliveries, max(0.0, until - self.clock.now()), note)

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        await self._settle("extend", deliveries, self.lease)

    async def _settle(
        self, action: str, deliveries: Sequence[Delivery], wait: float = 0, note: str | None = None
    ) -> None:
        """Apply an action to the deliveries that are still ours, and lose the others."""
        async with self._settling:
            # One that was settled while this call waited is gone, but not lost.
            live = [d for d in deliveries if not d.lost and self._held.get(d.handle[0]) is d]
            kept = await self._persist(action, live, wait, note)
            for delivery in live:
                id = delivery.handle[0]
                if (action != "extend" or id not in kept) and self._held.get(id) is delivery:
                    del self._held[id]
                if id not in kept and not delivery.lost:
                    delivery.lose()
            if (self.group.topic.ordered and action != "extend") or len(kept) < len(live):
                self.news.set()

    async def _persist(
        self, action: str, deliveries: Sequence[Delivery], wait: float = 0, note: str | None = None
    ) -> set[int]:
        while deliveries:
            with suppress(Busy):
                return set(await self.apply(action, deliveries, wait, note))
            await asyncio.sleep(0.1)
        return set()

    async def close(self) -> None:
        self._transport.joined.discard(self)
        held, self._held = list(self._held.values()), {}
        claiming, self._claiming = self._claiming, None
        try:
            # Whatever cannot be done now happens when the leases expire.
            with suppress(UnibusError, TimeoutError):
                async with asyncio.timeout(self.close_timeout):
                    if not self.group.temporary:
                        await self._persist("abandon", held)
                        await self._persist("release", (await claiming)[0] if claiming else ())
        finally:
            if claiming and not claiming.cancel() and not claiming.cancelled():
                claiming.exception()  # Nobody is left to hear of it.
            await cancel_and_wait([claiming])
            await self._transport.leave(self.group)


@dataclass
class PagedBrowser(Browser):
    """Pages through a side queue's rows by their ids. It hides nothing from other browsers."""

    name: str
    """The start of each `broker_id`."""
    page: Callable[[int, int], Awaitable[list[Any]]]
    """Gives the id, headers and body of so many rows after an id, as far as the pass goes."""
    delete: Callable[[list[int]], Awaitable[object]]
    _after = 0

    async def next(self, limit: int) -> Sequence[Delivery]:
        if rows := await self.page(self._after, limit):
            self._after = rows[-1][0]
        return [
            Delivery(body, decode_headers(headers), broker_id=f"{self.name}-{id}", handle=id)
            for id, headers, body in rows
        ]

    async def remove(self, deliveries: Sequence[Delivery]) -> None:
        await self.delete([delivery.handle for delivery in deliveries])

    async def close(self) -> None:
        """A pass holds nothing."""
