"""Dedup entries in a PostgreSQL table, timed by the server's clock."""

import asyncio
import contextlib
import json
import os
import re
import socket
from collections.abc import Awaitable, Sequence
from typing import Any, TypeAlias, TypeVar

import psycopg
from psycopg.conninfo import make_conninfo
from psycopg.errors import UndefinedTable

from unibus._stores.dedup.store import Change, Record, Store
from unibus.driver import AccessDenied, BrokerError, ConfigError, Disconnected, UnibusError, Url

T = TypeVar("T")
Row: TypeAlias = tuple[Any, ...]
Connection: TypeAlias = psycopg.AsyncConnection[Row]

_FORMAT = 1
_CONNECTIONS = 4
_SWEEP_STEP = 1000
_CREATION_LOCK = int.from_bytes(b"unibus")

_CREATE = (
    "CREATE TABLE IF NOT EXISTS unibus_formats (name text PRIMARY KEY, version integer NOT NULL)",
    "CREATE TABLE IF NOT EXISTS unibus_dedup"
    " (entry bytea PRIMARY KEY, token text, expires timestamptz NOT NULL)",
    "CREATE INDEX IF NOT EXISTS unibus_dedup_expires ON unibus_dedup (expires)",
    f"INSERT INTO unibus_formats VALUES ('dedup', {_FORMAT}) ON CONFLICT DO NOTHING",
)
# Writes nothing, but fails as a claim would on a standby or without the privileges.
_CHECK = """
    WITH i AS (INSERT INTO unibus_dedup SELECT * FROM unibus_dedup WHERE false),
         u AS (UPDATE unibus_dedup SET token = NULL WHERE false),
         d AS (DELETE FROM unibus_dedup WHERE false)
    SELECT 1
"""
_FREE = "old.expires <= now() OR old.token = excluded.token OR excluded.token IS NULL"
# In order, so that two of these cannot deadlock. The update always happens, because only then does
# one statement return a rival's newest row. JSON costs the client far less than arrays.
_WRITE = f"""
    INSERT INTO unibus_dedup AS old (entry, token, expires)
    SELECT decode(c ->> 0, 'hex'), c ->> 1, now() + make_interval(secs => (c ->> 2)::float8)
    FROM jsonb_array_elements(%s::jsonb) AS c ORDER BY 1
    ON CONFLICT (entry) DO UPDATE SET
        token = CASE WHEN {_FREE} THEN excluded.token ELSE old.token END,
        expires = CASE WHEN {_FREE} THEN excluded.expires ELSE old.expires END
    RETURNING encode(entry, 'hex'), token
"""
_READ = """
    SELECT encode(entry, 'hex'), token FROM unibus_dedup
    WHERE entry = ANY (%s::bytea[]) AND expires > now()
"""
# In order too.
_ADVANCE = """
    INSERT INTO unibus_dedup AS old (entry, token, expires)
    SELECT entry, max(token COLLATE "C"), now() + make_interval(secs => max(keep))
    FROM unnest(%s::bytea[], %s::text[], %s::float8[]) AS given (entry, token, keep)
    GROUP BY entry ORDER BY entry
    ON CONFLICT (entry) DO UPDATE SET
        token = greatest(
            CASE WHEN old.expires > now() THEN old.token END COLLATE "C", excluded.token
        ),
        expires = greatest(old.expires, excluded.expires)
"""
_SWEEP = f"""
    WITH gone AS (
        DELETE FROM unibus_dedup WHERE entry = ANY (ARRAY(
            SELECT entry FROM unibus_dedup WHERE expires <= now()
            ORDER BY expires LIMIT {_SWEEP_STEP} FOR UPDATE SKIP LOCKED
        )) RETURNING 1
    ) SELECT count(*) FROM gone
"""

# A failure to connect has no SQLSTATE, only libpq's words.
_DENIED = re.compile(
    r"authentication failed|no password supplied|pg_hba\.conf|permission denied for"
    r'|role ".*" (does not exist|is not permitted)|certificate|server does not support SSL'
)
_MISCONFIGURED = re.compile(r'database ".*" does not exist|invalid \w+ value')


class PostgresStore(Store):
    def __init__(self, url: Url) -> None:
        super().__init__(url)
        self._conninfo = _conninfo(url)
        self._pool = _Pool()

    @staticmethod
    def takes(option: str) -> bool:
        return any(each.keyword.decode() == option for each in psycopg.pq.Conninfo.get_defaults())

    async def check(self) -> None:
        await self._query(_CHECK)

    async def write(self, changes: Sequence[Change]) -> Sequence[str | None]:
        holders = {row[0]: row[1] for row in await self._query(_WRITE, json.dumps(changes))}
        return [holders[change.entry] for change in changes]

    async def read(self, entries: Sequence[str]) -> Sequence[str | None]:
        rows = await self._query(_READ, list(map(bytes.fromhex, entries)))
        values = {row[0]: row[1] for row in rows}
        return [values.get(entry) for entry in entries]

    async def advance(self, records: Sequence[Record]) -> None:
        entries, values = [bytes.fromhex(r.entry) for r in records], [r.value for r in records]
        await self._query(_ADVANCE, entries, values, [float(r.keep) for r in records])

    async def sweep(self) -> None:
        while await self._query(_SWEEP) == [(_SWEEP_STEP,)]:
            pass

    async def close(self) -> None:
        pool, self._pool = self._pool, _Pool()
        pool.closed = True
        for connection in pool.busy:
            _cut(connection)
        await pool.drop_idle()

    async def _query(self, statement: str, *values: object) -> list[Row]:
        pool = self._pool
        try:
            async with pool.slots:
                if pool.idle:
                    # It may have died while idle, and every statement here is safe to repeat.
                    with contextlib.suppress(psycopg.OperationalError, UndefinedTable):
                        connection = pool.idle.pop()
                        return await pool.use(connection, _fetch(connection, statement, values))
                if pool.closed:
                    raise Disconnected("The dedup store was closed.")
                # No prepared statements, which a pooler in transaction mode may not support.
                connection = await psycopg.AsyncConnection.connect(
                    self._conninfo, autocommit=True, prepare_threshold=None
                )
                return await pool.use(connection, self._first_fetch(connection, statement, values))
        except psycopg.Error as error:
            raise self._translate(error) from None

    async def _first_fetch(self, connection: Connection, statement: str, values: Row) -> list[Row]:
        tables = "SELECT to_regclass('unibus_formats'), to_regclass('unibus_dedup')"
        ((formats, entries),) = await _fetch(connection, tables)
        query = "SELECT version FROM unibus_formats WHERE name = 'dedup'"
        rows = await _fetch(connection, query) if formats else []
        if rows and rows[0][0] != _FORMAT:
            raise ConfigError(
                f"{self.url} holds dedup entries of format {rows[0][0]}, and this version of "
                f"unibus knows format {_FORMAT}. Upgrade unibus, or use another database."
            )
        if not (rows and entries):
            async with connection.transaction():
                # CREATE TABLE IF NOT EXISTS fails when two sessions run it at once.
                await connection.execute("SELECT pg_advisory_xact_lock(%s)", (_CREATION_LOCK,))
                for creation in _CREATE:
                    await connection.execute(creation)
        return await _fetch(connection, statement, values)

    def _translate(self, error: psycopg.Error) -> UnibusError:
        cause = " ".join((error.diag.message_primary or str(error)).split())
        text, state = f"PostgreSQL at {self.url}: {cause}", error.sqlstate
        if state == "42501" or (state is None and _DENIED.search(cause)):
            return AccessDenied(text)
        if state == "42703":
            return ConfigError(f"{text}. It has a table named unibus_... that unibus did not make.")
        if state == "3F000" or (state is None and _MISCONFIGURED.search(cause)):
            return ConfigError(text)
        if isinstance(error, psycopg.OperationalError):
            return Disconnected(text)
        return BrokerError(text)


class _Pool:
    """A few connections, made on demand.

    psycopg_pool connects in the background, so a wrong password would surface as a timeout.
    """

    def __init__(self) -> None:
        self.slots = asyncio.Semaphore(_CONNECTIONS)
        self.idle: list[Connection] = []
        self.busy: set[Connection] = set()
        self.closed = False

    async def use(self, connection: Connection, work: Awaitable[T]) -> T:
        """Await work on a connection, and keep the connection if the work succeeded."""
        # Cancelled mid-query, psycopg waits many seconds for a silent server. So the query has a
        # task of its own, and is ended by cutting its socket.
        task = asyncio.ensure_future(work)
        self.busy.add(connection)
        try:
            await asyncio.wait([task])
        finally:
            self.busy.discard(connection)
            if task.done() and not task.cancelled() and not task.exception() and not self.closed:
                self.idle.append(connection)
            else:
                _cut(connection)
                try:
                    await asyncio.gather(task, return_exceptions=True)
                finally:
                    await connection.close()
                    # The others lead to the same server, which may be gone or now a standby.
                    await self.drop_idle()
        return task.result()

    async def drop_idle(self) -> None:
        while self.idle:
            await self.idle.pop().close()


async def _fetch(connection: Connection, statement: str, values: Row = ()) -> list[Row]:
    cursor = await connection.execute(statement, values or None)
    return await cursor.fetchall() if cursor.description else []


def _cut(connection: Connection) -> None:
    with (
        contextlib.suppress(OSError, psycopg.Error),
        socket.socket(fileno=socket.dup(connection.fileno())) as duplicate,
    ):
        duplicate.shutdown(socket.SHUT_RDWR)


def _conninfo(url: Url) -> str:
    # From the parsed URL, because libpq quotes the password when it cannot parse one.
    given = {
        "host": ",".join(host for host, _ in url.hosts),
        "port": ",".join(str(port or "") for _, port in url.hosts),
        "user": url.username,
        "password": url.password,
        "dbname": url.path[1:],
        "fallback_application_name": "unibus",
        # A silent host must leave time for the next, and a standby is of no use.
        "connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", "2"),
        "target_session_attrs": os.environ.get("PGTARGETSESSIONATTRS", "read-write"),
    }
    try:
        return make_conninfo("", **{**{k: v for k, v in given.items() if v}, **url.query})
    except (psycopg.Error, TypeError) as error:
        raise ConfigError(f"The URL of the dedup store {url}: {str(error).strip()}") from None
