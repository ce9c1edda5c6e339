"""Event types: the names that payload classes have on the wire."""

import contextlib
import dataclasses
import enum
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel
from typing_inspection.typing_objects import is_typealiastype

from unibus.driver import ConfigError, Header

C = TypeVar("C", bound=type)

CLASS = "unibus-class"
"""The header that says which member of a union a payload is, where it has no event name."""

MAX_TYPE = 255

DECLARED: dict[str, dict[tuple[str, str], type]] = {}
"""The classes with each event name. One that is defined again, as in a notebook, is replaced."""

_NAME = "__unibus_event__"


def event(name: str) -> Callable[[C], C]:
    """Name a payload class on the wire, as the CloudEvents `type`. A new version is a new name."""
    if not is_type_name(name):
        raise ConfigError(
            f'@event takes a name of 1 to {MAX_TYPE} printable characters, as in @event("order.'
            f'placed"), not {name!r}.'
        )

    def declare(cls: C) -> C:
        if not isinstance(cls, type) or typing.is_typeddict(cls):
            raise ConfigError(
                f'@event("{name}") goes on a class whose instances can be told apart, such as a '
                f"pydantic model or a dataclass, not on {cls!r}."
            )
        if vars(cls).get(_NAME, name) != name:
            raise ConfigError(f'{cls.__name__} is the event "{name_of(cls)}" already.')
        setattr(cls, _NAME, name)
        DECLARED.setdefault(name, {})[cls.__module__, cls.__qualname__] = cls
        return cls

    return declare


def is_type_name(name: object) -> bool:
    return isinstance(name, str) and 0 < len(name) <= MAX_TYPE and name.isprintable()


def name_of(model: object) -> str | None:
    """The event name of a class, or else of its nearest base that has one."""
    return getattr(model, _NAME, None)


def is_record(value: object) -> bool:
    """Whether a class, or an instance, is a pydantic model or a dataclass."""
    cls = value if isinstance(value, type) else type(value)
    return issubclass(cls, BaseModel) or dataclasses.is_dataclass(cls)


def evaluated(annotation: Any, names: dict[str, Any], scope: Mapping[str, Any] | None) -> Any:
    """An annotation with what it spells as text looked up, in `scope` and then in `names`."""
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    return typing.get_type_hints(holder, names, scope, include_extras=True)["value"]


def unaliased(model: Any) -> Any:
    """What an alias from a `type` statement stands for, with its arguments filled in."""
    alias = typing.get_origin(model) or model
    if not is_typealiastype(alias):
        return model
    value = alias.__value__
    # Pydantic may yet find a name that is not in the alias's module.
    with contextlib.suppress(NameError, KeyError):
        value = evaluated(value, vars(sys.modules[alias.__module__ or ""]), None)
    given: dict[Any, Any] = dict(zip(alias.__type_params__, typing.get_args(model), strict=False))
    if isinstance(value, TypeVar):
        value = given.get(value, Any)
    elif given and (free := getattr(value, "__parameters__", ())):
        value = value[tuple(given.get(each, each) for each in free)]
    return unaliased(value)


def taken_apart(model: Any) -> tuple[list[Any], list[Any]]:
    """The alternatives of a union, or the one type that is none, and all that `Annotated` adds."""
    model = unaliased(model)
    origin, arguments = typing.get_origin(model), typing.get_args(model)
    if origin is Annotated:
        members, notes = taken_apart(arguments[0])
        return members, [*notes, *arguments[1:]]
    if origin is typing.Union or origin is types.UnionType:
        parts = list(map(taken_apart, arguments))
        return [m for part in parts for m in part[0]], [n for part in parts for n in part[1]]
    return [model], []


def members_of(model: Any) -> list[Any]:
    return taken_apart(model)[0]


class NoClass(enum.Enum):
    """Why a message's headers name no class."""

    UNNAMED = enum.auto()
    """It has no type of its own, or the model has no events. Only its body can tell its class."""
    UNKNOWN = enum.auto()
    """It has a type that the model lacks."""


class EventTypes:
    """The events that a model can carry: its members, and their subclasses that have `@event`.

    A subclass counts from when it is defined, which may be after the topic.
    """

    def __init__(self, model: Any, topic: str) -> None:
        self.topic = topic
        self.members, notes = taken_apart(model)
        self.classes = [m for m in self.members if isinstance(m, type) and m is not Any]
        self.records = [cls for cls in self.classes if is_record(cls)]
        unnamed = [member for member in self.members if name_of(member) is None]
        self.only_events = unnamed != self.members and all(m is types.NoneType for m in unnamed)
        self.annotated = bool(notes)
        """Whether the model says more than its members do, as with a validator in `Annotated`."""
        self._named: dict[str, type] = {}
        for cls in self.classes:
            if (name := name_of(cls)) and self._named.setdefault(name, cls) is not cls:
                raise self._clash(name, [self._named[name], cls])
        names = [cls.__name__ for cls in self.classes]
        self.by_class_name = {c.__name__: c for c in self.classes if names.count(c.__name__) == 1}

    def find(self, name: str) -> type | None:
        """The class that has an event name. Raises `ConfigError` if several do."""
        if name in self._named or name not in DECLARED:
            return self._named.get(name)
        found = [c for c in DECLARED[name].values() if any(b in c.__mro__ for b in self.classes)]
        if len(found) > 1:
            raise self._clash(name, found)
        return found[0] if found else None

    def named(self) -> dict[str, type]:
        """Every event, by its name."""
        return {name: cls for name in sorted(DECLARED) if (cls := self.find(name))}

    def has_any(self, classes: list[Any]) -> bool:
        """Whether any of some classes is an event of this model, or one of its several members."""
        members = self.records if len(self.records) > 1 else []
        return any(cls in members or self.find(name_of(cls) or "") is cls for cls in classes if cls)

    def class_of(self, headers: Mapping[str, str]) -> type | NoClass:
        """What a message is, from its headers in the wire format."""
        name = headers.get(Header.TYPE) or self.topic
        if (cls := self.find(name)) is not None:
            return cls
        if name != self.topic and (self._named or self.named()):
            return NoClass.UNKNOWN
        return self.by_class_name.get(headers.get(CLASS, ""), NoClass.UNNAMED)

    def _clash(self, name: str, classes: list[type]) -> ConfigError:
        listed = " and ".join(f"{cls.__module__}.{cls.__qualname__}" for cls in classes)
        return ConfigError(
            f'Topic "{self.topic}": {listed} are both the event "{name}". Give each an @event of '
            "its own."
        )
