"""Listing, pausing and resuming groups without the application's code."""

import asyncio

import pytest

from support.waiting import until, until_sync
from unibus import Bus, Reject


@pytest.fixture
def shop():
    """`orders/billing` has a dead letter and a backlog, `orders/mail` is idle; neither runs."""

    async def prepare():
        bus = Bus()

        @bus.subscribe("orders", group="billing")
        async def refuse(number: int):
            raise Reject("no funds")

        @bus.subscribe("orders", group="mail")
        async def mail(number: int):
            pass

        async with bus:
            async with bus.running():
                await bus.publish("orders", 1, id="first")
                await until(bus.dead_letters("orders", "billing").list)
            await bus.publish("orders", 2)
            await bus.publish("audit", 3)

    asyncio.run(prepare())


def test_ls_marks_a_backlog_without_a_worker_and_a_topic_without_a_group(unibus, shop):
    audit, billing, _ = unibus("ls", "--json").records
    assert audit == {"topic": "audit", "group": None, "early": 1}
    assert (billing["ready"], billing["dead"], billing["workers"]) == (1, 1, [])
    assert billing["unattended"]
    lines = unibus("ls", "orders").out.splitlines()
    assert lines[1].split()[:2] == ["orders", "billing"]
    assert lines[1].endswith("backlog and no worker")


def test_ls_shows_a_live_worker_and_its_warnings(unibus, shop, write, spawn):
    write(
        "app.py",
        """
        from unibus import Bus
        bus = Bus()
        bus.subscribe("orders", group="mail")(lambda number: None)
        """,
    )
    assert unibus("pause", "orders", "mail").status == 0
    process = spawn("run", "app:bus")
    process.says("is paused")

    def warned():
        (*_, mail) = unibus("ls", "--json").records
        return [w for w in mail["workers"] if "paused" in w["warnings"].get("orders/mail", "")]

    (worker,) = until_sync(warned)
    assert worker["pid"] == process.pid


def test_a_pause_shows_in_ls_stats_and_top_until_it_is_resumed(unibus, shop):
    def paused():
        commands = ("ls", "orders"), ("stats",), ("top", "orders", "-n", 1)
        return [[r["paused"] for r in unibus(*each, "--json").records] for each in commands]

    assert "Paused orders/billing" in unibus("pause", "orders", "billing").out
    assert paused() == [[True, False]] * 3
    for command in (("ls",), ("stats",), ("top", "-n", 1)):
        assert "paused" in unibus(*command).out
    assert "Resumed" in unibus("resume", "orders", "billing").out
    assert paused() == [[False, False]] * 3


def test_dlq_list_needs_no_group(unibus, shop):
    assert [(r["group"], r["id"]) for r in unibus("dlq", "list", "--json").records] == [
        ("billing", "first")
    ]
    assert unibus("dlq", "list", "orders", "--by-cause").out.startswith("orders/billing:\n")
    assert "in 2 groups" in unibus("dlq", "list", "--key", "other").out


@pytest.mark.parametrize("command", ["stats", "pause", "resume", "dlq list", "dlq show", "top"])
def test_a_mistyped_name_gets_the_nearest(unibus, shop, command):
    error = unibus(*command.split(), "orders", "biling").error
    assert 'no group "biling" on the topic "orders". Did you mean "billing"?' in error
    assert 'Did you mean "orders"?' in unibus(*command.split(), "order", "billing").error


def test_an_empty_namespace_says_so(unibus):
    assert "Found no groups" in unibus("ls").out
    assert "Found no groups" in unibus("stats").error
