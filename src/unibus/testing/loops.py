"""A bus under test, which unlike any other may be used from several event loops.

Its handlers run on the test's loop. A web framework's test client runs the application on a loop of
its own, and blocks the test's thread while it does. So another loop gets a connection of its own,
and never waits for the test's loop.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from unibus._api.subscription import Subscription
from unibus._engine.runtime import Runtime
from unibus._engine.shared_runtime import SharedRuntime
from unibus._engine.steps.injection import Injector
from unibus.bus import Bus, engine_of
from unibus.errors import ConfigError
from unibus.testing.traffic import Traffic

T = TypeVar("T")


async def on_loop(loop: asyncio.AbstractEventLoop, call: Coroutine[Any, Any, T]) -> T:
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(call, loop))


class RuntimePerLoop(SharedRuntime):
    """Is itself the test's loop's, and keeps one more for each other loop."""

    def __init__(self) -> None:
        super().__init__()
        self.home = asyncio.get_running_loop()
        self._guests: dict[asyncio.AbstractEventLoop, SharedRuntime] = {}

    def guest(self) -> SharedRuntime | None:
        loop = asyncio.get_running_loop()
        return None if loop is self.home else self._guests.setdefault(loop, SharedRuntime())

    async def enter(self, connect: Callable[[], Awaitable[Runtime]]) -> None:
        await SharedRuntime.enter(self.guest() or self, connect)

    async def exit(self) -> None:
        await SharedRuntime.exit(self.guest() or self)

    def current(self) -> Runtime:
        return SharedRuntime.current(self.guest() or self)


class BusUnderTest:
    """Runs a bus for a test, and stands in when the application asks to run it too."""

    def __init__(self, bus: Bus, traffic: Traffic) -> None:
        self.runtimes = RuntimePerLoop()
        self._bus, self._engine, self._traffic = bus, engine_of(bus), traffic
        self._own: list[Subscription] = []
        self._injector: Injector
        self._joined = threading.Lock()
        self._turn = asyncio.Lock()
        self._added = contextlib.AsyncExitStack()
        self._changes: list[concurrent.futures.Future[None]] = []

    @contextlib.asynccontextmanager
    async def started(self, groups: Iterable[str] | None) -> AsyncIterator[None]:
        engine = self._engine
        self._own = engine.registry.select(groups)
        async with engine.started(self._bus, self._own) as self._injector, self._added:
            engine.test = self
            try:
                yield
            finally:
                engine.test = None
                await self.settle()

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[None]:
        """Open the bus for one call from another loop, which may end with that call."""
        async with self._bus if self.runtimes.guest() else contextlib.nullcontext():
            yield

    @contextlib.asynccontextmanager
    async def joined(self, subscriptions: list[Subscription]) -> AsyncIterator[None]:
        """The application's own `running()`. It adds only the handlers that the test left out."""
        if not self._joined.acquire(blocking=False):
            raise ConfigError("This bus is running already.")
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self._joined.release)
            await stack.enter_async_context(self.opened())
            if added := [s for s in subscriptions if not any(s is own for own in self._own)]:
                # Now, since the application may publish before the test's loop gets a turn.
                self._traffic.running.update((s.topic_name, s.group or "") for s in added)
                stack.push_async_callback(self._change_to, [])
                await self._change_to(added)
            yield

    async def settle(self) -> None:
        """Wait for the handlers that the application has asked for to start or stop."""
        while self._changes:
            await asyncio.wrap_future(self._changes.pop(0))

    async def _change_to(self, added: list[Subscription]) -> None:
        if self._engine.test is self:
            home = self.runtimes.home
            self._changes.append(asyncio.run_coroutine_threadsafe(self._run_only(added), home))
            if not self.runtimes.guest():
                await self.settle()

    async def _run_only(self, added: list[Subscription]) -> None:
        engine = self._engine
        async with self._turn:
            await self._added.aclose()
            await self._injector.prepare(h.needs for each in added for h in each.handlers)
            runtime = engine.runtime()
            subscribers = await runtime.start(added, engine.registry.topics, self._injector)
            self._added.push_async_callback(runtime.stop, subscribers, engine.settings.grace)
