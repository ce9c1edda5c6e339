"""One worker's hold on a group: a feed for each of the group's consumers."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter

from unibus.driver import BrokerError, Delivery, GroupSpec, Receiver, UnibusError
from unibus_nats import errors, provision
from unibus_nats.connection import Connection, no_responders
from unibus_nats.feed import ACK, IN_PROGRESS, NAK, REST_SECONDS, Feed, Hold
from unibus_nats.names import GroupNames
from unibus_nats.provision import Floors

# For this long a pull is expected to be filled, and takes up the worker's room.
PROMPT_SECONDS = 0.02
# A message that has waited this long for room is better off with another worker.
UNWANTED_SECONDS = 1.0
CLOSE_SECONDS = 0.75
FLUSH_SECONDS = 5.0


@dataclass
class Memory:
    """What outlives a receiver and its connection."""

    floors: Floors = field(default_factory=dict)
    stranded: dict[tuple[str, str], Feed] = field(default_factory=dict)
    """Feeds that could not hand their messages back."""


class NatsReceiver(Receiver):
    def __init__(
        self, connection: Connection, names: GroupNames, group: GroupSpec, memory: Memory
    ) -> None:
        self._connection = connection
        self._names = names
        self._group = group
        self._memory = memory
        self._feeds: list[Feed] = []
        self._unsubscribes: list[Callable[[], Awaitable[None]]] = []
        self._arrived: deque[Delivery] = deque()
        self._waiters: list[asyncio.Future[None]] = []
        self._receiving = False
        self._closed = False

    async def open(self) -> None:
        connection, group = self._connection, self._group
        consumers = provision.consumers_of(self._names, group)
        if group.temporary:
            await provision.declare_temporary(connection, self._names, group)
        asked_at = time.monotonic()
        infos = await provision.read_consumers(connection, consumers)
        connection.listeners.add(self)
        for index, info in enumerate(infos):
            provision.verify_consumer(info, ordered=group.topic.ordered)
            partition = index if group.topic.ordered else None
            feed = Feed(connection, info, partition, self._memory.floors, self._arrived, self._wake)
            self._feeds.append(feed)
            self._unsubscribes.append(await connection.subscribe(f"{feed.inbox}*", feed.on_message))
            if earlier := self._memory.stranded.pop(consumers[index], None):
                await feed.reclaim(earlier, info, asked_at)
        self.lease = min((feed.lease for feed in self._feeds), default=None)

    async def receive(self, limit: int) -> Sequence[Delivery]:
        self._receiving = True
        try:
            while True:
                self._review()
                now = time.monotonic()
                if batch := self._take(limit, now):
                    return batch
                await self._wait(await self._ask(limit, now) - now)
        finally:
            self._receiving = False

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        self._connection.require()
        ordered = self._group.topic.ordered
        if ordered:
            self._expire(deliveries, time.monotonic())
        subjects = []
        for delivery in deliveries:
            if not delivery.lost:
                hold: Hold = delivery.handle
                hold.acked = True
                hold.feed.held.pop(hold.sequence, None)
                hold.feed.unconfirmed = hold.subject
                subjects.append(hold.subject)
        await self._connection.publish(subjects, ACK)
        if ordered:
            self._wake()

    async def flush(self) -> None:
        # A consumer reads acknowledgements in order, and answers one that is repeated.
        latest = {feed: feed.unconfirmed for feed in self._feeds if feed.unconfirmed}
        requests = [(subject, ACK, None) for subject in latest.values()]
        answers = await self._connection.exchange(requests, FLUSH_SECONDS)
        for (feed, subject), answer in zip(latest.items(), answers, strict=True):
            if isinstance(answer, UnibusError):
                raise answer
            if answer is None or no_responders(answer):
                raise BrokerError(f'The NATS consumer "{feed.name}" did not confirm a message.')
            if feed.unconfirmed is subject:
                feed.unconfirmed = None

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        if not self._receiving:
            # Or our own pull would take them straight back.
            await self._await_pulls({delivery.handle.feed for delivery in deliveries})
        await self._hand_back(deliveries)
        self._wake()

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        self._review()
        now = time.monotonic()
        if not self._group.temporary:
            await self._shed(now)
        for feed in self._feeds:
            for sequence in [sequence for sequence, d in feed.held.items() if d.lost]:
                del feed.held[sequence]
            if self._group.temporary and not feed.held and now > feed.overdue_at:
                await feed.pull(1, now)  # An idle temporary consumer is deleted.
        waiting = [*deliveries, *self._arrived]
        while waiting := await self._renew(waiting):
            await asyncio.sleep(REST_SECONDS)
            self._review()

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        connection = self._connection
        settled = False
        try:
            with suppress(UnibusError, TimeoutError):
                if self._group.temporary:
                    consumers = provision.consumers_of(self._names, self._group)
                    async with asyncio.timeout(2 * CLOSE_SECONDS):
                        await provision.delete_consumers(connection, consumers)
                else:
                    await self._await_pulls(self._feeds)
                    await self._hand_back([d for feed in self._feeds for d in feed.held.values()])
                    async with asyncio.timeout(CLOSE_SECONDS):
                        await connection.flush()
                settled = True
        finally:
            connection.listeners.discard(self)
            for feed in self._feeds:
                feed.ended_at = feed.ended_at or time.monotonic()
                if not settled:
                    self._memory.stranded.setdefault((feed.stream, feed.name), feed)
            self._arrived.clear()
            for unsubscribe in self._unsubscribes:
                await unsubscribe()

    def on_lost(self, error: UnibusError) -> None:
        # The next receiver hands them back, so their handlers must stop now.
        for feed in self._feeds:
            feed.ended_at = time.monotonic()
            for delivery in list(feed.held.values()):
                delivery.lose()
        self._wake()

    def on_denied(self, subject: str) -> None:
        for feed in self._feeds:
            if f".{feed.stream}.{feed.name}.".lower() in f"{subject}.":
                known = {s.lower(): s for s in (feed.pull_subject, feed.info_subject)}
                named = known.get(subject, "$JS.ACK.>")
                if subject in known or subject.startswith("$js.ack."):
                    feed.failure = errors.denied(self._connection.who, "publish", named)
                    feed.remaining = 0
        self._wake()

    def _review(self) -> None:
        """Raise if the hold on the group has ended."""
        self._connection.require()
        for feed in self._feeds:
            if feed.failure is not None:
                raise feed.failure

    def _take(self, limit: int, now: float) -> list[Delivery]:
        arrived = self._arrived
        batch: list[Delivery] = []
        while arrived and len(batch) < limit:
            delivery = arrived.popleft()
            hold: Hold = delivery.handle
            if now >= hold.renewed + hold.feed.lease:
                delivery.lose()  # It lay in the socket while this process was frozen.
            elif not delivery.lost:
                batch.append(delivery)
        return batch

    async def _ask(self, limit: int, now: float) -> float:
        """Start the pulls that there is room for, and return when to look again.

        Feeds with a backlog share the room, in turn. An idle feed is always asked, since there is
        no telling where the next message will turn up.
        """
        room, again = limit, now + 1
        hot: list[Feed] = []
        for feed in self._feeds:
            if feed.remaining and now >= feed.overdue_at:
                await feed.unanswered(now)
            if feed.remaining:
                if feed.hot and now < feed.asked_at + PROMPT_SECONDS:
                    room -= feed.remaining
            elif now < feed.resting_until:
                again = min(again, feed.resting_until)
            elif feed.blocked:
                continue
            elif feed.hot:
                hot.append(feed)
            else:
                await feed.pull(limit if feed is self._feeds[0] else 1, now)
        hot.sort(key=attrgetter("asked_at"))
        for index, feed in enumerate(hot):
            if room <= 0:
                return min(again, now + PROMPT_SECONDS)
            await feed.pull(max(1, room // (len(hot) - index)), now)
            room -= feed.remaining
        return again

    async def _renew(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        """Renew leases, and return the deliveries whose consumer did not confirm it."""
        now = time.monotonic()
        self._expire(deliveries, now)
        by_feed: dict[Feed, list[Delivery]] = {}
        for delivery in deliveries:
            hold: Hold = delivery.handle
            if not delivery.lost and hold.feed.held.get(hold.sequence) is delivery:
                by_feed.setdefault(hold.feed, []).append(delivery)
        # A consumer reads these in order, so an answer to the last covers them all.
        for feed, batch in by_feed.items():
            await self._connection.publish([d.handle.subject for d in batch[:-1]], IN_PROGRESS)
            await feed.inquire(now)
        requests = [(batch[-1].handle.subject, IN_PROGRESS, None) for batch in by_feed.values()]
        answers = await self._connection.exchange(requests, 1.0)
        unconfirmed = []
        for (feed, batch), answer in zip(by_feed.items(), answers, strict=True):
            if isinstance(answer, UnibusError):
                raise answer
            if answer is None or no_responders(answer):
                unconfirmed += batch
                continue
            feed.answered()
            for delivery in batch:
                delivery.handle.renewed = now
        return unconfirmed

    async def _shed(self, now: float) -> None:
        """Hand back what idle feeds brought after the worker had filled up.

        That counts as a delivery, so a message is spared a second time: it would look like a crash.
        """
        unwanted = [
            delivery
            for delivery in self._arrived
            if delivery.count == 1 and now > delivery.handle.feed.asked_at + UNWANTED_SECONDS
        ]
        for delivery in unwanted:
            self._arrived.remove(delivery)
        await self._hand_back(unwanted)

    async def _hand_back(self, deliveries: Iterable[Delivery]) -> None:
        self._connection.require()
        now = time.monotonic()
        subjects = []
        for delivery in deliveries:
            hold: Hold = delivery.handle
            if hold.feed.held.get(hold.sequence) is delivery:
                del hold.feed.held[hold.sequence]
                # Near its end, the lease may run out before the NAK arrives.
                if now < hold.renewed + 0.9 * hold.feed.lease:
                    subjects.append(hold.subject)
        await self._connection.publish(subjects, NAK)

    async def _await_pulls(self, feeds: Iterable[Feed]) -> None:
        for feed in feeds:
            end = feed.asked_at + feed.expiry + CLOSE_SECONDS
            while feed.remaining and (left := end - time.monotonic()) > 0:
                self._connection.require()
                await self._wait(left)

    @staticmethod
    def _expire(deliveries: Iterable[Delivery], now: float) -> None:
        for delivery in deliveries:
            hold: Hold = delivery.handle
            if now >= hold.renewed + hold.feed.lease and not (delivery.lost or hold.acked):
                delivery.lose()

    async def _wait(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[None] = loop.create_future()
        self._waiters.append(waiter)
        timer = loop.call_later(seconds, self._wake)
        try:
            await waiter
        finally:
            timer.cancel()

    def _wake(self) -> None:
        while self._waiters:
            if not (waiter := self._waiters.pop()).done():
                waiter.set_result(None)
