"""When a key is set aside: for a long wait, for a dead letter, or for filling its partition."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence

from unibus._codec import wire
from unibus._engine.conditions import RECENT
from unibus._engine.consume.holds import DONE, Hold, Lanes, is_fence
from unibus._engine.consume.job import QUEUED, SETTLING, STORING, Job, State
from unibus._engine.consume.window import Window
from unibus._engine.control.gates import Gates
from unibus._engine.keys.notes import DEAD, DROPPED, DYING, GIVEN_UP, amend
from unibus._engine.runtime import Consumer
from unibus._engine.steps.attempt import Dead, Outcome
from unibus.driver import BrokerError, Delivery, PublishRefused, Tasks, Unsupported

_SHORT = 3.0
"""For how many seconds in all a message waits in the worker, where a kill forgets its attempts."""
_SLOW = 0.25
"""A lane that takes less than this to get through keeps no other key out for long."""
_HUNG = 1.0
_EARLY = 300.0
"""A broker that delivers a message this much before its time is about to remove it."""
_AFTER_REFUSAL = 5.0


class Aside:
    def __init__(
        self,
        consumer: Consumer,
        lanes: Lanes,
        window: Window,
        gates: Gates,
        retire: Callable[[Sequence[Job]], None],
    ) -> None:
        self.decided = Hold(self._is_decided, self._decision)
        """For a message whose note says that it is not to run."""
        self._runtime, self._subscription, _, self._group = consumer
        self._lanes, self._window, self._gates, self._retire = lanes, window, gates, retire
        self._watching = False
        self._tasks = Tasks()

    def is_long(self, job: Job) -> bool:
        since = job.unsaved_since
        return since is not None and job.due - since > _SHORT and job.session.sets_aside

    def save(self, job: Job) -> bool:
        """Set a job aside that is being handed back, if it would forget a wait or an attempt."""

        async def save() -> None:
            if not await self.put(job):
                job.session.settle(job, False)

        session = job.session
        if not (job.unsaved_since and session.sets_aside) or session.error or job.delivery.lost:
            return False
        self._tasks.spawn(save())
        return True

    async def die(
        self,
        job: Job,
        dead: Dead,
        headers: dict[str, str],
        store: Callable[[dict[str, str]], Awaitable[None]],
    ) -> None:
        """Have a dead letter stored, and its key held if it is to be."""
        if job.note is not None and job.note.reason == DYING:
            headers = job.note.headers  # Its worker died, perhaps before it had stored it.
        elif not (dead.holds and self._subscription.holds_keys and job.session.sets_aside):
            return await store(headers)
        dying = job.annotate(DYING, self._group.lease, headers | {wire.HOLDS: "1"}, dead.error)

        async def then(first: Delivery) -> None:
            await store(dying.headers)
            notes = dying.text(), dying.stored().text(), math.inf
            connection = job.session.connection
            if job.session.journal is not None:
                await job.session.journal.amend(first, *notes)
            else:
                await connection.call(lambda: amend(connection.transport, self._group, *notes))

        while not await self.put(job, then):
            if not job.session.sets_aside:
                return await store(headers)
            await asyncio.sleep(_AFTER_REFUSAL)
        job.unsaved_since = None
        return None

    async def put(
        self, job: Job, then: Callable[[Delivery], Awaitable[None]] | None = None, *, first: int = 0
    ) -> bool:
        """Set a job's key aside, and retire its lane from `first` on. False if there is no room."""
        session, lane, note = job.session, self._lanes.starting_at(job), None if first else job.note
        deliveries = [each.delivery for each in lane]
        moved = [(each, each.state, each.delivery) for each in lane[first:]]
        for each, _, d in moved:
            self._window.move(each, SETTLING)
            session.jobs.pop(each, None)
            # The receiver may go on holding the original, and watching it.
            d.watcher, each.delivery = None, Delivery(d.body, d.headers, d.count, d.partition)
        arguments = deliveries, note.text() if note else "", note.due if note else 0.0
        try:
            session.require_lease()
            await session.connection.once(lambda: session.receiver.set_aside(*arguments), None)
            if then is not None:
                if deliveries[0].lost:
                    raise BrokerError("The broker took a message back before it was set aside.")
                await then(deliveries[0])
        except (Unsupported, PublishRefused) as error:
            for each, state, delivery in moved:
                session.jobs[each], each.delivery, delivery.watcher = None, delivery, each
                self._window.move(each, state)
            session.sets_aside = not isinstance(error, Unsupported)
            holds = "" if session.sets_aside else ", and no dead letter holds one"
            text = f"Keys wait in this worker, not on the broker{holds}. {error}"
            self._runtime.conditions.show(self._subscription.label, "not parked", text, RECENT)
            moved = []
            return False
        except BaseException as error:
            # Whether the broker has it is unknown, so nothing of its key may run here.
            cause = error if isinstance(error, Exception) else BrokerError("It was cancelled.")
            session.fail(session.connection.translate(cause))
            job.attempt.abandoned = True  # Or this would be reported as a failed attempt.
            raise asyncio.CancelledError from None
        finally:
            self._retire([each for each, _, _ in reversed(moved)])
        return True

    # Notes that decide

    def _is_decided(self, job: Job) -> State | None:
        if (note := job.note) is None or job.stays:
            return None
        early = note.due - job.received_at > _EARLY and not job.session.journal
        ends = early and self._runtime.connection.capabilities.max_retention
        return QUEUED if ends or note.reason in (DYING, DEAD, DROPPED, GIVEN_UP) else None

    async def _decision(self, job: Job) -> Outcome:
        note = job.note
        assert note is not None
        if note.reason == DROPPED:
            return DONE
        if note.reason == DYING:
            return Dead("exhausted", note.error)
        if note.reason == GIVEN_UP:
            error = f"GivenUp: an operator ended its wait. {note.error}"
            return Dead("rejected", error, holds=False)
        text = (
            f"The key {note.headers.get(wire.KEY, '')[:100]!r} goes on without the dead letter "
            f"{job.attempt.id[:100]!r}, since the broker can keep its messages no longer."
        )
        self._runtime.conditions.show(self._subscription.label, "hold ended", text, RECENT)
        error = f"Expired: the broker cannot keep it until it is due. {note.error}"
        return DONE if note.due == math.inf else Dead("expired", error, holds=False)

    # Keys that fill their partition

    def watch(self, job: Job) -> None:
        """A job waits behind its key."""
        if not self._watching and job.session.journal is not None:
            self._watching = True
            asyncio.get_running_loop().call_later(_SLOW / 4, self._look)

    def _look(self) -> None:
        self._watching, taken = False, defaultdict[object, float](float)
        shares = [(lane, self._share(lane)) for lane in self._lanes]
        for lane, share in shares:
            taken[lane[0].session, lane[0].delivery.partition] += share
        for lane, share in shares:
            if len(lane) == 1 or (job := lane[0]).session.journal is None:
                continue
            self.watch(job)
            slow = share >= 1 / 8 and self._runtime.clock.now() - job.received_at > _SLOW
            hung = 0 < job.started_at < time.monotonic() - _HUNG
            if taken[job.session, job.delivery.partition] >= 3 / 4 and (slow or hung):
                self._tasks.spawn(self._make_room(job))

    def _share(self, lane: Sequence[Job]) -> float:
        """How much of its partition's window a lane takes."""
        size, group = sum(len(job.delivery.body) for job in lane), self._group
        by_bytes = size * group.topic.partitions / group.prefetch_bytes
        return max(len(lane) / lane[0].session.partition_window, by_bytes)

    async def _make_room(self, job: Job) -> None:
        lane = self._lanes.starting_at(job)
        settled = any(each.abandoned or each.state >= STORING for each in lane)
        if self._gates.fetching and not (settled or is_fence(job.delivery)) and len(lane) > 1:
            await self.put(job, first=1)
