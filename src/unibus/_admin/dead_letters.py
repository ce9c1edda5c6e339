"""Picking some of a group's dead letters, and their form in an export."""

import base64
import dataclasses
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass
from datetime import UTC, datetime

from unibus import Bus, DeadLetter
from unibus._admin import operations
from unibus._admin.causes import Causes
from unibus._admin.matching import mentions
from unibus._codec.explaining import InvalidPayload
from unibus._codec.labels import decompressed


@dataclass
class Selection:
    """The dead letters that pass every filter given. Ages are in seconds, as of its making."""

    bus: Bus
    topic: str
    group: str
    ids: set[str] | None = None
    key: str | None = None
    error: str | None = None
    older_than: float | None = None
    newer_than: float | None = None
    type: str | None = None
    on_pick: Callable[[DeadLetter], None] | None = None
    """Hears of each entry as a pass picks it, which shows the pass's progress."""

    def __post_init__(self) -> None:
        self._letters = self.bus.dead_letters(self.topic, self.group)
        self._now = datetime.now(UTC)
        self._seen: set[str] = set()

    @property
    def missing_ids(self) -> list[str]:
        """After a pass, the message or entry ids that were asked for and are not there."""
        return sorted((self.ids or set()) - self._seen)

    def age(self, when: datetime) -> float:
        return (self._now - when).total_seconds()

    async def __aiter__(self) -> AsyncIterator[DeadLetter]:
        async for entry in self._letters:
            if self._picks(entry):
                yield entry

    async def first(self, limit: int) -> tuple[list[DeadLetter], bool]:
        """Up to `limit` entries, oldest first, and whether there are more."""
        entries = await self._letters.list(limit + 1, where=self._picks)
        if more := len(entries) > limit:
            self._seen |= self.ids or set()  # The rest may be further on.
        return sorted(entries[:limit], key=lambda entry: entry.failed_at), more

    async def survey(self) -> tuple[set[str], Causes]:
        """The entry ids of all that are picked, and their causes. Holds no bodies."""
        entry_ids, causes = set(), Causes()

        def note(entry: DeadLetter) -> None:
            entry_ids.add(entry.entry_id)
            causes.add(entry)

        await self.visit(note)
        return entry_ids, causes

    async def visit(self, note: Callable[[DeadLetter], None]) -> None:
        """Pass on each that is picked, as it is read. An error from `note` ends the pass."""

        def keeps(entry: DeadLetter) -> bool:
            if self._picks(entry):
                note(entry)
            return False

        await self._letters.list(where=keeps)

    async def holding(self) -> set[str]:
        """The entry ids that hold keys. Ask after a pass, since a hold precedes its entry."""
        keys = await operations(self.bus).keys_aside(self.topic, self.group)
        return {key.entry_id for key in keys if key.entry_id}

    async def redrive(self, rate: float | None = None) -> int:
        return await self._letters.redrive(self.ids, where=self._picks, rate=rate)

    async def purge(self, surveyed: Collection[str] | None = None) -> int:
        """Delete them. Given a survey's entry ids, it spares any that have arrived since."""
        ids = self.ids if surveyed is None else surveyed
        return await self._letters.purge(ids, where=self._picks)

    def _picks(self, entry: DeadLetter) -> bool:
        if self.ids is not None:
            if not (named := self.ids & {entry.id, entry.entry_id}):
                return False
            self._seen |= named
        age = self.age(entry.failed_at)
        picked = (
            self.key in (None, entry.key)
            and (self.error is None or mentions(entry.error, self.error))
            and (self.type is None or entry.type == self.type)
            and (self.older_than is None or age >= self.older_than)
            and (self.newer_than is None or age <= self.newer_than)
        )
        if picked and self.on_pick is not None:
            self.on_pick(entry)
        return picked


def export_record(entry: DeadLetter, *, decompress: bool = False) -> dict[str, object]:
    return dataclasses.asdict(entry) | body_fields(plain_body(entry) if decompress else entry.body)


def plain_body(entry: DeadLetter) -> bytes:
    """The body to read or edit: without its gzip, unless that is damaged or gives over 16 MiB."""
    try:
        return decompressed(entry.body, entry.headers, 2**24)
    except InvalidPayload:
        return entry.body


def body_fields(body: bytes) -> dict[str, str]:
    """A body in a form that JSON can hold, and that gives back the same bytes."""
    try:
        return {"body": body.decode(), "body_encoding": "utf-8"}
    except UnicodeDecodeError:
        return {"body": base64.b64encode(body).decode(), "body_encoding": "base64"}


def brief(entry: DeadLetter) -> DeadLetter:
    """As much of an entry as a list shows."""
    return dataclasses.replace(entry, body=plain_body(entry)[:300], traceback="")
