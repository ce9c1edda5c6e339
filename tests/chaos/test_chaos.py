"""The chaos suite: its checker, proof that it can fail, and a short run on each backend."""

import ast
import itertools
import json
import os
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import localbrokers
from chaos import checker, faults
from chaos.history import Reader, Writer
from chaos.sites import BACKENDS


class History:
    """Events one second apart. Ids are a key and a digit on the ordered topic, else plain."""

    def __init__(self, published="", outcome="confirmed"):
        self.events, self._runs = [], itertools.count()
        self.publish(published, outcome)

    @property
    def now(self):
        return len(self.events)

    def add(self, kind, by="stage", /, **fields):
        self.events.append({"e": kind, "t": self.now, "by": by, **fields})

    def publish(self, ids, outcome="confirmed"):
        for id in ids.split():
            keys = [id[0]] if id[1:].isdigit() else None
            self.add("send", "p", topic="ordered" if keys else "plain", ids=[id], keys=keys)
            if outcome:
                self.add(outcome, "p", ids=[id])

    def start(self, id, by="w1", attempt=1):
        run = next(self._runs)
        self.add("start", by, run=run, id=id, attempt=attempt)
        return lambda outcome="ok", **more: self.add("end", by, run=run, outcome=outcome, **more)

    def handle(self, ids, by="w1", outcome="ok"):
        for id in ids.split():
            self.start(id, by)(outcome)

    def fault(self, began, **fields):
        self.add("fault", kind="test", began=began, **fields)

    def check(self):
        return checker.check(self.events)


def test_a_clean_history_has_no_violation_and_no_duplicate():
    history = History("a1 b1 a2 plain")
    history.handle("b1 plain a1 a2")
    verdict = history.check()
    assert (verdict.violations, verdict.duplicates) == ({}, 0)
    assert verdict.outcomes == {"confirmed": 4}


@pytest.mark.parametrize("outcome", [None, "lost", "retry", "dead"])
def test_a_message_is_lost_unless_it_succeeded_or_is_in_the_dead_letters(outcome):
    history = History("first unseen")
    end = history.start("first")
    if outcome:
        end(outcome)
    assert [text.split()[0] for text in history.check().lost] == ["first", "unseen"]


def test_a_dead_letter_is_not_lost_and_frees_its_key():
    history = History("a1 a2 a3")
    history.handle("a1", outcome="dead")
    history.start("a2")
    history.handle("a3", by="w2")
    history.add("buried", id="a1")
    history.add("buried", id="a2")
    verdict = history.check()
    assert (verdict.violations, verdict.dead_letters, verdict.blamed) == ({}, 2, 1)


@pytest.mark.parametrize(
    ("before", "how", "after", "violations"),
    [
        ("", "redrive", "a1 a2", []),
        ("", "purge", "a2", []),
        ("", "redrive", "a2 a1 a2", ["out_of_order"]),
        ("a1", "mend", "a2", ["unheld"]),
        ("a2", "purge", "", ["out_of_order", "unheld"]),
    ],
)
def test_a_key_that_is_held_waits_for_the_operator(before, how, after, violations):
    history = History("a1 a2")
    history.handle("a1", outcome="held")
    history.add("holding", id="a1")
    history.handle(before)
    history.add("releasing", id="a1", how=how)
    if how == "purge":
        history.add("buried", id="a1")
    history.handle(after)
    verdict = history.check()
    assert (list(verdict.violations), verdict.blamed) == (violations, 0)


@pytest.mark.parametrize(
    ("wait", "attempt", "killed_after", "allowed"),
    [(4, 2, 3, True), (9, 2, 3, False), (4, 1, 3, False), (9, 1, 1, True)],
)
def test_a_long_retry_keeps_its_wait_and_attempt_once_stored(wait, attempt, killed_after, allowed):
    history = History("a1 before after")
    history.start("a1")("retry", wait=wait)
    began = history.now - 1 + killed_after
    history.handle("before")
    history.fault(began, kills="w1")
    history.start("a1", "w2", attempt)()
    assert (not history.check().early) == allowed


@pytest.mark.parametrize("outcome", ["unknown", None])
def test_an_unconfirmed_message_may_come_at_any_time_or_never(outcome):
    history = History("a1 a2", outcome)
    history.publish("a3 a4")
    history.handle("a3 a4 a1")
    assert history.check().violations == {}


def test_a_refused_or_unsent_message_must_not_arrive():
    history = History("refused", "refused")
    history.handle("refused invented")
    assert len(history.check().phantoms) == 2


@pytest.mark.parametrize(
    ("handled", "in_order", "duplicates"),
    [
        ("a1 a2 a3 a4", True, 0),
        ("a1 a1 a2 a3 a4 a4", True, 2),
        ("a1 a2 a3 a2 a3 a4", True, 2),
        ("a1 a2 a3 a4 a2 a1 a2 a3 a4", True, 5),
        ("a1 a3 a2 a4", False, 0),
        ("a2 a1 a2 a3 a4", False, 1),
        ("a1 a2 a3 a1 a4", False, 1),
        ("a1 a2 a3 a4 a2 a4 a3", False, 3),
        ("a1 a2 a3 a4 a3", False, 1),
    ],
)
def test_only_a_whole_suffix_may_repeat_and_only_in_order(handled, in_order, duplicates):
    history = History("a1 a2 a3 a4")
    history.handle(handled)
    verdict = history.check()
    assert (not verdict.out_of_order, verdict.duplicates) == (in_order, duplicates)


@pytest.mark.parametrize("outcome", ["retry", "lost"])
def test_an_unfinished_message_must_not_be_overtaken_even_in_a_fault(outcome):
    history = History("a1 a2")
    history.handle("a1", outcome=outcome)
    history.handle("a2 a1 a2", by="w2")
    history.fault(began=0, severs="*")
    assert history.check().out_of_order == ["a2 began in w2 before a1 was settled"]


@pytest.mark.parametrize(
    ("second", "outcome", "severs", "allowed"),
    [
        ("w2", "ok", None, False),
        ("w2", "ok", "w3", False),
        ("w2", "ok", "w1", True),
        ("w2", "ok", "*", True),
        ("w2", "lost", None, True),
        ("w1", "lost", "*", False),
    ],
)
def test_a_key_runs_twice_at_once_only_after_a_lost_lease(second, outcome, severs, allowed):
    history = History("a1")
    end = history.start("a1")
    began = history.now
    history.handle("a1", by=second)
    history.fault(began, severs=severs)
    end(outcome)
    verdict = history.check()
    assert (len(verdict.overlaps), verdict.excused_overlaps) == ((0, 1) if allowed else (1, 0))


def test_a_fault_that_is_over_excuses_no_overlap():
    history = History("a1")
    history.fault(began=0, severs="*")
    end = history.start("a1")
    history.handle("a1", by="w2")
    end()
    assert history.check().overlaps == ["a1 in w2 ran beside a1 in w1"]


def test_a_thawed_worker_may_finish_a_message_that_was_taken_from_it():
    history = History("a1 a2 a3")
    began = history.now
    history.handle("a1 a2 a3", by="w2")
    history.handle("a1")
    assert history.check().out_of_order
    history.fault(began, severs="w1")
    assert not history.check().out_of_order


def test_resuming_takes_until_every_topic_flows_and_may_count_from_a_rebalance():
    history = History("a1 a2 before after")
    history.handle("a1 before")
    ready = history.now
    history.fault(began=ready, ready=ready)
    history.handle("after")
    history.add("rebalanced", topic="ordered", at=history.now)
    history.handle("a2")
    verdict = history.check()
    assert (verdict.resume, verdict.resume_after_rebalance) == ([4], [1])
    assert verdict.violations == {}


def test_a_failover_ends_with_a_message_published_after_the_leader_died():
    history = History("before buffered")
    history.handle("before")
    killed = history.now
    history.fault(began=killed, leader_lost=killed)
    history.handle("buffered")
    history.publish("fresh")
    history.handle("fresh")
    assert history.check().failover == [5]


def test_a_fault_must_meet_traffic_and_be_followed_by_some():
    history = History("only")
    history.fault(began=history.now)
    history.handle("only")
    history.publish("unconfirmed", "unknown")
    assert history.check().stalls == ["test at 2.000 met no traffic"]
    history.fault(began=history.now)
    assert "never resumed" in history.check().stalls[-1]


def test_the_checker_imports_only_the_standard_library():
    nodes = list(ast.walk(ast.parse(Path(checker.__file__).read_text())))
    imported = {n.module for n in nodes if isinstance(n, ast.ImportFrom)}
    imported |= {alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names}
    assert imported
    assert imported <= sys.stdlib_module_names


def test_a_history_is_read_once_and_a_half_written_line_waits(tmp_path):
    reader, writer = Reader(tmp_path), Writer(tmp_path, "w1")
    writer.write("ready")
    writer.close()
    with (tmp_path / "w1.jsonl").open("ab", buffering=0) as file:
        file.write(b'{"e":"trapped",')
        assert [(event["e"], event["by"]) for event in reader.news()] == [("ready", "w1")]
        file.write(b'"t":0}\n')
    assert [event["e"] for event in reader.news()] == ["trapped"]


def test_a_seed_fixes_the_faults_and_every_kind_occurs():
    site = SimpleNamespace(backend="nats", nodes=1, proxies=[object()])
    plans = [faults.plan(site, 50, random.Random(seed)) for seed in (1, 1, 2)]
    assert plans[0] == plans[1] != plans[2]
    assert set(plans[0]) == {name for name, f in faults.FAULTS.items() if f.applies(site)}


@pytest.fixture
def chaos(tmp_path):
    """Runs the command, and gives its exit status, its one result, and what it printed."""

    def run(arguments):
        report = tmp_path / "report.json"
        paths = [Path(localbrokers.__file__).parents[1], Path(__file__).parents[1]]
        path = os.pathsep.join(map(str, [*paths, *filter(None, [os.environ.get("PYTHONPATH")])]))
        done = subprocess.run(
            [sys.executable, "-m", "chaos", *arguments.split(), "--json", report],
            env=os.environ | {"PYTHONPATH": path},
            capture_output=True,
            text=True,
        )
        assert report.exists(), done.stderr
        (result,) = json.loads(report.read_text())["runs"]
        return done.returncode, result, done.stdout + done.stderr

    return run


@pytest.mark.slow
def test_an_adapter_that_acknowledges_early_is_caught(chaos, tmp_path):
    status, result, output = chaos(
        "sqlite --defect acknowledge-early --messages 100 --rate 200 --faults 3 "
        f"--only kill-before-copy --patience 20 --folder {tmp_path}"
    )
    assert (status, "FAILED" in output) == (1, True)
    assert result["Lost"] > 0, output


@pytest.mark.slow
def test_an_adapter_that_reorders_is_caught(chaos, tmp_path):
    status, result, output = chaos(
        f"sqlite --defect reorder --messages 500 --rate 300 --faults 0 --folder {tmp_path}"
    )
    assert (status, result["Lost"]) == (1, 0), output
    assert result["Out of order"] > 0, output


@pytest.mark.slow
@pytest.mark.backends(*BACKENDS)
@pytest.mark.usefixtures("url")  # Says what to install. The run harms a broker of its own.
def test_a_short_run_of_faults_loses_and_reorders_nothing(backend, chaos):
    kinds = "kill-worker kill-after-copy join-and-leave freeze-worker " + {
        "sqlite": "term-after-copy lock-database kill-everything",
        "sqs": "cut-connections fail-entries duplicate reorder",
    }.get(backend, "cut-connections freeze-broker restart-broker")
    # As in the full run. The emulator answers one request at a time, and renewals wait their turn.
    count, (rate, lease) = len(kinds.split()), (6, 4) if backend == "sqs" else (150, 2)
    status, result, output = chaos(
        f"{backend} --messages {rate * 5} --rate {rate} --lease {lease} --faults {count} "
        f"--only {kinds}"
    )
    assert status == 0, output
    assert result["details"]["faults"] == dict.fromkeys(kinds.split(), 1)
    assert result["Confirmed"] >= rate * 5
    assert min(result["Retries"], result["Dead letters"]) > 0


@pytest.mark.slow
@pytest.mark.backends("sqlite", "kafka")
@pytest.mark.usefixtures("url")
def test_the_memory_scenario_measures_both_backlogs_and_a_second_worker(backend, chaos):
    status, result, output = chaos(f"{backend} --scenario memory --backlogs 4000 20000")
    assert status == 0, output
    assert result["Large: peak MiB"] > 0
    assert result["Large: second worker handled"] > 0


@pytest.mark.slow
def test_a_first_day_loses_nothing_whatever_starts_first(chaos):
    status, result, output = chaos("sqlite --scenario first-day")
    assert status == 0, output
    assert result["Confirmed"] > 0


@pytest.mark.slow
@pytest.mark.backends("rabbitmq")
@pytest.mark.usefixtures("url")
def test_a_deploy_skips_nothing_through_kills_and_an_alarm(backend, chaos):
    status, result, output = chaos(f"{backend} --scenario deploy --outages 21")
    assert status == 0, output
    assert min(result["Wanted"], result["Rate in the alarm"]) > 0
