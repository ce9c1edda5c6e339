"""The threads that run a handler's plain code, and their Django connections.

Nothing here imports Django unless the application has.
"""

import asyncio
import contextlib
import contextvars
import functools
import queue
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from unibus._engine.steps.attempt import Call, CallStep
from unibus.driver import DaemonExecutor


class Result(asyncio.Event):
    """No future, which a cancelled waiter would cancel, and which cannot carry every error."""

    value: Any = None
    error: BaseException | None = None

    async def get(self) -> Any:
        await self.wait()
        if self.error is not None:
            raise self.error
        return self.value


class Threads(DaemonExecutor):
    """Threads that work for the running loop. Results that come together wake it once."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._loop, self._results, self._woken = asyncio.get_running_loop(), deque[Result](), False

    def report(self, *results: Result) -> None:
        self._results.extend(results)
        if not self._woken:
            self._woken = True
            with contextlib.suppress(RuntimeError):  # A stuck call can outlast the loop.
                self._loop.call_soon_threadsafe(self._announce)

    def _announce(self) -> None:
        self._woken = False
        while self._results:
            self._results.popleft().set()


class UnitOfWork:
    """Calls that run in turn on one thread, which is theirs from the first until `end`."""

    def __init__(self, threads: Threads) -> None:
        self._work: queue.SimpleQueue[tuple[Callable[[], Any], Result] | None] = queue.SimpleQueue()
        self._threads, self._lock = threads, threading.Lock()
        self._has_thread = self._ended = False

    def start(self, function: Callable[..., Any], *arguments: Any) -> Result:
        """Call a function in a copy of the current context."""
        call = functools.partial(contextvars.copy_context().run, function, *arguments)
        with self._lock:
            self._work.put((call, result := Result()))
            if not self._has_thread:
                self._threads.start(self._serve)
                self._has_thread = True
        return result

    def end(self) -> None:
        """Let the thread go after the calls so far. The last can say so itself, to save a hop."""
        self._ended = True
        self._work.put(None)

    def _serve(self) -> Callable[[], object]:
        check_connections(probe=True)
        last, has_thread = list[Result](), True
        while has_thread:
            if next_call := self._work.get():
                call, result = next_call
                try:
                    result.value = call()
                except BaseException as error:
                    result.error = error
                (last.append if self._ended else self._threads.report)(result)
            with self._lock:  # A task that gave up on the last call can still send its clean-up.
                has_thread = self._has_thread = not (self._ended and self._work.empty())
        check_connections(probe=False)
        return functools.partial(self._threads.report, *last)


def check_connections(*, probe: bool) -> None:
    """Close this thread's connections that have failed or are past their `CONN_MAX_AGE`.

    `probe` tries those that are kept, whatever `CONN_HEALTH_CHECKS` says. Otherwise one message
    could spend all of its attempts on finding the dead connection of one thread after another.
    """
    if "django.db" not in sys.modules:
        return
    with contextlib.suppress(Exception):  # The handler's own query will say what is wrong.
        from django import conf, db

        for each in db.connections.all(initialized_only=True) if conf.settings.configured else ():
            with contextlib.suppress(db.Error):
                each.close_if_unusable_or_obsolete()
                if probe and each.connection is not None and not each.is_usable():
                    each.close()


def own_connections(inner: CallStep) -> CallStep:
    """Give a call's async queries a thread, and so connections, that end with it, as ASGI does.

    On the one thread that they share by default, closing would break another call's cursor.
    """

    async def isolated(call: Call) -> None:
        from asgiref.sync import SyncToAsync, ThreadSensitiveContext
        from django.db import connections

        async with ThreadSensitiveContext() as context:
            try:
                await inner(call)
            finally:
                # Not awaited: after a timeout, the thread may still be in the query.
                if thread := SyncToAsync.context_to_thread_executor.pop(context, None):
                    thread.submit(connections.close_all)
                    thread.shutdown(wait=False)

    def step(call: Call) -> Awaitable[None]:
        return isolated(call) if "django.db" in sys.modules else inner(call)

    return step
