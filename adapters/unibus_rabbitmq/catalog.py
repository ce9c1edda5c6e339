"""A topic's settings and the names of its groups, kept in a small stream.

AMQP can neither list resources nor read their arguments. A stream is read without taking anything
from other readers, and its order settles a race: the first topic record is the topic.
"""

from __future__ import annotations

import asyncio
import json
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from aiormq.abc import DeliveredMessage

from unibus.driver import Busy, Envelope, GroupSpec, NotFound, TopicSpec, Unsupported
from unibus_rabbitmq.errors import translating
from unibus_rabbitmq.link import Link
from unibus_rabbitmq.sender import publish

FORMAT = 1
PREFETCH = 256
SILENCE = 3.0


@dataclass
class Contents:
    topic: TopicSpec | None = None
    groups: dict[str, int] = field(default_factory=dict)
    """Every group that was ever declared, with its number of partition queues."""


@dataclass
class Catalog:
    control: Link
    publishing: Link
    queue: str
    topic: str

    async def create(self) -> None:
        async with self.control.borrow() as channel:
            await channel.queue_declare(
                self.queue, durable=True, arguments={"x-queue-type": "stream"}
            )

    async def settings(self) -> TopicSpec | None:
        """Read the topic, writing nothing."""
        try:
            async with aclosing(self._records()) as records:
                async for _, record in records:
                    if record.get("kind") == "topic":
                        return self._spec(record)
        except NotFound:
            pass
        return None

    async def propose(self, topic: TopicSpec) -> Contents:
        """Record the topic. It has no effect if another record came first."""
        token = await self._append(
            kind="topic",
            name=topic.name,
            ordered=topic.ordered,
            partitions=topic.partitions,
            retention=topic.retention,
        )
        return await self._read_until(token)

    async def enrol(self, group: GroupSpec) -> None:
        partitions = group.topic.partitions if group.topic.ordered else 0
        await self._append(kind="group", name=group.name, partitions=partitions)

    async def contents(self) -> Contents:
        # Nothing tells a reader where a stream ends, short of a record of its own.
        return await self._read_until(await self._append(kind="end"))

    async def _append(self, **record: object) -> str:
        body = json.dumps({"format": FORMAT, **record}).encode()
        envelope = Envelope(body, {"content-type": "application/json"}, uuid.uuid4().hex)
        (error,) = await publish(self.publishing, "", [self.queue], [envelope])
        if error is not None:
            raise error
        return envelope.token

    async def _read_until(self, last: str) -> Contents:
        contents = Contents()
        async with aclosing(self._records()) as records:
            async for token, record in records:
                if record.get("kind") == "topic" and contents.topic is None:
                    contents.topic = self._spec(record)
                elif record.get("kind") == "group":
                    earlier = contents.groups.get(record["name"], 0)
                    contents.groups[record["name"]] = max(earlier, record["partitions"])
                if token == last:
                    return contents
        raise Busy(f'RabbitMQ did not deliver the whole of the stream "{self.queue}".')

    def _spec(self, record: dict[str, Any]) -> TopicSpec:
        return TopicSpec(self.topic, record["ordered"], record["partitions"], record["retention"])

    async def _records(self) -> AsyncGenerator[tuple[str | None, dict[str, Any]], None]:
        """Yield message ids and records from the start, until the stream falls silent."""
        link = self.control
        inbox: asyncio.Queue[DeliveredMessage] = asyncio.Queue()
        channel = await link.channel()
        try:
            with translating(link.peer):
                await channel.basic_qos(prefetch_count=PREFETCH)
                await channel.basic_consume(
                    self.queue, inbox.put, arguments={"x-stream-offset": "first"}
                )
            while True:
                try:
                    async with asyncio.timeout(SILENCE):
                        message = await inbox.get()
                except TimeoutError:
                    await link.ping()  # A broker that is gone is not an empty stream.
                    if inbox.empty():
                        return
                    continue
                with translating(link.peer):
                    await channel.basic_ack(message.delivery_tag or 0, wait=False)
                yield message.header.properties.message_id, self._parse(message.body)
        finally:
            link.discard(channel)

    def _parse(self, body: bytes) -> dict[str, Any]:
        try:
            record = json.loads(body)
        except ValueError:
            return {}
        if not isinstance(record, dict) or "format" not in record:
            return {}
        if record["format"] != FORMAT:
            raise Unsupported(
                f'The topic "{self.topic}" is stored in format {record["format"]}, and this '
                f"version of unibus reads format {FORMAT}. Upgrade it."
            )
        return record
