import base64
import json
import time
from datetime import datetime

import pytest

from unibus import Outgoing
from unibus.cli import output

GROUP = "orders", "billing"
HOSTILE = "\x1b[2J\x9b31m\x07\x7f\u202e\r[bold red]x[/]\nforged"


@pytest.fixture
def dead(billing):
    billing.bury(
        [
            (Outgoing({"n": 1}, id="a", key="k", headers={"h": "v"}), "HTTP 503 for order 17"),
            (Outgoing({"n": 2}, id="b"), "HTTP 503 for order 4f2c-99"),
            (Outgoing(bytes(range(256)), id="c"), "card declined"),
        ]
    )
    return billing


@pytest.fixture
def left(unibus):
    def left(*options):
        return sorted(r["id"] for r in unibus("dlq", "list", *GROUP, "--json", *options).records)

    return left


def test_a_listing_has_the_fields_of_a_dead_letter_and_takes_none_away(unibus, dead, left):
    entry = next(r for r in unibus("dlq", "list", *GROUP, "--json").records if r["id"] == "a")
    assert datetime.fromisoformat(entry["failed_at"]).tzinfo and entry["entry_id"]
    assert (entry["key"], entry["body"], entry["headers"]) == ("k", '{"n":1}', {"h": "v"})
    assert (entry["error"], entry["attempts"]) == ("Reject: HTTP 503 for order 17", 1)
    assert "Traceback" in entry["traceback"]
    assert len(unibus("dlq", "list", *GROUP).out.splitlines()) == 4
    assert left() == ["a", "b", "c"]


def test_a_listing_says_when_it_is_cut_short(unibus, dead):
    result = unibus("dlq", "list", *GROUP, "--limit", 2, "--json")
    assert len(result.records) == 2 and "more than these 2" in result.err


def test_show_prints_one_in_full_by_either_id(unibus, dead):
    (entry,) = unibus("dlq", "show", *GROUP, "a", "--json").records
    out = unibus("dlq", "show", *GROUP, entry["entry_id"]).out
    assert all(text in out for text in ("h: v", '{"n":1}', "Traceback")) and "declined" not in out
    assert "'nope'" in unibus("dlq", "show", *GROUP, "nope").error


def test_filters_pick_by_error_and_age(dead, left):
    assert left("--error", "http 503") == ["a", "b"]
    assert left("--error", "503*17") == ["a"]
    assert left("--error", "50") == []
    assert left("--older-than", "1h") == []
    assert left("--newer-than", "1h", "--older-than", "0", "--error", "card") == ["c"]
    assert left("--newer-than", "1ms") == []


def test_a_cause_gathers_errors_that_differ_in_ids_and_works_as_a_filter(unibus, dead, left):
    causes = unibus("dlq", "list", *GROUP, "--by-cause", "--json").records
    assert [(cause["cause"], cause["count"]) for cause in causes] == [
        ("Reject: HTTP 503 for order *", 2),
        ("Reject: card declined", 1),
    ]
    assert left("--error", causes[0]["cause"]) == ["a", "b"]


def test_an_export_keeps_binary_bodies_and_never_overwrites_another(unibus, dead, folder):
    assert unibus("dlq", "export", *GROUP, "--output", "dead.jsonl").status == 0
    text = (folder / "dead.jsonl").read_text()
    entries = {entry["id"]: entry for entry in map(json.loads, text.splitlines())}
    assert (entries["a"]["body_encoding"], entries["c"]["body_encoding"]) == ("utf-8", "base64")
    assert base64.b64decode(entries["c"]["body"]) == bytes(range(256))
    assert unibus("dlq", "export", *GROUP).out == text
    assert "exists" in unibus("dlq", "export", *GROUP, "--output", "dead.jsonl").error
    assert (folder / "dead.jsonl").read_text() == text


def test_a_failed_export_leaves_no_file(unibus, dead, folder):
    assert "nobody" in unibus("dlq", "export", "orders", "nobody", "-o", "dead.jsonl").error
    assert not (folder / "dead.jsonl").exists()


@pytest.mark.parametrize("command", ["redrive", "purge"])
def test_a_dry_run_counts_and_changes_nothing(unibus, dead, left, command):
    result = unibus("dlq", command, *GROUP, "--error", "503", "--dry-run")
    assert f"Would {command} 2 dead letters" in result.out
    assert (left(), dead.take()) == (["a", "b", "c"], [])


def test_a_redrive_sends_what_was_picked(unibus, dead, left):
    assert unibus("dlq", "redrive", *GROUP, "a", "c", "--error", "503", "--json").records == [
        {"topic": "orders", "group": "billing", "count": 1, "dry_run": False}
    ]
    assert ([message.id for message in dead.take()], left()) == (["a"], ["b", "c"])
    assert "'a'" in unibus("dlq", "redrive", *GROUP, "a").error


def test_a_redrive_is_no_faster_than_its_rate(unibus, dead, left):
    began = time.monotonic()
    assert unibus("dlq", "redrive", *GROUP, "--rate", 4).status == 0
    assert time.monotonic() - began >= 0.5
    assert left() == []


def test_a_purge_without_a_terminal_needs_yes(unibus, dead, left):
    assert "--yes" in unibus("dlq", "purge", *GROUP).error
    assert "empty" in unibus("dlq", "purge", *GROUP, "--yes", "--error", "").error
    assert "Purged 1 dead letter " in unibus("dlq", "purge", *GROUP, "b", "--yes").out
    assert left() == ["a", "c"]


@pytest.mark.parametrize(
    ("answer", "kept"), [("y", []), ("n", ["a", "b", "c"]), ("", ["a", "b", "c"])]
)
def test_a_purge_asks_first(unibus, dead, left, terminal, answer, kept):
    terminal(answer)
    result = unibus("dlq", "purge", *GROUP)
    assert "Delete 3 dead letters of orders/billing" in result.err
    assert (result.status, left()) == (int(bool(kept)), kept)


def test_a_purge_spares_what_died_while_it_was_asking(unibus, dead, left, terminal, monkeypatch):
    terminal("y")
    monkeypatch.setattr(output, "confirm", lambda _: dead.bury([(Outgoing(4, id="late"), "late")]))
    assert "Purged 3" in unibus("dlq", "purge", *GROUP).out
    assert left() == ["late"]


@pytest.mark.parametrize(
    "command",
    ["list", "list --json", "list --by-cause", "show", "export", "redrive --dry-run"],
)
def test_a_message_cannot_steer_the_terminal(unibus, billing, command):
    item = Outgoing(HOSTILE.encode(), id=HOSTILE, key=HOSTILE, headers={"[red]": HOSTILE})
    billing.bury([(item, HOSTILE)])
    result = unibus("dlq", *command.split(), *GROUP)
    lines = (result.out + result.err).split("\n")
    assert "[bold red]x[/]" in result.out
    assert all(line.isprintable() and not line.startswith("forged") for line in lines)


def test_a_wrong_name_is_an_error_and_creates_nothing(unibus, billing):
    assert "nobody" in unibus("dlq", "list", "orders", "nobody").error
    for _ in range(2):
        assert 'no topic "odrers"' in unibus("dlq", "list", "odrers", "billing").error
