"""What a memory broker holds. Whoever reads or changes any of it holds `Broker.lock`."""

import heapq
import itertools
import math
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from unibus.driver import SharedState, TopicSpec, headers_size
from unibus.driver.model import EARLY_BYTES, Delivery, Envelope, GroupSpec, Resource, Stats

_sequence = itertools.count()


@dataclass(slots=True, eq=False)
class Record:
    envelope: Envelope
    due: float
    expires: float
    crashes: int = 0
    note: str = ""

    def delivery(self) -> Delivery:
        sent, count = self.envelope, self.crashes + 1
        return Delivery(sent.body, sent.headers, count, sent.partition, None, self, note=self.note)


class Queue:
    """One group's messages."""

    def __init__(self, spec: GroupSpec) -> None:
        self.spec = spec
        self.deleted = False
        self.in_flight: set[Record] = set()
        self.lost = 0
        """Messages that retention has removed, and no worker has reported yet."""
        self.ready: deque[Record] = deque()
        self.urgent: list[tuple[int, int, Record]] = []
        """The ready records that have a priority, as a heap."""
        self.delayed: list[tuple[float, int, Record]] = []
        self.behind: dict[Hashable, deque[Record]] = {}
        """On an ordered topic, for each key that has a record: those after its first."""
        self.noted: dict[Hashable, Record] = {}
        self.aside: dict[Record, int] = {}
        """The noted records that are not due, each with the number of its place in `delayed`."""
        self.side_queues: dict[str, dict[Record, None]] = {"dead": {}, "trial": {}}
        self.waiters: set[Callable[[], None]] = set()

    def put(self, records: Iterable[Record], now: float) -> None:
        for record in records:
            envelope = record.envelope
            if envelope.not_before is not None and envelope.not_before > now:
                heapq.heappush(self.delayed, (envelope.not_before, next(_sequence), record))
            elif envelope.priority:
                heapq.heappush(self.urgent, (-envelope.priority, next(_sequence), record))
            elif envelope.partition is None:
                self.ready.append(record)
            elif (behind := self.behind.get(envelope.key)) is not None:
                behind.append(record)
            else:
                self.behind[envelope.key] = deque()
                self.ready.append(record)

    def set_aside(self, record: Record, note: str, until: float, now: float) -> None:
        record.note, record.due, record.expires = note, max(until, now), math.inf
        self.noted[record.envelope.key] = record
        self.aside[record] = number = next(_sequence)
        if until < math.inf:
            heapq.heappush(self.delayed, (until, number, record))
        self.wake()

    def tidy(self, now: float) -> None:
        """Move what is due, and drop what is past retention."""
        while self.delayed and self.delayed[0][0] <= now:
            _, number, record = heapq.heappop(self.delayed)
            if record.envelope.partition is None:
                self.put([record], now)
            elif self.aside.get(record) == number:  # Otherwise it has been amended since.
                del self.aside[record]
                self.ready.append(record)
        while self.ready and self.ready[0].expires < now:
            self.finish(self.ready.popleft(), now)
            self.lost += 1
        while self.urgent and self.urgent[0][2].expires < now:
            heapq.heappop(self.urgent)
            self.lost += 1
        for side_queue in self.side_queues.values():
            while side_queue and (oldest := next(iter(side_queue))).expires < now:
                del side_queue[oldest]

    def take(self, limit: int, held: Counter[int | None], share: int) -> list[Record]:
        """Lease records, leaving those of a partition of which the taker has its share."""
        ready = self.ready
        if not self.spec.topic.ordered:
            taken = [heapq.heappop(self.urgent)[2] for _ in range(min(limit, len(self.urgent)))]
            taken += [ready.popleft() for _ in range(min(limit - len(taken), len(ready)))]
        else:
            taken, skipped = [], []
            while ready and len(taken) < limit:
                record = ready.popleft()
                if held[record.envelope.partition] < share:
                    held[record.envelope.partition] += 1
                    taken.append(record)
                else:
                    skipped.append(record)
            ready.extendleft(reversed(skipped))
        self.in_flight.update(taken)
        return taken

    def finish(self, record: Record, now: float) -> None:
        """Let the next record of its key go."""
        if record.envelope.partition is not None:
            if self.noted.pop(record.envelope.key, None):
                record.due, record.expires = now, now + self.spec.topic.retention
            if behind := self.behind[record.envelope.key]:
                self.ready.append(heir := behind.popleft())
                # The time for which its key was aside counts towards neither its age nor its end.
                heir.due = max(heir.due, min(record.due, now))
                heir.expires = max(heir.expires, record.expires)
            else:
                del self.behind[record.envelope.key]

    def stats(self, now: float) -> Stats:
        ready = [*self.ready, *(record for _, _, record in self.urgent)]
        oldest = min((record.due for record in (*ready, *self.in_flight)), default=now)
        dead, age = len(self.side_queues["dead"]), max(0.0, now - oldest)
        held = sum(len(self.behind[record.envelope.key]) for record in self.aside)
        waiting = len(ready) + sum(map(len, self.behind.values())) - held
        delayed = len(self.aside) + held if self.spec.topic.ordered else len(self.delayed)
        return Stats(waiting, len(self.in_flight), delayed, dead, age, keys_aside=len(self.aside))

    def wake(self) -> None:
        while self.waiters:
            self.waiters.pop()()


@dataclass
class Early:
    """What a topic keeps for its first groups."""

    records: deque[Record] = field(default_factory=deque)
    size: int = 0
    lost: int = 0

    def keep(self, records: Iterable[Record], now: float) -> None:
        for record in records:
            self.records.append(record)
            self.size += _size(record.envelope)
        while self.records and (self.size > EARLY_BYTES or self.records[0].expires < now):
            self.size -= _size(self.records.popleft().envelope)
            self.lost += 1


def _size(envelope: Envelope) -> int:
    return len(envelope.body) + headers_size(envelope.headers)


@dataclass
class TopicState:
    spec: TopicSpec
    early: Early | None = None
    groups: dict[str, Queue] = field(default_factory=dict)

    def drop(self, group: str) -> None:
        if queue := self.groups.pop(group, None):
            queue.deleted = True
            queue.wake()


@dataclass
class Broker:
    """One namespace of one `memory://NAME`."""

    topics: dict[str, TopicState] = field(default_factory=dict)
    state: dict[str, str] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)


BROKERS: dict[tuple[str, str], Broker] = {}
"""By URL and namespace."""


class MemoryState(SharedState):
    def __init__(self, broker: Broker) -> None:
        self._broker = broker

    def plan(self) -> Sequence[Resource]:
        return []

    async def declare(self) -> None:
        """It is always there."""

    async def delete(self) -> None:
        """Its entries have been removed, or are of workers that remove their own."""

    async def exchange(self, changes: Mapping[str, str | None]) -> Mapping[str, str]:
        with self._broker.lock:
            merged = {**self._broker.state, **changes}
            self._broker.state = {key: text for key, text in merged.items() if text is not None}
            return self._broker.state

    async def topics(self) -> Mapping[str, Sequence[str]]:
        with self._broker.lock:
            return {
                topic: [name for name, queue in state.groups.items() if not queue.spec.temporary]
                for topic, state in self._broker.topics.items()
            }
