"""Registering handlers: on a bus, or on a router that buses include."""

from __future__ import annotations

import dataclasses
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, timedelta
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, TypeVar, Unpack, overload

from pydantic import AwareDatetime

from unibus._api.handlers import UNKNOWN_WAIT, Handler, HandlersByType
from unibus._api.message import Batch, Message
from unibus._api.middleware import HandleFunction, Middleware, checked_middleware
from unibus._api.retry import Breaker, Retry
from unibus._api.schedule import Schedule, schedule_topic
from unibus._api.subscription import GroupOptions, ScheduleOptions, Subscription
from unibus._api.topic import Topic, types_of
from unibus._engine.engine import Engine
from unibus._stores.dedup import Dedup
from unibus._util.text import suggest
from unibus._util.validators import Duration, arguments, seconds
from unibus.errors import ConfigError

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
R = TypeVar("R")
P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., Any])

_UNKNOWN = ("wait", "skip", "dead")
_TICKS = (None, Any, datetime, AwareDatetime)


class Registers(Protocol[T_co]):
    """A decorator for a handler of `T`, so that a type checker reports one of another model."""

    @overload
    def __call__(
        self, f: Callable[Concatenate[T_co, P], R], /
    ) -> Callable[Concatenate[Any, P], R]: ...

    @overload
    def __call__(
        self, f: Callable[Concatenate[Message[T_co], P], R], /
    ) -> Callable[Concatenate[Any, P], R]: ...

    @overload
    def __call__(
        self, f: Callable[Concatenate[Batch[T_co], P], R], /
    ) -> Callable[Concatenate[Any, P], R]: ...

    @overload
    def __call__(self, f: _TakesBytes[P, R], /) -> Callable[Concatenate[Any, P], R]: ...


_TakesBytes = (
    Callable[Concatenate[bytes, P], R]
    | Callable[Concatenate[Message[bytes], P], R]
    | Callable[Concatenate[Batch[bytes], P], R]
)


class Group:
    """From `Router.group`: one subscription with a handler for each type of its topic."""

    def __init__(self, router: Router, by_type: HandlersByType, options: Mapping[str, Any]) -> None:
        self._router = router
        self._by_type = by_type
        self._options = options

    def on(self, function: F) -> F:
        """Register a handler for the class, the union or the `Message[T]` of its annotation."""
        self._router._check_stopped()
        handler = Handler.inspect(function, sys._getframe(1).f_locals)
        first = not self._by_type.handlers
        self._by_type.add(handler)
        # Without a handler the group would acknowledge everything, so it begins with its first.
        if first:
            subscription = Subscription.checked(handler, **self._options)
            self._router._add(dataclasses.replace(subscription, by_type=self._by_type))
        return function


class Router:
    """Collects handlers without a bus, so that their modules need not import one.

    `middleware` wraps each of its handlers, inside that of whatever includes it. One router can
    serve several buses.
    """

    def __init__(self, *, middleware: Iterable[Middleware | HandleFunction] = ()) -> None:
        self._chain = checked_middleware(middleware)
        self._engine: Engine | None = None
        """A bus has one, which gets each subscription."""
        self._added: list[Subscription] = []
        self._includers: weakref.WeakSet[Router] = weakref.WeakSet()

    def subscribe(
        self,
        topic: Topic[T] | str,
        *,
        group: str | None,
        concurrency: int | None = None,
        prefetch: int | None = None,
        prefetch_bytes: int = 32 * 2**20,
        retry: Retry | None = None,
        breaker: Breaker | None = None,
        timeout: Duration | None = None,
        dedup: Dedup | bool | None = None,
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
        on_dead: Literal["hold", "continue"] = "hold",
        rate: str | None = None,
        per: Callable[[Message[Any]], str] | None = None,
    ) -> Registers[T]:
        """Register a handler. Its annotation validates each message, and is what it gets.

        Every group gets every message, and a group's workers share them. `group=None` is a
        temporary subscription of this process alone. At most `concurrency` calls run at once (16,
        or 2 of a `Batch` handler), and `prefetch` more messages (as many again) wait in memory,
        up to `prefetch_bytes`. `retry` defaults to `Retry()`. docs/subscribing.md has the rest.
        """
        return self._decorator(_checked(**arguments(locals())))

    def respond(
        self,
        topic: Topic[T] | str,
        *,
        group: str = "responders",
        concurrency: int = 16,
        timeout: Duration | None = None,
        middleware: Iterable[Middleware | HandleFunction] = (),
    ) -> Registers[T]:
        """Register a handler for `request`. What it returns or raises goes back to the caller."""
        return self._decorator(_checked(responds=True, **arguments(locals())))

    def group(
        self,
        topic: Topic[Any],
        name: str | None,
        *,
        unknown: Literal["wait", "skip", "dead"] = "wait",
        unknown_wait: Duration = timedelta(seconds=UNKNOWN_WAIT),
        **options: Unpack[GroupOptions],
    ) -> Group:
        """One subscription with a handler for each type, which `@group.on` registers.

        A key's order holds across types. A type of the topic's model that no handler wants is
        skipped. One that the model lacks is `unknown`: "wait" holds it for a newer worker, at no
        cost in attempts, for `unknown_wait` and then dead-letters it. The others act at once.
        """
        if not isinstance(topic, Topic) or not types_of(topic).classes:
            raise ConfigError("group() takes a Topic whose model is a class or a union of classes.")
        if unknown not in _UNKNOWN:
            raise ConfigError(f"Unknown choice {unknown!r}.{suggest(str(unknown), _UNKNOWN)}")
        _check_names("group", options, GroupOptions.__annotations__)
        by_type = HandlersByType(types_of(topic), unknown, seconds(unknown_wait, "unknown_wait"))
        return Group(self, by_type, _checked(topic=topic, group=name, **options))

    def every(
        self,
        when: Duration,
        *,
        name: str,
        tz: str = "UTC",
        missed: Literal["latest", "skip"] = "latest",
        **options: Unpack[ScheduleOptions],
    ) -> Registers[datetime]:
        """Register a handler that one worker calls with each tick of a cron line or a duration.

        Ticks never overlap. Of missed ones the latest runs, or none. docs/time.md has the rest.
        """
        schedule = Schedule.checked(when, tz, missed)
        _check_names("every", options, ScheduleOptions.__annotations__)
        fixed = {"group": name, "concurrency": 1, "on_dead": "continue"}
        checked = _checked(topic=schedule_topic(name), **fixed, **options)
        return self._decorator(checked, schedule)

    def include(self, router: Router) -> None:
        """Take a router's handlers, also those that it gets later."""
        if not isinstance(router, Router):
            raise ConfigError(f"include() takes a unibus Router, not a {type(router).__name__}.")
        if router in self._with_includers() or self in router._includers:
            raise ConfigError("A router can be included once, and not in itself.")
        self._check_stopped()
        for subscription in router._added:
            self._add(subscription)
        router._includers.add(self)

    def _decorator(
        self, options: Mapping[str, Any], schedule: Schedule | None = None
    ) -> Registers[Any]:
        def register(function: Any, /) -> Any:
            self._check_stopped()
            handler = Handler.inspect(function, sys._getframe(1).f_locals)
            if schedule and (handler.wants is Batch or handler.model not in _TICKS):
                raise ConfigError(f"The handler {handler.name} must take a datetime, its tick.")
            subscription = Subscription.checked(handler, **options)
            self._add(dataclasses.replace(subscription, schedule=schedule))
            return function

        return register

    def _add(self, subscription: Subscription) -> None:
        chain = self._chain + subscription.middleware
        subscription = dataclasses.replace(subscription, middleware=chain)
        if self._engine is not None:
            self._engine.registry.add(subscription)
        self._added.append(subscription)
        for includer in self._includers:
            includer._add(subscription)

    def _with_includers(self) -> list[Router]:
        return [self, *(above for router in self._includers for above in router._with_includers())]

    def _check_stopped(self) -> None:
        if any(router._engine and router._engine.is_running() for router in self._with_includers()):
            raise ConfigError("Register every handler before the bus starts running.")


def _check_names(method: str, options: Mapping[str, object], known: Mapping[str, object]) -> None:
    for option in sorted(options.keys() - known.keys()):
        raise ConfigError(f"{method}() has no option {option!r}.{suggest(option, known)}")


def _checked(
    middleware: Iterable[Middleware | HandleFunction] = (), **options: Any
) -> dict[str, Any]:
    """A subscription's options, checked now so that a mistake fails on its own line."""
    options["middleware"] = checked_middleware(middleware)
    Subscription.checked(None, **options)
    return options
