"""From a user's message to an envelope. Needs no broker."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from math import inf
from typing import Any, TypeVar

from unibus._api.message import Outgoing, Relayed
from unibus._api.routing import checked_route
from unibus._api.topic import Encoded, Topic, encode, encode_async
from unibus._codec import wire
from unibus._codec.events import CLASS, MAX_TYPE, is_type_name
from unibus._engine.connection.backend import Backend
from unibus._engine.connection.connection import Connection
from unibus._util.validators import Duration, seconds
from unibus.driver import Clock, ConfigError, Envelope, PublishRefused, TopicSpec
from unibus.driver.headers import headers_size, is_route
from unibus.errors import InvalidMessage, MessageTooLarge, PublishError, PublishManyError

T = TypeVar("T")
R = TypeVar("R")

_TEN_YEARS = 3650 * 86_400


def to_envelope(
    topic: Topic[Any],
    source: str,
    item: Outgoing[Any],
    clock: Clock,
    request: str | None = None,
    encoded: Encoded | None = None,
) -> Envelope:
    """Validate a message, and put it in the wire format. `request` is a request's token."""
    if item.type is not None or type(item.payload) is Outgoing:
        _check_item(item)
    body, content_type, key, name, added = encoded or encode(
        topic, item.payload, item.key, item.type, item.headers
    )
    token = wire.new_id()
    headers = {
        wire.SPEC_VERSION: "1.0",
        wire.ID: token if item.id is None else wire.checked_text(item.id, "The id"),
        wire.SOURCE: source,
        wire.TYPE: name,
        wire.TIME: wire.timestamp(),
        wire.CONTENT_TYPE: content_type,
    }
    if isinstance(item, Relayed):
        headers = {name: value for name, value in {**headers, **item.metadata}.items() if value}
    if key is not None:
        headers[wire.KEY] = key = wire.checked_key(key)
    envelope = Envelope(body, headers, token, key)
    if item.route is not None:
        headers[wire.ROUTE] = envelope.route = checked_route(item.route)
    if item.priority is not None:
        if type(item.priority) is not int or not 0 <= item.priority <= 9:
            raise InvalidMessage(f"The priority must be 0 to 9, not {item.priority!r}.")
        headers[wire.PRIORITY], envelope.priority = str(item.priority), item.priority
    if not (item.delay is None and item.at is None and item.ttl is None):
        _add_times(headers, item, clock.now())
    if not (item.slot is None and item.max_wait is None):
        _add_slot(headers, item.slot, item.max_wait, clock.now())
    if request is not None:
        headers[wire.REQUEST] = request
    if added or item.headers != {}:
        _add_headers(headers, item.headers, added)
        if (size := headers_size(headers)) > wire.MAX_HEADER_BYTES:
            raise MessageTooLarge(
                f'Cannot publish to "{topic.name}": the headers take {size} bytes, and the limit '
                f"is {wire.MAX_HEADER_BYTES}.",
                size,
                wire.MAX_HEADER_BYTES,
            )
    return envelope


def to_envelopes(
    topic: Topic[Any], source: str, items: Sequence[Outgoing[Any]], clock: Clock
) -> list[Envelope]:
    """The same for messages that have their ids. Raises `PublishManyError` if any is invalid."""
    ids = [str(item.id) for item in items]
    return check_all(lambda item: to_envelope(topic, source, item, clock), items, ids)


async def to_envelopes_async(
    topic: Topic[Any],
    source: str,
    items: Sequence[Outgoing[Any]],
    clock: Clock,
    *,
    many: bool,
    request: str | None,
    timeout: float,
) -> list[Envelope]:
    """Either of those for a topic whose codec is async, and has `timeout` for each payload."""
    envelopes = []
    for index, item in enumerate(items):
        try:
            _check_item(item)
            try:
                async with asyncio.timeout(timeout):
                    encoded = await encode_async(
                        topic, item.payload, item.key, item.type, item.headers
                    )
            except TimeoutError:
                raise PublishRefused(
                    f'Refused: a message for "{topic.name}" was not sent. Its codec did not answer '
                    f"within {timeout:g} s."
                ) from None
            envelopes.append(to_envelope(topic, source, item, clock, request, encoded))
        except PublishRefused as error:
            if not many:
                raise
            raise _none_sent([str(item.id) for item in items], {index: error}) from None
    return envelopes


def check_all(check: Callable[[T], R], things: Sequence[T], ids: Sequence[str]) -> list[R]:
    """Apply a check to every item. If any is invalid, refuse them all."""
    results: list[R] = []
    faults: dict[int, PublishError] = {}
    for index, thing in enumerate(things):
        try:
            results.append(check(thing))
        except PublishRefused as error:
            faults[index] = error
            if not isinstance(error, InvalidMessage):
                break
    if faults:
        raise _none_sent(ids, faults)
    return results


def _none_sent(ids: Sequence[str], faults: dict[int, PublishError]) -> PublishManyError:
    others = faults[first := min(faults)]
    if isinstance(others, InvalidMessage):
        others = PublishRefused(f"Not sent, because item {first} is invalid.")
    return PublishManyError(ids, [faults.get(index, others) for index in range(len(ids))])


def check_publishable(topic: TopicSpec, envelope: Envelope, backend: Backend | Connection) -> None:
    """Refuse a message that its topic or its backend cannot take, whatever its size."""
    headers = envelope.headers
    if topic.ordered and wire.PRIORITY in headers:
        reason = "it is ordered, and a priority would break the order."
        raise InvalidMessage(f'Cannot publish to "{topic.name}": {reason}')
    if topic.ordered and envelope.key is None:
        raise InvalidMessage(
            f'Cannot publish to "{topic.name}": it is ordered, so each message needs a key. Pass '
            "one, or give the Topic a key and publish a payload that has it."
        )
    if topic.ordered and (due := wire.parse_time(headers.get(wire.NOT_BEFORE))):
        # Where the message waits in its place, it cannot outlast a low ceiling on retention.
        soon = due.timestamp() - time.time() < topic.retention * 3 / 4
        backend.require(
            f'A message for the ordered topic "{topic.name}" asks for a delay'
            + " beyond three quarters of its retention" * (not soon),
            lambda has: (
                bool(has.keys_aside) and (soon or (has.max_retention or inf) > wire.MAX_DELAY)
            ),
        )
    if wire.PRIORITY in headers:
        request = f'A message for "{topic.name}" asks for a priority'
        backend.require(request, lambda has: has.priorities)


def copy_envelope(body: bytes, headers: dict[str, str], token: str | None = None) -> Envelope:
    """An envelope for a copy of a message, from headers in the wire format."""
    envelope = Envelope(body, headers, token or wire.new_id(), headers.get(wire.KEY))
    # Another producer can have written anything here.
    if is_route(route := headers.get(wire.ROUTE)):
        envelope.route = route
    if (priority := headers.get(wire.PRIORITY)) in tuple("123456789"):
        envelope.priority = int(priority)
    return envelope


def cancellation(slot: str, clock: Clock) -> Envelope:
    """What takes a slot in place of a message."""
    headers = {wire.ID: wire.new_id(), wire.CANCELS: "1"}
    _add_slot(headers, slot, None, clock.now())
    return Envelope(b"", headers, headers[wire.ID])


def _add_slot(headers: dict[str, str], slot: object, max_wait: Duration | None, now: float) -> None:
    if max_wait is not None:
        if slot is None:
            raise InvalidMessage("max_wait bounds the replacements in a slot, so it needs slot.")
        try:
            longest = min(_TEN_YEARS, seconds(max_wait, "max_wait"))
        except ConfigError as error:
            raise InvalidMessage(str(error)) from None
        headers[wire.MAX_WAIT] = str(int(longest * 1e9))
    headers[wire.SLOT] = wire.checked_text(slot, "The slot")
    headers[wire.SLOT_VERSION] = str(int(now * 1e9))


def _check_item(item: Outgoing[Any]) -> None:
    if type(item.payload) is Outgoing:
        raise InvalidMessage("An Outgoing is an item for publish_many, not a payload.")
    if not (item.type is None or is_type_name(item.type)):
        raise InvalidMessage(
            f"The type must be text of 1 to {MAX_TYPE} printable characters, not {item.type!r}."
        )


def _add_headers(
    headers: dict[str, str], user: Mapping[str, str], added: Mapping[str, str] | None
) -> None:
    """A codec's headers are held to the same rules as the user's."""
    if added and isinstance(user, Mapping):
        user = {**user, **{name: value for name, value in added.items() if name != CLASS}}
    wire.add_user_headers(headers, user)
    if added and CLASS in added:
        headers[CLASS] = added[CLASS]


def _add_times(headers: dict[str, str], item: Outgoing[Any], now: float) -> None:
    if item.delay is not None and item.at is not None:
        raise InvalidMessage("Pass delay or at, not both.")
    if item.at is not None and not (isinstance(item.at, datetime) and item.at.tzinfo):
        raise InvalidMessage(f"at must be a datetime with a time zone, not {item.at!r}.")
    try:
        delay = 0.0 if item.delay is None else seconds(item.delay, "delay", zero=True)
        ttl = None if item.ttl is None else seconds(item.ttl, "ttl")
    except ConfigError as error:
        raise InvalidMessage(str(error)) from None
    due = now + (delay if item.at is None else max(0.0, item.at.timestamp() - now))
    if due > now + wire.MAX_DELAY:
        raise InvalidMessage("A message can be delayed by at most a year (366 days).")
    if item.delay is not None or item.at is not None:
        headers[wire.NOT_BEFORE] = wire.format_time(due + 1e-6)
    if ttl is not None:
        headers[wire.EXPIRES] = wire.format_time(due + min(_TEN_YEARS, ttl))
