"""Keys that are set aside. Their messages stay hidden in the queue, and the notes are a document.

Messages are hidden only while the document is locked, and after their note is in it. So a crash
can make one come back early, which `admit` puts right, but never leaves one hidden without cause.
"""

import asyncio
import json
import math
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeAlias

from unibus.driver import AccessDenied, Delivery, KeyAside, NotFound, Unsupported, gather_all
from unibus_sqs import document, limits, wire
from unibus_sqs.client.aws import Queue
from unibus_sqs.lookup import RETENTION, Lookup
from unibus_sqs.wire import Json

PATIENCE = 15
# SQS counts its limit from the receipt of a message, which may have been a while ago.
_MAX_HIDE = limits.MAX_VISIBILITY - 3600
# The rest is room for changes that cannot be refused.
_MAX_BYTES = limits.QUEUE_BYTES * 0.95
# Keeps a message group's id from being taken for a heartbeat's key.
_KEY = "key/"


class Note(NamedTuple):
    text: str
    until: float
    message: str = ""
    sent: float = 0
    receives: int = 0
    receipts: Sequence[str] = ()
    """Of the key's hidden messages. There are none once a worker has the first."""


Edit: TypeAlias = Callable[[Note | None], Note | None]


@dataclass(eq=False)
class Notes:
    """Those of one group. With `owned`, the settings of its queue are ours to change."""

    lookup: Lookup
    name: str
    queue: Queue
    owned: bool
    _retention: float = math.inf
    _soonest: float = 0
    """No wait ends before this. SQS gives old messages first, so `admit` could starve new ones."""
    _edits: dict[asyncio.Future[bool], tuple[str, Edit]] = field(default_factory=dict)
    _turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def set_aside(self, messages: Sequence[Json], text: str, until: float) -> bool:
        """Hide the messages of one key. False if SQS no longer takes them for ours."""
        if wire.is_partition(messages[0]):
            raise Unsupported(f"The message groups of {self.queue.name} are not its keys.")
        try:
            note = _on(messages, Note(text, max(until, self._soonest)))
            return await self._edit(messages[0], lambda _: note)
        except NotFound as error:
            raise Unsupported(str(error)) from None

    async def admit(self, arrivals: Sequence[tuple[Delivery, Json]]) -> set[Delivery]:
        """Give deliveries their notes, and return those that have to go on waiting instead."""
        keys, waiting = dict[str, dict[Delivery, Json]](), set[Delivery]()
        for delivery, message in arrivals:
            if not wire.is_partition(message):
                keys.setdefault(_key(message), {})[delivery] = message

        async def admit(first: Delivery, *others: Delivery, messages: list[Json]) -> None:
            def edit(note: Note | None) -> Note | None:
                if note is None or note.message != messages[0]["MessageId"]:
                    return None
                if self._due(note) > time.time():
                    waiting.update((first, *others))
                    return _on(messages, note)
                first.note, first.count = note.text, max(1, _receives(messages[0]) - note.receives)
                return note._replace(receipts=())

            with suppress(Unsupported):  # Then they come again after a lease.
                await self._edit(messages[0], edit)

        if again := [key for key, found in keys.items() if next(iter(found)).count > 1]:
            began, noted = time.time(), (await self._read()).keys() & again
            await gather_all(admit(*keys[key], messages=[*keys[key].values()]) for key in noted)
            self._soonest = max(self._soonest, began) + 2 * (time.time() - began)
        return waiting

    async def forget(self, messages: Sequence[Json]) -> None:
        """Remove the notes of messages that have been deleted."""

        def edit(id: str, note: Note | None) -> Note | None:
            return None if note is None or note.message == id else note

        await gather_all(self._edit(m, partial(edit, m["MessageId"])) for m in messages)

    async def listed(self) -> dict[KeyAside, Note]:
        notes = await self._read()
        if notes and not await self.queue.size():
            # Its worker died after deleting the message. The counts lag, so they prove no more.
            notes = {key: note for key, note in notes.items() if note.receipts}
        return {KeyAside(key.removeprefix(_KEY), n.text, None): n for key, n in notes.items()}

    async def amend(self, old: KeyAside, text: str, until: float) -> bool:
        async with self._turn, self._locked() as (stored, notes):
            note = notes.get(_KEY + old.key)
            if note is None or note.text != old.note or not note.receipts:
                return False
            amended = note._replace(text=text, until=until)
            # First, or a crash could leave it due and hidden. A later time is left to `admit`.
            if until < note.until:
                await self._hide(amended)
            await stored.save({_KEY + old.key: json.dumps(amended)}, _MAX_BYTES)
            return True

    async def _edit(self, message: Json, edit: Edit) -> bool:
        """Change the note of a message's key. Edits that wait for their turn share a write."""
        done: asyncio.Future[bool] = asyncio.Future()
        self._edits[done] = _key(message), edit
        try:
            async with self._turn:
                with suppress(Unsupported):
                    if not done.done():
                        await self._write([each for each in self._edits if not each.done()])
                if not done.done():  # It may fit by itself.
                    await self._write([done])
                return done.result()
        finally:
            self._edits.pop(done)

    async def _write(self, batch: Sequence[asyncio.Future[bool]]) -> None:
        async with self._locked() as (stored, notes):
            before, hidden = notes.copy(), {}
            for done in filter(self._edits.__contains__, batch):
                key, edit = self._edits[done]
                if new := edit(old := notes.pop(key, None)):
                    notes[key] = new
                    if new.receipts and new is not old:
                        hidden[done] = new
            changes: dict[str, str | None] = dict.fromkeys(stored.texts().keys() - notes)
            changes |= {key: json.dumps(n) for key, n in notes.items() if n != before.get(key)}
            await stored.save(changes, _MAX_BYTES if hidden else math.inf)
            results = await gather_all(map(self._hide, hidden.values()))
        ours = dict(zip(hidden, results, strict=True))
        for done in batch:
            done.set_result(ours.get(done, True))
        if hidden and self.owned and 3600 <= self._retention < limits.MAX_RETENTION:
            # Not from less than an hour: a message could expire before the change takes effect.
            with suppress(AccessDenied):
                await self.queue.set(MessageRetentionPeriod=str(limits.MAX_RETENTION))

    def _due(self, note: Note) -> float:
        """SQS cannot keep a message past its retention, so no wait may last that long."""
        return min(note.until, note.sent + self._retention - min(86_400, self._retention / 4))

    async def _hide(self, note: Note) -> bool:
        wait = math.ceil(min(self._due(note) - time.time(), _MAX_HIDE))
        wait = max(wait, self.queue.release_delay(len(note.receipts)))
        return 0 not in await self.queue.hide([(each, wait) for each in note.receipts], 1)

    async def _read(self) -> dict[str, Note]:
        try:
            return (await self._fetch(lock=False))[1]
        except NotFound:  # With provisioning off it may never have been made.
            await self.queue.counts()
            return {}

    @asynccontextmanager
    async def _locked(self) -> AsyncIterator[tuple[document.Document, dict[str, Note]]]:
        stored, notes = await self._fetch(lock=True)
        yield stored, notes
        await stored.unlock()  # After an error, the lock runs out.

    async def _fetch(self, *, lock: bool) -> tuple[document.Document, dict[str, Note]]:
        async def attempt() -> document.Document:
            found = await self.queue.attributes(RETENTION)  # ElasticMQ has none.
            self._retention = float(found.get(RETENTION, math.inf))
            return await document.read(await self.lookup.queue(self.name), lock=lock)

        stored = await self.queue.aws.persist(attempt, time.monotonic() + PATIENCE)
        notes = {key: Note(*json.loads(text)) for key, text in stored.texts().items()}
        return stored, {k: n for k, n in notes.items() if n.sent + self._retention > time.time()}


def _key(message: Json) -> str:
    return f"{_KEY}{message['Attributes'].get('MessageGroupId', '')}"


def _receives(message: Json) -> int:
    return int(message["Attributes"].get("ApproximateReceiveCount", 1))


def _on(messages: Sequence[Json], note: Note) -> Note:
    """A note, for these messages as they were last received."""
    first, receipts = messages[0], [message["ReceiptHandle"] for message in messages]
    sent = int(first["Attributes"]["SentTimestamp"]) / 1000
    return Note(note.text, note.until, first["MessageId"], sent, _receives(first), receipts)
