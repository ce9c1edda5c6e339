"""Receiving from a memory broker, and browsing its side queues."""

import asyncio
import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from unibus.driver import Browser, Config, Delivery, Disconnected, NotFound, Receiver
from unibus.driver.tasks import cancel_and_wait, spawn
from unibus_memory.broker import Queue, Record


@dataclass(eq=False, repr=False)
class MemoryReceiver(Receiver):
    queue: Queue
    lock: threading.Lock
    config: Config
    window: int
    on_close: "Callable[[MemoryReceiver], None]"

    def __post_init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._changed = asyncio.Event()
        self._held: dict[Delivery, None] = {}
        self._partitions: Counter[int | None] = Counter()
        self._closed = False

    async def receive(self, limit: int) -> Sequence[Delivery]:
        queue = self.queue
        while True:
            self.tidy()
            with self.lock:
                if self._closed:
                    raise Disconnected("The receiver has closed.")
                if queue.deleted:
                    raise NotFound(f'The group "{queue.spec.name}" has been deleted.')
                if records := queue.take(limit, self._partitions, self.window):
                    deliveries = list(map(Record.delivery, records))
                    if queue.behind:
                        for delivery in deliveries:
                            delivery.holds_back = bool(queue.behind[delivery.handle.envelope.key])
                    self._held.update(dict.fromkeys(deliveries))
                    return deliveries
                due = queue.delayed[0][0] if queue.delayed else None
                self._changed.clear()
                queue.waiters.add(self._wake)
            await self._wait(due)

    def tidy(self) -> None:
        """Enforce retention, and report what it has taken from the group."""
        queue = self.queue
        with self.lock:
            queue.tidy(self.config.clock.now())
            lost, queue.lost = queue.lost, 0
        if lost:
            reason = f"they outlived the retention of {queue.spec.topic.retention:g} s"
            self.config.notices.lost(queue.spec, lost, reason)

    async def _wait(self, due: float | None) -> None:
        if due is None:
            await self._changed.wait()
            return
        alarm = spawn(self.config.clock.sleep_until(due))
        alarm.add_done_callback(lambda _: None if alarm.cancelled() else self._changed.set())
        try:
            await self._changed.wait()
        finally:
            await cancel_and_wait([alarm])

    def _wake(self) -> None:
        if threading.get_ident() == self._thread:
            self._changed.set()
        else:
            with contextlib.suppress(RuntimeError):  # Its loop has closed.
                self._loop.call_soon_threadsafe(self._changed.set)

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        with self.lock:
            records = self._let_go(deliveries)
            if self.queue.spec.topic.ordered:
                for record in records:
                    self.queue.finish(record, self.config.clock.now())
                self.queue.wake()

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        with self.lock:
            self.queue.ready.extendleft(reversed(self._let_go(deliveries)))
            self.queue.wake()

    async def set_aside(self, deliveries: Sequence[Delivery], note: str, until: float) -> None:
        with self.lock:
            for record in self._let_go(deliveries):
                record.crashes = 0
                self.queue.set_aside(record, note, until, self.config.clock.now())

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        """There is no lease: a worker cannot die without its broker."""

    async def close(self) -> None:
        self._closed = True
        unsettled = list(self._held)
        for delivery in unsettled:
            delivery.handle.crashes += 1
            delivery.lose()
        await self.release(unsettled)
        self._changed.set()
        self.on_close(self)

    def _let_go(self, deliveries: Sequence[Delivery]) -> list[Record]:
        records = [d.handle for d in deliveries if self._held.pop(d, False) is None]
        self.queue.in_flight.difference_update(records)
        if self.queue.spec.topic.ordered:
            self._partitions.subtract(record.envelope.partition for record in records)
        return records


class MemoryBrowser(Browser):
    def __init__(self, side_queue: dict[Record, None], lock: threading.Lock) -> None:
        self._side_queue = side_queue
        self._lock = lock
        self._unseen = filter(side_queue.__contains__, list(side_queue))

    async def next(self, limit: int) -> Sequence[Delivery]:
        return [record.delivery() for record in islice(self._unseen, limit)]

    async def remove(self, deliveries: Sequence[Delivery]) -> None:
        with self._lock:
            for delivery in deliveries:
                self._side_queue.pop(delivery.handle, None)

    async def close(self) -> None:
        """A pass hides nothing."""
