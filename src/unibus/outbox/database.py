"""The application's database, behind a sync or an async engine."""

import asyncio
import contextlib
import os
import selectors
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias, TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.ext.asyncio import AsyncEngine, create_async_engine

from unibus._util.text import describe_error
from unibus.errors import ConfigError, UnibusError, Unsupported
from unibus.outbox.tables import CHANNEL, tables_in

T = TypeVar("T")

AnyEngine: TypeAlias = sa.Engine | AsyncEngine

_CREATION_LOCK = int.from_bytes(b"unibusob")
_NOW = {
    "postgresql": "CAST(EXTRACT(EPOCH FROM clock_timestamp()) AS double precision)",
    "sqlite": "((julianday('now') - 2440587.5) * 86400.0)",
}
LISTENING_DRIVERS = ("psycopg", "psycopg2", "asyncpg")
_LOOK_UP_INTERVAL = 0.1


class DatabaseError(UnibusError):
    """The database failed one of the outbox's or the inbox's own statements."""


class Database:
    def __init__(self, engine: AnyEngine, schema: str | None) -> None:
        if not isinstance(engine, sa.Engine | AsyncEngine):
            raise ConfigError(
                f"Pass an SQLAlchemy Engine or AsyncEngine, not a {type(engine).__name__}."
            )
        if engine.dialect.name not in _NOW:
            raise Unsupported(
                f"The outbox and the inbox work on PostgreSQL and SQLite, not {engine.name}."
            )
        self.engine = engine
        self.tables = tables_in(schema)
        self.is_postgres = engine.dialect.name == "postgresql"
        self.now = sa.literal_column(_NOW[engine.dialect.name], sa.Double)
        """The database's clock, which is the one that all processes share."""
        self._autocommit = engine.execution_options(isolation_level="AUTOCOMMIT")

    @property
    def name(self) -> str:
        """The URL, without credentials or options."""
        url = self.engine.url
        return str(sa.URL.create(self.engine.name, None, None, url.host, url.port, url.database))

    def insert(self, table: sa.Table) -> Any:
        """An INSERT that can have an ON CONFLICT clause."""
        return postgresql.insert(table) if self.is_postgres else sqlite.insert(table)

    def require_own_connections(self, who: str) -> None:
        if isinstance(self.engine.pool, sa.StaticPool | sa.SingletonThreadPool):
            raise ConfigError(
                f"{who} needs connections of its own, or it would see and commit other "
                "transactions' work. This engine shares one. With SQLite, use a file."
            )

    async def run(self, work: Callable[[sa.Connection], T], *, transaction: bool = False) -> T:
        """Call `work` with a connection, without blocking the event loop.

        By default each statement commits by itself, so a process that freezes holds no lock.
        """
        engine = self.engine if transaction else self._autocommit
        try:
            if isinstance(engine, AsyncEngine):
                async with engine.begin() as connection:
                    return await connection.run_sync(work)
            return await asyncio.to_thread(_run, engine, work)
        except UnibusError:
            raise
        except Exception as error:
            # asyncpg's errors on connecting come through SQLAlchemy unwrapped.
            raise self.translate(error) from None

    async def execute(self, statement: sa.Executable) -> int:
        """Run an UPDATE or a DELETE, and count its rows."""
        return await self.run(lambda connection: connection.execute(statement).rowcount)

    async def fetch(self, statement: sa.Executable) -> list[Any]:
        return await self.run(lambda connection: list(connection.execute(statement)))

    def translate(self, error: Exception) -> DatabaseError:
        # SQLAlchemy's own text quotes the statement's parameters.
        cause = getattr(error, "orig", None) if isinstance(error, SQLAlchemyError) else None
        text = describe_error(cause or error).partition("\n")[0].rstrip(".")
        if "unibus_" in text and ("no such table" in text or "does not exist" in text):
            text += ". Create the tables with create_tables() or a migration"
        return DatabaseError(f"{self.name}: {text}.")

    async def create_tables(self) -> None:
        def create(connection: sa.Connection) -> None:
            # Several processes may start at once.
            if self.is_postgres:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_CREATION_LOCK)))
            else:
                begin_writing(connection)
            self.tables.outbox.metadata.create_all(connection)

        await self.run(create, transaction=True)


def begin_writing(connection: sa.Connection) -> None:
    """Take SQLite's write lock. Left alone, its driver begins a transaction late or never."""
    driver: Any = connection.connection.driver_connection
    if not driver.in_transaction:
        connection.exec_driver_sql("BEGIN IMMEDIATE")


def _run(engine: sa.Engine, work: Callable[[sa.Connection], T]) -> T:
    with engine.begin() as connection:
        return work(connection)


def engine_for(text: str) -> AnyEngine:
    """An engine from a URL that an operator typed."""
    try:
        url = sa.make_url(text)
        if url.drivername in ("postgres", "postgresql"):
            url = url.set(drivername="postgresql+psycopg")
        if url.get_backend_name() == "sqlite" and not os.path.exists(url.database or ""):
            raise ConfigError(f"There is no database file {url.database!r}.")
        return create_async_engine(url) if url.get_dialect().is_async else sa.create_engine(url)
    except ConfigError:
        raise
    except ImportError as error:
        raise ConfigError(f"The database's driver is not installed: {error}.") from None
    except (SQLAlchemyError, ValueError):
        raise ConfigError(
            "The database URL must be like postgresql://USER:PASSWORD@HOST/NAME or sqlite:///FILE."
        ) from None


async def listen(engine: AnyEngine, namespace: str, wake: Callable[[], None]) -> None:
    """LISTEN on PostgreSQL: `wake` at first and for each commit here, until disconnected."""

    def heard(payload: str) -> None:
        if payload == namespace:
            wake()

    engine = engine.execution_options(isolation_level="AUTOCOMMIT")
    if isinstance(engine, AsyncEngine):
        await _listen_async(engine, heard, wake)
        return
    loop, stop = asyncio.get_running_loop(), threading.Event()

    def serve() -> None:
        with engine.connect() as connection:
            driver = _take_over(connection)
            loop.call_soon_threadsafe(wake)
            with selectors.DefaultSelector() as selector:
                selector.register(driver.fileno(), selectors.EVENT_READ)
                while not stop.is_set():
                    if selector.select(_LOOK_UP_INTERVAL):
                        for payload in _pending(driver):
                            loop.call_soon_threadsafe(heard, payload)

    # Not the default executor, whose few threads the relay's statements need.
    executor = ThreadPoolExecutor(1, "unibus outbox")
    thread = loop.run_in_executor(executor, serve)
    executor.shutdown(wait=False)
    try:
        await asyncio.shield(thread)
    finally:
        stop.set()
        with contextlib.suppress(Exception):
            await thread


async def _listen_async(
    engine: AsyncEngine, heard: Callable[[str], None], wake: Callable[[], None]
) -> None:
    async with engine.connect() as connection:
        driver = await connection.run_sync(_take_over)
        if engine.driver == "asyncpg":
            closed = asyncio.Event()
            driver.add_termination_listener(lambda _: closed.set())
            await driver.add_listener(CHANNEL, lambda *arguments: heard(arguments[-1]))
            wake()
            await closed.wait()
        else:
            wake()
            async for notification in driver.notifies():
                heard(notification.payload)


def _take_over(connection: sa.Connection) -> Any:
    """Start listening on a connection that then no longer counts against the pool."""
    driver = connection.connection.driver_connection
    connection.detach()
    connection.exec_driver_sql(f"LISTEN {CHANNEL}")
    connection.commit()
    return driver


def _pending(driver: Any) -> set[str]:
    if callable(driver.notifies):
        return {notification.payload for notification in driver.notifies(timeout=0)}
    driver.poll()  # psycopg2
    payloads = {notification.payload for notification in driver.notifies}
    driver.notifies.clear()
    return payloads
