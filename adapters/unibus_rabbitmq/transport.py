"""The port, on two shared connections and one for each receiver.

Publishing has its own because an alarm stops the broker reading from a connection that publishes.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache, partial

from unibus.driver import (
    Browser,
    Busy,
    Config,
    Destination,
    Disconnected,
    Envelope,
    GroupSpec,
    Receiver,
    Resource,
    Shelf,
    Stats,
    TopicSpec,
    Transport,
    UnibusError,
)
from unibus_rabbitmq.browser import RabbitBrowser
from unibus_rabbitmq.link import Dialer, Link, together
from unibus_rabbitmq.names import TIERS, GroupNames, TopicNames, partitions
from unibus_rabbitmq.receiver import RabbitReceiver, heartbeat_for
from unibus_rabbitmq.sender import publish
from unibus_rabbitmq.settings import RabbitOptions
from unibus_rabbitmq.topology import Topology, plan

HEARTBEAT = 30


def tier_for(wait: float) -> float:
    """Round up by at most the shortest tier, and otherwise down: the core parks the rest."""
    enough = min((tier for tier in TIERS if tier >= wait), default=None)
    if enough is not None and enough - wait <= TIERS[0]:
        return enough
    return max(tier for tier in TIERS if tier <= wait)


class RabbitTransport(Transport):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.max_message_bytes = config.options_as(RabbitOptions).max_message_bytes
        self._dialer = Dialer(config)
        self._shared: dict[str, Link] = {}
        self._receiving: set[Link] = set()
        self._seen: dict[str, TopicSpec] = {}
        self._topic = lru_cache(1024)(partial(TopicNames.of, config))
        self._group = lru_cache(1024)(partial(GroupNames.of, config))

    def _link(self, purpose: str) -> Link:
        if (link := self._shared.get(purpose)) is None:
            raise Disconnected(f"Not connected to RabbitMQ at {self.config.url}.")
        return link

    @property
    def _topology(self) -> Topology:
        return Topology(self.config, self._link("control"), self._link("publish"), self._seen)

    async def open(self) -> None:
        for purpose in ("control", "publish"):
            if (link := self._shared.get(purpose)) is not None:
                if link.alive:
                    continue
                self._dialer.demote(self._shared.pop(purpose))
                await link.close()
            await self._dialer.load_tls()
            self._shared[purpose] = await self._dialer.connect(purpose, HEARTBEAT)

    async def close(self) -> None:
        links = [*self._shared.values(), *self._receiving]
        # The core also closes a transport whose host has gone silent.
        if "control" in self._shared:
            self._dialer.demote(self._shared["control"])
        self._shared.clear()
        self._receiving.clear()
        await together(link.close() for link in links)

    async def check(self) -> None:
        publishing = self._link("publish")
        await self._link("control").ping()
        if not publishing.alive:
            raise Disconnected(f"RabbitMQ at {publishing.peer.address}: the connection is closed")
        if await publishing.blocked():
            raise Busy(publishing.peer.blocked())

    async def describe(self, topic: str) -> TopicSpec | None:
        return await self._topology.describe(topic)

    async def declare_topic(self, topic: TopicSpec) -> TopicSpec:
        return await self._topology.declare_topic(topic)

    async def declare_group(self, group: GroupSpec) -> None:
        await self._topology.declare_group(group)

    async def delete_group(self, topic: str, group: str) -> None:
        await self._topology.delete_group(topic, group)

    async def delete_topic(self, topic: str) -> None:
        await self._topology.delete_topic(topic)

    def plan(self, target: TopicSpec | GroupSpec) -> Sequence[Resource]:
        return plan(self.config, target)

    async def send(
        self, destination: Destination, batch: Sequence[Envelope]
    ) -> Sequence[UnibusError | None]:
        link = self._link("publish")
        if isinstance(destination, TopicSpec):
            topic = self._topic(destination.name)
            if destination.ordered:
                keys = [str(envelope.partition) for envelope in batch]
            else:
                keys = [topic.routing_key] * len(batch)
            return await publish(link, topic.exchange, keys, batch)
        if isinstance(destination, Shelf):
            names = self._group(destination.group.topic.name, destination.group.name)
            return await publish(link, "", [names.shelf(destination.kind)] * len(batch), batch)
        names = self._group(destination.topic.name, destination.name)
        if any(envelope.not_before is not None for envelope in batch):
            # A wait queue would confirm a message that has nowhere to go afterwards.
            await self._link("control").count(names.queue(None))
        now = self.config.clock.now()
        keys = [
            names.tier(tier_for(envelope.not_before - now))
            if envelope.not_before is not None and envelope.not_before > now
            else names.queue(envelope.partition)
            for envelope in batch
        ]
        return await publish(link, "", keys, batch)

    async def receiver(self, group: GroupSpec, window: int) -> Receiver:
        self._link("control")
        purpose = f"{group.topic.name}/{group.name}"
        link = await self._dialer.connect(purpose, heartbeat_for(group.lease))
        self._receiving.add(link)
        receiver = RabbitReceiver(self.config, link, group, self._receiving.discard)
        try:
            self._link("control")  # The transport may have closed meanwhile.
            await receiver.start(window)
        except BaseException:
            await receiver.close()
            raise
        return receiver

    async def browse(self, shelf: Shelf) -> Browser:
        link = self._link("control")
        queue = self._group(shelf.group.topic.name, shelf.group.name).shelf(shelf.kind)
        count = await link.count(queue)
        return RabbitBrowser(link, await link.channel(), queue, count)

    async def stats(self, group: GroupSpec) -> Stats:
        link, names = self._link("control"), self._group(group.topic.name, group.name)
        ready = await together(link.count(names.queue(p)) for p in partitions(group.topic))
        tiers = () if group.topic.ordered else TIERS
        delayed = await together(link.count(names.tier(tier)) for tier in tiers)
        dead = await link.count(names.shelf("dead"))
        return Stats(ready=sum(ready), delayed=sum(delayed), dead=dead)
