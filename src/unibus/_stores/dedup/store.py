"""What a store does, for dedup and for slots, and how it is called."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

from unibus._util.faults import Fault
from unibus._util.text import describe_error
from unibus.driver import Clock, UnibusError, Url, cancel_and_wait, spawn

T = TypeVar("T")
Answer: TypeAlias = asyncio.Future[str | UnibusError | None]

CALL_TIMEOUT = 5.0
_SWEEP_INTERVAL = 60.0
_MOST_CHANGES = 1000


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


class WatchedStore:
    """Calls a store with a deadline, and keeps its fault up to date."""

    def __init__(self, store: Store, fault: Fault) -> None:
        self.store = store
        self.fault = fault
        self._waiting: list[tuple[Change, Answer]] = []
        self._writer: asyncio.Task[None] | None = None

    async def call(self, call: Callable[[], Awaitable[T]], timeout: float = CALL_TIMEOUT) -> T:
        """Try once. Raises only `UnibusError`."""
        try:
            async with asyncio.timeout(timeout):
                result = await call()
        except Exception as error:
            late = isinstance(error, TimeoutError)
            text = f"No answer within {timeout:g} s." if late else describe_error(error)
            failure = error if isinstance(error, UnibusError) else UnibusError(text)
            self.fault.report(failure)
            raise failure from None
        self.fault.clear()
        return result

    def write(self, change: Change) -> Answer:
        """Try once. The answer is the store's, or the error. Cancel it to withdraw the change.

        One round trip is under way at a time, and the next takes what has gathered meanwhile. An
        entry's changes go in order, one in each, so no claim lands after its release.
        """
        self._waiting.append((change, answer := asyncio.get_running_loop().create_future()))
        if self._writer is None or self._writer.done():
            self._writer = spawn(self._write_waiting())
        return answer

    async def _write_waiting(self) -> None:
        while self._waiting:
            waiting, self._waiting, batch = self._waiting, [], dict[str, tuple[Change, Answer]]()
            for change, answer in waiting:
                if change.entry in batch or len(batch) == _MOST_CHANGES:
                    self._waiting.append((change, answer))
                elif not answer.cancelled():
                    batch[change.entry] = change, answer
            if batch:
                await self._write(*zip(*batch.values(), strict=True))

    async def _write(self, changes: Sequence[Change], answers: Sequence[Answer]) -> None:
        results: Sequence[str | UnibusError | None]
        try:
            results = await self.call(lambda: self.store.write(changes))
        except UnibusError as error:
            results = [error] * len(changes)
        for answer, result in zip(answers, results, strict=True):
            if not answer.cancelled():
                answer.set_result(result)

    async def probe(self) -> None:
        """Bring `fault` up to date."""
        with contextlib.suppress(UnibusError):
            await self.call(self.store.check)

    async def keep_sweeping(self) -> None:
        """Remove old entries, until cancelled."""
        while True:
            with contextlib.suppress(UnibusError):
                await self.call(self.store.sweep, _SWEEP_INTERVAL)
            await asyncio.sleep(_SWEEP_INTERVAL)

    async def close(self) -> None:
        await cancel_and_wait([self._writer])
        self.fault.drop()
        await self.store.close()
