"""One worker's hold on an ordered group: it owns a share of the partitions."""

import asyncio
import random
import time
from collections.abc import Sequence
from operator import attrgetter

from unibus.driver import KEY_WINDOW, Delivery, GroupSpec, cancel_and_wait, spawn, wait_for
from unibus.errors import AccessDenied, BrokerError, NotFound, UnibusError, Unsupported
from unibus_nats.client.connection import Connection, no_responders
from unibus_nats.errors import Full
from unibus_nats.owners import FRESH, RENEW, Member, OwnerRecord
from unibus_nats.pull_consumer import ACK, ELECTION_SECONDS, REST_SECONDS, OwnedPartition
from unibus_nats.receiver import NatsReceiver, ReconnectState

# How often the record is read: at rest, and while partitions are on the move.
LOOK_SECONDS, MOVING_SECONDS = 1.0, 0.2
LEAVE_SECONDS = 2.0


class OwningReceiver(NatsReceiver):
    """A temporary group has one worker, and so no record of owners."""

    consumer_type = OwnedPartition
    lease: float

    def __init__(self, connection: Connection, group: GroupSpec, state: ReconnectState) -> None:
        super().__init__(connection, group, state)
        self.partition_window = KEY_WINDOW
        self._record = None if group.temporary else OwnerRecord(connection, self.names)
        self._partitions: list[OwnedPartition] = []
        self._failure: UnibusError | None = None
        self._leaving = False
        self._changed = asyncio.Event()
        self._keeper: asyncio.Task[None] | None = None

    async def open(self) -> None:
        await super().open()
        self._partitions = [c for c in self.consumers if isinstance(c, OwnedPartition)]
        await self._balance()
        self._keeper = spawn(self._keep())

    async def receive(self, limit: int) -> Sequence[Delivery]:
        self._leaving = False
        try:
            return await super().receive(limit)
        except asyncio.CancelledError:
            # The worker is stopping. Partitions with nothing running need not wait for the rest.
            self._leaving = True
            raise

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        """Wait for each confirmation, so that a key has at most one that could be lost or late."""
        while True:
            self.review()
            deliveries = [delivery for delivery in deliveries if not delivery.lost]
            requests = [(delivery.handle.subject, ACK, None) for delivery in deliveries]
            answers = await self.connection.exchange(requests, 1.0)
            unconfirmed = []
            for delivery, answer in zip(deliveries, answers, strict=True):
                partition: OwnedPartition = delivery.handle.consumer
                if answer is None or isinstance(answer, UnibusError) or no_responders(answer):
                    unconfirmed.append(delivery)
                    await partition.inquire(time.monotonic())
                else:
                    partition.finish(delivery)
                    if partition.drained:
                        self._changed.set()
            if not (deliveries := unconfirmed):
                return
            await asyncio.sleep(REST_SECONDS)

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        for delivery in deliveries:
            delivery.handle.consumer.take_back(delivery)
        self._changed.set()

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        self.review()
        while self._age() > FRESH:
            await self.wait(REST_SECONDS)
            self.review()

    async def close(self) -> None:
        if self._record is not None:
            # If it cannot say so now, this process's next receiver does.
            self.state.ended.setdefault(self.names.owners, set()).add(self._record.worker)
        try:
            await cancel_and_wait([self._keeper])
        finally:
            await super().close()

    async def give_up(self) -> None:
        for partition in self._partitions:
            await partition.stop()
        if (record := self._record) is not None:
            async with asyncio.timeout(LEAVE_SECONDS):
                await record.read()
                while record.own is not None and not await record.write(None):
                    await record.read()
            self.state.ended[self.names.owners].discard(record.worker)

    def on_lost(self, error: UnibusError) -> None:
        for partition in self._partitions:
            partition.lose()
        self.wake()

    def take(self, limit: int, now: float) -> list[Delivery]:
        if self._age() > FRESH:
            return []
        return [self.arrived.popleft() for _ in range(min(limit, len(self.arrived)))]

    async def ask(self, limit: int, now: float) -> float:
        return now + LOOK_SECONDS if self._age() > FRESH else await super().ask(limit, now)

    def _age(self) -> float:
        """The share of the lease that has passed since its renewal."""
        return (time.monotonic() - self._record.renewed) / self.lease if self._record else 0.0

    def review(self) -> None:
        super().review()
        if self._age() >= 1 + FRESH and any(partition.held for partition in self._partitions):
            self._fail(BrokerError(f"Its lease of {self.lease:g} s on the partitions ran out."))
        if self._failure is not None:
            raise self._failure

    def _fail(self, error: UnibusError) -> None:
        self._failure = self._failure or error
        self.on_lost(error)

    async def _keep(self) -> None:
        """Renew and share out, also while the worker is full and nobody calls `receive`."""
        worked = renewed = time.monotonic()
        while self._failure is None and self.connection.failure is None:
            self._changed.clear()
            try:
                if (now := time.monotonic()) >= renewed + self.lease / 4:
                    renewed = now
                    await self._renew_messages(now)
                pause = await self._balance()
                worked = time.monotonic()
            except UnibusError as error:
                final = isinstance(error, AccessDenied | NotFound | Unsupported)
                if final or time.monotonic() > worked + max(self.lease, ELECTION_SECONDS):
                    self._fail(error)
                pause = MOVING_SECONDS
            except Exception as error:
                self._fail(BrokerError(f'Cannot use "{self.names.owners_stream}": {error!r}'))
                return
            await wait_for(self._changed, min(pause, self.lease * RENEW))

    async def _renew_messages(self, now: float) -> None:
        for partition in self._partitions:
            await partition.renew(now)
            idle = partition.active and not partition.held and now > partition.overdue_at
            if self.group.temporary and idle:
                await partition.pull(1, now)  # An idle temporary consumer is deleted.

    async def _balance(self) -> float:
        """Take a step towards this worker's share, and return the seconds until the next."""
        partitions, record = self._partitions, self._record
        for partition in partitions:
            if partition.drained:
                await partition.stop()
        if record is None:
            self._start(range(len(partitions)))
            return MOVING_SECONDS if any(p.draining for p in partitions) else LOOK_SECONDS
        await record.read(self.state.ended.get(self.names.owners, ()))
        listed = record.own.partitions if record.own else []
        for number, partition in enumerate(partitions):
            if partition.owned and number not in listed:
                partition.lose()
                await partition.stop()
        owned = [number for number, partition in enumerate(partitions) if partition.owned]
        share = 0 if self._leaving else record.share(len(partitions), len(owned))
        # A partition waits for its running handlers, so those with the oldest stay.
        staying = sorted((p for p in partitions if p.active), key=attrgetter("busy_since"))
        for partition in staying[share:]:
            partition.drain()
        free = [number for number in record.free(len(partitions)) if number not in owned]
        wanted = sorted(owned + free[: max(0, share - len(owned))])
        own = Member(wanted, self.lease * (1 + FRESH), self._leaving) if share or owned else None
        differs = (own and own[:3]) != (record.own and record.own[:3]) or wanted != owned
        if differs or (own and self._age() >= RENEW):
            notices = self.state.config.notices
            try:
                if not await record.write(own):
                    return random.uniform(0, 0.02)
            except Full as error:
                text = f"It waits, because it cannot store its lease on the partitions. {error}"
                notices.warn(self.group, "owners", text)
                return LOOK_SECONDS
            notices.clear(self.group, "owners")
            # Only now: this write has ruled out any earlier one that gave these up.
            self._start(wanted)
        if any(partition.drained for partition in partitions):
            return 0
        moving = len(wanted) != share or any(partition.draining for partition in partitions)
        pause = MOVING_SECONDS if moving else LOOK_SECONDS
        return min(pause, (RENEW - self._age()) * self.lease) if own else pause

    def _start(self, numbers: Sequence[int]) -> None:
        for number in numbers:
            self._partitions[number].owned = True
        self.wake()
