"""How many messages wait for a group, and for how long."""

import asyncio
from contextlib import suppress
from typing import Any

from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from unibus.driver import Clock, Stats
from unibus_kafka.client import admin
from unibus_kafka.client.cluster import Cluster
from unibus_kafka.client.consumer import partitions_of
from unibus_kafka.names import GroupNames
from unibus_kafka.progress import Progress
from unibus_kafka.wire import decode_due

_PATIENCE = 3.0


async def backlog(cluster: Cluster, names: GroupNames, clock: Clock) -> Stats:
    """All but the dead letters."""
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
        async with asyncio.timeout(_PATIENCE):
            while pending:
                fetched = await consumer.getmany(*pending, timeout_ms=100, max_records=1)
                firsts |= {tp: got[0] for tp, got in fetched.items() if got[0].offset < ends[tp]}
                for tp in list(pending):
                    if tp in fetched or await consumer.position(tp) >= ends[tp]:
                        pending.remove(tp)
                        consumer.pause(tp)
        return firsts
    return None
