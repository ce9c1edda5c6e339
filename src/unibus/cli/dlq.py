"""`unibus dlq`: look at a group's dead letters, and redrive, export or purge them."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import Annotated

import typer

from unibus import NotFound, UnibusError
from unibus._admin.application import Group
from unibus._admin.dead_letters import export_record, plain_body
from unibus._admin.groups import group_names
from unibus._admin.stats import Count, being_read
from unibus._admin.stats import count as count_groups
from unibus._util.validators import checked_name
from unibus.cli.application import load, operator_bus
from unibus.cli.dlq_selection import Chosen, redrive_file
from unibus.cli.options import (
    AnyGroup,
    AnyTopic,
    FromApp,
    GroupName,
    Json,
    Key,
    Namespace,
    TopicName,
    Url,
    Yes,
)
from unibus.cli.output import (
    CommandError,
    body_text,
    cell,
    confirm,
    counted,
    emit,
    err,
    out,
    require_terminal,
)
from unibus.cli.signals import run_async, run_open

dlq = typer.Typer(help="List, show, export, redrive or purge a group's dead letters.")

Ids = Annotated[
    list[str] | None, typer.Argument(metavar="[ID]...", help="Only these message or entry ids.")
]
Error = Annotated[
    str | None,
    typer.Option("--error", metavar="TEXT", help="Only errors with this text; * is any text."),
]
Older = Annotated[
    str | None, typer.Option(metavar="AGE", help="Only those that failed longer ago, such as 2h.")
]
Newer = Annotated[
    str | None, typer.Option(metavar="AGE", help="Only those that failed since, such as 30m.")
]
Type = Annotated[
    str | None, typer.Option("--type", metavar="TYPE", help="Only this event, such as order.paid.")
]
Limit = Annotated[int, typer.Option("--limit", "-n", min=1, metavar="N", help="At most this many.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Count them, and change nothing.")]


@dlq.command("list")
def list_(
    topic: AnyTopic = None,
    group: AnyGroup = None,
    key: Key = None,
    error: Error = None,
    older_than: Older = None,
    newer_than: Newer = None,
    event: Type = None,
    by_cause: Annotated[
        bool, typer.Option("--by-cause", help="Count all of them by their error.")
    ] = False,
    limit: Limit = 100,
    app: FromApp = None,
    url: Url = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """List dead letters, one on a line, of one group or of all. Takes none away."""
    bus = operator_bus(app, url, namespace)

    def print_group(topic: str, group: str, *, among_others: bool) -> bool:
        chosen = Chosen(bus, topic, group, None, key, error, older_than, newer_than, event)
        heading = f"{chosen.label}:" if among_others and not as_json else None
        if by_cause:
            found = chosen.list_causes(heading, as_json)
        else:
            found = chosen.list_entries(limit, heading, as_json)
        if not (found or as_json or among_others):
            chosen.say_none()
        return found

    if topic is not None and group is not None:
        print_group(topic, group, among_others=False)
        return
    name = None if topic is None else checked_name(topic, "topic")

    async def survey() -> tuple[list[Group], list[Group]]:
        began, groups = time.monotonic(), await group_names(bus, name)
        hidden = being_read(bus, began)
        counts = zip(groups, await count_groups(bus, groups), strict=True)
        # Unless a reader hides them, a count of none spares a pass over each of many groups.
        return groups, [g for g, count in counts if g in hidden or not _has_none(count)]

    groups, having = run_open(bus, survey)
    listed = [print_group(*names, among_others=True) for names in having]
    if not (any(listed) or as_json):
        out(f"Found no such dead letters in {counted(len(groups), 'group')}.")


def _has_none(result: Count | UnibusError) -> bool:
    if isinstance(result, NotFound):
        err(str(result))
        return True
    return isinstance(result, Count) and result.stats.dead == 0


@dlq.command()
def show(
    topic: TopicName,
    group: GroupName,
    ids: Ids = None,
    key: Key = None,
    error: Error = None,
    older_than: Older = None,
    newer_than: Newer = None,
    event: Type = None,
    limit: Limit = 10,
    app: FromApp = None,
    url: Url = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Show dead letters in full: headers, body and traceback."""
    bus = operator_bus(app, url, namespace)
    chosen = Chosen(bus, topic, group, ids, key, error, older_than, newer_than, event)
    entries = chosen.read(max(limit, len(ids or ())))
    for entry in entries:
        if as_json:
            emit(export_record(entry))
            continue
        for name in ("id", "entry_id", "type", "key", "failed_at", "attempts", "trace_id", "error"):
            out(f"{name + ':':<11}{cell(getattr(entry, name))}")
        if entry.edited_from is not None:
            out(f"edited:    it was {cell(entry.edited_from)}")
        sections = {
            "headers": "\n".join(f"{cell(n)}: {cell(v)}" for n, v in entry.headers.items()),
            f"body ({counted(len(entry.body), 'byte')})": body_text(plain_body(entry)),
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
    topic: TopicName,
    group: GroupName,
    ids: Ids = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="A new file, not standard output."),
    ] = None,
    decompress: Annotated[
        bool, typer.Option("--decompress", help="Unpack gzip bodies, so that they can be edited.")
    ] = False,
    key: Key = None,
    error: Error = None,
    older_than: Older = None,
    newer_than: Newer = None,
    event: Type = None,
    app: FromApp = None,
    url: Url = None,
    namespace: Namespace = None,
    as_json: Annotated[bool, typer.Option("--json", help="Implied.")] = True,
) -> None:
    """Write dead letters as JSON Lines, with their exact bodies. Takes none away."""
    bus = operator_bus(app, url, namespace)
    chosen = Chosen(bus, topic, group, ids, key, error, older_than, newer_than, event)
    path = None if output == Path("-") else output

    async def write() -> int:
        total = 0
        async with bus:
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
    topic: TopicName,
    group: GroupName,
    ids: Ids = None,
    key: Key = None,
    error: Error = None,
    older_than: Older = None,
    newer_than: Newer = None,
    event: Type = None,
    file: Annotated[
        Path | None,
        typer.Option(
            "--file", "-f", metavar="FILE", help="Those of this export, with the bodies in it."
        ),
    ] = None,
    rate: Annotated[
        float | None, typer.Option(metavar="N", help="At most this many messages a second.")
    ] = None,
    dry_run: DryRun = False,
    app: FromApp = None,
    url: Url = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Send dead letters to their group again, with fresh attempts."""
    if file is not None:
        if ids or any(each is not None for each in (key, error, older_than, newer_than, event)):
            raise CommandError("--file says which to redrive, so it takes no ids and no filters.")
        application = None if app is None else load(app, url, namespace)
        bus = application.bare_bus() if application else operator_bus(None, url, namespace)
        handlers = application.bus if application else None
        redrive_file(bus, topic, group, file, handlers, rate, dry_run=dry_run, as_json=as_json)
        return
    bus = operator_bus(app, url, namespace)
    chosen = Chosen(bus, topic, group, ids, key, error, older_than, newer_than, event)
    if dry_run:
        chosen.rehearse("redrive", as_json)
        return
    sent = run_open(bus, lambda: chosen.redrive(rate))
    chosen.report("Redrove", sent, dry_run=False, as_json=as_json)


@dlq.command()
def purge(
    topic: TopicName,
    group: GroupName,
    ids: Ids = None,
    key: Key = None,
    error: Error = None,
    older_than: Older = None,
    newer_than: Newer = None,
    event: Type = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    app: FromApp = None,
    url: Url = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Delete dead letters for good. Asks first."""
    bus = operator_bus(app, url, namespace)
    chosen = Chosen(bus, topic, group, ids, key, error, older_than, newer_than, event)
    if dry_run:
        chosen.rehearse("purge", as_json)
        return
    doomed = None
    if not yes:
        require_terminal("A purge")
        # The answer covers the entries that were counted, not any that arrive meanwhile.
        doomed, _ = run_open(bus, chosen.survey)
        if doomed:
            confirm(
                f"Delete {counted(len(doomed), 'dead letter')} of {chosen.label} on {bus.url}, "
                f"namespace {bus.namespace}, for good?"
            )
    purged = run_open(bus, lambda: chosen.purge(doomed))
    chosen.report("Purged", purged, dry_run=False, as_json=as_json)
