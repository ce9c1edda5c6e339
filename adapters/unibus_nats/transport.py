"""The port, on one connection at a time."""

import asyncio
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from unibus.driver import (
    AccessDenied,
    Browser,
    Config,
    ConfigError,
    Destination,
    Disconnected,
    Envelope,
    GroupSpec,
    Receiver,
    Resource,
    SideQueue,
    Stats,
    TopicSpec,
    Transport,
    UnibusError,
    first_reachable,
    gather_all,
    host_port,
    uninterrupted,
)
from unibus_nats import backlog, resources, topology, wire
from unibus_nats.browser import NatsBrowser
from unibus_nats.client.connection import Connection
from unibus_nats.client.login import login
from unibus_nats.core_nats import CoreNatsReceiver
from unibus_nats.limits import Limits
from unibus_nats.names import GroupNames, Names
from unibus_nats.owning_receiver import OwningReceiver
from unibus_nats.receiver import NatsReceiver, ReconnectState
from unibus_nats.replay import rewind
from unibus_nats.sender import Sender
from unibus_nats.settings import NatsOptions
from unibus_nats.state import NatsState


class NatsTransport(Transport):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.url.path.strip("/"):
            raise ConfigError("A NATS URL has no path. To keep applications apart, set namespace.")
        self._options = config.options_as(NatsOptions)
        self._addresses = [host_port(*address) for address in config.url.addresses(4222)]
        random.shuffle(self._addresses)
        self._current: Connection | None = None
        self._names = Names(config)
        limits = Limits(config, self._names)
        self._state = ReconnectState(config, limits)
        self._sender = Sender(config, self._names, limits)
        # A plan cannot ask the cluster for its size.
        self._copies = self._options.replicas or min(3, len(self._addresses))
        self.shared_state = NatsState(config, lambda: self._connection, self._copies)

    async def open(self) -> None:
        if self._current is not None and self._current.failure is None:
            return
        await self.close()
        who, arguments = await asyncio.to_thread(login, self.config.url, self._options)

        async def connect(address: str) -> Connection:
            connection = self._current = Connection(address, who, self._options)
            try:
                await connection.open(arguments)
            except BaseException:
                await connection.close()
                raise
            return connection

        connection = await first_reachable(self._addresses, connect)
        self.max_message_bytes = connection.max_payload - wire.OVERHEAD

    async def close(self) -> None:
        if self._current is not None:
            await self._current.close()

    async def check(self) -> None:
        await self._connection.ping()

    async def describe(self, topic: str) -> TopicSpec | None:
        names = self._names.topic(topic)
        info = await topology.find_stream(self._connection, names.stream)
        return None if info is None else topology.read_topic(names, info)

    async def declare_topic(self, topic: TopicSpec) -> TopicSpec:
        names = self._names.topic(topic.name)
        return await topology.declare_topic(self._connection, names, topic, self._options)

    async def declare_group(self, group: GroupSpec) -> None:
        connection, names = self._connection, self._names.group(group)
        await topology.declare_group(connection, names, group, self._options, self._state.floors)
        dead = (await topology.read_stream(connection, names.dead_stream))["config"]
        if dead["max_age"] and group.lifts_dead_retention:
            with suppress(AccessDenied):  # `advise` names whatever is refused.
                await connection.call(f"STREAM.UPDATE.{names.dead_stream}", dead | {"max_age": 0})

    async def update_topic(self, topic: TopicSpec) -> None:
        names = self._names.topic(topic.name)
        await topology.update_topic(self._connection, names, topic, self._options)

    async def count_early(self, topic: TopicSpec) -> int | None:
        return await topology.count_early(self._connection, self._names.topic(topic.name))

    async def hand_over(self, topic: TopicSpec, groups: Sequence[GroupSpec]) -> None:
        await gather_all(self.declare_group(replace(g, start=g.start or 0)) for g in groups)
        await topology.end_early(self._connection, self._names.topic(topic.name))

    async def rewind(self, group: GroupSpec, since: float) -> None:
        await rewind(self._connection, self._names.group(group), group, since, self._state.floors)

    async def delete_group(self, topic: str, group: str) -> None:
        names = GroupNames(self.config, self._names.topic(topic), group)
        await topology.delete_group(self._connection, names)

    async def delete_topic(self, topic: str) -> None:
        names = self._names.topic(topic)
        for group in await topology.list_groups(self._connection, names):
            await self.delete_group(topic, group)
        if not names.bound:
            await topology.delete_stream(self._connection, names.stream)

    def plan(self, target: TopicSpec | GroupSpec) -> Sequence[Resource]:
        options, copies = self._options, self._copies
        if isinstance(target, TopicSpec):
            return [resources.plan_topic(self._names.topic(target.name), target, options, copies)]
        return resources.plan_group(self._names.group(target), target, options, copies)

    async def send(
        self, destination: Destination, batch: Sequence[Envelope]
    ) -> Sequence[UnibusError | None]:
        return await self._sender.send(self._connection, destination, batch)

    async def receiver(self, group: GroupSpec, window: int) -> Receiver:
        kind = NatsReceiver if group.topic.durable else CoreNatsReceiver
        if group.topic.ordered:
            kind = OwningReceiver
        receiver = kind(self._connection, group, self._state)
        try:
            await receiver.open()
        except BaseException:
            await uninterrupted(receiver.close())
            raise
        return receiver

    async def browse(self, side_queue: SideQueue) -> Browser:
        connection, names = self._connection, self._names.group(side_queue.group)
        stream, subject = names.side_stream(side_queue.kind), names.side_queue(side_queue.kind)
        info = await topology.read_stream(connection, stream)
        return NatsBrowser(connection, stream, subject, info["state"]["last_seq"])

    async def advise(self, target: TopicSpec | GroupSpec) -> Sequence[str]:
        if isinstance(target, GroupSpec) and not target.temporary:
            stream = self._names.group(target).dead_stream
            kept = (await topology.read_stream(self._connection, stream))["config"]["max_age"] / 1e9
            if 0 < kept < target.dead_retention - 1:
                return [f'Dead letters expire after {kept:,.0f} s. Raise max_age of "{stream}".']
        return []

    async def stats(self, group: GroupSpec) -> Stats:
        return await backlog.stats(self._connection, self._names.group(group), group)

    @property
    def _connection(self) -> Connection:
        if self._current is None or not self._current.max_payload:
            raise Disconnected(f"Not connected to NATS at {', '.join(sorted(self._addresses))}.")
        return self._current
