"""The wire format, version 1: which headers carry what. docs/wire-format.md specifies it."""

import base64
import json
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from unibus._codec import JSON
from unibus._codec.labels import content_type_of, decompressed, is_json, json_of
from unibus.driver.headers import Header, encode_headers, from_json
from unibus.driver.model import digest
from unibus.errors import InvalidMessage

SPEC_VERSION = Header.SPEC_VERSION
ID = Header.ID
SOURCE = Header.SOURCE
TYPE = Header.TYPE
TIME = Header.TIME
KEY = Header.KEY
CONTENT_TYPE = Header.CONTENT_TYPE
TRACE = ("traceparent", "tracestate", "baggage")

RESERVED = "unibus-"
USER = "unibus-user"
REQUIRES = "unibus-requires"
FEATURE_BLOB = "blob"
FEATURE_ENCRYPTION = "encryption"
BLOB = "unibus-blob"
ROUTE = Header.ROUTE
PRIORITY = "unibus-priority"
EXPIRES = "unibus-expires"
REQUEST = "unibus-request"
ATTEMPT = "unibus-attempt"
NOT_BEFORE = "unibus-not-before"
FIRST_DUE = "unibus-first-due"
WAITING_FOR = "unibus-waiting-for"
WAITING_SINCE = "unibus-waiting-since"
WAITING = WAITING_FOR, WAITING_SINCE
REDRIVE = "unibus-redrive"
TICK = "unibus-tick"
EDITED = "unibus-edited"
"""On a mended message, the id that it had before its first edit."""
SLOT = "unibus-slot"
SLOT_VERSION = "unibus-slot-version"
MAX_WAIT = "unibus-max-wait"
BURST = "unibus-burst"
CANCELS = "unibus-cancels"
"""On an outbox row that cancels its slot, and is no message."""
OUTBOX_ROW = "unibus-outbox-row"
"""On a message with a slot, the number of its outbox row. It never leaves the process."""
ENTRY = "unibus-entry"
HOLDS = "unibus-holds"
"""On a dead letter that holds its key: "1", or once it is on another broker `MOVED`."""
MOVED = "moved"
ERROR = "unibus-error"
TRACEBACK = "unibus-traceback"
ENCRYPTED_ERROR = "unibus-encrypted-error"
FAILED_AT = "unibus-failed-at"
UNREADABLE = Header.UNREADABLE
TRUNCATED = "unibus-truncated"
"""On a dead letter that is only a part of its message, the size that the body had."""
ORIGIN = "unibus-origin"
"""On a copy, the label of the broker that its message came from. It never leaves the process."""
REPLY_ERROR = "error"
"""The header of a reply that reports a failure. A reply's id is its request's token."""

MAX_HEADER_BYTES = 32 * 1024
MAX_ID_BYTES = 1024
MAX_DELAY = 366 * 86_400.0
METADATA_ROOM = 12 * 1024
"""Kept free in every published message, for what a retry or a dead letter adds."""

_METADATA = frozenset({SPEC_VERSION, ID, SOURCE, TYPE, TIME, KEY, CONTENT_TYPE, *TRACE})
_OF_ONE_COPY = frozenset(
    {ATTEMPT, NOT_BEFORE, *WAITING, UNREADABLE}
    | {ENTRY, HOLDS, ERROR, TRACEBACK, ENCRYPTED_ERROR, FAILED_AT}
)
_PUNCTUATION = re.compile(r"\s*[{,:]\s*")
_HEADER_NAME = re.compile(r"[ -~]+")


def new_id() -> str:
    """A random id: 128 bits as hex digits."""
    return os.urandom(16).hex()


_second = (0, "")


def timestamp() -> str:
    """Now, in RFC 3339. The text of the current second is kept, as formatting it is slow."""
    global _second
    now = time.time_ns()
    whole, text = _second
    if whole != now // 1_000_000_000:
        whole = now // 1_000_000_000
        text = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(whole))
        _second = whole, text
    return f"{text}.{str(now)[-9:-3]}Z"


def format_time(when: float) -> str:
    """Seconds since the epoch in RFC 3339."""
    return datetime.fromtimestamp(when, UTC).isoformat(timespec="microseconds")[:-6] + "Z"


def parse_time(text: str | None) -> datetime | None:
    """An RFC 3339 time, or None if it is missing or malformed."""
    try:
        when = datetime.fromisoformat((text or "").upper())
    except ValueError:
        return None
    return when if when.tzinfo else when.replace(tzinfo=UTC)


def identity(namespace: str, topic: str, group: str, source: str, id: str) -> str:
    """The name under which dedup stores and the inbox record that a group handled a message."""
    # The length keeps ("a\0", "b") apart from ("a", "\0b").
    return digest(namespace, topic, group, str(len(source)), source, id, length=64)


def checked_text(value: object, what: str) -> str:
    """A key or an id."""
    size = _utf8_size(value, what)
    if not 0 < size <= MAX_ID_BYTES:
        raise InvalidMessage(f"{what} has {size} bytes, and must have 1 to {MAX_ID_BYTES}.")
    return str.__str__(value)


def checked_key(value: object) -> str:
    """A key. Bytes of another producer's key that are not UTF-8 are in it as surrogate escapes."""
    if isinstance(value, str) and not value.isascii():
        with suppress(UnicodeEncodeError):
            data = value.encode(errors="surrogateescape")
            if len(data) <= MAX_ID_BYTES and data.decode(errors="surrogateescape") == value:
                return str.__str__(value)
    return checked_text(value, "The key")


def _utf8_size(value: object, what: str) -> int:
    if not isinstance(value, str):
        raise InvalidMessage(f"{what} must be text (str), not {type(value).__name__}.")
    try:
        return len(value.encode())
    except UnicodeEncodeError:
        raise InvalidMessage(f"{what} has a lone surrogate, which is not valid text.") from None


def add_user_headers(headers: dict[str, str], user: Mapping[str, str]) -> None:
    """Check the user's headers and add them, keeping apart those named like metadata."""
    if not isinstance(user, Mapping):
        raise InvalidMessage(f"Headers must be a mapping, not {type(user).__name__}.")
    clashing = {}
    for name, value in user.items():
        if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name):
            raise InvalidMessage(f"The header name {name!r} must be printable ASCII text.")
        if name[: len(RESERVED)].lower() == RESERVED:
            raise InvalidMessage(f'The header name {name!r} has the reserved prefix "{RESERVED}".')
        if not (type(value) is str and value.isascii()):
            _utf8_size(value, f"The value of the header {name!r}")
            value = str.__str__(value)
        if name in _METADATA:
            clashing[name] = value
            # These mean the same to the user as to other clients, who should see them.
            if name != CONTENT_TYPE and name not in TRACE:
                continue
        headers[name] = value
    if clashing:
        headers[USER] = encode_headers(clashing)


def user_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """The headers as their publisher gave them."""
    user = {n: v for n, v in headers.items() if n not in _METADATA and not n.startswith(RESERVED)}
    if USER in headers:
        user.update(from_json(headers[USER]) or {})
    return user


def for_copy(headers: Mapping[str, str]) -> dict[str, str]:
    """The headers that every copy of a message keeps."""
    kept = {name: value for name, value in headers.items() if name not in _OF_ONE_COPY}
    return kept | {FIRST_DUE: due} if (due := first_due(headers)) else kept


def for_redrive(headers: Mapping[str, str], run: str) -> dict[str, str]:
    """Whoever redrives a message wants it handled, however old it is and whatever came after it."""
    kept = {name: value for name, value in for_copy(headers).items() if name not in (EXPIRES, SLOT)}
    return kept | {REDRIVE: run}


def first_due(headers: Mapping[str, str]) -> str | None:
    """The time that a message's publisher delayed it until."""
    parked = ATTEMPT in headers or headers.get(WAITING_FOR) == "worker"
    return headers.get(FIRST_DUE) or (None if parked else headers.get(NOT_BEFORE))


def requires(headers: Mapping[str, str], feature: str) -> bool:
    """Whether a message's reader must have a feature."""
    return REQUIRES in headers and feature in headers[REQUIRES].split()


def requiring(headers: dict[str, str], feature: str) -> dict[str, str]:
    return {**headers, REQUIRES: " ".join([*headers.get(REQUIRES, "").split(), feature])}


def without(headers: dict[str, str], feature: str) -> dict[str, str]:
    """The headers once a feature has been dealt with."""
    rest = dict(headers)
    if features := [each for each in rest.pop(REQUIRES, "").split() if each != feature]:
        rest[REQUIRES] = " ".join(features)
    return rest


def attempt(headers: Mapping[str, str]) -> int:
    """The attempt that a copy stands for."""
    text = headers.get(ATTEMPT)
    return max(1, int(text)) if text and text.isdecimal() and len(text) < 10 else 1


def clipped(text: str, limit: int, *, keep_end: bool = False) -> str:
    """Valid text that takes at most about `limit` bytes in a header, however it is escaped."""
    if len(text) * 6 + 2 <= limit and text.isascii():
        return text
    kept = text = text.encode(errors="backslashreplace").decode()
    while (size := len(json.dumps(kept))) > limit:
        length = len(kept) * limit // size - 1
        kept = kept[-length:] if keep_end else kept[:length]
    if kept is text:
        return text
    return f"...{kept}" if keep_end else f"{kept}..."


def unwrapped(headers: dict[str, str], body: bytes, limit: int) -> tuple[dict[str, str], bytes]:
    """A CloudEvent in structured mode, as if in binary mode. Anything else, as it is.

    `limit` bounds an event that is compressed.
    """
    if SPEC_VERSION in headers and headers.get(CONTENT_TYPE) == JSON:
        return headers, body
    # The content type decides, since a structured event may repeat its attributes as headers.
    structured = (label := content_type_of(headers)).startswith("application/cloudevents")
    if SPEC_VERSION in headers and not structured:
        return headers, body
    try:
        plain = decompressed(body, headers, limit) if structured else body
        packed, plain = plain is not body, json_of(plain, label) if structured else plain
        # The label alone will not do: NATS's binding has none, and SQS has no binding.
        if b'"specversion"' not in plain:
            return headers, body
        text = plain.decode("utf-8-sig")
        event = json.loads(text)
        if not all(isinstance(event[n], str) for n in ("specversion", "id", "source", "type")):
            return headers, body
        content_type, data = _take_data(event, text)
        attributes = {
            name if name in TRACE else f"ce-{name}": v if isinstance(v, str) else json.dumps(v)
            for name, v in event.items()
            if v is not None
        }
        if content_type is not None:
            attributes[CONTENT_TYPE] = content_type
        # JSON can spell lone surrogates, and headers cannot. A waiting message keeps its headers
        # in memory, so they must not be what unpacks to megabytes.
        if len("".join([*attributes, *attributes.values()]).encode()) > len(body) + 2**16:
            return headers, body
    except (ValueError, TypeError, KeyError, RecursionError):
        return headers, body
    # These describe the event as a whole, and not its data.
    spent = (CONTENT_TYPE, "ce-datacontenttype", *["content-encoding"] * packed)
    outer = {name: value for name, value in headers.items() if name.lower() not in spent}
    # A trace context outside the event is the more recent one.
    outer_trace = {name: headers[name] for name in TRACE if name in headers}
    if EDITED in headers and ID in headers:
        attributes[ID] = headers[ID]
    return {**outer, **attributes, **outer_trace}, data


def _take_data(event: dict[str, Any], text: str) -> tuple[str | None, bytes]:
    """Remove a structured event's data from its attributes, and return it with its label."""
    label, encoded = event.pop("datacontenttype", None), event.pop("data_base64", None)
    has_data, value = "data" in event, event.pop("data", None)
    if encoded is not None:
        if value is not None:
            raise ValueError("An event has data or data_base64, and not both.")
        return str(label) if label else None, base64.b64decode(encoded, validate=True)
    # It is UTF-8 now, whatever charset it had before it was put into the event.
    content_type = str(label or JSON).partition(";")[0].strip()
    if not has_data or (value is None and not is_json(content_type)):
        return None, b""
    if isinstance(value, str) and not is_json(content_type):
        return content_type, value.encode()
    return content_type, _member(text, "data").encode()


def _member(text: str, wanted: str) -> str:
    """A member of a valid JSON object as it is spelled there, so that its numbers stay exact."""
    scan, end, spelled = json.JSONDecoder().raw_decode, 0, []
    while punctuation := _PUNCTUATION.match(text, end):
        value, end = scan(text, punctuation.end())
        spelled.append((value, text[punctuation.end() : end]))
    members = zip(spelled[::2], spelled[1::2], strict=True)
    return {name: spelling for (name, _), (_, spelling) in members}[wanted]
