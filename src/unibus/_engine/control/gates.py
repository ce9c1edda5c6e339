"""Gates: holding back or pacing the start of a subscription's handler calls."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Callable

from unibus.driver import Clock, cancel_and_wait, spawn


class Gate(ABC):
    """Says when the next call of the handler may start. A batch is one call."""

    fetching = True
    """Whether the worker goes on filling its window meanwhile."""
    whole_batches = True
    """If not, a call that it lets start gets a single message."""

    @abstractmethod
    def opens_at(self, ahead: int) -> float:
        """When a call may start if so many others start first, by `Clock.monotonic`.

        A past time is now, and `math.inf` is not yet known. Call `Gates.changed` when the answer
        becomes an earlier one.
        """

    def take(self) -> None:  # noqa: B027
        """A call is starting."""


class Gates:
    """The gates of one subscription. A gate is here only while it has something to say.

    The dispatcher asks `allow` before it gives a job a slot, which costs nothing, and `take` at the
    call itself. So a message that never reaches the handler uses up no token and no probe.
    """

    def __init__(self, batch_size: int, clock: Clock, wake: Callable[[], None]) -> None:
        self.active: list[Gate] = []
        self.sketch: Callable[[], str] = str
        self.sketches: list[bytes] = []
        """With `per`: the loads to tell, and what each worker has last told, this one first."""
        self._batch_size = batch_size
        self._clock = clock
        self._wake = wake
        self._timers: set[asyncio.Task[None]] = set()
        self._timer_due = math.inf
        self._stopped = False

    @property
    def fetching(self) -> bool:
        return all(gate.fetching for gate in self.active)

    @property
    def whole_batches(self) -> bool:
        return all(gate.whole_batches for gate in self.active)

    @property
    def shut(self) -> bool:
        """Whether a call would have to wait."""
        return self._opens_at(0) > self._clock.monotonic()

    def add(self, gate: Gate) -> None:
        if gate not in self.active and not self._stopped:
            self.active.append(gate)
            self.changed()

    def remove(self, gate: Gate) -> None:
        if gate in self.active:
            self.active.remove(gate)
            self.changed()

    def changed(self) -> None:
        """Look again at every gate."""
        self._set_timer(math.inf)
        self._wake()

    def allow(self, starting: int) -> bool:
        """Whether there is a call for one more job, after so many. If not, wake when there is."""
        due = self._opens_at(starting // self._batch_size if self.whole_batches else starting)
        if due <= self._clock.monotonic():
            return True
        self._set_timer(due)
        return False

    def take(self, messages: int) -> bool:
        """Let a call with so many messages start now, if every gate agrees."""
        if self.shut or (messages > 1 and not self.whole_batches):
            return False
        for gate in self.active:
            gate.take()
        return True

    def stop(self) -> None:
        """Open for good. Only at-most-once jobs are left by now, and this is their last chance."""
        self._stopped = True
        self.active.clear()
        self.changed()

    async def close(self) -> None:
        await cancel_and_wait(list(self._timers))

    def _opens_at(self, ahead: int) -> float:
        return max((gate.opens_at(ahead) for gate in self.active), default=-math.inf)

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
        await self._clock.sleep(due - self._clock.monotonic())
        self.changed()
