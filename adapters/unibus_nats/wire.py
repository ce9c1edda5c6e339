"""Headers as the CloudEvents NATS binding spells them. Stored data: format version 1."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from functools import lru_cache
from urllib.parse import quote, unquote

from unibus.driver import FOLDED, Header, fold_headers, unfold_headers

MAX_HEADER_BYTES = 65_535

# Percent-encoding triples some characters. Attributes that would grow by more are folded instead.
_MAX_GROWTH = 6 * 1024
OVERHEAD = _MAX_GROWTH + 2 * 1024
"""The most that encoding, and the `Nats-` headers with their subjects, add to a message."""

_NAME = re.compile(r"[!#$%&'*+\-.^_`|~0-9A-Za-z]+")
_SAFE = "".join(character for character in map(chr, range(33, 127)) if character not in '"%')


@lru_cache(maxsize=1024)
def _incoming(name: str) -> tuple[str | None, bool]:
    """What a header is called in unibus (None to drop it), and whether it is an attribute."""
    lower = name.lower()
    if lower.startswith("ce-"):
        return Header.CONTENT_TYPE if lower == "ce-datacontenttype" else lower, True
    if lower == Header.CONTENT_TYPE:
        return lower, False
    return None if name.startswith("Nats-") else name, False


@lru_cache(maxsize=1024)
def _outgoing(name: str) -> tuple[str | None, bool]:
    """What a header is called on the wire (None to fold it), and whether it is an attribute."""
    if name == Header.CONTENT_TYPE:
        return "ce-datacontenttype", True
    back, encoded = _incoming(name)
    # The server acts on `Nats-` headers, and clients take `Status` for a control message.
    special = name.lower().startswith("nats-") or name in ("Status", "Description", FOLDED)
    return name if back == name and not special and _NAME.fullmatch(name) else None, encoded


def encode(headers: Mapping[str, str], wire: dict[str, str]) -> dict[str, str]:
    """Add `headers` to `wire`, which has the `Nats-` headers."""
    folded = {}
    room = _MAX_GROWTH
    for name, value in headers.items():
        spelling, encoded = _outgoing(name)
        if spelling is None or not value:
            folded[name] = value
        elif value.isprintable() and value[0] != " " and value[-1] != " ":
            # The Go SDK takes an attribute as it stands, and other readers percent-decode it.
            if not encoded or "%" not in value or unquote(value) == value:
                wire[spelling] = value
                continue
            # Those would misread this one. The folded copy is what unibus reads.
            folded[name] = value
            if (size := len(spelling) + len(value.encode())) <= room:
                room -= size
                wire[spelling] = value
        elif not encoded:
            folded[name] = value
        else:
            text = quote(value, _SAFE, errors="replace")
            if len(text) - len(value) <= room and unquote(text) == value:
                room -= len(text) - len(value)
                wire[spelling] = text
            else:
                folded[name] = value
    if folded:
        wire.update(fold_headers(folded, lambda name, value: False))
    return wire


def decode(wire: Mapping[str, str] | None) -> dict[str, str]:
    headers = {}
    if wire:
        for spelling, value in wire.items():
            name, encoded = _incoming(spelling)
            # A structured event may repeat its datacontenttype, and Content-Type decides.
            if name is not None and not (encoded and name == Header.CONTENT_TYPE in headers):
                headers[name] = _unquote(value) if encoded and "%" in value else value
    return unfold_headers(headers) if FOLDED in headers else headers


def _unquote(value: str) -> str:
    try:
        return unquote(value, errors="strict")
    except UnicodeDecodeError:
        return value  # Its producer does not encode, and meant the percent sign.


def parse(block: bytes) -> dict[str, str]:
    """The headers of a stored message, which the JetStream API returns unparsed."""
    pairs = (line.decode(errors="replace").partition(":") for line in block.split(b"\r\n")[1:])
    return {name.strip(): value.strip() for name, colon, value in pairs if colon}


def size(wire: Mapping[str, str]) -> int:
    """The bytes of a header block, which count against the server's `max_payload`."""
    return len("".join([*wire, *wire.values()]).encode()) + 4 * len(wire) + 12


def timestamp(when: float) -> str:
    return datetime.fromtimestamp(when, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def schedule(when: float) -> str:
    return f"@at {timestamp(when)}"


def scheduled_for(wire: Mapping[str, str]) -> float | None:
    """The inverse of `schedule`, from a stored message's headers."""
    text = wire.get("Nats-Schedule", "").removeprefix("@at ")
    try:
        return datetime.fromisoformat(text).timestamp()
    except ValueError:
        return None


def confirms(answer: bytes, stream: str) -> bool:
    """Whether an answer to a publish has the form that nearly every confirmation has."""
    return answer.startswith(f'{{"stream":"{stream}","seq":'.encode())
