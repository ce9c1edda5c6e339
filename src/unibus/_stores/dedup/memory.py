"""Dedup entries in this process. Stores with the same URL share them."""

import asyncio
import heapq
from collections.abc import Sequence
from threading import Lock

from unibus._stores.dedup.store import Change, Record, Store
from unibus.driver import ConfigError, Url

_SWEEP_STEP = 1000
_Row = tuple[str | None, float]
"""The token, or None once completed, and when the entry expires."""
_tables: dict[str, tuple[dict[str, _Row], list[tuple[float, str]], Lock]] = {}
"""With a heap of expiries, and a lock since buses on several threads may share one."""


class MemoryStore(Store):
    def __init__(self, url: Url) -> None:
        super().__init__(url)
        if url.query:
            raise ConfigError("The memory dedup store takes no options.")
        self._rows, self._expiries, self._lock = _tables.setdefault(str(url), ({}, [], Lock()))

    async def write(self, changes: Sequence[Change]) -> Sequence[str | None]:
        with self._lock:
            now = self.clock.now()
            for entry, token, keep in changes:
                if (found := self._live(entry, now)) is None or token in (None, found[0]):
                    self._put(entry, token, now + keep)
            return [self._rows[change.entry][0] for change in changes]

    async def read(self, entries: Sequence[str]) -> Sequence[str | None]:
        with self._lock:
            return [(self._live(entry, self.clock.now()) or (None,))[0] for entry in entries]

    async def advance(self, records: Sequence[Record]) -> None:
        with self._lock:
            now = self.clock.now()
            for entry, value, keep in records:
                old, expires = self._live(entry, now) or ("", now)
                self._put(entry, max(old or "", value), max(expires, now + keep))

    async def sweep(self) -> None:
        now = self.clock.now()
        while True:
            with self._lock:
                for _ in range(_SWEEP_STEP):
                    if not self._expiries or self._expiries[0][0] > now:
                        return
                    _, entry = heapq.heappop(self._expiries)
                    if self._live(entry, now) is None:
                        self._rows.pop(entry, None)
            await asyncio.sleep(0)

    def _put(self, entry: str, token: str | None, expires: float) -> None:
        self._rows[entry] = token, expires
        heapq.heappush(self._expiries, (expires, entry))

    def _live(self, entry: str, now: float) -> _Row | None:
        found = self._rows.get(entry)
        return found if found is not None and found[1] > now else None
