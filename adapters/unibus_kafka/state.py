"""The namespace's shared state: a compacted topic, with the heartbeats in its last partition."""

from collections.abc import Mapping, Sequence

from unibus.driver import Resource, SharedState, Unsupported, gather_all
from unibus_kafka.browser import Index, LogReader
from unibus_kafka.client.cluster import Cluster
from unibus_kafka.names import Names
from unibus_kafka.sender import Record, Sender
from unibus_kafka.topology import Topology


class KafkaState(SharedState):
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
