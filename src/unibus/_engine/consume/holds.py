"""Holds: what can keep a job back between the head of its lane and the queue for a slot."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from unibus._codec import wire
from unibus._engine.consume.job import GONE, QUEUED, WAITING, Job, State
from unibus._engine.steps.attempt import Outcome, Skip, Wait
from unibus.driver import Clock, Delivery, Envelope, GroupSpec, SideQueue
from unibus.errors import UnibusError

DONE = Skip("done")
"""There is nothing to handle, and nothing to report."""

# A copy that comes back less early than this waits here rather than on the broker.
_WAIT_HERE = 1.0
_FENCE = "fence"
_FENCE_POLL = 0.05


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
