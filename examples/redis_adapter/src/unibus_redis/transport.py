"""Declaring, sending and counting."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence

from unibus.driver import (
    Browser,
    Config,
    Destination,
    Envelope,
    GroupSpec,
    PlannedTransport,
    Receiver,
    Resource,
    SideQueue,
    SideQueueState,
    Stats,
    TopicSpec,
    UnibusError,
    topic_of,
)
from unibus_redis import names, scripts, wire
from unibus_redis.receiver import RedisBrowser, RedisReceiver
from unibus_redis.server import Server


class RedisTransport(PlannedTransport):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._server = Server(config)
        self.shared_state = SideQueueState(self)

    async def open(self) -> None:
        await self._server.open()

    async def close(self) -> None:
        await self._server.close()

    async def check(self) -> None:
        await self._server.ping()

    async def describe(self, topic: str) -> TopicSpec | None:
        stored = await self._server.run(scripts.DESCRIBE, topic, "")
        return TopicSpec(**json.loads(stored)) if stored else None

    async def groups(self, topic: str) -> list[str]:
        return [name.decode() for name in await self._server.run(scripts.GROUPS, topic, "")]

    def plan(self, target: TopicSpec | GroupSpec) -> Sequence[Resource]:
        key = names.topic_key(self.config.namespace, topic_of(target).name)
        if isinstance(target, TopicSpec):
            return [Resource("string", key, "settings")]
        keys = [
            Resource(kind, f"{key}:{target.name}:{suffix}", purpose)
            for suffix, (kind, purpose) in names.GROUP_KEYS.items()
        ]
        return [*keys, Resource("hash field", f"{key}:groups", "the group's place on its topic")]

    async def create(self, resource: Resource, target: TopicSpec | GroupSpec) -> None:
        if isinstance(target, TopicSpec):
            settings = json.dumps(dataclasses.asdict(target))
            await self._server.run(scripts.ADD_TOPIC, target.name, "", settings)
        elif resource.kind == "hash field":  # Redis makes a key when it is first written.
            group = target.topic.name, target.name
            await self._server.run(scripts.ADD_GROUP, *group, min(target.dead_retention, 1e12))

    async def delete(self, resource: Resource, target: TopicSpec | GroupSpec) -> None:
        script = scripts.DROP_GROUP if resource.kind == "hash field" else scripts.DROP_KEY
        await self._server.run(script, topic_of(target).name, target.name, resource.name)

    async def send(
        self, destination: Destination, batch: Sequence[Envelope]
    ) -> Sequence[UnibusError | None]:
        match destination:
            case TopicSpec():
                target = destination.name, "", "queue"
            case GroupSpec():
                target = destination.topic.name, destination.name, "queue"
            case SideQueue():
                target = destination.group.topic.name, destination.group.name, destination.kind
        args: list[str | bytes | float] = []
        for envelope in batch:
            fields = wire.to_fields(envelope)
            args += [envelope.not_before or "", len(fields), *fields]
        # The batch succeeds or fails as one, and an error that is raised counts for all of it.
        await self._server.run(scripts.SEND, *target, *args)
        return [None] * len(batch)

    async def receiver(self, group: GroupSpec, window: int) -> Receiver:
        await self.stats(group)  # Raises NotFound now, and not at the first receive.
        return RedisReceiver(self._server, self.config, group)

    async def browse(self, side_queue: SideQueue) -> Browser:
        group = side_queue.group
        end = await self._server.run(
            scripts.SIDE_END, group.topic.name, group.name, side_queue.kind
        )
        return RedisBrowser(self._server, side_queue, end)

    async def stats(self, group: GroupSpec) -> Stats:
        return Stats(*await self._server.run(scripts.STATS, group.topic.name, group.name))
