"""Adapters over SQLite that each break one promise, and a few that are only unusual.

Each is registered under its class's name in lower case, as a third party's would be.
"""

import asyncio
import dataclasses
from typing import ClassVar

import unibus_sqlite
from unibus.driver import AccessDenied, GroupSpec, NotFound, Receiver, SideQueue, TopicSpec
from unibus_sqlite.transport import SqliteTransport

ADAPTERS = {}


def __getattr__(scheme):
    try:
        return ADAPTERS[scheme]
    except KeyError:
        raise AttributeError(scheme) from None


class Passing(Receiver):
    def __init__(self, inner):
        self.inner = inner
        self.lease = inner.lease

    async def receive(self, limit):
        return await self.inner.receive(limit)

    async def ack(self, deliveries):
        await self.inner.ack(deliveries)

    async def release(self, deliveries):
        await self.inner.release(deliveries)

    async def extend(self, deliveries):
        await self.inner.extend(deliveries)

    async def close(self):
        await self.inner.close()


class Variant(SqliteTransport):
    Receiver = Passing

    def __init_subclass__(cls, **capabilities):
        sound = unibus_sqlite.ADAPTER
        ADAPTERS[cls.__name__.lower()] = dataclasses.replace(
            sound,
            name=cls.__name__.lower(),
            transport=f"{__name__}:{cls.__name__}",
            capabilities=dataclasses.replace(sound.capabilities, **capabilities),
        )

    def __init__(self, config):
        url = dataclasses.replace(config.url, scheme="sqlite")
        super().__init__(dataclasses.replace(config, url=url))

    async def receiver(self, group, window):
        return self.Receiver(await super().receiver(group, window))


class Modest(
    Variant, ordering=False, temporary_groups=False, max_retention=30 * 86_400, max_lease=86_400
):
    """Breaks nothing."""


class Boastful(Variant, existing_resources=True):
    """Declares a capability that it does not have."""


class ConfirmsUnstored(Variant):
    async def send(self, destination, batch):
        await super().send(destination, batch[:10])
        return [None] * len(batch)


class IgnoresNamespaces(Variant):
    def __init__(self, config):
        super().__init__(dataclasses.replace(config, namespace="shared"))


class AcksOnReceipt(Variant):
    class Receiver(Passing):
        async def receive(self, limit):
            deliveries = await self.inner.receive(limit)
            await self.inner.ack(deliveries)
            return deliveries


class RetriesThroughTheTopic(Variant):
    async def send(self, destination, batch):
        if isinstance(destination, GroupSpec):
            destination = destination.topic
        return await super().send(destination, batch)


class DropsDeadLetters(Variant):
    async def send(self, destination, batch):
        if isinstance(destination, SideQueue):
            return [None] * len(batch)
        return await super().send(destination, batch)


class NeverCountsDeliveries(Variant):
    class Receiver(Passing):
        async def receive(self, limit):
            deliveries = await self.inner.receive(limit)
            for delivery in deliveries:
                delivery.count = 1
            return deliveries


class Reorders(Variant):
    async def send(self, destination, batch):
        return await super().send(destination, batch[::-1])


class NeverExtends(Variant):
    class Receiver(Passing):
        async def extend(self, deliveries):
            pass


class Hoards(Variant):
    class Receiver(Passing):
        def __init__(self, inner):
            super().__init__(inner)
            self.buffer = []

        async def receive(self, limit):
            self.buffer = self.buffer or list(await self.inner.receive(10_000))
            taken, self.buffer = self.buffer[:limit], self.buffer[limit:]
            return taken


class NeverHandsBack(Variant):
    class Receiver(Passing):
        async def release(self, deliveries):
            pass

        async def close(self):
            pass


class LeavesATask(Variant):
    class Receiver(Passing):
        async def close(self):
            await self.inner.close()
            self.forgotten = asyncio.create_task(asyncio.sleep(3600))


class StallsSilently(Variant):
    class Receiver(Passing):
        async def receive(self, limit):
            try:
                return await self.inner.receive(limit)
            except NotFound:
                await asyncio.Event().wait()


class TrimsHeaders(Variant):
    async def send(self, destination, batch):
        trimmed = [
            dataclasses.replace(each, headers={k: v.strip() for k, v in each.headers.items()})
            for each in batch
        ]
        return await super().send(destination, trimmed)


class DropsRepeatedIds(Variant):
    async def send(self, destination, batch):
        if not isinstance(destination, TopicSpec):
            return await super().send(destination, batch)
        await super().send(destination, list({e.headers["ce-id"]: e for e in batch}.values()))
        return [None] * len(batch)


class AgreesWithAnyTopic(Variant):
    async def declare_topic(self, topic):
        await super().declare_topic(topic)
        return topic


class PollsInVain(Variant):
    """Breaks nothing: it reports each idle poll at once, as the port allows."""

    polls = 0

    class Receiver(Passing):
        async def receive(self, limit):
            PollsInVain.polls += 1
            return []


class StartsATaskLate(Variant):
    """Breaks nothing: its first check starts a task, as a pooled channel does, and `close` ends it.

    A send waits until every open transport has that task, as happens on a slow machine.
    """

    unchecked: ClassVar = set()
    task = None

    async def open(self):
        await super().open()
        if self.task is None:
            self.unchecked.add(self)

    async def check(self):
        await super().check()
        self.task = self.task or asyncio.create_task(asyncio.Event().wait())
        self.unchecked.discard(self)

    async def send(self, destination, batch):
        while self.unchecked:
            await asyncio.sleep(0.01)
        return await super().send(destination, batch)

    async def close(self):
        self.unchecked.discard(self)
        if self.task:
            self.task.cancel()
            await asyncio.wait([self.task])
        await super().close()


class CountsNothing(Variant):
    async def stats(self, group):
        return dataclasses.replace(await super().stats(group), in_flight=None)


class AdmitsItCannotCount(CountsNothing, uncounted=frozenset({"in_flight"})):
    """Breaks nothing."""


class OldServer(Variant):
    """Breaks nothing: it has no priorities, and says so."""

    async def open(self):
        await super().open()
        self.lacks = {"priorities": "They came with version 2."}


class CannotDelete(Variant):
    async def delete_topic(self, topic):
        raise AccessDenied("\x1b[31m[bold]no deleting")


class DeclaresLate(Variant):
    """Breaks nothing: like a real broker, it carries out a request whose caller has left."""

    requests = ()

    async def declare_topic(self, topic):
        async def carry_out():
            await asyncio.sleep(0.5)
            broker = SqliteTransport(self.config)
            await broker.open()
            try:
                return await broker.declare_topic(topic)
            finally:
                await broker.close()

        self.requests.append(request := asyncio.create_task(carry_out()))
        return await asyncio.shield(request)
