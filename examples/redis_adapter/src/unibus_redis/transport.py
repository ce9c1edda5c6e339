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
    Receiver,
    Resource,
    SideQueue,
    Stats,
    TopicSpec,
    Transport,
    UnibusError,
)
from unibus_redis import names, scripts, wire
from unibus_redis.receiver import RedisBrowser, RedisReceiver
from unibus_redis.server import Server


class RedisTransport(Transport):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._server = Server(config)

    async def open(self) -> None:
        await self._server.open()

    async def close(self) -> None:
        await self._server.close()

    async def check(self) -> None:
        await self._server.ping()

    async def describe(self, topic: str) -> TopicSpec | None:
        stored = await self._server.run(scripts.DESCRIBE, topic, "")
        return TopicSpec(**json.loads(stored)) if stored else None

    async def declare_topic(self, topic: TopicSpec) -> TopicSpec:
        wanted = json.dumps(dataclasses.asdict(topic))
        stored = await self._server.run(scripts.DECLARE_TOPIC, topic.name, "", wanted)
        return TopicSpec(**json.loads(stored))

    async def declare_group(self, group: GroupSpec) -> None:
        await self._server.run(
            scripts.DECLARE_GROUP, group.topic.name, group.name, group.dead_retention
        )

    async def delete_group(self, topic: str, group: str) -> None:
        await self._server.run(scripts.DELETE, topic, group)

    async def delete_topic(self, topic: str) -> None:
        await self._server.run(scripts.DELETE, topic, "")

    def plan(self, target: TopicSpec | GroupSpec) -> Sequence[Resource]:
        if isinstance(target, TopicSpec):
            key = names.topic_key(self.config.namespace, target.name)
            return [
                Resource("string", key, "settings"),
                Resource("hash", f"{key}:groups", "groups"),
            ]
        key = names.topic_key(self.config.namespace, target.topic.name)
        return [
            Resource(kind, f"{key}:{target.name}:{suffix}", purpose)
            for suffix, (kind, purpose) in names.GROUP_KEYS.items()
        ]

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

    async def browse(self, shelf: SideQueue) -> Browser:
        group = shelf.group
        end = await self._server.run(scripts.SHELF_END, group.topic.name, group.name, shelf.kind)
        return RedisBrowser(self._server, shelf, end)

    async def stats(self, group: GroupSpec) -> Stats:
        return Stats(*await self._server.run(scripts.STATS, group.topic.name, group.name))
