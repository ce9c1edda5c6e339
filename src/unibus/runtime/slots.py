"""A subscription's slots: which ready job runs when, and in which task."""

from __future__ import annotations

import asyncio
from collections import deque
from contextvars import copy_context
from time import monotonic
from typing import TYPE_CHECKING

from unibus.middleware.outcome import Outcome, Step
from unibus.runtime.job import QUEUED, RUNNING, SETTLING, Job
from unibus.runtime.trials import Gate

if TYPE_CHECKING:
    from unibus.runtime.consumer import Consumer

# After this long, quick jobs let the loop serve its sockets, its timers and other subscriptions.
_SPRINT = 0.005


class Slots:
    """Runs jobs through the steps, at most `count` at once.

    A task costs as much as all the rest of a quick job. So one task sprints through the ready jobs
    for as long as they finish without waiting. The first job that waits, or that changes its
    context, has that task to itself from then on, and each of the others gets its own.
    """

    def __init__(self, consumer: Consumer, count: int, gate: Gate, pipeline: Step) -> None:
        self.ready: deque[Job] = deque()
        self.running = 0
        self.context = copy_context()
        """Each job's task gets a copy, so nothing that one handler sets can reach another."""
        self._consumer = consumer
        self._count = count
        self._gate = gate
        self._pipeline = pipeline
        self._loop = asyncio.get_running_loop()
        self._sprinter: asyncio.Task[None] | None = None
        gate.slots.append(self)

    def start_ready(self) -> None:
        if self._sprinter is not None or self._gate.shut:
            return
        if len(self.ready) > 1 and (self._count - self.running > 1 or not self.running):
            self._sprinter = self._loop.create_task(self._sprint(), context=self.context.copy())
        else:
            self._start_each()

    async def run_alone(self, job: Job) -> Outcome:
        """Run a job in its own task, which has shut the gate."""
        job.phase = RUNNING
        self.running += 1
        return await self._attempt(job)

    def _start_each(self) -> None:
        self._sprinter = None
        while (job := self._take()) is not None:
            job.started_at = None
            job.task = self._loop.create_task(self._work(job), context=self.context.copy())

    async def _sprint(self) -> None:
        task = self._sprinter
        # This gets its turn only if a job waits, or cannot leave the task to the next.
        others = self._loop.call_soon(self._start_each, context=self.context)
        if (job := self._take()) is not None:
            job.task = task
            if not await self._work(job, task):
                return
        others.cancel()
        self._sprinter = None
        self.start_ready()

    def _take(self) -> Job | None:
        """The next job that may run, with a slot taken for it."""
        ready = self.ready
        while ready and self.running < self._count and not self._gate.shut:
            if (job := ready.popleft()).phase is QUEUED:
                job.phase = RUNNING
                self.running += 1
                return job
        return None

    async def _work(self, job: Job, sprinter: asyncio.Task[None] | None = None) -> bool:
        """Run a job, and in a sprint the next ones. Says whether the sprint is still on."""
        until = monotonic() + _SPRINT
        while True:
            try:
                if (outcome := await self._attempt(job)) is not None:
                    await self._consumer.carry_out(job, outcome)
                elif job.phase is not SETTLING:
                    # Held until the acknowledgement, it would keep the garbage collector busy.
                    job.phase, job.payload = SETTLING, None
                    job.session.settle(job, True)
            except BaseException as error:
                self._consumer.give_up(job, error)
            if sprinter is None or self._sprinter is not sprinter:
                return False
            if sprinter.cancelling() or copy_context() != self.context:
                return False
            if monotonic() > until or (following := self._take()) is None:
                return True
            job = following
            job.task = sprinter

    async def _attempt(self, job: Job) -> Outcome:
        """One run in the slot that was taken for the job."""
        try:
            # Not the loop's time: uvloop's stands still while a handler blocks.
            job.started_at = now = monotonic()
            if now > job.session.valid_until:
                job.session.lapse()
            if job.abandoned:
                raise asyncio.CancelledError
            outcome = await self._pipeline(job)
            if job.abandoned:
                raise asyncio.CancelledError
            return outcome
        finally:
            self.running -= 1
            if self._gate.shut:
                self._gate.quiet.set()
            elif self._sprinter is None and self.ready:
                self.start_ready()
