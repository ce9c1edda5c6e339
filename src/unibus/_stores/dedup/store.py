"""What a store does, for dedup and for slots."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from unibus.driver import Clock, Url


class Change(NamedTuple):
    """Gives an entry to a token for `keep` seconds, if it is absent, expired or that token's.

    That claims it, renews the claim or, with a `keep` of 0, releases it. Without a token it is
    completed for that long, whoever holds it.
    """

    entry: str
    token: str | None
    keep: float


class Record(NamedTuple):
    """An entry that holds a value, which is ASCII text, for at least `keep` seconds."""

    entry: str
    value: str
    keep: float


class Store(ABC):
    """Entries that say which messages are being handled, which are done, and which are newest.

    An entry's name is 64 hex digits and a token is at most 64 printable ASCII characters. Each
    method is atomic across processes, may run beside any other on one event loop, may be cancelled,
    and is safe to repeat. They connect when they have to, and raise `AccessDenied` for wrong
    credentials, and otherwise `Disconnected` or `BrokerError`. No error contains a secret.
    """

    clock = Clock()
    """For a store that has no server to tell the time."""

    def __init__(self, url: Url) -> None:
        """Open nothing."""
        self.url = url

    @staticmethod
    def takes(option: str) -> bool:
        """Whether an option in the URL of a bus on this kind of database applies here too."""
        return False

    async def check(self) -> None:  # noqa: B027
        """Connect, create what is missing, and prove with a round trip that the store answers."""

    @abstractmethod
    async def write(self, changes: Sequence[Change]) -> Sequence[str | None]:
        """Change distinct entries in one round trip. Returns their holders, None if completed."""

    @abstractmethod
    async def read(self, entries: Sequence[str]) -> Sequence[str | None]:
        """The value of each record, or None if it is absent or expired."""

    @abstractmethod
    async def advance(self, records: Sequence[Record]) -> None:
        """Store records. Each keeps the greater of two values, by bytes, and the later expiry."""

    async def sweep(self) -> None:  # noqa: B027
        """Remove expired entries, without holding up the rest. Called about once a minute."""

    async def close(self) -> None:  # noqa: B027
        """Drop connections and stop threads, promptly. Never raises."""
