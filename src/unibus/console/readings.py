"""A group's dead letters as one pass saw them, for every viewer to page through and search.

On some brokers a pass hides what it reads, and on all it is slow. So viewers never read the broker
themselves. The copy is in a temporary file without a name, which keeps memory bounded.
"""

from __future__ import annotations

import asyncio
import dataclasses
import hashlib
import json
import pickle
import sqlite3
import threading
import time
import weakref
from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from unibus import Bus, DeadLetter
from unibus._admin.application import Group
from unibus._admin.dead_letters import Causes, Selection, plain_body
from unibus.console.bodies import without_logins, without_secrets
from unibus.console.tasks import Tasks, explained

PAGE = 50
MAX_ENTRIES = 200_000
MAX_BYTES = 2**30
_MAX_CAUSES = 200
_SEARCHED = 2**20
_KEPT = 8
_ANSWERS = 64
_UNUSED = 600.0
_OTHER = "other"

_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE letters (ref TEXT UNIQUE, cause TEXT, failed_at REAL, entry_id, words, entry);
CREATE INDEX by_time ON letters (failed_at);
CREATE INDEX by_cause ON letters (cause, failed_at);
"""


def ref_of(*texts: str) -> str:
    """A short name that is safe in a URL, for texts that may hold anything."""
    return hashlib.blake2s(json.dumps(texts).encode(), digest_size=10).hexdigest()


@dataclass(frozen=True)
class Filter:
    """Entries that have every word, this cause, and one of these refs. Empty parts pass all."""

    words: str = ""
    cause: str = ""
    refs: Sequence[str] = ()

    def sql(self) -> tuple[str, list[object]]:
        tests: list[tuple[str, object]] = [
            ("instr(words, ?)", _folded(word)) for word in self.words.split()
        ]
        if self.cause:
            tests.append(("cause = ?", self.cause))
        if self.refs:
            tests.append(("ref IN (SELECT value FROM json_each(?))", json.dumps(self.refs)))
        return " AND ".join(test for test, _ in tests) or "1", [value for _, value in tests]


@dataclass(frozen=True)
class CauseCount:
    ref: str
    text: str
    count: int
    latest: float


class _Full(Exception):
    pass


class Reading:
    def __init__(self, hide_payloads: bool) -> None:
        self.count = 0
        self.began = self.ended = time.time()
        self.done = asyncio.Event()
        self.error: str | None = None
        self.partial = False
        """Whether it stopped at `MAX_ENTRIES` or `MAX_BYTES`."""
        self._hide_payloads = hide_payloads
        self._causes = Causes()
        self._shapes: dict[tuple[str, ...], str] = {}
        self._bytes = 0
        self._unwritten: list[tuple[object, ...]] = []
        self._answers: dict[tuple[object, ...], list[Any]] = {}
        self._lock = threading.Lock()
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.executescript(_SCHEMA)
        weakref.finalize(self, self._db.close)  # An export may outlast its place in the cache.

    async def fill(self, selection: Selection) -> None:
        try:
            await selection.visit(self._add)
        except _Full:
            self.partial = True
        except Exception as error:
            self.error = explained(error)
        finally:
            self.ended = time.time()
            self.done.set()

    def _add(self, entry: DeadLetter) -> None:
        if self.count >= MAX_ENTRIES or self._bytes >= MAX_BYTES:
            raise _Full
        if self._hide_payloads:
            entry = dataclasses.replace(entry, body=b"")
        shape = self._causes.add(entry, most=_MAX_CAUSES)
        if shape is not None and shape not in self._shapes:
            self._shapes[shape] = ref_of(*shape)
        texts = [entry.id, entry.entry_id, entry.key, entry.edited_from, entry.trace_id]
        texts += [without_logins(entry.error), *without_secrets(entry.headers).values()]
        texts.append(plain_body(entry)[:_SEARCHED].decode(errors="backslashreplace"))
        words, stored = _folded("\n".join(filter(None, texts))), pickle.dumps(entry)
        self._unwritten.append(
            (
                *(ref_of(entry.entry_id), _OTHER if shape is None else self._shapes[shape]),
                *(entry.failed_at.timestamp(), json.dumps(entry.entry_id), words, stored),
            )
        )
        self.count += 1
        self._bytes += len(words) + len(stored)
        # The event loop must not wait for a search, so that one's successor writes these.
        if self._lock.acquire(blocking=False):
            try:
                self._write()
            finally:
                self._lock.release()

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
        scan = (
            "NOT INDEXED" if values else ""
        )  # A search reads every row, best in the file's order.
        rows = await self._query(
            f"SELECT cause, count(*), max(failed_at) FROM letters {scan} WHERE {where}"
            " GROUP BY cause ORDER BY 2 DESC, 1",
            values,
            remember=True,
        )
        texts = {ref: self._causes[shape].text for shape, ref in self._shapes.items()}
        return [CauseCount(ref, texts.get(ref, "Other causes"), *rest) for ref, *rest in rows]

    async def page(self, chosen: Filter, number: int = 1, size: int = PAGE) -> list[str]:
        """The refs on a page, newest first."""
        where, values = chosen.sql()
        rows = await self._query(
            f"SELECT ref FROM letters WHERE {where} ORDER BY failed_at DESC LIMIT ? OFFSET ?",
            [*values, size, (number - 1) * size],
            remember=size <= PAGE,
        )
        return [ref for (ref,) in rows]

    async def entries(self, refs: Sequence[str]) -> AsyncIterator[DeadLetter]:
        """Those that are still there, in the order given, and a few megabytes at a time."""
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

    async def remove(self, entry_ids: Collection[str]) -> None:
        if entry_ids:
            where, values = Filter(refs=await asyncio.to_thread(list, map(ref_of, entry_ids))).sql()
            await self._query(f"DELETE FROM letters WHERE {where}", values)
            ((self.count,),) = await self._query("SELECT count(*) FROM letters")


class GroupReadings:
    """One group's readings. The last whole one is shown until the next has ended."""

    def __init__(self, first: Reading) -> None:
        self.shown = self.latest = first
        self.used = time.monotonic()

    @property
    def busy(self) -> bool:
        return not self.latest.done.is_set()

    def is_due(self, dead: int | None) -> bool:
        """Whether to read again unasked. `dead` is the broker's latest count."""
        age, took = time.time() - self.latest.ended, self.latest.ended - self.latest.began
        if self.latest.error:
            return age > 5
        # The group spends at most a tenth of its time being read.
        return age > max(10 * took, 3 if dead != self.shown.count else 60)


class Readings:
    def __init__(self, bus: Bus, tasks: Tasks, hide_payloads: bool) -> None:
        self._bus, self._tasks, self._hide_payloads = bus, tasks, hide_payloads
        self._groups: dict[Group, GroupReadings] = {}

    def of(self, name: Group) -> GroupReadings:
        """A group's readings. The first call begins one."""
        if (readings := self._groups.get(name)) is None:
            readings = self._groups[name] = GroupReadings(Reading(self._hide_payloads))
            self._tasks.start(self._read(name, readings))
        readings.used = time.monotonic()
        self.tidy()
        return readings

    def read_again(self, name: Group) -> None:
        if not (readings := self.of(name)).busy:
            readings.latest = Reading(self._hide_payloads)
            self._tasks.start(self._read(name, readings))

    def tidy(self) -> None:
        """Let go of what nobody looks at."""
        newest_first = sorted(self._groups.items(), key=lambda item: -item[1].used)
        for place, (name, readings) in enumerate(newest_first):
            if not readings.busy and (place >= _KEPT or time.monotonic() - readings.used > _UNUSED):
                del self._groups[name]

    async def forget(self, name: Group, entry_ids: Collection[str]) -> None:
        """Entries have left the broker."""
        if readings := self._groups.get(name):
            for reading in {readings.shown, readings.latest}:
                await reading.remove(entry_ids)

    async def _read(self, name: Group, readings: GroupReadings) -> None:
        reading = readings.latest
        await reading.fill(Selection(self._bus, *name))
        if reading.error is None:
            readings.shown = reading


def _folded(text: str) -> bytes:
    return text.casefold().encode(errors="backslashreplace")
