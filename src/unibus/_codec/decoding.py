"""From a body and its headers to the payload that a handler asked for."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import NoneType
from typing import Any, Literal, TypeAlias, get_args, get_origin

import pydantic_core

from unibus._codec import labels
from unibus._codec.events import CLASS, EventTypes, unaliased
from unibus._codec.explaining import InvalidPayload, wrapping_of
from unibus._codec.labels import BINARY, JSON, is_json
from unibus._codec.model import AnyCodec, Headers, Model, is_async, resolved, takes_headers
from unibus.driver.headers import Header

Decoder: TypeAlias = Callable[[bytes, Headers], Any]
"""Takes a body and its headers in the wire format. It is async if the codec's `decode` is."""


def decoder_for(
    model: Any,
    codec: AnyCodec | None,
    topic: str = "",
    limit: int = 2**24,
    carried: EventTypes | None = None,
) -> Decoder:
    """A decoder for a handler's annotation. `limit` bounds a body once it is decompressed.

    `carried` are the topic's types, if a message must not be mistaken for another of those.
    """
    if (plain := unaliased(model)) is bytes:
        return lambda body, _: body
    untyped = plain is None or plain is Any
    reader = None if untyped else _Reader(Model(model, codec, topic), limit, carried)
    if codec is not None:
        return _through_codec(codec, reader)
    return functools.partial(_decode_untyped, limit) if reader is None else reader.read


class _Reader:
    """Heeds everything that a message's headers say."""

    def __init__(self, model: Model, limit: int, carried: EventTypes | None) -> None:
        self._model, self._limit, self._carried = model, limit, carried
        members = model.types.members
        self._optional = NoneType in members
        self._takes_bytes = bytes in members
        members = [member for member in members if member is not NoneType]
        self._is_bytes, self._is_text = members == [bytes], all(map(_is_text, members))

    def is_none(self, body: bytes, headers: Headers) -> bool:
        """Whether the model takes None, and this is a tombstone or a CloudEvent with no data."""
        if body or not self._optional:
            return False
        no_data = Header.SPEC_VERSION in headers and Header.CONTENT_TYPE not in headers
        return no_data or headers.get(Header.TOMBSTONE) == "1"

    def read(self, body: bytes, headers: Headers) -> Any:
        if headers.get(Header.CONTENT_TYPE) == JSON and body[:1] == b"{":
            return self._read_json(body, body, JSON, headers)
        if self.is_none(body, headers):
            return None
        content_type = labels.content_type_of(headers)
        if self._takes_bytes and content_type == BINARY:
            return self._model.validate(body)
        body = labels.decompressed(body, headers, self._limit)
        if not body and Header.TOMBSTONE in headers:
            raise InvalidPayload(
                "ValidationError: the message is a tombstone, which has no body. A handler that "
                'is annotated with "| None" gets it as None.'
            )
        if self._is_bytes and not is_json(content_type):
            return self._model.validate(body)
        if self._is_text and self._is_plain(body, content_type):
            return self._model.validate(labels.text_of(body, content_type))
        return self._read_json(labels.json_of(body, content_type), body, content_type, headers)

    def _read_json(self, data: bytes, body: bytes, content_type: str, headers: Headers) -> Any:
        try:
            rivals = () if self._carried is None else self._rivals(headers)
            return self._model.by_class(Model.read, data, headers, rivals)
        except InvalidPayload as error:
            if (wrapping := wrapping_of(body, content_type)) is None:
                raise
            raise InvalidPayload(f"{str(error).rstrip('.')}. The body {wrapping}.") from None

    def _is_plain(self, body: bytes, content_type: str) -> bool:
        """Whether text is to be taken as it stands. Unlabelled, it is unless it is JSON's text."""
        if content_type not in ("", BINARY):
            return not is_json(content_type)
        with contextlib.suppress(ValueError):
            value = pydantic_core.from_json(labels.json_of(body, ""))
            return not (isinstance(value, str) or (value is None and self._optional))
        return True

    def validated(self, value: Any, headers: Headers) -> Any:
        return self._model.by_class(Model.validate, value, headers, self._rivals(headers))

    def _rivals(self, headers: Headers) -> Iterator[type]:
        """The topic's other classes, unless the headers tell a message from those."""
        carried, own = self._carried, self._model.types.records
        if carried is None or headers.get(CLASS) in carried.by_class_name:
            return
        # With the topic's name for its type, a message of the one class was published as that.
        events = () if Header.TYPE in headers else carried.named().values()
        if not carried.find(headers.get(Header.TYPE, "")):
            yield from (c for c in dict.fromkeys([*carried.records, *events]) if c not in own)


def _is_text(member: Any) -> bool:
    if get_origin(member) is Literal:
        return all(isinstance(value, str) for value in get_args(member))
    member = getattr(member, "__supertype__", member)
    return isinstance(member, type) and issubclass(member, str)


def _through_codec(codec: AnyCodec, reader: _Reader | None) -> Decoder:
    wants_headers = takes_headers(codec, "decode")

    def call(body: bytes, headers: Headers) -> Any:
        method: Callable[..., Any] = codec.decode
        return method(body, headers=dict(headers)) if wants_headers else method(body)

    def validated(value: Any, headers: Headers) -> Any:
        return value if reader is None else reader.validated(value, headers)

    def decode(body: bytes, headers: Headers) -> Any:
        if not body and reader is not None and reader.is_none(body, headers):
            return None
        return validated(call(body, headers), headers)

    async def decode_async(body: bytes, headers: Headers) -> Any:
        if not body and reader is not None and reader.is_none(body, headers):
            return None
        return validated(await resolved(call(body, headers)), headers)

    return decode_async if is_async(codec, "decode") else decode


def _decode_untyped(limit: int, body: bytes, headers: Headers) -> Any:
    content_type = labels.content_type_of(headers)
    if content_type == BINARY or not body:
        return body
    body = labels.decompressed(body, headers, limit)
    try:
        return pydantic_core.from_json(labels.json_of(body, content_type))
    except ValueError:
        if is_json(content_type):
            raise
        return body
