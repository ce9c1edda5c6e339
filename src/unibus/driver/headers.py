"""The headers that adapters know, and carrying any others over a broker that takes only some."""

import json
import re
from collections.abc import Callable, Mapping
from datetime import datetime

from pydantic import TypeAdapter

FOLDED = "unibus-folded"
"""The header that holds, as a JSON object in ASCII, the headers that a broker cannot carry."""

MAX_ROUTE = 128
WORD = r"[A-Za-z0-9_-]+"
_ROUTE = re.compile(rf"{WORD}(\.{WORD})*")
_HEADERS = TypeAdapter(dict[str, str])


class Header:
    """The names of the headers that an adapter may map to what its broker has."""

    SPEC_VERSION = "ce-specversion"
    ID = "ce-id"
    SOURCE = "ce-source"
    TYPE = "ce-type"
    TIME = "ce-time"
    KEY = "ce-partitionkey"
    CONTENT_TYPE = "content-type"
    ROUTE = "unibus-route"
    NOT_BEFORE = "unibus-not-before"
    """When a delayed or retried message is due, in RFC 3339."""
    TOMBSTONE = "unibus-tombstone"
    """Is "1" on another producer's message that has no body at all, as opposed to an empty one."""
    UNREADABLE = "unibus-unreadable"
    """Why an adapter had to alter another producer's message. It becomes a dead letter."""


def is_route(route: object) -> bool:
    """Whether a value, which another producer may have written, can be a message's route."""
    return isinstance(route, str) and len(route) <= MAX_ROUTE and bool(_ROUTE.fullmatch(route))


def due_time(headers: Mapping[str, str], now: float) -> float:
    """When a message that is stored now falls due, which is when its retention should begin."""
    try:
        text = headers.get(Header.NOT_BEFORE)
        return max(now, datetime.fromisoformat(text).timestamp()) if text else now
    except (ValueError, OverflowError):
        return now


encode_headers = json.JSONEncoder(separators=(",", ":")).encode
"""Headers as one line of printable ASCII, as for a column of a table."""


def from_json(text: str) -> dict[str, str] | None:
    """The inverse of `encode_headers`, or None if another producer wrote something else."""
    try:
        headers = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if isinstance(headers, dict) and all(isinstance(value, str) for value in headers.values()):
        return headers
    return None


def headers_size(headers: Mapping[str, str]) -> int:
    """An upper bound on the bytes that headers take on the wire, folded or not."""
    return len(encode_headers(headers)) + 8 * len(headers) + 64


def fold_headers(
    headers: Mapping[str, str], carries: Callable[[str, str], bool], limit: int | None = None
) -> dict[str, str]:
    """Move the headers that the broker would refuse, alter or act on into one header.

    `carries(name, value)` says whether a header survives as it is. With `limit`, the result has
    at most that many headers, and the earliest stay unfolded.
    """
    plain: dict[str, str] = {}
    folded: dict[str, str] = {}
    for name, value in headers.items():
        (plain if name != FOLDED and carries(name, value) else folded)[name] = value
    while limit is not None and len(plain) + bool(folded) > limit:
        name, value = plain.popitem()
        folded[name] = value
    if folded:
        plain[FOLDED] = encode_headers(folded)
    return plain


def unfold_headers(headers: dict[str, str]) -> dict[str, str]:
    """Undo `fold_headers`, in place."""
    if FOLDED in headers and (folded := from_json(headers[FOLDED])) is not None:
        del headers[FOLDED]
        headers.update(folded)
    return headers


def decode_headers(text: str) -> dict[str, str]:
    """The headers of a row. One that was edited into nonsense must not block its group."""
    try:
        return _HEADERS.validate_json(text)
    except ValueError:  # It also refuses lone surrogates, which a header may have.
        pass
    try:
        headers = json.loads(text)
        return {name: v if type(v) is str else encode_headers(v) for name, v in headers.items()}
    except (ValueError, AttributeError, RecursionError):
        return {}
