"""The time that backoffs are measured in."""

import asyncio
import time


class Clock:
    """Tests of applications replace it to skip over backoffs."""

    def now(self) -> float:
        """Seconds since the epoch."""
        return time.time()

    async def sleep_until(self, when: float) -> None:
        """Return once `now()` has reached `when`, and never sooner."""
        while (remaining := when - self.now()) > 0:
            await asyncio.sleep(remaining)

    def monotonic(self) -> float:
        """For lengths of time, which setting the wall clock must not change."""
        return time.monotonic()

    async def sleep(self, seconds: float) -> None:
        """Return once `monotonic()` has grown by so much, and never sooner."""
        end = self.monotonic() + seconds
        while (remaining := end - self.monotonic()) > 0:
            await asyncio.sleep(remaining)
