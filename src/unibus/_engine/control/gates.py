"""Gates: holding back or pacing the start of a subscription's handler calls."""

from __future__ import annotations

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable

from unibus._api.subscription import Subscription
from unibus._engine.consume.job import QUEUED, Job
from unibus.driver import Clock, cancel_and_wait, spawn


class Gate(ABC):
    """Says when the next call of the handler may start. A batch is one call.

    The jobs that it holds stay in the ready queue, in order and with their leases renewed. They
    have no task and no crash marker yet, `max_lease` is not running, and a stop hands them back.
    """

    fetching = True
    """Whether the worker goes on filling its window meanwhile."""
    whole_batches = True
    """If not, a call that it lets start gets a single message."""

    @abstractmethod
    def opens_at(self) -> float:
        """When a call may start, by the bus's clock: a past time for now, `math.inf` for never.

        Asked only while a job has a slot and waits for nothing else. Call `Gates.changed` when
        the answer becomes an earlier one.
        """

    def passed(self, job: Job) -> None:  # noqa: B027
        """A call is starting, with this job as its first."""

    def refund(self) -> None:  # noqa: B027
        """A job that passed by itself was skipped, so its call never reached the handler."""


class Gates:
    """The gates of one subscription. With none, the dispatcher does not come here at all."""

    def __init__(self, subscription: Subscription, clock: Clock, wake: Callable[[], None]) -> None:
        self.active: list[Gate] = []
        self.flush_batch: Callable[[], None] = lambda: None
        self._subscription = subscription
        self._clock = clock
        self._wake = wake
        self._places = 0
        """How many more jobs fit into the batch that was let through last."""
        self._gathers_until = 0.0
        self._timers: set[asyncio.Task[None]] = set()
        self._timer_due = math.inf
        self._stopped = False

    @property
    def fetching(self) -> bool:
        return all(gate.fetching for gate in self.active)

    @property
    def holding(self) -> bool:
        """Whether a job that is ready would have to wait."""
        return any(gate.opens_at() > self._clock.now() for gate in self.active)

    def add(self, gate: Gate) -> None:
        """A batch that is already gathering goes now, rather than long after a pause began."""
        if gate not in self.active and not self._stopped:
            self.active.append(gate)
            self.end_batch()

    def remove(self, gate: Gate) -> None:
        if gate in self.active:
            self.active.remove(gate)
            self.changed()

    def changed(self) -> None:
        """Look again at every gate's `opens_at` and `fetching`."""
        self._set_timer(math.inf)
        self._wake()

    def end_batch(self) -> None:
        """Let the batch that is gathering go. The next job begins another call."""
        self._places = 0
        self.flush_batch()

    def take(self, ready: deque[Job]) -> Job | None:
        """Remove and return the next job if it may start. Otherwise wake when it may."""
        while ready and ready[0].phase is not QUEUED:
            ready.popleft()
        if not ready:
            return None
        if self._places and time.monotonic() <= self._gathers_until:
            self._places -= 1
            return ready.popleft()
        if (due := max(gate.opens_at() for gate in self.active)) > self._clock.now():
            self._set_timer(due)
            return None
        whole = all(gate.whole_batches for gate in self.active)
        self._places = self._subscription.batch_size - 1 if whole else 0
        # Even without a wait, jobs that are ready together share a call.
        self._gathers_until = time.monotonic() + max(self._subscription.batch_wait, 0.01)
        job = ready.popleft()
        for gate in list(self.active):
            gate.passed(job)
        return job

    def refund(self) -> None:
        if self.active and self._subscription.batch_size == 1:
            for gate in list(self.active):
                gate.refund()
            self.changed()

    def stop(self) -> None:
        """Open for good. Only at-most-once jobs are left by now, and this is their last chance."""
        self._stopped = True
        self.active.clear()
        self.changed()

    async def close(self) -> None:
        await cancel_and_wait(list(self._timers))

    def _set_timer(self, due: float) -> None:
        if due == self._timer_due:
            return
        self._timer_due = due
        for timer in self._timers:
            timer.cancel()
        if due < math.inf:
            self._timers.add(timer := spawn(self._wake_at(due)))
            timer.add_done_callback(self._timers.discard)

    async def _wake_at(self, due: float) -> None:
        await self._clock.sleep_until(due)
        self.changed()
