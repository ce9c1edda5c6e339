"""Side queues and the shared state: compacted topics, in which a tombstone removes an entry."""

import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from aiokafka import TopicPartition

from unibus.driver import Browser, Delivery, Resource, SharedState, Unsupported, gather_all
from unibus_kafka.client.cluster import Cluster
from unibus_kafka.errors import translating
from unibus_kafka.names import Names
from unibus_kafka.sender import Record, Sender
from unibus_kafka.topology import Topology
from unibus_kafka.wire import decode_headers

_Retention = Callable[[], Awaitable[float]]
_INDEX_LIFE = 300.0
"""An index older than this could have missed tombstones that compaction has since removed."""


class Index:
    """Which entries a topic holds. Compaction is lazy, so only reading the whole log tells."""

    def __init__(self) -> None:
        self.entries: dict[bytes, tuple[int, int, bytes]] = {}
        """Offset, time in milliseconds and the value, if that is kept, by key."""
        self.last: tuple[int, int, bytes] | None = None
        self.updated = time.monotonic()


class LogReader:
    """Reads one partition of a compacted topic."""

    def __init__(self, cluster: Cluster, topic: str, partition: int = 0) -> None:
        self._cluster = cluster
        self._tp = TopicPartition(topic, partition)
        self._doing = f'read the Kafka topic "{topic}"'
        self._consumer, self._client_tasks = cluster.consumer([topic], auto_offset_reset="earliest")
        self._started = False
        self._position = self._end = 0
        self._sought: int | None = None

    async def catch_up(self, known: Index | None, *, values: bool) -> Index:
        """Return the topic's index, reading only what is new if `known` still fits."""
        consumer, tp = self._consumer, self._tp
        with translating(self._doing), self._client_tasks.calling():
            if not self._started:
                await consumer.start()
                consumer.assign([tp])
                consumer.pause(tp)
                self._started = True
            self._end = (await consumer.end_offsets([tp]))[tp]
            if (index := known) is None or not await self._resume(index):
                index, self._position = Index(), await self._beginning()
            while self._position < self._end:
                for record in await self._read(1024):
                    if record.value is None:
                        index.entries.pop(record.key, None)
                    else:
                        value = record.value if values else b""
                        index.entries[record.key] = record.offset, record.timestamp, value
                    index.last = record.offset, record.timestamp, record.key
        index.updated = time.monotonic()
        return index

    async def close(self) -> None:
        await self._cluster.stop(self._client_tasks)

    async def _beginning(self) -> int:
        with translating(self._doing), self._client_tasks.calling():
            return int((await self._consumer.beginning_offsets([self._tp]))[self._tp])

    async def _resume(self, known: Index) -> bool:
        """Finding its last record again shows that this is still the same topic."""
        stale = time.monotonic() - known.updated >= _INDEX_LIFE
        if stale or not known.last or known.last[0] >= self._end:
            return False
        self._position = known.last[0]
        return [(r.offset, r.timestamp, r.key) for r in await self._read(1)] == [known.last]

    async def _read(self, limit: int) -> list[Any]:
        """The next records, or none if the position moved over compacted ones."""
        consumer, tp = self._consumer, self._tp
        if self._sought != self._position:
            consumer.seek(tp, self._position)
        consumer.resume(tp)
        try:
            while not (fetched := await consumer.getmany(timeout_ms=500, max_records=limit)):
                await self._cluster.require(tp.topic)
                if await consumer.position(tp) != self._position:
                    break
            self._position = self._sought = await consumer.position(tp)
        finally:
            consumer.pause(tp)
        return [record for record in fetched.get(tp, ()) if record.offset < self._end]


class KafkaBrowser(LogReader, Browser):
    """Reads a side queue once for an index, and again for the entries that the index lists."""

    def __init__(self, cluster: Cluster, sender: Sender, topic: str) -> None:
        super().__init__(cluster, topic)
        self._sender = sender
        self.left: set[int] = set()

    async def start(self, known: Index | None, retention: _Retention | None) -> Index:
        index = await self.catch_up(known, values=False)
        if index.entries and retention:
            # The broker deletes whole segments, and late.
            start, oldest = await self._beginning(), (time.time() - await retention()) * 1000
            index.entries = {
                key: at for key, at in index.entries.items() if at[0] >= start and at[1] >= oldest
            }
        self.left = {at[0] for at in index.entries.values()}
        self._position = min(self.left, default=self._end)
        return index

    async def next(self, limit: int) -> Sequence[Delivery]:
        found: list[Delivery] = []
        with translating(self._doing), self._client_tasks.calling():
            while self.left and not found and self._position < self._end:
                for record in await self._read(limit):
                    if record.offset in self.left:
                        self.left.remove(record.offset)
                        headers = decode_headers(record.headers, None)
                        name = f"{record.topic}/0/{record.offset}/{record.timestamp}"
                        found.append(Delivery(record.value, headers, 1, None, name, record.key))
        return found

    async def remove(self, deliveries: Sequence[Delivery]) -> None:
        tombstones: list[Record] = [(0, delivery.handle, None, []) for delivery in deliveries]
        for error in filter(None, await self._sender.send(self._tp.topic, lambda _: tombstones)):
            raise error


class KafkaState(SharedState):
    """One compacted topic, with the heartbeats in its last partition."""

    def __init__(self, cluster: Cluster, names: Names, topology: Topology) -> None:
        self._cluster = cluster
        self._names = names
        self._topology = topology
        self._topic = names.state
        # Not the transport's: a refusal ends a producer, with whatever else it was sending.
        self._sender = Sender(cluster, None)
        self._readers: dict[int, LogReader] = {}
        self._indexes: dict[int, Index] = {}

    def plan(self) -> Sequence[Resource]:
        return self._topology.wanted.state_resources()

    async def declare(self) -> None:
        if not (wanted := self._topology.wanted.state()):
            raise Unsupported(
                f'With restricted=true unibus does not create its topic "{self._topic}". If the '
                "service allows it, create that with two partitions, cleanup.policy=compact and "
                "the shortest segment.ms."
            )
        await self._topology.create("", wanted)

    async def delete(self) -> None:
        await self.close()
        await self._topology.delete_topics([self._topic])

    async def close(self) -> None:
        readers, self._readers = self._readers.values(), {}
        await gather_all([self._sender.close(), *(reader.close() for reader in readers)])

    async def exchange(self, changes: Mapping[str, str | None]) -> Mapping[str, str]:
        try:
            count = min(2, (await self._cluster.require(self._topic))[self._topic])
            records: list[Record] = [
                (partition, key.encode(), None if text is None else text.encode(), [])
                for key, text in changes.items()
                for partition in self._partitions(key, text, count)
            ]
            results = await self._sender.send(self._topic, lambda _: records) if records else ()
            if error := next(filter(None, results), None):
                raise error
            if not self.whole and (unused := self._readers.pop(1, None)):
                await unused.close()
            indexes = await gather_all(map(self._read, range(count if self.whole else 1)))
        except BaseException:
            await self.close()  # Left alone, the clients would go on asking for ever.
            raise
        return {
            (key or b"").decode(errors="replace"): value.decode(errors="replace")
            for index in indexes
            for key, (_, _, value) in index.entries.items()
        }

    def _partitions(self, key: str, text: str | None, count: int) -> set[int]:
        own = count - 1 if key.startswith(self.HEARTBEAT) else 0
        # It may have been written before the second partition was added.
        earlier = text is None and key.encode() in self._indexes.get(0, Index()).entries
        return {own, 0} if earlier else {own}

    async def _read(self, partition: int) -> Index:
        if partition not in self._readers:
            self._readers[partition] = LogReader(self._cluster, self._topic, partition)
        known = self._indexes.get(partition)
        self._indexes[partition] = await self._readers[partition].catch_up(known, values=True)
        return self._indexes[partition]

    async def topics(self) -> Mapping[str, Sequence[str]]:
        found: dict[str, list[str]] = {}
        async with self._cluster.admin("list the topics") as client:
            names = await client.list_topics()
        for topic, group in filter(None, map(self._names.parse, names)):
            found.setdefault(topic, []).extend([group] if group else [])
        return found
