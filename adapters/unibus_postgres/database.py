"""A few connections, which all of a process's groups share.

Every call is one statement and its own transaction. So a frozen process holds no lock, and nothing
stays on a connection that a pooler could hand to somebody else.
"""

import asyncio
import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from importlib import resources
from typing import Any

import psycopg
from psycopg import AsyncConnection

from unibus.driver import Config, Unsupported, spawn
from unibus.errors import AccessDenied, BrokerError, Busy, Disconnected, NotFound, UnibusError
from unibus_postgres.settings import PostgresOptions

FORMAT = 1
Row = tuple[Any, ...]

# libpq gives a failure to connect no code.
_DENIALS = ("authentication failed", "password", "pg_hba", "certificate", "not exist", "sslmode")
_ERRORS: dict[tuple[str, ...], type[UnibusError]] = {
    ("P0002", "3F000", "42P01", "42883"): NotFound,
    ("42501", "28"): AccessDenied,
    ("0A000",): Unsupported,
    ("40001", "40P01", "53", "55P03", "57014"): Busy,
    ("08", "57P", "25006"): Disconnected,  # The last is a primary that has become a standby.
}


def array(numbers: Iterable[object]) -> str:
    """An array's literal, which is several times cheaper to make than psycopg's from a list."""
    return "{" + ",".join(map(str, numbers)) + "}"


class Database:
    def __init__(self, config: Config) -> None:
        options = config.options_as(PostgresOptions)
        self.schema = options.schema_name
        self.pooled = False
        """Whether a pooler such as PgBouncer stands in between."""
        self._url = config.url
        self._parameters = options.for_libpq(config.url)
        self._slots = asyncio.Semaphore(options.connections)
        self._idle: list[AsyncConnection[Any]] = []
        self._busy: dict[asyncio.Task[list[Row]], AsyncConnection[Any]] = {}
        self._open = False

    def qualify(self, statement: str) -> str:
        return statement.replace("unibus_", f'"{self.schema}".unibus_')

    def script(self) -> str:
        """The SQL that makes the tables and functions, as one transaction."""
        tables = resources.files(__package__).joinpath("schema.sql").read_text()
        # CREATE SCHEMA IF NOT EXISTS would need the right to create one even if it is there.
        return (
            f"DO $create$ BEGIN\nPERFORM pg_advisory_xact_lock(1970170210, -1);\n"
            f"IF EXISTS (SELECT FROM pg_tables WHERE schemaname = '{self.schema}'"
            " AND tablename = 'unibus_format') THEN RETURN; END IF;\n"
            f"IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '{self.schema}')"
            f' THEN CREATE SCHEMA "{self.schema}"; END IF;\n'
            "DECLARE path text := current_setting('search_path'); BEGIN\n"
            f'SET LOCAL search_path = "{self.schema}", pg_temp;\n{tables}'
            "PERFORM set_config('search_path', path, true);\nEND; END $create$"
        )

    async def open(self) -> None:
        self._open = True
        with suppress(NotFound):
            await self._check_format()

    async def create_tables(self) -> None:
        try:
            await self._check_format()
        except NotFound:
            await self._call(self.script(), None)

    async def _check_format(self) -> None:
        if (found := await self.value("SELECT max(version) FROM unibus_format")) != FORMAT:
            raise Unsupported(
                f'The schema "{self.schema}" of {self._url} has format {found}, and this release '
                f"of unibus reads format {FORMAT}. Upgrade unibus."
            )

    async def connect(self) -> AsyncConnection[Any]:
        try:
            return await AsyncConnection.connect(autocommit=True, **self._parameters)
        except psycopg.Error as error:
            denied = any(word in str(error) for word in _DENIALS)
            raise self._error(AccessDenied if denied else Disconnected, error) from None

    async def rows(self, statement: str, *values: object) -> list[Row]:
        return await self._call(self.qualify(statement), values)

    async def found(self, statement: str, *values: object) -> list[Row]:
        """As `rows`, but none if the tables or the topic are missing."""
        with suppress(NotFound):
            return await self.rows(statement, *values)
        return []

    async def value(self, statement: str, *values: object) -> Any:
        return (await self.rows(statement, *values))[0][0]

    async def _call(self, statement: str, values: tuple[object, ...] | None) -> list[Row]:
        await self._slots.acquire()
        try:
            if not self._open:
                raise Disconnected(f"The connection to {self._url} is closed.")
            fresh = not self._idle
            connection = await self.connect() if fresh else self._idle.pop()
        except BaseException:
            self._slots.release()
            raise
        # Cancelled, psycopg would wait for a server that may be gone. The statement runs on.
        task = spawn(self._execute(connection, statement, values, fresh))
        self._busy[task] = connection
        task.add_done_callback(self._done)
        return await asyncio.shield(task)

    def _done(self, task: asyncio.Task[list[Row]]) -> None:
        del self._busy[task]
        self._slots.release()
        if not task.cancelled():
            task.exception()  # Its caller may have left.

    async def _execute(
        self, connection: AsyncConnection[Any], statement: str, values: Any, fresh: bool
    ) -> list[Row]:
        keep = False
        try:
            if fresh:
                await self._adjust(connection)
            if connection.isolation_level is None:
                cursor = await connection.execute(statement, values, binary=values is not None)
            else:
                async with connection.transaction():
                    await connection.execute("SET LOCAL synchronous_commit = on")
                    cursor = await connection.execute(statement, values)
            rows = await cursor.fetchall() if cursor.rownumber is not None else []
            keep = True
            return rows
        except psycopg.Error as error:
            state = error.sqlstate or ("08" if connection.broken else "")
            kind = next((k for codes, k in _ERRORS.items() if state.startswith(codes)), BrokerError)
            if kind is Disconnected:
                await self._drop_idle()  # Each of them would fail one more call.
            keep = kind is not Disconnected and not fresh
            raise self._error(kind, error) from None
        finally:
            if keep and self._open:
                self._idle.append(connection)
            else:
                await connection.close()

    async def _adjust(self, connection: AsyncConnection[Any]) -> None:
        cursor = await connection.execute(
            "SELECT pg_backend_pid(), current_setting('transaction_isolation') = 'read committed'"
            " AND current_setting('synchronous_commit') <> 'off'"
        )
        ((pid, usual),) = await cursor.fetchall()
        # A pooler makes up the process id that it tells its client.
        self.pooled = pid != connection.info.backend_pid
        if self.pooled:
            connection.prepare_threshold = None
        # The functions must see what was committed while they waited for a lock, and a confirmed
        # publish must be on disk, whatever defaults the application gave its database.
        if not usual:
            await connection.set_isolation_level(psycopg.IsolationLevel.READ_COMMITTED)

    def _error(self, kind: type[UnibusError], error: psycopg.Error) -> UnibusError:
        # The detail is left out, since it can quote a row.
        text = error.diag.message_primary or " ".join(str(error).split())
        if error.sqlstate in ("P0002", "0A000"):
            return kind(text)
        return kind(f"PostgreSQL at {self._url}: {text}")

    async def _drop_idle(self) -> None:
        while self._idle:
            await self._idle.pop().close()

    async def close(self) -> None:
        self._open = False
        await self._drop_idle()
        for connection in self._busy.values():
            # This fails the statement at once. Closing would leave it waiting on a dead descriptor.
            with (
                suppress(OSError, psycopg.Error),
                socket.socket(fileno=os.dup(connection.fileno())) as duplicate,
            ):
                duplicate.shutdown(socket.SHUT_RDWR)
        if self._busy:
            await asyncio.wait(self._busy, timeout=1)
