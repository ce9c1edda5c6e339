"""Waits, gates and what workers know of each other, on an event loop with virtual time."""

import asyncio
import contextlib
import functools
import gzip
import json
import time
import tracemalloc
import uuid

import pytest
from pydantic import BaseModel

from support.virtual_time import World
from support.waiting import until
from unibus import (
    Batch,
    Breaker,
    Bus,
    Busy,
    ConfigError,
    Dedup,
    Outgoing,
    RetryLater,
    Topic,
    event,
)
from unibus._admin.application import Application, declare
from unibus.bus import engine_of
from unibus.driver import Envelope, TopicSpec
from unibus_memory.broker import MemoryState
from unibus_memory.receiver import MemoryReceiver

ORDERS = pytest.mark.parametrize("ordered", [False, True])


@event("waiting.old")
class Old(BaseModel):
    number: int


@event("waiting.new")
class New(BaseModel):
    number: int


def virtual(test):
    """Run an async test in the fixture `world`, which it must ask for."""

    @functools.wraps(test)
    def run(**fixtures):
        fixtures["world"].run(lambda: test(**fixtures))

    return run


@pytest.fixture
def world(monkeypatch):
    """Also has a broker's `url`, and `trouble(changes)`, which may raise in place of the state."""
    world, exchange = World(), MemoryState.exchange
    world.url, world.trouble = f"memory://{uuid.uuid4().hex}", lambda changes: None

    async def troubled(self, changes):
        world.trouble(changes)
        return await exchange(self, changes)

    monkeypatch.setattr(MemoryState, "exchange", troubled)
    return world


def alarm(changes):
    if changes:
        raise Busy("A memory alarm.")


def routed(world, topic, seen, route):
    bus = Bus(world.url)

    @bus.subscribe(topic, group="g", route=route)
    async def handle(number: int):
        seen.append(number)

    return bus


def typed(world, model, seen, *, ordered=False, **options):
    bus = Bus(world.url)

    async def handle(payload):
        seen.append(payload.number)

    handle.__annotations__["payload"] = model
    bus.group(Topic("t", model, ordered=ordered), "g", **options).on(handle)
    return bus


def items(payloads, **fields):
    return [Outgoing(payload, key=f"k{n}", **fields) for n, payload in enumerate(payloads)]


@ORDERS
@pytest.mark.parametrize("rollback", ["declare", "time"])
@virtual
async def test_after_a_rollback_the_newest_filter_is_retired(world, ordered, rollback, caplog):
    topic, seen = Topic("t", int, ordered=ordered), []
    async with routed(world, topic, seen, "eu").running() as old:
        async with routed(world, topic, seen, ["eu", "us"]).running():
            pass
        await old.publish_many(topic, items(range(5), route="us"))
        await asyncio.sleep(3500)
        stats = await old.stats("t", "g")
        assert stats.ready + stats.in_flight + stats.delayed == 5
        assert "another filter" in (await old.health()).warnings["t/g"]
        if rollback == "declare":
            await declare(Application(routed(world, topic, seen, "eu")))
        await asyncio.sleep(40 if rollback == "declare" else 140)
        assert set((await old.stats("t", "g")).counts().values()) == {0}
    assert seen == []
    assert caplog.text.count("is retired") == (rollback == "time")


@virtual
async def test_an_old_worker_that_restarts_does_not_become_the_newest(world):
    topic, seen = Topic("t", int), []
    for route in ("eu", ["eu", "us"], "eu"):
        async with routed(world, topic, seen, route).running() as bus:
            await bus.publish(topic, len(seen), route="us" if seen else "eu")
            await asyncio.sleep(100)
    async with routed(world, topic, seen, ["eu", "us"]).running():
        await asyncio.sleep(40)
    assert seen == [0, 1, 2]


@virtual
async def test_a_narrower_filter_takes_effect_once_the_wider_one_has_no_worker(world):
    topic, seen = Topic("t", int), []
    async with routed(world, topic, seen, ["eu", "us"]).running():
        pass
    async with routed(world, topic, seen, "eu").running() as bus:
        await bus.publish(topic, 1, route="us")
        await asyncio.sleep(1)
        assert set((await bus.stats("t", "g")).counts().values()) == {0}
    assert seen == []


@ORDERS
@pytest.mark.parametrize("unknown", ["wait", "skip", "dead"])
@virtual
async def test_a_type_that_the_newest_worker_handles_is_never_given_up(world, ordered, unknown):
    seen, options = [], {"ordered": ordered, "unknown": unknown, "unknown_wait": 60}
    new = typed(world, Old | New, seen, **options)
    async with new, contextlib.AsyncExitStack() as olds:
        for _ in range(5):
            await olds.enter_async_context(typed(world, Old, seen, **options).running())
        async with new.running():
            await new.publish_many("t", items(New(number=n) for n in range(200)))
            await asyncio.sleep(200)
            await olds.aclose()
            await asyncio.sleep(40)
        assert await new.dead_letters("t", "g").list() == []
    assert sorted(seen) == list(range(200))


@virtual
async def test_nor_by_a_plain_subscription_to_fewer_events(world):
    old, new, seen = Bus(world.url), Bus(world.url), []

    @old.subscribe("t", group="g")
    async def before(payload: Old): ...

    @new.subscribe("t", group="g")
    async def after(payload: Old | New):
        seen.append(payload)

    async with old.running():
        async with new.running():
            pass
        await old.publish("t", New(number=1))
        await asyncio.sleep(100)
    async with new.running():
        await asyncio.sleep(40)
    assert seen == [New(number=1)]


@virtual
async def test_one_wait_does_not_use_up_another(world):
    new, old = Bus(world.url), typed(world, Old, [], unknown_wait=300)

    @new.group(Topic("t", Old | New), "g").on
    async def later(payload: New):
        raise RetryLater(400)

    async with new.running():
        await new.publish("t", New(number=1))
        await asyncio.sleep(1)
    async with old.running():
        await asyncio.sleep(400 + 290)
        assert await old.dead_letters("t", "g").list() == []
        await asyncio.sleep(20)
        assert "UnknownType" in (await old.dead_letters("t", "g").list())[0].error


@pytest.mark.parametrize("by", ["pause", "stop"])
@virtual
async def test_a_batch_that_waits_for_a_slot_does_not_start_after_a_pause_or_a_stop(world, by):
    bus, sizes = Bus(world.url), []

    @bus.subscribe("t", group="g")
    async def handle(batch: Batch[int]):
        sizes.append(len(batch))
        await asyncio.sleep(10)

    async with bus:
        async with bus.running():
            for number in range(150):
                await bus.publish("t", number)
                await asyncio.sleep(0.15 if number < 3 else 0)
            if by == "pause":
                await bus.pause("t", "g")
                await asyncio.sleep(100)
        assert sizes == [1, 1]
        assert (await bus.stats("t", "g")).ready == 148


@virtual
async def test_an_ordered_batch_handler_with_dedup_keeps_to_its_rate(world):
    bus, topic, starts = Bus(world.url), Topic("t", int, ordered=True), []

    @bus.subscribe(topic, group="g", rate="2/s", dedup=Dedup(world.url))
    async def handle(batch: Batch[int]):
        starts.append(time.monotonic())

    async with bus.running():
        await bus.publish_many(topic, [Outgoing(n, key=f"k{n % 7}") for n in range(2000)])
        await asyncio.sleep(50)
    assert 95 <= len(starts) <= 102


@virtual
async def test_messages_that_ask_to_wait_do_not_keep_a_breaker_open(world):
    bus, done, down = Bus(world.url), [], True

    @bus.subscribe("t", group="g", breaker=Breaker(on=ConnectionError))
    async def handle(number: int):
        if number < 0:
            raise RetryLater("30s")
        if down:
            raise ConnectionError
        done.append(number)

    async with bus.running():
        await bus.publish_many("t", [-1] * 100 + list(range(12)))
        await asyncio.sleep(90)
        down = False
        await bus.publish_many("t", range(100))
        await asyncio.sleep(12)
        assert len(done) == 112


@virtual
async def test_messages_of_an_unknown_type_take_no_token(world):
    seen = []
    async with typed(world, Old, seen, rate="10/s").running() as bus:
        await bus.publish_many(Topic("t"), [New(number=0)] * 500 + [Old(number=0)] * 100)
        await asyncio.sleep(11)
        assert len(seen) == 100


@pytest.mark.parametrize("trouble", ["alarm", "clock"])
@virtual
async def test_a_rate_holds_in_an_alarm_and_when_the_clock_is_set_back(world, trouble):
    seen = []
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(3):
            bus = await stack.enter_async_context(typed(world, Old, seen, rate="10/s").running())
        await bus.publish_many("t", [Old(number=0)] * 3000)
        await asyncio.sleep(10)
        if trouble == "alarm":
            world.trouble = alarm
        else:
            world.wall -= 600
        seen.clear()
        await asyncio.sleep(100)
        assert 980 <= len(seen) <= 1020


@virtual
async def test_a_worker_whose_clock_is_far_off_is_named_and_still_counts(world):
    seen, beat = [], {"host": "far", "pid": 1, "version": "", "roles": {"t/g": {"demand": None}}}
    async with typed(world, Old, seen, rate="10/s").running() as bus:
        await bus.publish_many("t", [Old(number=0)] * 1000)
        for second in range(60):
            entry = json.dumps(beat | {"until": time.time() + 20 - 600})
            await engine_of(bus).runtime().state.exchange(lambda entry=entry: {"worker/far": entry})
            await asyncio.sleep(1)
            if second == 9:
                seen.clear()
        assert 245 <= len(seen) <= 255
        assert "600 s ahead of that of one on far" in (await bus.health()).warnings["connection"]


@virtual
async def test_a_worker_is_back_in_the_state_soon_after_its_folder_is(world):
    def unreachable(changes):
        raise ConfigError("No such folder.")

    async with routed(world, "t", [], None).running() as bus:
        world.trouble = unreachable
        await asyncio.sleep(10)
        world.trouble = lambda changes: None
        async with Bus(world.url) as operator:
            await operator.pause("t", "g")
            await asyncio.sleep(6)
            (info,) = await operator.groups()
        assert "paused" in info.workers[0].health.warnings["t/g"]
        assert (await bus.health()).ok


async def test_waiting_events_take_the_memory_of_their_packed_size(bus, monkeypatch):
    topic, size, done = Topic("t", ordered=True), 2_000_000, []
    text = json.dumps(
        {"specversion": "1.0", "id": "1", "source": "s", "type": "t", "data": "x" * size}
    )
    headers = {"content-type": "application/cloudevents+json", "content-encoding": "gzip"}
    events = [Envelope(gzip.compress(text.encode()), headers, str(n), str(n), 0) for n in range(50)]

    @bus.subscribe(topic, group="g", concurrency=1, prefetch=100)
    async def handle(data: str):
        done.append(len(data))

    async def all_at_once(self, limit, receive=MemoryReceiver.receive):
        return await receive(self, 100)

    monkeypatch.setattr(MemoryReceiver, "receive", all_at_once)
    async with bus.running():
        tracemalloc.start()
        try:
            await engine_of(bus).runtime().publisher.send(TopicSpec("t", ordered=True), events)
            await until(lambda: len(done) == 50)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert set(done) == {size} and peak < 15 * size
