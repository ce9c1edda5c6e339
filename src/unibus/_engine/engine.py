"""What is behind a `Bus`: its settings, its subscriptions and, while it is open, its runtime."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import os
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, cast

from unibus._api.message import Outgoing, identified
from unibus._api.middleware import Middleware, add_headers, overriding, publish_through
from unibus._api.status import Health
from unibus._api.subscription import Subscription
from unibus._api.topic import Topic, encodes_async, spec_of
from unibus._codec import wire
from unibus._engine.connection.backend import Backend
from unibus._engine.consume.worker import Worker
from unibus._engine.control.strays import log_strays
from unibus._engine.lifespan import LifespanTask
from unibus._engine.listening import Listener
from unibus._engine.publish.envelopes import (
    cancellation,
    to_envelope,
    to_envelopes,
    to_envelopes_async,
)
from unibus._engine.registry import Registry, check_subscription
from unibus._engine.requests import Requests
from unibus._engine.runtime import Runtime
from unibus._engine.steps.injection import Injector
from unibus._stores.dedup import store_url
from unibus._telemetry import Providers, Telemetry
from unibus._util.logs import log
from unibus.driver import Clock, cancel_and_wait, gather_or_cancel, spawn, uninterrupted
from unibus.errors import ConfigError, NotOpen
from unibus.settings import Settings, check_default_url, load_settings

Lifespan: TypeAlias = Callable[[Any], contextlib.AbstractAsyncContextManager[object]]


engines: weakref.WeakSet[Engine] = weakref.WeakSet()
"""Those of every bus, so that the pytest plugin can undo a test's dependency overrides."""


@dataclass
class Opened:
    runtime: Runtime
    worker: Worker
    requests: Requests
    running: bool = False
    lifespan: LifespanTask[Injector] = field(init=False, repr=False)
    """While it is running."""


_inherited: list[Opened] = []
"""From before a fork. Collecting one could close sockets that the parent still uses."""


def _checked_lifespan(lifespan: Any) -> Lifespan | None:
    if inspect.isasyncgenfunction(lifespan):
        return contextlib.asynccontextmanager(lifespan)
    is_manager = isinstance(lifespan, contextlib.AbstractAsyncContextManager)
    if lifespan is not None and (
        is_manager
        or not callable(lifespan)
        or inspect.iscoroutinefunction(lifespan)
        or inspect.isgeneratorfunction(inspect.unwrap(lifespan))
    ):
        raise ConfigError(
            "lifespan must be a function of the bus that gives an async context manager. Write an "
            "async def that yields once, and pass it without calling it."
        )
    return cast(Lifespan | None, lifespan)


def choose_backend(settings: Settings, clock: Clock) -> Backend:
    """Check the URLs and the options. Imports no client library."""
    if len(settings.urls) == 1:
        return Backend.choose(settings, clock)
    from unibus._engine.multi.transport import MultiBackend

    return MultiBackend.compose(settings, clock)


class Engine:
    """The library's own modules reach it through `unibus.bus.engine_of`."""

    def __init__(
        self,
        arguments: Mapping[str, Any],
        middleware: Sequence[Middleware],
        lifespan: object,
        providers: Providers,
    ) -> None:
        self.arguments: dict[str, Any] = {}
        """The settings that were passed, as opposed to those from variables or a file."""
        self.reconfigure(**arguments)
        self.middleware = tuple(middleware)
        self.lifespan = _checked_lifespan(lifespan)
        self.overrides: dict[Callable[..., Any], Callable[..., Any]] = {}
        self.providers = providers
        engines.add(self)
        self.registry = Registry()
        self.lists_groups = True
        """False where no task may run between calls, as in AWS Lambda."""
        self._publish_middleware = overriding(middleware, "publish")
        self._header_middleware = overriding(middleware, "publish_headers")
        self._reset()

    def _reset(self) -> None:
        self._open: Opened | None = None
        self._users = 0
        self._lock: tuple[int, asyncio.AbstractEventLoop, asyncio.Lock] | None = None

    def reconfigure(self, **arguments: Any) -> None:
        """Override settings of a bus that is not open. None leaves one as it is."""
        merged = self.arguments | {n: v for n, v in arguments.items() if v is not None}
        settings = load_settings(merged)
        self.backend = choose_backend(settings, Clock())
        if settings.store:
            store_url(settings, "")
        self.arguments, self.settings = merged, settings

    def is_running(self) -> bool:
        return self._open is not None and self._open.running

    def is_open(self) -> bool:
        return self._open is not None

    def twin(self) -> Engine:
        """This engine, with a connection of its own."""
        twin = Engine.__new__(Engine)
        vars(twin).update(vars(self))
        twin._reset()
        return twin

    def telemetry(self) -> Telemetry:
        return Telemetry(self.backend.service, self.settings.namespace, self.providers)

    def check_support(self) -> None:
        """Raise `Unsupported` for the first thing that the backend cannot do."""
        retention = self.settings.dead_letter_retention or 0
        self.backend.require_retention("The setting dead_letter_retention", retention)
        for topic in self.registry.topics.values():
            self.backend.require_topic(spec_of(topic))
        for each in self.registry.subscriptions:
            check_subscription(self.backend, each)
        for each in self.registry.subscriptions:
            if each.dedup is not None:
                store_url(self.settings, f"Dedup in {each.label}", each.dedup)

    # Opening and running

    def runtime(self) -> Runtime:
        return self.current().runtime

    def worker(self) -> Worker:
        return self.current().worker

    def current(self) -> Opened:
        """Raises `NotOpen` unless the bus is open in this process and this event loop."""
        if (current := self._open) is None:
            raise NotOpen('The bus is not open. Use it inside "async with bus:", or use bus.sync.')
        if current.runtime.pid != os.getpid():
            where = "process, before a fork"
        elif current.runtime.loop is not asyncio.get_running_loop():
            where = "event loop"
        else:
            return current
        raise NotOpen(f"The bus was opened in another {where}. From here, use bus.sync.")

    async def open(self) -> None:
        """Counted, so that blocks can nest and repeat."""
        async with self._locked():
            self._open = self._open or await self._connect()
            self._users += 1

    async def close(self) -> None:
        await uninterrupted(self._close())

    async def _close(self) -> None:
        async with self._locked():
            self._users = max(0, self._users - 1)
            if not self._users and (closing := self._open) is not None:
                self._open = None
                try:
                    await closing.requests.close()
                finally:
                    await closing.runtime.close()

    def _locked(self) -> asyncio.Lock:
        """The lock on opening and closing, which like a runtime belongs to one event loop."""
        pid, loop = os.getpid(), asyncio.get_running_loop()
        if self._lock is None or self._lock[:2] != (pid, loop):
            if (stale := self._open) is not None:
                if stale.runtime.pid == pid and not stale.runtime.loop.is_closed():
                    raise NotOpen("This bus is open in another event loop.")
                _inherited.append(stale)
            self._open, self._users, self._lock = None, 0, (pid, loop, asyncio.Lock())
        return self._lock[2]

    @contextlib.asynccontextmanager
    async def started(
        self, bus: object, subscriptions: Sequence[Subscription]
    ) -> AsyncIterator[Injector]:
        async with self.application(bus, subscriptions) as injector:
            current, registry = self.current(), self.registry
            subscribers = await current.worker.start(subscriptions, registry.topics, injector)
            looking = spawn(log_strays(current.runtime, registry.subscriptions))
            try:
                yield injector
            finally:
                current.lifespan.stopping = True
                try:
                    await current.worker.stop(subscribers, self.settings.grace)
                finally:
                    await cancel_and_wait([looking])

    @contextlib.asynccontextmanager
    async def application(
        self, bus: object, subscriptions: Sequence[Subscription]
    ) -> AsyncIterator[Injector]:
        """All that handlers need around them: an open bus, the lifespan and the dependencies."""
        async with contextlib.AsyncExitStack() as stack:
            await self.open()
            stack.push_async_callback(self.close)
            current = self.current()
            if current.running:
                raise ConfigError("This bus is running already.")
            current.running = True
            stack.callback(setattr, current, "running", False)
            # Handlers may have been registered since an outer block opened the bus.
            self.check_support()
            await current.runtime.declare(self.registry.subscriptions, self.registry.topics)
            current.lifespan = LifespanTask(self._prepared(bus, subscriptions))
            yield await stack.enter_async_context(current.lifespan)

    @contextlib.asynccontextmanager
    async def _prepared(
        self, bus: object, subscriptions: Sequence[Subscription]
    ) -> AsyncIterator[Injector]:
        async with contextlib.AsyncExitStack() as stack:
            if self.lifespan is not None:
                await stack.enter_async_context(self.lifespan(bus))
            injector = Injector(bus, self.overrides)
            needs = [handler.needs for each in subscriptions for handler in each.handlers]
            await stack.enter_async_context(injector.started(needs))
            yield injector

    @contextlib.asynccontextmanager
    async def listening(self, topic: Topic[Any] | str, **options: Any) -> AsyncIterator[Listener]:
        listener, (_, reference) = Listener(), self.registry.resolve(topic)
        await self.open()
        try:
            async with listener.listening(
                self.runtime(), self.worker(), reference, middleware=self.middleware, **options
            ):
                yield listener
        finally:
            await self.close()

    async def _connect(self) -> Opened:
        if self.settings.url is None:
            check_default_url(self.settings)
            log.warning(
                "No broker URL is set, so unibus is using SQLite in ./.unibus/. "
                "Set UNIBUS_URL to choose a backend."
            )
        self.check_support()
        runtime = Runtime(self.settings, self.backend, self.telemetry())
        runtime.groups.listed &= self.lists_groups
        try:
            await runtime.open()
            if runtime.connection.transport.lacks:  # What only this server cannot do.
                for subscription in self.registry.subscriptions:
                    check_subscription(runtime.connection, subscription)
            await runtime.declare(self.registry.subscriptions, self.registry.topics)
        except BaseException:
            await uninterrupted(runtime.close())
            raise
        return Opened(runtime, Worker(runtime), Requests(runtime))

    # Operating

    async def health(self) -> Health:
        runtime, worker = self.runtime(), self.worker()
        probes: list[Coroutine[Any, Any, Any]] = [worker.probe(), runtime.connection.probe()]
        probes += [runtime.slots.probe(), runtime.groups.probe()]
        probes += [each.probe() for each in runtime.connection.brokers if each.label]
        unstarted, *_ = await gather_or_cancel(probes)
        return Health(unstarted | runtime.conditions.reasons(), runtime.conditions.warnings())

    async def delete(self, topic: str, group: str | None) -> None:
        current = self.current()
        # A running subscriber would declare its group again.
        running = [s for s in current.worker.subscribers if s.group.topic.name == topic]
        await current.worker.stop([s for s in running if group in (None, s.group.name)], grace=0)
        if group is None:
            await current.requests.forget([topic])
        await current.runtime.delete(topic, group)

    # Publishing

    async def request(
        self, topic: Topic[Any] | str, payload: Any, reply: Any, timeout: float, **options: Any
    ) -> Any:
        async def send(token: str) -> None:
            # It expires with the caller's patience, so a backlog of stale requests is skipped.
            item = Outgoing(payload, **{**options, "ttl": timeout})
            await self.publish(topic, (item,), request=token)

        name = self.registry.resolve(topic)[0].name
        return await self.current().requests.ask(name, send, reply, timeout)

    async def cancel(self, topic: Topic[Any] | str, slot: str) -> None:
        runtime, (_, reference) = self.runtime(), self.registry.resolve(topic)
        await runtime.publisher.cancel(reference, [cancellation(slot, runtime.clock)])

    async def publish(
        self,
        topic: Topic[Any] | str,
        items: Sequence[Outgoing[Any]],
        *,
        many: bool = False,
        request: str | None = None,
        past_middleware: bool = False,
    ) -> list[str]:
        """Validate and send messages through the user's middleware, and return their ids.

        With `many`, failures come as one `PublishManyError`. `request` is a request's token.
        """
        runtime = self.current().runtime
        definition, reference = self.registry.resolve(topic)
        if not items:
            return []
        if self._header_middleware and not past_middleware:
            add_headers(self._header_middleware, definition, [identified(item) for item in items])
        if self._publish_middleware and not past_middleware:
            how: dict[str, Any] = {"many": many, "request": request, "past_middleware": True}
            send = functools.partial(Engine.publish, self, topic, items, **how)
            messages = [identified(item) for item in items]
            return await publish_through(self._publish_middleware, definition, messages, send)
        source, clock = self.settings.source, runtime.clock
        if definition.codec is not None and encodes_async(definition):
            limit = self.settings.publish_timeout
            envelopes = await to_envelopes_async(
                definition, source, items, clock, many=many, request=request, timeout=limit
            )
        elif many:
            envelopes = to_envelopes(definition, source, items, clock)
        else:
            envelopes = [to_envelope(definition, source, items[0], clock, request)]
        await runtime.publisher.publish(reference, envelopes, many=many)
        return [e.headers[wire.ID] for e in envelopes] if many else [envelopes[0].headers[wire.ID]]
