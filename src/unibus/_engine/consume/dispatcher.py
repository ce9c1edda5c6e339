"""The one place that owns a subscription's jobs: which runs when, and what becomes of it."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import time
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from unibus._api.subscription import Subscription
from unibus._codec import wire
from unibus._engine.consume.copies import CopyWriter
from unibus._engine.consume.crashes import CrashDetector
from unibus._engine.consume.fences import Fences, is_fence
from unibus._engine.consume.finished import FinishedLate
from unibus._engine.consume.hooks import DeadLetterHooks
from unibus._engine.consume.isolation import IsolationLock
from unibus._engine.consume.job import FORWARDING, QUEUED, RUNNING, SETTLING, WAITING, Job
from unibus._engine.consume.lanes import Lanes
from unibus._engine.consume.reports import Reporter
from unibus._engine.consume.session import ReceiverSession
from unibus._engine.consume.window import Window
from unibus._engine.control.filters import Filters
from unibus._engine.control.gates import Gates
from unibus._engine.services import Services
from unibus._engine.steps.attempt import Attempt, Dead, Outcome, Park, Reply, Skip, Step
from unibus._util.text import describe_error
from unibus.driver import Delivery, GroupSpec, cancel_and_wait, spawn, wait_for

# A parked message that comes back less early than this waits here rather than on the broker.
_WAIT_IN_PROCESS = 1.0
_UNWIND_TIMEOUT = 2.0
_AFTER_OWN_ERROR = 1.0
_FILTERED = Skip("filtered")


class Dispatcher:
    """Takes deliveries from sessions, runs them through the steps, and carries outcomes out.

    A job goes from `admit` to its lane, to `_schedule`, which may have it wait, and to the ready
    queue. It gets a slot, passes any gates, runs in `_run`, and is forgotten in `retire`.
    """

    def __init__(
        self,
        services: Services,
        subscription: Subscription,
        group: GroupSpec,
        isolation: IsolationLock,
        steps: Step,
    ) -> None:
        self.subscription = subscription
        self.group = group
        self.jobs: dict[Job, None] = {}
        self.running = 0
        self.copies = CopyWriter(services, group, subscription.label)
        self.crashes = CrashDetector(services, subscription, group, isolation)
        self.filters = Filters(services, subscription, self.copies)
        self.gates = Gates(subscription, services.clock, self._wake)
        self.window = Window(subscription, self.gates)
        self.lanes = Lanes() if group.topic.ordered else None
        self.hurry: Callable[[Attempt], None] = lambda attempt: None
        """Told of a message that others have to wait for, so that its batch does not."""
        self._reporter = Reporter(services, subscription)
        self._hooks = DeadLetterHooks(services, subscription)
        self._steps = steps
        self._clock = services.clock
        self._max_body_bytes = services.settings.max_body_bytes
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        """Each task gets a copy, so nothing that one handler sets can reach another."""
        self._slots = subscription.slots
        self._waits_in_place = group.topic.ordered or group.temporary
        self._ready: deque[Job] = deque()
        self._finished = FinishedLate()
        self._fences = Fences()
        self._empty = asyncio.Event()
        self._starting = False
        self._stopping = False

    # Coming in

    def admit(self, session: ReceiverSession, deliveries: Sequence[Delivery]) -> None:
        """Take deliveries over from a session."""
        subscription, now = self.subscription, self._clock.now()
        accepts, leased = subscription.accepts, not subscription.at_most_once
        self._reporter.check_level()
        self.window.weigh(deliveries)
        unwelcome, fences = [], []
        for delivery in deliveries:
            job = Job(subscription, session, delivery, now, self._max_body_bytes)
            self.jobs[job] = None
            if leased:
                session.jobs[job] = None
                delivery.watcher = job.on_change
            if delivery.lost or (leased and (session.error or self._stopping or delivery.recalled)):
                unwelcome.append(job)
            if self.lanes is not None and is_fence(delivery):
                fences.append(job)
                continue
            if self.filters.others:
                job.for_another = self.filters.belongs_elsewhere(job.attempt.headers)
            if not (accepts is None or job.for_another or accepts(job.attempt.headers)):
                self.window.count(job, True)
                self._settle(job, ack=True)
                self._reporter.skipped(job.attempt, _FILTERED)
            elif self.lanes is None or self._join_lane(self.lanes, job):
                self._schedule(job)
        for job in unwelcome:
            self.abandon(job)
        for job in self._fences.hold(fences, session.jobs) if fences else ():
            self._settle(job, ack=True)
        self._start_ready()

    def _join_lane(self, lanes: Lanes, job: Job) -> bool:
        """Say whether a job may go at once."""
        first = lanes.join(job)
        if first is not job or job.delivery.holds_back or lanes.fills_partition(job):
            self.hurry(first.attempt)
            self.hurry(job.attempt)
        return first is job

    def _schedule(self, job: Job) -> None:
        """Decide how a job begins, once nothing of its key is ahead of it."""
        delivery, ordering = job.delivery, job.session.ordering
        self.window.count(job, True)
        if delivery.count > 1 and self._finished.pop(job):
            self._settle(job, ack=True)
        elif job.for_another:
            job.phase = WAITING
            spawn(self._guarded(job, self._leave_to_another), self._context.copy())
        elif (
            delivery.count > 1
            or (wire.NOT_BEFORE in delivery.headers and (job.due() or 0) > self._clock.now())
            or (ordering is not None and ordering.must_wait(job))
        ):
            job.phase = WAITING
            spawn(self._guarded(job, self._wait_to_begin), self._context.copy())
        else:
            self._ready.append(job)

    # Waiting

    async def _wait_to_begin(self, job: Job) -> None:
        if (ordering := job.session.ordering) is not None and ordering.must_wait(job):
            self.window.count(job, False)
            await ordering.wait(job)
        due = job.due() or 0.0
        if due - self._clock.now() > _WAIT_IN_PROCESS:
            self.window.let_pass(job)
            await self._carry_out(job, Park(due, job.attempt.number, since=job.waiting_since()))
        else:
            await self._wait_until(job, due)

    async def _leave_to_another(self, job: Job) -> None:
        if self.lanes is None and await self.filters.pass_on(job):
            self._settle(job, ack=True)
            return
        if self._stopping or job.delivery.recalled:
            raise asyncio.CancelledError
        self.window.count(job, self.lanes is None)
        await self.filters.outwait(job)
        self._settle(job, ack=True)
        self._reporter.skipped(job.attempt, _FILTERED)

    async def _wait_until(self, job: Job, due: float) -> None:
        """Keep a job in this worker until a time and, if it is a suspect, until its turn."""
        job.phase = WAITING
        if self._stopping or job.abandoned or job.delivery.recalled:
            self.abandon(job)
            raise asyncio.CancelledError
        if due > self._clock.now():
            self.window.count(job, self.lanes is None)
            await self._clock.sleep_until(due)
        if await self.crashes.examine(job):
            self.window.count(job, False)
        if (verdict := await self.crashes.wait_for_turn(job)) is not None:
            await self._carry_out(job, verdict)
            return
        # Behind a gate, failing heads of lanes must not fill the window and keep other keys out.
        self.window.count(job, self.lanes is None or not self.gates.holding)
        job.phase, job.attempt.task = QUEUED, None
        # Other suspects wait for one that has its turn.
        (self._ready.appendleft if job.attempt.cohort else self._ready.append)(job)
        self._start_ready()

    # Running

    def _wake(self) -> None:
        self.window.announce()
        self._start_ready()

    def _start_ready(self) -> None:
        # With an eager task factory, a handler runs and may end within `create_task`.
        if self._starting:
            return
        self._starting = True
        try:
            while self._ready and self.running < self._slots:
                job = self.gates.take(self._ready) if self.gates.active else self._ready.popleft()
                if job is None:
                    break
                if job.phase is QUEUED:
                    job.phase, job.started_at = RUNNING, time.monotonic()
                    self.running += 1
                    self.window.waiting_bytes -= len(job.delivery.body)
                    work = self._guarded(job, self._run)
                    self._loop.create_task(work, context=self._context.copy())
        finally:
            self._starting = False

    async def _guarded(self, job: Job, work: Callable[[Job], Coroutine[Any, Any, None]]) -> None:
        """A job's task. Whatever happens in it, the job moves on."""
        job.attempt.task = asyncio.current_task()
        try:
            try:
                if job.abandoned and job.phase is WAITING:
                    raise asyncio.CancelledError
                await work(job)
            except (KeyboardInterrupt, GeneratorExit):
                raise
            except BaseException as error:
                cancelled = isinstance(error, asyncio.CancelledError) and job.phase is WAITING
                if cancelled or job.attempt.abandoned:
                    raise asyncio.CancelledError from None
                await self._recover(job, error)
        except asyncio.CancelledError:
            job.attempt.task = None
            self.abandon(job)
            self._settle(job, ack=False)

    async def _run(self, job: Job) -> None:
        """One attempt, in the slot that was taken for it, and then its outcome."""
        attempt, session = job.attempt, job.session
        try:
            if job.delivery.count > 1 and not attempt.abandoned:
                await self.crashes.mark(job)
            # Not the loop's time: uvloop's stands still while a handler blocks.
            if time.monotonic() > session.valid_until:
                session.lapse()
            if attempt.abandoned:
                raise asyncio.CancelledError
            outcome = await self._steps(attempt)
        finally:
            self.running -= 1
            self.window.waiting_bytes += len(job.delivery.body)
            if self._ready:
                self._start_ready()
        if outcome is None and attempt.completed and time.monotonic() > session.valid_until:
            self._finished.add(job)
        if attempt.abandoned:
            raise asyncio.CancelledError
        if outcome is None:
            self._settle(job, ack=True)
            if self._reporter.verbose:
                self._reporter.debug(attempt, "is handled")
        else:
            await self._carry_out(job, outcome)

    async def _carry_out(self, job: Job, outcome: Outcome) -> None:
        job.phase, attempt = FORWARDING, job.attempt
        if isinstance(outcome, Park):
            self._reporter.retrying(attempt, outcome)
            if self._waits_in_place or not await self.copies.park(job, outcome):
                self.crashes.ended(job, for_good=False)
                job.attempt = attempt.following(outcome)
                # In a new task, since the handler may have left a cancellation for its own.
                # The phase stays until that task sets its timer, so that `working` has no gap.
                wait = functools.partial(self._wait_until, due=outcome.until)
                spawn(self._guarded(job, wait), self._context.copy())
                return
        elif isinstance(outcome, Dead) and self.subscription.keeps_failures:
            self._hooks.call(await self.copies.dead_letter(job, outcome))
        elif isinstance(outcome, Reply):
            await self.copies.reply(attempt, outcome)
            self._reporter.debug(attempt, "is answered")
        self._settle(job, ack=True)
        if isinstance(outcome, Dead):
            self._reporter.died(attempt, outcome)
        elif isinstance(outcome, Skip):
            self._reporter.skipped(attempt, outcome)
            self.gates.refund()

    async def _recover(self, job: Job, error: BaseException) -> None:
        """Count an error outside the handler as a failed attempt, so that it has an end."""
        number, allowed = job.attempt.number, self.subscription.retry.attempts
        # The error may be in the logging itself.
        with contextlib.suppress(Exception):
            self._reporter.broke(job.attempt, error)
        if job.phase is SETTLING:
            return
        outcome: Outcome = Dead("exhausted", describe_error(error))
        if number < allowed:
            outcome = Park(self._clock.now() + _AFTER_OWN_ERROR * min(number, 60), number + 1)
        try:
            await self._carry_out(job, outcome)
        except Exception:
            if job.phase is not SETTLING:
                await asyncio.sleep(self.group.lease)
                raise asyncio.CancelledError from None

    # Going out

    def abandon(self, job: Job) -> None:
        """Give a job up, and those behind its key: they must not overtake it."""
        if job.abandoned:
            return
        job.abandoned = True
        if job.lane is not None and self.lanes is not None:
            for follower in self.lanes.cut_after(job):
                self.abandon(follower)
        if job.phase is QUEUED:
            self._settle(job, ack=False)
        elif job.phase is not SETTLING:
            if job.phase is RUNNING:
                stopped = self._stopping and not (job.delivery.lost or job.session.error)
                self._reporter.cancelled(job.attempt, "stopped" if stopped else "lost")
            job.attempt.abandon()

    def lapsed(self, session: ReceiverSession, lease: float) -> None:
        """A session's lease has run out, and its jobs are about to be abandoned."""
        # One that has blocked the loop and then returned is being settled by now.
        began = [job.attempt for job in session.jobs if job.started_at and job.phase >= RUNNING]
        self._reporter.lapsed(began, lease)

    def _settle(self, job: Job, *, ack: bool) -> None:
        if job.phase is not SETTLING:
            job.phase = SETTLING
            job.session.settle(job, ack)

    def retire(self, jobs: Sequence[Job]) -> None:
        """Forget jobs whose deliveries are settled or lost."""
        for job in jobs:
            if self.jobs.pop(job, True):
                continue
            job.session.jobs.pop(job, None)
            job.delivery.watcher = job.attempt.task = None
            self.window.count(job, False)
            if job.delivery.count > 1:
                self.crashes.ended(job, for_good=True)
            if job.lane is not None and self.lanes is not None:
                following = self.lanes.leave(job)
                if following is not None and not following.abandoned:
                    self._schedule(following)
        for job, passed in self._fences.after(jobs) if self._fences.held else ():
            self._settle(job, ack=passed)
        if not self.jobs:
            self._empty.set()
        if self._ready:
            self._start_ready()

    def expire(self, after: float | None = None) -> None:
        """Fail the attempts that have run for longer than so many seconds, or `max_lease`."""
        limit = time.monotonic() - (self.subscription.max_lease if after is None else after)
        for job in self.jobs:
            if job.phase is RUNNING and job.started_at < limit and not job.attempt.not_awaited:
                job.attempt.not_awaited = True
                job.attempt.interrupt()

    def stop_starting(self) -> None:
        """Hand back every job that has not begun, and any that comes."""
        self._stopping = True
        for job in list(self.jobs):
            # An at-most-once message is acknowledged already, so this is its only chance.
            if job.phase <= WAITING and job in job.session.jobs:
                self.abandon(job)
        self.gates.stop()

    @property
    def working(self) -> bool:
        """Whether any job is on the move, and waits neither for a time, its key nor a gate."""
        starting = self._ready and not self.gates.holding
        return bool(starting or self._hooks.running) or any(
            job.phase >= RUNNING for job in self.jobs
        )

    async def drained(self) -> None:
        while self.jobs:
            self._empty.clear()
            await self._empty.wait()
        await self._hooks.drained()

    async def abort(self) -> None:
        """Cancel what still runs, and hand it back."""
        for job in list(self.jobs):
            if job.phase is not SETTLING:
                job.attempt.not_awaited = True
                if job.abandoned:
                    job.attempt.interrupt()
                self.abandon(job)
        await self.gates.close()
        await self._hooks.close()
        self._empty.clear()
        if self.jobs and not await wait_for(self._empty, _UNWIND_TIMEOUT):
            # These ignore cancellation, or the broker does not answer.
            tasks = [job.attempt.task for job in self.jobs]
            for job in list(self.jobs):
                self._settle(job, ack=False)
            await cancel_and_wait(tasks, 0.1)
