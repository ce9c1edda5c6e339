"""Consuming a group, on a connection of its own."""

import asyncio
import math
import secrets
import uuid
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from aiormq.abc import DeliveredMessage

from unibus.driver import BufferedReceiver, Delivery, Envelope, GroupSpec
from unibus.driver.tasks import cancel_and_wait, gather_all, wait_for
from unibus.errors import AccessDenied, BrokerError, Disconnected, NotFound, UnibusError
from unibus_rabbitmq import layout, versions
from unibus_rabbitmq.client.connection import CLOSE_TIMEOUT, AmqpConnection
from unibus_rabbitmq.client.errors import refuses_argument, translate, translating
from unibus_rabbitmq.dropped import DroppedMessages
from unibus_rabbitmq.feed import Feed, Prefetch
from unibus_rabbitmq.layout import CONSUMER_TIMEOUT, NO_TIMEOUT, PARTITION_WINDOW, options_of
from unibus_rabbitmq.names import GroupNames, TopicNames, partitions
from unibus_rabbitmq.sender import publish
from unibus_rabbitmq.settings import RabbitOptions
from unibus_rabbitmq.topology import Topology
from unibus_rabbitmq.wire import EARLIER, decode, uncounted

PROBE_TIMEOUT = 5.0
SLOW_HAND_BACK = 5.0
CLAIM_INTERVAL = 1.0
QUEUE_INTERVAL = 4.0
# The broker also counts no consumer during an election, and when the queue is slow to answer.
STRIKES = 3
MAX_PREFETCH = 65535
RING = 2**20


def heartbeat_for(lease: float) -> int:
    """The broker drops a connection that has been silent for two to three heartbeats."""
    return min(math.ceil(lease / 2), 65534)


def priority(position: int, partition: int, count: int) -> int:
    """A worker's claim on a partition: how near they are on a ring.

    The broker activates the consumer with the highest. Two workers always get half each, and one
    that joins takes partitions only from its neighbours.
    """
    distance = (position - partition * RING // count) % RING
    return RING - min(distance, RING - distance)


class RabbitReceiver(BufferedReceiver):
    def __init__(
        self, topology: Topology, connection: AmqpConnection, group: GroupSpec, names: GroupNames
    ) -> None:
        super().__init__(group)
        self.lease = 2.0 * heartbeat_for(group.lease)
        self.partition_window = PARTITION_WINDOW if group.topic.ordered else None
        self._topology, self._config = topology, topology.config
        self._connection = connection
        self._topic = TopicNames(self._config, group.topic.name)
        self._exchanges = deque([self._topic.exchange])
        """Those that the group's messages pass."""
        self._names = names
        self._position = secrets.randbelow(RING)
        self._uncounted: dict[Delivery, int] = {}
        """Buffered redeliveries from a classic queue, with their priorities."""
        self._feeds: dict[str, Feed] = {}
        """By queue."""
        self._prefetches: dict[Feed, Prefetch] = {}
        self._receiving = asyncio.Event()
        self._overdue: set[Feed] = set()
        """Partitions that are being handed back, and have waited long for a handler."""
        self._tasks: list[asyncio.Task[None] | None] = []

    def _queue(self, partition: int | None) -> str:
        if self.group.temporary:
            # The queue of a connection that was lost may linger, locked, under the same name.
            return self._names.temporary(f"{self._position:05x}", partition)
        return self._names.queue(partition)

    async def start(self, window: int) -> None:
        group, version = self.group, versions.version_of(self._connection)
        if group.temporary:
            timed = versions.times_classic_queues(version)
            arguments = layout.classic_arguments(group.topic, timed=timed)
            async with self._connection.borrow() as channel:
                for partition in partitions(group.topic):
                    queue = self._queue(partition)
                    await channel.queue_declare(queue, exclusive=True, arguments=arguments)
            if group.start is None:
                await self._bind()
            else:
                history = self._topology.history(group)
                await history.require()
                await history.fill(self._queue, group.start, self._bind)
        await gather_all(self._consume(partition, window) for partition in partitions(group.topic))
        if group.temporary:
            return
        if await self._topology.has_delayed_queue(group, self._names):
            self._exchanges += self._topic.later, self._topic.now
            await self._subscribe(self._names.delayed, None, window, NO_TIMEOUT)
        if versions.has_one_active_worker(version, group.topic):
            self._config.notices.warn(group, "partitions", versions.ONE_ACTIVE_WORKER)
        else:
            self._config.notices.clear(group, "partitions")
        self._keep_running(self._watch_queues)
        if group.topic.ordered:
            # Every worker consumes `dropped`, and this one is about to.
            workers = await self._connection.consumers(self._names.dropped) + 1
            self._keep_running(partial(self._watch_claims, workers))
        # An account whose rights name each queue of format 1 may not even ask.
        with suppress(AccessDenied):
            if await self._connection.has_queue(self._names.dropped):
                dropped = DroppedMessages(self._topology, self._connection, group, self._names)
                self._keep_running(dropped.run)

    def _keep_running(self, work: Callable[[], Awaitable[None]]) -> None:
        self._tasks.append(self._connection.start_task(partial(self._guard, work)))

    def _start_uninterrupted(self, work: Callable[[], Awaitable[None]]) -> None:
        """It ends with the connection: cancelling a call would close a feed's channel too soon."""
        self._connection.start_task(partial(self._guard, work))

    async def _guard(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except UnibusError as error:
            self.fail(error)

    def _backed_up(self) -> set[Feed]:
        """The feeds with messages that this worker has had no room for."""
        return {delivery.handle[0] for delivery in self.buffer}

    async def _watch_claims(self, workers: int) -> None:
        """Hand back each partition that another worker may be waiting for.

        When a worker with a better claim joins, the broker sends the owner no more, and moves the
        partition once the owner holds nothing. With a large window, that could take hours.
        """
        starved: dict[Feed, int] = {}
        contested: dict[Feed, int] = {}
        """The latest delivery of each feed when a worker joined. A later one shows it stays."""
        while True:
            await asyncio.sleep(CLAIM_INTERVAL)
            earlier, starved = starved, {}
            holding = [feed for feed in self._feeds.values() if feed.held and not feed.stopped]
            for feed in holding:
                # It has room, the queue has messages, and twice in a row none has come.
                latest = feed.latest
                if len(feed.held) < PARTITION_WINDOW and await self._connection.count(feed.queue):
                    starved[feed] = latest
                    if earlier.get(feed) == feed.latest:
                        self._hand_back(feed, staying=True)
            # That sign is missing if this worker holds a full window, or all that there is.
            if holding:
                before = workers
                workers = await self._connection.consumers(self._names.dropped) or workers
                for feed, latest in contested.items():
                    if feed.latest == latest and feed.held and not feed.busy:
                        # It holds only an anchor, which nothing else would end.
                        self._hand_back(feed, staying=True)
                if workers > before:
                    contested = {feed: feed.latest for feed in holding}
                    for feed in self._backed_up():
                        self._hand_back(feed, staying=True)

    async def _watch_queues(self) -> None:
        """Raise once a quiet queue keeps saying that it has no consumer. No consumer is told."""
        strikes: Counter[str] = Counter()
        while True:
            await asyncio.sleep(QUEUE_INTERVAL)
            earlier, strikes, feeds = strikes, Counter(), self._feeds.values()
            quiet = [f.queue for f in feeds if f.prefetch and not (f.delivered or f.stopped)]
            for feed in feeds:
                feed.delivered = False
            for queue in quiet:
                if not await self._connection.consumers(queue):
                    strikes[queue] = earlier[queue] + 1
                if strikes[queue] >= STRIKES:
                    raise BrokerError(
                        f'The queue "{queue}" on {self._connection.peer} is not running: it has '
                        "crashed, or lost most of its replicas. See the broker's log."
                    )

    async def _bind(self) -> None:
        only = ("", self.group.name) if self.group.addressed else ()
        for p in partitions(self.group.topic):
            bindings = layout.topic_bindings(self._topic, self._queue(p), p, *only)
            await self._connection.bind(bindings)

    async def _consume(self, partition: int | None, window: int = 1) -> None:
        topic, queue, arguments = self.group.topic, self._queue(partition), {}
        if partition is not None:
            window = self.partition_window or window
            arguments["x-priority"] = priority(self._position, partition, topic.partitions)
        if not self.group.temporary and options_of(self._config, topic.name).queue_type == "quorum":
            try:
                await self._subscribe(queue, partition, window, arguments | NO_TIMEOUT)
                return
            except BrokerError as error:
                if not refuses_argument(error, CONSUMER_TIMEOUT):  # A classic queue after all.
                    raise
        await self._subscribe(queue, partition, window, arguments)

    async def _subscribe(
        self, queue: str, partition: int | None, window: int, arguments: dict[str, Any]
    ) -> None:
        channel = await self._connection.channel()
        feed = Feed(queue, channel, self._connection.peer, partition, arguments, self._on_message)
        self._feeds[queue] = feed
        channel.on_consumer_cancel_callbacks.add(partial(self._on_cancelled, feed))
        window, prefetch = min(window, MAX_PREFETCH), None
        # The user's own queue may serve only one consumer.
        if partition is None and not self._names.existing:
            largest = self._config.options_as(RabbitOptions).max_message_bytes
            prefetch = Prefetch(feed, window, self.group.prefetch_bytes, largest)
            self._prefetches[feed] = prefetch
        async with feed.lock:
            await feed.consume(prefetch.allowance if prefetch else window)
        channel.closing.add_done_callback(partial(self._on_channel_closed, feed))
        if prefetch:
            self._start_uninterrupted(partial(prefetch.run, self.buffer))

    async def _on_message(self, feed: Feed, message: DeliveredMessage) -> None:
        if feed.stopped:
            return  # It goes back when the channel closes.
        delivery = decode(message, feed.partition, self._topic.routing_key)
        if (tag := delivery.handle) != feed.latest + 1:
            # The client drops what comes for a cancelled consumer. No acknowledgement may cover it.
            self.fail(BrokerError(f'A delivery from "{feed.queue}" did not reach its consumer.'))
            return
        feed.latest = tag
        # The broker moves a partition unannounced, but only while its owner holds nothing.
        delivery.takeover = bool(message.redelivered) and self._names.ordered and not feed.held
        feed.held[tag], feed.delivered, delivery.handle = delivery, True, (feed, tag)
        if delivery.count > 1 and feed.partition is None and uncounted(message):
            self._uncounted[delivery] = message.header.properties.priority or 0
        self.put(delivery)
        if prefetch := self._prefetches.get(feed):
            prefetch.notice(len(delivery.body))

    def _on_channel_closed(self, feed: Feed, closing: asyncio.Future[Any]) -> None:
        error = None if closing.cancelled() else closing.exception()
        if feed.held or not feed.stopped:
            self.fail(translate(error, self._connection.peer))

    def _on_cancelled(self, feed: Feed, frame: object) -> None:
        text = f'{self._connection.peer} cancelled the consumer of "{feed.queue}".'
        self.fail(NotFound(f"{text} The queue has probably been deleted."))

    def fail(self, error: UnibusError) -> None:
        super().fail(error)
        self.buffer.clear()
        self._uncounted.clear()
        for feed in self._feeds.values():
            held, feed.held, feed.stopped = feed.held, {}, True
            for delivery in held.values():
                delivery.lose()

    async def receive(self, limit: int) -> Sequence[Delivery]:
        buffer = self.buffer
        self._receiving.set()
        try:
            await super().receive(0)  # This only waits, since the buffer may yet change below.
            # What is in the socket comes a part at each turn of the loop. One batch is cheaper.
            had = 0
            while had < len(buffer) < limit and (had or self._connection.socket.unread):
                had = len(buffer)
                await asyncio.sleep(0)
            self.raise_failure()
            while self._uncounted:
                await self._recount()
            return [buffer.popleft() for _ in range(min(limit, len(buffer)))]
        finally:
            self._receiving.clear()
            for prefetch in self._prefetches.values():
                prefetch.notice()

    async def request(self, count: int) -> None:
        for prefetch in self._prefetches.values():
            prefetch.starved()

    async def _recount(self) -> None:
        """Swap redeliveries for copies that carry their count, so that a crash adds to it."""
        pending, self._uncounted = self._uncounted, {}
        copies = [
            Envelope(d.body, d.headers, d.broker_id or uuid.uuid4().hex, priority=rank)
            for d, rank in pending.items()
        ]
        keys = [self._queue(None)] * len(copies)
        earlier = {index: {EARLIER: d.count - 1} for index, d in enumerate(pending)}
        # One that cannot be copied now is delivered as it is.
        with suppress(BrokerError):
            results = await publish(self._topology.publishing, "", keys, copies, added=earlier)
            stored = {d for d, error in zip(pending, results, strict=True) if error is None}
            kept = [delivery for delivery in self.buffer if delivery not in stored]
            self.buffer.clear()
            self.buffer.extend(kept)
            await self.ack(list(stored))

    async def probe(self) -> None:
        """Notice a silent broker, and a deleted exchange, of which no consumer is told."""
        if any(feed.busy for feed in self._feeds.values()):
            return  # `extend` watches the connection, with more patience.
        try:
            async with asyncio.timeout(PROBE_TIMEOUT):
                if self.group.temporary:
                    # No catalog lists these queues, so nobody else binds them to a new exchange.
                    await self._bind()
                elif self._names.existing:
                    await self._connection.count(self._names.existing)
                else:
                    # In turn, to keep many idle subscriptions cheap.
                    self._exchanges.rotate()
                    async with self._connection.borrow() as channel:
                        await channel.exchange_declare(self._exchanges[0], passive=True)
        except TimeoutError:
            raise Disconnected(f"{self._connection.peer} does not answer.") from None

    def _settle(self, deliveries: Sequence[Delivery]) -> dict[Feed, list[int]]:
        """Stop holding the deliveries, and return their tags by feed."""
        tags: dict[Feed, list[int]] = {}
        for delivery in deliveries:
            feed, tag = delivery.handle
            if not delivery.lost and feed.held.pop(tag, None) is not None:
                tags.setdefault(feed, []).append(tag)
        return tags

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        with translating(self._connection.peer):
            for feed, tags in self._settle(deliveries).items():
                feed.acked = feed.unflushed = True
                oldest = next(iter(feed.held), math.inf)
                if last := max((tag for tag in tags if tag < oldest), default=0):
                    await feed.channel.basic_ack(last, multiple=True, wait=False)
                # These cannot wait for the prefix, or one slow handler would use up the window.
                for tag in tags:
                    if tag > last:
                        await feed.channel.basic_ack(tag, wait=False)
        for delivery in deliveries:
            if delivery.recalled:
                delivery.handle[0].let_go(delivery)

    async def flush(self) -> None:
        self.raise_failure()
        with translating(self._connection.peer):
            for feed in [feed for feed in self._feeds.values() if feed.unflushed]:
                async with feed.lock:
                    if not feed.channel.is_closed:
                        feed.unflushed = False
                        # A channel answers in order. The count applies only to later consumers.
                        await feed.channel.basic_qos(prefetch_count=1)

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        if self.group.topic.ordered:
            self._release_partitions([delivery for delivery in deliveries if not delivery.lost])
            return
        if not self._receiving.is_set():
            # The worker is full or stopping, so other workers should get these, and the buffer.
            await gather_all(map(self._suspend, self._feeds.values()))
        if not self._receiving.is_set():
            deliveries = [*deliveries, *self.buffer]
            self.buffer.clear()
            self._uncounted.clear()
        with translating(self._connection.peer):
            for feed, tags in self._settle(deliveries).items():
                for tag in sorted(tags):
                    await feed.channel.basic_nack(tag, requeue=True, wait=False)

    async def _suspend(self, feed: Feed) -> None:
        """Take no more until the next `receive`, or what is released would come straight back."""
        async with feed.lock:
            if feed.suspended or feed.stopped:
                return
            feed.suspended, prefetch = True, feed.prefetch
            await feed.cancel()
        self._start_uninterrupted(partial(self._resume, feed, prefetch))

    async def _resume(self, feed: Feed, prefetch: int) -> None:
        await self._receiving.wait()
        async with feed.lock:
            feed.suspended = False
            if not feed.stopped:
                await feed.consume(prefetch or 1)  # To the broker, 0 means no limit.

    def _release_partitions(self, deliveries: Sequence[Delivery]) -> None:
        if not all(delivery.recalled for delivery in deliveries):
            # Probably a stop, and what is only buffered need not wait for the end of it.
            buffered = set(self.buffer)
            for feed in self._backed_up():
                if buffered.issuperset(feed.held.values()):
                    self._hand_back(feed)
        for delivery in deliveries:
            feed = delivery.handle[0]
            self._hand_back(feed)
            feed.let_go(delivery)

    def _hand_back(self, feed: Feed, *, staying: bool = False) -> None:
        """Return a partition's messages all together, once the core has none, and join it again.

        `staying`: the worker is not about to stop, so it keeps its claim throughout.
        """
        if feed.stopped:
            return
        feed.stopped = True
        feed.recalled = set(feed.held.values()).difference(self.buffer)
        others = [delivery for delivery in self.buffer if delivery.partition != feed.partition]
        self.buffer.clear()
        self.buffer.extend(others)
        if not feed.recalled:
            feed.idle.set()
        for delivery in reversed(list(feed.held.values())):
            delivery.recall()
        self._start_uninterrupted(partial(self._rejoin, feed, staying))

    async def _rejoin(self, feed: Feed, staying: bool) -> None:
        if not await wait_for(feed.idle, SLOW_HAND_BACK):
            self._overdue.add(feed)
            try:
                self._report_overdue()
                await feed.idle.wait()
            finally:
                self._overdue.remove(feed)
                self._report_overdue()
        if staying:
            await self._await_acks(feed)
            await self._consume(feed.partition)
        await self._leave(feed)
        if not staying:
            await self._receiving.wait()
            await self._consume(feed.partition)

    def _report_overdue(self) -> None:
        if queues := ", ".join(sorted(f'"{feed.queue}"' for feed in self._overdue)):
            text = (
                f"No message of {queues} starts until its running handlers have ended, because "
                "the partition is being handed over."
            )
            self._config.notices.warn(self.group, "hand-over", text)
        else:
            self._config.notices.clear(self.group, "hand-over")

    async def _leave(self, feed: Feed) -> None:
        """Close a feed's channel, which returns whatever is unacknowledged."""
        await self._await_acks(feed)
        async with feed.lock:
            feed.held.clear()
            await self._connection.close_channel(feed.channel)

    async def _await_acks(self, feed: Feed) -> None:
        replicated = feed.partition is not None and not self.group.temporary
        async with feed.lock:
            if feed.acked and replicated and not feed.channel.is_closed:
                feed.acked = False
                await feed.await_acks()

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        self.raise_failure()
        await self._connection.ping()

    async def close(self) -> None:
        try:
            await cancel_and_wait(self._tasks)
            with suppress(UnibusError, TimeoutError):
                async with asyncio.timeout(CLOSE_TIMEOUT):
                    # Closing the connection alone would drop acknowledgements not yet written.
                    await gather_all(map(self._close_feed, list(self._feeds.values())))
        finally:
            await self._connection.close()

    async def _close_feed(self, feed: Feed) -> None:
        if not self._connection.alive:
            return
        # Cancelling a partition's consumer would start its standby ahead of what is still held.
        if feed.partition is None and not feed.stopped:
            async with feed.lock:
                await feed.cancel()
        feed.stopped = True
        await self._leave(feed)
        if self.group.temporary:
            await self._connection.delete(feed.queue)
