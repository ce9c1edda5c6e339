"""A group's dead letters as one pass saw them, for its viewers to page through and search.

On some brokers a pass hides what it reads, and on all it is slow. So viewers never read the broker
themselves. The copy is in a temporary file without a name, which keeps memory bounded.

A reading never changes. A viewer's links name it, so an export and a purge take the same entries.
"""

import asyncio
import dataclasses
import hashlib
import json
import pickle
import sqlite3
import threading
import time
import weakref
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

from unibus import Bus, DeadLetter
from unibus._admin.application import Group
from unibus._admin.causes import Causes, Shape
from unibus._admin.dead_letters import holding, plain_body
from unibus._admin.matching import patterns, searchable
from unibus.console.bodies import without_logins, without_secrets
from unibus.console.tasks import Tasks, Work

PAGE = 50
MAX_ENTRIES = 200_000
MAX_BYTES = 2**30
_MAX_CAUSES = 200
_SEARCHED = 2**20
_GROUPS_KEPT = 8
_HELD = 16
_ANSWERS = 64
_UNUSED = 3600.0
_WHEN_VISITED, _WHEN_CHANGED, _OTHERWISE = 1.0, 3.0, 60.0
"""Seconds after which dead letters are read again."""
_OTHER = "other"

_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE letters (ref TEXT UNIQUE, cause TEXT, failed_at REAL, entry_id, words, entry);
CREATE INDEX by_time ON letters (failed_at);
CREATE INDEX by_cause ON letters (cause, failed_at);
"""


def ref_of(*texts: str | None) -> str:
    """A short name that is safe in a URL, for texts that may hold anything."""
    return hashlib.blake2s(json.dumps(texts).encode(), digest_size=10).hexdigest()


@dataclass(frozen=True)
class Filter:
    """Entries that have every word, this cause, and one of these refs. Empty parts pass all."""

    words: str = ""
    cause: str = ""
    refs: Sequence[str] = ()

    def sql(self) -> tuple[str, list[object]]:
        words = self.words.split()
        tests = ["(instr(words, ?) OR instr(words, ?))"] * len(words)
        values: list[object] = [_stored(each) for word in words for each in patterns(word)]
        if self.cause:
            tests.append("cause = ?")
            values.append(self.cause)
        if self.refs:
            tests.append("ref IN (SELECT value FROM json_each(?))")
            values.append(json.dumps(self.refs))
        return " AND ".join(tests) or "1", values


@dataclass(frozen=True)
class CauseCount:
    ref: str
    text: str
    count: int
    latest: float


class _Full(Exception):
    pass


class Reading(Work):
    def __init__(self, name: Group, hide_payloads: bool) -> None:
        super().__init__()
        self.name, self.count = name, 0
        self.clipped = 0
        """How many bodies are too long to be searched to their end."""
        self.partial = False
        """Whether it stopped at `MAX_ENTRIES` or `MAX_BYTES`."""
        self.holding: set[str] = set()
        """The entry ids of those that hold their keys."""
        self._hide_payloads = hide_payloads
        self._causes = Causes()
        self._shapes: dict[Shape, str] = {}
        self._changes = self.id, 0, 0
        self._bytes = 0
        self._unwritten: list[tuple[object, ...]] = []
        self._answers: dict[tuple[object, ...], list[Any]] = {}
        self._lock = threading.Lock()
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(_SCHEMA)
        weakref.finalize(self, self._db.close)  # An export may outlast its place in the cache.

    async def fill(self, bus: Bus) -> None:
        try:
            await bus.dead_letters(*self.name).list(where=self._add)
        except _Full:
            self.partial = True
        self.holding = await holding(bus, *self.name)
        for shape, wider in self._causes.merged()[0].items():
            if shape != wider:
                refs = ref_of(*wider), ref_of(*shape)
                await self._query("UPDATE letters SET cause = ? WHERE cause = ?", refs)

    def _add(self, entry: DeadLetter) -> bool:
        if self.count >= MAX_ENTRIES or self._bytes >= MAX_BYTES:
            raise _Full
        if self._hide_payloads:
            entry = dataclasses.replace(entry, body=b"")
        shape = self._causes.add(entry, most=_MAX_CAUSES)
        if shape is not None and shape not in self._shapes:
            self._shapes[shape] = ref_of(*shape)
        body = plain_body(entry)
        self.clipped += len(body) > _SEARCHED
        texts = [entry.key, without_logins(entry.error), *without_secrets(entry.headers).values()]
        texts.append(body[:_SEARCHED].decode(errors="backslashreplace"))
        ids = entry.id, entry.entry_id, entry.edited_from, entry.trace_id
        words, stored = _stored(searchable(texts, ids)), pickle.dumps(entry)
        cause = _OTHER if shape is None else self._shapes[shape]
        when, entry_id = entry.failed_at.timestamp(), json.dumps(entry.entry_id)
        self._unwritten.append((ref_of(entry.entry_id), cause, when, entry_id, words, stored))
        self.count += 1
        self._bytes += len(words) + len(stored)
        # The event loop must not wait for a search, so that one's successor writes these.
        if self._lock.acquire(blocking=False):
            try:
                self._write()
            finally:
                self._lock.release()
        return False  # So the pass itself keeps none.

    def _write(self) -> None:
        rows = self._unwritten[:]
        del self._unwritten[: len(rows)]
        self._db.executemany("INSERT OR IGNORE INTO letters VALUES (?, ?, ?, ?, ?, ?)", rows)

    async def _query(
        self, sql: str, values: Sequence[object] = (), *, remember: bool = False
    ) -> list[Any]:
        """`remember` is for a small answer that an open page asks for again and again."""

        def run() -> list[Any]:
            with self._lock:
                self._write()
                question = self._db.total_changes, sql, *values
                if (rows := self._answers.get(question)) is None:
                    rows = self._db.execute(sql, values).fetchall()
                    if remember:
                        if len(self._answers) >= _ANSWERS:
                            self._answers.clear()
                        self._answers[question] = rows
                return rows

        return await asyncio.to_thread(run)

    async def causes(self, words: str = "") -> list[CauseCount]:
        """The causes of the entries that have these words, commonest first."""
        where, values = Filter(words).sql()
        # A search reads every row, best in the file's order.
        scan = "NOT INDEXED" if values else ""
        sql = f"SELECT cause, count(*), max(failed_at) FROM letters {scan} WHERE {where}"
        rows = await self._query(f"{sql} GROUP BY cause ORDER BY 2 DESC, 1", values, remember=True)
        wider, causes = self._causes.merged()
        texts = {ref_of(*s): causes[w].text for shape, w in wider.items() for s in (shape, w)}
        return [CauseCount(ref, texts.get(ref, "Other causes"), *rest) for ref, *rest in rows]

    async def page(self, chosen: Filter, number: int = 1, size: int = PAGE) -> list[str]:
        """The refs on a page, newest first."""
        where, values = chosen.sql()
        sql = f"SELECT ref FROM letters WHERE {where} ORDER BY failed_at DESC LIMIT ? OFFSET ?"
        rows = await self._query(sql, [*values, size, (number - 1) * size], remember=size <= PAGE)
        return [ref for (ref,) in rows]

    async def entries(self, refs: Sequence[str]) -> AsyncIterator[DeadLetter]:
        """Those that it has, in the order given, and a few megabytes at a time."""
        step = max(1, min(500, 2**22 * self.count // max(1, self._bytes)))
        for start in range(0, len(refs), step):
            where, values = Filter(refs=(some := refs[start : start + step])).sql()
            found = dict(await self._query(f"SELECT ref, entry FROM letters WHERE {where}", values))
            for ref in some:
                if ref in found:
                    yield pickle.loads(found[ref])

    async def entry(self, ref: str) -> DeadLetter | None:
        return next(iter([entry async for entry in self.entries([ref])]), None)

    async def entry_ids(self, chosen: Filter) -> list[str]:
        where, values = chosen.sql()
        sql = f"SELECT group_concat(entry_id) FROM letters WHERE {where}"
        ((joined,),) = await self._query(sql, values)
        return sorted(json.loads(f"[{joined or ''}]"))

    async def changes(self, later: "Reading") -> tuple[int, int]:
        """How many of its entries a later reading lacks, and how many are new in that."""
        if self._changes[0] != later.id:
            own, others = [set(await r.page(Filter(), size=MAX_ENTRIES)) for r in (self, later)]
            self._changes = later.id, len(own - others), len(others - own)
        return self._changes[1:]


class GroupReadings:
    """One group's newest readings, against which those that viewers hold are compared."""

    def __init__(self, first: Reading) -> None:
        self.latest = first
        self.whole: Reading | None = None
        """The newest that has ended well."""
        self.used = time.monotonic()

    @property
    def busy(self) -> bool:
        return not self.latest.done.is_set()

    def is_due(self, dead: int | None, *, asked: bool = False) -> bool:
        """Whether to read again. `dead` is the broker's latest count, and `asked` is a visit."""
        age, took = time.time() - self.latest.ended, self.latest.ended - self.latest.began
        if self.busy or self.latest.error:
            return not self.busy and age > 5
        differs = dead != self.latest.count and not self.latest.partial
        rest = _WHEN_VISITED if asked else _WHEN_CHANGED if differs else _OTHERWISE
        # The group spends at most a tenth of its time being read.
        return age > max(10 * took, rest)

    async def entry(self, ref: str) -> DeadLetter | None:
        return await self.latest.entry(ref) or (await self.whole.entry(ref) if self.whole else None)


class Readings:
    def __init__(self, bus: Bus, tasks: Tasks, hide_payloads: bool) -> None:
        self._bus, self._tasks, self._hide_payloads = bus, tasks, hide_payloads
        self._groups: dict[Group, GroupReadings] = {}
        self._held: dict[str, tuple[Reading, float]] = {}
        """Those that viewers have open, each with when it was last used, oldest first."""

    def of(self, name: Group) -> GroupReadings:
        """A group's readings. The first call begins one."""
        if (readings := self._groups.get(name)) is None:
            readings = self._groups[name] = GroupReadings(Reading(name, self._hide_payloads))
            self._tasks.start(self._read(readings, readings.latest))
        readings.used = time.monotonic()
        self.tidy()
        return readings

    def read_again(self, name: Group) -> None:
        if not self.of(name).busy:
            self.changed(name)

    def changed(self, name: Group) -> None:
        """Entries have left the broker, so even a reading that is under way is out of date."""
        if readings := self._groups.get(name):
            readings.latest = Reading(name, self._hide_payloads)
            self._tasks.start(self._read(readings, readings.latest))

    def hold(self, reading: Reading) -> Reading:
        """Keep it for a viewer, whatever is read later."""
        self._held.pop(reading.id, None)
        self._held[reading.id] = reading, time.monotonic()
        return reading

    def held(self, name: Group, id: str) -> Reading | None:
        reading, _ = self._held.get(id, (None, 0))
        return self.hold(reading) if reading and reading.name == name else None

    def tidy(self) -> None:
        """Let go of what nobody looks at."""
        since = time.monotonic() - _UNUSED
        self._held = {id: held for id, held in list(self._held.items())[-_HELD:] if held[1] > since}
        newest_first = sorted(self._groups.items(), key=lambda item: -item[1].used)
        for place, (name, readings) in enumerate(newest_first):
            if not readings.busy and (place >= _GROUPS_KEPT or readings.used < since):
                del self._groups[name]

    async def _read(self, readings: GroupReadings, reading: Reading) -> None:
        await reading.run(reading.fill(self._bus))
        if reading.error is None:
            readings.whole = reading


def _stored(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
