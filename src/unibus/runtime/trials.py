"""Finding the message that kills its worker.

A delivery count cannot convict: it also grows for every message that was held beside the killer.
So a message with a high count runs with no other handler in the process, and a note on the broker
says so for as long as it runs. A note that is still there at the next delivery is the proof.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator, Callable

from unibus import wire
from unibus.driver import Envelope, GroupSpec, Shelf, digest
from unibus.errors import NotFound, UnibusError
from unibus.runtime.forwarder import Forwarder
from unibus.runtime.job import Job
from unibus.runtime.shelves import Shelves
from unibus.runtime.trouble import Backoff

_SUSPECT = "unibus-suspect"
_WORKER = "unibus-worker"


class Gate:
    """Shared by a bus's consumers. While it is shut, they start no handler."""

    def __init__(self) -> None:
        self.shut = 0
        self.running = 0
        self.on_open: list[Callable[[], None]] = []
        self.quiet = asyncio.Event()
        self._turn = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """Wait until no handler runs, and keep it so."""
        self.shut += 1
        try:
            async with self._turn:
                while self.running:
                    self.quiet.clear()
                    await self.quiet.wait()
                yield
        finally:
            self.shut -= 1
            if not self.shut:
                for callback in self.on_open:
                    callback()


class Trials:
    """One group's notes."""

    def __init__(self, shelves: Shelves, forwarder: Forwarder, group: GroupSpec) -> None:
        self._shelves = shelves
        self._forwarder = forwarder
        self._shelf = Shelf(group, "trial")
        self._worker = wire.new_id()

    async def convicted(self, job: Job) -> bool:
        """Whether another worker died while it ran this message alone."""
        backoff = Backoff()
        while True:
            try:
                return await self._scan(job, remove=False)
            except NotFound:
                return False
            except UnibusError:
                await backoff.wait()

    async def begin(self, job: Job) -> None:
        entry = wire.new_id()
        headers = {wire.ENTRY: entry, _SUSPECT: _fingerprint(job), _WORKER: self._worker}
        await self._forwarder.send(self._shelf, Envelope(b"trial", headers, entry))

    async def end(self, job: Job) -> None:
        """Remove the message's notes. One that stays matters only if it is redelivered again."""
        with contextlib.suppress(UnibusError):
            await self._scan(job, remove=True)

    async def _scan(self, job: Job, *, remove: bool) -> bool:
        suspect, foreign = _fingerprint(job), False
        async with self._shelves.browse(self._shelf) as browser:
            while page := await browser.next(100):
                notes = [note for note in page if note.headers.get(_SUSPECT) == suspect]
                foreign = foreign or any(n.headers.get(_WORKER) != self._worker for n in notes)
                if remove and notes:
                    await browser.remove(notes)
        return foreign


def _fingerprint(job: Job) -> str:
    """The same for every delivery of one copy, even if the message has no id."""
    headers = job.delivery.headers
    names = (wire.ID, wire.SOURCE, wire.TIME, wire.ATTEMPT, wire.REDRIVE)
    body = hashlib.sha256(job.delivery.body).hexdigest()
    return digest(body, *(headers.get(name, "") for name in names), length=32)
