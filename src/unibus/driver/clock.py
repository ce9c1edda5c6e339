"""The time that backoffs are measured in."""

from __future__ import annotations

import asyncio
import time


class Clock:
    """Wall-clock time. Tests of applications replace it to skip over backoffs."""

    def now(self) -> float:
        """Seconds since the epoch."""
        return time.time()

    async def sleep_until(self, when: float) -> None:
        """Return once `now()` has reached `when`, and never sooner."""
        while (remaining := when - self.now()) > 0:
            await asyncio.sleep(remaining)
