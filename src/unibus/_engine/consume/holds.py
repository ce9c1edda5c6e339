"""What can keep a job back before the queue for a slot: its key's lane, and then the holds."""

import asyncio
import contextlib
import itertools
import weakref
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from unibus._codec import wire
from unibus._engine.consume.job import GONE, QUEUED, WAITING, Job, State
from unibus._engine.steps.attempt import Outcome, Skip, Wait
from unibus.driver import Clock, Delivery, Envelope, GroupSpec, SideQueue, UnibusError

DONE = Skip("done")
"""There is nothing to handle, and nothing to report."""

# A copy that comes back less early than this waits here rather than on the broker.
_WAIT_HERE = 1.0
_FENCE = "fence"
_FENCE_POLL = 0.05
_MAX_FINISHED = 10_000


class Hold(NamedTuple):
    applies: Callable[[Job], State | None]
    """The state that a job has to wait in, or None if it need not."""
    wait: Callable[[Job], Awaitable[Outcome]]
    """Returns None once the job may go on, or what becomes of it instead. May be cancelled."""


def until_due(group: GroupSpec, clock: Clock) -> Hold:
    # The adapter bounds each partition's jobs, so one that waits need not keep other keys out.
    state = WAITING if group.topic.ordered else QUEUED

    def applies(job: Job) -> State | None:
        return state if job.due and job.due > clock.monotonic() else None

    async def wait(job: Job) -> Outcome:
        if (left := job.due - clock.monotonic()) > _WAIT_HERE and not job.stays:
            return Wait("due", left)
        await clock.sleep(left)
        return None

    return Hold(applies, wait)


def fence(id: str, partition: int) -> Envelope:
    """A message that is acknowledged only after all before it in its partition.

    Its receipt, an entry of that id in the side queue "trial", tells another process of that.
    """
    headers = {wire.REQUIRES: _FENCE, wire.KEY: "unibus-fence", wire.ID: id}
    return Envelope(b"fence", headers, wire.new_id(), headers[wire.KEY], partition)


def is_fence(delivery: Delivery) -> bool:
    return delivery.headers.get(wire.REQUIRES) == _FENCE


async def _behind_partition(job: Job) -> Outcome:
    before = itertools.takewhile(lambda other: other is not job, job.session.jobs)
    for other in [each for each in before if each.delivery.partition == job.delivery.partition]:
        while other.state is not GONE:
            await asyncio.sleep(_FENCE_POLL)
        if other.abandoned:
            raise asyncio.CancelledError
    journal = job.session.journal
    if tenure := journal and journal.tenures.get(job.delivery.partition or 0):
        await tenure.confirmed()  # No count shows a message that is on its way to the journal.
    connection, queue = job.session.connection, SideQueue(job.consumer.group, "trial")
    headers = {wire.ENTRY: job.attempt.id, wire.TIME: wire.format_time(job.received_at)}
    receipt = Envelope(b"receipt", headers, wire.new_id())
    with contextlib.suppress(UnibusError):  # A fence with no receipt is sent again.
        await connection.call(lambda: connection.transport.send(queue, [receipt]))
    return DONE


FENCES = Hold(lambda job: WAITING if is_fence(job.delivery) else None, _behind_partition)


class FinishedLate:
    """If a message comes back only because its handler outlasted the lease, it is done.

    Otherwise one that always holds the event loop or the GIL for that long would never end.

    On an ordered topic the messages before it may come back too, since an acknowledgement can be
    lost with the lease. They would run again, and skipping this one would leave its key in an
    older state. So there it runs once more, after the earlier acknowledgements are safe.
    """

    def __init__(self, *, ordered: bool) -> None:
        self.hold = Hold(self._applies, self._look)
        self._ordered = ordered
        self._happened = False
        self._identities: dict[Hashable, bool] = {}
        self._flushed: weakref.WeakSet[Job] = weakref.WeakSet()

    def add(self, job: Job) -> None:
        self._happened = True
        if (identity := job.identity()) is not None and (job in self._flushed or not self._ordered):
            self._identities[identity] = True
            if len(self._identities) > _MAX_FINISHED:
                del self._identities[next(iter(self._identities))]

    def _applies(self, job: Job) -> State | None:
        return QUEUED if self._happened and job.delivery.count > 1 else None

    async def _look(self, job: Job) -> Outcome:
        if self._identities.pop(job.identity(), False):
            return DONE
        if self._ordered and await job.session.flush():
            self._flushed.add(job)
        return None


class Lanes:
    """The jobs of one key run one at a time, in the order they came.

    Outlives receivers, so that a redelivery waits for a thread that still runs its key.
    """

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
