"""Moving a topic's early messages from their queue to those of its first groups."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from aiormq.abc import DeliveredMessage

from unibus.driver import EARLY_BYTES, TopicSpec, gather_all
from unibus_rabbitmq import layout
from unibus_rabbitmq.client.calls import translating
from unibus_rabbitmq.client.connection import AmqpConnection
from unibus_rabbitmq.names import GroupNames, TopicNames
from unibus_rabbitmq.replay import copy_of
from unibus_rabbitmq.sender import publish
from unibus_rabbitmq.streams import PREFETCH, SILENCE

_ROUNDS = 5
_GATE: dict[str, Any] = {
    "x-queue-type": "classic",
    "x-max-length": 0,
    "x-overflow": "reject-publish",
}


@dataclass
class HandOver:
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
        async with self.locked.borrow() as channel:
            await channel.queue_declare(gate, exclusive=True, arguments=_GATE)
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
