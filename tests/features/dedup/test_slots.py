"""Slots, and the bus's own store."""

import asyncio
import time

import pytest

from support.waiting import until
from unibus import (
    Bus,
    ConfigError,
    Dedup,
    InvalidMessage,
    Outgoing,
    PublishRefused,
    PublishUnknown,
    Reject,
    RetryLater,
    Topic,
    Unsupported,
)
from unibus._stores.dedup import store_url as chosen_store
from unibus._stores.dedup.memory import MemoryStore
from unibus._stores.dedup.store import Record
from unibus.driver import Clock
from unibus.errors import Disconnected
from unibus.settings import load_settings
from unibus.testing import BusTest

numbers = Topic("numbers", int)


@pytest.fixture
def bus(namespace):
    return Bus(f"memory://{namespace}", namespace=namespace, publish_timeout=0.2)


def watch(bus, topic=numbers, **options):
    seen = []

    @bus.subscribe(topic, group="g", **options)
    async def keep(number: int):
        seen.append(number)

    return seen


async def down(*arguments):
    raise Disconnected("It is down.")


async def test_a_record_keeps_the_greater_value_and_the_later_expiry(store, entry):
    brief, absent = entry[:-1] + ("0" if entry[-1] != "0" else "1"), "f" * 64
    await store.advance(
        [Record(entry, "2", 0.01), Record(entry, "1", 4e8), Record(brief, "9", 0.01)]
    )
    await store.advance([Record(entry, "2:5", 0.01)])
    await store.advance([Record(entry, "", 0.01)])

    async def expired():
        return list(await store.read([brief, entry, absent])) == [None, "2:5", None]

    await until(expired)
    await store.advance([Record(brief, "1", 60)])
    assert list(await store.read([brief])) == ["1"]


async def test_slots_and_dedup_work_in_each_store(store_url, namespace):
    bus = Bus(f"memory://{namespace}", namespace=namespace, store=store_url)
    seen = watch(bus, dedup=True, concurrency=1)
    async with bus:
        await bus.publish_many(numbers, [Outgoing(n, slot=f"s\0{n % 2}") for n in range(4)])
        await bus.cancel(numbers, "s\0" + "0")
        await bus.publish_many(numbers, [Outgoing(n, id="twice") for n in (8, 9)] + [10])
        async with bus.running():
            await until(lambda: 10 in seen)
    assert seen == [3, 8, 10]


async def test_a_reminder_is_moved_either_way_and_outlives_a_cancellation(bus):
    seen = watch(bus, topic := Topic("numbers", int, retention="14d"))
    async with BusTest(bus) as test:
        await bus.publish(topic, 1, slot="a", delay="13d")
        await bus.publish(topic, 2, slot="a", delay="1h")
        await bus.publish(topic, 3, slot="b", delay="1h")
        await asyncio.to_thread(bus.sync.cancel, topic, "b")
        await asyncio.to_thread(bus.sync.publish, topic, 4, slot="b", delay="2d")
        await test.advance("1d")
        assert seen == [2]
        await test.idle()
    assert seen == [2, 4]


async def test_a_steady_stream_runs_its_newest_after_the_longest_wait(bus):
    seen = watch(bus)
    async with BusTest(bus) as test:
        for number in range(25):
            await bus.publish(numbers, number, slot="s", delay="5m", max_wait="570s")
            await test.advance("1m")
        assert seen == [9, 19]
        await test.idle()
    assert seen == [9, 19, 24]


@pytest.mark.parametrize("cancelled", [False, True])
async def test_a_backlog_does_not_starve_a_slot_with_a_longest_wait(bus, cancelled):
    seen = watch(bus)
    async with BusTest(bus) as test:
        await bus.pause(numbers, "g")
        for number in range(7):
            await asyncio.gather(
                *(bus.publish(numbers, number, slot="s", delay="5m", max_wait=150) for _ in "ab")
            )
            await test.advance("1m")
        if cancelled:
            await bus.cancel(numbers, "s")
        await bus.resume(numbers, "g")
        await test.idle()
    assert sorted(seen) == ([] if cancelled else [2, 5, 6])


async def test_a_publisher_whose_clock_is_behind_still_replaces(bus, monkeypatch):
    seen = watch(bus, concurrency=1)
    async with bus:
        with monkeypatch.context() as patch:
            patch.setattr(Clock, "now", lambda self: time.time() + 3600)
            await bus.publish(numbers, 1, slot="s")
        await bus.publish(numbers, 2, slot="s")
        async with bus.running():
            await until(lambda: seen)
    assert seen == [2]


async def test_a_cancellation_outlasts_a_long_wait_and_not_a_redrive(bus):
    topic, runs = Topic("numbers", int, retention="1d"), []

    @bus.subscribe(topic, group="g")
    async def handle(number: int):
        runs.append(number)
        if runs == [1, 2]:
            raise Reject("no")
        if runs == [1]:
            await bus.cancel(topic, "s")
            raise RetryLater("23h")

    async with BusTest(bus) as test:
        await bus.publish(topic, 1, slot="s")
        await test.idle()
        await bus.publish(topic, 2, slot="s")
        await test.idle()
        await bus.cancel(topic, "s")
        await bus.dead_letters(topic, "g").redrive()
        await test.idle()
    assert runs == [1, 2, 2]


async def test_while_the_store_is_down_only_messages_with_a_slot_wait(bus, monkeypatch):
    seen = watch(bus)
    async with BusTest(bus) as test:
        await bus.publish(numbers, 1, slot="s", delay=60)
        with monkeypatch.context() as patch:
            for method in ("read", "check"):
                patch.setattr(MemoryStore, method, down)
            with pytest.raises(PublishRefused, match="It is down"):
                await bus.publish(numbers, 2, slot="s")
            await bus.publish(numbers, 3)
            await test.advance("3m")
            assert seen == [3]
            assert "It is down" in (await bus.health()).reasons["store"]
        await test.idle()
        assert (await bus.health()).ok
    assert seen == [3, 1]


async def test_a_message_that_was_not_recorded_is_not_lost(bus, monkeypatch):
    seen = watch(bus)
    async with BusTest(bus) as test:
        await bus.publish(numbers, 1, slot="s", delay=60)
        monkeypatch.setattr(MemoryStore, "advance", down)
        with pytest.raises(PublishUnknown):
            await bus.publish(numbers, 2, slot="s", delay=120)
        await test.idle()
    assert seen == [1, 2]


@pytest.mark.parametrize(
    "options", [{"slot": ""}, {"slot": 7}, {"max_wait": 5}, {"slot": "s", "max_wait": "soon"}]
)
async def test_a_bad_slot_is_refused(bus, options):
    async with bus:
        with pytest.raises(InvalidMessage, match=r"slot|max_wait"):
            await bus.publish(numbers, 1, **options)


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("sqlite:///bus.db?synchronous=normal&other=1", {"synchronous": "normal"}),
        ("postgresql://db/app?sslmode=require&poll_interval=1", {"sslmode": "require"}),
        ("memory://here", {}),
    ],
)
def test_the_store_is_by_default_the_buss_own_database(url, options):
    found = chosen_store(load_settings({"url": url}), "")
    assert (str(found), found.query) == (url.partition("?")[0], options)


async def test_without_a_store_what_needs_one_names_the_setting(namespace):
    bus = Bus([f"memory://{namespace}-a", f"memory://{namespace}-b"])
    async with bus:
        for call in (bus.publish(numbers, 1, slot="s"), bus.cancel(numbers, "s")):
            with pytest.raises(Unsupported, match="the setting store"):
                await call
    watch(bus, dedup=Dedup(window=60))
    with pytest.raises(Unsupported, match="Dedup in numbers/g needs the setting store"):
        await bus.__aenter__()
    with pytest.raises(ConfigError, match="redis"):
        Bus("memory://", store="reddis://")
