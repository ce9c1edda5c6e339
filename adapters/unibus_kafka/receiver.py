"""A member of a consumer group, or the lone reader of a temporary group."""

import asyncio
import time
import uuid
from collections.abc import Callable, Collection, Coroutine, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from aiokafka import ConsumerRebalanceListener, TopicPartition
from aiokafka import errors as kafka

from unibus.driver import Config, Delivery, GroupSpec, Receiver, spawn
from unibus.errors import AccessDenied, BrokerError, Busy, Disconnected, NotFound, UnibusError
from unibus_kafka.assignment import Assignment
from unibus_kafka.client import admin, consumer
from unibus_kafka.client.cluster import Cluster
from unibus_kafka.client.consumer import Assignor, Member, offsets_at, partitions_of, pattern
from unibus_kafka.client.identity import Found, counts_of, succeeds
from unibus_kafka.client.tasks import outside
from unibus_kafka.errors import translate, translating
from unibus_kafka.names import RETRY_PARTITIONS, GroupNames
from unibus_kafka.partition import Partition, fetch_size
from unibus_kafka.progress import Progress
from unibus_kafka.settings import FETCH_WAIT, KafkaOptions
from unibus_kafka.topology import is_lean

_JOIN_WAIT = 4.0
"""A lone join that takes longer is waiting for another member, and goes on in the background."""

_SHORT_DRAIN = 0.5
"""Handlers that end within this spare the group a second rebalance for their partitions."""

# Each subscription asks this often. Any faster, hundreds of idle ones would keep a core busy.
_HEARTBEAT = 1.0
_QUIET_FETCH_WAIT = 1.0
_WATCH_EVERY = 2.0


@ConsumerRebalanceListener.register
class KafkaReceiver(Receiver):
    """Joins the group, and carries its busy partitions through each rebalance."""

    def __init__(
        self,
        config: Config,
        cluster: Cluster,
        group: GroupSpec,
        names: GroupNames,
        topics: dict[str, Found],
        window: int,
        lease: float,
        on_close: "Callable[[KafkaReceiver], None]",
    ) -> None:
        options = config.options_as(KafkaOptions)
        self.names = names
        self.client_id = f"unibus-{uuid.uuid4().hex[:12]}"
        self.lease = None if group.temporary else lease
        self.instance = None if group.temporary else options.instance_id
        """Its id as a static member, whose place in the group outlasts it."""
        self.failure: UnibusError | None = None
        self._cluster = cluster
        self._drain = options.drain
        self._group = group
        self._notices = config.notices
        self._clock = config.clock
        self._on_close = on_close
        self._cap = window if names.ordered else None
        self._topics = topics
        self._doing = f'receive for group "{group.name}" on "{group.topic.name}"'
        # The leader of a bound group may have to assign other topics to other clients' members.
        shared = names.consumers != names.stem
        # Of an ordered topic's two halves, the redrives are nearly always empty.
        retries = 0 if names.ordered or group.temporary else RETRY_PARTITIONS
        self._share = group.prefetch_bytes // (topics[names.topic].partitions + retries)
        self._lean = is_lean(names, counts_of(topics))
        self._assignor = Assignor()
        self._consumer, self._client_tasks = cluster.consumer(
            None if shared else topics,
            fetch_size(self._share),
            client_id=self.client_id,
            group_id=None if group.temporary else names.consumers,
            auto_offset_reset="none",
            group_instance_id=self.instance,
            partition_assignment_strategy=(self._assignor,),
            session_timeout_ms=round(lease * 1000),
            # Members hear of a rebalance only through their heartbeats.
            heartbeat_interval_ms=round(min(lease / 4, _HEARTBEAT) * 1000),
            rebalance_timeout_ms=round((lease + options.drain + 5) * 1000),
            max_poll_interval_ms=2**31 - 1,
            # The group's leader starts a rebalance when it sees that partitions were added.
            metadata_max_age_ms=20_000 if shared else 10_000,
            # How often the client looks for work that nothing has told it of.
            consumer_timeout_ms=1000,
        )
        self._client_tasks.fetch_wait = self._fetch_wait
        self._joined = False
        self._count = topics[names.topic].partitions
        self._member = Member(cluster, self._consumer, names.consumers)
        self._assignment = Assignment(self._consumer, self._member, self.lease, self._cap)
        self._acked_in = self._assignment
        self._committer: asyncio.Task[None] | None = None
        self._server: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._closing: asyncio.Task[None] | None = None

    async def start(self) -> None:
        with translating(self._doing), self._client_tasks.calling():
            if self.lease is None:
                self._consumer.subscribe(pattern=pattern(self._topics))
                await self._consumer.start()
                await self._begin_alone(partitions_of(counts_of(self._topics)))
            else:
                await self._consumer.start()
                self._consumer.subscribe(pattern=pattern(self._topics), listener=self)
            self._spawn(self._watch)
            until = time.monotonic() + _JOIN_WAIT
            while not (self._joined or self.failure) and (left := until - time.monotonic()) > 0:
                await self._assignment.poller.idle(left)
        self._check()

    async def receive(self, limit: int) -> Sequence[Delivery]:
        while True:
            self._check()
            assignment = self._assignment
            try:
                with self._client_tasks.calling():
                    batch = await assignment.receive(limit, self._clock)
            except kafka.OffsetOutOfRangeError as error:
                reposition = partial(self._reposition, assignment, consumer.positions_in(error))
                await asyncio.wait([self._spawn(reposition)])
            except Exception as error:
                if not (isinstance(error, kafka.NoOffsetForPartitionError) and self._grow_alone()):
                    self._fail(translate(error, self._doing))
            else:
                if batch and (assignment.covered or await self._claim(assignment, batch)):
                    return batch

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        if self._assignment.finish(deliveries):
            self._acked_in = self._assignment

    async def flush(self) -> None:
        if not await self._acked_in.flush():
            self._check()
            raise BrokerError(f"Cannot {self._doing}: a rebalance came before the commit.")

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        self._assignment.put_back(deliveries)

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        self._check()
        # aiokafka sends the heartbeats but does not say how they fare. A commit does.
        await self._assignment.commit()
        self._check()

    async def close(self) -> None:
        if self._closing is None:
            self._closing = spawn(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        reachable = not isinstance(self.failure, Disconnected)
        self._fail(Disconnected(f"Cannot {self._doing}: the receiver is closed."))
        try:
            await self._assignment.hand_over(0, 1.0 if reachable else 0.2)
            for task in self._tasks:
                task.cancel()
            leaving = spawn(self._cluster.stop(self._client_tasks, 1.0))
            dynamic = self.lease is not None and self.instance is None
            if not (await asyncio.wait([leaving], timeout=0.3))[0] and dynamic:
                # aiokafka would wait out a join that is under way. Eviction ends it.
                with suppress(UnibusError, TimeoutError):
                    async with asyncio.timeout(0.6):
                        await admin.evict(self._cluster, self.names.consumers, self.client_id)
            await leaving
        finally:
            self._on_close(self)

    def notice_growth(self, names: GroupNames) -> None:
        """Rebalance now. Left to itself, the leader would see the new partitions only in 10 s."""
        if self._lean and names == self.names and self._joined:
            self._lean = False
            self._member.rejoin()

    def _fetch_wait(self) -> float:
        """Kafka answers as soon as there are records. Only the client's other requests wait."""
        return _QUIET_FETCH_WAIT if self._assignment.quiet else FETCH_WAIT

    async def _claim(self, assignment: Assignment, batch: list[Delivery]) -> bool:
        """Record that this worker holds the batch, or else put it back."""
        kept = False
        try:
            owned = await assignment.commit() and assignment.serving
            kept = owned and not any(d.lost or d.recalled for d in batch)
        finally:
            if not kept:
                assignment.put_back(batch)
        return kept

    async def _reposition(
        self, assignment: Assignment, positions: dict[TopicPartition, int]
    ) -> None:
        generation = self._member.generation
        starts = await self._consumer.beginning_offsets(list(positions))
        compacted = {tp.topic for tp in starts if await self._only_compacted(tp.topic)}
        if not assignment.serving or generation != self._member.generation:
            return
        for tp, start in starts.items():
            where = f'partition {tp.partition} of the Kafka topic "{tp.topic}"'
            if start >= positions[tp]:
                self._consumer.seek(tp, start)
                partition = assignment.partitions[tp]
                # The commit of the gap keeps the next owner from reporting it again.
                count = assignment.skip_to(tp, start)
                if count and partition.owed and tp.topic not in compacted:
                    self._lost(count, f"retention or an operator cut {where} at offset {start}")
                partition.owed = True
            else:
                # The log is shorter than it was: its offsets now mean other records.
                partition = self._partition(tp, Progress(start))
                partition.dirty = True
                assignment.serve([partition])
                self._lost(None, f"{where} was truncated or made anew, and is read again")

    async def _only_compacted(self, topic: str) -> bool:
        """Whether a record leaves this topic only once a later one has replaced it."""
        if topic != self.names.topic or not self.names.bound:
            return False
        with suppress(AccessDenied):
            found = await admin.topic_settings(self._cluster, topic, "cleanup.policy")
            return found.get("cleanup.policy") == "compact"
        return False

    def _lost(self, count: int | None, reason: str) -> None:
        with outside():
            self._notices.lost(self._group, count, reason)

    async def _watch(self) -> None:
        """aiokafka reports neither an outage nor a deleted topic."""
        while True:
            await asyncio.sleep(_WATCH_EVERY)
            with suppress(Busy):
                self._check_partitions(await self._check_topics())
            self._check_subscription()
            self._grow_alone()
            assignment = self._assignment
            for tp in assignment.partitions.keys() & self._consumer.assignment():
                await assignment.catch_up(tp)

    async def _check_topics(self) -> int:
        """Raise unless they are the ones it began with. Returns the topic's partitions."""
        topics = await self._cluster.look_up(*self._topics, required=True)
        for name, found in topics.items():
            if succeeds(found.identity, self._topics[name].identity):
                raise NotFound(f'The Kafka topic "{name}" was deleted and made anew.')
        if not is_lean(self.names, counts_of(topics)):
            self.notice_growth(self.names)
        return topics[self.names.topic].partitions

    def _check_partitions(self, count: int) -> None:
        if count != self._count and self.instance is not None and self._joined:
            # A static leader that has restarted is not told that it leads, and watches nothing.
            self._count = count
            self._member.rejoin()
        topic = self._group.topic
        with outside():
            if not topic.ordered or count == topic.partitions:
                self._notices.clear(topic, "partitions")
            else:
                self._notices.warn(
                    topic,
                    "partitions",
                    f'The Kafka topic "{self.names.topic}" now has {count} partitions, not '
                    f"{topic.partitions}. It is ordered, so keys can change places and lose their "
                    "order, and unibus will not start on it again. Move to a new topic.",
                )

    def _grow_alone(self) -> bool:
        """Have a temporary group read added partitions too. Says whether there were any."""
        assigned, known = self._consumer.assignment(), set(self._assignment.partitions)
        if self.lease is not None or not assigned > known:
            return False
        added = [self._partition(tp, Progress(0, known=False)) for tp in assigned - known]
        # The client has forgotten its positions in the others too.
        self._assignment.serve([*self._assignment.partitions.values(), *added])
        return True

    def _check_subscription(self) -> None:
        subscribed = self._consumer.subscription()
        if subscribed and (missing := set(self._topics) - subscribed):
            raise Busy(f'Cannot {self._doing}: a broker does not know the topic "{min(missing)}".')

    async def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        if self._server is not None:
            self._server.cancel()
        assignment, drain = self._assignment, self._drain
        busy: list[TopicPartition] = []
        if self._assignor.honoured:
            busy, drain = await assignment.narrow(min(drain, _SHORT_DRAIN)), 0
        if not busy:
            await assignment.hand_over(drain, 3.0)
            self._stop_committing()
        with suppress(TimeoutError):  # This member may lead, and must know of added partitions.
            await asyncio.wait_for(self._consumer.refresh(), 1)
        self._assignor.ask(self._member.id, self._member.generation, busy)
        if self._member.expelled and await self._replaced():
            # aiokafka's heartbeats cannot tell this from a lapse. It would take the place back.
            self._fail(translate(kafka.FencedInstanceIdError(), self._doing))
            await asyncio.Event().wait()

    async def _replaced(self) -> bool:
        with suppress(UnibusError):
            return self.instance is not None and await admin.has_successor(
                self._cluster, self.names.consumers, self.instance, self._member.id
            )
        return False

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        self._consumer.pause(*assigned)
        if not (self._member.joined() and self._assignment.partitions.keys() <= set(assigned)):
            # It was expelled, or the leader is a newcomer that knows nothing of busy partitions.
            self._assignment.end()
        if self._closing is not None:
            return
        if self._assignment.ended:
            self._stop_committing()
            self._assignment.poller.interrupt()  # Or `receive` would go on waiting for this one.
            self._assignment = Assignment(self._consumer, self._member, self.lease, self._cap)
            self._committer = self._spawn(self._assignment.keep_committing)
        # Not awaited here, because heartbeats begin only when the listener has returned.
        self._server = self._spawn(partial(self._serve, self._assignment, list(assigned)))

    def _stop_committing(self) -> None:
        # Left to retry, a commit could land in the next generation.
        if self._committer is not None:
            self._committer.cancel()

    async def _serve(self, assignment: Assignment, assigned: list[TopicPartition]) -> None:
        """Read one generation's partitions, and end it when one that must move is free to."""
        starts = await self._starts([tp for tp in assigned if tp not in assignment.partitions])
        self._lean &= not any(tp.topic != self.names.topic and tp.partition for tp in assigned)
        # Without offsets a group starts from the beginning, unless it has just been deleted.
        await self._check_topics()
        self._check_subscription()
        if self.names.ordered:
            # Matters only beside a foreign member, which does not subscribe to the redrives.
            mine = {tp.partition for tp in assigned if tp.topic == self.names.topic}
            starts = {tp: start for tp, start in starts.items() if tp.partition in mine}
        if not assignment.ended:
            added = [self._partition(tp, start) for tp, start in starts.items()]
            assignment.serve([*assignment.partitions.values(), *added])
            self._joined = True
            if await assignment.vacate(self._assignor.surplus):
                self._member.rejoin()

    async def _starts(self, assigned: list[TopicPartition]) -> dict[TopicPartition, Progress]:
        if not assigned:
            return {}
        found = await admin.committed(self._cluster, self.names.consumers, assigned)
        ends = {}
        if abandoned := [tp for tp, progress in found.items() if progress.held > progress.offset]:
            # The ends only narrow the range of suspects, so a missing leader is not waited for.
            with suppress(TimeoutError, kafka.KafkaError):
                async with asyncio.timeout(2):
                    ends = await self._consumer.end_offsets(abandoned)
        for tp, progress in found.items():
            progress.take_over(ends.get(tp))
        return {tp: found.get(tp) or Progress(0, known=False) for tp in assigned}

    async def _begin_alone(self, partitions: list[TopicPartition]) -> None:
        if self._consumer.assignment() != set(partitions):
            raise Busy(f"Cannot {self._doing}: not every broker knows the topic yet.")
        ends = await offsets_at(self._consumer, partitions, self._group.start)
        self._assignment.serve(self._partition(tp, Progress(end)) for tp, end in ends.items())
        self._joined = True

    def _partition(self, tp: TopicPartition, start: Progress) -> Partition:
        start = replace(start, topic=self._topics[tp.topic].identity)
        retries = tp.topic != self.names.topic
        return Partition(tp, start, ordered=self.names.ordered, retries=retries, share=self._share)

    def _spawn(self, work: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None]:
        """Run a task that ends with the consumer."""

        async def guarded() -> None:
            try:
                await work()
            except Exception as error:
                self._fail(translate(error, self._doing))

        task = self._client_tasks.spawn(guarded())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _fail(self, failure: UnibusError) -> None:
        self.failure = self.failure or failure
        self._assignment.stop_waiting()

    def _check(self) -> None:
        if self.failure is not None:
            raise self.failure
