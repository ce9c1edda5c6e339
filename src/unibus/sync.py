"""Publishing from code that is not async."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar, Unpack

from unibus._api.message import Outgoing, PublishOptions, outgoing_items
from unibus._api.topic import Topic
from unibus._engine.engine import Engine
from unibus._util.validators import Duration, seconds
from unibus.driver.tasks import DaemonExecutor
from unibus.errors import Disconnected, NotOpen, PublishRefused, PublishUnknown

T = TypeVar("T")

_LOOK_INTERVAL = 0.5
# Every other call waits for as long as a fork does, so a slow one must not hold the fork up.
_FORK_WAIT = 3.0
_EXIT_WAIT = 30.0


class SyncBus:
    """`bus.sync`. Connects on first use, and all threads share that connection.

    It closes at exit, and also before a fork, so that a child inherits neither its sockets nor
    its thread's locks. Each process connects again when it next publishes.
    """

    def __init__(self, twin: Callable[[], Engine]) -> None:
        self._twin = twin

    def publish(
        self, topic: Topic[T] | str, payload: T | bytes, **options: Unpack[PublishOptions]
    ) -> str:
        """Like `Bus.publish`, blocking until the broker has confirmed."""
        item = Outgoing(payload, **options)  # type: ignore[arg-type]
        return self._call(lambda engine: engine.publish(topic, (item,)))[0]

    def publish_many(
        self, topic: Topic[T] | str, items: Iterable[T | Outgoing[Any] | bytes]
    ) -> list[str]:
        """Like `Bus.publish_many`."""
        # Here, because the items may come from a database cursor that belongs to this thread.
        outgoing = outgoing_items(items)
        return self._call(lambda engine: engine.publish(topic, outgoing, many=True))

    def cancel(self, topic: Topic[Any] | str, slot: str) -> None:
        """Like `Bus.cancel`."""
        self._call(lambda engine: engine.cancel(topic, slot))

    def request(
        self,
        topic: Topic[Any] | str,
        payload: Any,
        *,
        reply: Any = None,
        timeout: Duration = 30,
        **options: Any,
    ) -> Any:
        """Like `Bus.request`."""
        limit = seconds(timeout, "timeout")
        return self._call(lambda e: e.request(topic, payload, reply, limit, **options), limit)

    def close(self) -> None:
        """Wait for calls in progress, and disconnect. The next call connects again."""
        _process().close(self)

    def _call(self, call: Callable[[Engine], Awaitable[T]], timeout: float | None = None) -> T:
        if _on_bus_thread():
            raise NotOpen("Middleware that runs for bus.sync cannot call bus.sync itself.")
        process = _process()
        in_master = _in_uwsgi_master()
        earlier = threading.enumerate() if in_master else []
        with process.lock:
            if (thread := process.threads.get(self)) is None:
                thread = process.threads[self] = _BusThread(self._twin())
            future = thread.submit(call)
        try:
            return thread.result(future, timeout)
        finally:
            future.cancel()  # After Ctrl-C.
            if in_master:
                process.close(self, _FORK_WAIT)
                _join_own_threads(process, thread, besides=earlier)


class _BusThread:
    """An event loop with a bus of its own, on a thread of the operating system."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._settings = engine.settings
        self._stopping = asyncio.Event()
        self._opening: asyncio.Task[None] | None = None
        self._calls: set[asyncio.Future[Any]] = set()
        self._loop: asyncio.AbstractEventLoop
        self._failure: Exception | None = None
        # Under gevent a `Thread` is a greenlet. Its loop would count as running in every other
        # greenlet too, and Django refuses to query there.
        monkey = sys.modules.get("gevent.monkey")
        if monkey is not None and monkey.is_module_patched("threading"):
            start, lock = monkey.get_original("_thread", ["start_new_thread", "allocate_lock"])
            ready, ended = lock(), concurrent.futures.Future[None]()
            ready.acquire()
            start(self._run_beside_gevent, (ready.release, ended))
            self._join: Callable[[float | None], object] = lambda t: _wait(ended, t)
        else:
            ready = threading.Lock()
            ready.acquire()
            thread = threading.Thread(None, self._run, "unibus sync", [ready.release], daemon=True)
            thread.start()
            self._join = thread.join
        ready.acquire()
        if self._failure is not None:
            raise self._failure

    @property
    def busy(self) -> bool:
        return bool(self._calls)

    def submit(self, call: Callable[[Engine], Awaitable[T]]) -> concurrent.futures.Future[T]:
        # The task gets the caller's context, and with it the current span.
        return asyncio.run_coroutine_threadsafe(self._serve(call), self._loop)

    def result(self, future: concurrent.futures.Future[T], timeout: float | None) -> T:
        """Wait for a call. The loop keeps its deadline, so all that is watched here is the loop."""
        patience = self._settings.publish_timeout if timeout is None else timeout
        if self._opening is None or not self._opening.done():
            patience += self._settings.connect_timeout
        answers = [time.monotonic()]
        while not _wait(future, _LOOK_INTERVAL):
            if time.monotonic() - answers[-1] > patience + 2 * _LOOK_INTERVAL:
                raise PublishUnknown(
                    f"Unknown: the thread of bus.sync has been blocked for {patience:g} s, so the "
                    "message may or may not be sent. Does a publish middleware or a codec block?"
                )
            with contextlib.suppress(RuntimeError):  # The call has ended, and the loop has closed.
                self._loop.call_soon_threadsafe(lambda: answers.append(time.monotonic()))
        return future.result()

    def stop(self, timeout: float | None) -> None:
        """Disconnect after the calls in progress. That goes on if `timeout` is too short for it."""
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._join(timeout)

    def _run(self, ready: Callable[[], None]) -> None:
        try:
            # Here, because gevent ties a socket to the thread that makes it.
            self._loop = asyncio.new_event_loop()
        except Exception as error:
            self._failure = error
            return
        finally:
            ready()
        executor = DaemonExecutor("unibus sync executor", limit=8)
        self._loop.set_default_executor(executor)
        _loops.add(self._loop)
        try:
            self._loop.run_until_complete(self._close_when_stopped())
        finally:
            executor.shutdown(wait=not executor.busy)
            self._loop.close()

    def _run_beside_gevent(
        self, ready: Callable[[], None], ended: concurrent.futures.Future[None]
    ) -> None:
        try:
            self._run(ready)
        finally:
            ended.set_result(None)
            sys.modules["gevent"].get_hub().destroy()

    async def _serve(self, call: Callable[[Engine], Awaitable[T]]) -> T:
        task = asyncio.current_task()
        assert task is not None
        self._calls.add(task)
        try:
            # Callers share one attempt to connect, and the first after its failure makes the next.
            if self._opening is None or (self._opening.done() and self._opening.exception()):
                self._opening = self._loop.create_task(self._engine.open())
            try:
                await asyncio.shield(self._opening)
            except Disconnected as error:
                raise PublishRefused(f"Refused: nothing was sent. {error}") from error
            return await call(self._engine)
        finally:
            self._calls.discard(task)

    async def _close_when_stopped(self) -> None:
        await self._stopping.wait()
        await asyncio.sleep(0)  # A call that was submitted just before has yet to start.
        if self._opening is not None:
            await asyncio.wait([self._opening, *self._calls])
            if self._opening.exception() is None:
                await self._engine.close()


class _Process:
    """The connections of one process."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.threads: dict[SyncBus, _BusThread] = {}

    def close(self, bus: SyncBus, timeout: float | None = None) -> None:
        with self.lock:
            thread = self.threads.pop(bus, None)
        if thread is not None:
            thread.stop(timeout)

    def close_all(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for bus in list(self.threads):
            self.close(bus, max(0.0, deadline - time.monotonic()))


# By process id, since a fork from C runs no hook. A child leaves its parent's entry alone:
# collecting it could close connections that the parent still uses.
_processes: dict[int, _Process] = {}
_inherited: list[_Process] = []
_loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()


def _process() -> _Process:
    pid = os.getpid()
    return _processes.get(pid) or _processes.setdefault(pid, _Process())


def _wait(future: concurrent.futures.Future[Any], timeout: float | None) -> bool:
    with contextlib.suppress(TimeoutError):
        future.exception(timeout)
    return future.done()


def _in_uwsgi_master() -> bool:
    uwsgi: Any = sys.modules.get("uwsgi")
    if not hasattr(uwsgi, "worker_id"):
        return False
    # Mules and spoolers are worker 0 too. Without --master, the first process forks the others.
    return uwsgi.worker_id() == 0 and uwsgi.masterpid() in (0, os.getpid())


def _join_own_threads(process: _Process, used: _BusThread, besides: list[threading.Thread]) -> None:
    """Wait for the threads that a call started.

    uWSGI's master forks from C, and gives no notice of it. A thread that was waiting for the GIL
    at that moment would leave the child's interpreter deadlocked.
    """
    deadline = time.monotonic() + _EXIT_WAIT
    # Not for another thread's call, which may be a long one.
    while not (used.busy or process.threads) and time.monotonic() < deadline:
        new = (each for each in threading.enumerate() if each not in besides and each.is_alive())
        straggler = next((each for each in new if each.name.startswith("unibus")), None)
        if straggler is None:
            return
        straggler.join(_LOOK_INTERVAL)


def _on_bus_thread() -> bool:
    try:
        return asyncio.get_running_loop() in _loops
    except RuntimeError:
        return False


def _before_fork() -> None:
    # A client library that starts a helper process from the bus's own thread runs no bus in it.
    if not _on_bus_thread():
        _process().lock.acquire()
        _process().close_all(_FORK_WAIT)


def _after_fork_in_parent() -> None:
    if not _on_bus_thread():
        _process().lock.release()


def _after_fork_in_child() -> None:
    # An ancestor may end, and its id be given to a process that descends from this one.
    _inherited.extend(_processes.values())
    _processes.clear()


atexit.register(lambda: _process().close_all(_EXIT_WAIT))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )
