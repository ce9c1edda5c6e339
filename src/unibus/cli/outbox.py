"""`unibus outbox`: run the relay, and deal with the rows that it cannot send."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from unibus import Bus
from unibus._admin import operations
from unibus._admin.dead_letters import body_fields
from unibus._engine.process import run_until_signalled
from unibus._util.logs import log
from unibus._util.text import counted
from unibus.cli import output
from unibus.cli.application import export_settings, import_module, run_async
from unibus.cli.options import Commands, Json, Namespace, Url, Yes, joined, option
from unibus.cli.output import CommandError, emit, out, report, span, table

if TYPE_CHECKING:
    from unibus.outbox import Outbox

T = TypeVar("T")

outbox = Commands(rich_markup_mode=None, help="Relay an outbox, and mend its failed rows.")

App = Annotated[
    str | None, typer.Argument(metavar="[APP]", help="The application's outbox, as MODULE:NAME.")
]
Ids = Annotated[list[str] | None, typer.Option("--id", metavar="ID", help="An id. Repeatable.")]


@dataclasses.dataclass
class Source:
    app: App = None
    database: str | None = option(
        "--database URL", "Without APP: a SQLAlchemy URL.", envvar="OUTBOX_DATABASE_URL"
    )
    url: Url = None
    namespace: Namespace = None


@outbox.command()
def relay(source: Source) -> None:
    """Send committed rows to the broker, until SIGTERM or SIGINT."""
    box = _find(source)
    output.log_like_a_service("INFO", ["unibus"])

    @contextlib.asynccontextmanager
    async def running() -> AsyncIterator[None]:
        async with _disposing(box) as database, box.relaying():
            where = database, box.bus.url, box.bus.namespace
            log.info('Relaying from %s to %s, in the namespace "%s".', *where)
            yield

    run_until_signalled(running)


@outbox.command("list")
def list_rows(
    source: Source,
    limit: Annotated[int, typer.Option(min=1, help="Show at most this many.")] = 100,
    as_json: Json = False,
) -> None:
    """Show the rows that are failing or set aside."""
    box = _find(source)
    rows = _call(box, lambda: box.failed(limit))
    if as_json:
        for row in rows:
            emit(dataclasses.asdict(row) | body_fields(row.body))
        return
    now = time.time()
    lines = [
        (r.id, r.topic, r.key, r.state, r.attempts, span(now - r.added_at.timestamp()), r.error)
        for r in rows
    ]
    if lines:
        table(("ID", "TOPIC", "KEY", "STATE", "ATTEMPTS", "AGE", "ERROR"), lines)
    stats = _call(box, box.stats)
    out(
        f'Namespace "{box.bus.namespace}": {stats.ready:,} ready, {stats.failing:,} failing, '
        f"{stats.set_aside:,} set aside, {stats.held:,} held behind those. "
        f"Lag: {span(stats.lag)}."
    )


@outbox.command()
def retry(source: Source, ids: Ids = None, as_json: Json = False) -> None:
    """Have the relay try failed rows again: those named by --id, or all."""
    box = _find(source)
    number = _call(box, lambda: box.retry(ids or None))
    if ids and not number:
        raise CommandError('No failed row has such an id. See "unibus outbox list".')
    report(as_json, {"retried": number}, f"The relay will try {counted(number, 'row')} again.")


@outbox.command()
def discard(source: Source, ids: Ids = None, yes: Yes = False, as_json: Json = False) -> None:
    """Delete rows that are set aside, so that their keys go on."""
    if not ids:
        raise CommandError("Name each row to discard with --id.")
    box = _find(source)
    if not yes:
        output.require_terminal("Discarding")
        output.confirm(f"Never publish {counted(len(ids), 'message')}?")
    number = _call(box, lambda: box.discard(ids))
    if not number:
        raise CommandError('No row that is set aside has such an id. See "unibus outbox list".')
    report(as_json, {"discarded": number}, f"Discarded {counted(number, 'row')}.")


def _find(source: Source) -> Outbox:
    # Here, so that `unibus --help` works without SQLAlchemy.
    from unibus.outbox import Outbox
    from unibus.outbox.database import engine_for

    app, database, url, namespace = dataclasses.astuple(source)
    if app is not None:
        export_settings(url, namespace)
        module, name = app.rsplit(":", 1) if ":" in app else (app, "outbox")
        with contextlib.redirect_stdout(sys.stderr):
            found = getattr(import_module(module), name, None)
        if not isinstance(found, Outbox):
            raise CommandError(f'The module "{module}" has no Outbox named "{name}".')
        operations(found.bus).reconfigure(url=joined(url), namespace=namespace)
        return found
    if database is None:
        raise CommandError("Name the application's outbox, such as app:outbox, or pass --database.")
    return Outbox(Bus(joined(url), namespace=namespace), engine_for(database))


def _call(box: Outbox, call: Callable[[], Awaitable[T]]) -> T:
    async def main() -> T:
        async with _disposing(box):
            return await call()

    return run_async(main())


@contextlib.asynccontextmanager
async def _disposing(box: Outbox) -> AsyncIterator[str]:
    """Yields the database's name."""
    from unibus.outbox.outbox import database_of

    try:
        yield database_of(box).name
    finally:
        # An async engine's connections belong to this event loop, and can keep the process alive.
        if (closing := database_of(box).engine.dispose()) is not None:
            await closing
