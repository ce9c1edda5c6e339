"""Dedup entries in this process. Stores with the same URL share them."""

import asyncio
import heapq
import threading
from collections.abc import Sequence

from unibus._stores.dedup.store import Change, Record, Store
from unibus.driver import Url
from unibus.errors import ConfigError

_SWEEP_STEP = 1000


class _Table:
    def __init__(self) -> None:
        # Buses on several threads may share it.
        self.lock = threading.Lock()
        self.entries: dict[str, tuple[str | None, float]] = {}
        """The token, or None once completed, and when the entry expires."""
        self.expiries: list[tuple[float, str]] = []

    def put(self, entry: str, token: str | None, expires: float) -> None:
        self.entries[entry] = token, expires
        heapq.heappush(self.expiries, (expires, entry))

    def live(self, entry: str, now: float) -> tuple[str | None, float] | None:
        found = self.entries.get(entry)
        return found if found is not None and found[1] > now else None


_tables: dict[str, _Table] = {}


class MemoryStore(Store):
    def __init__(self, url: Url) -> None:
        super().__init__(url)
        if url.query:
            raise ConfigError("The memory dedup store takes no options.")
        self._table = _tables.setdefault(str(url), _Table())

    async def check(self) -> None:
        """It always answers."""

    async def write(self, changes: Sequence[Change]) -> Sequence[str | None]:
        table, now = self._table, self.clock.now()
        with table.lock:
            for entry, token, keep in changes:
                found = table.live(entry, now)
                if found is None or token in (None, found[0]):
                    table.put(entry, token, now + keep)
            return [table.entries[change.entry][0] for change in changes]

    async def read(self, entries: Sequence[str]) -> Sequence[str | None]:
        table, now = self._table, self.clock.now()
        with table.lock:
            return [(table.live(entry, now) or (None,))[0] for entry in entries]

    async def advance(self, records: Sequence[Record]) -> None:
        table, now = self._table, self.clock.now()
        with table.lock:
            for entry, value, keep in records:
                old, expires = table.live(entry, now) or ("", now)
                table.put(entry, max(old or "", value), max(expires, now + keep))

    async def sweep(self) -> None:
        table, now = self._table, self.clock.now()
        while True:
            with table.lock:
                for _ in range(_SWEEP_STEP):
                    if not table.expiries or table.expiries[0][0] > now:
                        return
                    _, entry = heapq.heappop(table.expiries)
                    if table.live(entry, now) is None:
                        table.entries.pop(entry, None)
            await asyncio.sleep(0)

    async def close(self) -> None:
        """The entries stay, for the next store with this URL."""
