"""Writing records through one idempotent producer."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

from unibus.driver import BrokerError, Busy, Disconnected, UnibusError, gather_all
from unibus_kafka.client.cluster import Cluster, Layout, Producer
from unibus_kafka.client.tasks import ignore_errors
from unibus_kafka.errors import REFUSED_FOR_ONE, send_failure, translating
from unibus_kafka.wire import Headers

_PATIENCE = 0.25
"""How long a send waits before it asks whether the broker and the topic are still there."""

Record = tuple[int, bytes | None, bytes | None, Headers]
"""Partition, key, value and headers."""

Results = list[UnibusError | None]
_Sent = asyncio.Future[Any]


class _Batch(NamedTuple):
    partition: int
    builder: Any
    indexes: list[int]


class Sender:
    """aiokafka retries for ever, and in silence. This watches over it and gives it up."""

    def __init__(self, cluster: Cluster, compression: str | None) -> None:
        self._cluster = cluster
        self._compression = compression
        self._producer: Producer | None = None
        self._retired: set[Producer] = set()
        self._starting = asyncio.Lock()
        self._topics: set[str] = set()
        self._wanted: set[str] = set()

    def forget(self, topics: Iterable[str]) -> None:
        """These were deleted."""
        self._topics.difference_update(topics)

    async def send(self, topic: str, build: Callable[[Layout], Sequence[Record]]) -> Results:
        """Write the records that `build` makes for the topic's partitions."""
        while (producer := self._producer) is None or not (layout := self._layout(producer, topic)):
            await self._prepare(topic)
        records = build(layout)
        results: Results = [None] * len(records)
        producer.sends += 1
        try:
            with producer.tasks.calling():
                lanes = _lanes(producer.client, records)
                failed = await self._write(producer, topic, lanes, results)
        finally:
            producer.sends -= 1
        if failed is not None:
            self._topics.discard(topic)
            await self._retire(producer)
            for indexes in failed:
                # The broker refuses a batch as a whole, and may still take each of its records.
                for index in indexes:
                    results[index] = await self._send_alone(topic, records[index])
                    if results[index] is not None:
                        break
        return results

    async def close(self) -> None:
        self._topics.clear()
        await gather_all(self._end(p) for p in (self._producer, *self._retired) if p)

    async def _send_alone(self, topic: str, record: Record) -> UnibusError | None:
        try:
            return (await self.send(topic, lambda _: [record]))[0]
        except UnibusError as error:
            return error

    def _layout(self, producer: Producer, topic: str) -> Layout | None:
        return producer.layout(topic) if topic in self._topics else None

    async def _prepare(self, topic: str) -> None:
        await self._cluster.require(topic)
        # Each look-up reads every topic so far, so one serves all the sends that are waiting.
        self._wanted.add(topic)
        async with self._starting:
            if self._producer is None:
                producer = Producer(self._cluster, self._compression)
                try:
                    doing = f'write to the Kafka topic "{topic}"'
                    with translating(doing), producer.tasks.calling():
                        await producer.client.start()
                except BaseException:
                    await self._end(producer)
                    raise
                self._producer = producer
            producer = self._producer
            if not self._layout(producer, topic):
                wanted, self._wanted = {topic, *self._wanted}, set()
                producer.learn(await self._cluster.metadata(wanted | self._topics))
                self._topics |= wanted

    async def _write(
        self, producer: Producer, topic: str, lanes: list[deque[_Batch]], results: Results
    ) -> list[list[int]] | None:
        """Put failures in `results`. After any, return the batches to send record by record."""
        # One batch of each partition at a time, so that nothing is stored after a failure.
        while batches := [lane.popleft() for lane in lanes if lane]:
            if any(errors := await self._round(producer, topic, batches)):
                break
        else:
            return None
        held_back = Busy("Not sent, because an earlier message of the same batch failed.")
        unstored: list[tuple[_Batch, UnibusError]] = [(b, held_back) for b in chain(*lanes)]
        mixed = []
        for batch, error in zip(batches, errors, strict=True):
            if isinstance(error, REFUSED_FOR_ONE) and len(batch.indexes) > 1:
                mixed.append(batch.indexes)
                unstored.append((batch, held_back))
            elif error is not None:
                unstored.append((batch, send_failure(error, topic)))
        for batch, result in unstored:
            for index in batch.indexes:
                results[index] = result
        return mixed

    async def _round(
        self, producer: Producer, topic: str, batches: list[_Batch]
    ) -> list[BaseException | None]:
        futures: list[_Sent] = []
        failure: BaseException | None = None
        try:
            while not await self._try(producer, topic, batches, futures):
                if producer.ended:
                    raise Disconnected(f'The write to the Kafka topic "{topic}" was cut short.')
                with suppress(TimeoutError, Busy):
                    async with asyncio.timeout(1):
                        await self._cluster.require(topic)
                if not producer.layout(topic):
                    raise BrokerError(f'A broker does not know the Kafka topic "{topic}".')
        except Exception as error:
            failure = error
        finally:
            for future in futures:
                if future.done():
                    ignore_errors(future)
                else:
                    future.add_done_callback(ignore_errors)
        outcomes = [future.exception() if future.done() else failure for future in futures]
        return outcomes + [failure] * (len(batches) - len(futures))

    async def _try(
        self, producer: Producer, topic: str, batches: list[_Batch], futures: list[_Sent]
    ) -> bool:
        """Submit the batches that have no future yet, and say whether all ended in time."""
        try:
            async with asyncio.timeout(_PATIENCE):
                for partition, builder, _ in batches[len(futures) :]:
                    if producer.ended or not producer.layout(topic):
                        return False  # The client would wait for the topic to appear.
                    sent = producer.client.send_batch(builder, topic, partition=partition)
                    futures.append(await sent)
                await asyncio.wait(futures)
        except TimeoutError:
            return False
        return True

    async def _retire(self, producer: Producer) -> None:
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

    async def _end(self, producer: Producer) -> None:
        if self._producer is producer:
            self._producer = None
        self._retired.discard(producer)
        if not producer.ended:
            producer.ended = True
            await producer.tasks.cancel()
        await self._cluster.stop(producer.tasks)


def _lanes(client: Any, records: Sequence[Record]) -> list[deque[_Batch]]:
    """The batches of each partition. An instrumented `send` would add a second traceparent."""
    lanes: dict[int, deque[_Batch]] = defaultdict(deque)
    for index, (partition, key, value, headers) in enumerate(records):
        lane = lanes[partition]
        while not lane or (
            lane[-1].builder.append(timestamp=None, key=key, value=value, headers=headers) is None
        ):
            lane.append(_Batch(partition, client.create_batch(), []))
        lane[-1].indexes.append(index)
    for batch in chain(*lanes.values()):
        batch.builder.close()  # Or the client would add another call's records to it.
    return list(lanes.values())
