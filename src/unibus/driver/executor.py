"""Threads that neither hold a process back at exit nor stop working before it."""

from __future__ import annotations

import functools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class DaemonExecutor(ThreadPoolExecutor):
    """An executor of daemon threads, which start as they are needed.

    The standard one joins its threads at exit, so one stuck call keeps a process alive. It also
    refuses work once the main thread has ended, when other threads may still be publishing. This
    is a subclass only because an event loop takes no other type as its default executor.
    """

    def __init__(self, name: str, limit: int | None = None) -> None:
        super().__init__()
        self._name = name
        self._limit = limit
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]
        self._calls = queue.SimpleQueue()
        self._workers: list[threading.Thread] = []
        self._counting = threading.Lock()
        self.busy = 0
        """Calls that are running or waiting."""

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        with self._counting:
            if self.busy >= len(self._workers) != self._limit:
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                thread.start()
                self._workers.append(thread)
            self.busy += 1
        self._calls.put((future, functools.partial(fn, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Let each thread end after the calls that have been submitted."""
        for _ in self._workers:
            self._calls.put(None)
        if wait:
            for thread in self._workers:
                thread.join()

    def _serve(self) -> None:
        while (work := self._calls.get()) is not None:
            self._run(*work)
            del work

    def _run(self, future: Future[Any], call: Callable[[], Any]) -> None:
        report = None
        if future.set_running_or_notify_cancel():
            try:
                report = functools.partial(future.set_result, call())
            except BaseException as error:
                report = functools.partial(future.set_exception, error)
        # First, so that whoever hears of the result finds this thread free.
        with self._counting:
            self.busy -= 1
        if report is not None:
            report()
