"""Gather jobs into one call of the handler. Each keeps its own attempts, lease and outcome."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any

from opentelemetry import trace

from unibus.batch import Batch
from unibus.errors import HandlerTimeout
from unibus.message import Message
from unibus.middleware.outcome import Outcome, WorkStep
from unibus.runtime.job import Job
from unibus.runtime.tasks import end, spawn, wait_for
from unibus.subscription import Subscription
from unibus.telemetry import Telemetry


class _Call:
    """One call of the handler: gathering until `batch` is set, then running."""

    def __init__(self) -> None:
        self.jobs: dict[Job, trace.SpanContext] = {}
        self.full = asyncio.Event()
        self.finished = asyncio.Event()
        self.batch: Batch[Any] | None = None
        self.task: asyncio.Task[None] | None = None
        self.error: BaseException | None = None
        self.abandoned = False
        self.detached = False
        self.result: Any = None

    def argument(self, wants_message: bool) -> Any:
        return self.batch

    def messages(self) -> Sequence[Message[Any]]:
        return self.batch or ()


class Batcher:
    def __init__(self, subscription: Subscription, telemetry: Telemetry, inner: WorkStep) -> None:
        self._subscription = subscription
        self._telemetry = telemetry
        self._inner = inner
        self._slots = asyncio.Semaphore(subscription.concurrency)
        self._gathering: _Call | None = None
        self._calls: set[_Call] = set()
        self._wait = subscription.batch_wait

    async def step(self, job: Job) -> Outcome:
        while True:
            call = self._join(job)
            try:
                await call.finished.wait()
            except asyncio.CancelledError:
                await self._leave(call, job)
                if job.abandoned:
                    raise
                raise HandlerTimeout("the handler ran past max_lease") from None
            # If another of its messages was lost, the call was cancelled through no fault of ours.
            if not call.abandoned:
                break
            job.restart(job.attempt)
        assert call.batch is not None
        if (error := call.batch.error(job.message()) or call.error) is not None:
            raise error
        return None

    def hurry(self) -> None:
        """Stop waiting for batches to fill."""
        self._wait = 0.0
        self.flush()

    def flush(self) -> None:
        """Let the batch that is gathering go."""
        if self._gathering is not None:
            self._gathering.full.set()

    async def close(self) -> None:
        for call in self._calls:
            call.abandoned = call.detached = True
        await end([call.task for call in self._calls], 0.1)

    def _join(self, job: Job) -> _Call:
        call = self._gathering
        if call is None:
            call = self._gathering = _Call()
            call.task = spawn(self._run(call))
            self._calls.add(call)
        call.jobs[job] = trace.get_current_span().get_span_context()
        if len(call.jobs) == self._subscription.batch_size:
            self._gathering = None
            call.full.set()
        return call

    async def _leave(self, call: _Call, job: Job) -> None:
        if call.batch is None:
            del call.jobs[job]
            return
        call.abandoned = True
        for message in call.batch:
            message.lost = True
        # A thread keeps its messages' keys until it returns.
        while not call.finished.is_set():
            call.detached = call.detached or job.detached
            if call.task is not None:
                call.task.cancel()
            if job.detached:
                return
            with contextlib.suppress(asyncio.CancelledError):
                await call.finished.wait()

    async def _run(self, call: _Call) -> None:
        try:
            await wait_for(call.full, self._wait)
            async with self._slots:
                if self._gathering is call:
                    self._gathering = None
                call.batch = Batch(job.message() for job in call.jobs)
                if call.jobs:
                    with self._telemetry.batch(self._subscription, list(call.jobs.values())):
                        await self._inner(call)
        except BaseException as error:
            call.error = error
            if isinstance(error, KeyboardInterrupt | GeneratorExit):
                raise
        finally:
            self._calls.discard(call)
            call.finished.set()
