"""Living with a fault that lasts: backing off, and logging it without a flood."""

from __future__ import annotations

import asyncio
import math
import random
import time

from unibus._util.logs import log
from unibus._util.text import printable

_REMIND_AFTER = 30.0


class Backoff:
    """Waits that stay short through a restart or a failover, and grow in a long outage."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._delay = 0.025

    async def wait(self) -> None:
        ceiling = 0.5 if time.monotonic() - self._began < 60 else 3.0
        self._delay = min(self._delay * 2, ceiling)
        await asyncio.sleep(self._delay * random.uniform(0.5, 1.0))


class Fault:
    """Whether one thing is failing. Logs when that begins and ends, and rarely in between."""

    def __init__(self, what: str, subject: str = "", table: dict[Fault, str] | None = None) -> None:
        """While it fails, `table` lists it with its `subject`."""
        self._what, self._subject = what, subject
        self._table = {} if table is None else table
        self._logged_at = -math.inf
        self._logged = False
        self.error: Exception | None = None

    @property
    def reason(self) -> str | None:
        return None if self.error is None else f"{self._what} is failing: {self.error}"

    def report(self, error: Exception, *, quietly: bool = False) -> None:
        self.error, self._table[self] = error, self._subject
        if not quietly and time.monotonic() - self._logged_at > _REMIND_AFTER:
            self._logged_at, self._logged = time.monotonic(), True
            log.warning("%s Still trying.", printable(self.reason or "").rstrip(".") + ".")

    def clear(self) -> None:
        self.drop()
        if self._logged:
            self._logged = False
            log.info("%s works again.", self._what)

    def drop(self) -> None:
        """Nothing waits for it any more, whether or not it works."""
        self.error = None
        self._table.pop(self, None)
