"""One worker's hold on a group, through each of the group's consumers."""

import asyncio
import random
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter

from unibus.driver import Config, Delivery, GroupSpec, Receiver, cancel_and_wait, spawn
from unibus.errors import AccessDenied, BrokerError, UnibusError
from unibus_nats import errors, resources, topology, wire
from unibus_nats.client.connection import Connection, Message
from unibus_nats.limits import Limits
from unibus_nats.losses import LossDetector
from unibus_nats.names import GroupNames, TopicNames
from unibus_nats.pull_consumer import ACK, IN_PROGRESS, NAK, REST_SECONDS, AckHandle, PullConsumer
from unibus_nats.topology import Floors

# For this long a pull is expected to be filled, and takes up the worker's room.
PROMPT_SECONDS = 0.02
# A message that has waited this long for room is better off with another worker.
UNWANTED_SECONDS = 1.0
CLOSE_SECONDS = 0.75
FLUSH_SECONDS = 5.0
WATCH_SECONDS = 2.0

_BYTES_BESIDE_BODY = 1024


@dataclass
class ReconnectState:
    """What outlives a receiver and its connection."""

    config: Config
    limits: Limits
    floors: Floors
    stranded: dict[tuple[str, str], PullConsumer] = field(default_factory=dict)
    """Consumers that could not hand their messages back."""
    ended: dict[str, set[str]] = field(default_factory=dict)
    """For each record of owners, the receivers that closed and may still be in it."""


class NatsReceiver(Receiver):
    consumer_type = PullConsumer

    def __init__(self, connection: Connection, group: GroupSpec, state: ReconnectState) -> None:
        self.connection = connection
        # Not from `Names`: a temporary group's name is used once, so it is not worth keeping.
        topic = TopicNames(state.config, group.topic.name)
        self.names = GroupNames(state.config, topic, group.name)
        self.group = group
        self.state = state
        self.consumers: list[PullConsumer] = []
        self._unsubscribes: list[Callable[[], Awaitable[None]]] = []
        self.arrived: deque[Delivery] = deque()
        self._waiters: list[asyncio.Future[None]] = []
        self._receiving = False
        self._closed = False
        self._losses = LossDetector(connection, state.config, self.names, group)
        self._watcher: asyncio.Task[None] | None = None

    async def open(self) -> None:
        connection, group = self.connection, self.group
        wanted = resources.consumers_of(self.names, group)
        if group.temporary:
            await topology.declare_temporary(connection, self.names, group)
        infos = await topology.read_consumers(connection, wanted)
        connection.listeners.add(self)
        # Nothing is pulled while anything is buffered, so the open pulls share the bytes.
        budget = max(1, group.prefetch_bytes // max(1, len(infos)))
        for index, info in enumerate(infos):
            topology.verify_consumer(info, ordered=group.topic.ordered)
            partition = index if group.topic.ordered else None
            consumer = self.consumer_type(
                connection, info, partition, self.state.floors, self.arrived, self.wake, budget
            )
            self.consumers.append(consumer)
            unsubscribe = await connection.subscribe(f"{consumer.inbox}*", consumer.on_message)
            self._unsubscribes.append(unsubscribe)
            if earlier := self.state.stranded.pop(wanted[index], None):
                await consumer.reclaim(earlier)
        self.lease = min((consumer.lease for consumer in self.consumers), default=None)
        await self.look()  # Before the first pull, which would skip the gap.
        self._watcher = spawn(self._watch())

    async def _watch(self) -> None:
        while self.connection.failure is None:
            await asyncio.sleep(WATCH_SECONDS * random.uniform(0.75, 1.25))
            await self.look()

    async def look(self) -> None:
        try:
            await self._losses.check()
            await self.state.limits.review(self.connection, self.group)
        except AccessDenied as error:
            text = f"Messages that expire unhandled will go unnoticed. {error}"
            self.state.config.notices.warn(self.group, "losses", text)
            self._losses.stop()
        except UnibusError:
            pass  # An outage or a missing resource, which `receive` meets too, and raises.

    async def receive(self, limit: int) -> Sequence[Delivery]:
        self._receiving = True
        try:
            while True:
                self.review()
                now = time.monotonic()
                if batch := self.take(limit, now):
                    return batch
                await self.wait(await self.ask(limit, now) - now)
        finally:
            self._receiving = False

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        self.connection.require()
        subjects = []
        for delivery in deliveries:
            if not delivery.lost:
                handle: AckHandle = delivery.handle
                handle.consumer.held.pop(handle.sequence, None)
                handle.consumer.unconfirmed = handle.subject
                subjects.append(handle.subject)
        await self.connection.publish(subjects, ACK)

    async def flush(self) -> None:
        # A consumer reads acknowledgements in order, and answers one that is repeated.
        latest = {each: each.unconfirmed for each in self.consumers if each.unconfirmed}
        requests = [(subject, ACK, None) for subject in latest.values()]
        answers = await self.connection.request(requests, FLUSH_SECONDS)
        for (consumer, subject), answer in zip(latest.items(), answers, strict=True):
            if answer is None:
                raise BrokerError(f'The NATS consumer "{consumer.name}" did not confirm a message.')
            if consumer.unconfirmed is subject:
                consumer.unconfirmed = None

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        if not self._receiving:
            # Or our own pull would take them straight back.
            await self._await_pulls({delivery.handle.consumer for delivery in deliveries})
        await self._hand_back(deliveries)
        self.wake()

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        self.review()
        now = time.monotonic()
        if not self.group.temporary:
            await self._shed(now)
        for consumer in self.consumers:
            for sequence in [sequence for sequence, d in consumer.held.items() if d.lost]:
                del consumer.held[sequence]
            if self.group.temporary and not consumer.held and now > consumer.overdue_at:
                await consumer.pull(1, now)  # An idle temporary consumer is deleted.
        waiting = [*deliveries, *self.arrived]
        while waiting := await self._renew(waiting):
            await asyncio.sleep(REST_SECONDS)
            self.review()

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        settled = False
        try:
            await cancel_and_wait([self._watcher])
            with suppress(UnibusError, TimeoutError):
                if self.group.temporary:
                    wanted = resources.consumers_of(self.names, self.group)
                    async with asyncio.timeout(2 * CLOSE_SECONDS):
                        await topology.delete_consumers(self.connection, wanted)
                else:
                    await self._await_pulls(self.consumers)
                    await self.give_up()
                settled = True
        finally:
            self.connection.listeners.discard(self)
            if not settled:
                for consumer in self.consumers:
                    self.state.stranded.setdefault((consumer.stream, consumer.name), consumer)
            self.arrived.clear()
            for unsubscribe in self._unsubscribes:
                await unsubscribe()

    async def give_up(self) -> None:
        await self._hand_back([d for consumer in self.consumers for d in consumer.held.values()])
        async with asyncio.timeout(CLOSE_SECONDS):
            await self.connection.flush()

    def on_lost(self, error: UnibusError) -> None:
        # The next receiver hands them back, so their handlers must stop now.
        for consumer in self.consumers:
            for delivery in list(consumer.held.values()):
                delivery.lose()
        self.wake()

    def on_denied(self, subject: str) -> None:
        for consumer in self.consumers:
            if f".{consumer.stream}.{consumer.name}.".lower() in f"{subject}.":
                known = {s.lower(): s for s in (consumer.pull_subject, consumer.info_subject)}
                named = known.get(subject, "$JS.ACK.>")
                if subject in known or subject.startswith("$js.ack."):
                    consumer.failure = errors.denied(self.connection.who, "publish", named)
                    consumer.remaining = 0
        self.wake()

    def review(self) -> None:
        """Raise if the hold on the group has ended."""
        self.connection.require()
        for consumer in self.consumers:
            if consumer.failure is not None:
                raise consumer.failure

    def take(self, limit: int, now: float) -> list[Delivery]:
        arrived = self.arrived
        batch: list[Delivery] = []
        while arrived and len(batch) < limit:
            delivery = arrived.popleft()
            handle: AckHandle = delivery.handle
            if now >= handle.renewed + handle.consumer.lease:
                delivery.lose()  # It lay in the socket while this process was frozen.
            elif not delivery.lost:
                batch.append(delivery)
        return batch

    async def ask(self, limit: int, now: float) -> float:
        """Start the pulls that there is room for, and return when to look again.

        Consumers with a backlog share the room, in turn. An idle one is always asked, since there
        is no telling where the next message will turn up.
        """
        room, again = limit, now + 1
        hot: list[PullConsumer] = []
        retries = self.names.retry_stream
        crowded = retries in self.state.limits.crowded
        for consumer in self.consumers:
            if consumer.remaining and now >= consumer.overdue_at:
                await consumer.unanswered(now)
            if consumer.remaining:
                if consumer.hot and now < consumer.asked_at + PROMPT_SECONDS:
                    room -= consumer.remaining
            elif now < consumer.resting_until:
                again = min(again, consumer.resting_until)
            elif consumer.blocked or (crowded and consumer.stream != retries):
                continue
            elif consumer.hot:
                hot.append(consumer)
            else:
                await consumer.pull(limit if consumer is self.consumers[0] else 1, now)
        hot.sort(key=attrgetter("asked_at"))
        for index, consumer in enumerate(hot):
            if room <= 0:
                return min(again, now + PROMPT_SECONDS)
            await consumer.pull(max(1, room // (len(hot) - index)), now)
            room -= consumer.remaining
        return again

    async def _renew(self, deliveries: Sequence[Delivery]) -> list[Delivery]:
        """Renew leases, and return the deliveries whose consumer did not confirm it."""
        now = time.monotonic()
        by_consumer: dict[PullConsumer, list[Delivery]] = {}
        for delivery in deliveries:
            handle: AckHandle = delivery.handle
            if delivery.lost or handle.consumer.held.get(handle.sequence) is not delivery:
                continue
            if now >= handle.renewed + handle.consumer.lease:
                delivery.lose()
            else:
                by_consumer.setdefault(handle.consumer, []).append(delivery)
        # A consumer reads these in order, so an answer to the last covers them all.
        for consumer, batch in by_consumer.items():
            await self.connection.publish([d.handle.subject for d in batch[:-1]], IN_PROGRESS)
            await consumer.inquire(now)
        requests = [(batch[-1].handle.subject, IN_PROGRESS, None) for batch in by_consumer.values()]
        answers = await self.connection.request(requests, 1.0)
        unconfirmed = []
        for (consumer, batch), answer in zip(by_consumer.items(), answers, strict=True):
            if answer is None:
                unconfirmed += batch
                continue
            consumer.answered()
            for delivery in batch:
                delivery.handle.renewed = now
        return unconfirmed

    async def _shed(self, now: float) -> None:
        """Hand back what idle consumers brought after the worker had filled up.

        That counts as a delivery, so a message is spared a second time: it would look like a crash.
        """
        unwanted = [
            delivery
            for delivery in self.arrived
            if delivery.count == 1 and now > delivery.handle.consumer.asked_at + UNWANTED_SECONDS
        ]
        for delivery in unwanted:
            self.arrived.remove(delivery)
        await self._hand_back(unwanted)

    async def _hand_back(self, deliveries: Iterable[Delivery]) -> None:
        self.connection.require()
        now = time.monotonic()
        subjects = []
        for delivery in deliveries:
            handle: AckHandle = delivery.handle
            if handle.consumer.held.get(handle.sequence) is delivery:
                del handle.consumer.held[handle.sequence]
                # Near its end, the lease may run out before the NAK arrives.
                if now < handle.renewed + 0.9 * handle.consumer.lease:
                    subjects.append(handle.subject)
        await self.connection.publish(subjects, NAK)

    async def _await_pulls(self, consumers: Iterable[PullConsumer]) -> None:
        for consumer in consumers:
            end = consumer.asked_at + consumer.expiry + CLOSE_SECONDS
            while consumer.remaining and (left := end - time.monotonic()) > 0:
                self.connection.require()
                await self.wait(left)

    async def wait(self, seconds: float) -> None:
        loop = asyncio.get_running_loop()
        waiter: asyncio.Future[None] = loop.create_future()
        self._waiters.append(waiter)
        timer = loop.call_later(seconds, self.wake)
        try:
            await waiter
        finally:
            timer.cancel()

    def wake(self) -> None:
        while self._waiters:
            if not (waiter := self._waiters.pop()).done():
                waiter.set_result(None)


class CoreNatsReceiver(NatsReceiver):
    """For a topic that is not durable: a core NATS queue group, and its retries in JetStream.

    A delivery from the queue group has no handle: there is nothing to settle or to renew.
    """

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
