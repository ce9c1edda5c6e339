"""Envelopes as Kafka records, in the binary mode of the CloudEvents binding: format version 1."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from unibus.driver import FOLDED, Header, fold_headers, unfold_headers

DUE = "unibus-due"
"""On a record in a retry topic: when it comes out, in milliseconds since the epoch."""

Headers = list[tuple[str, bytes]]


class Escaped(str):
    """A header's name that was not UTF-8."""


@lru_cache(maxsize=1024)
def _outgoing(name: str) -> str | None:
    """A header's name on the wire, or None if it would be mistaken for another there."""
    if name.startswith("ce_") or name in (DUE, FOLDED):
        return None
    return "ce_" + name[3:] if name.startswith("ce-") else name


_ordinary: dict[str, str] = {}
"""What the headers that were seen, and need no more than decoding, are called in unibus."""


def _incoming(spelled: str) -> str:
    name = "ce-" + spelled[3:] if spelled.startswith("ce_") else str(spelled)
    if name not in (DUE, FOLDED) and "\\x" not in name:  # An `Escaped` one must stay noticed.
        if len(_ordinary) >= 1024:
            _ordinary.clear()
        _ordinary[spelled] = name
    return name


def _carries(name: str, value: str) -> bool:
    try:
        (name + value).encode()
    except UnicodeEncodeError:
        return False
    return _outgoing(name) is not None


def encode_headers(headers: Mapping[str, str]) -> Headers:
    try:
        plain = [
            (spelled, value.encode())
            for name, value in headers.items()
            if (spelled := _outgoing(name)) is not None
        ]
        if len(plain) == len(headers):
            return plain
    except UnicodeEncodeError:
        pass
    folded = fold_headers(headers, _carries)
    return [(_outgoing(name) or name, value.encode()) for name, value in folded.items()]


def decode_headers(pairs: Sequence[tuple[str, Any]], key: bytes | None) -> dict[str, str]:
    """Headers as text. A value is bytes or None. Of a name that repeats, the last value counts."""
    headers = {}
    try:
        for name, value in pairs:
            headers[_ordinary[name]] = value.decode()
    except (KeyError, AttributeError, UnicodeDecodeError):
        headers = {_incoming(n): (v or b"").decode("utf-8", "backslashreplace") for n, v in pairs}
        headers.pop(DUE, None)
        unfold_headers(headers)
        if any(type(name) is Escaped for name, _ in pairs):
            headers[Header.UNREADABLE] = "a header's name is not UTF-8, and has been escaped."
    if key and Header.KEY not in headers:
        headers[Header.KEY] = key.decode("utf-8", "surrogateescape")
    return headers


def encode_key(key: str) -> bytes:
    """A key that came as bytes that are not UTF-8 goes out as the same bytes."""
    return key.encode("utf-8", "surrogateescape")


def encode_due(when: float) -> tuple[str, bytes]:
    return DUE, b"%d" % math.ceil(when * 1000)


def decode_due(pairs: Iterable[tuple[str, bytes | None]]) -> float:
    for name, value in pairs:
        if name == DUE and value and value.isdigit() and len(value) < 16:
            return int(value) / 1000
    return 0.0
