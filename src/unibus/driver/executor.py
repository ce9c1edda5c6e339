"""Threads that neither hold a process back at exit nor stop working before it."""

import functools
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class DaemonExecutor(ThreadPoolExecutor):
    """An executor of daemon threads, which start as they are needed and end after `idle` seconds.

    The standard one joins its threads at exit, so one stuck call keeps a process alive. It also
    refuses work once the main thread has ended, when other threads may still be publishing. This
    is a subclass only because an event loop takes no other type as its default executor.
    """

    def __init__(self, name: str, limit: int | None = None, idle: float | None = None) -> None:
        super().__init__()
        self._name = name
        self._limit = limit
        self._idle = idle
        self._calls: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._workers: list[threading.Thread] = []
        self._changed = threading.Condition()
        self._closed = False
        self.busy = 0
        """Calls that are running or waiting."""

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        with self._changed:
            if self._closed:
                raise RuntimeError(f'The threads of "{self._name}" have been shut down.')
            if self.busy >= len(self._workers) != self._limit:
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                thread.start()
                self._workers.append(thread)
            self.busy += 1
            self._calls.append((future, functools.partial(fn, *args, **kwargs)))
            self._changed.notify()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuse further calls, and let each thread end after those that have been submitted."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            workers = list(self._workers)
        if wait:
            for thread in workers:
                thread.join()

    def _serve(self) -> None:
        while (work := self._next()) is not None:
            self._run(*work)
            del work

    def _next(self) -> tuple[Future[Any], Callable[[], Any]] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._calls or self._closed, self._idle)
            if self._calls:
                return self._calls.popleft()
            # After a shutdown it stays listed, for a later one that waits.
            if not self._closed:
                self._workers.remove(threading.current_thread())
            return None

    def _run(self, future: Future[Any], call: Callable[[], Any]) -> None:
        report = None
        if future.set_running_or_notify_cancel():
            try:
                report = functools.partial(future.set_result, call())
            except BaseException as error:
                report = functools.partial(future.set_exception, error)
        # First, so that whoever hears of the result finds this thread free.
        with self._changed:
            self.busy -= 1
        if report is not None:
            report()
