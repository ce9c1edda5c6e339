"""A group's keys that are set aside, as an operator sees and changes them."""

import asyncio
import dataclasses
import math
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import NamedTuple

from unibus._codec import wire
from unibus._engine.connection.connection import Connection
from unibus._engine.keys.notes import BUSY, DEAD, DROPPED, DYING, GIVEN_UP, REDRIVEN, Note, order
from unibus._engine.runtime import Runtime
from unibus._util.faults import Backoff
from unibus.driver import Delivery, Envelope, GroupSpec, KeyAside, SideQueue, gather_or_cancel
from unibus.errors import Busy, NotFound

_PATIENCE = 60.0
_PAGE = 100
_WHY = {
    DEAD: "a dead letter holds it",
    DYING: "a dead letter holds it",
    "retry": "waits for a retry",
    "later": "its handler put it off",
    "due": "its message is delayed",
    "breaker": "a breaker is open",
    "tenant": "waits for its tenant's rate or breaker",
    "worker": "waits for a worker that takes it",
    "twin": "a duplicate is running",
    "blob": "its body cannot be fetched",
    "codec": "its codec is unavailable",
    "key": "waits for an encryption key",
    "store": "the slot store is unavailable",
    BUSY: "catching up on its backlog",
    REDRIVEN: "redriven, and about to run",
    DROPPED: "purged, and about to go on",
    GIVEN_UP: "given up, and about to go on",
}


@dataclasses.dataclass(frozen=True)
class KeyStatus:
    """A key that is aside. `id`, `attempt` and `error` are those of its first message."""

    topic: str
    group: str
    key: str
    reason: str
    why: str
    since: datetime
    until: datetime | None
    """None while it is held, and once it is due."""
    messages: int | None
    id: str
    attempt: int
    error: str
    entry_id: str | None
    """The dead letter that holds it, which may have expired since."""

    @property
    def waits(self) -> bool:
        """Whether there is a wait or a hold that an operator could end."""
        return self.reason not in (BUSY, REDRIVEN, DROPPED, GIVEN_UP)


class Found(NamedTuple):
    broker: Connection
    partition: int | None
    """None unless it is in a journal."""
    aside: KeyAside
    note: Note


class KeysAside:
    def __init__(self, runtime: Runtime, group: GroupSpec) -> None:
        self._runtime, self._group = runtime, group
        self._holding: dict[str, Found] = {}
        """By the entry id of the dead letter that holds each."""
        self._listing = asyncio.Lock()
        self._listed_at = 0.0

    async def all(self) -> list[Found]:
        lists = await gather_or_cancel(map(self._on, self._runtime.connection.brokers))
        return [found for each in lists for found in each]

    async def _on(self, broker: Connection) -> list[Found]:
        keys = await broker.call(lambda: broker.keys_aside(self._group))
        return [Found(broker, partition, key, Note.parse(key.note)) for partition, key in keys]

    async def statuses(self) -> list[KeyStatus]:
        """Those that are held come first, and then the oldest."""
        return sorted(map(self._status, await self.all()), key=lambda k: (not k.entry_id, k.since))

    def _status(self, found: Found) -> KeyStatus:
        note, timed = found.note, found.note.due > self._runtime.clock.now()
        return KeyStatus(
            topic=self._group.topic.name,
            group=self._group.name,
            key=note.headers.get(wire.KEY, found.aside.key),
            reason=DEAD if note.holds else note.reason,
            why=_WHY.get(note.reason, f"waits ({note.reason})"),
            since=datetime.fromtimestamp(note.since, UTC),
            until=datetime.fromtimestamp(note.due, UTC) if timed and not note.holds else None,
            messages=found.aside.messages,
            id=note.headers.get(wire.ID, ""),
            attempt=wire.attempt(note.headers),
            error=note.error,
            entry_id=note.token if note.holds else None,
        )

    async def retry(self, seen: KeyStatus, redrive: Callable[[str], Awaitable[int]]) -> None:
        """Run a key's first message now. `redrive` is given the dead letter that holds it."""

        def decision(note: Note) -> Note:
            if note.holds:
                return redriven(note, wire.new_id())
            headers = {name: v for name, v in note.headers.items() if name != wire.NOT_BEFORE}
            return dataclasses.replace(note, headers=headers)

        found = await self._still(seen)
        if not (seen.entry_id and await redrive(seen.entry_id)):
            await self._insist(found, decision)

    async def give_up(self, seen: KeyStatus) -> None:
        """Have a worker make a key's first message a dead letter that holds nothing."""
        found = await self._still(seen)
        if not found.note.holds:
            return await self._insist(found, _given_up)
        # The entry that holds it must go: a redrive of that would only remove it.
        queue = SideQueue(self._group)
        async with self._runtime.side_queues.browse(queue, sending=True) as browser:
            await self._insist(found, _given_up)
            while page := await browser.next(_PAGE):
                if old := [each for each in page if each.headers.get(wire.ENTRY) == seen.entry_id]:
                    await browser.remove(old)
        return None

    async def _still(self, seen: KeyStatus) -> Found:
        """The same key, with the same first message, in the same wait."""
        if not seen.waits:
            raise NotFound(f"The key {seen.key[:100]!r} has no wait to end: {seen.why}.")
        backoff, deadline = Backoff(), time.monotonic() + _PATIENCE
        wanted = seen.key, seen.id, seen.entry_id, seen.since
        while True:
            statuses = ((each, self._status(each)) for each in await self.all())
            same = (f for f, k in statuses if (k.key, k.id, k.entry_id, k.since) == wanted)
            if (found := next(same, None)) is None:
                raise _changed(seen.key)
            # A dead letter that is stored after the decision would stay behind, as a second one.
            storing = found.note.reason == DYING and found.note.due > self._runtime.clock.now()
            if not storing or time.monotonic() > deadline:
                return found
            await backoff.wait()

    async def _insist(self, found: Found, decision: Callable[[Note], Note]) -> None:
        if not await self.decide(found, decision):
            raise _changed(found.aside.key)

    async def decide(self, found: Found, decision: Callable[[Note], Note]) -> bool:
        """Give a key another note, which is due at once. False if it has gone on meanwhile."""
        broker, group, token = found.broker, self._group, found.note.token
        transport, backoff, deadline = broker.transport, Backoff(), time.monotonic() + _PATIENCE

        async def attempt() -> bool:
            note = dataclasses.replace(decision(found.note), due=0.0)
            if found.partition is None:
                return await transport.amend(group, found.aside, note.text(), 0.0)
            envelope = order(found.partition, found.aside.key, token, note)
            for error in filter(None, await transport.send(group, [envelope])):
                raise error
            return True

        while not await broker.call(attempt):
            if time.monotonic() > deadline:
                raise Busy(f"A worker has the first message of the key {found.aside.key[:100]!r}.")
            await backoff.wait()
            if not (same := [f for f in await self._on(broker) if f.note.token == token]):
                return False
            found = same[0]
        return True

    async def release(self, entry: Delivery, copy: Envelope | None) -> bool:
        """Have a dead letter's copy run in its place, or with None let its key go on.

        False if it holds no key. Otherwise its message is still there, and needs only a new body.
        """
        if wire.HOLDS not in entry.headers:
            return False
        token, began = entry.headers.get(wire.ENTRY, ""), time.monotonic()
        async with self._listing:
            if token not in self._holding and self._listed_at < began:
                self._listed_at = time.monotonic()
                self._holding = {f.note.token: f for f in await self.all() if f.note.holds}

        def decision(note: Note) -> Note:
            if copy is None:
                return Note(DROPPED, note.since, 0.0, wire.for_copy(note.headers))
            same_blob = copy.headers.get(wire.BLOB) == entry.headers.get(wire.BLOB)
            if copy.body is entry.body and same_blob:
                return redriven(note, copy.headers[wire.REDRIVE])
            return Note(REDRIVEN, note.since, 0.0, copy.headers, body=copy.body)

        if (found := self._holding.pop(token, None)) and await self.decide(found, decision):
            return True
        # A worker that died can have stored it twice, and a redrive can have been cut short. Its
        # message has then had its turn, and running it again would leave its key in an old state.
        return not self._may_be_last_copy(entry)

    def _may_be_last_copy(self, entry: Delivery) -> bool:
        """Whether its message can have gone with another broker, or by a ceiling on retention."""
        ceiling = self._runtime.connection.capabilities.max_retention or math.inf
        sent = wire.parse_time(entry.headers.get(wire.TIME))
        age = self._runtime.clock.now() - (sent.timestamp() if sent else 0)
        expired = ceiling < wire.MAX_DELAY and age > self._group.topic.retention / 2
        return expired or entry.headers[wire.HOLDS] == wire.MOVED


def _changed(key: str) -> NotFound:
    return NotFound(f"The key {key[:100]!r} has moved on since it was read, so nothing was done.")


def _given_up(note: Note) -> Note:
    made = wire.attempt(note.headers) - (note.reason == "retry")  # A retry has its next number.
    headers = wire.for_copy(note.headers) | {wire.ATTEMPT: str(made)}
    return Note(GIVEN_UP, note.since, 0.0, headers, note.error, note.body)


def redriven(note: Note, run: str) -> Note:
    return Note(REDRIVEN, note.since, 0.0, wire.for_redrive(note.headers, run), body=note.body)
