"""Dedup entries in a SQLite file, which may also hold the bus and the application's tables."""

import json
import time
from collections.abc import Awaitable, Callable, Sequence
from sqlite3 import Connection
from typing import TypeVar

from unibus._stores.dedup.store import Change, Record, Store
from unibus._util.text import suggest
from unibus.driver import Busy, ConfigError, SqliteFile, SqliteSchema, UnibusError, Url

T = TypeVar("T")

_CREATE = (
    "CREATE TABLE unibus_dedup (entry BLOB PRIMARY KEY, token TEXT, expires REAL NOT NULL)"
    " WITHOUT ROWID",
    "CREATE INDEX unibus_dedup_expires ON unibus_dedup (expires)",
)
_SCHEMA = SqliteSchema("dedup", 1, _CREATE)
# Whole batches, since Python hands the GIL over for each row that it binds or fetches.
_ENTRY = "substr(:entries, key * 32 + 1, 32)"
_WRITE = f"""
    INSERT INTO unibus_dedup (entry, token, expires)
    SELECT {_ENTRY}, json_extract(value, '$[0]'), :now + json_extract(value, '$[1]')
    FROM json_each(:changes) WHERE true
    ON CONFLICT (entry) DO UPDATE SET token = excluded.token, expires = excluded.expires
    WHERE expires <= :now OR token = excluded.token OR excluded.token IS NULL
"""
_HOLDERS = f"""
    SELECT json_group_array(json_array(key, token))
    FROM json_each(:changes) CROSS JOIN unibus_dedup ON entry = {_ENTRY}
"""
_READ = "SELECT token FROM unibus_dedup WHERE entry = ? AND expires > ?"
_ADVANCE = """
    INSERT INTO unibus_dedup (entry, token, expires) VALUES (?, ?, ?)
    ON CONFLICT (entry) DO UPDATE SET
        token = max(CASE WHEN expires > ? THEN token ELSE '' END, excluded.token),
        expires = max(expires, excluded.expires)
"""
_EXPIRED = "SELECT entry FROM unibus_dedup WHERE expires <= ? LIMIT 500"
# The last two mean nothing here, and are allowed so that the bus's own URL can be given.
_OPTIONS = ("synchronous", "poll_interval", "busy_timeout")
# Less than the caller's deadline, so that health names the lock rather than a timeout.
_BUSY_TIMEOUT = 3.0


class SqliteStore(Store):
    def __init__(self, url: Url) -> None:
        super().__init__(url)
        for name in url.query:
            if name not in _OPTIONS:
                hint = suggest(name, _OPTIONS)
                raise ConfigError(f'The SQLite dedup store has no option "{name}".{hint}')
        synchronous = url.query.get("synchronous", "full").lower()
        if synchronous not in ("full", "normal"):
            raise ConfigError('The option synchronous must be "full" or "normal".')
        self._file = SqliteFile(url, _SCHEMA, synchronous=synchronous, busy_timeout=_BUSY_TIMEOUT)
        self._open = False

    @staticmethod
    def takes(option: str) -> bool:
        return option in _OPTIONS

    async def check(self) -> None:
        self._open = False
        await self._run(self._file.check)

    async def write(self, changes: Sequence[Change]) -> Sequence[str | None]:
        entries = bytes.fromhex("".join(change.entry for change in changes))
        given = {"entries": entries, "changes": json.dumps([change[1:] for change in changes])}

        def write(db: Connection) -> str:
            db.execute(_WRITE, given | {"now": time.time()})
            return str(db.execute(_HOLDERS, given).fetchone()[0])

        # Only completions are synced: a claim's holder does not outlive a power cut either.
        sync = any(change.token is None for change in changes)
        found = await self._run(lambda: self._file.write(write, sync=sync))
        return [token for _, token in sorted(json.loads(found))]

    async def read(self, entries: Sequence[str]) -> Sequence[str | None]:
        def read(db: Connection) -> list[str | None]:
            rows = (db.execute(_READ, (bytes.fromhex(e), time.time())).fetchone() for e in entries)
            return [row and row[0] for row in rows]

        return await self._run(lambda: self._file.read(read))

    async def advance(self, records: Sequence[Record]) -> None:
        now = time.time()
        rows = [(bytes.fromhex(r.entry), r.value, now + r.keep, now) for r in records]
        await self._run(lambda: self._file.write(lambda db: db.executemany(_ADVANCE, rows).close()))

    async def sweep(self) -> None:
        now = time.time()

        def step(db: Connection) -> bool:
            if found := db.execute(f"SELECT EXISTS ({_EXPIRED})", (now,)).fetchone()[0]:
                with self._file.transaction(db, sync=False):
                    db.execute(f"DELETE FROM unibus_dedup WHERE entry IN ({_EXPIRED})", (now,))
            return bool(found)

        while await self._run(lambda: self._file.read(step)):
            pass
        await self._run(self._file.shrink)

    async def close(self) -> None:
        self._open = False
        await self._file.close()

    async def _run(self, call: Callable[[], Awaitable[T]]) -> T:
        try:
            if not self._open:
                await self._file.open()
                self._open = True
            return await call()
        except UnibusError as error:
            # The connection may be gone, so the next call opens the file again.
            self._open = self._open and isinstance(error, Busy)
            raise
