"""Ownership of the tasks and connections of aiokafka's clients.

An aiokafka client can only be stopped politely: an idempotent producer with an unsent batch waits
for the broker for ever, and a start that is cancelled drops its connection unclosed. So every call
into a client is made in a context that names an owner. The client's tasks inherit that context,
and a hook hands the owner each task that is made in it.
"""

import asyncio
import logging
import sys
from collections.abc import Callable, Coroutine
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from aiokafka.errors import KafkaConnectionError
from aiokafka.util import create_task

from unibus.driver import Tasks, filter_client_logs

T = TypeVar("T")
_Close = Callable[[], Coroutine[Any, Any, object]]

_owner: "ContextVar[ClientTasks | None]" = ContextVar("unibus_kafka_owner", default=None)
"""Whose call this is. None in the application's own use of aiokafka."""

_log = logging.getLogger("unibus.kafka")


class _Calling:
    def __init__(self, owner: "ClientTasks | None") -> None:
        self._owner = owner

    def __enter__(self) -> None:
        self._token = _owner.set(self._owner)

    def __exit__(self, *exception: object) -> None:
        _owner.reset(self._token)


class ClientTasks:
    """The tasks and connections of one client."""

    def __init__(self) -> None:
        self._tasks = Tasks()
        self._connections: list[Any] = []
        self.stopped = False
        self.topics: list[str] | None = None
        """What the client looks up where it would read the metadata of the whole cluster."""
        self.fetch_wait: Callable[[], float] | None = None
        """How long a consumer's next fetch may wait for records, if that varies."""

    def calling(self) -> _Calling:
        """What aiokafka starts within the block belongs here."""
        return _Calling(self)

    def spawn(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task that `stop` ends. Its failure is for whoever awaits it, and not logged."""
        with self.calling():
            task = self._tasks.spawn(coroutine, copy_context())
        task.add_done_callback(ignore_errors)
        if self.stopped:
            task.cancel()
        return task

    def adopt(self, connection: Any) -> None:
        """Have `stop` close a connection. Raises if it is too late for that."""
        if self.stopped:
            connection.close()
            raise KafkaConnectionError("The client is closed")
        self._connections = [*(c for c in self._connections if c.connected()), connection]

    async def stop(self, close: _Close | None = None, patience: float = 0.5) -> None:
        """Give the client's own `close` a while, then end whatever is left."""
        try:
            if close is not None:
                await asyncio.wait([self.spawn(close())], timeout=patience)
        finally:
            self.stopped = True
            await self.cancel()

    async def cancel(self) -> None:
        """Cancel every task, as often as it takes: several of them swallow one cancellation."""
        while self._tasks or self._connections:
            for task in self._tasks:
                task.cancel()
            with self.calling():
                closing = [connection.close() for connection in self._connections]
            self._connections = []
            await asyncio.wait([*self._tasks, *closing], timeout=0.01)


def outside() -> _Calling:
    """For calls into the core or the application, whose use of aiokafka is their own."""
    return _Calling(None)


def ignore_errors(future: asyncio.Future[Any]) -> None:
    """Keep asyncio from logging the failure of something that was given up."""
    if not future.cancelled():
        future.exception()


def install_hooks() -> None:
    """The one correction that no argument or subclass can make, and the logging. Safe to repeat.

    aiokafka starts tasks in constructors and loops, through `create_task`. That name is replaced,
    and acts only in calls that have an owner. The application's own clients get the original.
    """
    for name, module in list(sys.modules.items()):
        if name.startswith("aiokafka.") and vars(module).get("create_task") is create_task:
            vars(module)["create_task"] = _create_task
    filter_client_logs("aiokafka", _keep)


def _create_task(coroutine: Coroutine[Any, Any, Any]) -> Any:
    # Besides needing an owner, a group's task reads attributes that are set after it is made, so
    # it fails under an eager task factory.
    return tasks.spawn(coroutine) if (tasks := _owner.get()) else create_task(coroutine)


def _keep(record: logging.LogRecord) -> bool:
    if _owner.get() is None:
        return True
    # aiokafka logs an error for each of its retries, and at DEBUG the password and the payloads.
    if record.levelno >= logging.WARNING:
        _log.debug("%s: %s", record.name, record.getMessage())
    return False
