"""Bounding a buffer by bytes, where the broker counts only messages."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable

from unibus.driver import Delivery
from unibus_rabbitmq.client.calls import translating
from unibus_rabbitmq.errors import Peer
from unibus_rabbitmq.feed import Feed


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

    async def run(self, peer: Peer, buffer: Iterable[Delivery]) -> None:
        feed = self._feed
        while not feed.stopped:
            await self._changed.wait()
            self._changed.clear()
            async with feed.lock:
                if held := feed.held.values():
                    self._size = max(1, sum(len(delivery.body) for delivery in held) // len(held))
                waiting = [len(delivery.body) for delivery in buffer if delivery.handle[0] is feed]
                with translating(peer):
                    if sum(waiting[1:]) > self._max_bytes:
                        await feed.cancel()
                        self._cancelled_at = feed.latest
                    elif feed.stopped or feed.suspended:
                        continue
                    elif more := self._wanted(bool(waiting)):
                        await feed.consume(more)

    def _wanted(self, waiting: bool) -> int:
        prefetch, allowance = self._feed.prefetch, self.allowance
        if not waiting and sum(tag > self._cancelled_at for tag in self._feed.held) >= prefetch:
            # The core has taken all that can come, and may have idle handlers.
            return min(allowance, self._window - prefetch)
        # Only in large steps, since each is a consumer.
        if prefetch and allowance >= min(2 * prefetch, self._window):
            return allowance - prefetch
        return 0
