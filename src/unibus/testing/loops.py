"""A bus under test, which unlike any other may be used from several event loops.

Its handlers run on the test's loop. A web framework's test client runs the application on a loop of
its own, and blocks the test's thread while it does. So another loop gets a connection of its own,
and never waits for the test's loop.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import copy
import threading
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from unibus._api.subscription import Subscription
from unibus._engine.connection.backend import Backend
from unibus._engine.engine import Engine, Opened
from unibus._engine.steps.injection import Injector
from unibus.driver import ConfigError, DaemonExecutor
from unibus.settings import Settings
from unibus.testing.traffic import Traffic

T = TypeVar("T")


async def on_loop(loop: asyncio.AbstractEventLoop, call: Coroutine[Any, Any, T]) -> T:
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, loop))


class EngineUnderTest(Engine):
    """Takes the place of a bus's engine. It is itself the test's loop's, and runs the handlers."""

    def __init__(
        self,
        own: Engine,
        settings: Settings,
        backend: Backend,
        subscriptions: list[Subscription],
        traffic: Traffic,
    ) -> None:
        vars(self).update(vars(own.twin()))
        self.settings, self.backend, self.registry = settings, backend, copy.copy(own.registry)
        self.registry.subscriptions = subscriptions
        self.real, self._traffic = own, traffic
        self._home = asyncio.get_running_loop()
        self._guests: dict[asyncio.AbstractEventLoop, Engine] = {}
        self._own: list[Subscription] | None = None
        """What the test itself runs, while it does."""
        self._injector: Injector
        self._joined = threading.Lock()
        self._changing = asyncio.Lock()
        self._added = contextlib.AsyncExitStack()
        self._changes: list[concurrent.futures.Future[None]] = []

    def _here(self) -> Engine:
        if (loop := asyncio.get_running_loop()) is self._home:
            return self
        return self._guests.get(loop) or self._guests.setdefault(loop, self.twin())

    def current(self) -> Opened:
        return Engine.current(self._here())

    async def open(self) -> None:
        await Engine.open(self._here())

    async def close(self) -> None:
        await Engine.close(self._here())

    async def publish(self, *arguments: Any, **options: Any) -> list[str]:
        async with self._opened():
            return await super().publish(*arguments, **options)

    async def request(self, *arguments: Any, **options: Any) -> Any:
        async with self._opened():
            return await super().request(*arguments, **options)

    async def cancel(self, *arguments: Any, **options: Any) -> None:
        async with self._opened():
            await super().cancel(*arguments, **options)

    @contextlib.asynccontextmanager
    async def _opened(self) -> AsyncIterator[None]:
        """Open the bus for one call from another loop, which may end with that call."""
        async with contextlib.AsyncExitStack() as stack:
            if self._here() is not self:
                await self.open()
                stack.push_async_callback(self.close)
            yield

    @contextlib.asynccontextmanager
    async def testing(self, bus: object, groups: Iterable[str] | None) -> AsyncIterator[None]:
        own = self.registry.select(groups)
        self.worker().keeps_time = False
        async with super().started(bus, own) as self._injector, self._added:
            self._own = own
            try:
                yield
            finally:
                self._own = None
                await self.settle()

    @contextlib.asynccontextmanager
    async def started(self, bus: object, chosen: Sequence[Subscription]) -> AsyncIterator[Injector]:
        """The application's own `running()`. It adds only the handlers that the test left out."""
        if (own := self._own) is None or not self._joined.acquire(blocking=False):
            raise ConfigError("This bus is running already.")
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self._joined.release)
            await stack.enter_async_context(self._opened())
            if added := [s for s in chosen if not any(s is each for each in own)]:
                # Now, since the application may publish before the test's loop runs again.
                self._traffic.running.update((s.topic_name, s.group or "") for s in added)
                stack.push_async_callback(self._change_to, [])
                await self._change_to(added)
            yield self._injector

    async def settle(self) -> None:
        """Wait for the handlers that the application has asked for to start or stop."""
        while self._changes:
            await asyncio.wrap_future(self._changes.pop(0))

    async def _change_to(self, added: list[Subscription]) -> None:
        if self._own is not None:
            change = asyncio.run_coroutine_threadsafe(self._run_only(added), self._home)
            self._changes.append(change)
            if self._here() is self:
                await self.settle()

    async def _run_only(self, added: list[Subscription]) -> None:
        async with self._changing:
            await self._added.aclose()
            await self._injector.prepare(h.needs for each in added for h in each.handlers)
            worker = self.worker()
            subscribers = await worker.start(added, self.registry.topics, self._injector)
            self._added.push_async_callback(worker.stop, subscribers, self.settings.grace)


@contextlib.contextmanager
def in_background(
    block: contextlib.AbstractAsyncContextManager[object],
) -> Iterator[asyncio.AbstractEventLoop]:
    """Stay in an async block. One task enters and leaves it, as a task group inside it needs."""
    entered, leave = concurrent.futures.Future[Any](), concurrent.futures.Future[None]()

    async def stay() -> None:
        async with block:
            entered.set_result(asyncio.get_running_loop())
            await asyncio.wrap_future(leave)

    with DaemonExecutor("unibus test") as thread:
        left = thread.submit(contextvars.copy_context().run, asyncio.run, stay())
        try:
            next(concurrent.futures.as_completed((entered, left)))
            if entered.done():
                yield entered.result()
        finally:
            if not leave.cancelled():
                leave.set_result(None)
            left.result()
