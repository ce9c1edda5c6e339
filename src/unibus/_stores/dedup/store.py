"""What a dedup store does."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Sequence

from unibus.driver import Clock, Url


class Claim(enum.Enum):
    """The answer to a claim."""

    GRANTED = "granted"
    HELD = "held"
    """Another token holds the entry, and its lease has not run out."""
    COMPLETED = "completed"


class Store(ABC):
    """Entries that say which messages are being handled, and which are done.

    An entry's name is 64 hex digits and a token is at most 64 ASCII characters. Each method is
    atomic across processes, may run beside any other on one event loop, may be cancelled, and is
    safe to repeat. They connect when they have to, and raise `AccessDenied` for wrong credentials,
    and otherwise `Disconnected` or `BrokerError`. No error contains a secret.
    """

    clock = Clock()
    """For a store that has no server to tell the time."""

    def __init__(self, url: Url, text: str) -> None:
        """`text` is the whole URL, for a client library that parses its own. Open nothing."""
        self.url = url
        self._text = text

    @abstractmethod
    async def check(self) -> None:
        """Connect, create what is missing, and prove with a round trip that the store answers."""

    @abstractmethod
    async def claim(self, entry: str, token: str, lease: float) -> Claim:
        """Take an entry for `lease` seconds if it is absent, expired or already this token's."""

    @abstractmethod
    async def renew(self, claims: Sequence[tuple[str, str]], lease: float) -> Sequence[bool]:
        """Restart the lease of each (entry, token), and say for each whether the token held it."""

    @abstractmethod
    async def complete(self, entry: str, window: float) -> None:
        """Record the entry as done for `window` seconds, whoever holds it."""

    @abstractmethod
    async def release(self, entry: str, token: str) -> None:
        """Remove the entry if this token holds it and it is not completed."""

    @abstractmethod
    async def sweep(self) -> None:
        """Remove expired entries, without holding up the rest. Called about once a minute."""

    @abstractmethod
    async def close(self) -> None:
        """Drop connections and stop threads, promptly. Never raises."""
