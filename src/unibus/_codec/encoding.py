"""From a payload to a body, and the labels that go with it."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import pydantic_core

from unibus._codec.events import CLASS, is_record, name_of
from unibus._codec.explaining import InvalidPayload, invalid
from unibus._codec.fidelity import is_equal, require_equal, require_written, with_secrets
from unibus._codec.labels import BINARY, JSON
from unibus._codec.model import AnyCodec, Headers, Model, is_async, resolved, takes_headers
from unibus._util.text import suggest
from unibus.driver import ConfigError, Header

Written: TypeAlias = tuple[Any, bytes, str, str, Mapping[str, str] | None]
"""The validated payload, its body, its content type, its type, and any further headers."""

_NOT_JSON = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"|NaN|Infinity')
_AS_JSON = {b"NaN": b'"NaN"', b"Infinity": b"1e999"}


class _Writer:
    """Validates a topic's payloads, and finds their types."""

    def __init__(self, model: Any, codec: AnyCodec | None, topic: str) -> None:
        self._untyped = model is None or model is Any
        self._model = Model(Any if self._untyped else model, codec, topic)
        self.types = self._model.types

    def from_json(self, body: bytes, name: str | None) -> Any:
        if self.types.members == [bytes]:
            return pydantic_core.from_json(body)
        return self._model.by_class(Model.read, body, {Header.TYPE: name} if name else {})

    def _validated(self, payload: Any, given: str | None) -> tuple[Any, str]:
        """A payload as its model has it, and its type. `given` is the publisher's `type`."""
        model, types, own = self._model, self.types, name_of(type(payload))
        if self._untyped:
            return payload, given or own or types.topic
        name = given or own
        if name is not None and (cls := types.find(name)) is not None:
            if own not in (None, name):
                raise InvalidPayload(f'the payload is the event "{own}", not "{name}".')
            payload = model.of_class(cls).validate(payload)
            checked = types.annotated and cls in types.classes
            return model.validate(payload) if checked else payload, name
        if given is not None and (own is not None or types.only_events):
            raise InvalidPayload(f'it has no type "{given}".{suggest(given, types.named())}')
        valid = model.validate(payload)
        if valid is not payload:
            if fitting := model.ambiguity(Model.validate, payload, valid):
                raise InvalidPayload(f"the payload could be {fitting}. Pass an instance, or type=.")
            own = name_of(type(valid))
        return valid, given or (own if own and types.find(own) else types.topic)

    def _class_header(self, cls: type, name: str) -> dict[str, str]:
        """Says which member of a union a payload is, unless its type does."""
        members = self.types.records
        if len(members) < 2 or self.types.find(name):
            return {}
        member = next((base for base in cls.__mro__ if base in members), None)
        return {CLASS: member.__name__} if member else {}


class JsonWriter(_Writer):
    """Writes a payload, and reads it back as a handler would, to refuse one that would change."""

    def __init__(self, model: Any, topic: str, *, reveals: bool = False) -> None:
        super().__init__(model, None, topic)
        self._reveals = reveals
        self._only = model if self.types.records == [model] and not name_of(model) else None
        """The class of a topic that has just one, which is no event, so nothing is to choose."""
        self.names_classes = False
        """Say each payload's class, as the reader may expect a union that the writer cannot see."""

    def write(self, sent: Any, given: str | None, user: Headers) -> Written:
        model = self._model
        if type(sent) is self._only and given is None and model.validate(sent) is sent:
            return sent, self._checked(model, sent, sent, {}), JSON, self.types.topic, None
        payload, name = self._validated(sent, given)
        types, cls = self.types, type(payload)
        if types.members == [bytes]:
            return payload, payload, BINARY, name, None
        if self._untyped:
            named = self.names_classes and is_record(payload)
            body = self._write_untyped(payload)
            return payload, body, JSON, name, {CLASS: cls.__name__} if named else None
        added = self._class_header(cls, name) if (several := len(types.records) > 1) else {}
        member = types.by_class_name.get(added[CLASS]) if added else types.find(name)
        whole = member is None or (types.annotated and member in types.classes)
        model = self._model if whole else self._model.of_class(member)
        # A model that validates its instances again has made a subclass into its base by now.
        original = sent if is_record(sent) and isinstance(sent, cls) else payload
        chooses = whole and (several or member is not None)
        headers = {Header.TYPE: name, **added} if chooses else {}
        return payload, self._checked(model, payload, original, headers), JSON, name, added

    def _checked(self, model: Model, payload: Any, sent: Any, headers: Headers) -> bytes:
        """A payload's body, once that has been read back as what was sent."""
        write = model.adapter.serializer.to_json
        body = _to_json(write, payload, warnings=False)
        if self._reveals:  # The search for secrets is slow, and an equal copy has masked none.
            with contextlib.suppress(InvalidPayload):
                if model.shape.plain_equality and not headers and is_equal(sent, model.read(body)):
                    return body
            body = _to_json(functools.partial(with_secrets, write), payload, warnings=False)
        try:
            got = model.by_class(Model.read, body, headers) if headers else model.read(body)
        except InvalidPayload as error:
            # Either is a clearer cause than the validation error that it leads to.
            with contextlib.suppress(json.JSONDecodeError, RecursionError):
                require_written(sent, json.loads(body))
            raise InvalidPayload(
                f"its model cannot read it back. {error}. Publish a valid instance, give an "
                "excluded field a default, and make validators accept what serializers write."
            ) from None
        require_equal(model.shape, sent, got)
        return body

    def _write_untyped(self, payload: Any) -> bytes:
        """A model or a dataclass is read back as its own class, and plain data as JSON has it."""
        if model := self._own_model(payload):
            return self._checked(model, payload, payload, {})
        write: Callable[..., bytes] = pydantic_core.to_json
        body = _to_json(functools.partial(with_secrets, write) if self._reveals else write, payload)
        if type(payload) is list and all(map(is_record, payload)):
            for each in payload:
                self._write_untyped(each)
        elif not is_equal(payload, got := self._model.read(body)) or b"**" in body:
            require_written(payload, got)
        return body

    def _own_model(self, payload: Any) -> Model | None:
        """None also for a dataclass whose annotations pydantic cannot use or resolve."""
        try:
            model = self._model.of_class(type(payload)) if is_record(payload) else None
        except ConfigError:
            return None
        return model if model and model.adapter.pydantic_complete else None


def _to_json(write: Callable[..., bytes], payload: Any, **options: bool) -> bytes:
    """With NaN and the infinities, which JSON lacks, in forms that read back as those."""
    try:
        body = write(payload, by_alias=True, round_trip=True, **options)
    except Exception as error:
        raise invalid(error) from None
    if body.find(b"NaN") < 0 and body.find(b"Infinity") < 0:
        return body
    return _NOT_JSON.sub(lambda match: _AS_JSON.get(match[0], match[0]), body)


class CodecWriter(_Writer):
    """Leaves the bytes to a codec."""

    def __init__(self, model: Any, codec: AnyCodec, topic: str) -> None:
        super().__init__(model, codec, topic)
        self._codec = codec
        self._wants_headers = takes_headers(codec, "encode")
        self.is_async = is_async(codec, "encode")

    def write(self, payload: Any, given: str | None, user: Headers) -> Written:
        return self._written(*self._encode(payload, given, user), user)

    async def write_async(self, payload: Any, given: str | None, user: Headers) -> Written:
        payload, body, name, headers = self._encode(payload, given, user)
        return self._written(payload, await resolved(body), name, headers, user)

    def _encode(
        self, payload: Any, given: str | None, user: Headers
    ) -> tuple[Any, object, str, dict[str, str] | None]:
        payload, name = self._validated(payload, given)
        method: Callable[..., Any] = self._codec.encode
        if not self._wants_headers:
            return payload, method(payload), name, None
        headers = {**user, Header.TYPE: name, Header.CONTENT_TYPE: self._codec.content_type}
        return payload, method(payload, headers=headers), name, headers

    def _written(
        self, payload: Any, body: object, name: str, headers: dict[str, str] | None, user: Headers
    ) -> Written:
        if not isinstance(body, bytes):
            raise TypeError(f"the codec returned {type(body).__name__}, not bytes")
        content_type = self._codec.content_type
        added = self._class_header(type(payload), name)
        if headers is not None:
            content_type = headers.pop(Header.CONTENT_TYPE, content_type)
            if not (isinstance(content_type, str) and content_type.isprintable()):
                raise TypeError("the codec set a content-type that is not printable text")
            headers.pop(Header.TYPE, None)
            added = {n: v for n, v in headers.items() if n not in user or user[n] != v} | added
        return payload, body, content_type, name, added
