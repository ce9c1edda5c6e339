"""Grouping dead letters by their error."""

import re
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from http import HTTPStatus
from typing import TypeAlias

from unibus._api.dead_letter import DeadLetter

_WORD = re.compile(r"([\w-]+)")
_DIGIT = re.compile(r"\d")
_STATUSES = {str(status.value) for status in HTTPStatus}
_BEFORE_A_CODE = re.compile(r"(.*(code|status)|errno|error|signal|sqlstate)", re.IGNORECASE)

Shape: TypeAlias = tuple[str | None, ...]
"""An error's words, with None for those that may vary."""


@dataclass(frozen=True)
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

    def joined(self, other: "Cause") -> "Cause":
        return Cause(
            [a if a == b else "*" for a, b in zip(self.words, other.words, strict=True)],
            self.count + other.count,
            min(self.first_failed_at, other.first_failed_at),
            max(self.last_failed_at, other.last_failed_at),
            self.example_id,
        )


class Causes:
    """Errors share a cause if they differ only in words with digits, as ids and amounts have.

    Codes keep them apart: "answered 503" is not "answered 404". But "order 404" is no code if
    another error has "order 17", so shapes are merged once all are known.
    """

    def __init__(self) -> None:
        self._causes: dict[Shape, Cause] = {}

    def add(self, entry: DeadLetter, most: int | None = None) -> Shape | None:
        """Returns its shape, or None if that would be more than `most`."""
        kind, colon, message = entry.error.partition("\n")[0].partition(": ")
        words, when = [kind + colon, *_WORD.split(message)], entry.failed_at
        shape = tuple(None if _may_vary(words, n) else word for n, word in enumerate(words))
        if len(self._causes) == most and shape not in self._causes:
            return None
        _gather(self._causes, shape, Cause(words, 1, when, when, entry.id))
        return shape

    def merged(self) -> tuple[dict[Shape, Shape], dict[Shape, Cause]]:
        """The shape that each one from `add` belongs to, and the causes by those."""
        varying: defaultdict[Shape, set[int]] = defaultdict(set)
        for shape in self._causes:
            varying[_outline(shape)] |= {n for n, word in enumerate(shape) if word is None}
        wider, causes = {}, dict[Shape, Cause]()
        for shape, cause in self._causes.items():
            places = varying[_outline(shape)]
            wider[shape] = tuple(None if n in places else word for n, word in enumerate(shape))
            _gather(causes, wider[shape], cause)
        return wider, causes

    def commonest_first(self) -> list[Cause]:
        return sorted(self.merged()[1].values(), key=lambda cause: (-cause.count, cause.text))


def _gather(causes: dict[Shape, Cause], shape: Shape, cause: Cause) -> None:
    causes[shape] = causes[shape].joined(cause) if shape in causes else cause


def _may_vary(words: list[str], place: int) -> bool:
    if not (place and _DIGIT.search(word := words[place])):
        return False
    is_named = len(word) <= 5 and _BEFORE_A_CODE.fullmatch(words[place - 2])
    return not (word in _STATUSES or is_named)


def _outline(shape: Shape) -> Shape:
    return shape[0], *(None if w is None or _DIGIT.search(w) else w for w in shape[1:])
