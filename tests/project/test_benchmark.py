"""The benchmark's cases at a small size, and how separate runs share one report."""

import argparse
import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STORED = ROOT / "benchmarks" / "results.json"
SETTING = {"arguments": [], "machine": "A machine", "python": "3", "loop": "asyncio", "load": 0}


@pytest.fixture
def report(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("benchmarks.report")


def run(part, *rows):
    rows = [{"broker": "kafka", "contender": "unibus"} | row for row in rows]
    return SETTING | {"part": part, "seconds": 1, "problems": [], "rows": rows}


def measured(report, part, backend, *only):
    options = argparse.Namespace(backends=[backend], only=only, size=0.01, loop="asyncio")
    vars(options).update(rounds=1, payloads=None, profile=False)
    runs = [run(part, *importlib.import_module("benchmarks.scenario_runs").measure(part, options))]
    assert report.problems(runs) == []
    return report.sections(runs)


def test_scenarios_run_and_are_reported(report):
    sections = measured(report, "scenarios", "sqlite", "keys", "stalls", "delays", "buffers")
    assert "| Keys stalled by 20 failing keys | 0 of 10 |" in sections["scenarios"]
    assert "Wait behind delayed messages" in sections["scenarios"]
    # Ten keys cannot meet it.
    assert re.search(r"handlers at once \| ≥ 200 \| \d+ \| \*\*missed", sections["missed"])


def test_a_feature_is_measured_on_both_inputs_and_judged(report, monkeypatch, tmp_path):
    monkeypatch.setenv("UNIBUS_TEST_NATS_URL", f"sqlite:///{tmp_path}/bus.db")
    sections = measured(report, "features", "nats", "dependency")
    cell = r"[\d,]+ µs, [\d.]+ times"
    assert re.search(rf"an async handler \| {cell} \| 2.5 \| {cell} \|", sections["features"])
    assert "plain dependency, CPU against an async handler | ≤ 2.5 |" in sections["targets"]


def test_features_and_the_bill_are_judged_by_their_medians_and_counts(report):
    pairs = [[30, 10], [10, 10], [25, 10]]
    rows = [{"case": c, "small": pairs, "large": pairs} for c in ("kafka-batches", "kafka-single")]
    sections = report.sections([run("features", *rows, {"case": "bill", "taken": 11})])
    assert "on Kafka, CPU against confluent-kafka | ≤ 3 | 2.50 | met |" in sections["targets"]
    assert "on Kafka, CPU against confluent-kafka | ≤ 2 | 2.50 | **missed" in sections["missed"]
    assert "partitions of a new group | ≤ 3 | 11 | **missed" in sections["missed"]


@pytest.mark.parametrize(("part", "case"), [("scenarios", "long-job"), ("features", "retry")])
def test_a_failed_case_misses_its_target(report, part, case):
    sections = report.sections([run(part, {"case": case, "error": "It broke."})])
    assert "| failed | **missed** |" in sections["missed"]
    assert "It broke." in sections["setting"]


def test_a_run_replaces_only_what_it_measured(report):
    def kept(part):
        old = [{"case": "keys"}, {"case": "stalls"}, {"case": "keys", "broker": "nats"}]
        runs = [run("growth", old[0]), run(part, *old)]
        runs = report.merged(runs, [run(part, {"case": "keys", "new": True})])
        return [[(row["broker"], row["case"]) for row in r["rows"]] for r in runs]

    kafka, nats = ("kafka", "keys"), ("nats", "keys")
    assert kept("scenarios") == [[kafka], [("kafka", "stalls"), nats], [kafka]]
    # A broker's comparison goes whole, since its rows are divided by each other.
    assert kept("comparison") == [[kafka], [nats], [kafka]]


def test_headlines_lose_a_quarter_and_are_rounded_down(report):
    rows = [
        {"contender": contender, "case": case, "round": 0, "lap": 0, "cpu_us": cpu, "rate": 1}
        for contender, cpu in (("unibus", 10), ("tuned", 29))
        for case in ("consume", "publish")
    ]
    assert "| Kafka | 2.1 and 2.1 |" in report.sections([run("comparison", *rows)])["headlines"]


def test_the_pages_show_the_stored_results(report):
    for name in report.PAGES:
        page = (ROOT / name).read_text()
        assert "<!-- generated" in page
        assert report.filled(page, report.load(STORED)) == page
