"""A group of a topic that is not durable: a core NATS queue group, and its retries in JetStream."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from unibus.driver import Delivery, GroupSpec, UnibusError
from unibus_nats import errors, wire
from unibus_nats.client.connection import Connection, Message
from unibus_nats.receiver import CLOSE_SECONDS, NatsReceiver, ReconnectState

_BYTES_BESIDE_BODY = 1024


class CoreNatsReceiver(NatsReceiver):
    """A delivery from the queue group has no handle: there is nothing to settle or to renew."""

    def __init__(self, connection: Connection, group: GroupSpec, state: ReconnectState) -> None:
        super().__init__(connection, group, state)
        routes = None, group.name if group.addressed else ">"
        self._subjects = [self.names.topic.routed(None, route) for route in routes]
        self._leaves: list[Callable[[], Awaitable[None]]] = []
        self._live: deque[Delivery] = deque()
        self._bytes = self._dropped = 0
        self._forbidden: set[str] = set()

    async def open(self) -> None:
        await super().open()
        for subject in self._subjects:
            leave = await self.connection.subscribe(subject, self._on_live, self.names.own_consumer)
            self._leaves.append(leave)
        await self.connection.flush()
        for subject in self._subjects:
            if subject.lower() in self._forbidden:
                raise errors.denied(self.connection.who, "subscribe", subject)

    async def receive(self, limit: int) -> Sequence[Delivery]:
        if self._live and not self.arrived:
            await self.ask(limit, time.monotonic())  # Or a busy topic would starve the retries.
        return await super().receive(limit)

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        await super().ack([delivery for delivery in deliveries if delivery.handle])

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        await super().extend([delivery for delivery in deliveries if delivery.handle])

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        await self._store([delivery for delivery in deliveries if not delivery.handle])
        await super().release([delivery for delivery in deliveries if delivery.handle])

    async def close(self) -> None:
        try:
            while self._leaves:
                await self._leaves.pop()()
            unseen = list(self._live)
            self._live.clear()
            with suppress(UnibusError, TimeoutError):
                async with asyncio.timeout(2 * CLOSE_SECONDS):
                    await self._store(unseen)
        finally:
            self._report()
            await super().close()

    def on_denied(self, subject: str) -> None:
        self._forbidden |= {subject} & {ours.lower() for ours in self._subjects}
        super().on_denied(subject)

    def take(self, limit: int, now: float) -> list[Delivery]:
        batch = super().take(limit, now)
        while self._live and len(batch) < limit:
            batch.append(self._live.popleft())
            self._bytes -= len(batch[-1].body) + _BYTES_BESIDE_BODY
        return batch

    async def _on_live(self, message: Message) -> None:
        # Core NATS has no flow control, so what a worker has no room for is dropped.
        if self._bytes < self.group.prefetch_bytes:
            self._bytes += len(message.data) + _BYTES_BESIDE_BODY
            self._live.append(Delivery(message.data, wire.decode(message.headers)))
            self.wake()
        else:
            self._dropped += 1

    async def look(self) -> None:
        self._report()
        await super().look()

    def _report(self) -> None:
        if self._dropped:
            count, self._dropped = self._dropped, 0
            reason = "this worker fell too far behind a topic with durable=False"
            self.state.config.notices.lost(self.group, count, reason)

    async def _store(self, deliveries: Sequence[Delivery]) -> None:
        """Hand messages back by way of the retry stream, as far as it takes them."""
        if self.group.temporary:
            return
        room = self.connection.max_payload
        copies = [(self.names.due, d.body, wire.encode(d.headers, {})) for d in deliveries]
        copies = [copy for copy in copies if len(copy[1]) + wire.size(copy[2]) <= room]
        for start in range(0, len(copies), 256):
            await self.connection.exchange(copies[start : start + 256], CLOSE_SECONDS)
