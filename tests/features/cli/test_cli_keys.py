"""Operators see the keys that are aside, and end their waits."""

import asyncio
import contextlib
import threading

import pytest

from support.waiting import until_sync
from unibus import Bus, Message, Retry, Topic
from unibus.bus import engine_of
from unibus.driver import SideQueue

pytestmark = pytest.mark.backends("sqlite", "nats", "kafka", "rabbitmq")
one_of_each = pytest.mark.backends("sqlite", "nats")

LEDGER = "payments", "ledger"
KEY = "a\x1b[2J é"


class Ledger:
    """A worker in a thread. While `broken`, "held" is a dead letter, and "slow" waits an hour."""

    def __init__(self, unibus):
        self.unibus, self.broken, self.done, self.bus = unibus, True, [], Bus(grace=1)
        self.topic = Topic("payments", ordered=True, partitions=2)
        retry = Retry(3, delay=3600, max_delay=3600, on=ConnectionError)

        @self.bus.subscribe(self.topic, group="ledger", retry=retry)
        async def book(message: Message[str]):
            if self.broken and message.payload in ("held", "slow"):
                raise (ValueError if message.payload == "held" else ConnectionError)("no\x1b[2J")
            self.done.append(message.payload)

    def call(self, work):
        return asyncio.run_coroutine_threadsafe(work, self.loop).result(90)

    def set_aside(self, first, **options):
        self.call(self.bus.publish(self.topic, first, key=KEY, id=first, **options))
        self.call(self.bus.publish(self.topic, "next", key=KEY, id="next"))
        until_sync(lambda: first != "held" or self.dead())
        return until_sync(lambda: [key for key in self.keys() if key["messages"] == 2])[0]

    def keys(self):
        return self.unibus("keys", "ls", *LEDGER, "--json").records

    def dead(self):
        return self.unibus("dlq", "list", *LEDGER, "--json").records

    async def lose_dead_letters(self):
        runtime = engine_of(self.bus).runtime()
        async with runtime.side_queues.browse(SideQueue(await runtime.group(*LEDGER))) as browser:
            await browser.remove(await browser.next(10))


@pytest.fixture
def ledger(url, unibus, monkeypatch):
    monkeypatch.setenv("UNIBUS_URL", url)
    ledger, stack = Ledger(unibus), contextlib.AsyncExitStack()
    with contextlib.closing(asyncio.new_event_loop()) as ledger.loop:
        thread = threading.Thread(target=ledger.loop.run_forever)
        thread.start()
        try:
            ledger.call(stack.enter_async_context(ledger.bus.running()))
            yield ledger
        finally:
            ledger.call(stack.aclose())
            unibus("delete", "payments", "--yes")
            ledger.loop.call_soon_threadsafe(ledger.loop.stop)
            thread.join()


@one_of_each
def test_every_listing_names_a_held_key_as_text(ledger, unibus, terminal):
    key = ledger.set_aside("held")
    (entry,) = ledger.dead()
    assert (key["key"], key["until"], key["entry_id"]) == (KEY, None, entry["entry_id"])
    assert entry["holds_key"]
    for command in (
        ["stats"],
        ["ls"],
        ["keys", "ls", *LEDGER],
        ["find", "--key", KEY, "--no-history"],
    ):
        text = unibus(*command).out
        assert "a dead letter holds it" in text and "ValueError" in text and "\x1b" not in text
    assert [unibus(c, "--json").records[0]["keys_aside"] for c in ("stats", "ls")] == [1, 1]
    assert "keys held" in unibus("ls").out
    assert "(held)" in unibus("dlq", "list", *LEDGER).out
    assert "holds:" in unibus("dlq", "show", *LEDGER).out
    assert "no such key" in unibus("keys", "ls", *LEDGER, "--key", "b").out
    assert f"dead letters hold {KEY!r}" in unibus("doctor").out
    assert "1 key aside" in unibus("migrate", "check", *LEDGER, "--watch", "3s").out
    terminal("n")
    assert "1 held key will go on" in unibus("dlq", "purge", *LEDGER).err
    assert "no key 'b' aside" in unibus("keys", "retry", *LEDGER, "b").error


@one_of_each
@pytest.mark.parametrize("first", ["held", "expired", "slow", "delayed"])
def test_a_key_that_is_retried_goes_on_in_order(ledger, unibus, first):
    payload = "held" if first == "expired" else first
    key = ledger.set_aside(payload, delay=3600 if first == "delayed" else None)
    assert (key["until"] is None) == (payload == "held")
    if first == "expired":
        ledger.call(ledger.lose_dead_letters())
    ledger.broken = False
    assert unibus("keys", "retry", *LEDGER, KEY, "--json").records[0]["id"] == payload
    until_sync(lambda: len(ledger.done) == 2 and not ledger.keys())
    assert (ledger.done, ledger.dead()) == ([payload, "next"], [])


@one_of_each
@pytest.mark.parametrize("first", ["held", "expired", "slow"])
def test_giving_up_leaves_one_dead_letter_that_holds_nothing(ledger, unibus, first):
    ledger.set_aside(payload := "held" if first == "expired" else first)
    if first == "expired":
        ledger.call(ledger.lose_dead_letters())
    assert unibus("keys", "give-up", *LEDGER, KEY).status == 0
    until_sync(lambda: ledger.done == ["next"] and not ledger.keys())
    (entry,) = ledger.dead()
    assert (entry["id"], entry["holds_key"], entry["attempts"]) == (payload, False, 1)
    assert entry["error"].startswith("GivenUp") and "Error: no" in entry["error"]
    ledger.broken = False
    assert unibus("dlq", "redrive", *LEDGER).status == 0
    until_sync(lambda: ledger.done == ["next", payload])


def test_tail_and_find_show_no_anchor_and_no_order(ledger, unibus, spawn):
    ledger.call(ledger.bus.publish(ledger.topic, "first", key="other", id="first"))
    tail = spawn("tail", "payments", "--json", "--count", 3)
    tail.says("Listening")
    ledger.set_aside("slow")
    ledger.broken = False
    assert unibus("keys", "retry", *LEDGER, KEY).status == 0
    until_sync(lambda: "next" in ledger.done)
    ledger.call(ledger.bus.publish(ledger.topic, "last", key=KEY, id="last"))
    assert tail.wait(90) == 0
    assert [line.split('"')[3] for line in tail.out.splitlines()] == ["slow", "next", "last"]
    found = unibus("find", "--key", KEY, "--json").records
    history = [place for place in found if place["kind"] == "searched" and not place["group"]]
    if not history[0]["problem"]:
        assert [each["id"] for each in found if "id" in each] == ["slow", "next", "last"]
        assert history[0]["read"] == 4


@pytest.mark.backends("sqlite")
def test_a_list_of_keys_has_a_limit(ledger, unibus):
    for number in range(7):
        ledger.call(ledger.bus.publish(ledger.topic, "slow", key=f"k{number}"))
    until_sync(lambda: len(ledger.keys()) == 7)
    result = unibus("keys", "ls", *LEDGER, "--json", "-n", 2)
    assert len(result.records) == 2 and "7 in all" in result.err
    assert unibus("stats").out.count("waits for a retry") == 5
