"""`Depends`, and reading from a function's signature what it needs."""

from __future__ import annotations

import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from unibus._api.message import Message
from unibus._codec.events import evaluated, taken_apart
from unibus._util.text import suggest
from unibus.errors import ConfigError

_SCOPES = ("message", "bus")
_FORM = "Annotated[TYPE, unibus.Depends(FUNCTION)]"


@dataclass(frozen=True)
class Depends:
    """In `Annotated`, says that a parameter gets what `provider` returns or yields.

    The provider is a function or a generator, async or plain, and may have dependencies itself.
    With the scope "message" it runs once for each call of a handler, and is closed before the
    acknowledgement. With "bus" it runs once at start-up, and is closed at the stop.
    """

    provider: Callable[..., Any] = field(compare=False)
    scope: Literal["message", "bus"] = "message"
    _key: Hashable = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not callable(self.provider):
            raise ConfigError(
                f"Depends takes a function, not a {type(self.provider).__name__}. Pass it without "
                "calling it."
            )
        if self.scope not in _SCOPES:
            raise ConfigError(f"Unknown scope {self.scope!r}.{suggest(str(self.scope), _SCOPES)}")
        object.__setattr__(self, "_key", key_of(self.provider))


class GivenBus:
    """The base of `Bus`. A parameter that is annotated with it gets the running bus."""


@dataclass(frozen=True)
class Dependency:
    """A provider, with what its own parameters need."""

    provider: Callable[..., Any]
    key: Hashable
    scope: str
    needs: Needs
    is_async: bool
    yields: bool


Needs: TypeAlias = Mapping[str, Dependency | Literal["bus", "message"]]
"""What to pass for each parameter, by name."""


def key_of(provider: Callable[..., Any]) -> Hashable:
    """What tells providers apart. One that has no hash, such as a dataclass, is only itself."""
    try:
        hash(provider)
    except TypeError:
        return id(provider)
    return provider


def name_of(function: object) -> str:
    function = function.func if isinstance(function, functools.partial) else function
    return getattr(function, "__qualname__", type(function).__qualname__)


def body_of(function: Any) -> Any:
    """The function that a call ends in, behind partials, decorators, instances and classes."""
    function = inspect.unwrap(typing.get_origin(function) or function)
    if isinstance(function, functools.partial):
        return body_of(function.func)
    if inspect.isroutine(function):
        return function
    inner = function.__init__ if isinstance(function, type) else type(function).__call__  # type: ignore[misc]
    return body_of(inner) if inspect.isfunction(inspect.unwrap(inner)) else function


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    function = typing.get_origin(function) or function
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        # Or a name under TYPE_CHECKING would raise, even in an annotation that is never needed.
        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def annotation_of(function: Callable[..., Any], annotation: Any, scope: Mapping[str, Any]) -> Any:
    """One of a function's annotations, evaluated. `scope` has the local names that it may use."""
    module = inspect.getmodule(body := body_of(function))
    names = getattr(body, "__globals__", vars(module) if module else {})
    return evaluated(annotation, names, scope)


def needs_of(
    function: Callable[..., Any],
    parameters: Iterable[inspect.Parameter],
    scope: Mapping[str, Any],
    within: tuple[Depends, ...] = (),
) -> Needs:
    """What some parameters of a function need. `within` are the dependencies that led to it."""
    needs: dict[str, Dependency | Literal["bus", "message"]] = {}
    bound = function.keywords if isinstance(function, functools.partial) else {}
    for parameter in parameters:
        many = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if not many and parameter.name not in bound:
            need = _need(function, parameter, scope, within)
            if need is not None:
                needs[parameter.name] = need
    return needs


def dependency(
    depends: Depends, scope: Mapping[str, Any], within: tuple[Depends, ...] = ()
) -> Dependency:
    provider = depends.provider
    if any(depends._key == outer._key for outer in within):
        raise ConfigError(f"The dependency {name_of(provider)} depends on itself.")
    try:
        parameters = list(signature_of(provider).parameters.values())
    except ValueError:  # A built-in, such as dict.
        parameters = []
    needs = needs_of(provider, parameters, scope, (*within, depends))
    body = body_of(provider)  # A generator may be a context manager already.
    yields = inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body)
    awaits = inspect.iscoroutinefunction(provider) or inspect.iscoroutinefunction(body)
    is_async = awaits or inspect.isasyncgenfunction(body)
    return Dependency(provider, depends._key, depends.scope, needs, is_async, yields and not awaits)


def wants_message(needs: Needs) -> bool:
    return any(
        wants_message(need.needs) if isinstance(need, Dependency) else need == "message"
        for need in needs.values()
    )


def _need(
    function: Callable[..., Any],
    parameter: inspect.Parameter,
    scope: Mapping[str, Any],
    within: tuple[Depends, ...],
) -> Dependency | Literal["bus", "message"] | None:
    who = f'The parameter "{parameter.name}" of {name_of(function)}'
    optional = parameter.default is not parameter.empty
    annotation = None
    try:
        annotation = annotation_of(function, parameter.annotation, scope)
        kinds, notes = taken_apart(annotation)
    except Exception as error:
        # An alias that cannot be read may hide a Depends.
        if not optional or annotation is not None or "Depends" in str(parameter.annotation):
            raise ConfigError(
                f"{who} has an annotation that cannot be read ({error}). Import or define what it "
                "names before the function, and not only under TYPE_CHECKING."
            ) from None
        kinds, notes = [], []
    kinds = [typing.get_origin(kind) or kind for kind in kinds if kind is not types.NoneType]
    kind = kinds[0] if len(set(map(id, kinds))) == 1 else None
    for note in (*notes, parameter.default):
        if type(note).__module__.partition(".")[0] in ("fastapi", "fast_depends"):
            raise ConfigError(f"{who} has another library's {name_of(note)}. Write {_FORM}.")
    if isinstance(parameter.default, Depends) or any(note is Depends for note in notes):
        raise ConfigError(f"{who} must be written {_FORM}.")
    depends = next((note for note in reversed(notes) if isinstance(note, Depends)), None)
    if depends is None and optional:
        return None
    if parameter.kind is parameter.POSITIONAL_ONLY:
        raise ConfigError(f"{who} is positional only, and unibus passes it by name.")
    if depends is None and isinstance(kind, type) and issubclass(kind, GivenBus):
        return "bus"
    if depends is None and kind is not Message:
        raise ConfigError(
            f"{who} gets nothing: a handler takes one positional argument. Write {_FORM}, annotate "
            "it as Bus, or give it a default."
        )
    if within and within[-1].scope == "bus" and (depends is None or depends.scope == "message"):
        raise ConfigError(
            f'{who} lasts for one message, but its function has scope="bus". Give both one scope.'
        )
    return "message" if depends is None else dependency(depends, scope, within)
