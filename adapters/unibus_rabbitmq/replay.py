"""Copying a topic's past into groups' queues: from its stream, and from its early messages."""

import asyncio
import math
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from aiormq.abc import DeliveredMessage

from unibus.driver import EARLY_BYTES, BrokerError, Busy, Envelope, Header, TopicSpec, Unsupported
from unibus.driver.tasks import gather_all
from unibus_rabbitmq import layout
from unibus_rabbitmq.client.connection import AmqpConnection
from unibus_rabbitmq.client.errors import translating
from unibus_rabbitmq.names import GroupNames, TopicNames
from unibus_rabbitmq.sender import publish
from unibus_rabbitmq.streams import OFFSET, PREFETCH, SILENCE, Cursor, append
from unibus_rabbitmq.wire import decode

END = "unibus-end"
"""The header of the empty record with which a reader finds the stream's end."""

Queues = Callable[[int | None], str]
"""From a partition to the queue that gets its messages."""

_ROUNDS = 5


@dataclass
class History:
    control: AmqpConnection
    publishing: AmqpConnection
    names: TopicNames
    topic: TopicSpec
    lost: Callable[[str], None]
    """Told of messages that the group asked for, and that the stream no longer has."""

    async def require(self) -> None:
        if not await self.control.has_queue(self.names.history):
            raise Unsupported(
                f'The topic "{self.topic.name}" keeps no history to replay. On rabbitmq it does '
                "from the time it is declared with the option stream=true."
            )

    async def fill(self, queues: Queues, since: float, bind: Callable[[], Awaitable[None]]) -> None:
        """Give a new group its past, and then connect it to the present."""
        async with self._reading(since) as reader:
            await reader.copy(queues)
            await reader.copy(queues)  # What came meanwhile, so that the last gap is a moment.
            await bind()
            if await reader.copy(queues) and self.topic.ordered:
                raise Busy(
                    f'A new group on the ordered topic "{self.topic.name}" can start in the past '
                    "only in a pause between publishes."
                )

    async def rewind(self, queues: Queues, since: float) -> None:
        async with self._reading(since) as reader:
            await reader.copy(queues)
            if self.topic.ordered and await reader.copy(queues):
                raise BrokerError(
                    f'Messages were published to "{self.topic.name}" during the replay, and may '
                    "have overtaken it. Pause its publishers and replay again."
                )

    @asynccontextmanager
    async def _reading(self, since: float) -> "AsyncIterator[_Reader]":
        from_oldest = not since
        since = max(since, time.time() - self.topic.retention, 0)
        # The broker seeks by whole seconds. Up to the next one, the publishers' times decide.
        certain = math.inf
        if math.ceil(since) <= time.time():
            await append(self.publishing, self.names.history, b"", {END: "1"})
            async with Cursor.open(self.control, self.names.history, math.ceil(since)) as cursor:
                if message := await cursor.next():
                    certain = _offset(message)
        second = math.floor(min(since, time.time()))
        async with Cursor.open(self.control, self.names.history, second) as cursor:
            yield _Reader(self, cursor, since, certain, from_oldest)


@dataclass
class _Reader:
    history: History
    cursor: Cursor
    since: float
    certain: float
    """The offset from which every message was stored late enough."""
    from_oldest: bool
    following: int | None = None
    """The offset that should come next."""

    async def copy(self, queues: Queues) -> int:
        """Copy up to the stream's present end, and say how many messages that was."""
        connection, stream = self.history.publishing, self.history.names.history
        end, count = await append(connection, stream, b"", {END: "1"}), 0
        batch: list[Envelope] = []
        while message := await self.cursor.next():
            await self._look_for_gap(message)
            last = message.header.properties.message_id == end
            if envelope := self._envelope(message):
                batch.append(envelope)
            if batch and (last or len(batch) == PREFETCH or not self.cursor.waiting):
                keys = [queues(envelope.partition) for envelope in batch]
                if error := next(filter(None, await publish(connection, "", keys, batch)), None):
                    raise error
                count, batch = count + len(batch), []
            if last:
                return count
        raise Busy(f'RabbitMQ did not deliver the whole of the stream "{stream}".')

    async def _look_for_gap(self, message: DeliveredMessage) -> None:
        history, offset = self.history, _offset(message)
        expected, self.following = self.following, offset + 1
        if expected is not None:
            # The broker's own records have offsets too, such as the first of each segment.
            suspect = offset > expected + 1
            what = f"lost up to {offset - expected} messages while it was replayed"
        else:
            # No one can tell when the removed messages were stored, unless an older one is left.
            suspect = offset > 0 and not self.from_oldest
            suspect = suspect and _published(decode(message).headers) >= self.since
            what = "no longer reaches back to the start of the replay"
        if suspect:
            async with Cursor.open(history.control, history.names.history) as cursor:
                oldest = await cursor.next()
            if oldest is not None and _offset(oldest) >= offset:
                history.lost(f'the stream "{history.names.history}" {what}')

    def _envelope(self, message: DeliveredMessage) -> Envelope | None:
        if not message.exchange:  # Only end records bypass the topic's exchange.
            return None
        copy = copy_of(message, self.history.topic, self.history.names)
        if copy and _offset(message) < self.certain and _published(copy.headers) < self.since:
            return None
        return copy


def copy_of(message: DeliveredMessage, topic: TopicSpec, names: TopicNames) -> Envelope | None:
    """What was published to a topic, for one of its groups."""
    partition = None
    if topic.ordered:
        word = (message.routing_key or "").partition(".")[0]
        if not (word.isascii() and word.isdigit() and int(word) < topic.partitions):
            return None  # No group's binding takes it either.
        partition = int(word)
    delivery = decode(message, partition, names.routing_key)
    token = delivery.broker_id or uuid.uuid4().hex
    rank = message.header.properties.priority or 0
    return Envelope(delivery.body, delivery.headers, token, partition=partition, priority=rank)


def _offset(message: DeliveredMessage) -> int:
    headers: Any = message.header.properties.headers
    return int(headers[OFFSET])


def _published(headers: dict[str, str]) -> float:
    try:
        return datetime.fromisoformat(headers[Header.TIME]).timestamp()
    except (KeyError, ValueError, OverflowError):
        return math.inf


@dataclass
class HandOver:
    """Moves a topic's early messages from their queue to those of its first groups."""

    locked: AmqpConnection
    """Holds the topic's lock, so what a crash leaves unacknowledged returns as the lock ends."""
    publishing: AmqpConnection
    names: TopicNames
    topic: TopicSpec
    groups: Sequence[GroupNames]
    overflowed: bool = False
    """The queue was full, so the broker will have dropped its oldest."""

    async def run(self, bind: Callable[[], Awaitable[object]]) -> None:
        """`bind` connects the groups to the topic."""
        for _ in range(_ROUNDS):
            if await self._move() < PREFETCH:
                break
        if self.topic.ordered:
            await self._shut_gate()
            await self._move()
        await bind()
        async with self.locked.borrow() as channel:
            for key in self.names.keys(None):
                await channel.queue_unbind(self.names.early, self.names.exchange, key)
        while await self._move():
            pass
        await self.locked.delete(self.names.early)

    async def _shut_gate(self) -> None:
        """Have publishes refused until the lock ends, so that no key's next message overtakes."""
        gate = f"{self.names.early}/gate-{uuid.uuid4().hex}"
        full: Any = {"x-queue-type": "classic", "x-max-length": 0, "x-overflow": "reject-publish"}
        async with self.locked.borrow() as channel:
            await channel.queue_declare(gate, exclusive=True, arguments=full)
        await self.locked.bind(layout.topic_bindings(self.names, gate, None))

    async def _move(self) -> int:
        """Move what is there now, and say how many messages that was."""
        queue = self.names.early
        while await self.locked.consumers(queue):  # What it holds is not counted.
            await asyncio.sleep(0.02)
        if not (count := await self.locked.count(queue)):
            return 0
        inbox, left, size = asyncio.Queue[DeliveredMessage](), count, 0
        channel = await self.locked.channel()
        try:
            with translating(self.locked.peer):
                await channel.basic_qos(prefetch_count=PREFETCH)
                await channel.basic_consume(queue, inbox.put)
                while left > 0 and (batch := await _take(inbox)):
                    await gather_all(self._copy(batch, group) for group in self.groups)
                    await channel.basic_ack(batch[-1].delivery_tag or 0, multiple=True)
                    left, size = left - len(batch), size + sum(len(m.body) for m in batch)
                    self.overflowed |= size + max(len(m.body) for m in batch) > EARLY_BYTES
                await channel.close()
        finally:
            self.locked.discard(channel)
        return count

    async def _copy(self, batch: list[DeliveredMessage], group: GroupNames) -> None:
        copies = [copy for m in batch if (copy := copy_of(m, self.topic, self.names))]
        keys = [group.queue(copy.partition) for copy in copies]
        for error in filter(None, await publish(self.publishing, "", keys, copies)):
            raise error


async def _take(inbox: asyncio.Queue[DeliveredMessage]) -> list[DeliveredMessage]:
    """Some messages, or none if the rest have expired."""
    with suppress(TimeoutError):
        async with asyncio.timeout(SILENCE):
            return [await inbox.get(), *(inbox.get_nowait() for _ in range(inbox.qsize()))]
    return []
