"""A simulated broker whose partitions have one owner at a time, for virtual time.

It has the hardest habit of each real one: acknowledgements that last only once they are
committed, a partition that moves with no word to its owner, and a send that lands however late.
Every call passes `Host.step` before and after its effect, where a test can cut the host off.
"""

import asyncio
import dataclasses
import itertools
import time
from collections import defaultdict

import unibus_memory
from unibus.driver import Browser, Delivery, Receiver, SideQueue, Stats, topic_of
from unibus_memory.transport import MemoryTransport

ADAPTER = dataclasses.replace(
    unibus_memory.ADAPTER,
    transport="support.partitioned:PartitionedTransport",
    capabilities=dataclasses.replace(
        unibus_memory.ADAPTER.capabilities,
        keys_aside="journal",
        early_messages=False,
        max_message_bytes=20_000,
    ),
)
WINDOW = 32


class Host:
    """A process's link to the broker."""

    def __init__(self, broker):
        self.broker, self.steps, self.cut_at, self.cut_for, self.back_at = broker, 0, None, 0, 0
        self.journal_lag = 0
        """For how long its entries are on their way, which holds up none of its other calls."""

    @property
    def cut(self):
        return time.monotonic() < self.back_at

    async def step(self, *, counts=True):
        self.steps += counts
        if counts and self.steps == self.cut_at:
            self.back_at = time.monotonic() + self.cut_for
        await asyncio.sleep(self.broker.random.uniform(0, 0.004))
        while self.cut:
            await asyncio.sleep(1)


class Broker:
    current = None

    def __init__(self, random):
        Broker.current, self.random = self, random
        self.logs = defaultdict(dict)
        """By partition, each unacknowledged envelope's token, with itself and its deliveries."""
        self.journal, self.owners, self.members, self.landing = {}, {}, [], set()
        self.next_host = None

    def balance(self):
        for member in [m for m in self.members if m.expires < time.monotonic()]:
            self.remove(member)
        for partition in list(self.logs) if self.members else ():
            due, owner = self.members[partition % len(self.members)], self.owners.get(partition)
            held = [d for d in owner.out if d.partition == partition] if owner else []
            if owner is not due and not held:
                if owner is not None:
                    owner.commit()
                self.owners[partition] = due
            elif owner is not due and not owner.host.cut:
                owner.recall(partition)

    def remove(self, member):
        self.members = [each for each in self.members if each is not member]
        self.owners = {p: owner for p, owner in self.owners.items() if owner is not member}


class PartitionedReceiver(Receiver):
    partition_window = WINDOW

    def __init__(self, host, lease):
        self.host, self.broker, self.lease = host, host.broker, lease
        self.out, self.acked, self.draining = {}, set(), set()
        self.expires = time.monotonic() + lease
        self.broker.members.insert(self.broker.random.randint(0, len(self.broker.members)), self)
        self._beating = asyncio.ensure_future(self._beat())

    async def _beat(self):
        while True:
            await asyncio.sleep(0.5)
            if not self.host.cut:
                self.broker.balance()
                self.commit()
                self.expires = time.monotonic() + self.lease + 1

    def commit(self):
        for partition, token in self.acked if self in self.broker.members else ():
            self.broker.logs[partition].pop(token, None)
        self.acked.clear()

    def recall(self, partition):
        self.draining.add(partition)
        for delivery in reversed([d for d in self.out if d.partition == partition]):
            if not delivery.recalled:
                delivery.recall()

    async def _check(self, *, idle=False):
        await self.host.step(counts=not idle)
        self.broker.balance()
        if self not in self.broker.members:
            for delivery in list(self.out):
                delivery.lose()
            raise ConnectionError("Expelled.")

    async def receive(self, limit):
        for look in itertools.count():
            await self._check(idle=look > 0)
            found = []
            for partition in [p for p, owner in self.broker.owners.items() if owner is self]:
                held = {d.handle for d in self.out if d.partition == partition}
                if partition in self.draining and held:
                    continue
                self.draining.discard(partition)
                for token, record in self.broker.logs[partition].items():
                    if len(held) == WINDOW or len(found) == limit:
                        break
                    if token not in held and (partition, token) not in self.acked:
                        record[1] += 1
                        delivery = Delivery(record[0].body, dict(record[0].headers), record[1])
                        delivery.partition, delivery.handle = partition, token
                        delivery.takeover = record[1] > 1 and not held
                        self.out[delivery] = held.add(token)
                        found.append(delivery)
            if found:
                break
            await asyncio.sleep(0.5)
        return found

    async def ack(self, deliveries):
        await self._check()
        for delivery in deliveries:
            del self.out[delivery]
            self.acked.add((delivery.partition, delivery.handle))
        await self.host.step()

    async def flush(self):
        await self._check()
        self.commit()
        await self.host.step()

    async def release(self, deliveries):
        await self._check()
        for delivery in deliveries:
            self.out.pop(delivery, None)
            self.recall(delivery.partition)

    async def extend(self, deliveries):
        await self._check()

    async def close(self):
        self._beating.cancel()
        if not self.host.cut:
            self.commit()
            self.broker.remove(self)


class JournalBrowser(Browser):
    def __init__(self, host):
        self.host, self.journal = host, host.broker.journal
        self.left = host.broker.random.sample(sorted(self.journal), len(self.journal))

    async def next(self, limit):
        await self.host.step()
        page, self.left = self.left[:limit], self.left[limit:]
        found = [self.journal[token] for token in page if token in self.journal]
        page = [Delivery(e.body, dict(e.headers), handle=e.token) for e in found]
        return page or (await self.next(limit) if self.left else [])

    async def remove(self, deliveries):
        await self.host.step()
        for delivery in deliveries:
            self.journal.pop(delivery.handle, None)

    async def close(self):
        pass


class PartitionedTransport(MemoryTransport):
    """For one ordered topic with one group. The rest is the memory backend's."""

    def __init__(self, config):
        super().__init__(config)
        self.broker = Broker.current
        self.host = self.broker.next_host or Host(self.broker)

    async def send(self, destination, batch):
        async def land():
            await self.host.step()
            if isinstance(destination, SideQueue) and destination.kind != "aside":
                await MemoryTransport.send(self, destination, batch)
            elif isinstance(destination, SideQueue):
                await asyncio.sleep(self.host.journal_lag)
                self.broker.journal.update({envelope.token: envelope for envelope in batch})
            else:
                assert topic_of(destination).ordered
                for envelope in batch:
                    self.broker.logs[envelope.partition].setdefault(envelope.token, [envelope, 0])

        self.broker.landing.add(task := asyncio.ensure_future(land()))
        task.add_done_callback(self.broker.landing.discard)
        await asyncio.shield(task)
        await self.host.step()
        return [None] * len(batch)

    async def receiver(self, group, window):
        await self.host.step()
        return PartitionedReceiver(self.host, group.lease)

    async def browse(self, side_queue):
        await self.host.step()
        if side_queue.kind == "aside":
            return JournalBrowser(self.host)
        return await super().browse(side_queue)

    async def stats(self, group):
        held = sum(len(member.out) for member in self.broker.members)
        total, dead = sum(map(len, self.broker.logs.values())), (await super().stats(group)).dead
        return Stats(total - held, held, 0, dead)
