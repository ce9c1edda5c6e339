"""Mending dead letters with new bodies, from an edited export or one by one."""

import base64
import json
import pickle
import re
import sqlite3
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from unibus import Bus, DeadLetter, DeadLetters, InvalidMessage, UnibusError
from unibus._admin import operations
from unibus._admin.dead_letters import plain_body
from unibus._codec.cipher import MAGIC
from unibus._util.files import BadText

# jq writes values one after another, or as an array. Joined files have several byte-order marks.
_VALUE = re.compile(r"[^\s\ufeff,\[\]]")


@dataclass(frozen=True)
class Edit:
    """The body that a dead letter should have. If it has that already, it is merely redriven."""

    entry_id: str
    body: bytes
    fixed: dict[str, Any] = field(default_factory=dict)
    """What an export says of the fields that cannot change, to notice an attempt."""


@dataclass(frozen=True)
class Mended:
    count: int
    """How many were redriven, or would be."""
    edited: int
    """How many of those have a new body."""
    missing: int
    """How many of the edits name no dead letter."""
    missing_example: str | None


class Edits(Mapping[str, Edit]):
    """Edits by entry id, in a temporary file without a name, which keeps memory bounded."""

    def __init__(self, edits: Iterable[Edit] = ()) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)  # Any thread may collect it.
        weakref.finalize(self, self._db.close)
        self._db.execute("CREATE TABLE edits (id PRIMARY KEY, edit)")
        self._db.execute("CREATE TABLE seen (id PRIMARY KEY, edited)")
        for edit in edits:
            self.add(edit)

    def __getitem__(self, entry_id: str) -> Edit:
        for (stored,) in self._run("SELECT edit FROM edits WHERE id = ?", entry_id):
            return cast(Edit, pickle.loads(stored))
        raise KeyError(entry_id)

    def __iter__(self) -> Iterator[str]:
        return (json.loads(id) for (id,) in self._db.execute("SELECT id FROM edits"))

    def __len__(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM edits").fetchone()[0])

    def add(self, edit: Edit) -> None:
        if self.get(edit.entry_id, edit) != edit:
            raise ValueError("has the entry_id of an earlier record, and differs from it")
        self._run("INSERT OR IGNORE INTO edits VALUES (?, ?)", edit.entry_id, pickle.dumps(edit))

    async def redrive(
        self, letters: DeadLetters, rate: float | None = None, *, dry_run: bool = False
    ) -> Mended:
        """Redrive the entries with their new bodies. If any is invalid, none is sent."""
        for checking in (True,) if dry_run else (True, False):
            self._db.execute("DELETE FROM seen")
            count = await letters.redrive(
                self.keys(),
                where=lambda entry: entry.entry_id in self,
                rate=rate,
                transform=self._new_body,
                dry_run=checking,
            )
            if not count:
                break
        (edited,) = self._db.execute("SELECT count(*) FROM seen WHERE edited").fetchone()
        unseen = "SELECT count(*), min(id) FROM edits WHERE id NOT IN (SELECT id FROM seen)"
        missing, example = self._db.execute(unseen).fetchone()
        return Mended(count, edited, missing, example and json.loads(example))

    def _new_body(self, entry: DeadLetter) -> bytes:
        edit = self[entry.entry_id]
        for name, value in edit.fixed.items():
            if value != getattr(entry, name):
                raise InvalidMessage(
                    f"The edit of {entry.id!r} changes its {name}, and only a body can change."
                )
        # An export without --decrypt has the body as it is stored.
        edited = edit.body not in (entry.body, plain_body(entry)) and edit.body[:4] != MAGIC
        self._run("INSERT OR REPLACE INTO seen VALUES (?, ?)", entry.entry_id, edited)
        return edit.body if edited else entry.body

    def _run(self, sql: str, entry_id: str, *values: object) -> sqlite3.Cursor:
        try:
            # As JSON, because SQLite refuses text with a lone surrogate.
            return self._db.execute(sql, (json.dumps(entry_id), *values))
        except sqlite3.Error as error:
            raise UnibusError(f"Cannot keep the edits in a temporary file: {error}.") from None


def read_edits(pieces: Iterator[str], name: str, longest: int) -> Edits:
    """The records of an export that is called `name`. Raises `InvalidMessage` for a bad one."""
    edits, reader = Edits(), _Records(pieces, longest)
    try:
        for record in reader:
            edits.add(_edit(record))
    except BadText as error:
        raise InvalidMessage(f"{name} {error}") from None
    except json.JSONDecodeError as error:
        line, column = reader.place(error.pos)
        hint = ' Within a string, a quote is written \\".' * ("delimiter" in error.msg)
        raise InvalidMessage(
            f"{name}, line {line}, column {column}, is not JSON: "
            f"{error.msg.removesuffix(' at')}.{hint}"
        ) from None
    except (ValueError, RecursionError) as error:
        why = error if isinstance(error, ValueError) else "is nested too deeply"
        raise InvalidMessage(f"{name}, line {reader.place(reader.start)[0]}, {why}.") from None
    if not edits:
        raise InvalidMessage(f"{name} has no records.")
    return edits


class _Records:
    """The JSON values in a text, of which little more than one is in memory at a time."""

    def __init__(self, pieces: Iterator[str], longest: int) -> None:
        self._pieces, self._longest = pieces, longest
        self._text, self._line, self._column = "", 1, 1
        self.start = 0

    def place(self, index: int) -> tuple[int, int]:
        """The line and the column in the file, of an index into the part that is in memory."""
        lines = self._text.count("\n", 0, index)
        column = index - self._text.rfind("\n", 0, index) if lines else self._column + index
        return self._line + lines, column

    def __iter__(self) -> Iterator[object]:
        decoder = json.JSONDecoder(object_pairs_hook=_once_each)
        while True:
            found = _VALUE.search(self._text, self.start)
            self.start = found.start() if found else len(self._text)
            try:
                record, end = decoder.raw_decode(self._text, self.start)
            except json.JSONDecodeError as error:
                # A cut can fall within a string, or within an escape or a word such as false.
                cut = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if cut and self._read_more():
                    continue
                if found:
                    raise
                return
            yield record
            self.start = end

    def _read_more(self) -> bool:
        if (size := len(self._text) - self.start) > self._longest:
            raise ValueError(f"has a record that is over the limit of {self._longest:,} characters")
        # Twice as much, or a long record would be parsed again for each piece.
        more, wanted = [], min(size, self._longest - size) + 1
        while wanted > 0 and (piece := next(self._pieces, None)) is not None:
            more.append(piece)
            wanted -= len(piece)
        if more:
            self._line, self._column = self.place(self.start)
            self._text, self.start = "".join([self._text[self.start :], *more]), 0
        return bool(more)


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("has a field twice")
    return record


def _edit(record: object) -> Edit:
    if not (isinstance(record, dict) and isinstance(record.get("entry_id"), str)):
        raise ValueError('is not a record of dlq export, which has an "entry_id"')
    body, encoding = record.get("body"), record.get("body_encoding", "utf-8")
    if "body" not in record:
        raise ValueError('has no "body"')
    if not isinstance(body, str):
        raise ValueError('has a "body" that is not a string. In jq, end the edit with tojson')
    if encoding not in ("utf-8", "base64"):
        raise ValueError(f'has the body_encoding {encoding!r}, and not "utf-8" or "base64"')
    try:
        data = body.encode() if encoding == "utf-8" else base64.b64decode(body, validate=True)
    except ValueError:
        raise ValueError(f"has a body that is not {encoding}, as its body_encoding says") from None
    fixed = {name: record[name] for name in ("id", "key", "type", "headers") if name in record}
    return Edit(record["entry_id"], data, fixed)


def longest_record(bus: Bus) -> int:
    """Room for the largest body, in which JSON can spend six characters on a byte."""
    settings = operations(bus).settings
    return 8 * max(settings.max_body_bytes, settings.max_blob_bytes if settings.blob_store else 0)
