"""The policy over the shared state: rates, pauses in virtual time, and doing without it."""

import asyncio
import json
import logging
import math
import time

import pytest
from pydantic import BaseModel

from support.waiting import until
from unibus import Bus, ConfigError, Topic, Unsupported, event
from unibus._engine.control import presence
from unibus._engine.control.gates import Pacer
from unibus._engine.state import store
from unibus.bus import engine_of
from unibus.driver import AccessDenied, Busy, Clock
from unibus.testing import BusTest
from unibus_memory.broker import MemoryState
from unibus_memory.transport import MemoryTransport


@pytest.fixture
def worker(namespace):
    """A bus in memory with one subscription, and the list of what that handles."""

    def worker(url="memory://state", **options):
        bus, seen = Bus(url, namespace=namespace), []

        @bus.subscribe("orders", group="billing", **options)
        async def handle(number: int):
            seen.append(number)

        return bus, seen

    return worker


class StoppedClock(Clock):
    time = 0.0

    def monotonic(self):
        return self.time


def simulate(rate, loads):
    """Starts a second in the steady state, of workers that each have so much work a second."""
    clock, step = StoppedClock(), 0.01
    pacers = [Pacer(rate, clock) for _ in loads]
    said, waiting, started = [None] * len(loads), [0.0] * len(loads), [0] * len(loads)
    for tick in range(4000):
        clock.time = tick * step
        for n, pacer in enumerate(pacers):
            if tick % 100 == n:
                said[n] = pacer.demand()
                pacer.divide(said[n], said[:n] + said[n + 1 :], 10)
            waiting[n] += loads[n] * step
            while waiting[n] >= 1 and pacer.opens_at(0) <= clock.time:
                pacer.take()
                waiting[n] -= 1
                started[n] += tick >= 2000
    return [count / 20 for count in started]


@pytest.mark.parametrize(
    ("loads", "expected"),
    [
        ([math.inf], [60]),
        ([math.inf] * 3, [20] * 3),
        ([math.inf, 0, 0, 0], [60, 0, 0, 0]),
        ([math.inf, math.inf, 10], [25, 25, 10]),
        ([40, 5, 5], [40, 5, 5]),
    ],
)
def test_a_rate_goes_to_the_workers_that_have_work(loads, expected):
    assert simulate(60, loads) == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("rate", [50, "50", "0/s", "-1/s", "5/y", "fast", "1e999/s"])
def test_a_rate_that_makes_no_sense_is_refused(worker, rate):
    with pytest.raises(ConfigError, match='such as "50/s"'):
        worker(rate=rate)


async def test_a_rate_runs_in_virtual_time(worker):
    bus, seen = worker(rate=" 60 / H ")
    async with BusTest(bus) as test:
        await bus.publish_many("orders", range(10))
        await test.advance("150s")
        assert len(seen) == 3
        await test.idle()
        assert len(seen) == 10
        assert test.skipped == pytest.approx(540, abs=30)


async def test_a_pause_by_another_bus_holds_in_a_test(worker):
    (bus, seen), operator = worker(), Bus("memory://")
    async with BusTest(bus, operator) as test:
        await operator.pause("orders", "billing")
        await test.idle()
        await bus.publish("orders", 1)
        await test.idle()
        assert seen == []
        await operator.resume("orders", "billing")
        await test.idle()
        assert seen == [1]


async def test_a_pause_is_on_every_broker_of_several(worker, namespace, tmp_path):
    urls = ["memory://state", f"sqlite:///{tmp_path}/bus.db"]
    bus, seen = worker(urls)
    async with bus.running():
        await bus.pause("orders", "billing")
        await bus.publish("orders", 1)
        for url in urls:
            async with Bus(url, namespace=namespace) as one:
                (info,) = await one.groups()
                assert (info.paused, len(info.workers)) == (True, 1)
        assert seen == []
        await bus.resume("orders", "billing")
        await until(lambda: seen)


async def test_a_new_handler_for_a_type_is_safe_in_a_rolling_deploy(namespace):
    @event("state.placed")
    class Placed(BaseModel):
        pass

    @event("state.paid")
    class Paid(BaseModel):
        pass

    async def placed(message: Placed):
        pass

    async def paid(message: Paid):
        seen.append(message)

    topic, seen = Topic("orders", Placed | Paid), []
    old, new = (Bus("memory://state", namespace=namespace) for _ in range(2))
    old.group(topic, "billing").on(placed)
    group = new.group(topic, "billing", concurrency=1)
    group.on(placed)
    group.on(paid)
    async with new:
        async with old.running(), new.running():
            await new.publish_many(topic, [Paid()] * 20)
            await until(lambda: "orders/billing" in engine_of(old).runtime().conditions.warnings())
        async with new.running():
            await until(lambda: len(seen) == 20)


async def test_a_bus_that_only_publishes_never_asks(namespace, monkeypatch):
    monkeypatch.setattr(MemoryState, "exchange", lambda *_: pytest.fail("It asked."))
    async with Bus("memory://state", namespace=namespace) as bus:
        await bus.publish("orders", 1)
        assert (await bus.health()).ok


async def test_the_entries_of_dead_workers_are_removed(worker):
    bus, _ = worker()
    dead = {"host": "h", "pid": 1, "version": "", "until": time.time() - 3600}
    async with bus:
        state = engine_of(bus).runtime().state
        await state.exchange(lambda: {"worker/dead": json.dumps(dead), "worker/odd": "{"})
        async with bus.running():
            await until(lambda: "worker/dead" not in state.snapshot.entries)


@pytest.fixture(params=["denied", "no port"])
def lacking(request, monkeypatch):
    async def denied(self, changes):
        raise AccessDenied("No right.")

    def without(self, config, build=MemoryTransport.__init__):
        build(self, config)
        self.shared_state = None

    if request.param == "denied":
        monkeypatch.setattr(MemoryState, "exchange", denied)
    else:
        monkeypatch.setattr(MemoryTransport, "__init__", without)


async def test_without_the_state_only_what_needs_it_is_refused(worker, lacking, caplog):
    bus, seen = worker()
    async with bus.running():
        await bus.publish("orders", 1)
        await until(lambda: seen)
        health = await bus.health()
        assert (health.reasons, health.warnings) == ({}, {})
        with pytest.raises(Unsupported, match=r"Pausing orders/billing needs .* shared state"):
            await bus.pause("orders", "billing")
        await bus.delete_topic("orders")
    assert [record for record in caplog.records if record.levelno > logging.INFO] == []
    with pytest.raises(Unsupported, match="The rate of orders/billing needs"):
        async with worker(rate="5/s")[0].running():
            pass


@pytest.fixture
def outage(monkeypatch):
    """Set `.now` to "hangs" or "fails" for an outage of the state."""
    exchange = MemoryState.exchange

    async def troubled(self, changes):
        while troubled.now == "hangs":
            await asyncio.sleep(0.01)
        if troubled.now == "fails":
            troubled.failures += 1
            raise Busy("No leader.")
        return await exchange(self, changes)

    troubled.now, troubled.failures = None, 0
    monkeypatch.setattr(MemoryState, "exchange", troubled)
    monkeypatch.setattr(MemoryState, "interval", 0.02)
    monkeypatch.setattr(presence, "_SLACK", 0.05)
    monkeypatch.setattr(store, "_ENROL_PATIENCE", 0.05)
    return troubled


@pytest.mark.parametrize("kind", ["hangs", "fails"])
async def test_trouble_with_the_state_stops_no_running_worker(worker, outage, kind):
    bus, seen = worker()
    async with bus.running():
        await until(bus.health)
        outage.now = kind
        await bus.publish("orders", 1)
        await until(lambda: seen)
        assert (await bus.health()).ok
        outage.now = None


@pytest.mark.parametrize("kind", ["hangs", "fails"])
async def test_a_worker_that_cannot_tell_whether_it_is_paused_waits_and_says_so(
    worker, outage, kind
):
    (bus, seen), outage.now = worker(), kind
    async with bus.running():
        await bus.publish("orders", 1)
        assert "in case of a pause" in (await bus.health()).reasons["shared state"]
        assert seen == []
        outage.now = None
        await until(lambda: seen)
        await until(bus.health)
