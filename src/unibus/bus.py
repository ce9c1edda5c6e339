"""The bus."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, TypeVar, Unpack, overload

from unibus._api.depends import GivenBus
from unibus._api.message import Message, Outgoing, PublishOptions, outgoing_items
from unibus._api.middleware import HandleFunction, Middleware, checked_middleware
from unibus._api.status import GroupInfo, Health
from unibus._api.subscription import Subscription
from unibus._api.topic import Topic
from unibus._engine.dead_letters import DeadLetters
from unibus._engine.engine import Engine
from unibus._engine.process import run_until_signalled
from unibus._util import validators
from unibus._util.validators import Duration, arguments, checked_name, seconds
from unibus.driver import Capabilities, Stats
from unibus.errors import NotOpen
from unibus.router import Router
from unibus.sync import SyncBus

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider
    from pydantic import AnyUrl, SecretStr

T = TypeVar("T")
R = TypeVar("R")


class ListenOptions(TypedDict, total=False):
    """The keyword arguments of `Bus.listen`, for type checkers."""

    route: str | Iterable[str] | None
    where: Mapping[str, str | Iterable[str]] | None
    start: Literal["earliest"] | datetime | None
    lease: Duration


class Bus(Router, GivenBus):
    """Publishes to topics and runs handlers, on whichever backend the URL names.

    Opens nothing. A setting that is not passed comes from its `UNIBUS_*` variable, then from
    `unibus.toml`, then from its default. docs/configuration.md describes each.

    `lifespan(bus)` gives an async context manager, which is entered before the first handler runs
    and left after the last has ended.
    """

    _engine: Engine

    def __init__(
        self,
        url: str | SecretStr | AnyUrl | Sequence[str | SecretStr | AnyUrl] | None = None,
        *,
        namespace: str | None = None,
        middleware: Iterable[Middleware | HandleFunction] = (),
        lifespan: Callable[[Bus], AbstractAsyncContextManager[object] | AsyncIterator[object]]
        | None = None,
        publish_policy: Literal["first", "failover", "spread", "mirror"] | None = None,
        cutover: Literal["pending"] | datetime | None = None,
        count_lag: Duration | None = None,
        require_url: bool | None = None,
        provision: bool | None = None,
        grace: Duration | None = None,
        publish_timeout: Duration | None = None,
        connect_timeout: Duration | None = None,
        dead_letter_retention: Duration | None = None,
        source: str | None = None,
        max_body_bytes: int | None = None,
        store: str | SecretStr | None = None,
        encryption_keys: Sequence[str | SecretStr] | None = None,
        blob_store: str | SecretStr | None = None,
        blob_threshold: int | None = None,
        max_blob_bytes: int | None = None,
        log_payloads: bool | None = None,
        options: Mapping[str, Any] | None = None,
        resources: Mapping[str, str] | None = None,
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
    ) -> None:
        settings = arguments(
            locals(), "middleware", "lifespan", "tracer_provider", "meter_provider"
        )
        chain = checked_middleware(middleware)
        Router.__init__(self, middleware=chain)
        self._engine = Engine(settings, chain, lifespan, (tracer_provider, meter_provider))
        self.sync = SyncBus(lambda: self._engine.twin())
        """Publishing for code that is not async."""

    def __repr__(self) -> str:
        return f"Bus({self.url!r}, namespace={self.namespace!r})"

    @property
    def url(self) -> str:
        """The broker's URL, without credentials or options. Several have spaces between them."""
        return str(self._engine.backend.config.url)

    @property
    def namespace(self) -> str:
        return self._engine.settings.namespace

    @property
    def backend(self) -> str:
        """The backend's name, such as "kafka"."""
        return self._engine.backend.adapter.name

    @property
    def capabilities(self) -> Capabilities:
        return self._engine.backend.adapter.capabilities

    @property
    def subscriptions(self) -> Sequence[Subscription]:
        return tuple(self._engine.registry.subscriptions)

    def now(self) -> datetime:
        """The time in UTC, which is virtual under `bus_test`."""
        return datetime.fromtimestamp(self._engine.backend.config.clock.now(), UTC)

    # Subscribing

    @property
    def dependency_overrides(self) -> dict[Callable[..., Any], Callable[..., Any]]:
        """From a dependency to its replacement, for tests."""
        return self._engine.overrides

    @dependency_overrides.setter
    def dependency_overrides(self, overrides: Mapping[Any, Any]) -> None:
        overrides = dict(overrides)
        self._engine.overrides.clear()
        self._engine.overrides.update(overrides)

    @overload
    def listen(
        self, topic: Topic[T], group: str | None = ..., **options: Unpack[ListenOptions]
    ) -> AbstractAsyncContextManager[AsyncIterator[Message[T]]]: ...

    @overload
    def listen(
        self, topic: str, group: str | None = ..., **options: Unpack[ListenOptions]
    ) -> AbstractAsyncContextManager[AsyncIterator[Message[Any]]]: ...

    def listen(
        self, topic: Topic[Any] | str, group: str | None = None, **options: Any
    ) -> AbstractAsyncContextManager[AsyncIterator[Message[Any]]]:
        """Open the bus, and iterate over a topic's messages. For scripts and notebooks.

        A message is acknowledged when the next is asked for, or when the block ends without an
        error. Otherwise it is handed back. The options are `route`, `where`, `start` and `lease`.
        """
        return self._engine.listening(topic, group=group, **options)

    # Opening and running

    async def __aenter__(self) -> Self:
        """Connect and declare the registered groups. Runs no handler. Blocks may nest."""
        await self._engine.open()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._engine.close()

    @contextlib.asynccontextmanager
    async def running(self, groups: Iterable[str] | None = None) -> AsyncIterator[Self]:
        """Open the bus and run its handlers, or those of some groups, until the block ends."""
        async with self._engine.started(self, self._engine.registry.select(groups)):
            yield self

    def run(self, groups: Iterable[str] | None = None) -> None:
        """Run the handlers until SIGTERM or SIGINT, drain for up to `grace`, and return."""
        run_until_signalled(lambda: self.running(groups))

    # Publishing

    async def publish(
        self, topic: Topic[T] | str, payload: T | bytes, **options: Unpack[PublishOptions]
    ) -> str:
        """Validate and send a message. Returns its id once the broker has confirmed it.

        The options are `key`, `id`, `headers`, `route`, `delay`, `at`, `ttl`, `priority`,
        `type`, `slot` and `max_wait`.
        Raises `PublishRefused` if it is certainly not stored, and `PublishUnknown` if it may be.
        """
        (id,) = await self._engine.publish(topic, (Outgoing(payload, **options),))  # type: ignore[arg-type]
        return id

    async def cancel(self, topic: Topic[Any] | str, slot: str) -> None:
        """Have no group start the messages that a slot has so far. A running handler finishes."""
        await self._engine.cancel(topic, slot)

    async def publish_many(
        self, topic: Topic[T] | str, items: Iterable[T | Outgoing[Any] | bytes]
    ) -> list[str]:
        """Send payloads or `Outgoing` items, and return their ids. If one is invalid, none goes.

        Raises `PublishManyError`, which lists each as accepted, refused or unknown.
        """
        return await self._engine.publish(topic, outgoing_items(items), many=True)

    @overload
    async def request(
        self,
        topic: Topic[T] | str,
        payload: T | bytes,
        *,
        reply: type[R],
        timeout: Duration = ...,
        key: str | None = ...,
        headers: Mapping[str, str] | None = ...,
    ) -> R: ...

    @overload
    async def request(
        self,
        topic: Topic[T] | str,
        payload: T | bytes,
        *,
        reply: object = ...,
        timeout: Duration = ...,
        key: str | None = ...,
        headers: Mapping[str, str] | None = ...,
    ) -> Any: ...

    async def request(
        self,
        topic: Topic[Any] | str,
        payload: Any,
        *,
        reply: Any = None,
        timeout: Duration = 30,
        **options: Any,
    ) -> Any:
        """Publish a message, and return what its responder returns, validated as `reply`.

        Raises `ResponderError` if the responder fails, and `RequestTimeout` if no reply comes.
        """
        limit = seconds(timeout, "timeout")
        return await self._engine.request(topic, payload, reply, limit, **options)

    # Operating

    def dead_letters(self, topic: Topic[Any] | str, group: str) -> DeadLetters:
        """A group's dead letters. The group may belong to another application."""
        names = _name(topic), checked_name(group, "group")
        decoder = functools.partial(self._engine.registry.decoder, topic, group)
        return DeadLetters(lambda: self._engine.runtime(), *names, decoder)

    async def stats(self, topic: Topic[Any] | str, group: str) -> Stats:
        """Count a group's messages. A broker's counts may lag by some seconds."""
        runtime = self._engine.runtime()
        return await runtime.stats(await runtime.group(_name(topic), checked_name(group, "group")))

    async def groups(self) -> list[GroupInfo]:
        """Every group of the namespace, whoever declared it, by topic and name."""
        directory = await self._engine.runtime().state.directory()
        return [info for groups in directory.values() for info in groups]

    async def pause(self, topic: Topic[Any] | str, group: str) -> None:
        """Have every worker of a group start no more handlers, until `resume`.

        Running handlers finish, and publishing goes on. The broker keeps the pause, so it also
        holds for workers that start later.
        """
        await self._engine.runtime().set_paused(_name(topic), checked_name(group, "group"), True)

    async def resume(self, topic: Topic[Any] | str, group: str) -> None:
        """End a group's pause, if it has one."""
        await self._engine.runtime().set_paused(_name(topic), checked_name(group, "group"), False)

    async def replay(
        self, topic: Topic[Any] | str, group: str, since: Literal["earliest"] | datetime
    ) -> None:
        """Give a group the topic's messages again, from a time on. Stop its workers first."""
        start = validators.since(since, "The time to replay from")
        await self._engine.runtime().rewind(_name(topic), checked_name(group, "group"), start)

    async def health(self) -> Health:
        """Whether the broker answers now, and every running subscription is receiving."""
        try:
            return await self._engine.health()
        except NotOpen as error:
            return Health({"connection": str(error)})

    async def delete_group(self, topic: Topic[Any] | str, group: str) -> None:
        """Remove a group with its messages and dead letters. Stop its other workers first."""
        await self._engine.delete(_name(topic), checked_name(group, "group"))

    async def delete_topic(self, topic: Topic[Any] | str) -> None:
        """Remove a topic with all of its groups. Stop their other workers first."""
        await self._engine.delete(_name(topic), None)


def _name(topic: Topic[Any] | str) -> str:
    return topic.name if isinstance(topic, Topic) else checked_name(topic, "topic")


def engine_of(bus: Bus) -> Engine:
    """What is behind a bus, for the library's own modules. It may change in any release."""
    return bus._engine


def use_engine(bus: Bus, engine: Engine) -> None:
    bus._engine = engine
