"""The Kafka transport."""

import asyncio
import random
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from unibus.driver import Clock, Config, Receiver, gather_all, partition_for, uninterrupted
from unibus.driver.headers import headers_size
from unibus.driver.model import Destination, Envelope, GroupSpec, SideQueue, Stats, TopicSpec
from unibus.errors import Busy, ConfigError, NotFound, TopicMismatch, UnibusError
from unibus_kafka.client import admin
from unibus_kafka.client.cluster import Cluster, Layout
from unibus_kafka.client.consumer import partitions_of
from unibus_kafka.client.identity import Found, counts_of
from unibus_kafka.compacted import Index, KafkaBrowser, KafkaState
from unibus_kafka.errors import Fenced, LeaseRefused, RecordRefused
from unibus_kafka.names import RETRY_PARTITIONS, GroupNames, park
from unibus_kafka.progress import Progress
from unibus_kafka.receiver import KafkaReceiver
from unibus_kafka.sender import Record, Results, Sender
from unibus_kafka.topology import Topology, check_retry_topic, is_lean
from unibus_kafka.wire import decode_due, encode_due, encode_headers, encode_key

_MIN_SESSION, _MAX_SESSION = 6.0, 1800.0
"""The session timeouts that a broker allows by default."""

_LONGEST_LEASE = 7 * 86_400.0  # Timeouts are milliseconds in 32 bits.

_AGE_PATIENCE = 3.0


class _NoWaits(NotFound):
    def __init__(self, topic: str) -> None:
        super().__init__(f'The Kafka topic "{topic}" lacks its partitions. Run "unibus declare".')


class KafkaTransport(Topology):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.url.path.strip("/"):
            raise ConfigError("A Kafka URL has no path: write kafka://HOST:PORT[,HOST:PORT...].")
        self.max_message_bytes = self._options.max_message_bytes
        for name, own in self._options.topics.items():
            if own.partitioner == "crc32" and not config.resource(name):
                raise ConfigError(
                    f'partitioner=crc32 is for bound topics, and "{name}" is not one.'
                )
        self._sender = Sender(self._cluster, self._options.compression)
        self.shared_state = self._state = KafkaState(self._cluster, self._names, self)
        self._target = lru_cache(4096)(self._topic_for)
        self._turn = random.randrange(2**16)
        self._receivers: set[KafkaReceiver] = set()
        self._departed: dict[str, set[str]] = {}
        self._fenced: dict[str, str] = {}
        self._indexes: dict[str, Index] = {}

    async def open(self) -> None:
        await self._cluster.open()

    async def close(self) -> None:
        await uninterrupted(self._close())

    async def _close(self) -> None:
        receivers = (receiver.close() for receiver in self._receivers)
        await gather_all([self._sender.close(), self._state.close(), *receivers])
        await self._cluster.close()
        # A send that was starting a producer just then has put it in place since.
        await gather_all([self._sender.close(), self._state.close()])

    async def check(self) -> None:
        await self._cluster.metadata([])

    async def delete_group(self, topic: str, group: str) -> None:
        self._forget(await self.delete(topic, group))

    async def delete_topic(self, topic: str) -> None:
        self._forget(await self.delete(topic, None))

    async def send(self, destination: Destination, batch: Sequence[Envelope]) -> Results:
        topic = self._target(destination)
        build = partial(self._records, destination, topic, batch)
        try:
            results = await self._sender.send(topic, build)
        except _NoWaits:
            assert isinstance(destination, GroupSpec)
            await self.grow(names := self._names.group(destination))
            self._sender.forget([topic])
            for receiver in self._receivers:
                receiver.notice_growth(names)
            results = await self._sender.send(topic, build)
        if any(results) and isinstance(destination, TopicSpec):
            await self._refuse_keyless(topic, batch, results)
        return results

    async def receiver(self, group: GroupSpec, window: int) -> Receiver:
        names = self._names.group(group)
        if reason := self._fenced.get(names.consumers):
            # Joining again would turn the other process out, and so on for ever.
            raise Fenced(reason)
        if group.temporary:
            topics = await self._cluster.look_up(names.topic, required=True)
        else:
            topics = await self._cluster.look_up(names.topic, names.retry_topic, required=True)
            check_retry_topic(names, counts_of(topics))
            if is_lean(names, counts_of(topics)) and not await self.can_grow(names):
                raise _NoWaits(names.retry_topic)  # Now, and not at the first retry.
            await self._evict_departed(names.consumers)
        lease = min(group.lease, _LONGEST_LEASE)
        allowed = min(max(lease, _MIN_SESSION), _MAX_SESSION)
        if lease != allowed:
            with suppress(LeaseRefused):
                return await self._join(group, window, lease, topics)
        return await self._join(group, window, allowed, topics)

    async def browse(self, side_queue: SideQueue) -> KafkaBrowser:
        topic = self._target(side_queue)
        await self._cluster.require(topic)
        browser = KafkaBrowser(self._cluster, self._sender, topic)
        try:
            retention = None if side_queue.kind == "aside" else partial(self.retention, topic)
            index = await browser.start(self._indexes.pop(topic, None), retention)
        except BaseException:
            await browser.close()
            raise
        self._indexes[topic] = index
        return browser

    async def stats(self, group: GroupSpec) -> Stats:
        names = self._names.group(group)
        counts = await backlog(self._cluster, names, self.config.clock)
        browser = await self.browse(SideQueue(group))
        await browser.close()
        return replace(counts, dead=len(browser.left))

    def measure(self, envelope: Envelope) -> int:
        # The key travels twice: as a header and as the record's key.
        key = len(envelope.key.encode(errors="replace")) if envelope.key else 0
        return len(envelope.body) + headers_size(envelope.headers) + key

    async def _refuse_keyless(
        self, topic: str, batch: Sequence[Envelope], results: list[UnibusError | None]
    ) -> None:
        """A compacted topic would refuse those that were held back too, one in each send."""
        refusal = next((error for error in results if isinstance(error, RecordRefused)), None)
        held = [n for n, e in enumerate(batch) if not e.key and isinstance(results[n], Busy)]
        if refusal and held:
            with suppress(UnibusError):
                found = await admin.topic_settings(self._cluster, topic, "cleanup.policy")
                for index in held if "compact" in found.get("cleanup.policy", "") else ():
                    results[index] = refusal

    def _by_crc32(self, topic: str) -> bool:
        own = self._options.topics.get(topic)
        chosen = (own and own.partitioner) or self._options.partitioner
        return chosen == "crc32" and self.config.resource(topic) is not None

    def _topic_for(self, destination: Destination) -> str:
        if isinstance(destination, TopicSpec):
            return self._names.topic(destination.name)
        if isinstance(destination, GroupSpec):
            return self._names.group(destination).retry_topic
        return self._names.group(destination.group).side_queue(destination.kind)

    def _records(
        self, destination: Destination, topic: str, batch: Sequence[Envelope], layout: Layout
    ) -> list[Record]:
        if isinstance(destination, SideQueue):
            return [(0, e.token.encode(), e.body, encode_headers(e.headers)) for e in batch]
        count, spread = layout
        if isinstance(destination, GroupSpec):
            spec = destination.topic
            if spec.ordered or count > 1:
                _need(topic, count, spec.partitions if spec.ordered else RETRY_PARTITIONS)
            elif any(envelope.not_before is not None for envelope in batch):
                raise _NoWaits(topic)
            now = self.config.clock.now()
            # A redrive must reach the worker that has its key's partition.
            moved = spec.ordered and self._by_crc32(spec.name)
            return [
                _copy(e, _crc32(e.key, count) if moved and e.key else e.partition, now)
                for e in batch
            ]
        if destination.ordered:
            _need(topic, count, destination.partitions)
        # Other readers of an existing topic expect a key to keep to its partition.
        by_key = self.config.resource(destination.name) is not None
        by_crc32 = by_key and self._by_crc32(destination.name)
        records: list[Record] = []
        for turn, envelope in enumerate(batch, self._turn):
            partition, key = envelope.partition, envelope.key
            if by_crc32 and key:
                partition = _crc32(key, count)
            elif partition is None:
                keyed = by_key and key
                partition = partition_for(keyed, count) if keyed else spread[turn % len(spread)]
            native = encode_key(key) if key else None
            records.append((partition, native, envelope.body, encode_headers(envelope.headers)))
        self._turn += len(batch)
        return records

    async def _join(
        self, group: GroupSpec, window: int, lease: float, topics: dict[str, Found]
    ) -> Receiver:
        names = self._names.group(group)
        receiver = KafkaReceiver(
            self.config, self._cluster, group, names, topics, window, lease, self._closed
        )
        self._receivers.add(receiver)
        try:
            await receiver.start()
        except BaseException:
            await receiver.close()
            raise
        return receiver

    def _closed(self, receiver: KafkaReceiver) -> None:
        self._receivers.discard(receiver)
        if isinstance(receiver.failure, Fenced):
            self._fenced[receiver.names.consumers] = str(receiver.failure)
        if receiver.lease is not None and receiver.instance is None:
            self._departed.setdefault(receiver.names.consumers, set()).add(receiver.client_id)

    async def _evict_departed(self, group: str) -> None:
        """A member that closed during an outage would hold its partitions for a whole lease."""
        departed = self._departed.get(group, set())
        for client in list(departed):
            while True:
                with suppress(Busy):
                    await admin.evict(self._cluster, group, client)
                    break
                await asyncio.sleep(0.05)  # The coordinator is still loading.
            departed.discard(client)

    def _forget(self, topics: list[str]) -> None:
        self._sender.forget(topics)
        for topic in topics:
            self._indexes.pop(topic, None)


def _crc32(key: str, partitions: int) -> int:
    """The partition that librdkafka, and so confluent-kafka, chooses by default."""
    return zlib.crc32(encode_key(key)) % partitions


def _copy(envelope: Envelope, partition: int | None, now: float) -> Record:
    """A record for a group's own topic."""
    headers = encode_headers(envelope.headers)
    if envelope.not_before is not None:
        partition, due = park(envelope.not_before, now)
        headers.append(encode_due(due))
    return partition or 0, None, envelope.body, headers


def _need(topic: str, found: int, needed: int) -> None:
    if found != needed:
        raise TopicMismatch(f'The Kafka topic "{topic}" has {found} partitions, not {needed}.')


async def backlog(cluster: Cluster, names: GroupNames, clock: Clock) -> Stats:
    """How many messages wait for a group, and for how long. All but the dead letters."""
    partitions = partitions_of(await cluster.require(names.topic, names.retry_topic))
    found = await admin.committed(cluster, names.consumers, partitions)
    places = {tp: found.get(tp) or Progress(0) for tp in partitions}
    async with cluster.reader(f'count the backlog of "{names.consumers}"', partitions) as consumer:
        starts = await consumer.beginning_offsets(partitions)
        ends = await consumer.end_offsets(partitions)
        for tp, progress in places.items():
            if progress.offset <= ends[tp]:
                starts[tp] = max(starts[tp], progress.offset)
        firsts = await _first_records(consumer, starts, ends)
    ready = in_flight = delayed = 0
    since: list[float] = []
    for tp, progress in places.items():
        parked = tp.topic == names.retry_topic and tp.partition > 0 and not names.ordered
        if firsts is not None:
            if (record := firsts.get(tp)) is None:
                continue
            starts[tp] = record.offset
            since.append(max(record.timestamp / 1000, decode_due(record.headers) * parked))
        left = progress.unfinished(starts[tp], ends[tp])
        busy = min(progress.busy, left)
        in_flight += busy
        if parked:
            delayed += left - busy
        else:
            ready += left - busy
    now = clock.now()
    oldest = min([now, *since])
    # A record without a time has -1 for one.
    age = None if firsts is None or oldest <= 0 else now - oldest
    return Stats(ready, in_flight, delayed, oldest_age=age)


async def _first_records(
    consumer: Any, starts: dict[TopicPartition, int], ends: dict[TopicPartition, int]
) -> dict[TopicPartition, Any] | None:
    """The first record in each span that has more than markers. None if they cannot be read."""
    firsts: dict[TopicPartition, Any] = {}
    pending = {tp for tp in starts if starts[tp] < ends[tp]}
    for tp in pending:
        consumer.seek(tp, starts[tp])
    consumer.resume(*pending)
    with suppress(TimeoutError, KafkaError, UnicodeError):
        async with asyncio.timeout(_AGE_PATIENCE):
            while pending:
                fetched = await consumer.getmany(*pending, timeout_ms=100, max_records=1)
                firsts |= {tp: got[0] for tp, got in fetched.items() if got[0].offset < ends[tp]}
                for tp in list(pending):
                    if tp in fetched or await consumer.position(tp) >= ends[tp]:
                        pending.remove(tp)
                        consumer.pause(tp)
        return firsts
    return None
