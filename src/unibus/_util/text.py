"""Text from users, and text for them."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Any


def unquoted(text: str) -> str:
    """Text without the spaces, quotes and byte-order mark that shells and editors leave on it."""
    text = text.lstrip("\ufeff").strip()
    if len(text) >= 2 and text[0] + text[-1] in ('""', "''", "\u201c\u201d", "\u2018\u2019"):
        return text[1:-1].strip()
    return text


def revealed(value: Any) -> Any:
    """The text of a pydantic secret or URL, which is how applications' settings hold one."""
    value = value.get_secret_value() if hasattr(value, "get_secret_value") else value
    return str(value) if hasattr(value, "unicode_string") else value


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the nearest choice or else all of them."""
    known = sorted(choices)
    if nearest := difflib.get_close_matches(word.lower(), known, n=1):
        return f' Did you mean "{nearest[0]}"?'
    return f" Choose from: {', '.join(known)}." if known else " There are none."


def printable(text: str) -> str:
    """Text on one line, with every character that a terminal could act on spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def describe_error(error: BaseException) -> str:
    """An exception as "Type: message"."""
    try:
        text = str(error)
    except Exception:
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
