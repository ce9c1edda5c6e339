"""Ownership of the tasks and the log records of aiokafka's clients.

An aiokafka client can only be stopped politely, and an idempotent producer with an unsent batch
waits for the broker for ever. Its tasks inherit the context that it was called in, so a context
variable tells which tasks to cancel, and which log records are ours to keep quiet.
"""

from __future__ import annotations

import asyncio
import gc
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context, ContextVar
from typing import Any

_caller: ContextVar[tuple[Crew, object] | None] = ContextVar("unibus_kafka_caller", default=None)
_log = logging.getLogger("unibus.kafka")


class _Calling:
    def __init__(self, caller: tuple[Crew, object] | None) -> None:
        self._caller = caller

    def __enter__(self) -> None:
        self._token = _caller.set(self._caller)

    def __exit__(self, *exception: object) -> None:
        _caller.reset(self._token)


class Crew:
    """The tasks that one client has started."""

    def calling(self) -> _Calling:
        """Tasks that start within the block belong to the crew. The current one does not."""
        return _Calling((self, asyncio.current_task()))

    async def dismiss(self, stop: Callable[[], Awaitable[object]], patience: float = 0.5) -> None:
        """Give the client's own `stop` a while, then cancel whatever is left."""

        async def politely() -> None:
            with suppress(Exception):
                await stop()

        with self.calling():
            stopping = asyncio.create_task(politely())
        try:
            await asyncio.wait([stopping], timeout=patience)
        finally:
            await self.cancel()

    async def cancel(self) -> None:
        """Cancel every task, as often as it takes: several of them swallow one cancellation."""
        while tasks := [task for task in asyncio.all_tasks() if self._owns(task)]:
            for task in tasks:
                task.cancel()
                task.add_done_callback(observe)
            await asyncio.wait(tasks, timeout=0.01)

    def excuse(self) -> None:
        """Keep asyncio from logging the failure of any task that is running now."""
        for task in filter(self._owns, asyncio.all_tasks()):
            task.add_done_callback(observe)

    def _owns(self, task: asyncio.Task[Any]) -> bool:
        caller = _context_of(task).get(_caller)
        return caller is not None and caller[0] is self and caller[1] is not task


def observe(future: asyncio.Future[Any]) -> None:
    """Keep asyncio from logging the failure of something that was given up."""
    if not future.cancelled():
        future.exception()


def outside() -> _Calling:
    """For calls into the core, whose tasks belong to no crew."""
    return _Calling(None)


def _context_of(task: asyncio.Task[Any]) -> Context:
    # Task.get_context came with Python 3.12.
    found = [task.get_context()] if hasattr(task, "get_context") else gc.get_referents(task)
    return next((item for item in found if isinstance(item, Context)), Context())


def _quiet(record: logging.LogRecord) -> bool:
    if _caller.get() is None:
        return True
    # aiokafka logs an error for each of its retries, and at DEBUG the password and the payloads.
    if record.levelno >= logging.WARNING:
        _log.debug("%s: %s", record.name, record.getMessage())
    return False


for _name in (
    "",
    ".admin.client",
    ".cluster",
    ".conn",
    ".consumer.consumer",
    ".consumer.fetcher",
    ".consumer.group_coordinator",
    ".consumer.subscription_state",
    ".coordinator.assignors.range",
    ".producer.producer",
    ".producer.sender",
):
    logging.getLogger("aiokafka" + _name).addFilter(_quiet)
