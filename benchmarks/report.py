"""A run's JSON as Markdown tables, for the terminal and for docs/performance.md."""

import json
import re
import shlex
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.contenders import LABELS
from benchmarks.targets import NAMES, Results, Target, added_by_tracing, judge, judge_scenarios
from benchmarks.work import BROKERS, RATES, SCALED


def empty() -> dict[str, Any]:
    """`scenarios` has runs, each with its setting and rows. The rest is the comparison's."""
    return {"setting": None, "rows": [], "profiles": [], "problems": [], "scenarios": []}


def load(path: Path) -> dict[str, Any]:
    return empty() | json.loads(path.read_text())


def scenario_rows(data: dict[str, Any]) -> list[dict[str, Any]]:
    return [row for run in data["scenarios"] for row in run["rows"]]


def merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """New results, and of the old what was not run again.

    The comparison is replaced whole, since its figures can be compared only within one run.
    """
    again = {(row["broker"], row["case"]) for row in scenario_rows(new)}
    kept = [
        run | {"rows": rows}
        for run in old["scenarios"]
        if (rows := [row for row in run["rows"] if (row["broker"], row["case"]) not in again])
    ]
    return (new if new["setting"] else old) | {"scenarios": kept + new["scenarios"]}


def save(data: dict[str, Any], path: Path) -> None:
    """Write JSON with one row on each line."""
    parts = []
    for name, value in data.items():
        if isinstance(value, list) and value:
            parts.append(f'"{name}": [\n' + ",\n".join(map(json.dumps, value)) + "\n]")
        else:
            parts.append(f'"{name}": {json.dumps(value)}')
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("{\n" + ",\n".join(parts) + "\n}\n")


def sections(data: dict[str, Any], functions: int = 8) -> dict[str, str]:
    results, scenarios = Results(data["rows"]), Results(scenario_rows(data))
    return {
        "setting": _setting(data) if data["setting"] else "",
        "throughput": _throughput(results, ""),
        "large": _throughput(results, "large "),
        "ordered": _ordered(results),
        "tracing": _tracing(results),
        "latency": _latency(results),
        "core": _core(results),
        "requests": _requests(results),
        "growth": _growth(results),
        "profiles": "\n\n".join(_profile(row, functions) for row in data["profiles"]),
        "targets": _targets(judge(results)),
        "scenario_setting": _scenario_setting(data),
        "scenarios": _scenarios(scenarios),
        "scenario_targets": _targets(judge_scenarios(scenarios)),
    }


def text(data: dict[str, Any], functions: int) -> str:
    parts = sections(data, functions).items()
    titled = ((name.capitalize().replace("_", " "), body) for name, body in parts if body)
    return "\n\n".join(f"## {title}\n\n{body}" for title, body in titled)


def write_docs(data: dict[str, Any], root: Path) -> None:
    """Fill in the marked parts of the page, draw its chart, and keep the figures behind them."""
    from benchmarks.chart import draw

    page, stored = root / "docs" / "performance.md", root / "benchmarks" / "results.json"
    data = merged(load(stored), data)
    parts = sections(data)
    parts["chart"] = "![Client CPU per message, by broker and library](images/performance.svg)"

    def fill(match: re.Match[str]) -> str:
        body = parts[match[1]] or "None in this run."
        return f"<!-- generated: {match[1]} -->\n{body}\n<!-- end -->"

    marked = re.compile(r"<!-- generated: (\w+) -->.*?<!-- end -->", re.DOTALL)
    page.write_text(marked.sub(fill, page.read_text()))
    draw(Results(data["rows"]), root / "docs" / "images" / "performance.svg")
    save(data, stored)


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    if not (rows := list(rows)):
        return ""
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _spread(values: Sequence[float], digits: int = 0) -> str:
    """The median, with the least and the greatest."""
    if not values:
        return ""
    middle, least, most = (f"{f(values):,.{digits}f}" for f in (statistics.median, min, max))
    return f"{middle} ({least} to {most})" if len(values) > 1 else middle


def _setting(data: dict[str, Any]) -> str:
    setting = data["setting"]
    libraries = ", ".join(f"{name} {number}" for name, number in setting["libraries"].items())
    return "\n".join(
        [
            f'- Command: `make bench ARGS="{shlex.join(setting["arguments"])}"`. '
            f"Rounds: {setting['rounds']}. It took {setting['seconds']} s.",
            f"- Machine: {setting['machine']}, shared by the client and the brokers. "
            f"Load average at the start: {setting['load']}.",
            f"- Python {setting['python']} on the {setting['loop']} loop, with {libraries}.",
            *(f"- **{problem}**" for problem in data["problems"]),
        ]
    )


def _scenario_setting(data: dict[str, Any]) -> str:
    lines = [
        f'- `make bench ARGS="{shlex.join(run["arguments"])}"` spent {run["seconds"]} s on these. '
        f"{run['machine']}, with a load average of {run['load']} at the start. "
        f"Python {run['python']} on the {run['loop']} loop."
        for run in data["scenarios"]
    ]
    lines += [
        f"- **{NAMES[row['broker']]}, {row['case']}, {row['contender']}: {row['error']}**"
        for row in scenario_rows(data)
        if "error" in row
    ]
    return "\n".join(lines)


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
                _spread(results.values(broker, contender, prefix + case, field))
                for case in ("consume", "publish")
                for field in ("cpu_us", "rate")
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
                _spread(results.values(broker, contender, case, f"{percentile}_ms"), 2)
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
