"""Gather attempts into one call of the handler. Each keeps its own count, lease and outcome."""

import asyncio
import contextlib
import contextvars
from collections.abc import Sequence
from typing import Any

from opentelemetry import trace

from unibus._api.message import Batch, Message, lazy_batch
from unibus._engine.control.gates import Gates
from unibus._engine.runtime import Consumer
from unibus._engine.steps.attempt import AT_GATE, Attempt, Begin, CallStep, Outcome, pause
from unibus.driver import cancel_and_wait, wait_for
from unibus.errors import HandlerTimeout

# Long enough for the keys that one acknowledgement frees to meet in one batch again.
_LINGER = 0.005


class _BatchCall:
    """One call of the handler: gathering until `batch` is set, then running."""

    def __init__(self) -> None:
        self.attempts: dict[Attempt, trace.SpanContext | None] = {}
        self.full = asyncio.Event()
        self.finished = asyncio.Event()
        self.cut_short: asyncio.TimerHandle | None = None
        self.batch: Batch[Any] | None = None
        self.task: asyncio.Task[None] | None = None
        self.error: BaseException | None = None
        self.picked = False
        """The handler may have failed single messages."""
        self.abandoned = False
        self.not_awaited = False
        self.completed = False
        self.result: Any = None

    def argument(self, wants_message: bool) -> Any:
        return self.batch

    def messages(self) -> Sequence[Message[Any]]:
        return self.batch or ()


class Batcher:
    def __init__(self, consumer: Consumer, gates: Gates, begin: Begin, inner: CallStep) -> None:
        subscription = consumer.subscription
        self._wait = subscription.batch_wait
        self._gates = gates
        self._begin = begin
        self._subscription = subscription
        self._telemetry = consumer.runtime.telemetry
        self._inner = inner
        self._context = contextvars.copy_context()
        self._slots = asyncio.Semaphore(subscription.concurrency)
        self._gathering: dict[int, _BatchCall] = {}
        """By `Attempt.isolated`."""
        self._calls: set[_BatchCall] = set()

    async def step(self, attempt: Attempt) -> Outcome:
        call = self._join(attempt)
        try:
            await (call.finished.wait() if attempt.context is None else pause(in_batch=True))
        except asyncio.CancelledError:
            await self._leave(call, attempt)
            if not attempt.abandoned:
                raise HandlerTimeout("the handler ran past max_lease") from None
            if not (call.completed and call.finished.is_set()):
                raise
        # If another of its messages was lost, the call was cancelled through no fault of ours.
        if call.batch is None or (call.abandoned and not call.completed):
            return AT_GATE
        own = call.batch.error(attempt.message()) if call.picked else None
        if (error := own or call.error) is not None:
            raise error
        attempt.completed = call.completed
        return None

    def holds_back(self, attempt: Attempt) -> None:
        """Other messages wait for this one, so its batch must not wait to fill."""
        attempt.holds_back = True
        self._cut_short(attempt)

    def _cut_short(self, attempt: Attempt) -> None:
        call = self._gathering.get(attempt.isolated)
        if call and attempt in call.attempts and not (call.cut_short or call.full.is_set()):
            call.cut_short = asyncio.get_running_loop().call_later(_LINGER, call.full.set)

    async def stop_gathering(self) -> None:
        """Let the batch that is gathering begin, if it can at once, and have no other wait."""
        self._wait = 0.0
        self.flush()
        await asyncio.sleep(0)

    def flush(self) -> None:
        for call in self._gathering.values():
            call.full.set()

    async def close(self) -> None:
        for call in self._calls:
            call.abandoned = call.not_awaited = True
        await cancel_and_wait([call.task for call in self._calls], 0.1)

    def _join(self, attempt: Attempt) -> _BatchCall:
        if (call := self._gathering.get(key := attempt.isolated)) is None:
            self._gathering[key] = call = _BatchCall()
            self._calls.add(call)
            call.task = asyncio.create_task(self._run(call, key), context=self._context.copy())
        tracing = self._telemetry.tracing
        call.attempts[attempt] = trace.get_current_span().get_span_context() if tracing else None
        if len(call.attempts) in (self._subscription.batch_size, key):
            del self._gathering[key]
            call.full.set()
        elif self._gates.active and not self._gates.whole_batches:
            call.full.set()
        elif attempt.holds_back or attempt.isolated:
            self._cut_short(attempt)
        return call

    async def _leave(self, call: _BatchCall, attempt: Attempt) -> None:
        if call.batch is None:
            del call.attempts[attempt]
            return
        if not call.abandoned:
            call.abandoned = True
            for message in call.batch:
                message.lost = True
        # A thread keeps its messages' keys until it returns.
        while not call.finished.is_set():
            call.not_awaited = call.not_awaited or attempt.not_awaited
            if call.task is not None:
                call.task.cancel()
            if attempt.not_awaited:
                return
            with contextlib.suppress(asyncio.CancelledError):
                await call.finished.wait()

    async def _run(self, call: _BatchCall, key: int) -> None:
        try:
            await wait_for(call.full, self._wait)
            if call.cut_short is not None:
                call.cut_short.cancel()
            async with self._slots:
                if self._gathering.get(key) is call:
                    del self._gathering[key]
                if call.attempts and self._begin(attempts := list(call.attempts)):
                    # A thread must not make a message while the loop is marking it as lost.
                    lazy = self._subscription.handler.is_async
                    call.batch = (
                        lazy_batch(attempts) if lazy else Batch(map(Attempt.message, attempts))
                    )
                    topic, group = self._subscription.topic_name, self._subscription.group
                    spans = list(filter(None, call.attempts.values()))
                    confidential = any(attempt.confidential for attempt in call.attempts)
                    with self._telemetry.batch(topic, group, spans, confidential):
                        await self._inner(call)
        except BaseException as error:
            call.error = error
            if isinstance(error, KeyboardInterrupt):
                raise
        finally:
            self._calls.discard(call)
            call.picked = call.batch is not None and "_errors" in vars(call.batch)
            call.finished.set()
            for attempt in list(call.attempts):
                if attempt.paused is not None:
                    attempt.advance(attempt.paused)
