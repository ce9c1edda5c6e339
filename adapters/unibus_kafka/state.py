"""The namespace's shared state: a compacted topic, which each process follows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from unibus.driver import Resource, SharedState, gather_all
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
        self._reader: LogReader | None = None
        self._index: Index | None = None

    def plan(self) -> Sequence[Resource]:
        return self._topology.plan.state_resources()

    async def declare(self) -> None:
        await self._topology.declare_state()

    async def delete(self) -> None:
        await self.close()
        await self._topology.delete_topics([self._topic])

    async def close(self) -> None:
        reader, self._reader = self._reader, None
        await gather_all([self._sender.close(), *([reader.close()] if reader else [])])

    async def exchange(self, changes: Mapping[str, str | None]) -> Mapping[str, str]:
        records: list[Record] = [
            (0, key.encode(), None if text is None else text.encode(), [])
            for key, text in changes.items()
        ]
        try:
            await self._cluster.require(self._topic)
            results = await self._sender.send(self._topic, lambda _: records) if records else ()
            if error := next(filter(None, results), None):
                raise error
            self._reader = self._reader or LogReader(self._cluster, self._topic)
            self._index = index = await self._reader.catch_up(self._index, values=True)
        except BaseException:
            await self.close()  # Left alone, the clients would go on asking for ever.
            raise
        return {
            (key or b"").decode(errors="replace"): value.decode(errors="replace")
            for key, (_, _, value) in index.entries.items()
        }

    async def topics(self) -> Mapping[str, Sequence[str]]:
        found: dict[str, list[str]] = {}
        async with self._cluster.admin("list the topics") as client:
            names = await client.list_topics()
        for topic, group in filter(None, map(self._names.parse, names)):
            found.setdefault(topic, []).extend([group] if group else [])
        return found
