"""From a body and its headers to the payload that a handler asked for."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from types import NoneType
from typing import Any, TypeAlias

import pydantic_core

from unibus._codec.events import CLASS, DECLARED, EventTypes
from unibus._codec.explaining import InvalidPayload, invalid
from unibus._codec.labels import BINARY, JSON, content_type_of, decompressed, json_of, text_of
from unibus._codec.model import Model
from unibus._codec.protocols import AnyCodec, is_async, resolved, takes_headers
from unibus.driver.headers import Header

Headers: TypeAlias = Mapping[str, str]
Decoder: TypeAlias = Callable[[bytes, Headers], Any]
"""Takes a body and its headers in the wire format. It is async if the codec's `decode` is."""

_CONTENT_TYPE, _TYPE = Header.CONTENT_TYPE, Header.TYPE
_NOT_PLAIN_JSON = b"", b"\xef", b"\x1f"
"""How an empty body, a byte-order mark and gzip begin."""


def decoder_for(model: Any, codec: AnyCodec | None, topic: str = "", limit: int = 2**24) -> Decoder:
    """A decoder for a handler's annotation. `limit` bounds a body once it is decompressed."""
    if model is bytes:
        return lambda body, _: body
    reader = None if model is None or model is Any else _Reader(model, codec, topic, limit)
    if codec is not None:
        return _through_codec(codec, reader)
    if reader is None:
        return functools.partial(_decode_untyped, limit)
    whole, parse, read = reader.whole, reader.whole.parse, reader.read
    if len(reader.types.by_class_name) > 1 + reader.optional or reader.types.has_names:
        return read

    def decode(body: bytes, headers: Headers) -> Any:
        if headers.get(_CONTENT_TYPE) == JSON and headers.get(_TYPE) not in DECLARED:
            try:
                return parse(body)
            except Exception as error:
                if body[:1] not in _NOT_PLAIN_JSON:
                    raise invalid(error, whole.shape) from None
        return read(body, headers)

    return decode


class _Reader:
    """Heeds everything that a message's headers say."""

    def __init__(self, model: Any, codec: AnyCodec | None, topic: str, limit: int) -> None:
        self.whole = Model(model, codec)
        self.types = EventTypes(model, topic)
        self.optional = NoneType in self.types.members
        self._limit = limit
        self._model_of = functools.cache(lambda cls: Model(cls, codec))
        self._takes_bytes = bytes in self.types.members
        self._is_text = [member for member in self.types.members if member is not NoneType] == [str]

    def is_none(self, body: bytes, headers: Headers) -> bool:
        """Whether the model takes None, and this is a tombstone or a CloudEvent with no data."""
        if body or not self.optional:
            return False
        no_data = Header.SPEC_VERSION in headers and _CONTENT_TYPE not in headers
        return no_data or headers.get(Header.TOMBSTONE) == "1"

    def read(self, body: bytes, headers: Headers) -> Any:
        if self.is_none(body, headers):
            return None
        content_type = content_type_of(headers)
        if self._takes_bytes and content_type == BINARY:
            return self.whole.validate(body)
        body = decompressed(body, headers, self._limit)
        if self._is_text and content_type.startswith("text/"):
            return self.whole.validate(text_of(body, content_type))
        if not body and Header.TOMBSTONE in headers:
            raise InvalidPayload(
                "ValidationError: the message is a tombstone, which has no body. A handler that "
                'is annotated with "| None" gets it as None.'
            )
        return self.by_class(Model.read, json_of(body, content_type), headers)

    def by_class(self, validate: Callable[[Model, Any], Any], value: Any, headers: Headers) -> Any:
        """Validate as the class that the headers name, or else as the whole model."""
        types, name = self.types, headers.get(_TYPE)
        cls = types.find(name) if name else None
        if cls is None and name and name != types.topic and types.only_events:
            raise InvalidPayload(
                f"ValidationError: the message has the type {name[:255]!r}, and the handler takes "
                f"only {', '.join(types.named())}."
            )
        if (cls := cls or types.by_class_name.get(headers.get(CLASS, ""))) is None:
            return validate(self.whole, value)
        # The model's annotations may validate more than the class does.
        checked = types.annotated and cls in types.classes
        if checked and type(payload := validate(self.whole, value)) is cls:
            return payload
        return validate(self._model_of(cls), value)


def _through_codec(codec: AnyCodec, reader: _Reader | None) -> Decoder:
    wants_headers = takes_headers(codec, "decode")

    def call(body: bytes, headers: Headers) -> Any:
        method: Callable[..., Any] = codec.decode
        return method(body, headers=dict(headers)) if wants_headers else method(body)

    def validated(value: Any, headers: Headers) -> Any:
        return value if reader is None else reader.by_class(Model.validate, value, headers)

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
    if headers.get(_CONTENT_TYPE) == JSON and body[:1] not in _NOT_PLAIN_JSON:
        return pydantic_core.from_json(body)
    content_type = content_type_of(headers)
    if content_type == BINARY or not body:
        return body
    body = decompressed(body, headers, limit)
    try:
        return pydantic_core.from_json(json_of(body, content_type))
    except ValueError:
        if "json" in content_type:
            raise
        return body
