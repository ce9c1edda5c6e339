"""Running a command's coroutine so that a signal lets it clean up."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import typer

from unibus import Bus
from unibus._engine.process import on_signals

T = TypeVar("T")

INTERRUPTED = 130


def run_async(work: Coroutine[Any, Any, T]) -> T:
    """Run to the end. SIGINT and SIGTERM cancel the work, and end the command once it has left."""

    async def main() -> T:
        task = asyncio.ensure_future(work)

        def cancel() -> None:
            task.cancel()

        with on_signals(cancel):
            return await task

    try:
        return asyncio.run(main())
    except asyncio.CancelledError:
        raise typer.Exit(INTERRUPTED) from None


def run_open(bus: Bus, work: Callable[[], Awaitable[T]]) -> T:
    """As `run_async`, with the bus open meanwhile."""

    async def main() -> T:
        async with bus:
            return await work()

    return run_async(main())
