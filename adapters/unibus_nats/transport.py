"""The port, on one connection at a time."""

import asyncio
import random
from base64 import b64decode
from collections.abc import Sequence

from unibus.driver import Browser, Config, ConfigError, Receiver, Stats, TopicSpec, first_reachable
from unibus.driver.model import Delivery, Destination, Envelope, GroupSpec, Resource, SideQueue
from unibus.driver.tasks import uninterrupted
from unibus_nats import backlog, resources, wire
from unibus_nats.backlog import rewind
from unibus_nats.client.connection import Connection
from unibus_nats.client.login import login
from unibus_nats.errors import Json, checked, code
from unibus_nats.limits import Limits, Results
from unibus_nats.owning_receiver import OwningReceiver
from unibus_nats.receiver import CoreNatsReceiver, NatsReceiver, ReconnectState
from unibus_nats.sender import Sender
from unibus_nats.state import NatsState
from unibus_nats.topology import Topology, get_messages, read_stream

# Answers are as large as the entries, and the server drops a client that falls far behind.
READ_AHEAD = 32


class NatsTransport(Topology):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.url.path.strip("/"):
            raise ConfigError("A NATS URL has no path. To keep applications apart, set namespace.")
        random.shuffle(self._addresses)
        limits = Limits(config, self._names)
        self._state = ReconnectState(config, limits, self._floors)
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

    async def rewind(self, group: GroupSpec, since: float) -> None:
        await rewind(self._connection, self._names.group(group), group, since, self._floors)

    def plan(self, target: TopicSpec | GroupSpec) -> Sequence[Resource]:
        options, copies = self._options, self._copies
        if isinstance(target, TopicSpec):
            return [resources.plan_topic(self._names.topic(target.name), target, options, copies)]
        return resources.plan_group(self._names.group(target), target, options, copies)

    async def send(self, destination: Destination, batch: Sequence[Envelope]) -> Results:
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
        info = await read_stream(connection, stream)
        return NatsBrowser(connection, stream, subject, info["state"]["last_seq"])

    async def advise(self, target: TopicSpec | GroupSpec) -> Sequence[str]:
        if isinstance(target, GroupSpec) and not target.temporary:
            stream = self._names.group(target).dead_stream
            kept = (await read_stream(self._connection, stream))["config"]["max_age"] / 1e9
            if 0 < kept < target.dead_retention - 1:
                return [f'Dead letters expire after {kept:,.0f} s. Raise max_age of "{stream}".']
        return []

    async def stats(self, group: GroupSpec) -> Stats:
        return await backlog.stats(self._connection, self._names.group(group), group)


class NatsBrowser(Browser):
    """Reads by sequence number, so it needs no consumer and hides nothing."""

    def __init__(self, connection: Connection, stream: str, subject: str, last: int) -> None:
        self._connection = connection
        self._stream = stream
        self._subject = subject
        self._next = 1
        self._last = last

    async def next(self, limit: int) -> Sequence[Delivery]:
        entries: list[Json] = []
        while len(entries) < limit and self._next <= self._last:
            # One request skips any gap; what follows it is likely to be dense.
            found = await self._get([{"seq": self._next, "next_by_subj": self._subject}])
            if not found or (first := found[0]["seq"]) > self._last:
                self._next = self._last + 1
                break
            end = min(first + min(limit - len(entries), READ_AHEAD), self._last + 1)
            entries += found + await self._get([{"seq": seq} for seq in range(first + 1, end)])
            self._next = end
        return [
            Delivery(
                b64decode(entry.get("data", "")),
                wire.decode(wire.parse(b64decode(entry.get("hdrs", "")))),
                broker_id=f"{self._stream}-{entry['seq']}",
                handle=entry["seq"],
            )
            for entry in entries
        ]

    async def remove(self, deliveries: Sequence[Delivery]) -> None:
        path = f"STREAM.MSG.DELETE.{self._stream}"
        calls = [(path, {"seq": delivery.handle, "no_erase": True}) for delivery in deliveries]
        for delivery, answer in zip(deliveries, await self._connection.calls(calls), strict=True):
            # The code for an entry that another pass has removed is also that for a failure.
            if code(answer) is not None and await self._get([{"seq": delivery.handle}]):
                checked(answer, f'stream "{self._stream}"')

    async def close(self) -> None:
        """Nothing is held."""

    async def _get(self, requests: Sequence[Json]) -> list[Json]:
        found = await get_messages(self._connection, self._stream, *requests)
        return [entry for entry in found if entry["subject"] == self._subject]
