"""Which of a topic's messages a group wants."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from unibus._codec import wire
from unibus.driver.headers import MAX_ROUTE, WORD, is_route
from unibus.errors import ConfigError, InvalidMessage

_PATTERN = re.compile(rf"({WORD}|[*#])(\.({WORD}|[*#]))*")

Filter: TypeAlias = Callable[[Mapping[str, str]], bool]
"""Takes a message's headers, as they are on the wire."""


def checked_route(route: str) -> str:
    if not is_route(route):
        raise InvalidMessage(
            f'The route {route!r} must be dot-separated words of ASCII letters, digits, "_" and '
            f'"-", at most {MAX_ROUTE} characters in all.'
        )
    return route


class RouteFilter:
    """A test for any of the route patterns and all of the headers."""

    def __init__(self, route: list[str] | None, where: dict[str, list[str]]) -> None:
        self.route = route
        self.where = where
        self._patterns = None if route is None else [_words(pattern) for pattern in route]
        self._wanted = {name: set(values) for name, values in where.items()}

    def __call__(self, headers: Mapping[str, str]) -> bool:
        # A retry or a redrive was accepted once. It is owed to the group, whatever its filter now.
        if wire.ATTEMPT in headers or wire.REDRIVE in headers:
            return True
        if self._patterns is not None:
            words = headers[wire.ROUTE].split(".") if headers.get(wire.ROUTE) else []
            if not any(_matches(pattern, words) for pattern in self._patterns):
                return False
        user = wire.user_headers(headers) if self._wanted else {}
        # Metadata such as ce-type is not among the user's headers, unless they gave one that name.
        return all(
            user.get(name) in values or headers.get(name) in values
            for name, values in self._wanted.items()
        )


def filter_for(
    route: str | Iterable[str] | None, where: Mapping[str, str | Iterable[str]] | None
) -> Filter | None:
    """A filter from what a user passed, or None if every message will do."""
    if route is None and not where:
        return None
    patterns = None if route is None else sorted(_texts(route, "route"))
    if not isinstance(where or {}, Mapping):
        raise ConfigError("where must map header names to values.")
    wanted = {name: sorted(_texts(v, f"where[{name!r}]")) for name, v in (where or {}).items()}
    return RouteFilter(patterns, wanted)


def _texts(value: object, what: str) -> list[str]:
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    texts = [item for item in items if isinstance(item, str)]
    if not texts or len(texts) < len(items):
        raise ConfigError(f"{what} must be text or a list of texts, not {value!r}.")
    return texts


def _words(pattern: str) -> list[str]:
    if not _PATTERN.fullmatch(pattern):
        raise ConfigError(
            f'The route pattern {pattern!r} must be dot-separated words, "*" for any one word '
            'and "#" for any number of words.'
        )
    return pattern.split(".")


def _matches(pattern: list[str], words: list[str]) -> bool:
    reached = {0}  # How many of the words the pattern so far can have used up.
    for part in pattern:
        if part == "#":
            reached = set(range(min(reached), len(words) + 1))
        else:
            reached = {n + 1 for n in reached if n < len(words) and part in ("*", words[n])}
        if not reached:
            return False
    return len(words) in reached
