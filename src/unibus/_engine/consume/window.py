"""The window: how many more deliveries a subscription takes. It follows from its jobs' states."""

import asyncio
import math
from collections.abc import Sequence

from unibus._api.subscription import Subscription
from unibus._engine.consume.job import GONE, PASSING, QUEUED, SETTLING, STORING, WAITING, Job, State
from unibus._engine.control.gates import Gates
from unibus.driver import Delivery

# How many delayed messages may be on their way back to the broker, besides the window.
_MAX_PASSING = 1024
_FREEING = GONE, WAITING, PASSING


class Window:
    def __init__(self, subscription: Subscription, gates: Gates) -> None:
        self.size = subscription.slots + subscription.prefetch
        self.brokers = 1
        """How many sessions share it."""
        self.jobs = [0] * len(State)
        """How many are in each state."""
        self._bytes = [0] * len(State)
        self._slots = subscription.slots
        self._max_bytes = subscription.prefetch_bytes
        self._body_bytes = 2**20
        """What the next messages are expected to weigh: as much as the largest of the last."""
        self._gates = gates
        self._changed = asyncio.Event()

    def move(self, job: Job, state: State) -> None:
        """The one way to change a job's state."""
        before, job.state, jobs, weights = job.state, state, self.jobs, self._bytes
        jobs[before] -= 1
        jobs[state] += 1
        weights[before] -= job.size
        weights[state] += job.size
        if state in _FREEING and not self._changed.is_set():
            self.announce()

    @property
    def has_room(self) -> bool:
        return self._free() > 0 and self._affordable() > 0 and self._gates.fetching

    async def room(self, least: int) -> int:
        """Wait until at least `least` more deliveries are welcome, and say how many to fetch."""
        gates = self._gates
        while self._free() < least or not self._affordable() or not gates.fetching:
            self._changed.clear()
            await self._changed.wait()
            # The first session to wake must not take all the room: a broker with a backlog would
            # then starve the others. So each that waited fetches at least one.
            if self.brokers > 1 and least == 1 and gates.fetching:
                break
        share = max(least, math.ceil(self._free() / self.brokers))
        return max(1, min(share, self._affordable()))

    def weigh(self, deliveries: Sequence[Delivery]) -> None:
        self._body_bytes = max([1, *(len(delivery.body) for delivery in deliveries)])

    def announce(self) -> None:
        """Wake the sessions that wait, if there is room."""
        if not self._changed.is_set() and self._free() > 0 and self._affordable():
            self._changed.set()

    def _used(self) -> int:
        return sum(self.jobs[QUEUED:PASSING]) + self.jobs[SETTLING]

    def _free(self) -> int:
        return self.size - self._used() - max(0, self.jobs[PASSING] - _MAX_PASSING)

    def _affordable(self) -> int:
        """One for each idle slot, and as many more as are likely to fit the bound on bytes."""
        spare = max(0, self._max_bytes - self._bytes[QUEUED] - sum(self._bytes[STORING:GONE]))
        if not spare and self.jobs[PASSING]:
            return 0
        return max(0, self._slots - self._used()) + math.ceil(spare / self._body_bytes)
