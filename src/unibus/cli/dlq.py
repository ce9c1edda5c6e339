"""`unibus dlq`: look at a group's dead letters, and redrive, export or purge them."""

import contextlib
import os
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from unibus import Bus, DeadLetter, NotFound
from unibus._admin import operations
from unibus._admin.application import Group
from unibus._admin.causes import Causes
from unibus._admin.dead_letters import Selection, export_record, plain_body
from unibus._admin.edits import longest_record, read_edits
from unibus._admin.groups import Count, group_names
from unibus._admin.groups import count as count_groups
from unibus._util.files import read_text
from unibus._util.text import counted
from unibus._util.validators import checked_name, seconds
from unibus.cli import options, output
from unibus.cli.application import Target
from unibus.cli.options import (
    AnyGroup,
    AnyTopic,
    GroupName,
    Json,
    Key,
    Limit,
    TopicName,
    flag,
    option,
)
from unibus.cli.output import CommandError, cell, emit, err, out, report, shortened, span, table
from unibus.cli.signals import run_async, run_open

T = TypeVar("T")

dlq = options.Commands(help="List, show, export, redrive or purge a group's dead letters.")

Ids = Annotated[
    list[str] | None, typer.Argument(metavar="[ID]...", help="Only these message or entry ids.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Count them, and change nothing.")]


@dataclass
class Named:
    topic: TopicName
    group: GroupName
    ids: Ids = None


@dataclass
class Filters:
    key: Key = None
    error: str | None = option("--error TEXT", "Only errors with this text; * is any text.")
    older_than: str | None = option("AGE", "Only those that failed longer ago, such as 2h.")
    newer_than: str | None = option("AGE", "Only those that failed since, such as 30m.")
    event: str | None = option("--type TYPE", "Only this event, such as order.paid.")


@dlq.command("list")
def list_(
    target: Target,
    filters: Filters,
    topic: AnyTopic = None,
    group: AnyGroup = None,
    by_cause: bool = flag("--by-cause", "Count all of them by their error."),
    limit: Limit = 100,
    as_json: Json = False,
) -> None:
    """List dead letters, one on a line, of one group or of all. Takes none away."""
    bus = target.bus

    def print_group(name: Group, *, headed: bool) -> bool:
        chosen = Chosen(target, Named(*name), filters, as_json)
        found = chosen.list_causes(headed) if by_cause else chosen.list_entries(limit, headed)
        if not (found or as_json or headed):
            chosen.say_none()
        return found

    if topic is not None and group is not None:
        print_group((topic, group), headed=False)
        return
    name = None if topic is None else checked_name(topic, "topic")

    async def survey() -> tuple[list[Group], list[Group]]:
        began, groups = time.monotonic(), await group_names(bus, name)
        hidden = operations(bus).being_read(began)
        counts = await count_groups(bus, groups)
        # Unless a reader hides them, a count of none spares a pass over each of many groups.
        return groups, [g for g in groups if g in hidden or not _has_none(counts[g])]

    groups, having = run_open(bus, survey)
    listed = [print_group(names, headed=True) for names in having]
    if not (any(listed) or as_json):
        out(f"Found no such dead letters in {counted(len(groups), 'group')}.")


def _has_none(result: Count) -> bool:
    if gone := isinstance(result.error, NotFound):
        err(str(result.error))
    return gone or result.stats.dead == 0


@dlq.command()
def show(
    target: Target, filters: Filters, named: Named, limit: Limit = 10, as_json: Json = False
) -> None:
    """Show dead letters in full: headers, body and traceback."""
    chosen = Chosen(target, named, filters, as_json)
    entries = chosen.read(max(limit, len(named.ids or ())))
    for entry in entries:
        if as_json:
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
    if not (entries or as_json):
        chosen.say_none()


@dlq.command()
def export(
    target: Target,
    filters: Filters,
    named: Named,
    file: Path | None = option("--output -o FILE", "A new file, not standard output."),
    decompress: bool = flag("--decompress", "Unpack gzip bodies, so that they can be edited."),
    decrypt: bool = flag("--decrypt", "Write encrypted bodies and errors as clear text."),
    as_json: bool = option("--json", "Implied.", True),
) -> None:
    """Write dead letters as JSON Lines, with their exact bodies. Takes none away."""
    if not decrypt:
        operations(target.bus).reconfigure(encryption_keys=[])
    elif not operations(target.bus).settings.encryption_keys:
        raise CommandError("--decrypt needs the setting encryption_keys.")
    chosen = Chosen(target, named, filters, as_json)
    path = None if file == Path("-") else file

    async def write() -> int:
        total = 0
        async with target.bus:
            with contextlib.ExitStack() as stack:
                # Never over an earlier export, which after a purge is the only copy.
                stream = stack.enter_context(path.open("x", encoding="ascii")) if path else None
                try:
                    async for entry in chosen:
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
        total = run_async(write())
    except BrokenPipeError:
        raise
    except OSError as fault:
        raise CommandError(f"Cannot write {path or 'the export'}: {fault.strerror}.") from None
    err(f"Exported {counted(total, 'dead letter')} of {chosen.label}.")
    chosen.require_ids()


@dlq.command()
def redrive(
    target: Target,
    filters: Filters,
    named: Named,
    file: Path | None = option("--file -f FILE", "Those of this export, with the bodies in it."),
    rate: float | None = option("N", "At most this many messages a second."),
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Send dead letters to their group again, with fresh attempts."""
    chosen = Chosen(target, named, filters, as_json)
    if file is not None:
        if named.ids or chosen.filtered:
            raise CommandError("--file says which to redrive, so it takes no ids and no filters.")
        _redrive_file(chosen, target.application.bus, file, rate, dry_run)
    elif dry_run:
        chosen.rehearse("redrive")
    else:
        chosen.report("Redrove", run_open(target.bus, lambda: chosen.redrive(rate)))


@dlq.command()
def purge(
    target: Target,
    filters: Filters,
    named: Named,
    dry_run: DryRun = False,
    yes: options.Yes = False,
    as_json: Json = False,
) -> None:
    """Delete dead letters for good. Asks first."""
    chosen = Chosen(target, named, filters, as_json)
    if dry_run:
        chosen.rehearse("purge")
        return
    doomed = None
    if not yes:
        output.require_terminal("A purge")
        # The answer covers the entries that were counted, not any that arrive meanwhile.
        doomed, _ = chosen.look(chosen.survey)
        if doomed:
            number, bus = counted(len(doomed), "dead letter"), target.bus
            if held := len(doomed & chosen.held):
                err(f"{counted(held, 'held key')} will go on without the deleted message.")
            output.confirm(
                f"Delete {number} of {chosen.label} on {bus.url}, namespace {bus.namespace}, "
                "for good?"
            )
    chosen.report("Purged", run_open(target.bus, lambda: chosen.purge(doomed)))


class Chosen(Selection):
    """The dead letters that a command line picks, and what is printed about them."""

    def __init__(self, target: Target, named: Named, filters: Filters, as_json: bool) -> None:
        key, error, older_than, newer_than, event = astuple(filters)
        # An unset shell variable must not widen a purge to everything.
        if error is not None and not error.strip():
            raise CommandError("--error is empty. Give it some text, or leave it out.")
        if key == "":
            raise CommandError("--key is empty. Give it a key, or leave it out.")
        least = None if older_than is None else seconds(older_than, "--older-than", zero=True)
        most = None if newer_than is None else seconds(newer_than, "--newer-than")
        name, wanted = (named.topic, named.group), set(named.ids) if named.ids else None
        super().__init__(target.bus, *name, wanted, key, error, least, most, event)
        self.label, self.as_json = "/".join(name), as_json
        self.held: set[str] = set()
        self.filtered = any(value is not None for value in astuple(filters))

    def look(self, read: Callable[[], Awaitable[T]]) -> T:
        """Make a pass, and note which entries hold their keys."""

        async def work() -> T:
            result, self.held = await read(), await self.holding()
            return result

        return run_open(self.bus, work)

    def record(self, entry: DeadLetter) -> dict[str, object]:
        return export_record(entry) | {"holds_key": entry.entry_id in self.held}

    def read(self, limit: int) -> list[DeadLetter]:
        entries, more = self.look(lambda: self.first(limit))
        if more:
            err(f"There are more than these {limit}. Raise --limit, or use dlq export.")
        return entries

    def require_ids(self) -> None:
        """After a whole pass, fail if an id that was asked for is not there."""
        if missing := self.missing_ids:
            names = ", ".join(map(repr, missing))
            raise CommandError(f"{self.label} has no dead letter with the id {names}.")

    def say_none(self) -> None:
        out(f"{self.label} has no dead letters{' that match' if self.filtered else ''}.")

    def report(self, done: str, count: int, *, dry_run: bool = False) -> None:
        record = {"topic": self.topic, "group": self.group, "count": count, "dry_run": dry_run}
        report(self.as_json, record, f"{done} {counted(count, 'dead letter')} of {self.label}.")
        self.require_ids()

    def rehearse(self, verb: str) -> None:
        entry_ids, causes = run_open(self.bus, self.survey)
        if entry_ids and not self.as_json:
            self._print_causes(causes, headed=False)
        self.report(f"Would {verb}", len(entry_ids), dry_run=True)

    def list_causes(self, headed: bool) -> bool:
        """Print them by their error, and say whether there were any."""
        entry_ids, causes = run_open(self.bus, self.survey)
        if self.as_json:
            for cause in causes.commonest_first():
                fields = {name: value for name, value in vars(cause).items() if name != "words"}
                emit({"cause": cause.text, **fields, "topic": self.topic, "group": self.group})
        elif entry_ids:
            self._print_causes(causes, headed)
        return bool(entry_ids)

    def list_entries(self, limit: int, headed: bool) -> bool:
        """Print one on a line, and say whether there were any."""
        entries = self.read(limit)
        if self.as_json:
            for entry in entries:
                emit(self.record(entry))
        elif entries:
            rows: list[list[object]] = []
            typed = any(entry.type not in (None, self.topic) for entry in entries)
            for e in entries:
                age, error = span(self.age(e.failed_at)), shortened(e.error, 120)
                key = (e.key or "-") + " (held)" * (e.entry_id in self.held)
                rows.append([e.id, *[e.type or "-"] * typed, key, age, e.attempts, error])
            self._table(["ID", *["TYPE"] * typed, "KEY", "AGE", "ATTEMPTS", "ERROR"], rows, headed)
        return bool(entries)

    def _print_causes(self, causes: Causes, headed: bool) -> None:
        rows = [
            (c.count, *(span(self.age(t)) for t in (c.first_failed_at, c.last_failed_at)), c.text)
            for c in causes.commonest_first()
        ]
        self._table(("COUNT", "OLDEST", "NEWEST", "CAUSE"), rows, headed)

    def _table(self, head: Sequence[str], rows: Sequence[Sequence[object]], headed: bool) -> None:
        if headed:
            out(f"{self.label}:")
        table(head, rows)


def _redrive_file(
    chosen: Chosen, models: Bus, file: Path, rate: float | None, dry_run: bool
) -> None:
    bus, topic, group = chosen.bus, chosen.topic, chosen.group
    name = "The input" if file == Path("-") else str(file)
    with options.opened(str(file)) as descriptor:
        try:
            edits = read_edits(read_text(descriptor), name, longest_record(bus))
        except OSError as fault:
            raise CommandError(f"Cannot read {file}: {fault.strerror}.") from None
    letters = operations(bus).dead_letters(topic, group, operations(models))
    done = run_open(bus, lambda: edits.redrive(letters, rate, dry_run=dry_run))
    counts = {"count": done.count, "edited": done.edited, "dry_run": dry_run}
    verb, number = "Would redrive" if dry_run else "Redrove", counted(done.count, "dead letter")
    text = f"{verb} {number} of {topic}/{group}, {done.edited:,} with a new body."
    report(chosen.as_json, {"topic": topic, "group": group} | counts, text)
    if done.missing:
        raise CommandError(
            f"{name} has {counted(done.missing, 'record')} that {topic}/{group} does not, "
            f"such as the entry {done.missing_example!r}. "
            "An entry is gone once it has been redriven."
        )
