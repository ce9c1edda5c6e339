"""Starting background tasks and threads, waiting for them and ending them."""

import asyncio
import contextlib
import contextvars
import functools
import queue  # Not its names: gevent may replace them after this import.
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ParamSpec, TypeAlias, TypeVar

T = TypeVar("T")
Work: TypeAlias = Callable[[], Callable[[], object]]
P = ParamSpec("P")


def spawn(
    coroutine: Coroutine[Any, Any, T], context: contextvars.Context | None = None
) -> asyncio.Task[T]:
    """Start a task of unibus's own. It begins once the caller has yielded to the loop.

    The loop's task factory is the application's, and is left out: an eager one would begin the
    task in the middle of its caller. Without `context` the task inherits no span or other state.
    """
    return asyncio.Task(coroutine, context=contextvars.Context() if context is None else context)


class Tasks(set[asyncio.Task[Any]]):
    """Tasks that have yet to end. The loop alone would not keep them from being collected."""

    def spawn(
        self, coroutine: Coroutine[Any, Any, T], context: contextvars.Context | None = None
    ) -> asyncio.Task[T]:
        self.add(task := spawn(coroutine, context))
        task.add_done_callback(self.discard)
        return task


async def cancel_and_wait(tasks: Iterable[asyncio.Task[Any] | None], timeout: float = 5.0) -> None:
    """Cancel tasks and wait for them. One that refuses to end is left after `timeout`."""
    pending = [task for task in tasks if task is not None and not task.done()]
    for task in pending:
        task.cancel()
    if pending:
        await asyncio.wait(pending, timeout=timeout)


async def wait_for(event: asyncio.Event, timeout: float | None) -> bool:
    """Wait for an event, and say whether it came in time."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await event.wait()
    return event.is_set()


async def gather_or_cancel(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run coroutines at once. The first error cancels the rest, and is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        first = errors.exceptions[0]
    else:
        return [task.result() for task in tasks]
    raise first


async def gather_all(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Run calls at once, let every one of them end, and then raise the first error."""
    pending = list(calls)
    if len(pending) == 1:
        return [await pending[0]]
    results: list[T] = []
    for result in await asyncio.gather(*pending, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results


async def uninterrupted(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a clean-up to its end. A cancellation that comes meanwhile is raised afterwards.

    The clean-up must have deadlines of its own.
    """
    task, cancelled = spawn(coroutine, contextvars.copy_context()), None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancelled = error
    try:
        return task.result()
    finally:
        if cancelled is not None:
            raise cancelled


class DaemonExecutor(ThreadPoolExecutor):
    """An executor of daemon threads, which start as they are needed and end after `idle` seconds.

    The standard one joins its threads at exit, so one stuck call keeps a process alive. It also
    refuses work once the main thread has ended, when other threads may still be publishing. This
    is a subclass only because an event loop takes no other type as its default executor.
    """

    def __init__(self, name: str, limit: int | None = None, idle: float | None = None) -> None:
        super().__init__()
        self._name, self._limit, self._idle = name, limit, idle
        self._calls: queue.SimpleQueue[Work | None] = queue.SimpleQueue()
        self._workers: list[threading.Thread] = []
        self._lock = threading.RLock()
        self._closed = False
        # No counter, whose lock the threads would queue for, switching at every call.
        self._unfinished: list[None] = []

    @property
    def busy(self) -> int:
        """Calls that are running or waiting."""
        return len(self._unfinished)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()

        def work() -> Callable[[], object]:
            if not future.set_running_or_notify_cancel():
                return lambda: None
            try:
                return functools.partial(future.set_result, fn(*args, **kwargs))
            except BaseException as error:
                return functools.partial(future.set_exception, error)

        self.start(work)
        return future

    def start(self, work: Work) -> None:
        """Run `work`, which must not raise, and then what it returns, which tells of its result."""
        with self._lock:
            if self._closed:
                raise RuntimeError(f'The threads of "{self._name}" have been shut down.')
            if self.busy >= len(self._workers) != self._limit:
                thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                thread.start()
                self._workers.append(thread)
            self._unfinished.append(None)
            self._calls.put(work)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuse further calls, and let each thread end after those that have been submitted."""
        with self._lock:
            self._closed = True
            self._calls.put(None)
            workers = list(self._workers)
        if wait:
            for thread in workers:
                thread.join()

    def _serve(self) -> None:
        while (work := self._next()) is not None:
            report = work()
            # First, so that whoever hears of the result finds this thread free.
            self._unfinished.pop()
            report()
            del work, report

    def _next(self) -> Work | None:
        while True:
            try:
                if (work := self._calls.get(timeout=self._idle)) is None:
                    self._calls.put(None)  # For the next thread.
                return work
            except queue.Empty:
                with self._lock:
                    # After a shutdown it stays listed, for a later one that waits.
                    if self.busy < len(self._workers) and not self._closed:
                        self._workers.remove(threading.current_thread())
                        return None
