"""A user's function as a handler, and the handlers of a group that has one for each type."""

import inspect
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from unibus._api import depends
from unibus._api.depends import Depends, Needs, name_of
from unibus._api.message import Batch, Message
from unibus._codec.events import EventTypes, members_of, taken_apart
from unibus._codec.events import name_of as event_name
from unibus.errors import ConfigError

UNKNOWN_WAIT = 3600.0


@dataclass(frozen=True)
class Handler:
    """A user's function, and what its signature asks for."""

    function: Callable[..., Any]
    is_async: bool
    wants: type[Message[Any]] | type[Batch[Any]] | None
    """What the payload comes in, if anything."""
    model: Any
    """The annotated payload type, or None to take the topic's."""
    needs: Needs = field(default_factory=dict, compare=False)

    @property
    def name(self) -> str:
        return name_of(self.function)

    @classmethod
    def inspect(cls, function: Callable[..., Any], scope: Mapping[str, Any]) -> Self:
        """Read a function's signature. `scope` has the names that its annotations may use."""
        name = name_of(function)
        calls = function, type(function).__call__
        if any(inspect.isgeneratorfunction(f) or inspect.isasyncgenfunction(f) for f in calls):
            raise ConfigError(f"The handler {name} is a generator, so its body would never run.")
        try:
            signature = depends.signature_of(function)
            signature.bind_partial(None)
        except (TypeError, ValueError):
            raise ConfigError(f"The handler {name} must take one positional argument.") from None
        first, *others = signature.parameters.values()
        model, members, notes = None, list[Any](), list[Any]()
        if first.annotation is not first.empty:
            try:
                model = depends.annotation_of(function, first.annotation, scope)
                members, notes = taken_apart(model)
            except Exception as error:
                raise ConfigError(
                    f"Cannot read the annotation of the handler {name} ({error}). Its type "
                    "validates each message, so import or define it before the handler."
                ) from None
        if any(isinstance(note, Depends) for note in (*notes, first.default)):
            raise ConfigError(f"The handler {name} gets the message first. Put Depends after it.")
        members = [member for member in members if member is not types.NoneType]
        kinds = [typing.get_origin(member) or member for member in members]
        if wants := next((kind for kind in kinds if kind is Message or kind is Batch), None):
            if any(kind is not wants for kind in kinds):
                raise ConfigError(f"The handler {name} must take {wants.__name__}[A | B], whole.")
            models = tuple(next(iter(typing.get_args(member)), None) for member in members)
            model = None if None in models else typing.Union[models]  # noqa: UP007
        needs = depends.needs_of(function, others, scope)
        if wants is Batch and depends.wants_message(needs):
            raise ConfigError(f"The handler {name} takes a Batch, so nothing of it gets a Message.")
        is_async = any(map(inspect.iscoroutinefunction, calls))
        return cls(function, is_async, wants, model, needs)


class HandlersByType:
    """A message goes to the handler of its class, or else of that class's nearest base."""

    def __init__(self, types: EventTypes, unknown: str, unknown_wait: float) -> None:
        self.types = types
        self.unknown = unknown
        """What to do with a type that the topic's model lacks: "wait", "skip" or "dead"."""
        self.unknown_wait = unknown_wait
        self.handlers: dict[type, Handler] = {}

    def add(self, handler: Handler) -> None:
        who = f"The handler {handler.name}"
        if handler.wants is Batch:
            raise ConfigError(f"{who} takes a Batch. Use subscribe() for that, with the union.")
        classes = members_of(handler.model)
        for cls in classes:
            if not self._can_arrive(cls):
                known = ", ".join(member.__name__ for member in self.types.classes)
                found = "has no type" if cls is None else f"takes {getattr(cls, '__name__', cls)}"
                raise ConfigError(
                    f'{who} {found}, and "{self.types.topic}" carries {known}. Annotate it with '
                    "one of those, or add its class to the topic's model."
                )
            if cls in self.handlers:
                raise ConfigError(
                    f"{who} and {self.handlers[cls].name} both take {cls.__name__}. Each handler "
                    "that should see it needs a group of its own."
                )
        self.handlers |= dict.fromkeys(classes, handler)

    def choose(self, cls: type) -> type | None:
        """The key in `handlers` for a payload's class, if any handler wants it."""
        return next((base for base in cls.__mro__ if base in self.handlers), None)

    def _can_arrive(self, cls: object) -> bool:
        if not isinstance(cls, type):
            return False
        # A subclass without a name of its own arrives as its base.
        named = self.types.find(event_name(cls) or "") is cls
        return named or any(cls in member.__mro__ for member in self.types.classes)
