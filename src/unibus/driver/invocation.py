"""What `unibus.aws` asks of a transport, for a platform that receives messages and calls us."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from unibus.driver.model import Delivery, GroupSpec


@dataclass(frozen=True, eq=False)
class Record:
    """One message of an event."""

    group: GroupSpec
    delivery: Delivery
    sequence: str | None = None
    """Records of a group that share this must finish in the event's order, with no gap."""
    shared: bool = False
    """Other keys share its sequence, so its own cannot be set aside."""


@runtime_checkable
class Invocable(Protocol):
    """What a transport also has if `unibus.aws.lambda_handler` can use it. It only translates."""

    def records(self, event: Mapping[str, Any], groups: Sequence[GroupSpec]) -> Sequence[Record]:
        """The event's messages, in order. No I/O.

        Raises `ConfigError` if it is another kind of event, or has a message for none of `groups`.
        """

    async def admit(self, records: Sequence[Record]) -> Sequence[Record]:
        """Give one group's records their notes, and leave out those of keys that are not due."""

    async def set_aside(self, records: Sequence[Record], note: str, until: float) -> None:
        """As `Receiver.set_aside`, for the rest of a sequence. The records stay unfinished."""

    async def remove(self, records: Sequence[Record]) -> None:
        """Remove finished records of one group from the broker now, not with the response."""

    def response(self, unfinished: Sequence[Record]) -> dict[str, Any]:
        """What to return so that the platform delivers these again, and removes the others."""
