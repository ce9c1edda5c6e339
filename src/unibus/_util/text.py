"""Text from users, and text for them."""

import difflib
import functools
import traceback
from collections.abc import Iterable
from typing import Any

_WITHHELD = "(withheld, since the message is encrypted)"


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


def withheld_text(description: str) -> str:
    """What `describe_error` gave, without the message."""
    return f"{description.partition(':')[0]}: {_WITHHELD}"


def withheld(error: BaseException) -> Exception:
    """A stand-in with an exception's name and stack, and without its text or its frames' values."""
    stand_in = _named(type(error).__module__, type(error).__qualname__)(_WITHHELD)
    stand_in.add_note("".join(traceback.format_tb(error.__traceback__)).rstrip())
    return stand_in


@functools.lru_cache(256)
def _named(module: str, name: str) -> type[Exception]:
    return type(name.rpartition(".")[2], (Exception,), {"__module__": module, "__qualname__": name})
