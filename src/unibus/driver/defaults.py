"""Parts of the port that are written once here, for any adapter that they fit."""

import asyncio
import json
import time
import uuid
from abc import abstractmethod
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from unibus.driver.model import DAY, Delivery, Envelope, GroupSpec, Resource, SideQueue, TopicSpec
from unibus.driver.tasks import cancel_and_wait, spawn, uninterrupted, wait_for
from unibus.driver.transport import Browser, Receiver, SharedState, Transport
from unibus.errors import BrokerError, Busy, NotFound, UnibusError


class PlannedTransport(Transport):
    """Declares and deletes what `plan` lists, one resource at a time.

    It creates in the plan's order and deletes in the reverse, so list last what makes the rest
    visible, such as a binding. For a special case, override `declare_group` or its like.
    """

    async def exists(self, resource: Resource) -> bool:
        """Whether it is there. Needed only where `create` is costly, or takes more rights."""
        return False

    @abstractmethod
    async def create(self, resource: Resource, target: TopicSpec | GroupSpec) -> None:
        """Make one resource of `plan(target)`. One that exists stays as it is, and is no error."""

    @abstractmethod
    async def delete(self, resource: Resource, target: TopicSpec | GroupSpec) -> None:
        """Remove one resource of `plan(target)`. It may raise `NotFound` if there is none."""

    @abstractmethod
    async def groups(self, topic: str) -> Collection[str]:
        """The names of a topic's groups, whoever declared them, even once the topic is gone."""

    async def declare_topic(self, topic: TopicSpec) -> TopicSpec:
        # What is missing of an existing topic must fit the topic as it is.
        await self._create_missing(await self.describe(topic.name) or topic)
        if (found := await self.describe(topic.name)) is None:
            raise Busy(f'The topic "{topic.name}" was deleted while it was being declared.')
        return found

    async def declare_group(self, group: GroupSpec) -> None:
        await self._create_missing(group)

    async def delete_group(self, topic: str, group: str) -> None:
        await self._delete_all(GroupSpec(await self.describe(topic) or TopicSpec(topic), group))

    async def delete_topic(self, topic: str) -> None:
        spec = await self.describe(topic) or TopicSpec(topic)
        await self._delete_groups(spec)
        await self._delete_all(spec)
        # A live worker declares its group again for as long as the topic is there.
        await self._delete_groups(spec)

    async def _create_missing(self, target: TopicSpec | GroupSpec) -> None:
        for resource in self.plan(target):
            if not await self.exists(resource):
                await self.create(resource, target)

    async def _delete_groups(self, topic: TopicSpec) -> None:
        for group in await self.groups(topic.name):
            await self._delete_all(GroupSpec(topic, group))

    async def _delete_all(self, target: TopicSpec | GroupSpec) -> None:
        for resource in reversed(self.plan(target)):
            with suppress(NotFound):
                await self.delete(resource, target)


class BufferedReceiver(Receiver):
    """For a broker whose messages arrive in a callback or a task, and not in `receive` itself.

    The adapter calls `put` and `fail` on the event loop. Its `extend` covers `buffer` too.
    """

    idle = 3.0
    """Seconds without a message after which `receive` calls `probe`, and returns none."""

    close_timeout = 3.0

    def __init__(self, group: GroupSpec) -> None:
        self.group = group
        self.buffer: deque[Delivery] = deque()
        """What has arrived and the core has not seen."""
        self.failure: UnibusError | None = None
        self._largest = 1
        self._changed = asyncio.Event()

    def put(self, *deliveries: Delivery) -> None:
        """Add what has arrived, if anything, and wake `receive`."""
        self.buffer.extend(deliveries)
        self._changed.set()

    def fail(self, error: UnibusError) -> None:
        """Have `receive` raise from now on. The first failure stands."""
        self.failure = self.failure or error
        self._changed.set()

    def raise_failure(self) -> None:
        """Raise what `fail` was given, if it has been called."""
        if self.failure is not None:
            raise self.failure.with_traceback(None)

    async def request(self, count: int) -> None:
        """Ask for messages, unless the broker pushes them or an earlier request is still open.

        Called when the buffer is empty. `count` of the latest size fit in `prefetch_bytes`.
        """

    async def probe(self) -> None:
        """Raise if the silence is that of a lost connection or a deleted group."""

    async def stop(self) -> None:
        """End the flow of messages, and return once the last of them has been `put`."""

    async def disconnect(self) -> None:
        """Let go of the broker, promptly and without raising. The last step of `close`."""

    async def receive(self, limit: int) -> Sequence[Delivery]:
        self.raise_failure()
        if not self.buffer:
            self._changed.clear()
            await self.request(max(1, min(limit, self.group.prefetch_bytes // self._largest)))
            if not await wait_for(self._changed, self.idle):
                await self.probe()
            self.raise_failure()
        taken = [self.buffer.popleft() for _ in range(min(limit, len(self.buffer)))]
        if taken:
            self._largest = max(1, *(len(delivery.body) for delivery in taken))
        return [delivery for delivery in taken if not delivery.lost]

    async def close(self) -> None:
        try:
            # If the broker is out of reach, the lease runs out by itself.
            with suppress(UnibusError, TimeoutError):
                async with asyncio.timeout(self.close_timeout):
                    await self.stop()
                    unseen = [delivery for delivery in self.buffer if not delivery.lost]
                    self.buffer.clear()
                    if unseen:
                        await self.release(unseen)
        finally:
            await self.disconnect()


class HoldingBrowser(Browser):
    """For a side queue that cannot be listed: it receives the entries and holds them.

    `receiver` reads the side queue, oldest first, with a window of at least `count`: the number of
    entries that it has now. The adapter must declare `Capabilities.browsing_hides`.
    """

    silence = 5.0
    """Seconds after which the entries that have not come are taken to have expired."""

    def __init__(self, receiver: Receiver, count: int) -> None:
        self._receiver = receiver
        self._left = count
        self._held: dict[Delivery, None] = {}
        self._keeper = spawn(self._keep(receiver.lease)) if receiver.lease else None

    async def _keep(self, lease: float) -> None:
        while True:
            await asyncio.sleep(lease / 3)
            with suppress(UnibusError):  # `remove` tells of an entry that was lost meanwhile.
                await self._receiver.extend(list(self._held))

    async def next(self, limit: int) -> Sequence[Delivery]:
        page: Sequence[Delivery] = ()
        with suppress(TimeoutError):
            async with asyncio.timeout(self.silence):
                while self._left > 0 and not page:
                    page = await self._receiver.receive(min(limit, self._left))
        self._left = self._left - len(page) if page else 0
        entries = [Delivery(d.body, d.headers, broker_id=d.broker_id, handle=d) for d in page]
        for delivery in page:
            delivery.body, self._held[delivery] = b"", None
        return entries

    async def remove(self, deliveries: Sequence[Delivery]) -> None:
        held = [entry.handle for entry in deliveries]
        await self._receiver.ack(held)
        await self._receiver.flush()
        for delivery in held:
            self._held.pop(delivery, None)
        if any(delivery.lost for delivery in held):
            raise BrokerError("Another reader has taken over entries of the side queue.")

    async def close(self) -> None:
        held, self._held = [delivery for delivery in self._held if not delivery.lost], {}
        try:
            await cancel_and_wait([self._keeper])
            await self._receiver.release(held)
        finally:
            await self._receiver.close()


class _Write(NamedTuple):
    at: float
    token: str
    key: str
    text: str | None


class SideQueueState(SharedState):
    """The shared state as a log of writes, in a side queue of the topic "unibus-state".

    It needs nothing but a transport whose browsers hide no entries.
    """

    _LOG = SideQueue(GroupSpec(TopicSpec("unibus-state"), "log", dead_retention=3650 * DAY))
    _OVERLAP = 10.0
    """Seconds that a replaced write stays, or a pass could miss both it and its successor."""
    _FORGET_AFTER = 300.0

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def plan(self) -> Sequence[Resource]:
        group = self._LOG.group
        return [*self._transport.plan(group.topic), *self._transport.plan(group)]

    async def declare(self) -> None:
        await self._transport.declare_topic(self._LOG.group.topic)
        await self._transport.declare_group(self._LOG.group)

    async def delete(self) -> None:
        await self._transport.delete_topic(self._LOG.group.topic.name)

    async def exchange(self, changes: Mapping[str, str | None]) -> Mapping[str, str]:
        writes, now = sorted(await self._read()), time.time()
        latest = {write.key: write for write in writes}
        for key, text in changes.items():
            # Later than what it replaces, whatever that writer's clock said.
            at = max(now, latest[key].at + 0.001) if key in latest else now
            latest[key] = write = _Write(at, uuid.uuid4().hex, key, text)
            envelope = Envelope(json.dumps(write).encode(), {}, write.token)
            for error in filter(None, await self._transport.send(self._LOG, [envelope])):
                raise error
        if changes and (obsolete := self._obsolete(writes, now)):
            await self._read(removing=obsolete)
        return {key: write.text for key, write in latest.items() if write.text is not None}

    def _obsolete(self, writes: Sequence[_Write], now: float) -> set[_Write]:
        settled = [write for write in writes if write.at < now - self._OVERLAP]
        standing = {write.key: write for write in settled}.values()
        replaced = set(settled).difference(standing)
        # A removal must outlast what it removed, which would otherwise stand again.
        covering = {write.key for write in replaced}
        passing = (w for w in standing if w.text is None or w.key.startswith(self.HEARTBEAT))
        forgotten = now - self._FORGET_AFTER
        return replaced | {w for w in passing if w.at < forgotten and w.key not in covering}

    async def _read(self, removing: Collection[_Write] = ()) -> list[_Write]:
        writes: list[_Write] = []
        browser = await self._transport.browse(self._LOG)
        try:
            while page := await browser.next(256):
                found = {entry: _Write(*json.loads(entry.body)) for entry in page}
                writes += found.values()
                if doomed := [entry for entry, write in found.items() if write in removing]:
                    await browser.remove(doomed)
        finally:
            await uninterrupted(browser.close())
        return writes
