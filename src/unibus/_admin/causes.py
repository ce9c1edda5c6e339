"""Grouping dead letters by what went wrong."""

from __future__ import annotations

import re
from dataclasses import dataclass
from datetime import datetime

from unibus._api.dead_letter import DeadLetter

_WORD = re.compile(r"([\w-]+)")


@dataclass
class Cause:
    words: list[str]
    count: int
    first_failed_at: datetime
    last_failed_at: datetime
    example_id: str

    @property
    def text(self) -> str:
        """The error, with * for the words that vary. `mentions` takes it as it is."""
        return "".join(self.words)


class Causes:
    """Errors share a cause if they differ only in words with digits, as ids and amounts have."""

    def __init__(self) -> None:
        self._causes: dict[tuple[str, ...], Cause] = {}

    def __getitem__(self, shape: tuple[str, ...]) -> Cause:
        return self._causes[shape]

    def add(self, entry: DeadLetter, most: int | None = None) -> tuple[str, ...] | None:
        """Returns the shape that names its cause, or None if that would be more than `most`."""
        kind, colon, message = entry.error.partition("\n")[0].partition(": ")
        words, when = [kind + colon, *_WORD.split(message)], entry.failed_at
        shape = (kind, *("0" if re.search(r"\d", word) else word for word in words[1:]))
        if len(self._causes) == most and shape not in self._causes:
            return None
        cause = self._causes.setdefault(shape, Cause(words, 0, when, when, entry.id))
        cause.words = [a if a == b else "*" for a, b in zip(cause.words, words, strict=True)]
        cause.count += 1
        cause.first_failed_at = min(cause.first_failed_at, when)
        cause.last_failed_at = max(cause.last_failed_at, when)
        return shape

    def commonest_first(self) -> list[Cause]:
        return sorted(self._causes.values(), key=lambda cause: (-cause.count, cause.text))


def mentions(error: str, pattern: str) -> bool:
    """Whether an error contains the pattern, in any case. A * stands for any text."""
    rest = error.casefold()
    for piece in filter(None, pattern.casefold().split("*")):
        _, found, rest = rest.partition(piece)
        if not found:
            return False
    return True
