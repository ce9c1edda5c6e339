"""The dead letters that a `dlq` command picks, by filters or by a file, and what it prints."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from unibus import Bus, DeadLetter
from unibus._admin.causes import Causes
from unibus._admin.dead_letters import Selection, export_record
from unibus._admin.edits import longest_record, read_edits, validated_by
from unibus._util.files import read_text
from unibus._util.validators import seconds
from unibus.cli.lines import opened
from unibus.cli.output import CommandError, counted, emit, err, out, shortened, span, table
from unibus.cli.signals import run_open


class Chosen(Selection):
    """The dead letters that a command line picks, and what is printed about them."""

    def __init__(
        self,
        bus: Bus,
        topic: str,
        group: str,
        ids: Sequence[str] | None,
        key: str | None,
        error: str | None,
        older_than: str | None,
        newer_than: str | None,
        event: str | None,
    ) -> None:
        # An unset shell variable must not widen a purge to everything.
        if error is not None and not error.strip():
            raise CommandError("--error is empty. Give it some text, or leave it out.")
        if key == "":
            raise CommandError("--key is empty. Give it a key, or leave it out.")
        least = None if older_than is None else seconds(older_than, "--older-than", zero=True)
        most = None if newer_than is None else seconds(newer_than, "--newer-than")
        super().__init__(
            bus,
            topic,
            group,
            ids=ids or None,
            key=key,
            error=error,
            older_than=least,
            newer_than=most,
            type=event,
        )
        self.label = f"{topic}/{group}"

    def read(self, limit: int) -> list[DeadLetter]:
        entries, more = run_open(self.bus, lambda: self.first(limit))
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

    def report(self, done: str, count: int, *, dry_run: bool, as_json: bool) -> None:
        if as_json:
            emit({"topic": self.topic, "group": self.group, "count": count, "dry_run": dry_run})
        else:
            out(f"{done} {counted(count, 'dead letter')} of {self.label}.")
        self.require_ids()

    def rehearse(self, verb: str, as_json: bool) -> None:
        entry_ids, causes = run_open(self.bus, self.survey)
        if entry_ids and not as_json:
            self.print_causes(causes)
        self.report(f"Would {verb}", len(entry_ids), dry_run=True, as_json=as_json)

    def list_causes(self, heading: str | None, as_json: bool) -> bool:
        """Print them by their error, and say whether there were any."""
        entry_ids, causes = run_open(self.bus, self.survey)
        if as_json:
            for cause in causes.commonest_first():
                fields = {name: value for name, value in vars(cause).items() if name != "words"}
                emit({"cause": cause.text, **fields, "topic": self.topic, "group": self.group})
        elif entry_ids:
            if heading:
                out(heading)
            self.print_causes(causes)
        return bool(entry_ids)

    def list_entries(self, limit: int, heading: str | None, as_json: bool) -> bool:
        """Print one on a line, and say whether there were any."""
        entries = self.read(limit)
        if as_json:
            for entry in entries:
                emit(export_record(entry))
        elif entries:
            if heading:
                out(heading)
            rows = [
                (
                    e.id,
                    e.key or "-",
                    span(self.age(e.failed_at)),
                    e.attempts,
                    shortened(e.error, 120),
                )
                for e in entries
            ]
            columns = ("ID", "KEY", "AGE", "ATTEMPTS", "ERROR")
            if all(entry.type in (None, self.topic) for entry in entries):
                table(columns, rows)
            else:
                typed = [(r[0], e.type or "-", *r[1:]) for e, r in zip(entries, rows, strict=True)]
                table((columns[0], "TYPE", *columns[1:]), typed)
        return bool(entries)

    def print_causes(self, causes: Causes) -> None:
        rows = [
            (c.count, *(span(self.age(t)) for t in (c.first_failed_at, c.last_failed_at)), c.text)
            for c in causes.commonest_first()
        ]
        table(("COUNT", "OLDEST", "NEWEST", "CAUSE"), rows)


def redrive_file(
    bus: Bus,
    topic: str,
    group: str,
    file: Path,
    handlers: Bus | None,
    rate: float | None,
    *,
    dry_run: bool,
    as_json: bool,
) -> None:
    name = "The input" if file == Path("-") else str(file)
    with opened(str(file)) as descriptor:
        try:
            edits = read_edits(read_text(descriptor), name, longest_record(bus))
        except OSError as fault:
            raise CommandError(f"Cannot read {file}: {fault.strerror}.") from None
    letters = validated_by(handlers or bus, bus, topic, group)
    done = run_open(bus, lambda: edits.redrive(letters, rate, dry_run=dry_run))
    if as_json:
        counts = {"count": done.count, "edited": done.edited, "dry_run": dry_run}
        emit({"topic": topic, "group": group} | counts)
    else:
        verb = "Would redrive" if dry_run else "Redrove"
        number = counted(done.count, "dead letter")
        out(f"{verb} {number} of {topic}/{group}, {done.edited:,} with a new body.")
    if done.missing:
        raise CommandError(
            f"{name} has {counted(done.missing, 'record')} that {topic}/{group} does not, "
            f"such as the entry {done.missing_example!r}. "
            "An entry is gone once it has been redriven."
        )
