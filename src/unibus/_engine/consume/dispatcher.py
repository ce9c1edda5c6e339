"""The one place that owns a subscription's jobs: which runs when, and what becomes of it."""

import asyncio
import contextlib
import contextvars
import time
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from unibus._engine.consume.aside import Aside
from unibus._engine.consume.copies import CopyWriter
from unibus._engine.consume.crashes import CrashDetector, Isolation
from unibus._engine.consume.holds import DONE, FENCES, FinishedLate, Lanes, is_fence, until_due
from unibus._engine.consume.job import GONE, QUEUED, RUNNING, SETTLING, STARTING, WAITING, Job
from unibus._engine.consume.reports import Reporter
from unibus._engine.consume.session import ReceiverSession
from unibus._engine.consume.window import Window
from unibus._engine.control.filters import Filters
from unibus._engine.control.gates import Gates
from unibus._engine.runtime import Consumer
from unibus._engine.steps.attempt import Attempt, Dead, Outcome, Reply, Skip, Wait, pause
from unibus._engine.steps.injection import Injector
from unibus._engine.steps.pipeline import Pipeline
from unibus._engine.steps.screen import FILTERED
from unibus._util.text import describe_error, withheld
from unibus.driver import Delivery, cancel_and_wait, spawn, wait_for

_UNWIND_TIMEOUT = 2.0
_AFTER_OWN_ERROR = 1.0


class Dispatcher:
    """Takes deliveries from sessions, runs them through the steps, and carries outcomes out.

    A job goes from `admit` through its lane and the holds to the queue for a slot. It runs in
    `_run`, passes the last gate in `_begin`, and is forgotten in `retire`.
    """

    def __init__(self, consumer: Consumer, isolation: Isolation, injector: Injector | None) -> None:
        runtime, subscription, topic, group = self.consumer = consumer
        ordered, clock = group.topic.ordered, runtime.clock
        self.subscription = subscription
        self.group = group
        self.jobs: dict[Job, None] = {}
        self.sessions: dict[str | None, ReceiverSession[Job]] = {}
        """The latest on each broker."""
        self.finished = 0
        """How many messages it has handled, skipped or dead-lettered."""
        self.copies = CopyWriter(runtime, group, subscription.label)
        self.crashes = CrashDetector(consumer, isolation)
        self.filters = Filters(subscription, topic)
        self.gates = Gates(subscription.batch_size, clock, self._wake)
        self.window = Window(subscription, self.gates)
        self.room: Callable[[int], Coroutine[Any, Any, int]] = self.window.room
        self.lanes = Lanes() if ordered else None
        self.steps = Pipeline(consumer, injector, self.gates, self.filters, self._begin)
        self._finished = FinishedLate(ordered=ordered)
        self._aside = Aside(consumer, self.lanes or Lanes(), self.window, self.gates, self.retire)
        self.holds = [FENCES, self._aside.decided] * ordered
        self.holds += until_due(group, clock), self._finished.hold, *self.crashes.holds
        self._reporter = Reporter(runtime, subscription)
        self._loop = asyncio.get_running_loop()
        self._context = contextvars.copy_context()
        """Each task gets a copy, so nothing that one handler sets can reach another."""
        self._slots = subscription.slots
        self._waits_in_place = ordered or group.temporary
        self._queue: deque[Job] = deque()
        self._front: deque[Job] = deque()
        """Jobs that a gate has turned back, and suspects that other suspects wait for."""
        self._with_slot: dict[Attempt, Job] = {}
        self._empty = asyncio.Event()
        self._giving_slots = False
        self._stopping = False

    # Coming in

    def admit(self, session: ReceiverSession[Job], deliveries: Sequence[Delivery]) -> None:
        """Take deliveries over from a session."""
        subscription, lanes = self.subscription, self.lanes
        accepts, leased = subscription.accepts, not subscription.at_most_once
        self._reporter.check_level()
        self.window.weigh(deliveries)
        unwelcome = []
        for delivery in deliveries:
            job = Job(self.consumer, session, delivery)
            self.jobs[job], attempt = None, job.attempt
            if leased:
                session.jobs[job] = None
                delivery.watcher = job
            if delivery.lost or (leased and (session.error or self._stopping or delivery.recalled)):
                unwelcome.append(job)
            if accepts is not None and not (accepts(attempt.headers) or is_fence(delivery)):
                attempt.refused = True
                if self.filters.all_refuse(attempt.headers):
                    self.window.move(job, SETTLING)
                    session.settle(job, True)
                    self.finished += 1
                    self._reporter.skipped(attempt, FILTERED)
                    continue
            if lanes is None or self._join_lane(lanes, job):
                self._schedule(job)
        for job in unwelcome:
            self.abandon(job)
        self._give_slots()

    def _join_lane(self, lanes: Lanes, job: Job) -> bool:
        """Say whether a job is the first of its key."""
        first, batcher = lanes.join(job), self.steps.batcher
        if batcher and (first is not job or job.delivery.holds_back or lanes.fills_partition(job)):
            batcher.holds_back(first.attempt)
            batcher.holds_back(job.attempt)
        if first is not job:
            self.window.move(job, WAITING)
            self._aside.watch(job)
        return first is job

    def _schedule(self, job: Job) -> None:
        """Queue a job for a slot, or have it wait first, once nothing of its key is ahead of it."""
        usual = self.lanes is None and not job.due and job.delivery.count == 1
        for hold in () if usual else self.holds:
            if (state := hold.applies(job)) is not None:
                self.window.move(job, state)
                spawn(self._guarded(job, self._hold), self._context.copy())
                return
        self.window.move(job, QUEUED)
        self._queue.append(job)

    async def _hold(self, job: Job, *, turned_back: bool = False) -> None:
        """The one way to keep a job back: each hold in turn, and then the queue."""
        if (self._stopping or job.delivery.recalled) and job in job.session.jobs:
            raise asyncio.CancelledError
        if self._aside.is_long(job) and await self._aside.put(job):
            return
        for hold in self.holds:
            if (state := hold.applies(job)) is not None:
                self.window.move(job, state)
                if (outcome := await hold.wait(job)) is not None:
                    await self._carry_out(job, outcome)
                    return
        # Behind an open breaker, keys that keep failing must not fill the window and keep out
        # the one that would close it.
        self.window.move(job, WAITING if job.stays and self.lanes is not None else QUEUED)
        job.attempt.task = None
        (self._front if turned_back or job.attempt.isolated else self._queue).append(job)
        self._give_slots()

    # Running

    def _wake(self) -> None:
        if not self.gates.whole_batches:
            self.steps.flush_batch()
        self.window.announce()
        self._give_slots()

    def _give_slots(self) -> None:
        # With an eager task factory, a handler runs and may end within `create_task`.
        if self._giving_slots:
            return
        self._giving_slots, count, gates = True, self.window.jobs, self.gates
        gathers = self.steps.gathers
        try:
            while (queue := self._front or self._queue) and (
                count[STARTING] + count[RUNNING] < self._slots
            ):
                if queue[0].abandoned:
                    queue.popleft()
                    continue
                if gates.active and not gates.allow(count[STARTING]):
                    break
                self.window.move(job := queue.popleft(), STARTING)
                job.started_at = time.monotonic()
                work, context = self._guarded(job, self._run), self._context.copy()
                plain = gathers and job.delivery.count == 1 and not job.packed
                if plain and not self.steps.may_wait(job.attempt):
                    job.attempt.context = context
                    job.attempt.advance(work)
                else:
                    self._loop.create_task(work, context=context)
        finally:
            self._giving_slots = False

    async def _guarded(self, job: Job, work: Callable[[Job], Coroutine[Any, Any, None]]) -> None:
        """A job's task. Whatever happens in it, the job moves on."""
        if job.abandoned:
            return
        if job.attempt.context is None:
            job.attempt.task = asyncio.current_task()
        try:
            try:
                await work(job)
            except (KeyboardInterrupt, GeneratorExit):
                raise
            except BaseException as error:
                in_hold = job.state < STARTING or (job.stays and not job.started_at)
                if job.attempt.abandoned or (in_hold and type(error) is asyncio.CancelledError):
                    raise asyncio.CancelledError from None
                await self._recover(job, error)
        except asyncio.CancelledError:
            job.attempt.task = None
            self.abandon(job)
            self._settle(job, ack=False)

    async def _run(self, job: Job) -> None:
        """One attempt, in the slot that was taken for it, and then its outcome."""
        attempt = job.attempt
        self._with_slot[attempt] = job
        try:
            if job.delivery.count > 1:
                await self.crashes.mark(job)
            if job.packed:
                job.unpack()
            outcome = await self.steps.run(attempt)
        finally:
            del self._with_slot[attempt]
            if job.packed:  # From here on the window counts its packed size again.
                attempt.body, attempt.payload = job.delivery.body, None
        if outcome is None and attempt.completed and time.monotonic() > job.session.valid_until:
            self._finished.add(job)
        if attempt.abandoned:
            raise asyncio.CancelledError
        if outcome is None:
            self._settle(job, ack=True)
            self.finished += 1
            self._reporter.handled(attempt)
        else:
            await self._carry_out(job, outcome)

    def _begin(self, attempts: Sequence[Attempt]) -> bool:
        """The last gate: say whether the handler may be called with these, now."""
        # Not the loop's time: uvloop's stands still while a handler blocks.
        now = time.monotonic()
        for attempt in attempts:
            if now > (session := self._with_slot[attempt].session).valid_until:
                session.lapse()
            if attempt.abandoned:
                return False
        if self.gates.active:
            if not self.gates.take(len(attempts)):
                return False
            self._loop.call_soon(self._give_slots, context=self._context)
        for attempt in attempts:
            attempt.called = True
            if self._stopping:
                attempt.announce_stop()
            self.window.move(self._with_slot[attempt], RUNNING)
        return True

    async def _carry_out(self, job: Job, outcome: Outcome) -> None:
        attempt = job.attempt
        if attempt.context is not None:
            await pause(in_batch=False)
        self.window.move(job, job.state_for(outcome))
        if self._queue or self._front:
            self._give_slots()
        if isinstance(outcome, Wait):
            self._reporter.waits(attempt, outcome)
            turned_back = outcome.reason == "gate"
            if turned_back or self._waits_in_place or not await self.copies.park(job, outcome):
                self.crashes.ended(job, for_good=False)
                job.stay(outcome)
                job.started_at = 0.0
                # In a new task, since the handler may have left a cancellation for its own.
                # The state stays until that task sets its timer, so that `working` has no gap.
                hold = self._guarded(job, lambda job: self._hold(job, turned_back=turned_back))
                spawn(hold, self._context.copy())
                return
        elif isinstance(outcome, Dead) and self.subscription.keeps_failures:

            async def store(headers: dict[str, str]) -> None:
                entry = await self.copies.dead_letter(job, headers)
                self._reporter.call_hooks(entry, attempt.confidential)

            if self.lanes is not None:
                # A cancellation that the handler left must not strike while its key is set aside.
                await asyncio.sleep(0)
            await self._aside.die(job, outcome, self.copies.dead_headers(job, outcome), store)
            if self.steps.died is not None:
                await self.steps.died(attempt)
        elif isinstance(outcome, Reply):
            await self.copies.reply(attempt, outcome)
            self._reporter.debug(attempt, "is answered")
        self._settle(job, ack=True)
        self.finished += not isinstance(outcome, Wait)
        if isinstance(outcome, Dead):
            self._reporter.died(attempt, outcome)
        elif isinstance(outcome, Skip) and outcome is not DONE:
            self._reporter.skipped(attempt, outcome)

    async def _recover(self, job: Job, error: BaseException) -> None:
        """Count an error outside the handler as a failed attempt, so that it has an end."""
        number = job.attempt.number
        error = withheld(error) if job.attempt.confidential else error
        # The error may be in the logging itself.
        with contextlib.suppress(Exception):
            self._reporter.broke(job.attempt, error)
        if job.state >= SETTLING:
            return
        outcome: Outcome = Dead("exhausted", describe_error(error))
        if number < self.subscription.retry.attempts:
            outcome = Wait("retry", _AFTER_OWN_ERROR * min(number, 60))
        try:
            await self._carry_out(job, outcome)
        except Exception:
            if job.state < SETTLING:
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
        if job.state is RUNNING:
            stopped = self._stopping and not (job.delivery.lost or job.session.error)
            self._reporter.cancelled(job.attempt, "stopped" if stopped else "lost")
        if job.attempt.task is None and job.attempt.paused is None:
            self._settle(job, ack=False)
        elif job.state < SETTLING:
            job.attempt.abandon()

    def lapsed(self, session: ReceiverSession[Job], lease: float) -> None:
        """A session's lease has run out, and its jobs are about to be abandoned."""
        # One that has blocked the loop and then returned is being settled by now.
        began = [job.attempt for job in session.jobs if job.started_at and job.state >= RUNNING]
        self._reporter.lapsed(began, lease)

    def _settle(self, job: Job, *, ack: bool) -> None:
        if job.state < SETTLING:
            self.window.move(job, SETTLING)
            leaves = not ack and (self._stopping or job.delivery.recalled)
            if not (leaves and self._aside.save(job)):
                job.session.settle(job, ack)
            # After a release, its neighbours are about to be given up too.
            if not ack:
                self._loop.call_soon(self._give_slots, context=self._context)
            elif self._queue or self._front:
                self._give_slots()

    def retire(self, jobs: Sequence[Job]) -> None:
        """Forget jobs whose deliveries are settled or lost."""
        for job in jobs:
            if self.jobs.pop(job, True):
                continue
            job.session.jobs.pop(job, None)
            job.delivery.watcher = job.attempt.task = None
            self.window.move(job, GONE)
            if job.delivery.count > 1:
                self.crashes.ended(job, for_good=True)
            if job.lane is not None and self.lanes is not None:
                following = self.lanes.leave(job)
                if following is not None and following.state is WAITING and not following.abandoned:
                    self._schedule(following)
        if not self.jobs:
            self._empty.set()
        if self._queue:
            self._give_slots()

    def expire(self, after: float | None = None) -> None:
        """Fail the attempts that have run for longer than so many seconds, or `max_lease`."""
        limit = time.monotonic() - (self.subscription.max_lease if after is None else after)
        for attempt, job in self._with_slot.items():
            if job.started_at < limit and not attempt.not_awaited:
                attempt.not_awaited = True
                attempt.interrupt()

    def stop_starting(self) -> None:
        """Hand back every job whose handler has not been called, and any that comes."""
        self._stopping = True
        for job in list(self.jobs):
            job.attempt.announce_stop()
            # An at-most-once message is acknowledged already, so this is its only chance.
            if job.state < RUNNING and job in job.session.jobs:
                self.abandon(job)
        self.gates.stop()

    @property
    def working(self) -> bool:
        """Whether any job is on the move, and waits neither for a time, its key nor a gate."""
        starting = (self._queue or self._front) and not self.gates.shut
        journals = filter(None, (session.journal for session in self.sessions.values()))
        aside = any(each.working or (each.has_due and self.window.has_room) for each in journals)
        held = (job for job in self.jobs if job.state is QUEUED and job.attempt.task)
        asking = (not job.due or job.due <= job.consumer.runtime.clock.monotonic() for job in held)
        moving = self._reporter.hooks or sum(self.window.jobs[STARTING:GONE])
        return bool(starting or aside or moving or any(asking))

    async def drained(self) -> None:
        while self.jobs:
            self._empty.clear()
            await self._empty.wait()
        if self._reporter.hooks:
            await asyncio.wait(self._reporter.hooks)

    async def abort(self) -> None:
        """Cancel what still runs, and hand it back."""
        for job in list(self.jobs):
            if job.state < SETTLING:
                job.attempt.not_awaited = True
                if job.abandoned:
                    job.attempt.interrupt()
                self.abandon(job)
        await self.gates.close()
        await cancel_and_wait(self._reporter.hooks, 0.1)
        self._empty.clear()
        if self.jobs and not await wait_for(self._empty, _UNWIND_TIMEOUT):
            # These ignore cancellation, or the broker does not answer.
            tasks = [job.attempt.task for job in self.jobs]
            for job in list(self.jobs):
                self._settle(job, ack=False)
            await cancel_and_wait(tasks, 0.1)
