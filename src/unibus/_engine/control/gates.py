"""Gates: holding back or pacing the start of a subscription's handler calls."""

import base64
import contextlib
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

from unibus.driver import Clock, Tasks, cancel_and_wait

_BURST = 0.2
"""Seconds of its share that a worker can save up, so that a late timer loses nothing."""
_WINDOW = 1.5
_SATURATED = 0.9
_WORTH_SAYING = 0.02
_CELLS, _LEAST_LOAD, _MAX_LOAD, _STEP, _OVERBOOKING = 2500, 0.1, 3.0, 1.25, 1.5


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
        self._timers = Tasks()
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
            self._timers.spawn(self._wake_at(due))

    async def _wake_at(self, due: float) -> None:
        await self._clock.sleep(due - self._clock.monotonic())
        self.changed()


def fair_share(rate: float, others: Sequence[float | None]) -> float:
    """What a busy worker gets: an equal part of what those who need less leave. None is busy."""
    left, sharing = rate, len(others) + 1
    for demand in sorted(demand for demand in others if demand is not None):
        if demand < left / sharing:
            left, sharing = left - demand, sharing - 1
    return left / sharing


class Pacer(Gate):
    """A group's rate, divided among its workers by what each can use. No worker leads.

    It is a token bucket. How much of its refill it has room for is this worker's demand.
    """

    def __init__(self, rate: float, clock: Clock) -> None:
        self._rate = self._share = rate
        self._clock = clock
        self._tokens = 1.0
        self._filled_at = self._measured_at = clock.monotonic()
        self._offered = self._taken = 0.0
        self._demand: float | None = None
        self._equal_share, self._share_until = rate, math.inf

    def opens_at(self, ahead: int) -> float:
        if (missing := ahead + 1 - self._tokens) <= 0:
            return -math.inf
        return self._filled_at + missing / self._share if ahead + 1 <= self._capacity else math.inf

    def take(self) -> None:
        self._fill()
        self._tokens -= 1

    def demand(self) -> float | None:
        """The starts a second that this worker has needed lately. None: all that it could get."""
        self._fill()
        if (elapsed := self._filled_at - self._measured_at) >= _WINDOW:
            used = self._taken / elapsed
            if self._taken >= self._offered * _SATURATED:
                self._demand = None
            elif self._demand is None or abs(used - self._demand) > self._rate * _WORTH_SAYING:
                self._demand = used
            self._measured_at, self._offered, self._taken = self._filled_at, 0.0, 0.0
        return self._demand

    def divide(self, own: float | None, others: Sequence[float | None], seconds: float) -> bool:
        """Take a share, given the demands that are published. Says whether it has changed.

        After `seconds` without news each worker falls back to an equal share, which is within the
        rate whatever the others have come to need.
        """
        self._equal_share = self._rate / (len(others) + 1)
        self._share_until = self._clock.monotonic() + seconds
        share = fair_share(self._rate, others)
        if own is not None:
            # Idle workers that all get work at once must not each take the whole rate.
            share = min(share, max(self._equal_share, 2 * own))
        share = share if seconds > 0 else self._equal_share
        self._fill()
        changed, self._share = share != self._share, share
        self._tokens = min(self._tokens, self._capacity)
        return changed

    @property
    def _capacity(self) -> float:
        return 1 + self._share * _BURST

    def _fill(self) -> None:
        now = self._clock.monotonic()
        if now > self._share_until:
            self._share = self._equal_share
        offered = max(0.0, now - self._filled_at) * self._share
        taken = min(offered, self._capacity - self._tokens)
        self._tokens, self._filled_at = self._tokens + taken, now
        self._offered, self._taken = self._offered + offered, self._taken + taken


class TenantPacer(Pacer):
    """A tenant's bucket. Its share follows this worker's load: arrivals, relative to the rate."""

    def __init__(self, rate: float, clock: Clock, hashed: int, samples: int = 25) -> None:
        super().__init__(rate, clock)
        self.cells = tuple(hashed // _CELLS**n % _CELLS for n in range(3))
        self.memory, self._load = max(1.5, samples / rate), 0.0
        self._booked = [-math.inf, -math.inf]

    def load(self) -> float:
        return self._load * math.exp((self._measured_at - self._clock.monotonic()) / self.memory)

    def admits(self, sketches: Sequence[bytes]) -> bool:
        """All workers read the same sketches, each its own first, so shares add up to the rate."""
        self._load = min(self.load() + 1 / (self.memory * self._rate), _MAX_LOAD)
        loads = [_STEP ** min(each[cell] for cell in self.cells) - 1 for each in sketches]
        self._equal_share = self._rate / len(loads)
        self._share = (self._rate * loads[0] + self._equal_share) / (sum(loads) + 1)
        self._fill()
        self._measured_at = self._filled_at
        return self.opens_at(0) <= self._filled_at

    def book(self, *, again: bool) -> float:
        """Reserve a time to come back. Too early costs a copy, and too late wastes the rate.

        So a flood, which is read before its shares are known, is booked at the whole rate. What
        then finds no token is overbooked a little, since it may return to any worker.
        """
        rate = max(self._share, self._equal_share) if again else self._rate
        turn = self._booked[again] + 1 / rate / (_OVERBOOKING if again else 1)
        self._booked[again] = max(turn, self._filled_at + (1 - self._tokens) / rate)
        return self._booked[again]

    @property
    def _capacity(self) -> float:
        lately = self._filled_at < max(self._booked) + self.memory
        return 2 + self._share if lately else super()._capacity  # A backlog arrives in clumps.


def to_sketch(pacers: Iterable[TenantPacer]) -> str:
    """Loads for a heartbeat: no name, and under 2 kB for any number of tenants."""
    cells = bytearray(_CELLS)
    for pacer in pacers:
        level = round(math.log(1 + pacer.load() / _LEAST_LOAD, _STEP))
        for cell in pacer.cells:
            cells[cell] = max(cells[cell], level)
    return base64.b64encode(zlib.compress(cells)).decode() if any(cells) else ""


def from_sketch(text: str) -> bytes:
    with contextlib.suppress(ValueError, zlib.error):
        return zlib.decompressobj().decompress(base64.b64decode(text), _CELLS).ljust(_CELLS, b"\0")
    return bytes(_CELLS)
