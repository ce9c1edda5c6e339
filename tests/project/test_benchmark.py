"""The benchmark's scenarios at a small size, and how separate runs share one report."""

import argparse
import importlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SETTING = {"arguments": [], "machine": "A machine", "python": "3", "loop": "asyncio", "load": 0}


@pytest.fixture
def report(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("benchmarks.report")


def scenarios(report, *rows):
    rows = [{"broker": "kafka", "contender": "unibus"} | row for row in rows]
    return report.empty() | {"scenarios": [SETTING | {"seconds": 1, "rows": rows}]}


def test_scenarios_run_and_are_reported(report):
    only = ["keys", "stalls", "delays", "buffers"]
    options = argparse.Namespace(backends=["sqlite"], only=only, size=0.01, loop="asyncio")
    *_, run = importlib.import_module("benchmarks.scenario_runs").measure(options, SETTING)
    assert [row for row in run["rows"] if "error" in row] == []
    sections = report.sections(report.empty() | {"scenarios": [run]})
    assert "| Keys stalled by 20 failing keys | 0 of 10 |" in sections["scenarios"]
    assert "Wait behind delayed messages" in sections["scenarios"]
    # Ten keys cannot meet it.
    assert re.search(
        r"handlers at once \| ≥ 200 \| \d+ \| \*\*missed", sections["scenario_targets"]
    )


def test_a_failed_scenario_misses_its_target(report):
    sections = report.sections(scenarios(report, {"case": "long-job", "error": "It broke."}))
    assert "starts of a long job | ≤ 1 | failed | **missed** |" in sections["scenario_targets"]
    assert "It broke." in sections["scenario_setting"]


def test_a_run_replaces_only_what_it_measured(report):
    stored = report.load(ROOT / "benchmarks" / "results.json") | {"scenarios": []}
    first = scenarios(report, {"case": "keys", "n": 1}, {"case": "stalls", "n": 1})
    both = report.merged(report.merged(stored, first), scenarios(report, {"case": "keys", "n": 2}))
    assert both["rows"] == stored["rows"] != []
    compared = report.merged(both, report.empty() | {"setting": SETTING})
    assert compared["rows"] == []
    assert {r["case"]: r["n"] for r in report.scenario_rows(compared)} == {"stalls": 1, "keys": 2}


def test_the_page_asks_only_for_sections_that_the_stored_results_give(report):
    page = (ROOT / "docs" / "performance.md").read_text()
    sections = report.sections(report.load(ROOT / "benchmarks" / "results.json"))
    assert set(re.findall(r"<!-- generated: (\w+) -->", page)) <= {*sections, "chart"}
