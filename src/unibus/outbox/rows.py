"""A message as a row of the outbox, and back."""

from __future__ import annotations

import json
import time
from dataclasses import dataclass
from typing import Any

from unibus._api.topic import Topic
from unibus._codec import wire
from unibus._util.text import describe_error, printable
from unibus.driver import Envelope, digest
from unibus.driver.headers import from_json, to_json
from unibus.errors import InvalidMessage
from unibus.outbox.tables import FORMAT, READY


def to_row(namespace: str, reference: Topic[Any] | str, envelope: Envelope) -> dict[str, Any]:
    """The values to insert."""
    name, definition = reference, None
    if isinstance(reference, Topic):
        name = reference.name
        fields = {n: getattr(reference, n) for n in ("ordered", "partitions", "retention")}
        definition = json.dumps(fields, separators=(",", ":"))
    key = envelope.key
    return {
        "format": FORMAT,
        "namespace": namespace,
        "topic": name,
        "definition": definition,
        # An id or a key can hold a NUL, which PostgreSQL's text cannot. The headers have both.
        "id": printable(envelope.headers[wire.ID]),
        "lane": None if key is None else digest(namespace, str(name), key, length=32),
        "headers": to_json(envelope.headers),
        "body": envelope.body,
        "added_at": time.time(),
        "state": READY,
        "due_at": 0.0,
        "attempts": 0,
    }


@dataclass(frozen=True, slots=True)
class Row:
    """What the relay reads. The fields are named after the columns."""

    seq: int
    format: int
    topic: str
    definition: str | None
    id: str
    lane: str | None
    headers: str
    body: bytes
    attempts: int

    def wire_headers(self) -> dict[str, str]:
        if self.format != FORMAT:
            raise InvalidMessage(
                f"The row has format {self.format}, and this relay knows {FORMAT}. Upgrade it."
            )
        headers = from_json(self.headers)
        if headers is None or wire.ID not in headers:
            raise InvalidMessage("The row's headers are damaged.")
        return headers

    def reference(self) -> Topic[Any] | str:
        """The topic as the writer defined it, or its name if the writer had only that."""
        try:
            topic: Topic[Any] = Topic(self.topic, **json.loads(self.definition or "{}"))
        except (ValueError, TypeError) as error:
            raise InvalidMessage(f"The row's topic is damaged: {describe_error(error)}") from None
        return self.topic if self.definition is None else topic
