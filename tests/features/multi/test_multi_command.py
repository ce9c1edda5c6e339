"""`unibus migrate`, and the repeated --url."""

import asyncio
import json
import threading

import pytest

from support.waiting import until
from unibus import BrokerError, Bus, Reject, Topic, cli
from unibus._codec import wire
from unibus.bus import engine_of
from unibus.driver import Envelope, Stats

QUICK = "--watch", "0.1"


@pytest.fixture
def unibus(capsys, new, old):
    def run(*arguments, urls=(new.url, old.url)):
        capsys.readouterr()
        status = cli.main([*arguments, *(part for url in urls for part in ("--url", url))])
        return status, *capsys.readouterr()

    return run


def declare(url, topic="t", dead=0, **settings):
    async def main():
        bus = Bus(url, **settings)

        @bus.subscribe(topic, group="g")
        async def reject(number: int):
            raise Reject(f"no {number}")

        async def buried():
            return (await bus.stats(topic, "g")).dead == dead

        async with bus.running():
            for number in range(dead):
                await bus.publish(topic, number, key="k", headers={"A": "é"})
            await until(buried)

    asyncio.run(main())


def entries(url):
    async def main():
        async with Bus(url) as bus:
            return sorted(await bus.dead_letters("t", "g").list(1000), key=lambda e: e.entry_id)

    return asyncio.run(main())


def test_any_command_takes_several_urls(unibus, new, old):
    for broker in (new, old):
        declare(broker.url)
        asyncio.run(broker.publish("t", 1))
    status, out, _ = unibus("stats", "t", "g", "--json")
    assert (status, json.loads(out)["ready"]) == (0, 2)


def test_an_empty_broker_is_safe_to_remove_whatever_the_new_one_has(unibus, new, old):
    declare([new.url, old.url])
    asyncio.run(new.publish("t", 1))
    status, _, err = unibus("migrate", "check", "t", "g", *QUICK)
    assert (status, f"{old.url} is safe to remove for 1 group" in err) == (0, True)


@pytest.mark.parametrize("field", ["ready", "in_flight", "delayed", "dead"])
def test_anything_left_makes_it_unsafe(unibus, old, field, monkeypatch):
    declare(old.url)

    async def stats(self, group):
        return Stats(**dict.fromkeys(vars(Stats()), 0) | {field: 1})

    monkeypatch.setattr(type(old.transports[0]), "stats", stats)
    status, out, _ = unibus("migrate", "check", "t", "g", "--detached", "--json")
    assert (status, json.loads(out)["state"], json.loads(out)[field]) == (1, "not drained", 1)


def test_a_message_that_shows_late_makes_it_unsafe(unibus, old):
    declare(old.url)
    late = threading.Timer(0.5, lambda: asyncio.run(old.publish("t", 1)))
    late.start()
    status, out, _ = unibus("migrate", "check", "t", "g", "--watch", "60")
    late.join()
    assert (status, "It has 1 ready" in out) == (1, True)


def test_a_broker_that_is_down_or_lacks_the_group_is_not_called_safe(unibus, old, monkeypatch):
    monkeypatch.setenv("UNIBUS_CONNECT_TIMEOUT", "0.2")
    declare(old.url)
    assert unibus("migrate", "check", "t", "typo", *QUICK)[0] == 3
    asyncio.run(old.kill())
    status, out, _ = unibus("migrate", "check", "t", "g", *QUICK)
    assert (status, "Cannot connect" in out) == (3, True)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("CUTOVER", "pending", "it is published to"),
        ("PUBLISH_POLICY", "mirror", "it is published to"),
        ("COUNT_LAG", "1m", "--watch must be above 60 s"),
    ],
)
def test_settings_can_rule_a_verdict_out(unibus, old, monkeypatch, name, value, words):
    declare(old.url)
    monkeypatch.setenv(f"UNIBUS_{name}", value)
    status, _, err = unibus("migrate", "check", "t", "g", *QUICK)
    assert (status, words in err) == (1, True)


@pytest.mark.backends("rabbitmq")
def test_rabbitmq_is_safe_only_once_detached_and_markers_do_not_count(unibus, url, namespace):
    topic = Topic("t", ordered=True, partitions=1)
    check = "migrate", "check", "t", "g", "--namespace", namespace, "--watch", "1.1"

    async def act(step):
        async with Bus(url, namespace=namespace) as bus:
            await step(bus)

    async def leave_a_marker(bus):
        marker = Envelope(b"fence", {wire.REQUIRES: "fence"}, wire.new_id(), "k", 0)
        (error,) = (
            await engine_of(bus)
            .runtime()
            .publisher.send(await engine_of(bus).runtime().group("t", "g"), [marker])
        )
        assert error is None

    declare(url, topic, namespace=namespace)
    try:
        status, out, _ = unibus(*check, urls=[url])
        assert (status, "cannot count what is in flight" in out) == (3, True)
        asyncio.run(act(leave_a_marker))
        assert unibus(*check, "--detached", urls=[url])[0] == 0
        asyncio.run(act(lambda bus: bus.publish(topic, 1, key="k")))
        assert unibus(*check, "--detached", urls=[url])[0] == 1
    finally:
        asyncio.run(act(lambda bus: bus.delete_topic("t")))


def test_dead_letters_move_whole(unibus, old, tmp_path):
    file = f"sqlite:///{tmp_path}/new.db"
    declare(old.url, Topic("t", ordered=True), dead=120)
    before = entries(old.url)
    status, out, _ = unibus("migrate", "dead-letters", "t", "g", "--json", urls=[file, old.url])
    assert (status, json.loads(out)["moved"]) == (0, 120)
    assert (entries(file), entries(old.url)) == (before, [])


def test_a_move_that_fails_loses_nothing_and_a_second_one_repeats_nothing(
    unibus, new, old, monkeypatch
):
    declare(old.url, dead=3)
    before = entries(old.url)
    new.answer = BrokerError("Full.")
    monkeypatch.setenv("UNIBUS_PUBLISH_TIMEOUT", "0.2")
    status, _, err = unibus("migrate", "dead-letters", "t", "g")
    assert (status, "Full." in err, entries(old.url)) == (1, True, before)

    async def interrupted(self, deliveries):
        raise BrokerError("Cut.")

    new.answer = None
    monkeypatch.delenv("UNIBUS_PUBLISH_TIMEOUT")
    with monkeypatch.context() as patch:
        patch.setattr("unibus_memory.receiver.MemoryBrowser.remove", interrupted)
        assert unibus("migrate", "dead-letters", "t", "g")[0] == 1
    assert entries(old.url) == entries(new.url) == before
    assert unibus("migrate", "dead-letters", "t", "g")[0] == 0
    assert (entries(new.url), entries(old.url)) == (before, [])
