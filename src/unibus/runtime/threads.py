"""Threads for plain handlers."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

Result: TypeAlias = tuple[Any, BaseException | None]
_Work: TypeAlias = tuple[asyncio.Future[Result], contextvars.Context, Callable[[Any], Any], Any]


class Threads:
    """A pool that grows on demand; the consumer's concurrency bounds it.

    The standard executor joins its threads at exit, so one stuck handler would keep a worker
    alive past its grace period. These are daemon threads.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._work: queue.SimpleQueue[_Work | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._busy = 0

    def submit(self, function: Callable[[Any], Any], argument: Any) -> asyncio.Future[Result]:
        """Call a function in the caller's context. The future gives its result and exception."""
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        if self._busy == len(self._threads):
            thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
            thread.start()
            self._threads.append(thread)
        self._busy += 1
        self._work.put((future, contextvars.copy_context(), function, argument))
        return future

    def close(self) -> None:
        """Let each thread end once it is idle."""
        for _ in self._threads:
            self._work.put(None)
        if not self._busy:
            for thread in self._threads:
                thread.join()

    def _serve(self) -> None:
        while (work := self._work.get()) is not None:
            self._run(*work)
            del work

    def _run(
        self,
        future: asyncio.Future[Result],
        context: contextvars.Context,
        function: Callable[[Any], Any],
        argument: Any,
    ) -> None:
        result: Result
        try:
            result = context.run(function, argument), None
        except BaseException as error:
            result = None, error
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            future.get_loop().call_soon_threadsafe(self._finish, future, result)

    def _finish(self, future: asyncio.Future[Result], result: Result) -> None:
        self._busy -= 1
        future.set_result(result)
