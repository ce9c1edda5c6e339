"""Declaring, describing and deleting exchanges and queues."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from unibus.driver import (
    BrokerError,
    Config,
    ConfigError,
    GroupSpec,
    NotFound,
    Resource,
    TopicSpec,
    Unsupported,
)
from unibus_rabbitmq.catalog import Catalog
from unibus_rabbitmq.errors import differing_argument
from unibus_rabbitmq.link import Link, together
from unibus_rabbitmq.names import SHELVES, TIERS, GroupNames, TopicNames, partitions
from unibus_rabbitmq.settings import MAX_TTL, RabbitOptions

# Under -1, which also means no limit, a returned message goes to the tail and order is lost.
DELIVERY_LIMIT = 2**31 - 1
# Zero and -1 do not switch the timeout off: they expire at the broker's next check.
CONSUMER_TIMEOUT_MS = 2**53


@dataclass(frozen=True)
class Queue:
    name: str
    purpose: str
    arguments: dict[str, Any] = field(default_factory=dict)
    tolerates: tuple[str, ...] = ()
    """Arguments in which an existing queue may differ without breaking a promise."""


def milliseconds(seconds: float) -> int:
    return math.ceil(min(seconds, MAX_TTL) * 1000)


def group_queues(config: Config, group: GroupSpec) -> list[Queue]:
    """The durable queues that a group owns."""
    names = GroupNames.of(config, group.topic.name, group.name)
    size = "x-quorum-initial-group-size"
    quorum: dict[str, Any] = {"x-queue-type": "quorum", "x-delivery-limit": DELIVERY_LIMIT}
    if replicas := config.options_as(RabbitOptions).replicas:
        quorum[size] = replicas
    held = quorum | {"x-consumer-timeout": CONSUMER_TIMEOUT_MS}
    tunable = (size, "x-message-ttl")

    shelved = held | {"x-message-ttl": milliseconds(group.dead_retention)}
    purposes = {"dead": "dead letters", "trial": "notes on messages that may kill workers"}
    queues = [Queue(names.shelf(kind), purposes[kind], shelved, tunable) for kind in SHELVES]

    main = held | {"x-message-ttl": milliseconds(group.topic.retention)}
    if group.topic.ordered:
        main["x-single-active-consumer"] = True
        return queues + [
            Queue(names.queue(partition), f"partition {partition}", main, tunable)
            for partition in partitions(group.topic)
        ]
    waiting = quorum | {
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": names.queue(None),
        "x-dead-letter-strategy": "at-least-once",
        # Without this the broker silently falls back to at-most-once.
        "x-overflow": "reject-publish",
    }
    for tier in TIERS:
        arguments = waiting | {"x-message-ttl": milliseconds(tier)}
        queues.append(Queue(names.tier(tier), "retries and delays", arguments, (size,)))
    if not names.existing:
        queues.append(Queue(names.queue(None), "messages", main, tunable))
    return queues


def plan(config: Config, target: TopicSpec | GroupSpec) -> list[Resource]:
    if isinstance(target, GroupSpec):
        queues = [] if target.temporary else group_queues(config, target)
        return [Resource("quorum queue", queue.name, queue.purpose) for queue in queues]
    names = TopicNames.of(config, target.name)
    catalog = Resource("stream", names.catalog, "the topic's settings and its list of groups")
    if names.bound:
        return [catalog]
    return [
        Resource("topic exchange", names.exchange, "a copy for each group"),
        catalog,
        Resource("fanout exchange", names.marker(target), "marks the topic's settings"),
    ]


class Topology:
    def __init__(
        self, config: Config, control: Link, publishing: Link, seen: dict[str, TopicSpec]
    ) -> None:
        self._config = config
        self._link = control
        self._publishing = publishing
        self._seen = seen

    def _catalog(self, topic: str) -> Catalog:
        queue = TopicNames.of(self._config, topic).catalog
        return Catalog(self._link, self._publishing, queue, topic)

    async def describe(self, topic: str, guess: TopicSpec | None = None) -> TopicSpec | None:
        names = TopicNames.of(self._config, topic)
        if not await self._link.has_exchange(names.exchange):
            return None
        if names.bound:
            return TopicSpec(topic)
        # A marker confirms a guess with no permission, and while the stream has no leader.
        spec: TopicSpec | None = guess or self._seen.get(topic) or TopicSpec(topic)
        if spec is None or not await self._link.has_exchange(names.marker(spec)):
            spec = await self._catalog(topic).settings()
        if spec is not None:
            self._seen[topic] = spec
        return spec

    async def declare_topic(self, topic: TopicSpec) -> TopicSpec:
        names, catalog = TopicNames.of(self._config, topic.name), self._catalog(topic.name)
        if names.bound and topic.ordered:
            raise Unsupported(
                f'The ordered topic "{topic.name}" cannot be bound to the exchange '
                f'"{names.exchange}": on rabbitmq its routing keys must be partitions.'
            )
        found = await self.describe(topic.name, topic)
        if names.bound and found is None:
            raise NotFound(
                f'The topic "{topic.name}" is bound to the exchange "{names.exchange}", '
                "which does not exist."
            )
        if found is not None and await self._link.has_queue(names.catalog):
            return topic if names.bound else found
        await catalog.create()
        if names.bound:
            return topic
        contents = await catalog.propose(found or topic)
        stored = contents.topic or topic
        # The exchange comes last, so that whoever sees it can read the rest.
        await self._declare_exchange(names.marker(stored), "fanout", internal=True)
        await self._declare_exchange(names.exchange, "topic")
        # If someone deleted the exchange, its bindings went with it.
        await together(self._rebind(GroupSpec(stored, group)) for group in contents.groups)
        self._seen[topic.name] = stored
        return stored

    async def declare_group(self, group: GroupSpec) -> None:
        names = GroupNames.of(self._config, group.topic.name, group.name)
        queues = group_queues(self._config, group)
        if names.existing and not await self._link.has_queue(names.existing):
            raise NotFound(
                f'The group "{group.name}" on "{group.topic.name}" is bound to the queue '
                f'"{names.existing}", which does not exist.'
            )
        # Enrolled before anything is made, so that `delete_topic` finds even half a group.
        if not await self._link.has_queue(names.shelf("dead")):
            catalog = self._catalog(group.topic.name)
            # A topic that is bound to an exchange can be found without having been declared.
            if not await self._link.has_queue(catalog.queue):
                await self.declare_topic(group.topic)
            await catalog.enrol(group)
        await together(self._declare_queue(queue) for queue in queues)
        await self._bind(group)

    async def delete_group(self, topic: str, group: str) -> None:
        spec = await self.describe(topic)
        if spec is None and not TopicNames.of(self._config, topic).bound:
            spec = await self._catalog(topic).settings()
        await self._delete_group(topic, group, spec.partitions if spec and spec.ordered else 0)

    async def delete_topic(self, topic: str) -> None:
        names = TopicNames.of(self._config, topic)
        exchanges = [] if names.bound else [names.exchange]
        if await self._link.has_queue(names.catalog):
            contents = await self._catalog(topic).contents()
            for group, count in contents.groups.items():
                await self._delete_group(topic, group, count)
            if contents.topic is not None:
                exchanges.append(names.marker(contents.topic))
        async with self._link.borrow() as channel:
            for exchange in exchanges:
                await channel.exchange_delete(exchange)
            await channel.queue_delete(names.catalog)
        self._seen.pop(topic, None)

    async def _delete_group(self, topic: str, group: str, count: int) -> None:
        # Not `queue(None)`, which may be the user's own.
        names = GroupNames(GroupNames.of(self._config, topic, group).stem)
        queues = [*map(names.queue, range(count)), *map(names.shelf, SHELVES)]
        if not count:
            queues += [*map(names.tier, TIERS), names.stem]
        await together(map(self._delete_queue, queues))

    async def _delete_queue(self, queue: str) -> None:
        async with self._link.borrow() as channel:
            await channel.queue_delete(queue)

    async def _declare_exchange(self, name: str, kind: str, *, internal: bool = False) -> None:
        try:
            async with self._link.borrow() as channel:
                await channel.exchange_declare(
                    name, exchange_type=kind, durable=True, internal=internal
                )
        except BrokerError as error:
            if argument := differing_argument(error):
                raise _conflict("exchange", name, argument, error) from None
            raise

    async def _declare_queue(self, queue: Queue) -> None:
        try:
            async with self._link.borrow() as channel:
                await channel.queue_declare(queue.name, durable=True, arguments=queue.arguments)
        except BrokerError as error:
            argument = differing_argument(error)
            if argument is None:
                raise
            if argument not in queue.tolerates:
                raise _conflict("queue", queue.name, argument, error) from None

    async def _bind(self, group: GroupSpec) -> None:
        topic = TopicNames.of(self._config, group.topic.name)
        names = GroupNames.of(self._config, group.topic.name, group.name)
        if names.existing:
            return
        async with self._link.borrow() as channel:
            for partition in partitions(group.topic):
                for key in topic.keys(partition):
                    await channel.queue_bind(names.queue(partition), topic.exchange, key)

    async def _rebind(self, group: GroupSpec) -> None:
        try:
            await self._bind(group)
        except NotFound:
            return  # The catalog also lists groups that have been deleted.


def _conflict(kind: str, name: str, argument: str, error: BrokerError) -> ConfigError:
    return ConfigError(
        f'The {kind} "{name}" exists with another {argument}, and was left as it is. Delete it, '
        f"or bind to it with the setting resources. ({error})"
    )
