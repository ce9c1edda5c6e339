"""The window: how many deliveries a subscription is willing to hold."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence

from unibus._api.subscription import Subscription
from unibus._engine.consume.job import Job
from unibus._engine.control.gates import Gates
from unibus.driver import Delivery

# How many delayed messages may be on their way back to the broker, besides the window.
_PASSING = 1024


class Window:
    def __init__(self, subscription: Subscription, gates: Gates) -> None:
        self.size = subscription.slots + subscription.prefetch
        self.brokers = 1
        """How many sessions share it."""
        self.waiting_bytes = 0
        """Of the bodies in the window. The dispatcher takes off those that are running."""
        self._used = 0
        self._passing: set[Job] = set()
        self._slots = subscription.slots
        self._max_bytes = subscription.prefetch_bytes
        self._body_bytes = 2**20
        """What the next messages are expected to weigh: as much as the largest of the last."""
        self._gates = gates
        self._changed = asyncio.Event()

    async def room(self, least: int) -> int:
        """Wait until at least `least` more deliveries are welcome, and say how many to fetch."""
        gates = self._gates
        while self._free() < least or not self._affordable() or not gates.fetching:
            self._changed.clear()
            await self._changed.wait()
            # All that waited fetch, or a broker with a backlog would keep the others out.
            if self.brokers > 1 and least == 1 and gates.fetching:
                break
        share = max(least, math.ceil(self._free() / self.brokers))
        return max(1, min(share, self._affordable()))

    def _free(self) -> int:
        return self.size - self._used + min(len(self._passing), _PASSING)

    def _affordable(self) -> int:
        """One for each idle slot, and as many more as are likely to fit the bound on bytes."""
        idle = max(0, self._slots - self._used + len(self._passing))
        spare = max(0, self._max_bytes - self.waiting_bytes)
        return idle + math.ceil(spare / self._body_bytes) if spare or not self._passing else 0

    def weigh(self, deliveries: Sequence[Delivery]) -> None:
        self._body_bytes = max([1, *(len(delivery.body) for delivery in deliveries)])

    def count(self, job: Job, in_window: bool) -> None:
        """A job that waits behind its key takes no room, so that other partitions keep flowing."""
        change, job.in_window = in_window - job.in_window, in_window
        self._used += change
        self.waiting_bytes += change * len(job.delivery.body)
        self._passing.discard(job)
        if change < 0:
            self.announce()

    def let_pass(self, job: Job) -> None:
        """Until it is counted again, a job that is only being parked leaves its place to others."""
        self._passing.add(job)
        self.announce()

    def announce(self) -> None:
        """Wake the sessions that wait, if there is room."""
        if self._free() > 0 and self._affordable():
            self._changed.set()
