"""Checking that every message was stored, and handled exactly once."""

import asyncio
import time

from benchmarks.contenders.base import Contender
from benchmarks.work import Order

PATIENCE = 60.0


class Miscount(Exception):
    """The broker or the handler has other messages than were sent."""


class Tally:
    """The handler: it notes which messages came, and when."""

    def __init__(self, expected: int) -> None:
        self.numbers: list[int] = []
        self.times: list[float] = []
        self._expected = expected
        self._loop = asyncio.get_running_loop()
        self._complete = asyncio.Event()

    def __call__(self, order: Order) -> None:
        self.numbers.append(order.number)
        self.times.append(time.perf_counter())
        if len(self.numbers) == self._expected:
            self._loop.call_soon_threadsafe(self._complete.set)

    async def complete(self) -> None:
        try:
            await asyncio.wait_for(self._complete.wait(), PATIENCE)
        except TimeoutError:
            raise Miscount(f"{len(self.numbers)} of {self._expected} were handled") from None

    async def reach(self, handled: int) -> None:
        async with asyncio.timeout(PATIENCE):
            while len(self.numbers) < handled:
                await asyncio.sleep(0.001)

    def verify(self, times_each: int = 1) -> None:
        counts = [0] * (self._expected // times_each)
        for number in self.numbers:
            counts[number] += 1
        if wrong := sum(count != times_each for count in counts):
            raise Miscount(f"{wrong} messages were not handled exactly once in each group")


async def expect_backlog(contender: Contender, expected: int) -> None:
    deadline = time.monotonic() + 15
    while (found := await contender.backlog()) != expected:
        if time.monotonic() > deadline:
            raise Miscount(f"the broker counts {found} messages, not {expected}")
        await asyncio.sleep(0.02)
