"""Lanes: the jobs of one key run one at a time, in the order they came."""

from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence

from unibus._codec import wire
from unibus._engine.consume.holds import is_fence
from unibus._engine.consume.job import Job


class Lanes:
    """Outlives receivers, so that a redelivery waits for a thread that still runs its key."""

    def __init__(self) -> None:
        self._lanes: dict[Hashable, deque[Job]] = {}
        self._partitions: Counter[tuple[str | None, int | None]] = Counter()

    def __iter__(self) -> Iterator[Sequence[Job]]:
        return iter(self._lanes.values())

    def join(self, job: Job) -> Job:
        """Add a job, and return the first of its lane."""
        # Another producer's message may have no key. Its partition keeps it in order.
        key = None if is_fence(job.delivery) else job.attempt.headers.get(wire.KEY)
        job.lane = job.session.origin, key or job.delivery.partition
        lane = self._lanes.setdefault(job.lane, deque())
        lane.append(job)
        self._partitions[_partition(job)] += 1
        return lane[0]

    def starting_at(self, job: Job) -> list[Job]:
        """A lane, given its first job."""
        return list(self._lanes.get(job.lane, [job]))

    def fills_partition(self, job: Job) -> bool:
        """Whether the broker has to keep the rest of a job's partition back."""
        return self._partitions[_partition(job)] >= job.session.partition_window

    def cut_after(self, job: Job) -> list[Job]:
        """Remove and return the jobs behind this one, last first."""
        lane, followers = self._lanes[job.lane], []
        while lane[-1] is not job:
            followers.append(lane.pop())
            followers[-1].lane = None
            self._partitions[_partition(followers[-1])] -= 1
        return followers

    def leave(self, job: Job) -> Job | None:
        """Remove a job, and return the one that is now the first of its lane."""
        lane = self._lanes[job.lane]
        was_first = lane[0] is job
        lane.remove(job)
        if not lane:
            del self._lanes[job.lane]
        job.lane = None
        self._partitions[_partition(job)] -= 1
        return lane[0] if was_first and lane else None


def _partition(job: Job) -> tuple[str | None, int | None]:
    return job.session.origin, job.delivery.partition
