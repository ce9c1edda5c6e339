"""A topic's settings and the names of its groups, kept in a small stream.

AMQP can neither list resources nor read their arguments. A stream is read without taking anything
from other readers, and its order settles a race: the first topic record is the topic. Where there
may be no streams it is a quorum queue, whose readers take turns.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from unibus.driver import Busy, GroupSpec, NotFound, TopicSpec, Unsupported
from unibus_rabbitmq.client.connection import AmqpConnection
from unibus_rabbitmq.streams import Cursor, append_json

FORMAT = 1
_SETTINGS = ("ordered", "partitions", "retention", "durable")


def _record(**fields: object) -> str:
    return json.dumps({"format": FORMAT, **fields})


def topic_record(topic: TopicSpec) -> str:
    settings = {name: getattr(topic, name) for name in _SETTINGS}
    return _record(kind="topic", name=topic.name, **settings)


def group_record(group: GroupSpec) -> str:
    partitions = group.topic.partitions if group.topic.ordered else 0
    return _record(kind="group", name=group.name, partitions=partitions)


@dataclass
class Contents:
    topic: TopicSpec | None = None
    groups: dict[str, int] = field(default_factory=dict)
    """Every group that was ever declared, with its number of partition queues."""


@dataclass
class Catalog:
    control: AmqpConnection
    publishing: AmqpConnection
    queue: str
    topic: str

    async def _find(self, **wanted: str) -> dict[str, Any] | None:
        """The first record with these values. Writes nothing."""
        with suppress(NotFound):
            async with Cursor.open(self.control, self.queue) as cursor:
                while message := await cursor.next():
                    if wanted.items() <= (record := self._parse(message.body)).items():
                        return record
        return None

    async def settings(self) -> TopicSpec | None:
        record = await self._find(kind="topic")
        return self._spec(record) if record else None

    async def lacks(self, group: GroupSpec) -> bool:
        """Whether the group is known not to be enrolled."""
        try:
            return await self._find(kind="group", name=group.name) is None
        except Busy:
            return False  # A stream with no leader must not keep a group from running.

    async def propose(self, topic: TopicSpec) -> Contents:
        """Record the topic. It has no effect if another record came first."""
        return await self._append_and_read(topic_record(topic))

    async def enrol(self, group: GroupSpec) -> None:
        await append_json(self.publishing, self.queue, group_record(group))

    async def contents(self) -> Contents:
        return await self._append_and_read(_record(kind="end"))

    async def _append_and_read(self, text: str) -> Contents:
        last = await append_json(self.publishing, self.queue, text)
        contents = Contents()
        async with Cursor.open(self.control, self.queue) as cursor:
            while message := await cursor.next():
                record = self._parse(message.body)
                if record.get("kind") == "topic" and contents.topic is None:
                    contents.topic = self._spec(record)
                elif record.get("kind") == "group":
                    earlier = contents.groups.get(record["name"], 0)
                    contents.groups[record["name"]] = max(earlier, record["partitions"])
                if message.header.properties.message_id == last:
                    return contents
        raise Busy(f'RabbitMQ did not deliver the whole of the stream "{self.queue}".')

    def _spec(self, record: dict[str, Any]) -> TopicSpec:
        return TopicSpec(self.topic, **{name: record[name] for name in _SETTINGS})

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
