"""The namespace's shared state: a compacted topic, which each process follows."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

from aiokafka import TopicPartition

from unibus.driver import Resource, SharedState, gather_all
from unibus_kafka.client.cluster import Cluster
from unibus_kafka.client.tasks import ClientTasks
from unibus_kafka.errors import translating
from unibus_kafka.names import Names
from unibus_kafka.sender import Record, Sender
from unibus_kafka.topology import Topology

_TRUSTED_FOR = 300.0
"""After a longer gap, compaction could have removed tombstones that were not read."""


class KafkaState(SharedState):
    def __init__(self, cluster: Cluster, names: Names, topology: Topology) -> None:
        self._cluster = cluster
        self._names = names
        self._topology = topology
        self._tp = TopicPartition(names.state, 0)
        # Not the transport's: a refusal ends a producer, with whatever else it was sending.
        self._sender = Sender(cluster, None)
        self._reader: tuple[Any, ClientTasks] | None = None
        self._entries: dict[str, str] = {}
        self._last: tuple[int, int, bytes] | None = None
        self._read_at = 0.0

    def plan(self) -> Sequence[Resource]:
        return self._topology.plan.state_resources()

    async def declare(self) -> None:
        await self._topology.declare_state()

    async def delete(self) -> None:
        await self.close()
        await self._topology.delete_topics([self._tp.topic])

    async def close(self) -> None:
        reader, self._reader = self._reader, None
        await gather_all(
            [self._sender.close(), *([self._cluster.stop(reader[1])] if reader else [])]
        )

    async def exchange(self, changes: Mapping[str, str | None]) -> Mapping[str, str]:
        records: list[Record] = [
            (0, key.encode(), None if text is None else text.encode(), [])
            for key, text in changes.items()
        ]
        try:
            await self._cluster.require(self._tp.topic)
            results = await self._sender.send(self._tp.topic, lambda _: records) if records else ()
            if error := next(filter(None, results), None):
                raise error
            await self._catch_up()
        except BaseException:
            await self.close()  # Left alone, the clients would go on asking for ever.
            raise
        return dict(self._entries)

    async def _catch_up(self) -> None:
        tp, is_new = self._tp, self._reader is None
        self._reader = self._reader or self._cluster.consumer(
            [tp.topic], auto_offset_reset="earliest"
        )
        consumer, tasks = self._reader
        with translating(f'read the Kafka topic "{tp.topic}"'), tasks.calling():
            if is_new:
                await consumer.start()
                consumer.assign([tp])
                consumer.pause(tp)
            end = (await consumer.end_offsets([tp]))[tp]
            last = self._last if time.monotonic() - self._read_at < _TRUSTED_FOR else None
            records = await self._read(consumer, last[0], end) if last else []
            # Finding its last record again shows that this is still the same topic.
            if not records or _mark(records[0]) != last:
                start = (await consumer.beginning_offsets([tp]))[tp]
                records = await self._read(consumer, start, end)
                self._entries = {}
        for record in records:
            key = (record.key or b"").decode(errors="replace")
            if record.value is None:
                self._entries.pop(key, None)
            else:
                self._entries[key] = record.value.decode(errors="replace")
        self._last, self._read_at = _mark(records[-1]) if records else None, time.monotonic()

    async def _read(self, consumer: Any, start: int, end: int) -> list[Any]:
        records: list[Any] = []
        if start < end:
            consumer.seek(self._tp, start)
            consumer.resume(self._tp)
            while await consumer.position(self._tp) < end:
                if not (fetched := await consumer.getmany(timeout_ms=500)):
                    await self._cluster.require(self._tp.topic)
                records += fetched.get(self._tp, ())
            consumer.pause(self._tp)
        return records

    async def topics(self) -> Mapping[str, Sequence[str]]:
        found: dict[str, list[str]] = {}
        async with self._cluster.admin("list the topics") as client:
            names = await client.list_topics()
        for topic, group in filter(None, map(self._names.parse, names)):
            found.setdefault(topic, []).extend([group] if group else [])
        return found


def _mark(record: Any) -> tuple[int, int, bytes]:
    return record.offset, record.timestamp, record.key
