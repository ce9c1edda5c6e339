"""A run's JSON as Markdown tables, for the terminal and for docs/performance.md."""

import json
import math
import re
import shlex
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks import bill
from benchmarks.contenders import LABELS
from benchmarks.features import FEATURES
from benchmarks.targets import (
    NAMES,
    Results,
    Target,
    added_by_tracing,
    feature_ratio,
    judge,
    judge_features,
    judge_scenarios,
)
from benchmarks.work import BROKERS, RATES, SCALED

Run = dict[str, Any]
"""One part, run once: its setting, its problems and its rows."""

PAGES = ("docs/performance.md", "README.md")
_MARKED = re.compile(r"<!-- generated: (\w+) -->.*?<!-- end -->", re.DOTALL)


def load(path: Path) -> list[Run]:
    return json.loads(path.read_text())


def merged(old: list[Run], new: list[Run]) -> list[Run]:
    """New results, and of the old what was not run again."""

    def unit(run: Run, row: dict[str, Any]) -> tuple[str, ...]:
        """Rows that are divided by each other must come from one run."""
        if run["part"] == "comparison":
            return run["part"], row["broker"].replace("memory", "nats")
        return run["part"], row["broker"], row["case"]

    again = {unit(run, row) for run in new for row in run["rows"]}
    kept = [run | {"rows": [r for r in run["rows"] if unit(run, r) not in again]} for run in old]
    return [run for run in kept + new if run["rows"]]


def save(runs: list[Run], path: Path) -> None:
    """Write JSON with one row on each line."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(
        re.sub(r'(?=\{"(part|broker)": )', "\n", json.dumps(runs)).replace(" \n", "\n") + "\n"
    )


def problems(runs: list[Run]) -> list[str]:
    return [problem for run in runs for problem in run["problems"]] + [
        f"{NAMES[row['broker']]}, {row['case']}, {row['contender']}: {row['error']}"
        for run in runs
        for row in run["rows"]
        if "error" in row
    ]


def sections(runs: list[Run], functions: int = 8) -> dict[str, str]:
    def rows(*parts: str) -> Results:
        found = [row for run in runs if run["part"] in parts for row in run["rows"]]
        return Results([row for row in found if "profile" not in row])

    results, scenarios, features = rows("comparison", "growth"), rows("scenarios"), rows("features")
    profiles = [row for run in runs for row in run["rows"] if "profile" in row]
    targets = [*judge(results), *judge_features(features), *judge_scenarios(scenarios)]
    return {
        "setting": _setting(runs),
        "headlines": _headlines(results),
        "throughput": _throughput(results, ""),
        "large": _throughput(results, "large "),
        "ordered": _ordered(results),
        "tracing": _tracing(results),
        "latency": _latency(results),
        "core": _core(results),
        "requests": _requests(results),
        "growth": _growth(results),
        "features": _features(features),
        "scenarios": _scenarios(scenarios),
        "profiles": "\n\n".join(_profile(row, functions) for row in profiles),
        "targets": _targets(targets),
        "missed": _targets([target for target in targets if not target.met]),
    }


def text(runs: list[Run], functions: int) -> str:
    parts = sections(runs, functions).items()
    return "\n\n".join(f"## {name.capitalize()}\n\n{body}" for name, body in parts if body)


def filled(page: str, runs: list[Run]) -> str:
    parts = sections(runs)

    def fill(match: re.Match[str]) -> str:
        body = parts[match[1]] or "None in the stored results."
        return f"<!-- generated: {match[1]} -->\n{body}\n<!-- end -->"

    return _MARKED.sub(fill, page)


def write_docs(runs: list[Run], root: Path) -> None:
    """Fill in the marked parts of the pages, draw the chart, and keep the figures behind them."""
    from benchmarks.chart import draw

    stored = root / "benchmarks" / "results.json"
    runs = merged(load(stored), runs)
    save(runs, stored)
    for page in (root / name for name in PAGES):
        page.write_text(filled(page.read_text(), runs))
    compared = [row for run in runs if run["part"] == "comparison" for row in run["rows"]]
    draw(Results(compared), root / "docs" / "images" / "performance.svg")


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    if not (rows := list(rows)):
        return ""
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _median(values: Sequence[float], digits: int = 0) -> str:
    return f"{statistics.median(values):,.{digits}f}" if values else ""


def _spread(values: Sequence[float], digits: int = 0) -> str:
    """The median, with the least and the greatest."""
    if not values:
        return ""
    middle, least, most = (f"{f(values):,.{digits}f}" for f in (statistics.median, min, max))
    return f"{middle} ({least} to {most})" if len(values) > 1 else middle


def _setting(runs: list[Run]) -> str:
    lines = [
        f'- {run["part"].capitalize()}: `make bench ARGS="{shlex.join(run["arguments"])}"`, '
        f"{run['seconds']} s, from a load average of {run['load']}."
        for run in runs
    ]
    lines += dict.fromkeys(
        f"- {run['machine']}, shared with the brokers. Python {run['python']} on {run['loop']}."
        for run in runs
    )
    if libraries := {name: v for run in runs for name, v in run.get("libraries", {}).items()}:
        lines.append(f"- {', '.join(f'{name} {v}' for name, v in libraries.items())}.")
    return "\n".join([*lines, *(f"- **{problem}**" for problem in problems(runs))])


def _headlines(results: Results) -> str:
    """Ratios less a quarter and rounded down, so that another run or machine reaches them."""

    def cell(broker: str, other: str) -> str:
        cases = "consume", "publish"
        ratios = [results.ratio((broker, other, c), (broker, "unibus", c)) for c in cases]
        floors = [] if math.isnan(sum(ratios)) else [math.floor(r * 7.5) / 10 for r in ratios]
        return " and ".join(map(str, floors))

    rows = [(NAMES[broker], cell(broker, "tuned"), cell(broker, "plain")) for broker in BROKERS]
    head = "Their CPU / unibus, at least: consume and publish", "Tuned FastStream", "Plain client"
    return _table(head, [row for row in rows if any(row[1:])])


def _features(results: Results) -> str:
    def cell(row: dict[str, Any], size: str) -> str:
        if size not in row:
            return "**failed**"
        ours = statistics.median(pair[0] for pair in row[size])
        return f"{ours:,.0f} µs, {feature_ratio(row, size):.2f} times"

    found = {row["case"]: row for row in results.rows}
    rows = [
        (f.title, f.against, cell(found[name], "small"), f.limit or "", cell(found[name], "large"))
        for name, f in FEATURES.items()
        if name in found
    ]
    kinds = {row["from_file"] for row in results.rows if "from_file" in row}
    large = " or ".join("from a file" if kind else "generated" for kind in sorted(kinds))
    table = _table(("Feature", "Against", "256 bytes", "Target", f"Large, {large}"), rows)
    taken = [
        f"{row['taken']} {unit} on {NAMES[broker]}"
        for broker, (unit, _) in bill.LIMITS.items()
        for row in results.select(broker, "unibus", "bill")
    ]
    group = f"A new unordered group takes {' and '.join(taken)}." if taken else ""
    return f"{table}\n\n{group}".strip()


_SCENARIO_LINES = (
    ("Handlers at once", "unibus", "keys", "{at_once} with {keys:,} keys"),
    ("Ordered messages a second", "unibus", "keys", "{rate:,.0f}"),
    ("Keys stalled by 1 failing key", "unibus", "stalls", "{by_1:,} of {keys:,}"),
    ("Keys stalled by 20 failing keys", "unibus", "stalls", "{by_20:,} of {keys:,}"),
    ("Ordered messages in batches", "unibus", "batches", "{spread:,} in {spread_s:.1f} s"),
    ("Five hot keys in batches", "unibus", "batches", "{hot:,} in {hot_s:.1f} s"),
    ("Wait behind delayed messages", "unibus", "delays", "{wait_s:.2f} s"),
    ("Peak memory", "unibus", "buffers", "{peak_mb:.0f} MB, from {before_mb:.0f}"),
    ("Starts of a long job", "unibus", "long-job", "{starts}, in {changes} joins and leaves"),
    ("Subscriptions started", "unibus", "subscriptions", "{started} in {start_s:.0f} s"),
    ("Their idle CPU, of a core", "unibus", "subscriptions", "{idle_cpu:.1%}"),
    ("The same of plain aiokafka consumers", "plain", "subscriptions", "{idle_cpu:.1%}"),
)


def _scenarios(results: Results) -> str:
    brokers = [name for name in (*SCALED, "sqs") if any(r["broker"] == name for r in results.rows)]

    def cell(broker: str, contender: str, case: str, form: str) -> str:
        for row in results.select(broker, contender, case):
            return "**failed**" if "error" in row else form.format(**row)
        return ""

    rows = [
        (title, *cells)
        for title, *line in _SCENARIO_LINES
        if any(cells := [cell(broker, *line) for broker in brokers])
    ]
    return _table(("Measure", *(NAMES[broker] for broker in brokers)), rows)


def _targets(targets: Sequence[Target]) -> str:
    rows = [
        (
            t.what,
            t.goal,
            f"{t.measured:.2f}".removesuffix(".00").replace("nan", "failed"),
            "met" if t.met else "**missed**",
        )
        for t in targets
    ]
    return _table(("Measure", "Target", "Measured", "Result"), rows)


def _throughput(results: Results, prefix: str) -> str:
    rows = []
    for broker in BROKERS:
        for contender, label in LABELS.items():
            cells = [
                show(results.values(broker, contender, prefix + case, field))
                for case in ("consume", "publish")
                for field, show in (("cpu_us", _spread), ("rate", _median))
            ]
            if any(cells):
                rows.append((NAMES[broker], label, *cells))
    head = ("Consume, µs CPU", "Consume, per second", "Publish, µs CPU", "Publish, per second")
    return _table(("Broker", "Library", *head), rows)


def _ordered(results: Results) -> str:
    """Without rates: key windows can hold this whole backlog before the first handler starts."""
    cases = "ordered consume", "ordered publish"
    rows = [
        (NAMES[broker], *(_spread(results.values(broker, "unibus", c, "cpu_us")) for c in cases))
        for broker in BROKERS
        if results.select(broker, "unibus", cases[0])
    ]
    return _table(("Broker", "Consume, µs CPU", "Publish, µs CPU"), rows)


def _tracing(results: Results) -> str:
    rows = [
        (
            NAMES[broker],
            LABELS[contender],
            _spread(results.values(broker, contender, "traced consume", "cpu_us")),
            _spread(results.values(broker, contender, "traced publish", "cpu_us")),
            f"{added_by_tracing(results, broker, contender):.0f}".replace("nan", ""),
        )
        for broker in BROKERS
        for contender in LABELS
        if results.select(broker, contender, "traced consume")
    ]
    head = ("Consume, µs CPU", "Publish, µs CPU", "Added to both together, µs")
    return _table(("Broker", "Library", *head), rows)


def _latency(results: Results) -> str:
    cases = {"serial": "Awaited publish"}
    cases |= {f"latency {name}": f"At {rate:,}/s" for name, rate in RATES.items()}
    rows = []
    for broker in BROKERS:
        for contender, label in LABELS.items():
            cells = [
                _median(results.values(broker, contender, case, f"{percentile}_ms"), 2)
                for case in cases
                for percentile in ("p50", "p99")
            ]
            if any(cells):
                rows.append((NAMES[broker], label, *cells))
    head = [f"{title}, {p} ms" for title in cases.values() for p in ("p50", "p99")]
    return _table(("Broker", "Library", *head), rows)


def _core(results: Results) -> str:
    cells = [_spread(results.values("memory", "unibus", "core", f), 1) for f in ("cpu_us",)]
    cells.append(_spread(results.values("memory", "unibus", "core", "rate")))
    return _table(("Publish and handle, µs CPU", "Per second"), [cells] if any(cells) else [])


def _requests(results: Results) -> str:
    for row in results.select("sqs", "unibus", "requests"):
        loaded, idle = row["loaded"], row["idle"]
        head = ("Request", f"For {row['messages']} messages", f"Idle for {row['idle_seconds']:g} s")
        return _table(head, [(n, loaded.get(n, 0), idle.get(n, 0)) for n in sorted(loaded | idle)])
    return ""


def _growth(results: Results) -> str:
    rows = []
    for broker in SCALED:
        cells = [
            f"{results.median(*series):.0f} µs, {results.median(*series, 'peak_mb'):.0f} MB"
            if results.select(*(series := (broker, "unibus", f"scale {what}")))
            else ""
            for what in ("base", "backlog", "groups", "parked")
        ]
        if any(cells):
            backlog = _spread(results.values(broker, "unibus", "scale base", "messages")[:1])
            rows.append((NAMES[broker], backlog, *cells))
    head = ("Base", "Ten times the backlog", "Ten times the groups", "Ten times the parked")
    return _table(("Backend", "Base backlog", *head), rows)


def _profile(row: dict[str, Any], functions: int) -> str:
    profile = row["profile"]
    shares = ", ".join(f"{name} {share:.0%}" for name, share in profile["packages"].items())
    table = _table(
        ("Function", "Own time", "Calls per message"),
        [
            (f"`{entry['name']}`", f"{entry['share']:.1%}", f"{entry['calls']:g}")
            for entry in profile["functions"][:functions]
        ],
    )
    title = f"{NAMES.get(row['broker'], row['broker'])}: {row['case']}"
    return f"### {title}\n\nBy package: {shares}.\n\n{table}"
