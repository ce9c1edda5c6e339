"""What a codec looks like, and a payload type with pydantic's validator for each class."""

import contextlib
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import cached_property, lru_cache
from typing import Any, Protocol, TypeAlias

from pydantic import ConfigDict, PydanticSchemaGenerationError, TypeAdapter

from unibus._codec.events import CLASS, EventTypes, is_record, name_of
from unibus._codec.explaining import InvalidPayload, invalid
from unibus._codec.shape import LONG_NUMBER, Shape, rewritten
from unibus.driver import ConfigError, Header

Headers: TypeAlias = Mapping[str, str]
Validate: TypeAlias = Callable[["Model", Any], Any]
"""`Model.read` for JSON, or `Model.validate` for an object."""


class Codec(Protocol):
    """Controls a topic's exact bytes, in place of JSON.

    Either method may be `async`, and may have a parameter named `headers`: a dict that `decode`
    can read and `encode` can add to. Either raises `CodecUnavailable` for a temporary failure.
    """

    @property
    def content_type(self) -> str: ...

    def encode(self, payload: Any, /) -> bytes | Awaitable[bytes]:
        """Serialise a payload that has passed the topic's model."""

    def decode(self, body: bytes, /) -> Any:
        """Parse a body. The handler's annotation validates the result. Raising dead-letters it."""


class _EncodesHeaders(Protocol):
    @property
    def content_type(self) -> str: ...

    def encode(self, payload: Any, /, *, headers: dict[str, str]) -> bytes | Awaitable[bytes]: ...

    @property
    def decode(self) -> Callable[..., Any]: ...


class _DecodesHeaders(Protocol):
    @property
    def content_type(self) -> str: ...

    def encode(self, payload: Any, /) -> bytes | Awaitable[bytes]: ...

    def decode(self, body: bytes, /, *, headers: dict[str, str]) -> Any: ...


AnyCodec: TypeAlias = Codec | _EncodesHeaders | _DecodesHeaders


def takes_headers(codec: AnyCodec, method: str) -> bool:
    """False also for a method that is missing, as in a codec that only reads."""
    try:
        return "headers" in list(inspect.signature(getattr(codec, method)).parameters)[1:]
    except (AttributeError, TypeError, ValueError):  # A function in C may have no signature.
        return False


def is_async(codec: AnyCodec, method: str) -> bool:
    function: Any = getattr(codec, method, None)
    return any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function))))


async def resolved(result: Any) -> Any:
    """What a method gave. A plain decorator on an async one may have awaited it already."""
    return await result if inspect.isawaitable(result) else result


def validator_for(model: Any, codec: AnyCodec | None) -> TypeAdapter[Any]:
    """Pydantic's validator for a type. With a codec, any class will do."""
    try:
        try:
            return TypeAdapter(model)
        except PydanticSchemaGenerationError:
            if codec is None:
                raise
            return TypeAdapter(model, config=ConfigDict(arbitrary_types_allowed=True))
    except Exception as error:
        reason = str(error).partition(". ")[0]
        raise ConfigError(
            f"Pydantic cannot validate {model!r} ({reason}). Use a type that it takes, or give "
            "the topic a codec."
        ) from None


class Model:
    """Looks into its type on first use, since that may refer to a class that is defined later."""

    def __init__(self, model: Any, codec: AnyCodec | None, topic: str) -> None:
        self.adapter = validator_for(model, codec)
        self.types = EventTypes(model, topic)
        self.of_class: Callable[[Any], Model] = lru_cache(256)(lambda cls: Model(cls, codec, topic))

    @cached_property
    def shape(self) -> Shape:
        self.adapter.validator.title  # noqa: B018  (Pydantic completes a deferred model for this.)
        return Shape(self.adapter.core_schema)

    def read(self, body: bytes) -> Any:
        shape = self.shape
        try:
            if shape.renamed or (shape.has_decimals and LONG_NUMBER.search(body)):
                body = rewritten(shape, body)
            return self.adapter.validator.validate_json(body, by_name=shape.by_name or None)
        except Exception as error:
            raise invalid(error, shape) from None

    def validate(self, value: Any) -> Any:
        try:
            return self.adapter.validator.validate_python(value)
        except Exception as error:
            raise invalid(error, self.shape) from None

    def by_class(
        self, validate: Validate, value: Any, headers: Headers, rivals: Iterable[type] = ()
    ) -> Any:
        """Validate as the class that the headers name, or else as the only one that fits.

        `rivals` are classes that the message could be as well, and that this model lacks.
        """
        types, name = self.types, headers.get(Header.TYPE)
        cls = types.find(name) if name else None
        if cls is None and name and name != types.topic and types.only_events:
            raise InvalidPayload(
                f"ValidationError: the message has the type {name[:255]!r}, and the handler takes "
                f"only {', '.join(types.named())}."
            )
        if (cls := cls or types.by_class_name.get(headers.get(CLASS, ""))) is None:
            payload = validate(self, value)
            several = rivals or len(types.records) > 1
            if fitting := several and self.ambiguity(validate, value, payload, rivals):
                raise InvalidPayload(
                    f"AmbiguousType: the message does not say what it is, and could be {fitting}. "
                    "Publish it with its type, or give each class a Literal field."
                )
            return payload
        # The model's annotations may validate more than the class does.
        checked = types.annotated and cls in types.classes
        if checked and type(payload := validate(self, value)) is cls:
            return payload
        return validate(self.of_class(cls), value)

    def ambiguity(
        self, validate: Validate, value: Any, payload: Any, rivals: Iterable[type] = ()
    ) -> str | None:
        """The classes that a value fits, if it fits others than the one that it was taken for."""
        classes = [*self.types.records, *rivals]
        if len(classes) < 2 or is_record(value) or not is_record(payload):
            return None
        fitting = []
        for cls in () if self.shape.chooses_member else classes:
            with contextlib.suppress(InvalidPayload):
                if cls is not type(payload):
                    validate(self.of_class(cls), value)
                fitting.append(name_of(cls) or cls.__name__)
        return " or ".join(fitting) if len(fitting) > 1 else None
