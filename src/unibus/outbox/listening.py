"""LISTEN on PostgreSQL, through whichever driver the application's engine has."""

import asyncio
import contextlib
import selectors
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncEngine

from unibus.outbox.database import AnyEngine
from unibus.outbox.tables import CHANNEL

DRIVERS = ("psycopg", "psycopg2", "asyncpg")
_LOOK_UP_INTERVAL = 0.1


async def listen(engine: AnyEngine, namespace: str, wake: Callable[[], None]) -> None:
    """Call `wake` once listening, and for each commit in the namespace, until disconnected."""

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
