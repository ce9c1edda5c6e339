"""Mending dead letters with new bodies, from an edited export or one by one."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from unibus._admin.dead_letters import plain_body
from unibus._admin.turns import turn
from unibus._engine.dead_letters import DeadLetter, DeadLetters
from unibus.bus import Bus, engine_of
from unibus.errors import InvalidMessage

# jq writes values one after another, or as an array. Joined files have several byte-order marks.
_BETWEEN = re.compile(r"[\s\ufeff,\[\]]*")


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
    missing: list[str]
    """The entry ids that are not in the dead letters."""


async def mend(
    bus: Bus,
    topic: str,
    group: str,
    edits: Iterable[Edit],
    *,
    handlers: Bus | None = None,
    rate: float | None = None,
    dry_run: bool = False,
) -> Mended:
    """Redrive entries with their new bodies. If any is invalid, none is sent.

    `handlers` is the application's bus, whose models then validate. It need not be open.
    """
    registry = engine_of(handlers or bus).registry
    letters = DeadLetters(engine_of(bus).runtime, topic, group, registry.decoder(topic, group))
    wanted, changed = {edit.entry_id: edit for edit in edits}, dict[str, bool]()

    def is_wanted(entry: DeadLetter) -> bool:
        return entry.entry_id in wanted

    def transform(entry: DeadLetter) -> bytes:
        edit = wanted[entry.entry_id]
        for name, value in edit.fixed.items():
            if value != getattr(entry, name):
                raise InvalidMessage(
                    f"The edit of {entry.id!r} changes its {name}, and only a body can change."
                )
        changed[entry.entry_id] = edit.body not in (entry.body, plain_body(entry))
        return edit.body if changed[entry.entry_id] else entry.body

    async with turn(bus, topic, group):
        count = await letters.redrive(
            wanted, where=is_wanted, rate=rate, transform=transform, dry_run=True
        )
        if count and not dry_run:
            changed.clear()
            count = await letters.redrive(wanted, where=is_wanted, rate=rate, transform=transform)
    return Mended(count, sum(changed.values()), sorted(wanted.keys() - changed.keys()))


def read_edits(data: bytes, name: str) -> list[Edit]:
    """The records of an export that is called `name`. Raises `InvalidMessage` for a bad one."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise InvalidMessage(
            f"{name} is not valid {error.encoding.upper()} at byte {error.start}. Save it as UTF-8."
        ) from None
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    decoder, edits, start = json.JSONDecoder(object_pairs_hook=_once_each), dict[str, Edit](), 0
    while (between := _BETWEEN.match(text, start)) and (start := between.end()) < len(text):
        try:
            record, end = decoder.raw_decode(text, start)
            edit = _edit(record)
            if edits.setdefault(edit.entry_id, edit) != edit:
                raise ValueError("has the entry_id of an earlier record, and differs from it")
        except json.JSONDecodeError as error:
            hint = ' Within a string, a quote is written \\".' * ("delimiter" in error.msg)
            raise InvalidMessage(
                f"{name}, line {error.lineno}, column {error.colno}, is not JSON: "
                f"{error.msg.removesuffix(' at')}.{hint}"
            ) from None
        except (ValueError, RecursionError) as error:
            line = text.count("\n", 0, start) + 1
            why = error if isinstance(error, ValueError) else "is nested too deeply"
            raise InvalidMessage(f"{name}, line {line}, {why}.") from None
        start = end
    if not edits:
        raise InvalidMessage(f"{name} has no records.")
    return list(edits.values())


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
