"""One partition in a worker: what is fetched, what is handed out and what is finished."""

from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from heapq import merge
from itertools import chain, islice, pairwise, takewhile
from math import inf
from operator import attrgetter
from typing import Any

from aiokafka import TopicPartition

from unibus.driver import Delivery, Header
from unibus_kafka.progress import Progress
from unibus_kafka.settings import FETCH_BYTES
from unibus_kafka.wire import decode_due, decode_headers

MAX_GAP = 50_000
"""How far handing out may run ahead of the first unfinished record."""

_MIN_HEADROOM, _MAX_HEADROOM = 8, 2048
_LEAST_FETCH = 1024
_offset = attrgetter("offset")
_size = attrgetter("serialized_value_size")


def fetch_size(share: int) -> int:
    """What to fetch of a partition at a time, leaving room for the records of the fetch before."""
    return min(max(share // 3, _LEAST_FETCH), FETCH_BYTES)


@dataclass(slots=True, eq=False)
class Fetched(Delivery):
    """A record, from the buffer on. Its handle is its partition.

    The client's own has a tuple for each header, and a buffer of those keeps the garbage
    collector busy.
    """

    offset: int = 0
    due: float = -inf


class Partition:
    """Does no I/O."""

    def __init__(
        self, tp: TopicPartition, start: Progress, *, ordered: bool, retries: bool, share: int
    ) -> None:
        """`share` is its part of the group's `prefetch_bytes`."""
        self.tp = tp
        self.retries = retries
        self.buffer: deque[Fetched] = deque()
        self.out: set[Fetched] = set()
        self.next = start.offset
        """The first offset that has not been handed out or skipped."""
        self.covered = 0
        """A confirmed commit says that the offsets below this may be held."""
        self.dirty = False
        self.owed = start.known
        """Whether the group is known to be owed the records from `next` on."""
        self.unit: object = tp.partition if ordered else tp
        """What moves between workers as a whole: on an ordered topic, with its redrives."""
        self.awaited: set[Fetched] | None = None
        """If another worker is to have it: what was running when that was decided."""
        self._number = tp.partition if ordered else None
        self.parked = retries and not ordered and tp.partition > 0
        self._share = share
        self._size = 0
        """Of a record of late, counting headers and objects roughly."""
        self._low_water = 0
        self._out_bytes = 0
        """On an ordered topic, no less than the bodies that are out, but for an anchor's."""
        self._returned: set[int] = set()
        """The unfinished offsets that were out and are not now."""
        self._floor = start.offset
        """No unfinished offset is below this, but for an anchor's."""
        self._skip = list(start.done)
        self._crashes = dict(start.crashes)
        self._topic = start.topic
        self._held = 0
        self._taken = 0

    @property
    def needs_fetch(self) -> bool:
        return len(self.buffer) <= self._low_water

    @property
    def overfull(self) -> bool:
        """Whether a producer's large batch has taken it past its share."""
        return len(self.buffer) * self._size > self._share

    @property
    def fetched(self) -> int:
        """The first offset that has not been fetched or skipped."""
        return max(self.next, self.buffer[-1].offset + 1 if self.buffer else 0)

    @property
    def claimed(self) -> bool:
        """Whether a commit of this worker's may say that it holds records."""
        return self._held > 0

    @property
    def due(self) -> float:
        """When the next parked record comes out."""
        return self.buffer[0].due if self.parked and self.buffer else inf

    def add(self, records: Sequence[Any]) -> None:
        self.owed = True
        self._size = sum(map(_size, records)) // len(records) + 256
        self._low_water = fetch_size(self._share) // 2 // self._size
        if self._skip or records[0].offset < self.next:
            records = [record for record in records if not self._finished(record.offset)]
        append, number = self.buffer.append, self._number
        for record in records:
            headers = decode_headers(record.headers, record.key)
            fetched = Fetched(record.value or b"", headers, 1, number, None, self, record.offset)
            if record.value is None:
                headers[Header.TOMBSTONE] = "1"
            if self.parked:
                fetched.due = decode_due(record.headers)
            if not headers.get(Header.ID):
                # The time tells this record from one at its offset in a deleted topic.
                place = f"{record.topic}/{record.partition}/{record.offset}"
                fetched.broker_id = f"{place}/{record.timestamp}"
            append(fetched)

    def take(self, limit: int, now: float) -> list[Fetched]:
        buffer = self.buffer
        if buffer[-1].offset >= self._floor + MAX_GAP:
            anchors = {record.offset for record in self.out if record.anchor}
            self._floor = min(set(self._unfinished()) - anchors, default=buffer[0].offset)
        stop = max(self._floor + MAX_GAP, self.next)
        count = min(limit, len(buffer))
        if self.parked or buffer[-1].offset >= stop:
            ahead = takewhile(lambda r: r.offset < stop and r.due <= now, islice(buffer, count))
            count = len(list(ahead))
        if self._number is not None:  # Only on an unordered topic can the core bound what is out.
            count = self._fitting(count)
        if not count:
            return []
        taken = [buffer.popleft() for _ in range(count)]
        if self._crashes:
            for record in taken:
                record.count += sum(n for end, n in self._crashes.items() if record.offset < end)
        if self._returned:
            self._returned.difference_update(map(_offset, taken))
        self.out.update(taken)
        self._taken += count
        self.dirty = True
        self._advance(taken[-1].offset + 1)
        return taken

    def _fitting(self, count: int) -> int:
        """How many of the next records fit in the share, beside those that are out."""
        sizes = [len(record.body) for record in islice(self.buffer, count)]
        if (total := self._out_bytes + sum(sizes)) < self._share:
            self._out_bytes = total
            return count
        self._out_bytes = sum(len(record.body) for record in self.out if not record.anchor)
        for fitting, size in enumerate(sizes):
            if self._out_bytes >= max(self._share, 1):
                return fitting
            self._out_bytes += size
        return count

    def skip_to(self, end: int) -> int:
        """Pass the offsets from the last record fetched up to `end`, which have no records.

        Returns how many of them were unfinished.
        """
        start = self.fetched
        if end <= start:
            return 0
        count = Progress(start, done=self._skip).unfinished(start, end)
        touching = [(a, b) for a, b in self._skip if a <= end and b >= start] + [(start, end)]
        merged = min(a for a, _ in touching), max(b for _, b in touching)
        self._skip = sorted([merged, *(span for span in self._skip if span not in touching)])
        self._advance(self.next)
        # The claim must keep up with `next` while records are out.
        self._taken += bool(self.out)
        self.dirty = True
        return count

    def _advance(self, offset: int) -> None:
        self.next = max(self.next, offset)
        while self._skip and self._skip[0][0] <= self.next:
            self.next = max(self.next, self._skip.pop(0)[1])

    def finish(self, deliveries: Iterable[Delivery]) -> None:
        self.out.difference_update(deliveries)
        self.dirty = True

    def put_back(self, deliveries: Sequence[Delivery]) -> None:
        if mine := self.withdraw(deliveries):
            records = sorted((replace(r, count=1, takeover=False) for r in mine), key=_offset)
            self.buffer = deque(merge(records, self.buffer, key=_offset))
            self.dirty = True

    def withdraw(self, deliveries: Iterable[Delivery]) -> set[Fetched]:
        """Those of the deliveries that were out, and now are not, though they are unfinished."""
        mine = self.out.intersection(deliveries)
        self.out -= mine
        self._returned.update(map(_offset, mine))
        return mine

    def snapshot(self, *, leaving: bool) -> Progress:
        """What to commit now."""
        edges = [*sorted(self._unfinished()), self.next]
        done = [(a + 1, b) for a, b in pairwise(edges) if a + 1 < b] + self._skip
        self._crashes = {end: count for end, count in self._crashes.items() if end > edges[0]}
        if self._taken:
            # Claiming ahead saves waiting for a commit before each delivery, but a crash makes
            # suspects of all that was claimed. So claim exactly among suspects and retries.
            headroom = min(max(2 * self._taken, _MIN_HEADROOM), _MAX_HEADROOM)
            exact = self._crashes or self.retries
            self._held = max(self._held, self.next + (0 if exact else headroom))
        self._taken = 0
        self.dirty = False
        held, busy = (0, 0) if leaving else (self._held, len(self.out))
        return Progress(edges[0], held, busy, done, dict(self._crashes), self._topic)

    def _unfinished(self) -> Iterable[int]:
        """Those below `next`."""
        return chain(filter(self.next.__gt__, self._returned), map(_offset, self.out))

    def _finished(self, offset: int) -> bool:
        index = bisect_right(self._skip, (offset, inf))
        return offset < self.next or (index > 0 and offset < self._skip[index - 1][1])
