"""Finding the message that kills its worker.

A delivery count cannot convict: it also grows for every message that was held beside the killer.
So a message with a high count runs with no other handler in the process, and a note on the broker
says so for as long as it runs. A note that is still there at the next delivery is the proof.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator, Iterable
from typing import TYPE_CHECKING

from unibus import wire
from unibus.driver import Envelope, GroupSpec, Shelf, digest
from unibus.errors import NotFound, UnibusError
from unibus.runtime.forwarder import Forwarder
from unibus.runtime.job import Job
from unibus.runtime.shelves import Shelves
from unibus.runtime.tasks import wait_for
from unibus.runtime.trouble import Backoff

if TYPE_CHECKING:
    from unibus.runtime.slots import Slots

_SUSPECT = "unibus-suspect"
_WORKER = "unibus-worker"
_SECOND_LOOK = 3.0
_SWEEP_DELAY = 2.0
_FINISH_TIMEOUT = 2.0
_SEARCHES = 10

_Notes = dict[str, set[str]]
"""The entry ids of other workers' notes, by their suspect's fingerprint."""


class Gate:
    """Shared by a bus's consumers. While it is shut, they start no handler."""

    def __init__(self) -> None:
        self.shut = 0
        self.slots: list[Slots] = []
        self.quiet = asyncio.Event()
        self._turn = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """Wait until no handler runs, and keep it so."""
        self.shut += 1
        try:
            async with self._turn:
                while any(slots.running for slots in self.slots):
                    self.quiet.clear()
                    await self.quiet.wait()
                yield
        finally:
            self.shut -= 1
            if not self.shut:
                for slots in self.slots:
                    slots.start_ready()


class Trials:
    """One group's notes.

    A pass over the shelf takes a second on some brokers, and an outage can make a suspect of every
    message that a worker holds. So one task makes the passes, and each serves all who are waiting.
    """

    def __init__(self, shelves: Shelves, forwarder: Forwarder, group: GroupSpec) -> None:
        self._shelves = shelves
        self._forwarder = forwarder
        self._shelf = Shelf(group, "trial")
        self._worker = wire.new_id()
        self._second_look = min(group.lease, _SECOND_LOOK)
        self._spent: dict[str, int] = {}
        """Notes to remove, and how many passes each has been missing from."""
        self._waiters: list[asyncio.Future[_Notes | None]] = []
        self._wanted = asyncio.Event()
        self._urgent = asyncio.Event()
        self.passes = 0
        """How many have begun."""
        self._latest: tuple[int, _Notes] = 0, {}

    async def evidence(self, job: Job) -> set[str]:
        """The notes of other workers that died while they ran this message alone."""
        suspect = _fingerprint(job)
        # A job that waited behind its key can use any pass that began after it arrived.
        number, found = self._latest
        notes = found.get(suspect) if number > job.passes_before else await self._notes_on(suspect)
        if not notes:
            return set()
        # A worker that only lost the message is about to take its note back.
        await asyncio.sleep(self._second_look)
        return notes & await self._notes_on(suspect)

    async def write(self, note: str, job: Job) -> None:
        headers = {wire.ENTRY: note, _SUSPECT: _fingerprint(job), _WORKER: self._worker}
        await self._forwarder.send(self._shelf, Envelope(b"trial", headers, note))

    def discard(self, notes: Iterable[str]) -> None:
        """Remove notes soon. One that stays matters only if its message is delivered again."""
        self._spent.update(dict.fromkeys(notes, 0))
        self._wanted.set()

    async def next_pass(self) -> _Notes | None:
        """What the next pass finds, or None if it fails."""
        waiter: asyncio.Future[_Notes | None] = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        self._wanted.set()
        self._urgent.set()
        return await waiter

    async def keep(self) -> None:
        """Make passes for as long as the subscription runs."""
        backoff = Backoff()
        while True:
            await self._wanted.wait()
            await wait_for(self._urgent, _SWEEP_DELAY)
            self._wanted.clear()
            self._urgent.clear()
            self.passes += 1
            waiters, self._waiters = self._waiters, []
            found: _Notes | None = None
            try:
                found = await self._pass()
                self._latest = self.passes, found
            except NotFound:
                found = {}
                self._spent.clear()
            except UnibusError:
                pass
            for waiter in waiters:
                if not waiter.done():
                    waiter.set_result(found)
            if found is None or self._spent:
                await backoff.wait()
                self._wanted.set()
            else:
                backoff = Backoff()

    async def finish(self) -> None:
        """Give the last notes a moment to be removed."""
        if self._spent:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_FINISH_TIMEOUT):
                    await self.next_pass()

    async def _notes_on(self, suspect: str) -> set[str]:
        while (found := await self.next_pass()) is None:
            pass
        return found.get(suspect, set())

    async def _pass(self) -> _Notes:
        found: _Notes = {}
        due = list(self._spent)
        async with self._shelves.browse(self._shelf) as browser:
            while page := await browser.next(100):
                if spent := [n for n in page if n.headers.get(wire.ENTRY) in self._spent]:
                    await browser.remove(spent)
                for note in page:
                    entry = note.headers.get(wire.ENTRY, "")
                    ours = note.headers.get(_WORKER) == self._worker
                    if note in spent:
                        self._spent.pop(entry, None)
                    elif not ours:
                        found.setdefault(note.headers.get(_SUSPECT, ""), set()).add(entry)
        # Another worker's pass may be hiding a note, or it was never stored.
        for entry in self._spent.keys() & due:
            self._spent[entry] += 1
            if self._spent[entry] == _SEARCHES:
                del self._spent[entry]
        return found


def _fingerprint(job: Job) -> str:
    """The same for every delivery of one copy, even if the message has no id."""
    headers = job.delivery.headers
    names = (wire.ID, wire.SOURCE, wire.TIME, wire.ATTEMPT, wire.REDRIVE)
    body = hashlib.sha256(job.delivery.body).hexdigest()
    return digest(body, *(headers.get(name, "") for name in names), length=32)
