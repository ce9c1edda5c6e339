"""A pass over a side queue: take entries without acknowledging them, and return them at the end."""

import asyncio
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

from aiormq import Channel
from aiormq.abc import DeliveredMessage

from unibus.driver import Browser, Busy, Delivery, UnibusError
from unibus_rabbitmq.client.connection import AmqpConnection
from unibus_rabbitmq.client.errors import translating
from unibus_rabbitmq.layout import NO_TIMEOUT
from unibus_rabbitmq.wire import decode

PAGE = 1000
SILENCE = 2.0
RETURN_TIMEOUT = 2.0


async def count_all(connection: AmqpConnection, queue: str, own: int = 0) -> int:
    """Raises Busy if others hide entries: a cancelled consumer counts for as long as it has any."""
    ready, consumers = await connection.look(queue)
    if consumers > own:
        raise Busy(f'Another reader holds entries of "{queue}". Try again once it has ended.')
    return ready


class RabbitBrowser(Browser):
    def __init__(
        self, connection: AmqpConnection, channel: Channel, queue: str, count: int, whole: bool
    ) -> None:
        self._whole = whole
        self._connection = connection
        self._channel = channel
        self._queue = queue
        self._inbox: asyncio.Queue[DeliveredMessage] = asyncio.Queue()
        self._left = count
        """New entries join the tail, so the pass ends after as many as there were at its start."""
        self._held: dict[int, str | None] = {}  # The consumer of each delivery tag.
        self._ahead: list[Delivery] = []
        self._last_tag = 0

    async def next(self, limit: int) -> Sequence[Delivery]:
        if len(self._ahead) < limit and self._left > 0:
            with translating(self._connection.peer):
                await self._fetch(min(limit - len(self._ahead), self._left, PAGE))
        page, self._ahead = self._ahead[:limit], self._ahead[limit:]
        return page

    async def _fetch(self, wanted: int) -> None:
        if not (ready := await self._connection.count(self._queue)):
            # A queue that is slow to answer is counted as empty, so wait for it and ask again.
            await self._consume(0)
            ready = await self._connection.count(self._queue)
        # A quorum queue gives one consumer at most 2,000 entries, but a cancelled consumer keeps
        # what it has. So each page has its own.
        if ready:
            await self._consume(min(wanted, ready))
        if not self._ahead:
            if self._whole:  # The rest have expired, or a reader that began meanwhile has them.
                await count_all(self._connection, self._queue, len(set(self._held.values())))
            self._left = 0

    async def _consume(self, expected: int) -> None:
        """Take that many entries, or with 0 at most one, and wait for the queue's log.

        Never by basic.get, which has the queue's own consumer timeout. That of a queue of
        format 1 can crash RabbitMQ 4.3.
        """
        # Fewer come if some expire, or another browser takes them first.
        async with self._consuming(max(expected, 1)):
            await self._take(expected)

    @asynccontextmanager
    async def _consuming(self, prefetch: int) -> AsyncIterator[None]:
        channel, inbox = self._channel, self._inbox
        await channel.basic_qos(prefetch_count=prefetch)
        consumer = await channel.basic_consume(self._queue, inbox.put, arguments=NO_TIMEOUT)
        yield
        await channel.basic_cancel(consumer.consumer_tag or "")
        while not inbox.empty():
            self._keep(inbox.get_nowait())

    async def _take(self, expected: int) -> bool:
        """Whether that many came."""
        with suppress(TimeoutError):
            async with asyncio.timeout(SILENCE) as silence:
                for _ in range(expected):
                    self._keep(await self._inbox.get())
                    silence.reschedule(asyncio.get_running_loop().time() + SILENCE)
            return True
        return False

    def _keep(self, message: DeliveredMessage) -> None:
        delivery = decode(message)
        # The client drops what arrives for a cancelled consumer, and the pass must not skip it.
        if self._left and delivery.handle != self._last_tag + 1:
            raise Busy(f'RabbitMQ was too slow to deliver the entries of "{self._queue}".')
        self._last_tag = delivery.handle
        self._held[delivery.handle] = message.consumer_tag
        if self._left > 0:
            self._left -= 1
            self._ahead.append(delivery)

    async def remove(self, deliveries: Sequence[Delivery]) -> None:
        with translating(self._connection.peer):
            for delivery in deliveries:
                if delivery.handle in self._held:
                    del self._held[delivery.handle]
                    await self._channel.basic_ack(delivery.handle, wait=False)
            # AMQP confirms no acknowledgement, but a consumer passes through the queue's log behind
            # them. The broker holds back all but the first 32 until those are applied, hence two.
            for _ in range(2 if len(deliveries) > 1 else 1):
                await self._consume(0)

    async def close(self) -> None:
        connection, channel = self._connection, self._channel
        try:
            with suppress(UnibusError, TimeoutError):
                async with asyncio.timeout(RETURN_TIMEOUT + len(self._held) / 2000):
                    if not self._held or channel.is_closed:
                        return
                    expected = await connection.count(self._queue) + len(self._held)
                    await connection.close_channel(channel)
                    # The queue learns of the close a moment later. Another pass may take them then.
                    ready, consumers = await connection.look(self._queue)
                    while ready < expected and consumers:
                        await asyncio.sleep(0.01)
                        ready, consumers = await connection.look(self._queue)
        finally:
            self._held.clear()
            connection.discard(channel)


class JournalBrowser(RabbitBrowser):
    """Reads until it holds all there is. By a count, new entries could pass for hidden ones."""

    _ended = False

    async def next(self, limit: int) -> Sequence[Delivery]:
        self._left = 0 if self._ended else sys.maxsize
        return await super().next(limit)

    async def _fetch(self, wanted: int) -> None:
        connection, own = self._connection, len(set(self._held.values()))
        ready = await count_all(connection, self._queue, own)
        # A consumer with room takes each new entry, so the queue is seen empty while others write.
        async with self._consuming(wanted):
            await self._channel.basic_qos(prefetch_count=1)  # Waits until the queue has it.
            more, consumers = await connection.look(self._queue)
            # A queue that is slow to answer counts no consumer, and no entry either.
            if consumers != own + 1 or not await self._take(min(wanted, ready)):
                raise Busy(f'Another reader holds entries of "{self._queue}", or it is slow.')
        if not more:
            self._ended, self._left = True, 0
