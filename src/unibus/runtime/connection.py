"""Everything that an open bus has."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from unibus import wire
from unibus.backends import Backend
from unibus.driver import GroupSpec, Rewindable, TopicSpec
from unibus.errors import ConfigError
from unibus.runtime.blobs import Blobs
from unibus.runtime.catalog import Catalog
from unibus.runtime.link import Link
from unibus.runtime.publisher import Publisher
from unibus.runtime.requests import Requests
from unibus.runtime.shelves import Shelves
from unibus.runtime.tasks import end, spawn, together
from unibus.runtime.trials import Gate
from unibus.runtime.worker import Worker
from unibus.settings import Settings
from unibus.subscription import Subscription
from unibus.telemetry import Telemetry
from unibus.topic import Topic, reply_topic


def group_spec(topic: TopicSpec, subscription: Subscription, settings: Settings) -> GroupSpec:
    """A subscription as the port knows it."""
    return GroupSpec(
        topic,
        subscription.group or f"tmp-{wire.new_id()}",
        subscription.lease,
        settings.dead_letter_retention,
        temporary=subscription.group is None,
        start=subscription.start,
    )


@runtime_checkable
class _Composed(Protocol):
    """The transport of a bus with several URLs, which has a reason for each broker."""

    async def problems(self) -> dict[str, str]: ...


class Connection:
    """Belongs to one event loop in one process, and opens once."""

    def __init__(self, settings: Settings, backend: Backend, telemetry: Telemetry) -> None:
        self.settings = settings
        self.clock = backend.config.clock
        self.telemetry = telemetry
        self.link = Link(backend, settings.connect_timeout)
        self.catalog = Catalog(self.link)
        self.blobs = Blobs(settings.blob_store, settings) if settings.blob_store else None
        self.publisher = Publisher(self.link, self.catalog, telemetry, self.blobs, settings)
        self.requests = Requests(self)
        self.shelves = Shelves(self.link)
        self.loop = asyncio.get_running_loop()
        self.pid = os.getpid()
        self.running = False
        self.workers: list[Worker] = []
        self._declared: dict[tuple[str, str], GroupSpec] = {}
        self._sdk_watcher: asyncio.Task[None] | None = None

    async def open(self) -> None:
        await self.link.open()
        self._sdk_watcher = spawn(self.telemetry.watch())

    async def close(self) -> None:
        try:
            await self.requests.close()
            await self.publisher.close()
        finally:
            await end([self._sdk_watcher])
            await self.link.close()
            if self.blobs is not None:
                await self.blobs.close()

    async def declare(
        self, subscriptions: Sequence[Subscription], topics: Mapping[str, Topic[Any]]
    ) -> list[GroupSpec]:
        """Declare the groups that this connection has not declared yet."""
        few_at_once = asyncio.Semaphore(4)

        async def one(subscription: Subscription) -> GroupSpec:
            name = subscription.topic_name
            async with few_at_once:
                topic = await self.catalog.topic(topics.get(name, name))
                if subscription.at_most_once and topic.ordered:
                    raise ConfigError(
                        f'Topic "{name}" is ordered, which an at-most-once group cannot honour: '
                        "an early acknowledgement lets the next message of its key go."
                    )
                if subscription.responds:
                    await self.catalog.topic(reply_topic(name))
                group = group_spec(topic, subscription, self.settings)
                if not group.temporary and (name, group.name) not in self._declared:
                    await self.catalog.declare(group)
                    self._declared[name, group.name] = group
                return group

        return await together(map(one, subscriptions))

    async def group(self, topic: str, group: str) -> GroupSpec:
        """A group that should exist, whoever declared it."""
        if declared := self._declared.get((topic, group)):
            return declared
        spec = await self.catalog.existing(topic)
        return GroupSpec(spec, group, dead_retention=self.settings.dead_letter_retention)

    @contextlib.asynccontextmanager
    async def running_workers(
        self, subscriptions: Sequence[Subscription], topics: Mapping[str, Topic[Any]]
    ) -> AsyncIterator[None]:
        if self.running:
            raise ConfigError("This bus is running already.")
        self.running, gate = True, Gate()
        try:
            groups = await self.declare(subscriptions, topics)
            for subscription, group in zip(subscriptions, groups, strict=True):
                topic = subscription.topic
                if isinstance(topic, str):
                    topic = topics.get(topic) or Topic(topic)
                self.workers.append(Worker(self, subscription, topic, group, gate))
            await together(worker.start() for worker in self.workers)
            yield
        finally:
            try:
                await self.stop_workers(self.workers, self.settings.grace)
            finally:
                self.running = False

    async def stop_workers(self, workers: Sequence[Worker], grace: float) -> None:
        self.workers = [worker for worker in self.workers if worker not in workers]
        await together(worker.stop(grace) for worker in workers)

    async def delete(self, topic: str, group: str | None) -> None:
        """Delete a group, or a topic with all of its groups."""

        def doomed(topic_name: str, group_name: str) -> bool:
            return topic_name == topic and group in (None, group_name)

        # A running worker would declare its group again.
        running = [w for w in self.workers if doomed(w.group.topic.name, w.group.name)]
        await self.stop_workers(running, grace=0)
        self._declared = {key: spec for key, spec in self._declared.items() if not doomed(*key)}
        transport = self.link.transport
        if group is not None:
            await self.link.call(lambda: transport.delete_group(topic, group))
            return
        await self.requests.forget([topic])
        replies = reply_topic(topic).name
        has_replies = await self.link.call(lambda: transport.describe(replies))
        for name in (replies, topic) if has_replies else (topic,):
            try:
                await self.link.call(functools.partial(transport.delete_topic, name))
            finally:
                self.catalog.forget(name)

    async def rewind(self, topic: str, group: str, since: float) -> None:
        self.link.backend.require(
            f'Group "{group}" on "{topic}" asks for a replay', lambda has: has.replay
        )
        spec, transport = await self.group(topic, group), self.link.transport
        assert isinstance(transport, Rewindable)
        # Once, and with no deadline: some brokers copy the messages, which takes its time.
        await self.link.once(lambda: transport.rewind(spec, since), timeout=None)

    async def problems(self) -> dict[str, str]:
        """What is not healthy, and why."""
        workers = list(self.workers)
        reasons = await together([self.link.probe(), *(worker.problem() for worker in workers)])
        labels = ["connection", *(worker.subscription.label for worker in workers)]
        if self.blobs is not None:
            labels.append("blob store")
            reasons.append(self.blobs.trouble.reason)
        found = {label: reason for label, reason in zip(labels, reasons, strict=True) if reason}
        if isinstance(self.link.transport, _Composed):
            found |= await self.link.transport.problems()
        return found
