"""Dead letters as lists and exports show them."""

import base64
import dataclasses

from unibus import Bus, DeadLetter
from unibus._admin import operations
from unibus._codec.explaining import InvalidPayload
from unibus._codec.labels import decompressed


async def holding(bus: Bus, topic: str, group: str) -> set[str]:
    """The entry ids that hold keys. Ask after a pass, since a hold precedes its entry."""
    return {key.entry_id for key in await operations(bus).keys_aside(topic, group) if key.entry_id}


def export_record(entry: DeadLetter, *, decompress: bool = False) -> dict[str, object]:
    return dataclasses.asdict(entry) | body_fields(plain_body(entry) if decompress else entry.body)


def plain_body(entry: DeadLetter) -> bytes:
    """The body to read or edit: without its gzip, unless that is damaged or gives over 16 MiB."""
    try:
        return decompressed(entry.body, entry.headers, 2**24)
    except InvalidPayload:
        return entry.body


def body_fields(body: bytes) -> dict[str, str]:
    """A body in a form that JSON can hold, and that gives back the same bytes."""
    try:
        return {"body": body.decode(), "body_encoding": "utf-8"}
    except UnicodeDecodeError:
        return {"body": base64.b64encode(body).decode(), "body_encoding": "base64"}


def brief(entry: DeadLetter) -> DeadLetter:
    """As much of an entry as a list shows."""
    return dataclasses.replace(entry, body=plain_body(entry)[:300], traceback="")
