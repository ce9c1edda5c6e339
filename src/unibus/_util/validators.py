"""Checks on the small values that users pass: names, durations and counts."""

import math
import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, TypeAlias

from unibus.errors import ConfigError

Duration: TypeAlias = float | timedelta | str

MAX_NAME = 200
_NAME = re.compile(r"[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*")
_NUMBER = r"[0-9]+(?:\.[0-9]+)?|\.[0-9]+"
_PART = re.compile(rf"({_NUMBER}) *([a-z]+) *")
_RATE = re.compile(rf"({_NUMBER}) *(?:/|per ) *([0-9.]?)(.*)")
_UNITS = {
    spelling: length
    for length, spellings in (
        (0.001, "ms millisecond milliseconds"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hrs hour hours"),
        (86_400, "d day days"),
        (604_800, "w week weeks"),
    )
    for spelling in spellings.split()
}


def checked_name(name: object, kind: str) -> str:
    """The name of a topic, a group or a namespace."""
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ConfigError(
            f"The {kind} name {name!r} must be dot-separated words of ASCII letters, digits, "
            '"_" and "-".'
        )
    if len(name) > MAX_NAME:
        raise ConfigError(f"The {kind} name has {len(name)} characters; the limit is {MAX_NAME}.")
    return name


def seconds(value: object, what: str, *, zero: bool = False) -> float:
    """A duration: a number of seconds, a `timedelta`, or text such as "90", "1h30m" or "2 days"."""
    result = math.nan
    if isinstance(value, timedelta):
        result = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        result = float(value)
    elif isinstance(value, str):
        result = _length(value.strip().lower())
    if not math.isfinite(result) or result < 0 or (result == 0 and not zero):
        raise ConfigError(
            f"{what} must be a duration {'of zero or more' if zero else 'above zero'} "
            f'(seconds, a timedelta, or text such as "5m"), not {value!r}.'
        )
    return result


def _length(text: str) -> float:
    """NaN unless the text is a duration."""
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if not re.fullmatch(f"(?:{_PART.pattern})+", text):
        return math.nan
    return sum(float(number) * _UNITS.get(unit, math.nan) for number, unit in _PART.findall(text))


def per_second(value: object, what: str) -> float:
    """A rate, from text such as "50/s", "100 per minute" or "5/10m"."""
    match = _RATE.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    period = _length((match[2] or "1") + match[3]) if match and match[3][-1:].isalpha() else 0
    if not (match and period and 0 < (rate := float(match[1]) / period) < math.inf):
        raise ConfigError(
            f'{what} must be a number above zero for each length of time, such as "50/s", '
            f'"100/min" or "5/10m", not {value!r}.'
        )
    return rate


def since(value: object, what: str) -> float:
    """A point to replay from, in seconds since the epoch. "earliest" is 0."""
    if value == "earliest":
        return 0.0
    if not (isinstance(value, datetime) and value.tzinfo):
        raise ConfigError(
            f'{what} must be "earliest" or a datetime with a time zone, not {value!r}.'
        )
    return max(0.0, value.timestamp())


def count(value: object, what: str, *, least: int = 1) -> int:
    """A whole number."""
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise ConfigError(f"{what} must be a whole number of {least} or more, not {value!r}.")
    return value


def arguments(scope: Mapping[str, Any], *others: str) -> dict[str, Any]:
    """A method's arguments by name, from its `locals()` before anything is assigned."""
    return {name: value for name, value in scope.items() if name not in ("self", *others)}
