"""The consuming of one queue, on a channel of its own."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from aiormq import Channel
from aiormq.abc import DeliveredMessage

from unibus.driver import Delivery
from unibus_rabbitmq.layout import NO_TIMEOUT


@dataclass(eq=False)
class Feed:
    queue: str
    channel: Channel
    partition: int | None
    arguments: dict[str, Any]
    on_message: Callable[[Feed, DeliveredMessage], Coroutine[Any, Any, None]]
    consumers: list[str] = field(default_factory=list)
    prefetch: int = 0
    """Of all the consumers together."""
    held: dict[int, Delivery] = field(default_factory=dict)
    """Unacknowledged deliveries, buffered ones too, by rising delivery tag."""
    latest: int = 0
    """The tag of the latest delivery."""
    stopped: bool = False
    suspended: bool = False
    """It has no consumer until the core asks for messages again."""
    acked: bool = False
    unflushed: bool = False
    delivered: bool = False
    """Something has arrived since the last look at whether the queue is running."""
    recalled: set[Delivery] = field(default_factory=set)
    """What the core has yet to finish or release before the partition can be handed back."""
    idle: asyncio.Event = field(default_factory=asyncio.Event)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Keeps the channel from being closed in the middle of a call."""

    async def consume(self, prefetch: int) -> None:
        """Add a consumer."""
        await self.channel.basic_qos(prefetch_count=prefetch)
        consumer = await self.channel.basic_consume(
            self.queue, partial(self.on_message, self), arguments=self.arguments
        )
        self.consumers.append(consumer.consumer_tag or "")
        self.prefetch += prefetch
        # The broker agrees before it has asked the queue, which may not be running.
        await self.channel.basic_qos(prefetch_count=1)

    async def cancel(self) -> None:
        """Take no more. This also waits for the queue, which then has every acknowledgement."""
        self.prefetch = 0
        while self.consumers:
            await self.channel.basic_cancel(self.consumers.pop())

    def let_go(self, delivery: Delivery) -> None:
        """The core has finished or released a delivery of a partition that is handed back."""
        self.recalled.discard(delivery)
        if not self.recalled:
            self.idle.set()

    async def await_acks(self) -> None:
        """Wait until a partition's queue has every acknowledgement, which a close would drop.

        Cancelling the consumer would do, but starts the standby ahead of what is still held. So a
        second consumer, which is last in line and gets nothing, passes through the queue's log.
        The broker holds back all but 32 acknowledgements until those are applied, hence twice.
        """
        handler = partial(self.on_message, self)
        for _ in range(2):
            consumer = await self.channel.basic_consume(
                self.queue, handler, arguments={"x-priority": -1, **NO_TIMEOUT}
            )
            await self.channel.basic_cancel(consumer.consumer_tag or "")
