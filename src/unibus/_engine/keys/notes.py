"""Notes: why a key is set aside, and what its first message is to run as when it comes back."""

import base64
import json
import math
from dataclasses import asdict, dataclass, replace

from unibus._codec import wire
from unibus.driver import Delivery, Envelope, GroupSpec, KeyAside, Transport

# The reasons besides those of a `Wait`.
BUSY = "busy"
"""Its backlog kept other keys of its partition out."""
DYING, DEAD = "dying", "dead"
"""A dead letter holds it, and is being stored or has been. The key is held first, or a crash in
between would run the message again and leave a dead letter that a redrive puts out of order."""
REDRIVEN, DROPPED, GIVEN_UP = "redriven", "dropped", "given up"
"""What an operator has decided: run the message, acknowledge it, or make it a dead letter."""

_ORDER, _TOKEN = "key-order", "unibus-token"


@dataclass(frozen=True)
class Note:
    """Stored data."""

    reason: str
    since: float
    due: float
    headers: dict[str, str]
    """They take the place of the message's own."""
    error: str = ""
    body: bytes | None = None
    """The message's new body, once it has been mended."""

    @classmethod
    def parse(cls, text: str | bytes) -> "Note":
        fields = json.loads(text)
        body = fields.pop("body")
        return cls(**fields, body=None if body is None else base64.b64decode(body))

    def text(self) -> str:
        body = None if self.body is None else base64.b64encode(self.body).decode()
        return json.dumps(asdict(self) | {"body": body}, separators=(",", ":"))

    @property
    def holds(self) -> bool:
        return self.reason in (DYING, DEAD)

    @property
    def token(self) -> str:
        """What an operator's decision is about: one dead letter, or else one message."""
        return self.headers.get(wire.ENTRY if self.holds else wire.ID, "")

    def stored(self) -> "Note":
        """What follows a `DYING` note."""
        bulky = (wire.TRACEBACK, wire.ENCRYPTED_ERROR, wire.ERROR)
        headers = {name: value for name, value in self.headers.items() if name not in bulky}
        return replace(self, reason=DEAD, due=math.inf, headers=headers)


async def amend(transport: Transport, group: GroupSpec, old: str, new: str, until: float) -> None:
    """Replace a note that is kept in place, if it is still there."""
    guess = KeyAside(Note.parse(old).headers.get(wire.KEY, ""), old, None)
    if not await transport.amend(group, guess, new, until):
        for key in await transport.keys_aside(group):
            if key.note == old:  # The broker orders it by something other than its key.
                await transport.amend(group, key, new, until)


def order(partition: int, key: str = "", token: str = "", note: Note | None = None) -> Envelope:
    """A message to a partition's owner, which alone writes its journal, to change a key's note.

    Without a note it changes nothing, and only serves the owner as its anchor.
    """
    headers = {wire.REQUIRES: _ORDER, wire.KEY: key or "unibus-order", _TOKEN: token}
    body = b"anchor"
    if note is not None:  # A body in Base64 might not fit.
        body = replace(note, body=None).text().encode()
        body += b"" if note.body is None else b"\n" + note.body
    return Envelope(body, headers, wire.new_id(), headers[wire.KEY], partition)


def is_order(delivery: Delivery) -> bool:
    return delivery.headers.get(wire.REQUIRES) == _ORDER


def read_order(delivery: Delivery) -> tuple[str, Note | None]:
    """The token of the note that is to be replaced, and the new one."""
    token, (text, mended, body) = delivery.headers.get(_TOKEN, ""), delivery.body.partition(b"\n")
    try:
        return token, replace(Note.parse(text), body=body if mended else None)
    except (ValueError, KeyError, TypeError, AttributeError):
        return token, None
