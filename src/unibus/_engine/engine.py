"""What is behind a `Bus`: its settings, its subscriptions and, while it is open, its runtime."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import inspect
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from unibus._api.message import Outgoing, identified
from unibus._api.middleware import Middleware, add_headers, overriding, publish_through
from unibus._api.subscription import Subscription
from unibus._api.topic import Topic, encodes_async
from unibus._codec import wire
from unibus._engine.connection.backend import Backend
from unibus._engine.listening import Listener
from unibus._engine.publish.envelopes import to_envelope, to_envelopes, to_envelopes_async
from unibus._engine.registry import Registry
from unibus._engine.runtime import Runtime
from unibus._engine.shared_runtime import SharedRuntime
from unibus._engine.steps.injection import Injector
from unibus._telemetry import Telemetry
from unibus._util.logs import log
from unibus.driver import Clock, uninterrupted
from unibus.errors import ConfigError
from unibus.settings import Settings, load_settings

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider


Lifespan: TypeAlias = Callable[[Any], contextlib.AbstractAsyncContextManager[object]]


class Test(Protocol):
    """A test that is running the bus."""

    def opened(self) -> contextlib.AbstractAsyncContextManager[None]: ...

    def joined(
        self, subscriptions: list[Subscription]
    ) -> contextlib.AbstractAsyncContextManager[None]: ...


class Relay(Protocol):
    """A running relay of an outbox, which a test waits for."""

    loop: asyncio.AbstractEventLoop

    async def unsent(self) -> int: ...


engines: weakref.WeakSet[Engine] = weakref.WeakSet()
"""Those of every bus, so that the pytest plugin can undo a test's dependency overrides."""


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
    checked: Lifespan | None = lifespan
    return checked


def choose_backend(settings: Settings, clock: Clock) -> Backend:
    """Check the URLs and the options. Imports no client library."""
    if len(settings.urls) == 1:
        return Backend.choose(settings, clock)
    from unibus._engine.multi.backend import MultiBackend

    return MultiBackend.compose(settings, clock)


class Engine:
    """The library's own modules reach it through `unibus.bus.engine_of`."""

    def __init__(
        self,
        arguments: Mapping[str, Any],
        middleware: Sequence[Middleware],
        lifespan: object,
        tracer_provider: TracerProvider | None,
        meter_provider: MeterProvider | None,
    ) -> None:
        self.arguments: dict[str, Any] = {}
        """The settings that were passed, as opposed to those from variables or a file."""
        self.reconfigure(**arguments)
        self.middleware = tuple(middleware)
        self.lifespan = _checked_lifespan(lifespan)
        self.overrides: dict[Callable[..., Any], Callable[..., Any]] = {}
        self.providers = tracer_provider, meter_provider
        self.test: Test | None = None
        self.relays: set[Relay] = set()
        engines.add(self)
        self.registry = Registry()
        self.shared = SharedRuntime()
        self.lists_groups = True
        """False where no task may run between calls, as in AWS Lambda."""
        self._publish_middleware = overriding(middleware, "publish")
        self._header_middleware = overriding(middleware, "publish_headers")

    def reconfigure(self, **arguments: Any) -> None:
        """Override settings of a bus that is not open. None leaves one as it is."""
        merged = self.arguments | {n: v for n, v in arguments.items() if v is not None}
        settings = load_settings(merged)
        self.backend = choose_backend(settings, Clock())
        self.arguments, self.settings = merged, settings

    @contextlib.contextmanager
    def overridden(
        self,
        settings: Settings,
        backend: Backend,
        subscriptions: list[Subscription],
        shared: SharedRuntime,
    ) -> Iterator[None]:
        """Use a test's settings, backend, subscriptions and runtimes within a block."""
        own = self.settings, self.backend, self.registry.subscriptions, self.shared
        self.settings, self.backend, self.registry.subscriptions = settings, backend, subscriptions
        self.shared = shared
        try:
            yield
        finally:
            self.settings, self.backend, self.registry.subscriptions, self.shared = own

    def add(self, subscription: Subscription) -> None:
        self.registry.add(subscription)

    def is_running(self) -> bool:
        return self.shared.running

    def twin(self) -> Engine:
        """This engine, with a runtime of its own."""
        twin = copy.copy(self)
        twin.shared, twin.test = SharedRuntime(), None
        return twin

    def telemetry(self) -> Telemetry:
        return Telemetry(self.backend.service, self.settings.namespace, *self.providers)

    def check_support(self) -> None:
        """Raise `Unsupported` for the first thing that the backend cannot do."""
        self.registry.check_support(self.backend, self.settings.dead_letter_retention)

    # Opening and running

    def runtime(self) -> Runtime:
        """Raises `NotOpen` unless the bus is open in this process and this event loop."""
        return self.shared.current()

    async def open(self) -> None:
        await self.shared.enter(self._connect)

    async def close(self) -> None:
        await self.shared.exit()

    def for_one_call(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Under test, a bus is open for a publish or a request from any event loop."""
        return contextlib.nullcontext() if self.test is None else self.test.opened()

    def running(
        self, bus: object, groups: Iterable[str] | None
    ) -> contextlib.AbstractAsyncContextManager[object]:
        chosen = self.registry.select(groups)
        return self.started(bus, chosen) if self.test is None else self.test.joined(chosen)

    @contextlib.asynccontextmanager
    async def started(
        self, bus: object, subscriptions: Sequence[Subscription]
    ) -> AsyncIterator[Injector]:
        async with self.application(bus, subscriptions) as injector:
            runtime = self.runtime()
            subscribers = await runtime.start(subscriptions, self.registry.topics, injector)
            try:
                yield injector
            finally:
                await runtime.stop(subscribers, self.settings.grace)

    @contextlib.asynccontextmanager
    async def application(
        self, bus: object, subscriptions: Sequence[Subscription]
    ) -> AsyncIterator[Injector]:
        """All that handlers need around them: an open bus, the lifespan and the dependencies."""
        async with contextlib.AsyncExitStack() as stack:
            await self.open()
            stack.push_async_callback(self.close)
            runtime = self.runtime()
            if runtime.running:
                raise ConfigError("This bus is running already.")
            runtime.running = True
            stack.callback(setattr, runtime, "running", False)
            # Handlers may have been registered since an outer block opened the bus.
            self.check_support()
            await runtime.declare(self.registry.subscriptions, self.registry.topics)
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
                self.runtime(), reference, middleware=self.middleware, **options
            ):
                yield listener
        finally:
            await self.close()

    async def _connect(self) -> Runtime:
        if self.settings.url is None:
            log.warning(
                "No broker URL is set, so unibus is using SQLite in ./.unibus/. "
                "Set UNIBUS_URL to choose a backend."
            )
        self.check_support()
        runtime = Runtime(self.settings, self.backend, self.telemetry())
        runtime.lists_groups &= self.lists_groups
        try:
            await runtime.open()
            self.registry.check_server(runtime.connection)
            await runtime.declare(self.registry.subscriptions, self.registry.topics)
        except BaseException:
            await uninterrupted(runtime.close())
            raise
        return runtime

    # Publishing

    async def publish(
        self,
        topic: Topic[Any] | str,
        items: Sequence[Outgoing[Any]],
        *,
        many: bool = False,
        request: str | None = None,
    ) -> list[str]:
        """Validate and send messages through the user's middleware, and return their ids.

        With `many`, failures come as one `PublishManyError`. `request` is a request's token.
        """
        if self.test is None:
            return await self._publish(topic, items, many, request)
        async with self.for_one_call():
            return await self._publish(topic, items, many, request)

    async def _publish(
        self,
        topic: Topic[Any] | str,
        items: Sequence[Outgoing[Any]],
        many: bool,
        request: str | None,
    ) -> list[str]:
        runtime = self.shared.current()
        definition, reference = self.registry.resolve(topic)

        async def send() -> list[str]:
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
            return [envelope.headers[wire.ID] for envelope in envelopes]

        if not items:
            return []
        if self._header_middleware:
            add_headers(self._header_middleware, definition, [identified(item) for item in items])
        if not self._publish_middleware:
            return await send()
        messages = [identified(item) for item in items]
        return await publish_through(self._publish_middleware, definition, messages, send)
