"""The bus."""

from __future__ import annotations

import contextlib
import copy
import functools
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, Unpack, overload

from unibus import values, wire
from unibus.backends import Backend
from unibus.dead_letters import DeadLetters
from unibus.dedup import Dedup
from unibus.driver import Capabilities, Clock, Stats
from unibus.errors import ConfigError, NotOpen
from unibus.health import Health
from unibus.message import Outgoing, PublishOptions, identified, outgoing_items
from unibus.middleware.base import (
    HandleFunction,
    Middleware,
    checked_middleware,
    overriding,
    publish_through,
)
from unibus.registry import Registry
from unibus.retry import Retry
from unibus.runtime.connection import Connection
from unibus.runtime.opener import Opener
from unibus.runtime.process import run_until_signalled
from unibus.runtime.sealing import seal_payload
from unibus.runtime.trouble import log
from unibus.settings import load_settings
from unibus.subscription import Handler, Subscription
from unibus.sync import SyncBus
from unibus.telemetry import Telemetry
from unibus.topic import Topic
from unibus.values import Duration, checked_name, seconds

if TYPE_CHECKING:
    from opentelemetry.metrics import MeterProvider
    from opentelemetry.trace import TracerProvider

T = TypeVar("T")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])


class Bus:
    """Publishes to topics and runs handlers, on whichever backend the URL names.

    Opens nothing. A setting that is not passed comes from its `UNIBUS_*` variable, then from
    `unibus.toml`, then from its default. docs/configuration.md describes each.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        *,
        namespace: str | None = None,
        middleware: Iterable[Middleware | HandleFunction] = (),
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
        blob_store: str | None = None,
        blob_threshold: int | None = None,
        max_blob_bytes: int | None = None,
        log_payloads: bool | None = None,
        options: Mapping[str, Any] | None = None,
        resources: Mapping[str, str] | None = None,
        tracer_provider: TracerProvider | None = None,
        meter_provider: MeterProvider | None = None,
    ) -> None:
        self._arguments: dict[str, Any] = {}
        self._reconfigure(
            url=url,
            namespace=namespace,
            publish_policy=publish_policy,
            cutover=cutover,
            count_lag=count_lag,
            require_url=require_url,
            provision=provision,
            grace=grace,
            publish_timeout=publish_timeout,
            connect_timeout=connect_timeout,
            dead_letter_retention=dead_letter_retention,
            source=source,
            max_body_bytes=max_body_bytes,
            blob_store=blob_store,
            blob_threshold=blob_threshold,
            max_blob_bytes=max_blob_bytes,
            log_payloads=log_payloads,
            options=options,
            resources=resources,
        )
        self._middleware = checked_middleware(middleware)
        self._publish_middleware = overriding(self._middleware, "publish")
        self._providers = tracer_provider, meter_provider
        self._registry = Registry()
        self._opener = Opener()
        self.sync = SyncBus(self._twin)
        """Publishing for code that is not async."""

    def _twin(self) -> Bus:
        """This bus, with a connection of its own."""
        twin = copy.copy(self)
        twin._opener = Opener()
        return twin

    def _reconfigure(self, clock: Clock | None = None, **arguments: Any) -> None:
        """Override settings of a bus that is not open. None leaves one as it is."""
        merged = self._arguments | {n: v for n, v in arguments.items() if v is not None}
        settings = load_settings(merged)
        self._backend = Backend.choose(settings, clock or Clock())
        self._arguments, self._settings = merged, settings

    def __repr__(self) -> str:
        return f"Bus({self.url!r}, namespace={self.namespace!r})"

    @property
    def url(self) -> str:
        """The broker's URL, without credentials or options. Several have spaces between them."""
        return str(self._backend.config.url)

    @property
    def namespace(self) -> str:
        return self._settings.namespace

    @property
    def backend(self) -> str:
        """The backend's name, such as "kafka"."""
        return self._backend.adapter.name

    @property
    def capabilities(self) -> Capabilities:
        return self._backend.adapter.capabilities

    @property
    def subscriptions(self) -> Sequence[Subscription]:
        return tuple(self._registry.subscriptions)

    # Subscribing

    def subscribe(
        self,
        topic: Topic[Any] | str,
        *,
        group: str | None,
        concurrency: int | None = None,
        prefetch: int | None = None,
        retry: Retry | None = None,
        timeout: Duration | None = None,
        dedup: Dedup | None = None,
        lease: Duration = 30,
        max_lease: Duration = timedelta(hours=12),
        max_crashes: int = 3,
        middleware: Iterable[Middleware | HandleFunction] = (),
        route: str | Iterable[str] | None = None,
        where: Mapping[str, str | Iterable[str]] | None = None,
        batch_size: int | None = None,
        batch_wait: Duration | None = None,
        delivery: Literal["at-least-once", "at-most-once"] = "at-least-once",
        start: Literal["earliest"] | datetime | None = None,
    ) -> Callable[[F], F]:
        """Register a handler. Its annotation validates each message, and is what it gets.

        Every group gets every message, and a group's workers share them. `group=None` is a
        temporary subscription of this process alone. At most `concurrency` calls run at once (16,
        or 2 of a `Batch` handler), and `prefetch` more messages (as many again) wait in memory.
        `retry` defaults to `Retry()`. docs/subscribing.md describes the rest.
        """
        return self._register(
            middleware,
            topic=topic,
            group=group,
            concurrency=concurrency,
            prefetch=prefetch,
            retry=retry,
            timeout=timeout,
            dedup=dedup,
            lease=lease,
            max_lease=max_lease,
            max_crashes=max_crashes,
            route=route,
            where=where,
            batch_size=batch_size,
            batch_wait=batch_wait,
            delivery=delivery,
            start=start,
        )

    def respond(
        self,
        topic: Topic[Any] | str,
        *,
        group: str = "responders",
        concurrency: int = 16,
        timeout: Duration | None = None,
        middleware: Iterable[Middleware | HandleFunction] = (),
    ) -> Callable[[F], F]:
        """Register a handler for `request`. What it returns or raises goes back to the caller."""
        options = {"topic": topic, "group": group, "concurrency": concurrency, "timeout": timeout}
        return self._register(middleware, responds=True, **options)

    def _register(
        self, middleware: Iterable[Middleware | HandleFunction], **options: Any
    ) -> Callable[[F], F]:
        chain = self._middleware + checked_middleware(middleware)
        Subscription.checked(None, middleware=chain, **options)

        def register(function: F) -> F:
            if self._opener.running:
                raise ConfigError("Register every handler before the bus starts running.")
            handler = Handler.inspect(function, sys._getframe(1).f_locals)
            self._registry.add(Subscription.checked(handler, middleware=chain, **options))
            return function

        return register

    # Opening and running

    async def __aenter__(self) -> Self:
        """Connect and declare the registered groups. Runs no handler. Blocks may nest."""
        await self._opener.enter(self._connect)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._opener.exit()

    @contextlib.asynccontextmanager
    async def running(self, groups: Iterable[str] | None = None) -> AsyncIterator[Self]:
        """Open the bus and run its handlers, or those of some groups, until the block ends."""
        subscriptions = self._registry.select(groups)
        async with self:
            connection = self._open()
            self._registry.check_support(self._backend, self._settings.dead_letter_retention)
            await connection.declare(self._registry.subscriptions, self._registry.topics)
            async with connection.running_workers(subscriptions, self._registry.topics):
                yield self

    def run(self, groups: Iterable[str] | None = None) -> None:
        """Run the handlers until SIGTERM or SIGINT, drain for up to `grace`, and return."""
        run_until_signalled(lambda: self.running(groups))

    async def _connect(self) -> Connection:
        settings = self._settings
        if settings.url is None:
            log.warning(
                "No broker URL is set, so unibus is using SQLite in ./.unibus/. "
                "Set UNIBUS_URL to choose a backend."
            )
        self._registry.check_support(self._backend, settings.dead_letter_retention)
        telemetry = Telemetry(self.backend, self.namespace, *self._providers)
        connection = Connection(settings, self._backend, telemetry)
        await connection.open()
        try:
            await connection.declare(self._registry.subscriptions, self._registry.topics)
        except BaseException:
            await connection.close()
            raise
        return connection

    def _open(self) -> Connection:
        return self._opener.current()

    # Publishing

    @overload
    async def publish(
        self, topic: Topic[T], payload: T | bytes, **options: Unpack[PublishOptions]
    ) -> str: ...

    @overload
    async def publish(
        self, topic: str, payload: object, **options: Unpack[PublishOptions]
    ) -> str: ...

    async def publish(self, topic: Topic[Any] | str, payload: Any, **options: Any) -> str:
        """Validate and send a message. Returns its id once the broker has confirmed it.

        The options are `key`, `id`, `headers`, `route`, `delay`, `at`, `ttl` and `priority`.
        Raises `PublishRefused` if it is certainly not stored, and `PublishUnknown` if it may be.
        """
        publisher = self._opener.current().publisher
        definition, reference = self._registry.resolve(topic)
        if not (options or self._publish_middleware):
            envelope = seal_payload(definition, self._settings.source, payload)
            (error,) = await publisher.publish_sealed(definition.name, reference, envelope)
            if error is not None:
                raise error
            return envelope.headers[wire.ID]
        item = Outgoing(payload, **options)
        if not self._publish_middleware:
            return await publisher.publish(definition, reference, item)
        send = functools.partial(publisher.publish, definition, reference, item)
        return await publish_through(self._publish_middleware, definition, [identified(item)], send)

    @overload
    async def publish_many(
        self, topic: Topic[T], items: Iterable[T | Outgoing[Any] | bytes]
    ) -> list[str]: ...

    @overload
    async def publish_many(self, topic: str, items: Iterable[object]) -> list[str]: ...

    async def publish_many(self, topic: Topic[Any] | str, items: Iterable[Any]) -> list[str]:
        """Send payloads or `Outgoing`s, and return their ids. If one is invalid, none is sent.

        Raises `PublishManyError`, which lists each as accepted, refused or unknown.
        """
        publisher = self._open().publisher
        definition, reference = self._registry.resolve(topic)
        outgoing = outgoing_items(items)
        if not outgoing:
            return []
        return await publish_through(
            self._publish_middleware,
            definition,
            outgoing,
            lambda: publisher.publish_many(definition, reference, outgoing),
        )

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

        async def send(token: str) -> None:
            # It expires with the caller's patience, so a backlog of stale requests is skipped.
            everything: dict[str, Any] = {**options, "ttl": limit, "_request": token}
            await self.publish(topic, payload, **everything)

        return await self._open().requests.ask(_name(topic), send, reply, limit)

    # Operating

    def dead_letters(self, topic: Topic[Any] | str, group: str) -> DeadLetters:
        """A group's dead letters. The group may belong to another application."""
        return DeadLetters(self._open, _name(topic), checked_name(group, "group"))

    async def stats(self, topic: Topic[Any] | str, group: str) -> Stats:
        """Count a group's messages. A broker's counts may lag by some seconds."""
        connection = self._open()
        spec = await connection.group(_name(topic), checked_name(group, "group"))
        return await connection.link.call(lambda: connection.link.transport.stats(spec))

    async def replay(
        self, topic: Topic[Any] | str, group: str, since: Literal["earliest"] | datetime
    ) -> None:
        """Give a group the topic's messages again, from a time on. Stop its workers first."""
        start = values.since(since, "The time to replay from")
        await self._open().rewind(_name(topic), checked_name(group, "group"), start)

    async def health(self) -> Health:
        """Whether the broker answers now, and every running subscription is receiving."""
        try:
            return Health(await self._open().problems())
        except NotOpen as error:
            return Health({"connection": str(error)})

    async def delete_group(self, topic: Topic[Any] | str, group: str) -> None:
        """Remove a group with its messages and dead letters. Stop its other workers first."""
        await self._open().delete(_name(topic), checked_name(group, "group"))

    async def delete_topic(self, topic: Topic[Any] | str) -> None:
        """Remove a topic with all of its groups. Stop their other workers first."""
        await self._open().delete(_name(topic), None)


def _name(topic: Topic[Any] | str) -> str:
    return topic.name if isinstance(topic, Topic) else checked_name(topic, "topic")
