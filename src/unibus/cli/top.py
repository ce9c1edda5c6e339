"""`unibus top`: watch backlogs."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from unibus import Bus
from unibus._admin.application import Group
from unibus._admin.process import run_until_signalled
from unibus._admin.stats import watch
from unibus._admin.trend import HISTORY, Trend
from unibus._util.text import printable
from unibus._util.validators import seconds
from unibus.cli.options import AnyGroup, AnyTopic, FromApp, Json, Namespace, Url
from unibus.cli.output import cell, emit, span
from unibus.cli.stats import age_fields, choose, oldest, retention_warning

if TYPE_CHECKING:
    from rich.console import RenderableType

_RATES = "backlog_rate", "dead_rate", "in_rate", "out_rate", "empty_in"


def top(
    topic: AnyTopic = None,
    group: AnyGroup = None,
    interval: Annotated[str, typer.Option(metavar="TIME", help="Between samples.")] = "2s",
    count: Annotated[
        int | None, typer.Option("--count", "-n", min=1, metavar="N", help="Stop after N samples.")
    ] = None,
    flow: Annotated[
        bool, typer.Option("--flow", help="Add rates in and out, by receiving every new message.")
    ] = False,
    app: FromApp = None,
    url: Url = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Watch backlogs live, with their trends and rates."""
    pause = seconds(interval, "--interval")
    bus, groups = choose(topic, group, app, url, namespace)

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
    for (topic, group), trend in trends.items():
        rates = {name: getattr(trend, name) for name in _RATES}
        emit(
            {"time": now, "topic": topic, "group": group, **trend.stats.counts()}
            | {"backlog": trend.backlog}
            | {name: None if rate is None else round(rate, 2) for name, rate in rates.items()}
            | {"error": trend.error, "paused": trend.paused}
            | age_fields(trend.stats, trend.near_retention)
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
    title = Text.assemble(
        ("unibus top", "bold"),
        printable(f"  {bus.url}  namespace {bus.namespace}  {datetime.now():%H:%M:%S}"),
        "\n",
    )
    faults = [
        Text(printable(f"{'/'.join(name)}: {trend.error}"), "red")
        for name, trend in trends.items()
        if trend.error
    ]
    warnings = [
        Text(retention_warning(name, trend.stats, trend.retention), "yellow")
        for name, trend in trends.items()
        if trend.near_retention and trend.retention
    ]
    return Stack(title, table, *faults, *warnings)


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
