"""Checks on the small values that users pass: names, durations and counts."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any, TypeAlias

from unibus.errors import ConfigError

Duration: TypeAlias = float | timedelta | str

MAX_NAME = 200
_NAME = re.compile(r"[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*")
_DURATION = re.compile(r"([0-9]*\.?[0-9]+) *(ms|s|m|h|d|)", re.IGNORECASE)
_RATE = re.compile(r"([0-9]*\.?[0-9]+) */ *([smh])", re.IGNORECASE)
_UNITS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}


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
    """A duration: a number of seconds, a `timedelta`, or text such as "90", "5m" or "14d"."""
    result = math.nan
    if isinstance(value, timedelta):
        result = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        result = float(value)
    elif isinstance(value, str) and (match := _DURATION.fullmatch(value.strip())):
        result = float(match[1]) * _UNITS[match[2].lower()]
    if not math.isfinite(result) or result < 0 or (result == 0 and not zero):
        raise ConfigError(
            f"{what} must be a duration {'of zero or more' if zero else 'above zero'} "
            f'(seconds, a timedelta, or text such as "5m"), not {value!r}.'
        )
    return result


def per_second(value: object, what: str) -> float:
    """A rate, from text such as "50/s", "100/m" or "1000/h"."""
    match = _RATE.fullmatch(value.strip()) if isinstance(value, str) else None
    if match is None or not 0 < float(match[1]) < math.inf:
        raise ConfigError(
            f'{what} must be a number above zero for each second, minute or hour, such as "50/s", '
            f'"100/m" or "1000/h", not {value!r}.'
        )
    return float(match[1]) / _UNITS[match[2].lower()]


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
