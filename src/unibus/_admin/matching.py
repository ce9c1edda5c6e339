"""Searching text that has ids in it.

Any short word occurs by chance inside some random id, and what a search finds may then be purged.
So a number or an id matches only whole, or by a long prefix. Both sides are put in a form for which
a plain test of containment does that: text in lower case, and ids in upper case between two marks.
"""

import json
import re
import unicodedata
from collections.abc import Iterable

_LONG_PREFIX = 8
_OPEN, _CLOSE = "\x02", "\x03"
_ID = re.compile(
    r"""(?<![a-z0-9]) (?:
        [0-9a-f]{8}[0-9a-f-]*              # Hexadecimal, or a UUID
        | [0-9]+
        | (?:[a-z]*+[0-9]){3}[a-z0-9]*+    # More digits than a name such as Base64Error has
    ) (?![a-z0-9])""",
    re.VERBOSE,
)
_BETWEEN_DATE_AND_TIME = re.compile(r"t(?<=-\d\dt)(?=\d\d:)")
_ESCAPED = re.compile(r"\\\\|(?:\\u[0-9a-fA-F]{4})+")


def unescaped(text: str) -> str:
    """With JSON's \\u escapes as the characters that they stand for."""
    return _ESCAPED.sub(lambda m: m[0] if m[0][1] != "u" else json.loads(f'"{m[0]}"'), text)


def searchable(texts: Iterable[str | None], ids: Iterable[str | None] = ()) -> str:
    """What `patterns` are looked for in. `ids` count as ids, whatever they look like."""
    return "\n".join([*map(_marked, filter(None, texts)), *map(_as_id, filter(None, ids))])


def patterns(word: str) -> tuple[str, str]:
    """A word matches if either of these is in what `searchable` gave."""
    as_id = _as_id(word)
    return _or_prefix(_marked(word)), as_id[:-1] if len(word) >= _LONG_PREFIX else as_id


def mentions(error: str, pattern: str) -> bool:
    """Whether an error contains the pattern, in any case. A * stands for any text."""
    rest, (*starred, last) = _marked(error), map(_marked, pattern.split("*"))
    for piece in filter(None, [*(each.removesuffix(_CLOSE) for each in starred), _or_prefix(last)]):
        _, found, rest = rest.partition(piece)
        if not found:
            return False
    return True


def _marked(text: str) -> str:
    text = unicodedata.normalize("NFC", unescaped(text).casefold())
    text = _BETWEEN_DATE_AND_TIME.sub(" ", text)
    return _ID.sub(lambda id: f"{_OPEN}{id[0].upper()}{_CLOSE}", text)


def _as_id(id: str) -> str:
    return f"{_OPEN}X{id.casefold().encode(errors='backslashreplace').hex().upper()}{_CLOSE}"


def _or_prefix(marked: str) -> str:
    is_long = len(marked.rpartition(_OPEN)[2]) > _LONG_PREFIX
    return marked.removesuffix(_CLOSE) if is_long else marked
