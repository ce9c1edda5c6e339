"""A member of a consumer group, or the lone reader of a temporary group."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections.abc import Callable, Collection, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from aiokafka import ConsumerRebalanceListener, TopicPartition
from aiokafka.coordinator.assignors.range import RangePartitionAssignor
from aiokafka.errors import KafkaError, OffsetOutOfRangeError

from unibus.driver import (
    BrokerError,
    Busy,
    Clock,
    Delivery,
    Disconnected,
    GroupSpec,
    Receiver,
    UnibusError,
)
from unibus_kafka.cluster import Cluster, offsets_at, partitions_of, pattern
from unibus_kafka.errors import translate, translating
from unibus_kafka.names import GroupNames
from unibus_kafka.partition import Partition
from unibus_kafka.progress import Progress
from unibus_kafka.tenure import Tenure

_JOIN_WAIT = 4.0
"""A join that takes longer is waiting for another member, and goes on in the background."""

_WATCH_EVERY = 1.0


class KafkaReceiver(Receiver):
    """Joins the group, and has a tenure for each assignment."""

    def __init__(
        self,
        cluster: Cluster,
        group: GroupSpec,
        names: GroupNames,
        *,
        window: int,
        lease: float,
        drain: float,
        clock: Clock,
        on_close: Callable[[KafkaReceiver], None],
    ) -> None:
        self.names = names
        self.client_id = f"unibus-{uuid.uuid4().hex[:12]}"
        self.lease = None if group.temporary else lease
        self._cluster = cluster
        self._drain = drain
        self._start = group.start
        self._clock = clock
        self._on_close = on_close
        self._cap = max(window, 10) if names.ordered else None
        self._topics = (names.topic,) if group.temporary else (names.topic, names.inbox)
        self._doing = f'receive for group "{group.name}" on "{group.topic.name}"'
        self._consumer, self._crew = cluster.consumer(
            client_id=self.client_id,
            group_id=None if group.temporary else names.consumers,
            auto_offset_reset="none",
            # Gives a worker the same partition numbers of the topic and of its redrives.
            partition_assignment_strategy=(RangePartitionAssignor,),
            session_timeout_ms=round(lease * 1000),
            # Members hear of a rebalance only through their heartbeats.
            heartbeat_interval_ms=round(min(lease / 4, 0.3) * 1000),
            rebalance_timeout_ms=round((lease + drain + 5) * 1000),
            max_poll_interval_ms=2**31 - 1,
        )
        self._joined = False
        self._tenure = Tenure(self._consumer, self.lease, self._cap)
        self._acked_in = self._tenure
        self._keeper: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: UnibusError | None = None
        self._closing: asyncio.Task[None] | None = None

    async def start(self, counts: dict[str, int]) -> None:
        """`counts` has the number of partitions of the group's topic."""
        with translating(self._doing), self._crew.calling():
            if self.lease is None:
                self._consumer.subscribe(pattern=pattern(self._topics))
                await self._consumer.start()
                await self._begin_alone(partitions_of(counts))
            else:
                await self._consumer.start()
                listener = _Listener(self._revoked, self._assigned)
                self._consumer.subscribe(pattern=pattern(self._topics), listener=listener)
        self._spawn(self._watch)
        until = time.monotonic() + _JOIN_WAIT
        with translating(self._doing), self._crew.calling():
            while not (self._joined or self._failure) and (left := until - time.monotonic()) > 0:
                await self._tenure.poller.idle(left)
        self._check()

    async def receive(self, limit: int) -> Sequence[Delivery]:
        while True:
            self._check()
            tenure = self._tenure
            try:
                with self._crew.calling():
                    batch = await tenure.receive(limit, self._clock)
            except OffsetOutOfRangeError as error:
                await asyncio.wait([self._spawn(partial(self._reposition, tenure, error.args[0]))])
            except Exception as error:
                self._fail(translate(error, self._doing))
            else:
                if batch and (tenure.covered or await self._claim(tenure, batch)):
                    return batch

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        if self._tenure.finish(deliveries):
            self._acked_in = self._tenure

    async def flush(self) -> None:
        if not await self._acked_in.flush():
            self._check()
            raise BrokerError(f"Cannot {self._doing}: a rebalance came before the commit.")

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        self._tenure.put_back(deliveries)

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        self._check()
        # aiokafka sends the heartbeats but does not say how they fare. A commit does.
        await self._tenure.commit()
        self._check()

    async def close(self) -> None:
        if self._closing is None:
            self._closing = asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        reachable = not isinstance(self._failure, Disconnected)
        self._fail(Disconnected(f"Cannot {self._doing}: the receiver is closed."))
        try:
            await self._tenure.hand_over(0, 1.0 if reachable else 0.2)
            for task in self._tasks:
                task.cancel()
            leaving = asyncio.create_task(self._cluster.dismiss(self._crew, 1.0))
            if not (await asyncio.wait([leaving], timeout=0.3))[0] and self.lease is not None:
                # aiokafka would wait out a join that is under way. Eviction ends it.
                with suppress(UnibusError, TimeoutError):
                    async with asyncio.timeout(0.6):
                        await self._cluster.evict(self.names.consumers, self.client_id)
            await leaving
        finally:
            self._on_close(self)

    async def _claim(self, tenure: Tenure, batch: list[Delivery]) -> bool:
        """Record that this worker holds the batch, or else put it back."""
        kept = False
        try:
            kept = await tenure.commit() and tenure.serving and not any(d.lost for d in batch)
        finally:
            if not kept:
                tenure.put_back(batch)
        return kept

    async def _reposition(self, tenure: Tenure, positions: dict[TopicPartition, int]) -> None:
        starts = await self._consumer.beginning_offsets(list(positions))
        for tp, start in starts.items() if tenure.serving else ():
            if start >= positions[tp]:
                # Retention has removed records.
                self._consumer.seek(tp, start)
            else:
                # The log is shorter than it was: its offsets now mean other records.
                partition = self._partition(tp, Progress(start))
                partition.dirty = True
                tenure.serve([partition])

    async def _watch(self) -> None:
        """aiokafka reports neither an outage nor a deleted topic."""
        while True:
            await asyncio.sleep(_WATCH_EVERY)
            with suppress(Busy):
                await self._cluster.require(*self._topics)
            self._check_subscription()

    def _check_subscription(self) -> None:
        subscribed = self._consumer.subscription()
        if subscribed and (missing := set(self._topics) - subscribed):
            raise Busy(f'Cannot {self._doing}: a broker does not know the topic "{min(missing)}".')

    async def _revoked(self) -> None:
        keeper = self._keeper
        await self._tenure.hand_over(self._drain, 3.0)
        if keeper is not None:
            # Left to retry, its commit could land in the next generation.
            keeper.cancel()

    def _assigned(self, assigned: Collection[TopicPartition]) -> None:
        self._consumer.pause(*assigned)
        if self._closing is None:
            self._tenure.stop_waiting()
            self._tenure = Tenure(self._consumer, self.lease, self._cap)
            # Not awaited here, because heartbeats begin only when the listener has returned.
            self._keeper = self._spawn(partial(self._keep, self._tenure, list(assigned)))

    async def _keep(self, tenure: Tenure, assigned: list[TopicPartition]) -> None:
        try:
            starts = await self._starts(assigned)
            # Without offsets a group starts from the beginning, unless it has just been deleted.
            await self._cluster.require(*self._topics)
            self._check_subscription()
            if self.names.ordered:
                # Matters only beside a foreign member, which does not subscribe to the redrives.
                mine = {tp.partition for tp in assigned if tp.topic == self.names.topic}
                starts = {tp: start for tp, start in starts.items() if tp.partition in mine}
            if not tenure.ended:
                tenure.serve(self._partition(tp, start) for tp, start in starts.items())
                self._joined = True
                await tenure.keep_committing()
        except Exception as error:
            self._fail(translate(error, self._doing))
        finally:
            tenure.end()
            # aiokafka shields a commit, so one that was given up goes on, and may fail unheard.
            self._crew.excuse()

    async def _starts(self, assigned: list[TopicPartition]) -> dict[TopicPartition, Progress]:
        if not assigned:
            return {}
        found = await self._cluster.progress(self.names.consumers, assigned)
        ends = {}
        if abandoned := [tp for tp, progress in found.items() if progress.held > progress.offset]:
            # The ends only narrow the range of suspects, so a missing leader is not waited for.
            with suppress(TimeoutError, KafkaError):
                async with asyncio.timeout(2):
                    ends = await self._consumer.end_offsets(abandoned)
        for tp, progress in found.items():
            progress.take_over(ends.get(tp))
        return {tp: found.get(tp) or Progress(0) for tp in assigned}

    async def _begin_alone(self, partitions: list[TopicPartition]) -> None:
        if self._consumer.assignment() != set(partitions):
            raise Busy(f"Cannot {self._doing}: not every broker knows the topic yet.")
        ends = await offsets_at(self._consumer, partitions, self._start)
        self._tenure.serve(self._partition(tp, Progress(end)) for tp, end in ends.items())
        self._joined = True

    def _partition(self, tp: TopicPartition, start: Progress) -> Partition:
        return Partition(tp, start, ordered=self.names.ordered, inbox=tp.topic != self.names.topic)

    def _spawn(self, work: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None]:
        """Run a task in the consumer's crew, which awaits it in the end."""

        async def guarded() -> None:
            try:
                await work()
            except Exception as error:
                self._fail(translate(error, self._doing))

        with self._crew.calling():
            task = asyncio.create_task(guarded())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _fail(self, failure: UnibusError) -> None:
        self._failure = self._failure or failure
        self._tenure.stop_waiting()

    def _check(self) -> None:
        if self._failure is not None:
            raise self._failure


class _Listener(ConsumerRebalanceListener):  # type: ignore[misc]
    def __init__(
        self,
        revoked: Callable[[], Coroutine[Any, Any, None]],
        assigned: Callable[[Collection[TopicPartition]], None],
    ) -> None:
        self._revoked = revoked
        self._assigned = assigned

    async def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        await self._revoked()

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        self._assigned(assigned)
