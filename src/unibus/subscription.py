"""A handler, and the options that it was registered with."""

from __future__ import annotations

import inspect
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from unibus.codec import Decoder, decoder_for
from unibus.dedup import Dedup
from unibus.errors import ConfigError
from unibus.message import Message
from unibus.middleware.base import Middleware
from unibus.retry import Retry
from unibus.topic import Topic


@dataclass(frozen=True)
class Handler:
    """A user's function, and what its signature asks for."""

    function: Callable[[Any], Any]
    is_async: bool
    wants_message: bool
    model: Any
    """The annotated payload type, or None to take the topic's."""

    @property
    def name(self) -> str:
        return _name_of(self.function)

    @classmethod
    def inspect(cls, function: Callable[..., Any], scope: Mapping[str, Any]) -> Handler:
        """Read a function's signature. `scope` has the names that its annotation may use."""
        name = _name_of(function)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"The handler {name} is a generator, so its body would never run.")
        try:
            signature = inspect.signature(function)
            signature.bind(None)
        except (TypeError, ValueError):
            raise ConfigError(f"The handler {name} must take one positional argument.") from None
        model = next(iter(signature.parameters.values())).annotation
        if model is inspect.Parameter.empty:
            model = None
        else:
            holder = types.SimpleNamespace(__annotations__={"model": model})
            target = inspect.unwrap(getattr(function, "func", function))
            module = inspect.getmodule(target)
            names = getattr(target, "__globals__", vars(module) if module else {})
            try:
                model = typing.get_type_hints(holder, names, scope, include_extras=True)["model"]
            except Exception as error:
                raise ConfigError(
                    f"Cannot read the annotation of the handler {name} ({error}). Its type "
                    "validates each message, so import or define it before the handler."
                ) from None
        wants_message = model is Message or typing.get_origin(model) is Message
        if wants_message:
            model = next(iter(typing.get_args(model)), None)
        is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        return cls(function, is_async, wants_message, model)


def _name_of(function: object) -> str:
    return getattr(function, "__qualname__", type(function).__qualname__)


@dataclass(frozen=True, kw_only=True)
class Subscription:
    """What `Bus.subscribe` recorded."""

    topic: Topic[Any] | str
    group: str | None
    """None for a temporary subscription."""
    handler: Handler
    concurrency: int
    prefetch: int
    retry: Retry
    timeout: float | None
    dedup: Dedup | None
    lease: float
    max_lease: float
    max_crashes: int
    middleware: tuple[Middleware, ...]

    @property
    def topic_name(self) -> str:
        return self.topic if isinstance(self.topic, str) else self.topic.name

    @property
    def label(self) -> str:
        """The subscription's name in logs and in `Health.reasons`."""
        return f"{self.topic_name}/{self.group or '(temporary)'}"

    def model(self, topic: Topic[Any]) -> Any:
        """The type that validates this subscription's messages, if any."""
        return topic.model if self.handler.model is None else self.handler.model

    def decoder(self, topic: Topic[Any]) -> Decoder:
        """What turns a body into the handler's payload."""
        return decoder_for(self.model(topic), topic.codec)
