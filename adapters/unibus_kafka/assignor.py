"""Who gets which partition: Kafka's `range`, except that a busy partition stays where it is.

The protocol keeps the name `range`, so that any classic client can be in the group and lead it.
What is added travels as user data, which other clients ignore. Members of several versions read it.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from aiokafka import TopicPartition
from aiokafka.coordinator.assignors.abstract import AbstractPartitionAssignor
from aiokafka.coordinator.protocol import (
    ConsumerProtocolMemberAssignment,
    ConsumerProtocolMemberMetadata,
)


class Assignor(AbstractPartitionAssignor):  # type: ignore[misc]
    """One member's side of a rebalance, and the leader's if it is chosen."""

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
        return {
            member: ConsumerProtocolMemberAssignment(
                0,
                given[member],
                _dump({"honoured": honoured, "partitions": surplus[member]}) if fields else b"",
            )
            for member, (fields, _) in requests.items()
        }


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
