"""The consuming of one queue, on a channel of its own, with a buffer that is bounded by bytes."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from aiormq import Channel
from aiormq.abc import DeliveredMessage

from unibus.driver import Delivery
from unibus_rabbitmq.client.errors import Peer, translating
from unibus_rabbitmq.layout import NO_TIMEOUT

# Amazon MQ closes the connection at a channel's eleventh consumer.
_MAX_CONSUMERS = 8


@dataclass(eq=False)
class Feed:
    queue: str
    channel: Channel
    peer: Peer
    partition: int | None
    arguments: dict[str, Any]
    on_message: "Callable[[Feed, DeliveredMessage], Coroutine[Any, Any, None]]"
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

    @property
    def busy(self) -> bool:
        """Whether it holds more than an anchor."""
        return not all(delivery.anchor for delivery in self.held.values())

    async def consume(self, prefetch: int) -> None:
        """Add a consumer."""
        channel = self.channel
        handler = partial(self.on_message, self)
        with translating(self.peer):
            await channel.basic_qos(prefetch_count=prefetch)
            consumer = await channel.basic_consume(self.queue, handler, arguments=self.arguments)
            self.consumers.append(consumer.consumer_tag or "")
            self.prefetch += prefetch
            # The broker agrees before it has asked the queue, which may not be running.
            await channel.basic_qos(prefetch_count=1)

    async def cancel(self) -> None:
        """Take no more. This also waits for the queue, which then has every acknowledgement."""
        self.prefetch = 0
        with translating(self.peer):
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
        last = {"x-priority": -1, **NO_TIMEOUT}
        with translating(self.peer):
            for _ in range(2):
                consumer = await self.channel.basic_consume(self.queue, handler, arguments=last)
                await self.channel.basic_cancel(consumer.consumer_tag or "")


class Prefetch:
    """Fits the prefetch of an unordered feed to the size of its messages.

    A consumer's prefetch cannot change. So it is raised by adding a consumer to the channel, and
    lowered by cancelling them all, which takes nothing back.
    """

    def __init__(self, feed: Feed, window: int, max_bytes: int, largest: int) -> None:
        self._feed = feed
        self._window = self._first_window = window
        self._max_bytes = max_bytes
        self._size = largest
        """The mean of the bodies that were last seen."""
        self._small = max_bytes // window
        self._cancelled_at = 0
        """The latest delivery tag that counts against no consumer's prefetch."""
        self._changed = asyncio.Event()

    @property
    def allowance(self) -> int:
        """How many messages the buffer has room for."""
        return min(self._window, max(1, self._max_bytes // self._size))

    def notice(self, size: int = 0) -> None:
        """A message of this size has arrived, or some have left the buffer."""
        if size > self._small or self._feed.prefetch < self._window:
            self._changed.set()

    def starved(self) -> None:
        """The core wants more, and the buffer is empty.

        If it holds the whole window all the same, it has set those messages aside, as it does with
        suspects that wait for a turn. They must not keep the others out.
        """
        if len(self._feed.held) >= self._window == self._first_window:
            self._window *= 2
            self._changed.set()

    async def run(self, buffer: Iterable[Delivery]) -> None:
        feed = self._feed
        while not feed.stopped:
            await self._changed.wait()
            self._changed.clear()
            async with feed.lock:
                if held := feed.held.values():
                    self._size = max(1, sum(len(delivery.body) for delivery in held) // len(held))
                waiting = [len(delivery.body) for delivery in buffer if delivery.handle[0] is feed]
                if sum(waiting[1:]) > self._max_bytes:
                    await feed.cancel()
                    self._cancelled_at = feed.latest
                elif not (feed.stopped or feed.suspended) and (more := self._wanted(bool(waiting))):
                    if len(feed.consumers) >= _MAX_CONSUMERS:
                        # One with their sum would let as much in again, whatever its size.
                        await feed.cancel()
                        self._cancelled_at = feed.latest
                    await feed.consume(more)

    def _wanted(self, waiting: bool) -> int:
        prefetch, allowance = self._feed.prefetch, self.allowance
        if not waiting and sum(tag > self._cancelled_at for tag in self._feed.held) >= prefetch:
            # The core has taken all that can come, and may have idle handlers.
            return max(0 if prefetch else 1, min(allowance, self._window - len(self._feed.held)))
        # Only in large steps, since each is a consumer.
        if prefetch and allowance >= min(2 * prefetch, self._window):
            return allowance - prefetch
        return 0
