"""An idempotent aiokafka producer, and what it knows of the topics."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from aiokafka import AIOKafkaProducer

from unibus_kafka.client.cluster import Cluster
from unibus_kafka.settings import FETCH_BYTES


class Layout(NamedTuple):
    """A topic's partitions, as a producer last heard of them."""

    partitions: int
    available: Sequence[int]
    """Those that have a leader, or else all."""


class Producer:
    """One producer id. A failed batch leaves a gap in its sequence numbers, which ends it.

    aiokafka's `partitions_for` does not say which partitions have a leader, and cannot be made to
    look again. So this reads and writes the client's own copy of the metadata.
    """

    def __init__(self, cluster: Cluster, compression: str | None) -> None:
        self.client, self.tasks = cluster.client(
            AIOKafkaProducer,
            enable_idempotence=True,
            acks="all",
            compression_type=compression,
            max_batch_size=FETCH_BYTES,
            request_timeout_ms=5000,
        )
        self.sends = 0
        self.ended = False
        self._metadata = self.client.client.cluster
        self._layouts: dict[str, Layout] = {}
        self._metadata.add_listener(lambda _: self._layouts.clear())

    def layout(self, topic: str) -> Layout | None:
        """None if the client does not know the topic."""
        if topic not in self._layouts:
            if not (count := len(self._metadata.partitions_for_topic(topic) or ())):
                return None
            available = sorted(self._metadata.available_partitions_for_topic(topic))
            self._layouts[topic] = Layout(count, available or range(count))
        return self._layouts[topic]

    def learn(self, metadata: Any) -> None:
        """Replace what the client knows with an answer of `Cluster.metadata`."""
        with self.tasks.calling():
            self._metadata.update_metadata(metadata)
