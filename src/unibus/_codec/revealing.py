"""Writing a payload with its pydantic secrets, for an encrypted topic."""

from __future__ import annotations

import copy
import functools
import os
import re
from collections.abc import Callable
from typing import Any

import pydantic_core

from unibus._codec.fidelity import secrets_in


def with_secrets(write: Callable[..., bytes], payload: Any, **options: Any) -> bytes:
    """What `write` gives, with each secret's value where it would put asterisks.

    Pydantic has no such option, and writes a secret's `str`. So it gets a copy of the payload whose
    secrets show a random mark, which is then replaced.
    """
    secrets = {id(secret): secret for secret in secrets_in(payload)}
    if not secrets:
        return write(payload, **options)
    mark, stand_ins = os.urandom(16).hex(), dict[int, Any]()
    for number, secret in secrets.items():
        stand_ins[number] = stand_in = copy.copy(secret)
        stand_in.__class__, stand_in.mark = _marked(secret.__class__), f"{mark}-{number}-"

    def value(match: re.Match[bytes]) -> bytes:
        inner = secrets[int(match[1])].get_secret_value()
        return with_secrets(pydantic_core.to_json, inner, by_alias=True, round_trip=True)

    body = write(copy.deepcopy(payload, stand_ins), **options)
    body = re.sub(rf'"{mark}-(\d+)-"'.encode(), value, body)
    # A serializer that put a secret's `str` into other text has asked for the asterisks.
    return re.sub(rf"{mark}-\d+-".encode(), b"*" * 10, body)


@functools.cache
def _marked(cls: type) -> type:
    shows = dict.fromkeys(("__str__", "_display"), lambda self: self.mark)
    return type(cls.__name__, (cls,), shows)
