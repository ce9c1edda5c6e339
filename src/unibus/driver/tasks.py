"""Starting background tasks, waiting for them and ending them."""

import asyncio
import contextlib
import contextvars
from collections.abc import Awaitable, Coroutine, Iterable
from typing import Any, TypeVar

T = TypeVar("T")


def spawn(
    coroutine: Coroutine[Any, Any, T], context: contextvars.Context | None = None
) -> asyncio.Task[T]:
    """Start a task of unibus's own. It begins once the caller has yielded to the loop.

    The loop's task factory is the application's, and is left out: an eager one would begin the
    task in the middle of its caller. Without `context` the task inherits no span or other state.
    """
    return asyncio.Task(coroutine, context=contextvars.Context() if context is None else context)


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
