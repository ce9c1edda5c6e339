"""The optional part of the port for a little state that every process of a namespace sees."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from unibus.driver.model import Resource


class SharedState(ABC):
    """Text by key, kept on the broker in resources that belong to the namespace.

    The rules of `Transport` apply. `exchange`, `declare` and `delete` are called one at a time.
    It connects on first use, so that a bus which only publishes pays nothing, and lets go of
    everything when its transport closes.
    """

    HEARTBEAT = "worker/"
    """A key that begins so is written again every few seconds, and may be dropped after five
    minutes without that. However often it is written, what is stored must stay bounded."""

    interval: float = 1.0
    """Seconds between a worker's exchanges."""

    write_interval: float = 1.0
    """Seconds between those of them that write."""

    @abstractmethod
    def plan(self) -> Sequence[Resource]:
        """List what `declare` creates. No I/O, not open."""

    @abstractmethod
    async def declare(self) -> None:
        """Create what is missing. Many processes may race.

        Raises `Unsupported`, saying why, if the options rule it out.
        """

    @abstractmethod
    async def delete(self) -> None:
        """Remove the resources. That there are none is no error."""

    @abstractmethod
    async def exchange(self, changes: Mapping[str, str | None]) -> Mapping[str, str]:
        """Store the changes, if there are any, and return every entry. None removes a key.

        Keys are names joined by `/`. The last write of a key stands, and writers of different keys
        never undo each other. The result has these changes, and all that were stored more than a
        moment before the call. Raises `NotFound` if the resources are missing, and creates none.
        """

    async def topics(self) -> Mapping[str, Sequence[str]] | None:
        """The topics that the broker itself can name, each with its durable groups.

        This finds those that have no entry, so it must work without the state's resources. It may
        leave some out. None if the broker cannot be asked.
        """
        return None
