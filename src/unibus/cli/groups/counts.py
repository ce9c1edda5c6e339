"""`unibus ls`, `stats` and `top`: count groups, once or live."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from unibus import Bus, Stats, UnibusError
from unibus._admin import operations
from unibus._admin.application import Group
from unibus._admin.groups import Count, GroupStatus, count, overview, watch
from unibus._admin.trend import HISTORY, Trend
from unibus._engine.process import run_until_signalled
from unibus._util.text import printable
from unibus._util.validators import checked_name, seconds
from unibus.cli.application import Target
from unibus.cli.groups.keys import print_first_keys
from unibus.cli.options import AnyGroup, AnyTopic, Json, flag, option
from unibus.cli.output import CommandError, cell, emit, err, out, span, table


def ls(target: Target, topic: AnyTopic = None, as_json: Json = False) -> None:
    """List topics and groups, with their counts and live workers."""
    bus = target.bus
    chosen = None if topic is None else checked_name(topic, "topic")

    async def look() -> tuple[dict[str, list[GroupStatus]], dict[str, int]]:
        found, early = await overview(bus, chosen), {}
        for name in (name for name in found if not found[name]):
            with contextlib.suppress(UnibusError):
                if number := await operations(bus).count_early(name):
                    early[name] = number
        return found, early

    found, early = target.run(look)
    rows: list[list[object]] = []
    for name, groups in found.items():
        kept = {"early": early[name]} if name in early else {}
        if as_json:
            for record in list(map(_record, groups)) or [{"topic": name, "group": None, **kept}]:
                emit(record)
        state = "kept for its first group" if kept else "no groups"
        bare: list[object] = [name, None, early.get(name), *[None] * 4, state]
        rows += list(map(_status_row, groups)) or [bare]
    if as_json:
        return
    if not rows:
        out(f"Found no groups in the namespace {bus.namespace} on {bus.url}.")
        return
    table(("TOPIC", "GROUP", "READY", "IN FLIGHT", "DELAYED", "DEAD", "WORKERS", "STATE"), rows)
    statuses = [status for groups in found.values() for status in groups]
    infos = [status.info for status in statuses]
    if rows := [[info.group, *vars(info.schedule).values()] for info in infos if info.schedule]:
        out("")
        table(("SCHEDULE", "WHEN", "ZONE", "LAST TICK", "NEXT TICK"), rows)
    for status in statuses:
        print_first_keys(status.count.keys)
        label = f"{status.info.topic}/{status.info.group}"
        if status.count.error:
            err(f"Cannot count {label}. {status.count.error}")
        healths = [worker.health for worker in status.info.workers or ()]
        texts = [text for h in healths for text in (*h.reasons.values(), *h.warnings.values())]
        for text in dict.fromkeys(texts):
            err(f"{label}: {text}")


def _status_row(status: GroupStatus) -> list[object]:
    info = status.info
    marks = {
        "paused": info.paused,
        "backlog and no worker": status.unattended,
        "keys held": any(key.entry_id for key in status.count.keys),
        "unhealthy": any(not worker.health.ok for worker in info.workers or ()),
    }
    state = ", ".join(mark for mark, applies in marks.items() if applies)
    return [info.topic, info.group, *status.count.stats.counts().values(), status.workers, state]


def _record(status: GroupStatus) -> dict[str, object]:
    info = status.info
    workers = [
        {"id": w.id, "host": w.host, "pid": w.pid, "version": w.version, **vars(w.health)}
        for w in info.workers or ()
    ]
    return {
        "topic": info.topic,
        "group": info.group,
        **status.count.stats.counts(),
        "keys_aside": status.count.stats.keys_aside,
        "paused": info.paused,
        "unattended": status.unattended,
        "workers": None if info.workers is None else workers,
        **({"schedule": vars(info.schedule)} if info.schedule else {}),
        "error": status.count.error and str(status.count.error),
    }


def stats(
    target: Target, topic: AnyTopic = None, group: AnyGroup = None, as_json: Json = False
) -> None:
    """Count the messages of one group, of a topic's, or of every group."""
    bus, groups = target.bus, target.groups(topic, group)

    async def sample() -> tuple[dict[Group, Count], set[Group]]:
        return await count(bus, groups, () if as_json else groups), await operations(bus).paused()

    results, on_hold = target.run(sample)
    rows = {name: row for name, row in results.items() if not row.error}
    if as_json:
        for name, row in rows.items():
            emit(_fields(name, row.stats, row.near_retention) | {"paused": name in on_hold})
    elif rows:
        head = "TOPIC", "GROUP", "READY", "IN FLIGHT", "DELAYED", "DEAD", "OLDEST"
        table(head, ([*n, *r.stats.counts().values(), oldest(r.stats)] for n, r in rows.items()))
        for name, row in rows.items():
            if name in on_hold:
                out(f"{'/'.join(name)} is paused.")
            if row.near_retention:
                err(retention_warning(name, row.stats, row.retention))
            print_first_keys(row.keys)
    if failed := [name for name in results if name not in rows]:
        more = f" (and {len(failed) - 1} more)" * (len(failed) > 1)
        raise CommandError(f"Cannot count {'/'.join(failed[0])}{more}. {results[failed[0]].error}")


def _fields(name: Group, stats: Stats, near_retention: bool | None) -> dict[str, object]:
    age = None if stats.oldest_age is None else round(stats.oldest_age, 3)
    counts = {"topic": name[0], "group": name[1], **stats.counts(), "keys_aside": stats.keys_aside}
    return counts | {"oldest_age": age, "near_retention": near_retention}


def oldest(stats: Stats) -> str:
    return "-" if stats.oldest_age is None else span(stats.oldest_age)


def retention_warning(name: Group, stats: Stats, retention: float) -> str:
    return (
        f"{'/'.join(name)} is near its retention: a message has waited {oldest(stats)}, and the "
        f"topic keeps messages for {span(retention)}. Add workers, or they will be lost."
    )


if TYPE_CHECKING:
    from rich.console import RenderableType

_RATES = "backlog_rate", "dead_rate", "in_rate", "out_rate", "empty_in"


def top(
    target: Target,
    topic: AnyTopic = None,
    group: AnyGroup = None,
    interval: str = option("TIME", "Between samples.", "2s"),
    count: int | None = option("--count -n N", "Stop after N samples.", min=1),
    flow: bool = flag("--flow", "Add rates in and out, by receiving every new message."),
    as_json: Json = False,
) -> None:
    """Watch backlogs live, with their trends and rates."""
    pause = seconds(interval, "--interval")
    bus, groups = target.bus, target.groups(topic, group)

    async def follow() -> None:
        async with contextlib.aclosing(watch(bus, groups, pause, flow=flow)) as samples:
            trends = await anext(samples)
            with _display(bus, trends, flow, as_json) as show:
                show()
                for _ in range(count - 1) if count else itertools.count():
                    await anext(samples)
                    show()

    run_until_signalled(lambda: bus, follow)


@contextlib.contextmanager
def _display(
    bus: Bus, trends: Mapping[Group, Trend], flow: bool, as_json: bool
) -> Iterator[Callable[[], None]]:
    if as_json:
        yield lambda: _emit(trends)
        return
    from rich.console import Console
    from rich.live import Live

    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
        yield lambda: console.print(_screen(bus, trends, flow, 0), "")
        return
    # A log line would tear the screen, which shows the same faults itself.
    quiet = logging.NullHandler()
    logging.getLogger().addHandler(quiet)
    try:
        with Live(console=console, auto_refresh=False) as live:
            yield lambda: live.update(_screen(bus, trends, flow, console.width), refresh=True)
    finally:
        logging.getLogger().removeHandler(quiet)


def _emit(trends: Mapping[Group, Trend]) -> None:
    now = datetime.now(UTC)
    for group, trend in trends.items():
        rates = {name: getattr(trend, name) for name in _RATES}
        emit(
            {"time": now, **_fields(group, trend.stats, trend.near_retention)}
            | {name: None if rate is None else round(rate, 2) for name, rate in rates.items()}
            | {"backlog": trend.backlog, "error": trend.error, "paused": trend.paused}
        )


def _screen(bus: Bus, trends: Mapping[Group, Trend], flow: bool, width: int) -> RenderableType:
    """The table. `width` is the terminal's, or 0 for a pipe, which gets no chart."""
    from rich.console import Group as Stack
    from rich.table import Table
    from rich.text import Text

    rows = [_row(name, trend, flow) for name, trend in trends.items()]
    sizes = {head: max(len(head), *(len(row[head][0]) for row in rows)) for head in rows[0]}
    # A narrow terminal loses whole columns, so that no number is ever cut short.
    for head in ("EMPTY IN", "DEAD/s", "DELAYED", "IN FLIGHT", "OLDEST"):
        if width and sum(sizes.values()) + 2 * len(sizes) + 10 > width:
            del sizes[head]
    room = min(HISTORY, width - sum(sizes.values()) - 2 * len(sizes))
    table = Table(box=None, pad_edge=False, header_style="bold")
    for head in sizes:
        named = head == "TOPIC/GROUP"
        table.add_column(head, justify="left" if named else "right", no_wrap=not named)
    if room >= 7:
        table.add_column("BACKLOG", no_wrap=True)
    for row, trend in zip(rows, trends.values(), strict=True):
        chart = [Text(trend.sparkline(room), row["NET/s"][1] or "cyan")] if room >= 7 else []
        table.add_row(*(Text(*row[head]) for head in sizes), *chart)
    where = printable(f"  {bus.url}  namespace {bus.namespace}  {datetime.now():%H:%M:%S}")
    notes = []
    for name, trend in trends.items():
        if trend.error:
            notes.append(Text(printable(f"{'/'.join(name)}: {trend.error}"), "red"))
        if trend.near_retention and trend.retention:
            notes.append(Text(retention_warning(name, trend.stats, trend.retention), "yellow"))
    return Stack(Text.assemble(("unibus top", "bold"), where, "\n"), table, *notes)


def _row(name: Group, trend: Trend, flow: bool) -> dict[str, tuple[str, str]]:
    """Each column's text and style."""

    def rate(value: float | None, sign: str = "") -> str:
        return "-" if value is None else f"{value:{sign},.1f}" if value else "0"

    stats, growth, empty_in = trend.stats, trend.backlog_rate or 0, trend.empty_in
    flows = {"IN/s": (rate(trend.in_rate), ""), "OUT/s": (rate(trend.out_rate), "")}
    colour = "yellow" if growth > 0 else "green" if growth < 0 else ""
    return {
        "TOPIC/GROUP": ("/".join(name) + " (paused)" * trend.paused, "yellow" * trend.paused),
        "READY": (cell(stats.ready), ""),
        "IN FLIGHT": (cell(stats.in_flight), ""),
        "DELAYED": (cell(stats.delayed), ""),
        "DEAD": (cell(stats.dead), "red" if stats.dead else ""),
        "OLDEST": (oldest(stats), "red" if trend.near_retention else ""),
        **(flows if flow else {}),
        "NET/s": (rate(trend.backlog_rate, "+"), colour),
        "DEAD/s": (rate(trend.dead_rate, "+"), "red" if (trend.dead_rate or 0) > 0 else ""),
        "EMPTY IN": ("-" if empty_in is None else span(empty_in), ""),
    }
