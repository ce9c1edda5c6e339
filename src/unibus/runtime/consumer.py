"""The one place that owns a subscription's jobs: the window, lanes and outcomes."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING

from unibus import wire
from unibus.driver import Delivery, GroupSpec
from unibus.middleware.outcome import Dead, Outcome, Park, Step
from unibus.runtime.forwarder import Forwarder
from unibus.runtime.job import FORWARDING, QUEUED, RUNNING, SETTLING, WAITING, Job
from unibus.runtime.lanes import Lanes
from unibus.runtime.session import Session
from unibus.runtime.slots import Slots
from unibus.runtime.tasks import end, wait_for
from unibus.runtime.trials import Gate, Trials
from unibus.runtime.trouble import log
from unibus.subscription import Subscription

if TYPE_CHECKING:
    from unibus.runtime.connection import Connection

# A parked message that comes back less early than this waits here rather than on the broker.
_WAIT_IN_PROCESS = 1.0
_UNWIND_TIMEOUT = 2.0


class Consumer:
    """Takes deliveries from sessions, runs them through the steps, and carries outcomes out."""

    def __init__(
        self,
        connection: Connection,
        subscription: Subscription,
        group: GroupSpec,
        gate: Gate,
        pipeline: Step,
    ) -> None:
        self.subscription = subscription
        self.group = group
        self.settings = connection.settings
        self.window = subscription.slots + subscription.prefetch
        self.slots = Slots(self, subscription.slots, gate, pipeline)
        self.jobs: dict[Job, None] = {}
        self._clock = connection.clock
        self.forwarder = Forwarder(connection.publisher, group, self._clock, subscription.label)
        self.trials = Trials(connection.shelves, self.forwarder, group)
        self._telemetry = connection.telemetry
        self._gate = gate
        self._lanes = Lanes() if group.topic.ordered else None
        self._waits_in_place = group.topic.ordered or group.temporary
        # The next crash is to be the last, but the first one never happens alone.
        self._suspect_count = max(2, subscription.max_crashes)
        self._loop = asyncio.get_running_loop()
        self._counted = 0
        capabilities = connection.link.capabilities
        billed = capabilities.billed_requests
        self._least_fetch = max(1, min(capabilities.max_batch, subscription.prefetch) * billed)
        self._has_room = asyncio.Event()
        self._empty = asyncio.Event()
        self._stopping = False

    # Coming in

    async def room(self) -> int:
        """Wait until more deliveries are welcome, and say how many."""
        while self.window - self._counted < self._least_fetch:
            self._has_room.clear()
            await self._has_room.wait()
        return self.window - self._counted

    def admit(self, session: Session, deliveries: Sequence[Delivery]) -> None:
        jobs = {Job(self, session, delivery): None for delivery in deliveries}
        self.jobs.update(jobs)
        accepts, leased = self.subscription.accepts, not self.subscription.at_most_once
        if leased:
            session.jobs.update(jobs)
        unwelcome = leased and (session.error is not None or self._stopping)
        lanes, ready, doomed = self._lanes, self.slots.ready, []
        for job in jobs:
            delivery = job.delivery
            if leased:
                delivery.watcher = job
            if unwelcome or delivery.lost or (delivery.recalled and leased):
                doomed.append(job)
            if again := delivery.count > 1:
                job.passes_before = self.trials.passes
            if accepts is not None and not accepts(job.headers):
                self._count(job, True)
                self._settle(job, ack=True)
            elif lanes is not None and not lanes.join(job):
                continue
            elif again or wire.NOT_BEFORE in delivery.headers:
                self._schedule(job)
            else:
                job.counted = True
                self._counted += 1
                ready.append(job)
        for job in doomed:
            self.abandon(job)
        self.slots.start_ready()

    def _schedule(self, job: Job) -> None:
        """Decide how a job begins, once nothing of its key is ahead of it."""
        job.counted = True
        self._counted += 1
        if wire.NOT_BEFORE in job.delivery.headers and (due := self._due(job)) is not None:
            self._set_aside(job, functools.partial(self._wait_until, due=due))
        else:
            self._queue(job)

    def _due(self, job: Job) -> float | None:
        """When a parked job may run, if that is still ahead."""
        due = wire.parse_time(job.delivery.headers.get(wire.NOT_BEFORE))
        return due.timestamp() if due and due.timestamp() > self._clock.now() else None

    def _queue(self, job: Job) -> None:
        if job.delivery.count >= self._suspect_count and self.subscription.keeps_failures:
            self._set_aside(job, self._try_alone)
        else:
            job.phase, job.task = QUEUED, None
            self.slots.ready.append(job)

    def _count(self, job: Job, counted: bool) -> None:
        """A job that waits behind its key takes no room, so that other partitions keep flowing."""
        self._counted += counted - job.counted
        job.counted = counted
        if not counted:
            self._has_room.set()

    def _set_aside(self, job: Job, wait: Callable[[Job], Awaitable[None]]) -> None:
        """Give a job that cannot run yet a task of its own, and no slot."""

        async def work() -> None:
            job.started_at = time.monotonic()
            try:
                if job.abandoned:
                    self._settle(job, ack=False)
                else:
                    await wait(job)
            except BaseException as error:
                self.give_up(job, error)

        job.phase, job.started_at = WAITING, None
        job.task = self._loop.create_task(work(), context=self.slots.context.copy())

    # Running

    def give_up(self, job: Job, error: BaseException) -> None:
        """A job's task was cancelled, or has failed outside the steps."""
        if not (job.abandoned or isinstance(error, asyncio.CancelledError)):
            log.error("%s: unexpected error.", self.subscription.label, exc_info=error)
        job.task = None
        self.abandon(job)
        self._settle(job, ack=False)
        if isinstance(error, KeyboardInterrupt | GeneratorExit):
            raise error

    async def _try_alone(self, job: Job) -> None:
        """Run a message that may have killed earlier workers, unless that is proven already."""
        trials = self.trials
        if evidence := await trials.evidence(job):
            error = (
                f"WorkerCrashed: {job.delivery.count - 1} deliveries ended without an outcome, "
                "and a worker died while it ran this message alone."
            )
            await self.carry_out(job, Dead("crashed", error))
            trials.discard(evidence)
            return
        async with self._gate.alone():
            note, gone = wire.new_id(), False
            try:
                await trials.write(note, job)
                outcome = await self.slots.run_alone(job)
                job.phase = FORWARDING
                stays = isinstance(outcome, Park) and self._waits_in_place
                if not stays:
                    await self._forward(job, outcome)
                    gone = await job.session.ack_for_good(job)
            finally:
                trials.discard([note])
                # While the message can come back, its note would blame it for another's crash.
                if not gone:
                    await trials.next_pass()
        if stays:
            await self.carry_out(job, outcome)
        else:
            job.phase = SETTLING
            self.retire([job])

    async def carry_out(self, job: Job, outcome: Outcome) -> None:
        if isinstance(outcome, Park) and self._waits_in_place:
            self.forwarder.log_retry(job, outcome)
            job.restart(outcome.attempt)
            await self._wait_until(job, outcome.until)
        else:
            await self._forward(job, outcome)
            self._settle(job, ack=True)

    async def _forward(self, job: Job, outcome: Outcome) -> None:
        """Store the copy that an outcome asks for."""
        if isinstance(outcome, Dead):
            await self._bury(job, outcome)
        elif isinstance(outcome, Park):
            self.forwarder.log_retry(job, outcome)
            job.phase = FORWARDING
            await self.forwarder.park(job, outcome.until, outcome.attempt)

    async def _bury(self, job: Job, dead: Dead) -> None:
        job.phase = FORWARDING
        if self.subscription.keeps_failures:
            await self.forwarder.bury(job, dead)
        self.forwarder.log_death(job, dead)
        self._telemetry.died(job, dead)

    async def _wait_until(self, job: Job, due: float) -> None:
        if not self._waits_in_place and due - self._clock.now() > _WAIT_IN_PROCESS:
            await self.carry_out(job, Park(due, job.attempt))
            return
        job.phase = WAITING
        if self._stopping or job.delivery.recalled:
            raise asyncio.CancelledError
        self._count(job, self._lanes is None)
        await self._clock.sleep_until(due)
        self._count(job, True)
        self._queue(job)
        self.slots.start_ready()

    # Going out

    def abandon(self, job: Job) -> None:
        """Give a job up, and those behind its key: they must not overtake it."""
        if job.abandoned:
            return
        job.abandoned = True
        if job.lane is not None and self._lanes is not None:
            for follower in self._lanes.cut_after(job):
                self.abandon(follower)
        if job.phase is QUEUED:
            self._settle(job, ack=False)
        elif job.phase is not SETTLING:
            job.interrupt()

    def _settle(self, job: Job, *, ack: bool) -> None:
        if job.phase is SETTLING:
            return
        job.phase = SETTLING
        if not ack and self._stopping and self._release_would_accuse(job):
            job.task = self._loop.create_task(self._hand_back_a_copy(job))
        else:
            job.session.settle(job, ack)

    def _release_would_accuse(self, job: Job) -> bool:
        # Brokers count a release as a delivery, so a few deploys would make a message a suspect.
        held = job in job.session.jobs and job.session.error is None and not job.delivery.lost
        nearly_suspect = job.delivery.count >= max(2, self._suspect_count - 1)
        return held and nearly_suspect and not self._waits_in_place

    async def _hand_back_a_copy(self, job: Job) -> None:
        stored = False
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_UNWIND_TIMEOUT / 2):
                    await self.forwarder.park(job, self._due(job), job.attempt)
                    stored = True
        finally:
            job.session.settle(job, stored)

    def retire(self, jobs: Sequence[Job]) -> None:
        """Forget jobs whose deliveries are settled or lost."""
        held = self.jobs
        for job in jobs:
            if held.pop(job, True):
                continue
            job.session.jobs.pop(job, None)
            job.delivery.watcher = job.task = None
            if job.counted:
                self._counted -= 1
                job.counted = False
            if job.lane is not None and self._lanes is not None:
                following = self._lanes.leave(job)
                if following is not None and not following.abandoned:
                    self._schedule(following)
        self._has_room.set()
        if self._lanes is not None:
            self.slots.start_ready()
        if not held:
            self._empty.set()

    def expire(self) -> None:
        """Fail the attempts that have run for longer than `max_lease`."""
        limit = time.monotonic() - self.subscription.max_lease
        for job in self.jobs:
            overdue = job.started_at is not None and job.started_at < limit
            if overdue and job.phase is RUNNING and not job.detached:
                job.detached = True
                job.interrupt()

    def stop_starting(self) -> None:
        """Hand back every job that has not begun, and any that comes."""
        self._stopping = True
        for job in list(self.jobs):
            # An at-most-once message is acknowledged already, so this is its only chance.
            if job.phase <= WAITING and job in job.session.jobs:
                self.abandon(job)

    async def drained(self) -> None:
        while self.jobs:
            self._empty.clear()
            await self._empty.wait()

    async def abort(self) -> None:
        """Cancel what still runs, and hand it back."""
        for job in list(self.jobs):
            if job.phase is not SETTLING:
                job.detached = True
                if job.abandoned:
                    job.interrupt()
                self.abandon(job)
        self._empty.clear()
        if self.jobs and not await wait_for(self._empty, _UNWIND_TIMEOUT):
            # These ignore cancellation, or the broker does not answer.
            tasks = [job.task for job in self.jobs]
            for job in list(self.jobs):
                self._settle(job, ack=False)
            await end(tasks, 0.1)
