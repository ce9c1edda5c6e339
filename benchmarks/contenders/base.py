"""What a trial needs of a contender."""

import asyncio
import contextlib
import secrets
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any

from benchmarks.work import IN_FLIGHT, Order

Handler = Callable[[Order], None]


def pause() -> Awaitable[None]:
    """What every async contender's handler awaits once, as a real one awaits its database."""
    return asyncio.sleep(0)


class Contender(ABC):
    """One durable topic with one group, under a name of its own."""

    def __init__(self, url: str, tracer_provider: Any = None, model: type[Order] = Order) -> None:
        self.model = model
        self.url = url
        self.tracer_provider = tracer_provider
        self.name = f"bench-{secrets.token_hex(5)}"

    @abstractmethod
    async def open(self) -> None:
        """Connect, and declare the topic and the group."""

    @abstractmethod
    async def close(self) -> None:
        """Delete what was declared, and disconnect."""

    @abstractmethod
    async def publish(self, order: Order) -> None:
        """Return once the broker has confirmed."""

    async def publish_all(self, orders: Iterable[Order]) -> None:
        """Keep IN_FLIGHT publishes under way."""
        remaining = iter(orders)

        async def publisher() -> None:
            for order in remaining:
                await self.publish(order)

        await asyncio.gather(*(publisher() for _ in range(IN_FLIGHT)))

    @abstractmethod
    def consuming(self, handle: Handler, *, prompt: bool) -> AbstractAsyncContextManager[object]:
        """Validate, handle and then acknowledge each message, until the block ends.

        `prompt` asks for the settings with the least latency, where those differ.
        """

    @abstractmethod
    async def backlog(self) -> int:
        """How many messages the broker still owes the group. No consumer is running."""


@contextlib.asynccontextmanager
async def in_background(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        # A client may swallow a cancellation that meets an answer.
        while not task.done():
            task.cancel()
            await asyncio.wait([task], timeout=0.1)
        if not task.cancelled():
            task.result()


@contextlib.asynccontextmanager
async def in_thread(work: Callable[[threading.Event], None]) -> AsyncIterator[None]:
    """Run a blocking loop, which must return once its event is set."""
    stop = threading.Event()
    task = asyncio.create_task(asyncio.to_thread(work, stop))
    try:
        yield
    finally:
        stop.set()
        await task
