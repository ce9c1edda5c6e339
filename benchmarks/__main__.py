"""Run the benchmark: `make bench ARGS="--help"`."""

import argparse
import itertools
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any

import localbrokers
from benchmarks import report, scenario_runs
from benchmarks.contenders import LABELS, ONLY_ON
from benchmarks.turns import run_heat
from benchmarks.work import BROKERS, SCALED, read_lines

ROOT = Path(__file__).parent.parent
BACKENDS = (*BROKERS, "memory", "sqlite", "sqs")
CASES = {
    "publish": tuple(LABELS),
    "consume": tuple(LABELS),
    "large": ("unibus", "plain", "tuned"),
    "latency": ("unibus", "plain", "tuned"),
    "serial": ("unibus", "plain", "tuned"),
    "ordered": ("unibus",),
    "traced": ("unibus", "tuned"),
}
"""What is compared on each broker, and who takes part."""
PARTS = {
    "comparison": [*CASES, "core", "import"],
    "features": list(scenario_runs.CASES["features"]),
    "scenarios": list(scenario_runs.CASES["scenarios"]),
    "growth": ["requests", "scale"],
}
LIBRARIES = ("faststream", "kombu", "repid", "celery", "dramatiq", "confluent-kafka")
LIBRARIES += ("aio-pika", "aiormq", "nats-py", "aiokafka", "pydantic")
HEAVY = ("aio_pika", "aiormq", "aiokafka", "nats", "boto3", "botocore", "typer", "click", "rich")

Entry = tuple[str, str, list[str]]
"""A trial: its backend, its contender and its cases."""


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description="Benchmark unibus.")
    add = parser.add_argument
    add("backends", nargs="*", metavar="BACKEND", help=f"of {', '.join(BACKENDS)} (default: all)")
    cases = [*PARTS, *itertools.chain(*PARTS.values())]
    add("--only", nargs="+", choices=cases, default=list(PARTS), help="parts or cases")
    add("--contenders", nargs="+", choices=list(LABELS), default=list(LABELS))
    add("--rounds", type=int, default=3)
    add("--size", type=float, default=1.0, help="a factor on the number of messages")
    add("--loop", choices=["uvloop", "asyncio"], default="uvloop", help="for every contender")
    add("--budget", type=float, default=400, help="seconds; the comparison drops rounds to fit")
    add("--payloads", metavar="FILE", help="JSON lines, as the features' large messages")
    add("--profile", action="store_true", help="profile unibus once, and time nothing")
    add("--json", type=Path, default=ROOT / "build" / "bench.json", help="where results go")
    add("--docs", action="store_true", help="also rewrite docs/performance.md and the README")
    add("--load", type=Path, metavar="JSON", help="report an earlier run, and run nothing")
    options = parser.parse_args()
    for name in set(options.backends) - set(BACKENDS):
        parser.error(f"unknown backend {name!r}; choose from {', '.join(BACKENDS)}")
    if options.rounds < 1 or options.size <= 0:
        parser.error("--rounds and --size must be positive")
    if options.profile and options.docs:
        parser.error("--profile distorts the figures, so it cannot go with --docs")
    if options.payloads:
        options.payloads = os.path.abspath(options.payloads)
        try:
            read_lines(options.payloads)
        except (OSError, ValueError) as error:
            parser.error(f"--payloads must name a file of JSON lines: {error}")
    options.backends = options.backends or list(BACKENDS)
    options.only = [case for name in options.only for case in PARTS.get(name, [name])]
    return options


class Run:
    """The comparison or the growth, whose trials take turns."""

    def __init__(self, options: argparse.Namespace, stack: ExitStack, data: dict[str, Any]) -> None:
        self.options = options
        self.began = time.monotonic()
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="unibus-bench")))
        self.data = data
        self.urls = {"memory": "memory://"}
        self._stack = stack
        self._trials = 0

    @property
    def left(self) -> float:
        return self.options.budget - (time.monotonic() - self.began)

    def start_brokers(self) -> None:
        only = set(self.options.only)
        names = [*BROKERS] if only & {*CASES, "scale"} else []
        names += ["sqs"] if "requests" in only else []
        names = [name for name in names if name in self.options.backends]

        def start(name: str) -> str:
            given = os.environ.get(f"UNIBUS_TEST_{name.upper()}_URL")
            return given or self._stack.enter_context(localbrokers.start(name)).url

        with ThreadPoolExecutor() as pool:
            self.urls |= zip(names, pool.map(start, names), strict=True)

    def heat(
        self, entries: list[Entry], number: int = 0, *, profile: bool = False
    ) -> list[dict[str, Any]]:
        """Run trials in turns, and return their rows."""
        began, commands, outputs = time.monotonic(), [], []
        inherited = {n: v for n, v in os.environ.items() if not n.startswith(("UNIBUS_", "OTEL_"))}
        for broker, contender, cases in entries:
            self._trials += 1
            outputs.append(self.folder / f"{self._trials}.json")
            url = self.urls.get(broker) or f"sqlite:///{self.folder}/{self._trials}.db"
            order = {"contender": contender, "broker": broker, "url": url, "cases": cases}
            order |= {"size": self.options.size, "loop": self.options.loop, "profile": profile}
            order |= {"round": number, "output": str(outputs[-1])}
            command = [sys.executable, "-m", "benchmarks.trial", json.dumps(order)]
            commands.append((command, inherited | localbrokers.AWS_ENV))
        rows = []
        for entry, output, passed in zip(entries, outputs, run_heat(commands, ROOT), strict=True):
            if passed:
                rows += json.loads(output.read_text())
            else:
                self.problem(f"A trial failed ({entry[0]}, {entry[1]}: {' '.join(entry[2])}).")
        backends = " and ".join(dict.fromkeys(broker for broker, _, _ in entries))
        print(f"{time.monotonic() - began:5.1f} s  {backends}", file=sys.stderr)
        return rows

    def problem(self, text: str) -> None:
        self.data["problems"].append(text)
        print(text, file=sys.stderr)

    def round(self, number: int) -> list[list[Entry]]:
        """A round's heats, one for each broker. Each round begins with another contender."""
        options, heats = self.options, []
        for broker in BROKERS:
            heat = [
                (broker, name, cases)
                for name in options.contenders * (broker in options.backends)
                if ONLY_ON.get(name, broker) == broker
                if (cases := [c for c in CASES if c in options.only and name in CASES[c]])
            ]
            # The core's target is a share of what FastStream spends on NATS.
            if broker == "nats" and "memory" in options.backends and "core" in options.only:
                heat.append(("memory", "unibus", ["core"]))
            if heat:
                first = number % len(heat)
                heats.append(heat[first:] + heat[:first])
        return heats

    def once(self) -> list[list[Entry]]:
        options, heats = self.options, []
        if "sqs" in options.backends and "requests" in options.only:
            heats.append([("sqs", "unibus", ["requests"])])
        for broker in SCALED if "scale" in options.only else ():
            if broker in options.backends:
                kinds = ("backlog", "parked", "base", "groups")
                heats.append([(broker, "unibus", [f"scale {what}"]) for what in kinds])
        return heats

    def measure(self) -> Iterator[None]:
        """Yields whenever there is more to save."""
        rows = self.data["rows"]
        if "import" in self.options.only:
            rows.append(_imports())
        if self.options.rounds > 1 and self.round(0):
            # Discarded: a broker that has just started is slow, the JVM above all.
            for broker in self.urls.keys() & BROKERS:
                self.heat([(broker, "plain", ["publish", "latency", "serial"])])
        for heat in self.once():
            rows += self.heat(heat)
            yield
        duration = 0.0
        for number in range(self.options.rounds):
            if number and duration > self.left:
                self.problem(f"Only {number} rounds fitted into {self.options.budget:g} s.")
                break
            began = time.monotonic()
            for heat in self.round(number):
                rows += self.heat(heat, number)
            duration = time.monotonic() - began
            self.data["rounds"] = number + 1
            yield

    def profile(self) -> None:
        for entry in itertools.chain(*self.round(0), *self.once()):
            if entry[1] == "unibus" or "unibus" not in self.options.contenders:
                rows = self.heat([entry], profile=True)
                self.data["rows"] += [row for row in rows if "profile" in row]


def _imports() -> dict[str, Any]:
    code = "import sys, unibus; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60).split()
    loaded = sorted(set(HEAVY) & set(modules))
    return {"broker": "none", "contender": "unibus", "case": "import", "loaded": loaded}


def _arguments() -> list[str]:
    """Without the paths, which mean nothing on another machine."""
    return [re.sub(r"^(--\w+=)?.*[/.][^\d].*", r"\1FILE", word) for word in sys.argv[1:]]


def _new_run(part: str, options: argparse.Namespace) -> dict[str, Any]:
    processor, info = platform.machine(), Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            processor = line.partition(":")[2].strip()
    return {
        "part": part,
        "arguments": _arguments(),
        "machine": f"{os.cpu_count()} cores of {processor}, {platform.system()}",
        "python": platform.python_version(),
        "loop": options.loop,
        "load": round(os.getloadavg()[0], 1),
        "libraries": {name: version(name) for name in (*LIBRARIES, "uvloop")},
        "rounds": options.rounds,
        "seconds": 0,
        "problems": [],
        "rows": [],
    }


def _measure(part: str, options: argparse.Namespace, data: dict[str, Any]) -> Iterator[None]:
    """Fill in `data` on brokers of the part's own, yielding whenever there is more to save."""
    if part in scenario_runs.CASES:
        for row in scenario_runs.measure(part, options):
            data["rows"].append(row)
            yield
        return
    with ExitStack() as stack:
        run = Run(options, stack, data)
        run.start_brokers()
        if options.profile:
            yield run.profile()
        else:
            yield from run.measure()


def main() -> int:
    options = arguments()
    runs = report.load(options.load) if options.load else []
    if options.load and options.docs:
        report.write_docs(runs, ROOT)
    for part, cases in () if options.load else PARTS.items():
        only = [case for case in cases if case in options.only]
        if not only or (options.profile and part == "scenarios"):
            continue
        began = time.monotonic()
        runs.append(run := _new_run(part, options))
        for _ in _measure(part, argparse.Namespace(**vars(options) | {"only": only}), run):
            run["seconds"] = round(time.monotonic() - began)
            report.save(runs, options.json)
        if options.docs:
            report.write_docs([run], ROOT)
    print(report.text(runs, functions=36 if options.profile else 8))
    return 1 if report.problems(runs) else 0


if __name__ == "__main__":
    sys.exit(main())
