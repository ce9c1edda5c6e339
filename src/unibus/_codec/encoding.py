"""From a payload to a body, and the labels that go with it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import pydantic_core
from pydantic import BaseModel, ValidationError

from unibus._codec.decoding import Decoder, decoder_for
from unibus._codec.events import CLASS, EventTypes, name_of
from unibus._codec.explaining import InvalidPayload, invalid, location
from unibus._codec.fidelity import (
    Changes,
    is_equal,
    is_record,
    may_be_changed,
    refuse_not_finite,
    valid_json,
)
from unibus._codec.guard import guard_for
from unibus._codec.labels import BINARY, JSON
from unibus._codec.model import Model
from unibus._codec.protocols import AnyCodec, is_async, resolved, takes_headers
from unibus._util.text import suggest
from unibus.driver.headers import Header

Written: TypeAlias = tuple[Any, bytes, str, str, Mapping[str, str] | None]
"""The validated payload, its body, its content type, its type, and any further headers."""

_MAX_FORMS = 256


class _Writer:
    """Validates a topic's payloads, and finds their types."""

    def __init__(self, model: Any, types: EventTypes, codec: AnyCodec | None) -> None:
        self._types = types
        self._whole = None if model is None or model is Any else Model(model, codec)
        self._model_of = functools.lru_cache(_MAX_FORMS)(lambda cls: Model(cls, codec))

    def _validated(self, payload: Any, given: str | None) -> tuple[Any, str]:
        """A payload as its model has it, and its type. `given` is the publisher's `type`."""
        types, own = self._types, name_of(type(payload))
        if self._whole is None:
            return payload, given or own or types.topic
        name = given or own
        if name is not None and (cls := types.find(name)) is not None:
            if own not in (None, name):
                raise InvalidPayload(f'the payload is the event "{own}", not "{name}".')
            payload = self._model_of(cls).validate(payload)
            checked = types.annotated and cls in types.classes
            return self._whole.validate(payload) if checked else payload, name
        if given is not None and (own is not None or types.only_events):
            raise InvalidPayload(f'it has no type "{given}".{suggest(given, types.named())}')
        valid = self._whole.validate(payload)
        if valid is not payload and (own := name_of(type(valid))) and not is_record(payload):
            self._require_one_fit(payload)
        return valid, given or (own if own and types.find(own) else types.topic)

    def _require_one_fit(self, payload: Any) -> None:
        fitting = []
        for cls in self._types.classes if len(self._types.classes) > 1 else ():
            with contextlib.suppress(InvalidPayload):
                self._model_of(cls).validate(payload)
                fitting.append(name_of(cls) or cls.__name__)
        if len(fitting) > 1:
            raise InvalidPayload(
                f"the payload could be {' or '.join(fitting)}. Pass an instance, or type=."
            )

    def _class_header(self, cls: type, name: str) -> dict[str, str] | None:
        """Says which member of a union a payload is, unless its type does."""
        members = [each for each in self._types.by_class_name.values() if is_record(each)]
        if len(members) < 2 or self._types.find(name):
            return None
        member = cls if cls in members else next((m for m in members if m in cls.__mro__), None)
        return {CLASS: member.__name__} if member else None


class _Form:
    """How the payloads of one class are written, and how much checking they need."""

    def __init__(
        self, model: Model, name: str, headers: dict[str, str] | None, *, compare: bool
    ) -> None:
        shape = model.shape
        self.model = model
        self.name = name
        self.headers = headers
        self.to_json = model.adapter.serializer.to_json
        self.guard = None if compare or shape.lossy else guard_for(shape)
        """Without one, every payload is read back."""
        self.has_rules = shape.has_rules
        self.needs_options = shape.needs_options


class JsonWriter(_Writer):
    """Writes a payload, and reads it back if its model, or its guard, gives a reason to.

    What then differs is warned of, and keeps its bytes, since somebody may rely on them. A payload
    that its own model would refuse is refused here.
    """

    def __init__(self, model: Any, types: EventTypes) -> None:
        super().__init__(model, types, None)
        self.names_classes = False
        """Say each payload's class, as the reader may expect a union that the writer cannot see."""
        self._model = model
        self._changes = Changes(types.topic)
        self._forms: dict[tuple[type, str], _Form] = {}
        self._direct: dict[type, _Form] = {}
        """The forms of the classes whose instances need no validation."""

    def write(self, payload: Any, given: str | None, user: Mapping[str, str]) -> Written:
        form, sent = self._direct.get(type(payload)), payload
        if form is None or given is not None:
            payload, name = self._validated(payload, given)
            if self._model is bytes:
                return payload, payload, BINARY, name, None
            if self._whole is None and not isinstance(payload, BaseModel):
                return payload, self._untyped(payload), JSON, name, None
            sent = sent if is_record(sent) else payload
            form = self._forms.get((type(sent), name)) or self._form(type(sent), name, given)
        sound = form.guard is not None and form.guard(payload)
        try:
            if sound and not form.needs_options:
                body = form.to_json(payload)
            else:
                body = form.to_json(payload, by_alias=True, round_trip=True, warnings=False)
        except Exception as error:
            raise invalid(error) from None
        if not sound or form.has_rules:
            body = self._checked(form, sent, body, compare=not sound)
        return payload, body, JSON, form.name, form.headers

    def _form(self, cls: type, name: str, given: str | None) -> _Form:
        types, whole = self._types, self._whole
        target = types.find(name) or cls
        headers = self._class_header(cls, name)
        if whole is None:
            model = self._model_of(cls)
            headers = {CLASS: cls.__name__} if self.names_classes else None
        elif target in types.classes:
            model = self._model_of(target) if is_record(target) and not types.annotated else whole
        else:
            model = self._model_of(target) if types.find(name) else whole
        stranger = cls is not target or (whole is not None and model is whole and is_record(cls))
        form = _Form(model, name, headers, compare=stranger and cls not in types.classes)
        if len(self._forms) < _MAX_FORMS:
            self._forms[cls, name] = form
            if model.shape.trusted and given is None and model is not whole and cls is target:
                self._direct[cls] = form
        return form

    def _checked(self, form: _Form, sent: Any, body: bytes, *, compare: bool) -> bytes:
        shape = form.model.shape
        body = valid_json(body)
        try:
            got = form.model.parse(body)
            if form.headers and form.model is self._whole:
                got = self._decode(body, form.headers)
        except Exception as error:
            refuse_not_finite(sent, shape.excluded)
            if not (shape.one_way or self._whole is None):
                raise invalid(error, shape) from None
            fault = error.errors()[0] if isinstance(error, ValidationError) else None
            self._changes.warn(
                location(fault, shape) if fault else "",
                "cannot be read back by its model, so a handler that uses that model will "
                "dead-letter it. Publish a valid instance, and make the model read what it writes. "
                f"{invalid(error, shape)}",
            )
        else:
            if compare and not is_equal(sent, got):
                self._changes.compare(sent, got, shape.excluded)
        return body

    @functools.cached_property
    def _decode(self) -> Decoder:
        return decoder_for(self._model, None, self._types.topic)

    def _untyped(self, payload: Any) -> bytes:
        try:
            body = pydantic_core.to_json(payload, by_alias=True, round_trip=True)
        except Exception as error:
            raise invalid(error) from None
        if type(payload) is list and payload and isinstance(payload[0], BaseModel):
            for each in payload:
                self.write(each, None, {})
        elif may_be_changed(body):
            self._changes.inspect_untyped(payload)
        return valid_json(body)


class CodecWriter(_Writer):
    """Leaves the bytes to a codec."""

    def __init__(self, model: Any, types: EventTypes, codec: AnyCodec) -> None:
        super().__init__(model, types, codec)
        self._codec = codec
        self._wants_headers = takes_headers(codec, "encode")
        self._is_union = len(types.classes) > 1
        self.is_async = is_async(codec, "encode")

    def write(self, payload: Any, given: str | None, user: Mapping[str, str]) -> Written:
        payload, name = self._validated(payload, given)
        headers = self._offered(name, user)
        return self._written(payload, self._call(payload, headers), name, headers, user)

    async def write_async(
        self, payload: Any, given: str | None, user: Mapping[str, str]
    ) -> Written:
        payload, name = self._validated(payload, given)
        headers = self._offered(name, user)
        return self._written(
            payload, await resolved(self._call(payload, headers)), name, headers, user
        )

    def _offered(self, name: str, user: Mapping[str, str]) -> dict[str, str] | None:
        if not self._wants_headers:
            return None
        return {**user, Header.TYPE: name, Header.CONTENT_TYPE: self._codec.content_type}

    def _call(self, payload: Any, headers: dict[str, str] | None) -> Any:
        method: Callable[..., Any] = self._codec.encode
        return method(payload) if headers is None else method(payload, headers=headers)

    def _written(
        self,
        payload: Any,
        body: object,
        name: str,
        headers: dict[str, str] | None,
        user: Mapping[str, str],
    ) -> Written:
        if not isinstance(body, bytes):
            raise TypeError(f"the codec returned {type(body).__name__}, not bytes")
        content_type = self._codec.content_type
        added = self._class_header(type(payload), name) if self._is_union else None
        if headers is not None:
            content_type = headers.pop(Header.CONTENT_TYPE, content_type)
            if not (isinstance(content_type, str) and content_type.isprintable()):
                raise TypeError("the codec set a content-type that is not printable text")
            headers.pop(Header.TYPE, None)
            added = {n: v for n, v in headers.items() if n not in user or user[n] != v} | (
                added or {}
            )
        return payload, body, content_type, name, added
