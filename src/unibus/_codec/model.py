"""A payload type, with pydantic's validator and serialiser for it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

from pydantic import ConfigDict, PydanticSchemaGenerationError, TypeAdapter

from unibus._codec.explaining import invalid
from unibus._codec.protocols import AnyCodec
from unibus._codec.rewriting import LONG_NUMBER, rewritten
from unibus._codec.shape import Shape
from unibus.errors import ConfigError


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

    def __init__(self, model: Any, codec: AnyCodec | None = None) -> None:
        self.adapter = validator_for(model, codec)

    @cached_property
    def shape(self) -> Shape:
        self.adapter.validator.title  # noqa: B018  (Pydantic completes a deferred model for this.)
        return Shape(self.adapter.core_schema)

    @cached_property
    def parse(self) -> Callable[[bytes], Any]:
        """From JSON to a payload. Its errors quote the payload, unlike those of `read`."""
        shape, validate_json = self.shape, self.adapter.validator.validate_json
        if shape.renamed:
            by_name = shape.by_name or None
            return lambda body: validate_json(rewritten(shape, body), by_name=by_name)
        if "decimal" in shape.kinds:
            is_long = LONG_NUMBER.search
            return lambda body: validate_json(rewritten(shape, body) if is_long(body) else body)
        return validate_json

    def read(self, body: bytes) -> Any:
        parse = self.parse
        try:
            return parse(body)
        except Exception as error:
            raise invalid(error, self.shape) from None

    def validate(self, value: Any) -> Any:
        try:
            return self.adapter.validator.validate_python(value)
        except Exception as error:
            raise invalid(error, self.shape) from None
