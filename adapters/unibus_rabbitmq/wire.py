"""Envelopes as AMQP messages and back, format version 1."""

import base64
import json
from datetime import datetime
from functools import lru_cache
from typing import Any

from aiormq import spec
from aiormq.abc import DeliveredMessage

from unibus.driver import FOLDED, Delivery, Envelope, Header, fold_headers, is_route, unfold_headers

TRANSIENT, PERSISTENT = 1, 2
EARLIER = "x-unibus-deliveries"
"""On a copy in a queue that counts no deliveries: how many the message has had."""

# The broker writes these or acts on them. A copy that kept `x-death` could be taken for a
# dead-letter cycle, and dropped, when it passed the same wait queue again.
_BROKER_HEADERS = frozenset(
    {"CC", "BCC", "timestamp_in_ms", "x-death", "x-delivery-count", "x-acquired-count"}
    | {"x-stream-offset", "x-opt-delivery-time", EARLIER}
    | {"x-first-death-exchange", "x-first-death-queue", "x-first-death-reason"}
    | {"x-last-death-exchange", "x-last-death-queue", "x-last-death-reason"}
)
# How the AMQP 1.0 binding of CloudEvents spells "ce-". RabbitMQ passes these on to 0-9-1 clients.
_AMQP_1_PREFIXES = ("cloudEvents_", "cloudEvents:")
_TEXT = frozenset({str})
_MAX_NAME = 128  # The client truncates longer ones.
_MAX_PROPERTY = 255
# With this as its reply_to, a publish closes a channel that does not consume such replies.
_DIRECT_REPLY = "amq.rabbitmq.reply-to"


def _carries(name: str, value: str) -> bool:
    if not 0 < len(name) <= _MAX_NAME or name in _BROKER_HEADERS:
        return False
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            return False
    return not name.startswith(_AMQP_1_PREFIXES)


@lru_cache(maxsize=256)
def _carries_all(names: tuple[str, ...]) -> bool:
    """A topic's messages have the same names, so one look-up serves all of a message's headers."""
    return FOLDED not in names and all(_carries(name, "") for name in names)


def encode(envelope: Envelope, mode: int = PERSISTENT) -> spec.Basic.Properties:
    given = envelope.headers
    plain = _carries_all(tuple(given)) and "".join(given.values()).isascii()
    headers: dict[str, Any] = given.copy() if plain else fold_headers(given, _carries)
    content_type = headers.get(Header.CONTENT_TYPE)
    if content_type and content_type.isascii() and len(content_type) <= _MAX_PROPERTY:
        del headers[Header.CONTENT_TYPE]
    else:
        content_type = None
    # The client matches a returned message to its publish by `message_id`, so that must be unique.
    properties = spec.Basic.Properties(
        content_type=content_type,
        headers=headers,
        delivery_mode=mode,
        # Also when it is 0, because from RabbitMQ 4.3 a message without one has priority 4.
        priority=envelope.priority,
        message_id=envelope.token,
    )
    # These stay among the headers too, for the clients that read them there.
    if "correlation-id" in headers:
        properties.correlation_id = _short(headers["correlation-id"])
    if "reply-to" in headers and headers["reply-to"] != _DIRECT_REPLY:
        properties.reply_to = _short(headers["reply-to"])
    if "content-encoding" in headers:
        properties.content_encoding = _short(headers["content-encoding"])
    return properties


def _short(value: str) -> str | None:
    return value if 0 < len(value.encode()) <= _MAX_PROPERTY else None


def decode(
    message: DeliveredMessage, partition: int | None = None, fixed_key: str | None = None
) -> Delivery:
    """The handle is the delivery tag. A routing key other than `fixed_key` counts as a route."""
    properties = message.header.properties
    table = properties.headers or {}
    if _BROKER_HEADERS.isdisjoint(table) and _TEXT.issuperset(map(type, table.values())):
        headers: dict[str, Any] = table.copy()
    else:
        headers = {n: as_text(value) for n, value in table.items() if n not in _BROKER_HEADERS}
    if Header.ID not in headers:
        for name in [name for name in headers if name.startswith(_AMQP_1_PREFIXES)]:
            headers["ce-" + name[len(_AMQP_1_PREFIXES[0]) :]] = headers.pop(name)
    if properties.content_type:
        headers[Header.CONTENT_TYPE] = properties.content_type
    if properties.content_encoding:
        headers.setdefault("content-encoding", properties.content_encoding)
    if properties.correlation_id:
        headers.setdefault("correlation-id", properties.correlation_id)
    if properties.reply_to:
        headers.setdefault("reply-to", properties.reply_to)

    method: Any = message.delivery
    if (key := method.routing_key) and method.exchange and Header.ROUTE not in headers:
        routed = partition is None and key != fixed_key and is_route(key)
        if routed:
            headers[Header.ROUTE] = key
    count = 1
    if EARLIER in table:
        count += _number(table[EARLIER])
    # On a first delivery the broker's header can only be one that some producer copied.
    if method.redelivered:
        count += _number(table.get("x-delivery-count")) or 1
    headers = unfold_headers(headers)
    id = properties.message_id or None
    return Delivery(message.body, headers, count, partition, id, method.delivery_tag)


def uncounted(message: DeliveredMessage) -> bool:
    """Whether this is a redelivery from a classic queue, which does not say how many it made."""
    table = message.header.properties.headers or {}
    return bool(message.redelivered) and not table.keys() & {"x-delivery-count", "x-acquired-count"}


def last_death(message: DeliveredMessage) -> tuple[str, str]:
    """The queue that the broker last took a message out of, and its word for why."""
    table = message.header.properties.headers or {}
    return as_text(table.get("x-last-death-queue")), as_text(table.get("x-last-death-reason"))


def _number(value: object) -> int:
    return value if isinstance(value, int) and value > 0 else 0


def as_text(value: object) -> str:
    if isinstance(value, bytes | bytearray):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return base64.b64encode(value).decode()
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, bool | list | dict):
        return json.dumps(value, default=as_text, ensure_ascii=False)
    return "" if value is None else str(value)
