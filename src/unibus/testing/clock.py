"""Virtual time."""

import asyncio
import time

from unibus.driver import Clock
from unibus.driver.tasks import wait_for


class VirtualClock(Clock):
    """Runs with the real clock, and can also jump ahead."""

    def __init__(self) -> None:
        self.skipped = 0.0
        self._sleepers: dict[asyncio.Event, tuple[float, asyncio.AbstractEventLoop]] = {}

    def now(self) -> float:
        return time.time() + self.skipped

    def monotonic(self) -> float:
        return time.monotonic() + self.skipped

    async def sleep(self, seconds: float) -> None:
        await self.sleep_until(self.now() + seconds)

    async def sleep_until(self, when: float) -> None:
        alarm = asyncio.Event()
        self._sleepers[alarm] = when, asyncio.get_running_loop()
        try:
            while (remaining := when - self.now()) > 0:
                alarm.clear()
                await wait_for(alarm, remaining)
        finally:
            del self._sleepers[alarm]

    def next_alarm(self) -> float | None:
        """When the first sleeper is due. It is in the past if that one is about to wake."""
        return min((due for due, _ in list(self._sleepers.values())), default=None)

    def jump_to(self, when: float) -> None:
        self.skipped += max(0.0, when - self.now())
        for alarm, (due, loop) in list(self._sleepers.items()):
            if due <= when:
                loop.call_soon_threadsafe(alarm.set)
