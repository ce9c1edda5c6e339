"""Writing a payload with its pydantic secrets, for an encrypted topic."""

from collections import deque
from collections.abc import Callable
from typing import Any

from pydantic_core import SchemaSerializer, from_json, to_json

from unibus._codec.fidelity import MASK, SECRETS, has_secrets

_ANY = SchemaSerializer({"type": "any"})


def with_secrets(write: Callable[..., bytes], payload: Any, **options: Any) -> bytes:
    """What a serializer's `to_json` gives, with each secret's value in place of its asterisks.

    Pydantic has no such option. Its dump to Python has the same shape, and keeps the secrets.
    """
    body = write(payload, **options)
    if not has_secrets(payload):
        return body
    own = getattr(write, "__self__", None)
    serializer = own if isinstance(own, SchemaSerializer) else _ANY
    return to_json(_unmasked(from_json(body), serializer.to_python(payload, **options)))


def _unmasked(written: Any, dumped: Any) -> Any:
    """Where the shapes differ a mask stays, and reading the body back then refuses it."""
    if isinstance(dumped, SECRETS) and written in (MASK, str(dumped)):
        value = dumped.get_secret_value()
        return from_json(with_secrets(to_json, value, by_alias=True, round_trip=True))
    if isinstance(written, dict) and isinstance(dumped, dict) and len(written) == len(dumped):
        return dict(zip(written, map(_unmasked, written.values(), dumped.values()), strict=True))
    is_collection = isinstance(dumped, list | tuple | set | frozenset | deque)
    if isinstance(written, list) and is_collection and len(written) == len(dumped):
        return list(map(_unmasked, written, dumped))
    return written
