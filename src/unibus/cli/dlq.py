"""`unibus dlq`: look at a group's dead letters, and redrive, export or purge them."""

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from unibus import DeadLetter, NotFound
from unibus._admin import operations
from unibus._admin.application import Group
from unibus._admin.causes import Causes
from unibus._admin.dead_letters import export_record, holding, plain_body
from unibus._admin.edits import longest_record, read_edits
from unibus._admin.groups import Count, group_names
from unibus._admin.groups import count as count_groups
from unibus._admin.matching import mentions
from unibus._util.files import read_text
from unibus._util.text import counted
from unibus._util.validators import checked_name, seconds
from unibus.cli import options, output
from unibus.cli.application import Target
from unibus.cli.options import GroupName, Json, Limit, TopicName, flag, option
from unibus.cli.output import CommandError, cell, emit, err, out, place, report, span, table

dlq = options.Commands(help="List, show, export, redrive or purge a group's dead letters.")

Ids = Annotated[
    list[str] | None, typer.Argument(metavar="[ID]...", help="Only these message or entry ids.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Count them, and change nothing.")]


@dataclass
class Filters:
    key: options.Key = None
    error: str | None = option("--error TEXT", "Only errors with this text; * is any text.")
    older_than: str | None = option("AGE", "Only those that failed longer ago, such as 2h.")
    newer_than: str | None = option("AGE", "Only those that failed since, such as 30m.")
    event: str | None = option("--type TYPE", "Only this event, such as order.paid.")


@dataclass
class Chosen:
    """The dead letters that a command line picks, and what is printed about them."""

    target: Target
    filters: Filters
    topic: TopicName
    group: GroupName
    ids: Ids = None
    as_json: Json = False

    def __post_init__(self) -> None:
        key, error, older, newer, _ = given = astuple(self.filters)
        # An unset shell variable must not widen a purge to everything.
        if error is not None and not error.strip():
            raise CommandError("--error is empty. Give it some text, or leave it out.")
        if key == "":
            raise CommandError("--key is empty. Give it a key, or leave it out.")
        self._least = -math.inf if older is None else seconds(older, "--older-than", zero=True)
        self._most = math.inf if newer is None else seconds(newer, "--newer-than")
        self._now, self._wanted = datetime.now(UTC), set(self.ids or ())
        self._missing = set(self._wanted)
        self.bus, self.label = self.target.bus, f"{self.topic}/{self.group}"
        self.letters = self.bus.dead_letters(self.topic, self.group)
        self.filtered = any(value is not None for value in given)
        self.held: set[str] = set()

    def picks(self, entry: DeadLetter) -> bool:
        if self._wanted and not self._wanted & {entry.id, entry.entry_id}:
            return False
        self._missing -= {entry.id, entry.entry_id}
        return (
            self.filters.key in (None, entry.key)
            and (self.filters.error is None or mentions(entry.error, self.filters.error))
            and self.filters.event in (None, entry.type)
            and self._least <= self._age(entry.failed_at) <= self._most
        )

    def _age(self, when: datetime) -> float:
        return (self._now - when).total_seconds()

    async def _list(self, limit: int, where: Callable[[DeadLetter], bool]) -> list[DeadLetter]:
        entries = await self.letters.list(limit, where=where)
        self.held = await holding(self.bus, self.topic, self.group)
        return entries

    def read(self, limit: int) -> list[DeadLetter]:
        """Up to `limit` entries, oldest first."""
        entries = self.target.run(lambda: self._list(limit + 1, self.picks))
        if len(entries) > limit:
            self._missing.clear()  # The rest may be further on.
            err(f"There are more than these {limit}. Raise --limit, or use dlq export.")
        return sorted(entries[:limit], key=lambda entry: entry.failed_at)

    def survey(self) -> tuple[set[str], Causes]:
        """The entry ids of all that are picked, and their causes. Holds no bodies."""
        entry_ids, causes = set(), Causes()

        def note(entry: DeadLetter) -> bool:
            if self.picks(entry):
                entry_ids.add(entry.entry_id)
                causes.add(entry)
            return False

        self.target.run(lambda: self._list(100, note))
        return entry_ids, causes

    def record(self, entry: DeadLetter) -> dict[str, object]:
        return export_record(entry) | {"holds_key": entry.entry_id in self.held}

    def require_ids(self) -> None:
        """After a whole pass, fail if an id that was asked for is not there."""
        if self._missing:
            names = ", ".join(map(repr, sorted(self._missing)))
            raise CommandError(f"{self.label} has no dead letter with the id {names}.")

    def say_none(self) -> None:
        if not self.as_json:
            out(f"{self.label} has no dead letters{' that match' if self.filtered else ''}.")

    def report(
        self, done: str, count: int, dry_run: bool = False, edited: int | None = None
    ) -> None:
        record = {"topic": self.topic, "group": self.group, "count": count, "dry_run": dry_run}
        text = f"{done} {counted(count, 'dead letter')} of {self.label}"
        if edited is not None:
            record["edited"], text = edited, f"{text}, {edited:,} with a new body"
        report(self.as_json, record, f"{text}.")
        self.require_ids()

    def rehearse(self, verb: str) -> None:
        entry_ids, causes = self.survey()
        if not self.as_json:
            self.list_causes(causes)
        self.report(f"Would {verb}", len(entry_ids), dry_run=True)

    def list_causes(self, causes: Causes, title: str = "") -> bool:
        """Print them by their error, and say whether there were any."""
        found = causes.commonest_first()
        if self.as_json:
            for cause in found:
                fields = {name: value for name, value in vars(cause).items() if name != "words"}
                emit({"cause": cause.text, **fields, "topic": self.topic, "group": self.group})
        elif found:
            ages = [map(self._age, (c.first_failed_at, c.last_failed_at)) for c in found]
            rows = [(c.count, *map(span, age), c.text) for c, age in zip(found, ages, strict=True)]
            table(("COUNT", "OLDEST", "NEWEST", "CAUSE"), rows, title)
        return bool(found)

    def list_entries(self, limit: int, title: str) -> bool:
        """Print one on a line, and say whether there were any."""
        entries = self.read(limit)
        if self.as_json:
            for entry in entries:
                emit(self.record(entry))
        elif entries:
            rows: list[list[object]] = []
            typed = any(entry.type not in (None, self.topic) for entry in entries)
            for e in entries:
                age, error = span(self._age(e.failed_at)), output.shortened(e.error, 120)
                key = (e.key or "-") + " (held)" * (e.entry_id in self.held)
                rows.append([e.id, *[e.type or "-"] * typed, key, age, e.attempts, error])
            table(["ID", *["TYPE"] * typed, "KEY", "AGE", "ATTEMPTS", "ERROR"], rows, title)
        return bool(entries)


@dlq.command("list")
def list_(
    target: Target,
    filters: Filters,
    topic: options.AnyTopic = None,
    group: options.AnyGroup = None,
    by_cause: bool = flag("--by-cause", "Count all of them by their error."),
    limit: Limit = 100,
    as_json: Json = False,
) -> None:
    """List dead letters, one on a line, of one group or of all. Takes none away."""
    bus = target.bus

    def print_group(chosen: Chosen, title: str = "") -> bool:
        if by_cause:
            return chosen.list_causes(chosen.survey()[1], title)
        return chosen.list_entries(limit, title)

    if topic is not None and group is not None:
        if not print_group(chosen := Chosen(target, filters, topic, group, None, as_json)):
            chosen.say_none()
        return
    name = None if topic is None else checked_name(topic, "topic")

    async def survey() -> tuple[list[Group], list[Group]]:
        began, groups = time.monotonic(), await group_names(bus, name)
        hidden = operations(bus).being_read(began)
        counts = await count_groups(bus, groups)
        # Unless a reader hides them, a count of none spares a pass over each of many groups.
        return groups, [g for g in groups if g in hidden or not _has_none(counts[g])]

    groups, having = target.run(survey)
    listed = [
        print_group(Chosen(target, filters, *g, None, as_json), f"{g[0]}/{g[1]}:") for g in having
    ]
    if not (any(listed) or as_json):
        out(f"Found no such dead letters in {counted(len(groups), 'group')}.")


def _has_none(result: Count) -> bool:
    if gone := isinstance(result.error, NotFound):
        err(str(result.error))
    return gone or result.stats.dead == 0


@dlq.command()
def show(chosen: Chosen, limit: Limit = 10) -> None:
    """Show dead letters in full: headers, body and traceback."""
    entries = chosen.read(max(limit, len(chosen.ids or ())))
    for entry in entries:
        if chosen.as_json:
            emit(chosen.record(entry))
            continue
        for name in ("id", "entry_id", "type", "key", "failed_at", "attempts", "trace_id", "error"):
            out(f"{name + ':':<11}{cell(getattr(entry, name))}")
        if entry.edited_from is not None:
            out(f"edited:    it was {cell(entry.edited_from)}")
        if entry.entry_id in chosen.held:
            out("holds:     its key, until it is redriven or purged")
        sections = {
            "headers": "\n".join(f"{cell(n)}: {cell(v)}" for n, v in entry.headers.items()),
            f"body ({counted(len(entry.body), 'byte')})": output.body_text(plain_body(entry)),
            "traceback": "" if entry.traceback == entry.error else entry.traceback.rstrip(),
        }
        for title, text in sections.items():
            if text or title.startswith("body"):
                out(f"{title}:")
                out(text, indent="  ")
        out()
    chosen.require_ids()
    if not entries:
        chosen.say_none()


@dlq.command()
def export(
    chosen: Chosen,
    file: Path | None = option("--output -o FILE", "A new file, not standard output."),
    decompress: bool = flag("--decompress", "Unpack gzip bodies, so that they can be edited."),
    decrypt: bool = flag("--decrypt", "Write encrypted bodies and errors as clear text."),
) -> None:
    """Write dead letters as JSON Lines, with their exact bodies. Takes none away."""
    if not decrypt:
        operations(chosen.bus).reconfigure(encryption_keys=[])
    elif not operations(chosen.bus).settings.encryption_keys:
        raise CommandError("--decrypt needs the setting encryption_keys.")
    path = None if file == Path("-") else file

    async def write() -> int:
        total = 0
        # Never over an earlier export, which after a purge is the only copy.
        with path.open("x", encoding="ascii") if path else contextlib.nullcontext() as stream:
            try:
                async for entry in chosen.letters:
                    if chosen.picks(entry):
                        emit(export_record(entry, decompress=decompress), stream)
                        total += 1
                if stream is not None:
                    stream.flush()
                    os.fsync(stream.fileno())
            except BaseException:
                if path is not None:
                    path.unlink()
                raise
        return total

    try:
        total = chosen.target.run(write)
    except BrokenPipeError:
        raise
    except OSError as fault:
        raise CommandError(f"Cannot write {path or 'the export'}: {fault.strerror}.") from None
    err(f"Exported {counted(total, 'dead letter')} of {chosen.label}.")
    chosen.require_ids()


@dlq.command()
def redrive(
    chosen: Chosen,
    file: Path | None = option("--file -f FILE", "Those of this export, with the bodies in it."),
    rate: float | None = option("N", "At most this many messages a second."),
    dry_run: DryRun = False,
) -> None:
    """Send dead letters to their group again, with fresh attempts."""
    if file is not None:
        if chosen.ids or chosen.filtered:
            raise CommandError("--file says which to redrive, so it takes no ids and no filters.")
        _redrive_file(chosen, file, rate, dry_run)
    elif dry_run:
        chosen.rehearse("redrive")
    else:
        ids = chosen.ids or None
        work = functools.partial(chosen.letters.redrive, ids, where=chosen.picks, rate=rate)
        chosen.report("Redrove", chosen.target.run(work))


@dlq.command()
def purge(chosen: Chosen, dry_run: DryRun = False, yes: options.Yes = False) -> None:
    """Delete dead letters for good. Asks first."""
    if dry_run:
        chosen.rehearse("purge")
        return
    doomed: set[str] | None = set(chosen.ids) if chosen.ids else None
    if not yes:
        output.require_terminal("A purge")
        # The answer covers the entries that were counted, not any that arrive meanwhile.
        doomed, _ = chosen.survey()
        if doomed:
            number, bus = counted(len(doomed), "dead letter"), chosen.bus
            if held := len(doomed & chosen.held):
                err(f"{counted(held, 'held key')} will go on without the deleted message.")
            output.confirm(f"Delete {number} of {chosen.label} on {place(bus)}, for good?")
    purged = chosen.target.run(lambda: chosen.letters.purge(doomed, where=chosen.picks))
    chosen.report("Purged", purged)


def _redrive_file(chosen: Chosen, file: Path, rate: float | None, dry_run: bool) -> None:
    bus, models = chosen.bus, operations(chosen.target.application.bus)
    name = "The input" if file == Path("-") else str(file)
    with options.opened(str(file)) as descriptor:
        try:
            edits = read_edits(read_text(descriptor), name, longest_record(bus))
        except OSError as fault:
            raise CommandError(f"Cannot read {file}: {fault.strerror}.") from None
    letters = operations(bus).dead_letters(chosen.topic, chosen.group, models)
    done = chosen.target.run(lambda: edits.redrive(letters, rate, dry_run=dry_run))
    chosen.report("Would redrive" if dry_run else "Redrove", done.count, dry_run, done.edited)
    if done.missing:
        raise CommandError(
            f"{name} has {counted(done.missing, 'record')} that {chosen.label} does not, "
            f"such as the entry {done.missing_example!r}. "
            "An entry is gone once it has been redriven."
        )
