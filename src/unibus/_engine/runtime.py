"""An open bus: its connection, and all that rests on it. It runs no handler."""

import asyncio
import functools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from unibus._api.subscription import Subscription
from unibus._api.topic import Topic, encryption_record, reply_topic
from unibus._codec import wire
from unibus._codec.cipher import keyring
from unibus._engine.conditions import Conditions
from unibus._engine.connection.backend import Backend
from unibus._engine.connection.connection import Connection
from unibus._engine.connection.topology import Topology
from unibus._engine.groups import Groups, proxy_spec
from unibus._engine.provisional import Provisional
from unibus._engine.publish.encryption import Encryption
from unibus._engine.publish.publisher import Publisher
from unibus._engine.publish.slots import Slots
from unibus._engine.side_queues import SideQueues
from unibus._engine.state.store import StateStore
from unibus._stores.blobs import Blobs
from unibus._telemetry import Telemetry
from unibus.driver import BrokerError, ConfigError, GroupSpec, Rewindable, Stats, TopicSpec
from unibus.driver.tasks import cancel_and_wait, gather_or_cancel, spawn
from unibus.settings import Settings


def group_spec(topic: TopicSpec, subscription: Subscription, settings: Settings) -> GroupSpec:
    """A subscription as the port knows it."""
    return GroupSpec(
        topic,
        subscription.group or f"tmp-{wire.new_id()}",
        subscription.lease,
        settings.dead_letter_retention or math.inf,
        temporary=subscription.group is None,
        start=subscription.start,
        prefetch_bytes=subscription.prefetch_bytes,
    )


class Consumer(NamedTuple):
    """A subscription on an open bus, with its topic's definition and its group on the broker."""

    runtime: "Runtime"
    subscription: Subscription
    topic: Topic[Any]
    group: GroupSpec


class Runtime:
    """Belongs to one event loop in one process, and opens once."""

    def __init__(self, settings: Settings, backend: Backend, telemetry: Telemetry) -> None:
        self.settings = settings
        self.clock = backend.config.clock
        self.telemetry = telemetry
        self.loop = asyncio.get_running_loop()
        self.pid = os.getpid()
        self.conditions = conditions = Conditions(telemetry)
        self.connection = connection = Connection(backend, settings.connect_timeout, conditions)
        self.topology = topology = Topology(connection)
        self.state = StateStore(connection)
        self.groups = groups = Groups(connection, topology, self.state, settings)
        self.provisional = Provisional(connection, topology, self.state, groups)
        topology.replace = self.provisional.replace
        self.side_queues = SideQueues(connection, self.state)
        fault = functools.partial(self.conditions.fault, "blob store")
        self.blobs = Blobs(settings.blob_store, settings, fault) if settings.blob_store else None
        self.slots = slots = Slots(settings, self.clock, conditions)
        self.keys = keyring(settings.encryption_keys)
        self.encryption = Encryption(connection, topology, self.keys)
        timeout = settings.publish_timeout
        self.publisher = Publisher(
            connection, topology, groups, telemetry, self.blobs, slots, self.encryption, timeout
        )
        self.observes = False
        """Its subscriptions show an operator every message, and act on none."""
        self._sdk_watcher: asyncio.Task[None] | None = None

    async def open(self) -> None:
        """Connect. Call `close` also if this fails or is cancelled."""
        await self.connection.open()
        self._sdk_watcher = spawn(self.telemetry.watch())

    async def close(self) -> None:
        try:
            await self.state.close()
            await self.publisher.close()
        finally:
            await cancel_and_wait([self._sdk_watcher])
            await self.connection.close()
            await self.slots.close()
            if self.blobs is not None:
                await self.blobs.close()

    async def declare(
        self, subscriptions: Sequence[Subscription], topics: Mapping[str, Topic[Any]]
    ) -> list[GroupSpec]:
        """Declare the groups that this runtime has not declared yet."""
        few_at_once = asyncio.Semaphore(4)

        async def look_up(subscription: Subscription) -> GroupSpec:
            name = subscription.topic_name
            async with few_at_once:
                topic = await self.declare_topic(topics.get(name, name))
                if subscription.at_most_once and topic.ordered:
                    raise ConfigError(
                        f'Topic "{name}" is ordered, which an at-most-once group cannot honour: '
                        "an early acknowledgement lets the next message of its key go."
                    )
                if subscription.responds:
                    await self.topology.topic(reply_topic(name))
                return group_spec(topic, subscription, self.settings)

        async def declare(name: str, own: list[GroupSpec]) -> list[str]:
            named = topics[name].groups if name in topics else None
            async with few_at_once:
                return await self.groups.declare(own[0].topic, own, named or ())

        created = {each.topic_name for each in subscriptions} - self.topology.guessed
        groups = await gather_or_cancel(map(look_up, subscriptions))
        by_topic: dict[str, list[GroupSpec]] = {}
        for group in groups:
            by_topic.setdefault(group.topic.name, []).append(group)
        declared = await gather_or_cancel(declare(*each) for each in by_topic.items())
        if new := [label for labels in declared for label in labels]:
            await self.state.enrol(new)
        for name in created & self.topology.guessed:
            await self.provisional.mark(name)
        return groups

    async def declare_topic(self, topic: Topic[Any] | str) -> TopicSpec:
        spec = await self.topology.topic(topic)
        if isinstance(topic, Topic) and topic.encrypted:
            await self.encryption.applies(topic)
        return spec

    async def topic(self, name: str) -> TopicSpec:
        """A topic that should exist."""
        async with self.state.naming(name):
            return await self.topology.existing(name)

    async def group(self, topic: str, group: str) -> GroupSpec:
        """A group that should exist, whoever declared it."""
        if declared := self.topology.groups_of(topic).get(group):
            return declared
        return proxy_spec(await self.topic(topic), group, self.settings)

    async def stats(self, group: GroupSpec) -> Stats:
        async with self.state.naming(group.topic.name, group.name):
            return await self.connection.call(lambda: self.connection.stats(group))

    async def set_paused(self, topic: str, group: str, paused: bool) -> None:
        spec = await self.group(topic, group)
        await self.stats(spec)  # A wrong name must not pass for a success.
        await self.state.set_paused(spec, paused)

    async def delete(self, topic: str, group: str | None) -> None:
        """Delete a group, or a topic with all of its groups."""
        self.topology.forget(topic, group)
        connection, transport = self.connection, self.connection.transport
        if group is not None:
            await connection.call(lambda: transport.delete_group(topic, group))
            await self.state.forget(topic, group)
            return
        # The record of encryption goes last, or a failure could leave the topic without it.
        for name in (reply_topic(topic).name, topic, encryption_record(topic).name):
            try:
                describe = functools.partial(transport.describe, name)
                if name == topic or await connection.call(describe) is not None:
                    await connection.call(functools.partial(transport.delete_topic, name))
            finally:
                self.encryption.forget(topic)
                self.topology.forget(name)
        await self.state.forget(topic, None)

    async def rewind(self, topic: str, group: str, since: float) -> None:
        request = f'Group "{group}" on "{topic}" asks for a replay'
        self.connection.require(request, lambda has: has.replay)
        spec, transport = await self.group(topic, group), self.connection.transport
        assert isinstance(transport, Rewindable)
        for broker in self.connection.brokers:
            if await broker.call(functools.partial(broker.keys_aside, spec)):
                raise BrokerError(
                    f"{topic}/{group} has keys set aside, whose messages a replay would put out "
                    f'of order. See "unibus keys ls {topic} {group}".'
                )
        # Once, and with no deadline: some brokers copy the messages, which takes its time.
        async with self.state.naming(topic, group):
            await self.connection.once(lambda: transport.rewind(spec, since), timeout=None)
