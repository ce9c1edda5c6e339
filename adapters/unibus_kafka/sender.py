"""Writing records through one idempotent producer."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from aiokafka import AIOKafkaProducer

from unibus.driver import BrokerError, Busy, Disconnected, UnibusError
from unibus_kafka.cluster import FETCH_BYTES, Cluster
from unibus_kafka.crew import observe
from unibus_kafka.errors import TOO_LARGE, send_failure, translating
from unibus_kafka.wire import Headers

_PATIENCE = 0.25
"""How long a send waits before it asks whether the broker and the topic are still there."""

Record = tuple[int, bytes | None, bytes | None, Headers]
"""Partition, key, value and headers."""


class _Batch(NamedTuple):
    partition: int
    indexes: list[int]
    builder: Any


class _Producer:
    """One producer id. A failed batch leaves a gap in its sequence numbers, which ends it."""

    def __init__(self, cluster: Cluster, compression: str | None) -> None:
        self.client, self.crew = cluster.client(
            AIOKafkaProducer,
            enable_idempotence=True,
            acks="all",
            compression_type=compression,
            max_batch_size=FETCH_BYTES,
            request_timeout_ms=5000,
        )
        self.metadata = self.client.client.cluster
        self.sends = 0
        self.ended = False


class Sender:
    """aiokafka retries for ever, and in silence. This watches over it and gives it up."""

    def __init__(self, cluster: Cluster, compression: str | None) -> None:
        self._cluster = cluster
        self._compression = compression
        self._producer: _Producer | None = None
        self._retired: set[_Producer] = set()
        self._starting = asyncio.Lock()
        self._topics: set[str] = set()

    def forget(self, topics: Iterable[str]) -> None:
        """These were deleted."""
        self._topics.difference_update(topics)

    async def send(
        self, topic: str, build: Callable[[Any], Sequence[Record]]
    ) -> list[UnibusError | None]:
        """Write the records that `build` makes from the cluster's metadata."""
        producer = self._producer
        while producer is None or not self._knows(producer, topic):
            await self._prepare(topic)
            producer = self._producer
        records = build(producer.metadata)
        held_back = Busy("Not sent, because an earlier message of the same batch failed.")
        results: list[UnibusError | None] = [held_back] * len(records)
        producer.sends += 1
        try:
            with producer.crew.calling():
                failed = await self._write(producer, topic, records, results)
        finally:
            producer.sends -= 1
        if failed is not None:
            self._topics.discard(topic)
            await self._retire(producer)
            for indexes in failed:
                # The topic's limit is on a batch, so each of its records may still fit.
                for index in indexes:
                    results[index] = await self._send_alone(topic, records[index])
                    if results[index] is not None:
                        break
        return results

    async def close(self) -> None:
        self._topics.clear()
        await asyncio.gather(*(self._end(p) for p in (self._producer, *self._retired) if p))

    async def _send_alone(self, topic: str, record: Record) -> UnibusError | None:
        try:
            return (await self.send(topic, lambda _: [record]))[0]
        except UnibusError as error:
            return error

    def _knows(self, producer: _Producer, topic: str) -> bool:
        return topic in self._topics and bool(producer.metadata.partitions_for_topic(topic))

    async def _prepare(self, topic: str) -> None:
        await self._cluster.require(topic)
        async with self._starting:
            if self._producer is None:
                producer = _Producer(self._cluster, self._compression)
                try:
                    with (
                        translating(f'write to the Kafka topic "{topic}"'),
                        producer.crew.calling(),
                    ):
                        await producer.client.start()
                except BaseException:
                    await self._end(producer)
                    raise
                self._producer = producer
            producer = self._producer
            if not self._knows(producer, topic):
                # Told about a topic, aiokafka never asks for it by name, which would create it.
                answer = await self._cluster.metadata({topic, *self._topics})
                with producer.crew.calling():
                    producer.metadata.update_metadata(answer)
                self._topics.add(topic)

    async def _write(
        self,
        producer: _Producer,
        topic: str,
        records: Sequence[Record],
        results: list[UnibusError | None],
    ) -> list[list[int]] | None:
        """Fill in `results`. After any failure, return the batches that were too large."""
        lanes: dict[int, deque[_Batch]] = {}
        for index, (partition, key, value, headers) in enumerate(records):
            lane = lanes.get(partition) or lanes.setdefault(partition, deque())
            while not lane or (
                lane[-1].builder.append(timestamp=None, key=key, value=value, headers=headers)
                is None
            ):
                lane.append(_Batch(partition, [], producer.client.create_batch()))
            lane[-1].indexes.append(index)
        failed: list[list[int]] | None = None
        # One batch of each partition at a time, so that nothing is stored after a failure.
        while failed is None and (batches := [lane.popleft() for lane in lanes.values() if lane]):
            errors = await self._round(producer, topic, batches)
            for batch, error in zip(batches, errors, strict=True):
                result = None if error is None else send_failure(error, topic)
                if error is not None:
                    failed = failed or []
                    if isinstance(error, TOO_LARGE) and len(batch.indexes) > 1:
                        failed.append(batch.indexes)
                        continue
                for index in batch.indexes:
                    results[index] = result
        return failed

    async def _round(
        self, producer: _Producer, topic: str, batches: list[_Batch]
    ) -> list[BaseException | None]:
        futures: list[asyncio.Future[Any]] = []
        failure: BaseException | None = None
        try:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_PATIENCE):
                        for partition, _, builder in batches[len(futures) :]:
                            if producer.ended or not producer.metadata.partitions_for_topic(topic):
                                # send_batch would ask for the topic by name.
                                raise TimeoutError
                            future = await producer.client.send_batch(
                                builder, topic, partition=partition
                            )
                            future.add_done_callback(observe)
                            futures.append(future)
                        await asyncio.wait(futures)
                        break
                if producer.ended:
                    raise Disconnected(f'The write to the Kafka topic "{topic}" was cut short.')
                with suppress(TimeoutError, Busy):
                    async with asyncio.timeout(1):
                        await self._cluster.require(topic)
                if not producer.metadata.partitions_for_topic(topic):
                    raise BrokerError(f'A broker does not know the Kafka topic "{topic}".')
        except Exception as error:
            failure = error
        outcomes = [future.exception() if future.done() else failure for future in futures]
        return outcomes + [failure] * (len(batches) - len(futures))

    async def _retire(self, producer: _Producer) -> None:
        """End a producer, so that what it has queued cannot arrive after it is sent again."""
        if self._producer is producer:
            self._producer = None
        self._retired.add(producer)
        try:
            # Other sends would be repeated needlessly if they were cut short.
            for _ in range(50):
                if not producer.sends:
                    break
                await asyncio.sleep(0.02)
        finally:
            await self._end(producer)

    async def _end(self, producer: _Producer) -> None:
        if self._producer is producer:
            self._producer = None
        self._retired.discard(producer)
        if not producer.ended:
            producer.ended = True
            await producer.crew.cancel()
        await self._cluster.dismiss(producer.crew)
