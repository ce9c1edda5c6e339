"""The port, on two shared connections and one for each receiver.

Publishing has its own because an alarm stops the broker reading from a connection that publishes.
"""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from unibus.driver import Browser, Config, Header, Receiver, TopicSpec, due_time, gather_all
from unibus.driver.model import Destination, Envelope, GroupSpec, Resource, SideQueue, Stats
from unibus.errors import Busy, Disconnected, PublishRefused, PublishUnknown, Unsupported
from unibus_rabbitmq import versions
from unibus_rabbitmq.browser import JournalBrowser, RabbitBrowser, count_all
from unibus_rabbitmq.client.errors import Nacked
from unibus_rabbitmq.layout import options_of, plan
from unibus_rabbitmq.names import LATER, LONG_DELAY, TIERS, TopicNames, partitions
from unibus_rabbitmq.receiver import RabbitReceiver, heartbeat_for
from unibus_rabbitmq.sender import Results, publish, publish_unconfirmed
from unibus_rabbitmq.settings import RabbitOptions
from unibus_rabbitmq.state import RabbitState
from unibus_rabbitmq.topology import Topology
from unibus_rabbitmq.wire import TRANSIENT

HEARTBEAT = 15
VERIFY_INTERVAL = 1.0
ELECTION_TIMEOUT = 10.0
"""Seconds of refusals after which a queue is taken for full, and not for choosing a leader."""


def tier_for(wait: float) -> float:
    """Round up by at most the shortest tier, and otherwise down: the core parks the rest."""
    for tier in TIERS:
        if 0 <= tier - wait <= TIERS[0]:
            return tier
    return max(tier for tier in TIERS if tier <= wait)


class RabbitTransport(Topology):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.max_message_bytes = config.options_as(RabbitOptions).max_message_bytes
        self._verified: dict[str, float] = {}
        self._refusing_since: dict[str, float] = {}
        self._version = versions.NEWEST
        self.shared_state = RabbitState(config, self)
        self._topic = lru_cache(1024)(partial(TopicNames, config))

    async def open(self) -> None:
        for purpose in ("control", "publish"):
            if (connection := self._shared.get(purpose)) is not None:
                if connection.alive:
                    continue
                self._dialer.demote(self._shared.pop(purpose))
                await connection.close()
            await self._dialer.prepare()
            connection = await self._dialer.connect(purpose, HEARTBEAT)
            try:
                versions.require_supported(connection)
            except Unsupported:
                await connection.close()
                raise
            self._shared[purpose] = connection
            self._version = versions.version_of(connection)
            self.lacks = versions.lacks(self.config, self._version)

    async def close(self) -> None:
        # The core also closes a transport whose host has gone silent.
        if "control" in self._shared:
            self._dialer.demote(self._shared["control"])
        self._shared.clear()
        await self._dialer.close()

    async def check(self) -> None:
        publishing = self.publishing
        await self.control.ping()
        if not publishing.alive:
            raise Disconnected(f"{publishing.peer}: the connection is closed")
        if publishing.blocked:
            raise Busy(publishing.peer.blocked())

    async def update_topic(self, topic: TopicSpec) -> None:
        raise Unsupported("RabbitMQ cannot change a queue's arguments. Use a new topic.")

    def plan(self, target: TopicSpec | GroupSpec) -> Sequence[Resource]:
        return plan(self.config, target)

    async def send(self, destination: Destination, batch: Sequence[Envelope]) -> Results:
        if isinstance(destination, TopicSpec):
            return await self._send_to_topic(destination, batch)
        connection = self.publishing
        if isinstance(destination, SideQueue):
            if destination.kind == "dead":
                await self.grow(destination.group)
            names = await self.names(destination.group)
            queue = names.side_queue(destination.kind)
            return await publish(connection, "", [queue] * len(batch), batch)
        names = await self.names(destination)
        if any(envelope.not_before is not None for envelope in batch):
            # A wait queue would confirm a message that has nowhere to go afterwards.
            await self.control.count(names.queue(None))
            await self.grow(destination)
        now = self.config.clock.now()
        keys, copies = [], []
        for envelope in batch:
            wait = 0 if envelope.not_before is None else envelope.not_before - now
            keys.append(names.tier(tier_for(wait)) if wait > 0 else names.queue(envelope.partition))
            # Only a queue's first message expires, so one that jumped ahead would delay the rest.
            jumps = wait > 0 and envelope.priority
            copies.append(replace(envelope, priority=0) if jumps else envelope)
        return await publish(connection, "", keys, copies)

    async def _send_to_topic(self, topic: TopicSpec, batch: Sequence[Envelope]) -> Results:
        if (
            self._version < (4, 0)
            and versions.ignores_priorities(self.config, self._version, topic.name)
            and any(envelope.priority for envelope in batch)
        ):
            # `lacks` cannot say this where other topics of the bus have classic queues.
            refusal = PublishRefused(f'"{topic.name}" takes no priority. {versions.NO_PRIORITIES}')
            plain = [envelope for envelope in batch if not envelope.priority]
            sent = iter(await self._send_to_topic(topic, plain))
            return [refusal if envelope.priority else next(sent) for envelope in batch]
        connection = self.publishing
        names = self._topic(topic.name)
        keys = [names.key(envelope.partition, envelope.route) for envelope in batch]
        if topic.durable:
            added = None if names.bound or topic.ordered else self._diverted(batch)
            results = await publish(connection, names.exchange, keys, batch, added=added)
        elif time.monotonic() < self._verified.get(topic.name, 0):
            return await publish_unconfirmed(connection, names.exchange, keys, batch)
        else:
            # Without a confirm now and then, a missing exchange or permission would never show.
            results = await publish(connection, names.exchange, keys, batch, mode=TRANSIENT)
            if not any(results):
                self._verified[topic.name] = time.monotonic() + VERIFY_INTERVAL
        if any(results):
            return self._after_refusal(topic, results)
        if self._refusing_since.pop(topic.name, None) is not None:
            self.config.notices.clear(topic, "refusing")
        return results

    def _diverted(self, batch: Sequence[Envelope]) -> dict[int, dict[str, Any]]:
        """A second routing key for each long delay. The broker removes the header."""
        now = self.config.clock.now()
        return {
            index: {"BCC": [LATER]}
            for index, envelope in enumerate(batch)
            if Header.NOT_BEFORE in envelope.headers
            # One that jumped ahead in the queue would keep the rest from expiring.
            and not envelope.priority
            and due_time(envelope.headers, now) >= now + LONG_DELAY - 1
        }

    def _after_refusal(self, topic: TopicSpec, results: Results) -> Results:
        """The broker refuses alike for a full queue and for one that has no leader."""
        if not any(isinstance(result, Nacked) for result in results):
            return results
        text = "A group's queue is full or has no leader. Other groups may have the message."
        self.config.notices.warn(topic, "refusing", text)
        now, options = time.monotonic(), options_of(self.config, topic.name)
        lasted = now - self._refusing_since.setdefault(topic.name, now)
        if options.max_length or options.max_length_bytes or lasted >= ELECTION_TIMEOUT:
            # The other groups would get it again with each new try.
            return [PublishUnknown(text) if isinstance(r, Nacked) else r for r in results]
        return results

    async def receiver(self, group: GroupSpec, window: int) -> Receiver:
        self._connection("control")
        if not self.config.provision:
            await self.grow(group)  # Fails now, and not at the first retry.
        names = await self.names(group)
        purpose = f"{group.topic.name}/{group.name}"
        connection = await self._dialer.connect(purpose, heartbeat_for(group.lease))
        receiver = RabbitReceiver(self, connection, group, names)
        try:
            await receiver.start(window)
        except BaseException:
            await receiver.close()
            raise
        return receiver

    async def browse(self, side_queue: SideQueue) -> Browser:
        connection = self.control
        queue = (await self.names(side_queue.group)).side_queue(side_queue.kind)
        whole, count = side_queue.kind != "trial", 0
        if side_queue.kind != "dead" or not await self.is_lean(side_queue.group):
            count = await (count_all(connection, queue) if whole else connection.count(queue))
        kind = JournalBrowser if side_queue.kind == "aside" else RabbitBrowser
        return kind(connection, await connection.channel(), queue, count, whole)

    async def stats(self, group: GroupSpec) -> Stats:
        connection, names = self.control, await self.names(group)
        ready = await gather_all(connection.count(names.queue(p)) for p in partitions(group.topic))
        lean = await self.is_lean(group)
        waiting = [] if group.topic.ordered or lean else list(map(names.tier, TIERS))
        if await self.has_delayed_queue(group, names):
            waiting.insert(0, names.delayed)
        delayed = await gather_all(map(connection.count, waiting))
        dead = 0 if lean else await connection.count(names.side_queue("dead"))
        # AMQP shows a message's time only by delivering it, which would count against it.
        age = None if any(ready) else 0.0
        return Stats(ready=sum(ready), delayed=sum(delayed), dead=dead, oldest_age=age)

    async def advise(self, target: TopicSpec | GroupSpec) -> Sequence[str]:
        advice = []
        if isinstance(target, TopicSpec):
            if fault := versions.fault_of(self.control):
                advice.append(fault)
            ignored = versions.ignores_priorities(self.config, self._version, target.name)
            if ignored and not target.ordered:
                advice.append(f'"{target.name}" takes no priority. {versions.NO_PRIORITIES}')
        elif not target.temporary:
            if versions.has_one_active_worker(self._version, target.topic):
                advice.append(versions.ONE_ACTIVE_WORKER)
            if not await self.is_complete(target):
                advice.append(versions.FORMAT_1)
        return advice
