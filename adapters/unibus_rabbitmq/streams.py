"""Reading a stream, or a quorum queue that stands in for one."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import Any, Self

from aiormq import Channel
from aiormq.abc import DeliveredMessage

from unibus.driver import BrokerError, Envelope, Header
from unibus_rabbitmq.client.connection import AmqpConnection
from unibus_rabbitmq.client.errors import refuses_argument, translating
from unibus_rabbitmq.sender import publish

PREFETCH = 256
SILENCE = 3.0
QUEUE_PREFETCH = 2000
"""The most that a quorum queue gives one consumer."""
TURN_TIMEOUT = 10.0
OFFSET = "x-stream-offset"
CONTENT_TYPE = "application/json"


async def append(
    connection: AmqpConnection, stream: str, body: bytes, headers: dict[str, str]
) -> str:
    """Add a record and return its message id. Nothing else tells a reader where a stream ends."""
    envelope = Envelope(body, headers, uuid.uuid4().hex)
    for error in filter(None, await publish(connection, "", [stream], [envelope])):
        raise error
    return envelope.token


async def append_json(connection: AmqpConnection, stream: str, record: str) -> str:
    return await append(connection, stream, record.encode(), {Header.CONTENT_TYPE: CONTENT_TYPE})


class Cursor:
    def __init__(self, connection: AmqpConnection, channel: Channel) -> None:
        self._connection = connection
        self._channel = channel
        self._inbox: asyncio.Queue[DeliveredMessage] = asyncio.Queue()
        self._in_queue = False
        self._patience = SILENCE

    @classmethod
    @asynccontextmanager
    async def open(
        cls, connection: AmqpConnection, stream: str, second: int = 0
    ) -> AsyncIterator[Self]:
        """Read from the first message that was stored in that second of the epoch, or later."""
        cursor = cls(connection, await connection.channel())
        offset = datetime.fromtimestamp(second, UTC) if second else "first"
        try:
            try:
                await cursor._consume(stream, PREFETCH, {OFFSET: offset})
            except BrokerError as error:
                if not refuses_argument(error, OFFSET):
                    raise
                # Its messages are held, and go back when the channel closes. Until then the next
                # reader is silent, since the queue has a single active consumer.
                cursor._channel = await connection.channel()
                cursor._in_queue, cursor._patience = True, TURN_TIMEOUT
                await cursor._consume(stream, QUEUE_PREFETCH, {})
            yield cursor
        finally:
            connection.discard(cursor._channel)

    async def _consume(self, queue: str, prefetch: int, arguments: dict[str, Any]) -> None:
        with translating(self._connection.peer):
            await self._channel.basic_qos(prefetch_count=prefetch)
            await self._channel.basic_consume(queue, self._inbox.put, arguments=arguments)

    @property
    def waiting(self) -> bool:
        return not self._inbox.empty()

    async def next(self) -> DeliveredMessage | None:
        """The next message, or None if the stream has fallen silent."""
        if not self.waiting:
            try:
                async with asyncio.timeout(self._patience):
                    return await self._credit(await self._inbox.get())
            except TimeoutError:
                await self._connection.ping()  # A broker that is gone is not an empty stream.
        return await self._credit(self._inbox.get_nowait()) if self.waiting else None

    async def _credit(self, message: DeliveredMessage) -> DeliveredMessage:
        self._patience = SILENCE
        if not self._in_queue:
            with translating(self._connection.peer):
                await self._channel.basic_ack(message.delivery_tag or 0, wait=False)
        return message
