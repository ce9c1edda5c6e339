"""One dead letter, as users see it."""

from dataclasses import dataclass, field
from datetime import UTC, datetime

from unibus._codec import wire
from unibus._codec.cipher import Keyring
from unibus.driver import Delivery, digest

_MAX_EVENT = 2**20
"""How far a compressed CloudEvent is unpacked to find its type."""


@dataclass(frozen=True, kw_only=True)
class DeadLetter:
    """A message that a group could not handle."""

    entry_id: str
    """This entry's own id. A message that dies twice has two entries with one `id`."""
    id: str
    key: str | None
    body: bytes = field(repr=False)
    headers: dict[str, str]
    error: str
    traceback: str = field(repr=False)
    attempts: int
    failed_at: datetime
    trace_id: str | None = None
    type: str | None = None
    """The message's type, as in `Message.type`. None if another producer gave it none."""
    topic: str = ""
    group: str = ""
    edited_from: str | None = None
    """If it had been mended before, the id that it was published with."""


def read_entry(
    delivery: Delivery, topic: str = "", group: str = "", keys: Keyring | None = None
) -> DeadLetter:
    # A broker can put a message here by itself, without any of the core's headers.
    headers = delivery.headers
    entry_id = headers.get(wire.ENTRY) or delivery.broker_id or digest(delivery.body.hex())
    failed_at = wire.parse_time(headers.get(wire.FAILED_AT) or headers.get(wire.TIME))
    trace = headers.get("traceparent", "").split("-")
    error, stack = (keys.readable_error(topic, headers) if keys else None) or (
        headers.get(wire.ERROR, "Undeliverable: the broker could not give it to the group."),
        headers.get(wire.TRACEBACK, ""),
    )
    return DeadLetter(
        entry_id=entry_id,
        id=headers.get(wire.ID) or entry_id,
        key=headers.get(wire.KEY),
        body=keys.readable(topic, headers, delivery.body) if keys else delivery.body,
        headers=wire.user_headers(headers),
        error=error,
        traceback=stack,
        attempts=wire.attempt(headers) if wire.ERROR in headers else 0,
        failed_at=failed_at or datetime.fromtimestamp(0, UTC),
        trace_id=trace[1] if len(trace) >= 4 else None,
        type=wire.unwrapped(headers, delivery.body, _MAX_EVENT)[0].get(wire.TYPE),
        topic=topic,
        group=group,
        edited_from=headers.get(wire.EDITED),
    )
