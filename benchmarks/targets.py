"""The targets, judged from a run's rows."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks import bill
from benchmarks.contenders import LABELS
from benchmarks.features import FEATURES
from benchmarks.work import BROKERS, RATES, SCALED

NAMES = {"rabbitmq": "RabbitMQ", "nats": "NATS", "kafka": "Kafka", "sqlite": "SQLite"}
NAMES["sqs"] = "SQS/SNS (emulator)"

CPU_RATIOS = {
    "rabbitmq": {"consume": (3, 1), "publish": (2, 1)},
    "nats": {"consume": (3, 1), "publish": (2, 1)},
    "kafka": {"consume": (3, 0.3), "publish": (2, 0.7)},
}
"""The other's CPU per message over that of unibus: tuned FastStream's, then the plain client's."""

SAME = 1.25
"""The largest ratio that counts as no growth, since repeated runs differ by about this much."""

Series = tuple[str, str, str]
"""A backend, a contender and a case."""


class Results:
    def __init__(self, rows: list[dict[str, Any]]) -> None:
        self.rows = rows

    def select(self, broker: str, contender: str, case: str) -> list[dict[str, Any]]:
        wanted = broker, contender, case
        return [r for r in self.rows if (r["broker"], r["contender"], r["case"]) == wanted]

    def values(self, broker: str, contender: str, case: str, field: str) -> list[float]:
        return [row[field] for row in self.select(broker, contender, case)]

    def median(self, broker: str, contender: str, case: str, field: str = "cpu_us") -> float:
        """NaN for what was not run, so that whatever is computed from it is NaN too."""
        return statistics.median(self.values(broker, contender, case, field) or [float("nan")])

    def ratio(self, above: Series, below: Series, field: str = "cpu_us") -> float:
        """The median ratio of figures that were measured in adjacent turns."""
        divisors = {(row["round"], row["lap"]): row[field] for row in self.select(*below)}
        ratios = [
            row[field] / divisors[lap]
            for row in self.select(*above)
            if (lap := (row["round"], row["lap"])) in divisors
        ]
        return statistics.median(ratios or [float("nan")])


@dataclass
class Target:
    what: str
    measured: float
    limit: float
    at_least: bool = False

    @property
    def met(self) -> bool:
        return self.measured >= self.limit if self.at_least else self.measured <= self.limit

    @property
    def goal(self) -> str:
        return f"{'≥' if self.at_least else '≤'} {self.limit:g}"


def judge(results: Results) -> list[Target]:
    """The targets that the run has figures for."""
    found = [*_cpu(results), *_waiting(results), *_tracing(results), *_growth(results)]
    return [t for t in (*found, *_counts(results)) if t.measured == t.measured]


def feature_ratio(row: dict[str, Any], size: str) -> float:
    """NaN if the case failed."""
    return statistics.median([ours / theirs for ours, theirs in row.get(size, ())] or [math.nan])


def judge_features(results: Results) -> Iterator[Target]:
    for row in results.rows:
        if row["case"] == "bill":
            unit, limit = bill.LIMITS[row["broker"]]
            yield Target(f"{NAMES[row['broker']]}, {unit} of a new group", row["taken"], limit)
        elif (feature := FEATURES[row["case"]]).limit:
            what = f"{feature.title}, CPU against {feature.against}"
            yield Target(what, feature_ratio(row, "small"), feature.limit)


def judge_scenarios(results: Results) -> list[Target]:
    """The targets of the scenarios that were run. One that failed has NaN, and is missed."""
    return [target for broker in (*SCALED, "sqs") for target in _scenarios(results, broker)]


def _scenarios(results: Results, broker: str) -> Iterator[Target]:
    name = NAMES[broker]
    ours = {
        r["case"]: r for r in results.rows if (r["broker"], r["contender"]) == (broker, "unibus")
    }

    def figure(case: str, field: str, contender: str = "unibus") -> float:
        rows = results.select(broker, contender, case)
        return rows[0].get(field, math.nan) if rows else math.nan

    if "keys" in ours and broker != "sqs":
        yield Target(f"{name}, handlers at once", figure("keys", "at_once"), 200, True)
    if "stalls" in ours:
        yield Target(f"{name}, keys stalled by 1 failing key", figure("stalls", "by_1"), 0)
        yield Target(f"{name}, keys stalled by 20 failing keys", figure("stalls", "by_20"), 0)
    if "long-job" in ours:
        yield Target(f"{name}, starts of a long job", figure("long-job", "starts"), 1)
    if "subscriptions" in ours:
        started = figure("subscriptions", "started")
        yield Target(f"{name}, subscriptions started in one process", started, 200, True)
        if broker == "kafka":
            cpu, plain = (figure("subscriptions", "idle_cpu", who) for who in ("unibus", "plain"))
            yield Target(f"{name}, their idle CPU: unibus / plain client", cpu / plain, 1.5)


def _cpu(results: Results) -> Iterator[Target]:
    for broker, cases in CPU_RATIOS.items():
        for case, limits in cases.items():
            for other, limit in zip(("tuned", "plain"), limits, strict=True):
                ratio = results.ratio((broker, other, case), (broker, "unibus", case))
                what = f"{NAMES[broker]} {case}, CPU: {LABELS[other]} / unibus"
                yield Target(what, ratio, limit, True)
    yield Target(
        "Core on memory://, CPU: unibus / tuned FastStream consuming from NATS",
        results.ratio(("memory", "unibus", "core"), ("nats", "tuned", "consume")),
        0.25,
    )


def _waiting(results: Results) -> Iterator[Target]:
    for broker in BROKERS:
        for case, what, limit in (
            ("serial", "one awaited publish", 1.6),
            *((f"latency {name}", f"latency at {rate:,}/s", 1.2) for name, rate in RATES.items()),
        ):
            ratio = results.ratio((broker, "unibus", case), (broker, "plain", case), "p50_ms")
            what = f"{NAMES[broker]} {what}, p50: unibus / plain client"
            yield Target(what, ratio, limit)


def added_by_tracing(results: Results, broker: str, contender: str) -> float:
    """CPU for a publish and its handling together."""
    return sum(
        results.median(broker, contender, f"traced {case}")
        - results.median(broker, contender, case)
        for case in ("publish", "consume")
    )


def _tracing(results: Results) -> Iterator[Target]:
    for broker in BROKERS:
        ours, theirs = (added_by_tracing(results, broker, c) for c in ("unibus", "tuned"))
        what = f"{NAMES[broker]} tracing, added CPU: unibus / FastStream"
        yield Target(what, ours / max(theirs, 0.01), 1)


def _growth(results: Results) -> Iterator[Target]:
    for broker in SCALED:
        for what, field, label in (
            ("backlog", "cpu_us", "the backlog, CPU per message"),
            ("backlog", "peak_mb", "the backlog, peak memory"),
            ("groups", "cpu_us", "the groups, CPU per message"),
            ("parked", "cpu_us", "the parked messages, CPU per message"),
        ):
            grown, base = ((broker, "unibus", f"scale {case}") for case in (what, "base"))
            ratio = results.ratio(grown, base, field)
            label = f"{NAMES[broker]} with ten times {label}: after / before"
            yield Target(label, ratio, SAME)


def _counts(results: Results) -> Iterator[Target]:
    for row in results.select("sqs", "unibus", "requests"):
        per_message = sum(row["loaded"].values()) / row["messages"]
        yield Target("SQS/SNS (emulator), requests per message under load", per_message, 0.35)
        others = sum(count for name, count in row["idle"].items() if name != "ReceiveMessage")
        # The shared state is written at most every 24 s, with one send and one delete.
        allowed = 2 * math.ceil(row["idle_seconds"] / 24)
        yield Target("SQS/SNS (emulator), idle requests other than long polls", others, allowed)
    for row in results.select("none", "unibus", "import"):
        yield Target("Broker clients and CLI libraries in `import unibus`", len(row["loaded"]), 0)
