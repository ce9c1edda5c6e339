"""A subscription: a handler, and the options that it was registered with."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, Self, TypedDict, Unpack

from unibus._api.handlers import Handler, HandlersByType
from unibus._api.message import Batch, Message
from unibus._api.middleware import HandleFunction, Middleware, checked_middleware
from unibus._api.retry import Breaker, Retry
from unibus._api.routing import Filter, filter_for
from unibus._api.schedule import Schedule
from unibus._api.topic import Topic, types_of
from unibus._codec import Decoder, decoder_for
from unibus._codec.events import members_of
from unibus._stores.dedup import Dedup
from unibus._util.text import suggest
from unibus._util.validators import Duration, checked_name, count, per_second, seconds, since
from unibus.driver import ConfigError, GroupSpec

ONCE = Retry(attempts=1)
_ON_DEAD = ("hold", "continue")
_DELIVERIES = ("at-least-once", "at-most-once")


class ScheduleOptions(TypedDict, total=False):
    """The options of `subscribe` that `every` takes, for type checkers."""

    retry: Retry | None
    breaker: Breaker | None
    timeout: Duration | None
    lease: Duration
    max_lease: Duration
    max_crashes: int
    middleware: Iterable[Middleware | HandleFunction]


class GroupOptions(ScheduleOptions, total=False):
    """The options of `subscribe` that `group` takes, for type checkers."""

    concurrency: int | None
    prefetch: int | None
    prefetch_bytes: int
    dedup: Dedup | bool | None
    route: str | Iterable[str] | None
    where: Mapping[str, str | Iterable[str]] | None
    delivery: Literal["at-least-once", "at-most-once"]
    start: Literal["earliest"] | datetime | None
    on_dead: Literal["hold", "continue"]
    rate: str | None
    per: Callable[[Message[Any]], str] | None


@dataclass(frozen=True, kw_only=True)
class Subscription:
    """What `Bus.subscribe` recorded."""

    topic: Topic[Any] | str
    group: str | None
    """None for a temporary subscription."""
    handler: Handler
    concurrency: int = 16
    prefetch: int = 16
    prefetch_bytes: int = GroupSpec.prefetch_bytes
    retry: Retry = ONCE
    breaker: Breaker | None = None
    timeout: float | None = None
    dedup: Dedup | None = None
    lease: float = 30.0
    max_lease: float = 12 * 3600.0
    max_crashes: int = 3
    middleware: tuple[Middleware, ...] = ()
    accepts: Filter | None = None
    batch_size: int = 1
    batch_wait: float = 0.0
    at_most_once: bool = False
    start: float | None = None
    responds: bool = False
    holds_keys: bool = True
    """On an ordered topic, a dead letter holds its key."""
    rate: float | None = None
    """Handler starts a second, for the whole group."""
    per: Callable[[Message[Any]], str] | None = None
    by_type: HandlersByType | None = None
    """The handlers of a `group()`, of which `handler` is the first."""
    schedule: Schedule | None = None

    @classmethod
    def checked(
        cls,
        handler: Handler | None,
        *,
        topic: Topic[Any] | str,
        group: str | None,
        batch_size: int | None = None,
        batch_wait: Duration | None = None,
        responds: bool = False,
        **options: Unpack[GroupOptions],
    ) -> Self:
        """A subscription from what a user passed, with the defaults filled in.

        With no handler yet, this only checks the options.
        """
        for option in sorted(options.keys() - (known := GroupOptions.__annotations__).keys()):
            raise TypeError(f"There is no option {option!r}.{suggest(option, known)}")
        single = batch_size is None and batch_wait is None
        handler = handler or Handler(print, False, None if single else Batch, None)
        retry, breaker = options.get("retry"), options.get("breaker")
        timeout, prefetch = options.get("timeout"), options.get("prefetch")
        rate, per, start = options.get("rate"), options.get("per"), options.get("start")
        if isinstance(dedup := options.get("dedup"), bool):
            dedup = Dedup() if dedup else None
        policies = ("retry", retry, Retry), ("breaker", breaker, Breaker), ("dedup", dedup, Dedup)
        for name, value, kind in policies:
            if not (value is None or isinstance(value, kind)):
                raise ConfigError(f"{name} must be a {kind.__name__}, not {type(value).__name__}.")
        if (delivery := options.get("delivery", "at-least-once")) not in _DELIVERIES:
            hint = suggest(str(delivery), _DELIVERIES)
            raise ConfigError(f"Unknown delivery {delivery!r}.{hint}")
        if (on_dead := options.get("on_dead", "hold")) not in _ON_DEAD:
            raise ConfigError(f'on_dead must be "hold" or "continue", not {on_dead!r}.')
        at_most_once, batches = delivery == "at-most-once", handler.wants is Batch
        if at_most_once and retry is not None and retry.attempts > 1:
            raise ConfigError("An at-most-once group cannot retry.")
        if at_most_once and breaker is not None:
            raise ConfigError("An at-most-once group cannot have a breaker, which retries.")
        if per is not None:
            if not callable(per) or inspect.iscoroutinefunction(per):
                raise ConfigError("per must be a plain function from a Message to a tenant's name.")
            if rate is None and breaker is None:
                raise ConfigError("per needs a rate or a breaker, to apply to each tenant.")
            if at_most_once or group is None:
                raise ConfigError("per puts messages off, so it needs an at-least-once group.")
            if batches:
                raise ConfigError("per needs a handler of one message: a Batch mixes tenants.")
        if batches and responds:
            raise ConfigError(f"The responder {handler.name} must take one request, not a Batch.")
        if not batches and not single:
            raise ConfigError(f"batch_size and batch_wait need {handler.name} to take a Batch[T].")
        if (concurrency := options.get("concurrency")) is None:
            concurrency = 2 if batches else 16
        if batch_size is None:
            batch_size = 100 if batches else 1
        prefetch_bytes = options.get("prefetch_bytes", cls.prefetch_bytes)
        return cls(
            topic=topic if isinstance(topic, Topic) else checked_name(topic, "topic"),
            group=None if group is None else checked_name(group, "group"),
            handler=handler,
            concurrency=count(concurrency, "concurrency"),
            batch_size=count(batch_size, "batch_size"),
            batch_wait=0.1 if batch_wait is None else seconds(batch_wait, "batch_wait", zero=True),
            prefetch=concurrency if prefetch is None else count(prefetch, "prefetch", least=0),
            prefetch_bytes=count(prefetch_bytes, "prefetch_bytes"),
            retry=retry or (ONCE if at_most_once or responds else Retry()),
            breaker=breaker,
            timeout=None if timeout is None else seconds(timeout, "timeout"),
            dedup=dedup,
            lease=seconds(options.get("lease", cls.lease), "lease"),
            max_lease=seconds(options.get("max_lease", cls.max_lease), "max_lease"),
            max_crashes=count(options.get("max_crashes", cls.max_crashes), "max_crashes"),
            middleware=checked_middleware(options.get("middleware", ())),
            accepts=filter_for(options.get("route"), options.get("where")),
            at_most_once=at_most_once,
            start=None if start is None else since(start, "start"),
            responds=responds,
            holds_keys=on_dead == "hold",
            rate=None if rate is None else per_second(rate, "rate"),
            per=per,
        )

    @property
    def handlers(self) -> list[Handler]:
        if self.by_type is None:
            return [self.handler]
        return list({id(handler): handler for handler in self.by_type.handlers.values()}.values())

    @property
    def slots(self) -> int:
        """How many messages may be with the handler at once."""
        return self.concurrency * self.batch_size

    @property
    def keeps_failures(self) -> bool:
        """Whether it has dead letters, and looks for messages that kill workers."""
        return self.group is not None and not self.at_most_once

    @property
    def topic_name(self) -> str:
        return self.topic if isinstance(self.topic, str) else self.topic.name

    @property
    def label(self) -> str:
        """The subscription's name in logs and in `Health.reasons`."""
        return f"{self.topic_name}/{self.group or '(temporary)'}"

    def definition(self, topics: Mapping[str, Topic[Any]]) -> Topic[Any]:
        """Its topic. A name stands for the one of `topics` that has it, if there is one."""
        topic = self.topic
        return topic if isinstance(topic, Topic) else topics.get(topic) or Topic(topic)

    def model(self, topic: Topic[Any]) -> Any:
        """The type that validates this subscription's messages, if any."""
        return topic.model if self.by_type or self.handler.model is None else self.handler.model

    def decoder(self, topic: Topic[Any], limit: int = 0) -> Decoder:
        """What turns a body into the handler's payload. `limit` is `max_body_bytes`."""
        model, carried = self.model(topic), types_of(topic)
        # A handler of a base class, or of a class of its own, takes a message whichever it is.
        chooses = self.by_type or carried.has_any(members_of(model))
        return decoder_for(model, topic.codec, topic.name, limit, carried if chooses else None)
