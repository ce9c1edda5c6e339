"""A group's rate, divided among its workers by what each can use. No worker leads."""

import math
from collections.abc import Sequence

from unibus._engine.control.gates import Gate
from unibus.driver import Clock

_BURST = 0.2
"""Seconds of its share that a worker can save up, so that a late timer loses nothing."""
_WINDOW = 1.5
_SATURATED = 0.9
_WORTH_SAYING = 0.02


def fair_share(rate: float, others: Sequence[float | None]) -> float:
    """What a busy worker gets: an equal part of what those who need less leave. None is busy."""
    left, sharing = rate, len(others) + 1
    for demand in sorted(demand for demand in others if demand is not None):
        if demand < left / sharing:
            left, sharing = left - demand, sharing - 1
    return left / sharing


class Pacer(Gate):
    """A token bucket. How much of its refill it has room for is this worker's demand."""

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
