"""stats, top, tail, replay, delete and doctor."""

import contextlib
import io
import json
import socket
import sqlite3
import subprocess
import sys

import pytest
from rich.console import Console

from support.waiting import until_sync
from unibus import AccessDenied, Bus, Stats
from unibus._admin.trend import Trend
from unibus.cli.groups.counts import _screen
from unibus_sqlite.transport import SqliteTransport

GROUP = "orders", "billing"
APP = """
    from unibus import Bus, Topic
    bus = Bus()
    for group in ("billing", "audit"):
        bus.subscribe(Topic("orders"), group=group)(lambda order: None)
"""


@pytest.fixture
def rows(folder):
    def rows(table):
        with contextlib.closing(sqlite3.connect(folder / "bus.db")) as db:
            return db.execute(f"select count(*) from unibus_{table}").fetchone()[0]

    return rows


def test_stats_counts_a_group(unibus, billing):
    unibus("publish", "orders", "1")
    (record,) = unibus("stats", *GROUP, "--json").records
    assert record.pop("oldest_age") > 0 and record.pop("near_retention") is False
    counts = {"ready": 1, "in_flight": 0, "delayed": 0, "dead": 0, "keys_aside": 0}
    assert record == {"topic": "orders", "group": "billing", **counts, "paused": False}
    result = unibus("stats", *GROUP)
    assert (result.out.splitlines()[1].split()[:-1], result.err) == ([*GROUP, *"1000"], "")
    assert unibus("stats", "orders", "--json").records[0]["group"] == "billing"


def test_stats_of_an_application_declares_nothing_and_names_what_is_missing(
    unibus, billing, write, rows
):
    write("app.py", APP)
    result = unibus("stats", "--app", "app:bus")
    assert "billing" in result.out and "orders/audit" in result.error
    assert rows("groups") == 1


@pytest.mark.parametrize(
    ("age", "shown", "near"), [(None, "-", None), (7200, "2h", False), (6 * 86_400, "6d", True)]
)
@pytest.mark.parametrize("command", ["stats", "top -n 1"])
def test_the_oldest_age_is_shown_and_flagged_near_the_retention(
    unibus, billing, monkeypatch, command, age, shown, near
):
    async def stats(*_):
        return Stats(1, 0, 0, 0, oldest_age=age)

    monkeypatch.setattr(SqliteTransport, "stats", stats)
    (record,) = unibus(*command.split(), *GROUP, "--json").records
    assert (record["oldest_age"], record["near_retention"]) == (age, near)
    result = unibus(*command.split(), *GROUP)
    row = next(line for line in result.out.splitlines() if "billing" in line)
    assert row.split("billing")[1].split()[4] == shown and result.status == 0
    assert ("keeps messages for 7d" in result.out + result.err) == bool(near)


def test_rates_come_from_the_change_in_counts():
    trend = Trend()
    trend.add(0, Stats(100, 10, 10, 0), published=0)
    assert (trend.backlog, trend.backlog_rate, trend.empty_in) == (120, None, None)
    trend.add(2, Stats(90, 10, 0, 4), published=50)
    assert (trend.backlog_rate, trend.dead_rate, trend.empty_in) == (-10, 2, 10)
    assert (trend.in_rate, trend.out_rate) == (25, 35)


def test_no_rate_is_made_up_from_unknown_counts_or_across_a_gap():
    trend = Trend()
    trend.add(0, Stats(ready=0))
    trend.add(1, Stats(ready=7))
    assert trend.backlog_rate == 7
    assert (trend.dead_rate, trend.in_rate, trend.out_rate, trend.empty_in) == (None,) * 4
    trend.fail(2, "down")
    trend.add(3, Stats(ready=7))
    assert (trend.backlog_rate, trend.error, trend.sparkline(10)) == (None, None, "▁█ █")


@pytest.mark.parametrize("width", [60, 80, 160])
def test_the_screen_fits_keeps_numbers_whole_and_prints_errors_as_text(width):
    well, failing = Trend(), Trend()
    well.add(0, Stats(ready=1_234_567))
    failing.fail(0, "[red]\x1b[2J")
    trends = {("video.approved", "encoder"): well, ("video.approved", "feeds"): failing}
    console = Console(file=io.StringIO(), width=width)
    console.print(_screen(Bus(), trends, False, width))
    text = console.file.getvalue()
    assert "1,234,567" in text and "[red]\\x1b[2J" in text and "…" not in text


def test_top_follows_a_growing_backlog_and_leaves_nothing(unibus, billing, spawn, rows):
    top = spawn("top", *GROUP, "--json", "--flow", "--interval", "0.1")
    top.says('"backlog": 0')
    unibus("publish", "orders", "1")
    top.says('"backlog": 1')

    def rose(rate):
        return any(json.loads(line)[rate] for line in top.out.split("\n")[:-1])

    until_sync(lambda: rose("backlog_rate") and rose("in_rate"))
    assert (top.stop(), rows("groups")) == (0, 1)


def test_top_stops_after_its_count_and_refuses_a_wrong_name(unibus, billing):
    assert unibus("top", *GROUP, "-n", 2, "--interval", "10ms").out.count("orders/billing") == 2
    assert "odrers" in unibus("top", "odrers", "billing").error


def test_tail_prints_safely_steals_nothing_and_leaves_nothing(unibus, billing, spawn, rows):
    tail = spawn("tail", "orders")
    tail.says("Listening")
    unibus("publish", "orders", '"\x9b[red]"', "--key", "\x1b[2J", "--header", "h=a\nb")
    tail.says('key=\\x1b[2J  h=a\\nb  "\\x9b[red]"\n')
    assert (tail.stop(), rows("groups"), len(billing.take())) == (0, 1, 1)


def test_tail_ends_quietly_when_its_reader_has_gone(unibus, billing, rows):
    command = [sys.executable, "-m", "unibus", "tail", "orders", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as tail:
        try:
            assert b"Listening" in tail.stderr.readline()
            tail.stdout.close()
            unibus("publish", "orders", "1")
            tail.wait(60)
        finally:
            tail.kill()
        assert (tail.stderr.read(), rows("groups")) == (b"", 1)


def test_tail_does_not_create_a_misspelt_topic(unibus, rows):
    assert "odrers" in unibus("tail", "odrers").error
    assert rows("topics") == 0


@pytest.mark.parametrize("start", ["earliest", "2h", "2001-02-03T04:05+01:00"])
def test_replay_gives_a_group_its_messages_again(unibus, billing, start):
    unibus("publish", "orders", "1", "--id", "a")
    assert [message.id for message in billing.take()] == ["a"]
    assert unibus("replay", *GROUP, "--from", "1ms").status == 0
    assert billing.take() == []
    assert unibus("replay", *GROUP, "--from", start).status == 0
    assert [message.id for message in billing.take()] == ["a"]


@pytest.mark.parametrize(
    ("start", "cause"),
    [("2001-02-03", "time zone"), ("2999-01-01T00:00Z", "future"), ("01/02/2024", "such as")],
)
def test_replay_guesses_no_time(unibus, start, cause):
    assert cause in unibus("replay", *GROUP, "--from", start).error


def test_delete_asks_first_and_removes_a_group_or_a_topic(unibus, write, rows, terminal):
    write("app.py", APP)
    unibus("declare", "app:bus")
    assert "--yes" in unibus("delete", *GROUP).error
    terminal("n")
    assert (unibus("delete", *GROUP).status, rows("groups")) == (1, 2)
    terminal("y")
    assert (unibus("delete", *GROUP).status, rows("groups")) == (0, 1)
    assert "billing" in unibus("delete", *GROUP, "--yes").error
    assert (unibus("delete", "orders", "--yes").status, rows("groups"), rows("topics")) == (0, 0, 0)


def failures(result):
    assert result.status == 1
    checks = map(json.loads, result.out.splitlines())
    return {c["check"]: f"{c['detail']} {c['fix']}" for c in checks if c["status"] == "failed"}


def test_doctor_makes_a_round_trip_and_cleans_up(unibus, rows):
    result = unibus("doctor", "--json")
    assert [check["check"] for check in result.records if check["status"] == "ok"] == [
        *("settings", "connection", "declare", "publish", "receive", "retry"),
        *("dead letters", "redrive", "stats", "clean up"),
    ]
    assert (result.err, rows("topics"), rows("groups")) == ("", 0, 0)


def test_doctor_names_a_missing_right_and_still_cleans_up(unibus, rows, monkeypatch):
    async def deny(*_):
        raise AccessDenied("no reading")

    monkeypatch.setattr(SqliteTransport, "receiver", deny)
    assert list(failures(unibus("doctor", "--json"))) == ["receive"]
    assert rows("topics") == 0


def test_doctor_says_how_to_mend_settings_and_connections(unibus, monkeypatch):
    assert "UNIBUS_" in failures(unibus("doctor", "--json", "--url", "nat://x"))["settings"]
    monkeypatch.setenv("UNIBUS_CONNECT_TIMEOUT", "0.3")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"nats://me:secret@127.0.0.1:{closed.getsockname()[1]}"
        result = unibus("doctor", "--json", "--url", url)
    assert "JetStream" in failures(result)["connection"]
    assert "secret" not in result.out + result.err


@pytest.mark.parametrize("provision", ["true", "false"])
def test_doctor_passes_on_warnings_without_failing(unibus, write, monkeypatch, provision):
    async def advise(self, target):
        self.config.notices.warn(None, "disk", "The disk is filling.")
        if target.name == "audit":
            raise AccessDenied("No looking.")
        return [f"Mind {target.name}."]

    write("app.py", APP)
    unibus("declare", "app:bus")
    monkeypatch.setenv("UNIBUS_PROVISION", provision)
    monkeypatch.setattr(SqliteTransport, "advise", advise)
    monkeypatch.setattr(SqliteTransport, "lacks", {"replay": "It is too old."})
    checks = unibus("doctor", "--app", "app:bus", "--json").records
    assert [(c["check"], c["detail"]) for c in checks if c["status"] == "warning"] == [
        ("server", "It lacks replay. It is too old."),
        ("advice", "orders: Mind orders."),
        ("advice", "orders/billing: Mind billing."),
        ("advice", "orders/audit: Cannot ask the broker for advice. No looking."),
        ("health", "connection: The disk is filling."),
    ]


def test_a_plan_in_json_has_each_resource_with_its_settings(unibus, write):
    write("app.py", APP)
    plan = unibus("declare", "app:bus", "--plan", "--json", "--url", "amqp://127.0.0.1").records
    assert {tuple(row) for row in plan} == {
        ("topic", "group", "kind", "name", "purpose", "settings")
    }
    assert all(row["settings"] for row in plan)


@pytest.mark.parametrize("source", [["1"], ["--file", "one.jsonl"]])
def test_a_publish_to_a_new_name_says_once_that_it_has_no_group(unibus, write, caplog, source):
    write("one.jsonl", "1")
    result = unibus("publish", "odrers", *source)
    assert result.status == 0 and not result.err
    assert ["never had a group" in record.getMessage() for record in caplog.records] == [True]


def test_doctor_only_looks_when_provisioning_is_off(unibus, billing, write, rows, monkeypatch):
    write("app.py", APP)
    monkeypatch.setenv("UNIBUS_PROVISION", "false")
    result = unibus("doctor", "--app", "app:bus", "--json")
    assert list(failures(result)) == ["group"]
    assert "orders/audit" in failures(result)["group"] and "unibus declare" in result.out
    assert (rows("topics"), rows("groups")) == (1, 1)
    unibus("declare", "app:bus")
    assert unibus("doctor", "--app", "app:bus", "--json").records[-1]["status"] == "skipped"
    write("app.py", APP.replace('"orders"', '"orders", ordered=True'))
    assert "ordered=True" in failures(unibus("doctor", "--app", "app:bus", "--json"))["topic"]
