"""Running as a worker process, until a signal."""

import asyncio
import contextlib
import importlib
import os
import signal
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any

from unibus._util.logs import enable_logs, log
from unibus.driver.tasks import DaemonExecutor, cancel_and_wait

_SIGNALS = [s for s in signal.Signals if s.name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGBREAK")]
_replaced: dict[object, dict[signal.Signals, Any]] = {}
"""For each `on_signals` block that is open, the handlers from before it."""
_forking = threading.local()


def run_until_signalled(
    running: Callable[[], AbstractAsyncContextManager[object]],
    until: Callable[[], Awaitable[object]] | None = None,
) -> None:
    """Stay inside `running()` until a signal to stop, or until `until()` returns.

    The first signal leaves the block in the ordinary way. Another, or one that comes before the
    block has been entered, cancels whatever is being waited for. Uses uvloop if it is installed.
    """
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        raise RuntimeError(
            "bus.run() starts an event loop, and one is running already. In async code and in "
            'notebooks, use "async with bus.running():".'
        )
    enable_logs()

    async def main() -> None:
        task, stop = asyncio.current_task(), asyncio.Event()
        assert task is not None
        entered = leaving = hurry = False

        def on_signal() -> None:
            nonlocal hurry
            if entered and not stop.is_set():
                log.info("Stopping. Running handlers may finish; another signal cancels them.")
                stop.set()
            elif entered and not leaving:
                hurry = True  # A cancellation now would only begin the drain that it is to end.
            else:
                task.cancel()

        with on_signals(on_signal), contextlib.suppress(asyncio.CancelledError):
            async with running():
                entered = True
                enable_logs()  # Start-up code may have configured logging too.
                waits = [asyncio.ensure_future(wait()) for wait in (stop.wait, until) if wait]
                done, pending = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
                for wait in pending:
                    wait.cancel()
                await asyncio.gather(*pending, return_exceptions=True)
                leaving = True
                if hurry:
                    task.cancel()
                done.pop().result()

    try:
        loop = importlib.import_module("uvloop").new_event_loop()
    except ImportError:
        loop = asyncio.new_event_loop()
    # `asyncio.run` would wait without limit for a handler that ignores cancellation, and for a
    # call that a cancelled handler left in `asyncio.to_thread`.
    executor = DaemonExecutor("asyncio", limit=min(32, (os.cpu_count() or 1) + 4))
    loop.set_default_executor(executor)
    try:
        loop.run_until_complete(main())
    finally:
        loop.run_until_complete(cancel_and_wait(asyncio.all_tasks(loop), timeout=1.0))
        loop.run_until_complete(loop.shutdown_asyncgens())
        executor.shutdown(wait=False)
        loop.close()


@contextlib.contextmanager
def on_signals(callback: Callable[[], object]) -> Iterator[None]:
    """Within the block, signals to stop call `callback`: in this process, and in no child."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    loop, signalled = asyncio.get_running_loop(), False

    def on_signal(number: signal.Signals) -> None:
        nonlocal signalled
        # A closing terminal sends SIGHUP twice, and systemd may send it after SIGTERM.
        if not (signalled and number.name == "SIGHUP"):
            signalled = True
            callback()

    with contextlib.ExitStack() as stack:
        # A handler that was installed from C reads as None, and cannot be put back.
        before = {number: signal.getsignal(number) or signal.SIG_DFL for number in _SIGNALS}
        # Under nohup it stays ignored, and an application's own handler of it stays too.
        before = {n: h for n, h in before.items() if n.name != "SIGHUP" or h == signal.SIG_DFL}
        _replaced[stack] = before
        stack.callback(_replaced.pop, stack, None)
        for number in before:
            stack.callback(signal.signal, number, before[number])
            try:
                loop.add_signal_handler(number, on_signal, number)
                stack.callback(loop.remove_signal_handler, number)
            except RuntimeError:  # Windows
                signal.signal(
                    number, lambda n, _: loop.call_soon_threadsafe(on_signal, signal.Signals(n))
                )
        yield


# A forked child inherits the loop's handlers, which only write the signal's number to a socket
# that the parent reads. So the child would ignore `terminate()`, and the worker would obey it.
# Signals wait from before the fork, since one can arrive before the child has run a single line.


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS) if _replaced else None


def _after_fork() -> None:
    if (mask := getattr(_forking, "mask", None)) is not None:
        _forking.mask = None
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _after_fork_in_child() -> None:
    if _replaced:
        signal.set_wakeup_fd(-1)
        for number, handler in next(iter(_replaced.values())).items():
            signal.signal(number, handler)
        _replaced.clear()
    _after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
