"""An event loop on a thread of its own, for a test that is not async."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def in_background(
    block: contextlib.AbstractAsyncContextManager[object],
) -> Iterator[asyncio.AbstractEventLoop]:
    """Stay in an async block. One task enters and leaves it, as a task group inside it needs."""
    entered = concurrent.futures.Future[asyncio.AbstractEventLoop]()
    leave, left = concurrent.futures.Future[None](), concurrent.futures.Future[None]()

    async def stay() -> None:
        async with block:
            entered.set_result(asyncio.get_running_loop())
            await asyncio.wrap_future(leave)

    def run() -> None:
        try:
            asyncio.run(stay())
        except BaseException as error:
            (left if entered.done() else entered).set_exception(error)
        else:
            left.set_result(None)

    context = contextvars.copy_context()
    thread = threading.Thread(None, context.run, "unibus test", [run], daemon=True)
    thread.start()
    try:
        yield entered.result()
    finally:
        if not leave.cancelled():
            leave.set_result(None)
        thread.join()
        if left.done():
            left.result()
