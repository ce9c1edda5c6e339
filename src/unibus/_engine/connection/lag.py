"""Telling whether this process is too slow itself."""

import asyncio
import time
from collections import deque

_TICK = 0.25
RECENT = 10.0
"""For how many seconds it remembers."""


class LoopLag:
    """Measures how late the event loop runs a timer."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._timer: asyncio.TimerHandle | None = None
        self._due = 0.0
        self._ticks: deque[tuple[float, float]] = deque(maxlen=round(RECENT / _TICK))
        """When each was due, and when it ran."""

    def start(self) -> None:
        # Not the loop's time: uvloop's stands still while a handler blocks.
        now = time.monotonic()
        if self._timer is not None:
            self._timer.cancel()
            self._ticks.append((self._due, now))
        self._due, self._timer = now + _TICK, self._loop.call_later(_TICK, self.start)

    def stop(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def within(self, span: float) -> float:
        """For how many of the last `span` seconds a timer was overdue."""
        now = time.monotonic()
        ticks = [*self._ticks, (self._due, now)] if self._timer else []
        return sum(max(0.0, ran - max(due, now - span)) for due, ran in ticks)
