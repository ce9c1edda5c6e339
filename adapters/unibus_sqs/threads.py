"""Threads for boto3's blocking calls.

The standard executor joins its threads at exit, which would hold a process for a whole long poll.
"""

from __future__ import annotations

import asyncio
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from unibus.driver import Disconnected

T = TypeVar("T")

IDLE_SECONDS = 60
THREAD_NAME = "unibus-sqs"


class Threads:
    """Daemon threads, as many as there are calls at once, so that no ack waits behind a poll."""

    def __init__(self, on_drained: Callable[[], None]) -> None:
        self.closed = False
        self._on_drained = on_drained
        self._lock = threading.Lock()
        self._idle: list[queue.SimpleQueue[Callable[[], None] | None]] = []
        self._count = 0
        self._waiting: set[asyncio.Future[Any]] = set()

    def run(self, function: Callable[[], T]) -> asyncio.Future[T]:
        """Start a call, also after `close`. Cancelling the future leaves the call running."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._waiting.add(future)

        def job() -> None:
            outcome: tuple[T | None, Exception | None]
            try:
                outcome = function(), None
            except Exception as error:
                outcome = None, error
            with suppress(RuntimeError):  # The loop has closed.
                future.get_loop().call_soon_threadsafe(self._settle, future, *outcome)

        with self._lock:
            if self._idle:
                self._idle.pop().put(job)
                return future
            self._count += 1
        inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        inbox.put(job)
        threading.Thread(target=self._work, args=(inbox,), name=THREAD_NAME, daemon=True).start()
        return future

    def close(self) -> None:
        """Fail the calls in progress. Each thread ends when its request does."""
        with self._lock:
            self.closed = True
            while self._idle:
                self._idle.pop().put(None)
            if not self._count:
                self._on_drained()
        for future in list(self._waiting):
            self._settle(future, None, Disconnected("The connection to AWS was closed."))

    def _settle(self, future: asyncio.Future[Any], result: Any, error: Exception | None) -> None:
        self._waiting.discard(future)
        if future.done():
            return
        if error is None:
            future.set_result(result)
        else:
            future.set_exception(error)

    def _work(self, inbox: queue.SimpleQueue[Callable[[], None] | None]) -> None:
        while job := self._next(inbox):
            job()
            del job
            with self._lock:
                if self.closed:
                    break
                self._idle.append(inbox)
        with self._lock:
            self._count -= 1
            if self.closed and not self._count:
                self._on_drained()

    def _next(
        self, inbox: queue.SimpleQueue[Callable[[], None] | None]
    ) -> Callable[[], None] | None:
        try:
            return inbox.get(timeout=IDLE_SECONDS)
        except queue.Empty:
            with self._lock:
                if inbox not in self._idle:
                    return inbox.get()
                self._idle.remove(inbox)
                return None
