"""What an aiokafka consumer is asked for, and its place in its group."""

import asyncio
import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from aiokafka import TopicPartition
from aiokafka import errors as kafka
from aiokafka.coordinator.assignors.abstract import AbstractPartitionAssignor
from aiokafka.coordinator.protocol import (
    ConsumerProtocolMemberAssignment,
    ConsumerProtocolMemberMetadata,
)
from aiokafka.protocol.commit import OffsetCommitRequest

from unibus.driver import Busy, Disconnected
from unibus_kafka.client.cluster import Cluster
from unibus_kafka.errors import raise_for

_NOTHING = TopicPartition("", -1)  # To getmany, no partitions means all of them.


class Poller:
    """A wait for records that other work can end."""

    def __init__(self, consumer: Any) -> None:
        self._consumer = consumer
        self._polling: asyncio.Timeout | None = None

    def interrupt(self) -> None:
        """End the wait for records, because there is something else to do."""
        if self._polling is not None and not self._polling.expired():
            self._polling.reschedule(0)

    async def idle(self, wait: float) -> None:
        """Wait without reading. aiokafka reports what went wrong in a join only to a poll."""
        await self.poll((), wait, 1)

    async def poll(
        self, wanted: Collection[TopicPartition], wait: float, most: int
    ) -> dict[TopicPartition, list[Any]]:
        """For a partition that is left out, aiokafka keeps one fetch as bytes."""
        try:
            async with asyncio.timeout(None) as self._polling:
                found: dict[TopicPartition, list[Any]] = await self._consumer.getmany(
                    *(wanted or [_NOTHING]), timeout_ms=wait * 1000, max_records=most
                )
                return found
        except TimeoutError:
            return {}
        finally:
            self._polling = None


def pattern(topics: Iterable[str]) -> str:
    """For a subscription that ends when one of the topics is deleted.

    One by name would go on, and carry its offsets over to a new topic of that name.
    """
    return f"(?:{'|'.join(map(re.escape, topics))})$"


def positions_in(error: kafka.OffsetOutOfRangeError) -> dict[TopicPartition, int]:
    """The offsets that could not be fetched, which the error has no attribute for."""
    return dict(error.args[0])


def partitions_of(counts: dict[str, int]) -> list[TopicPartition]:
    return [TopicPartition(topic, n) for topic, count in counts.items() for n in range(count)]


async def offsets_at(
    consumer: Any, partitions: list[TopicPartition], when: float | None
) -> dict[TopicPartition, int]:
    """Where each partition was at a time, or where it ends now."""
    offsets: dict[TopicPartition, int] = await consumer.end_offsets(partitions)
    if when is not None:
        found = await consumer.offsets_for_times(dict.fromkeys(partitions, max(0, when * 1000)))
        offsets |= {tp: at.offset for tp, at in found.items() if at is not None}
    return offsets


class Member:
    def __init__(self, cluster: Cluster, consumer: Any, group: str) -> None:
        self.id = ""
        self.generation = -1
        self.joining = False
        """Set it before a join, if there will be commits during it."""
        self._cluster = cluster
        self._consumer = consumer
        self._group = group

    def joined(self) -> bool:
        """Enter the new generation. False if as a new member."""
        before = self.id
        self.id, self.generation = self._consumer.group.member_id, self._consumer.group.generation
        self.joining = False
        return bool(self.id == before)

    @property
    def expelled(self) -> bool:
        """Whether the client has learnt that the group no longer knows its id."""
        return bool(self.id and self._consumer.group.member_id != self.id)

    def rejoin(self) -> None:
        """Start a rebalance."""
        self._consumer.group.request_rejoin()

    async def commit(self, offsets: dict[TopicPartition, tuple[int, str]]) -> None:
        """Raises `CommitFailedError` if the group has gone on without this member."""
        # A join can last until a dead member's lease is over. The client's own commit would wait
        # behind it, come too late for its generation, and make the client give up its id.
        while self.joining:
            with suppress(Busy, Disconnected):
                if await self._commit_aside(offsets):
                    return
            await asyncio.sleep(0.05)
        await self._consumer.commit(offsets)

    async def _commit_aside(self, offsets: dict[TopicPartition, tuple[int, str]]) -> bool:
        """False between two generations. Like any commit, it also counts as a heartbeat."""
        topics: dict[str, list[tuple[int, int, str]]] = {}
        for tp, (offset, metadata) in offsets.items():
            topics.setdefault(tp.topic, []).append((tp.partition, offset, metadata))
        request = OffsetCommitRequest(self._group, self.generation, self.id, -1, [*topics.items()])
        doing = f'commit for the consumer group "{self._group}"'
        async with self._cluster.coordinator(self._group, doing) as connection:
            answer = await connection.send(request)
        codes = {code for _, partitions in answer.topics for _, code in partitions}
        if kafka.UnknownMemberIdError.errno in codes:
            raise kafka.CommitFailedError
        if codes & {kafka.IllegalGenerationError.errno, kafka.RebalanceInProgressError.errno}:
            return False
        for code in codes:
            raise_for(code, doing)
        return True


class Assignor(AbstractPartitionAssignor):  # type: ignore[misc]
    """One member's side of a rebalance, and the leader's if it is chosen.

    It is Kafka's `range`, except that a busy partition stays where it is. It keeps that name, so
    that any classic client can be in the group and lead it. What is added travels as user data,
    which other clients ignore. Members of several versions read it.
    """

    name = "range"

    def __init__(self) -> None:
        self.honoured = False
        """Whether every member, and so whichever leads next, leaves busy partitions alone."""
        self.surplus: list[TopicPartition] = []
        """What this member has only because it is busy, and must give up when it can."""
        self._request: dict[str, object] = {}

    def ask(self, member: str, generation: int, busy: Sequence[TopicPartition]) -> None:
        """What to say at the next join. The last in `busy` are the first to become surplus."""
        # A follower's join starts a rebalance only if it differs from its last.
        self._request = {"member": member, "generation": generation, "partitions": busy}

    def metadata(self, topics: Iterable[str]) -> Any:
        return ConsumerProtocolMemberMetadata(0, sorted(topics), _dump(self._request))

    def on_assignment(self, assignment: Any) -> None:
        fields, self.surplus = _load(assignment.user_data)
        self.honoured = fields.get("honoured") is True

    def assign(self, cluster: Any, members: Mapping[str, Any]) -> dict[str, Any]:
        requests = {member: _load(said.user_data) for member, said in members.items()}
        holders: dict[TopicPartition, str] = {}
        for member, (fields, busy) in requests.items():
            # A member that was expelled has another id now, and others have had its partitions.
            if fields.get("member") == member:
                holders |= dict.fromkeys(busy, member)
        given: dict[str, list[tuple[str, list[int]]]] = {member: [] for member in members}
        surplus: dict[str, list[tuple[str, int]]] = {member: [] for member in members}
        for topic in sorted({topic for said in members.values() for topic in said.subscription}):
            numbers = cluster.partitions_for_topic(topic) or set()
            held: dict[str, list[int]] = {
                member: [] for member, said in members.items() if topic in said.subscription
            }
            for tp, member in holders.items():
                if tp.topic == topic and tp.partition in numbers and member in held:
                    held[member].append(tp.partition)
            for member, (share, over) in _divide(numbers, held).items():
                given[member].append((topic, sorted(share + over)))
                surplus[member] += [(topic, number) for number in over]
        honoured = all(fields for fields, _ in requests.values())
        answers = {}
        for member, (fields, _) in requests.items():
            data = _dump({"honoured": honoured, "partitions": surplus[member]}) if fields else b""
            answers[member] = ConsumerProtocolMemberAssignment(0, given[member], data)
        return answers


def _divide(
    numbers: set[int], held: dict[str, list[int]]
) -> dict[str, tuple[list[int], list[int]]]:
    """Each member's share of a topic, and what it holds beyond that.

    Topics of one size with the same numbers held are divided alike, which keeps an ordered
    topic's partition with its redrives.
    """
    free = sorted(numbers.difference(*held.values()))
    each, extra = divmod(len(numbers), len(held))
    shares = {}
    for place, member in enumerate(sorted(held, key=lambda member: (-len(held[member]), member))):
        size = each + (place < extra)
        kept = held[member][:size]
        added, free = free[: size - len(kept)], free[size - len(kept) :]
        shares[member] = kept + added, held[member][size:]
    return shares


def _dump(fields: Mapping[str, object]) -> bytes:
    return json.dumps({"unibus": 1, **fields}, separators=(",", ":")).encode()


def _load(data: bytes | None) -> tuple[dict[str, Any], list[TopicPartition]]:
    """The fields, and the partitions that they name. Another client's data says nothing."""
    try:
        fields = json.loads(data or b"")
        if fields["unibus"] == 1:
            named = fields.get("partitions", ())
            return fields, [TopicPartition(str(topic), int(number)) for topic, number in named]
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        pass
    return {}, []
