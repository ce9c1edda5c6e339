"""Why a payload is invalid, on one line and without its values, which may be private."""

import contextlib
import re
import traceback

from pydantic import ValidationError
from pydantic_core import ErrorDetails, PydanticKnownError, PydanticSerializationError, from_json

from unibus._codec.shape import Shape
from unibus._util.text import describe_error

_SHOWN = 5
_FROM_INPUT = frozenset({"tag", "error", "reason", "tz_actual", "encoding_error", "attribute"})
"""The parts of pydantic's messages that can be made from the input."""
_FIXED_TEXT = re.compile(r"json_invalid|url_\w+|(date|time|datetime|time_delta)\w*_parsing")
"""Errors whose detail is one of the parser's own phrases."""
_UNKNOWN_TYPE = re.compile(r"Unable to serialize unknown type: <class '[\w.<>]+'>")
_WRAPPERS = {
    ("schema", "payload"): 'Kafka Connect\'s wrapper, with the message in "payload"',
    ("messageType", "message"): 'MassTransit\'s envelope, with the message in "message"',
    ("detail-type", "detail"): 'an EventBridge event, with the message in "detail"',
    ("TopicArn", "Message"): 'an SNS notification, with the message in "Message"',
    ("op", "after"): 'a Debezium change, with the row in "after"',
}


class InvalidPayload(ValueError):
    """Its text is the whole explanation, and is safe to log."""


def explain(error: Exception) -> str:
    """An error from decoding or encoding. A codec's own text is kept."""
    if isinstance(error, InvalidPayload):
        return str(error)
    return str(invalid(error)) if isinstance(error, ValidationError) else describe_error(error)


def invalid(error: Exception, shape: Shape | None = None) -> InvalidPayload:
    """Whatever pydantic, or the model's own code, has raised."""
    if not isinstance(error, ValidationError):
        return InvalidPayload(without_values(error))
    faults = error.errors(include_url=False, include_input=False)
    parts = [_location(fault, shape) + _message(fault) for fault in faults[:_SHOWN]]
    if len(faults) > _SHOWN:
        parts.append(f"and {len(faults) - _SHOWN} more")
    return InvalidPayload(f"ValidationError: not a valid {error.title}: {'; '.join(parts)}")


def wrapping_of(body: bytes, content_type: str) -> str | None:
    """What another producer has put round an invalid payload, as the rest of "The body"."""
    if len(body) > 5 and body.startswith((b"\0\0", b"\3\0", b"\3\5")):
        return "begins with a schema registry's prefix. Give the topic a codec that reads it"
    if body.startswith(b"\x1f\x8b"):
        return "is gzip data, and has no header content-encoding: gzip"
    if content_type.startswith("application/cloudevents"):
        return "is labelled as CloudEvents, but is a batch, or is not one valid event in JSON"
    with contextlib.suppress(ValueError):
        if isinstance(value := from_json(body), dict):
            for names, wrapper in _WRAPPERS.items():
                if all(name in value for name in names):
                    return f"looks like {wrapper}. Give the handler a model of the whole"
    return None


def _location(fault: ErrorDetails, shape: Shape | None) -> str:
    """Where a fault is, as a prefix for its text, with "*" for a key that the payload chose."""

    def is_safe(part: str | int) -> bool:
        if isinstance(part, int):
            return shape is not None and not shape.numeric_keys
        return part == "[key]" or (shape is not None and part in shape.names)

    parts = [str(part) if is_safe(part) else "*" for part in fault["loc"]]
    return f"{'.'.join(parts)}: " if parts else ""


def without_values(error: BaseException) -> str:
    """An exception with its text if that is a literal in the source, and else with its place."""
    name = type(error).__name__
    if isinstance(error, PydanticSerializationError):
        if error.__cause__ is not None:
            return without_values(error.__cause__)
        if unknown := _UNKNOWN_TYPE.search(str(error)):
            return f"{name}: {unknown[0]}"
        if "utf-8" in str(error).lower():
            return (
                f"{name}: it has bytes or text that are not valid UTF-8. For bytes, give the "
                'model ser_json_bytes="base64" and val_json_bytes="base64".'
            )
        return f"{name}: it cannot be written as JSON."
    if not (frames := list(traceback.walk_tb(error.__traceback__))):
        return name
    code, line = frames[-1][0].f_code, frames[-1][1]
    if all(isinstance(part, str) and part in code.co_consts for part in error.args):
        return describe_error(error)
    return f"{name} in {code.co_qualname}, line {line} (its text may quote the payload)"


def _message(fault: ErrorDetails) -> str:
    kind, context = fault["type"], fault.get("ctx", {})
    if isinstance(cause := context.get("error"), BaseException):
        return without_values(cause)
    if kind == "union_tag_invalid" and "expected_tags" in context:
        return f"{context.get('discriminator')} should be one of {context['expected_tags']}"
    if _FIXED_TEXT.fullmatch(kind) or _FROM_INPUT.isdisjoint(context):
        with contextlib.suppress(KeyError, TypeError):
            # Written anew, since a validator can raise any text under one of pydantic's types.
            return PydanticKnownError(kind, context or None).message()  # type: ignore[arg-type]
    return f"Input is invalid ({kind})"
