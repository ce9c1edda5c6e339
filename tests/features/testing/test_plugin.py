"""The pytest plugin, used as an application's tests would use it."""

import asyncio
import subprocess
import sys
from datetime import timedelta

import pytest
from pydantic import BaseModel

from unibus import Batch, Bus, Dedup, Message, Retry, Topic, UnibusError
from unibus.testing import BusTest


class Order(BaseModel):
    order_id: str
    failures: int = 0


@pytest.fixture(params=[False, True], ids=["plain", "ordered"])
def app(request):
    """An application that is configured for servers which do not exist."""
    bus = Bus("amqp://127.0.0.1:1", namespace="production", provision=False)
    bus.placed = Topic("placed", Order, key="order_id", ordered=request.param, partitions=2)
    bus.paid = Topic("paid", Order)
    retry, dedup = Retry(3, delay=300, jitter=0), Dedup("redis://127.0.0.1:1", timedelta(hours=1))

    @bus.subscribe(bus.placed, group="billing", retry=retry, dedup=dedup)
    def charge(message: Message[Order]):
        if message.attempt <= message.payload.failures:
            raise ConnectionError("the bank is down")
        bus.sync.publish(bus.paid, message.payload)

    return bus


async def test_long_backoffs_are_skipped_on_every_backend(app, url):
    async with BusTest(app, url=url) as test:
        for name, failures in (("flaky", 2), ("doomed", 3), ("fine", 0)):
            await app.publish(app.placed, Order(order_id=name, failures=failures))
        await test.idle()
        assert {m.payload.order_id for m in test.published(app.paid)} == {"flaky", "fine"}
        (entry,) = await test.dead()
        assert (entry.key, entry.attempts) == ("doomed", 3)
        assert test.skipped > 500
    assert (app.url, app.namespace) == ("amqp://127.0.0.1:1", "production")


async def test_held_keys_and_ordered_delays_work_on_every_backend(url):
    bus, orders, seen = Bus("memory://"), Topic("orders", str, ordered=True, partitions=1), []
    broken = {"held 1"}

    @bus.subscribe(orders, group="g", retry=Retry(attempts=2, delay=600))
    async def handle(name: str):
        if name in broken:
            raise OSError
        seen.append(name)

    async with BusTest(bus, url=url) as test:
        await bus.publish(orders, "late 1", key="late", delay="1d")
        for name in ("held 1", "held 2", "late 2", "free 1"):
            await bus.publish(orders, name, key=name.split()[0])
        await test.advance("23h")
        assert seen == ["free 1"]
        await test.idle()
        assert seen == ["free 1", "late 1", "late 2"]
        assert [entry.key for entry in await test.dead()] == ["held"]
        broken.clear()
        await bus.dead_letters(orders, "g").redrive()
        await test.idle()
        assert seen[3:] == ["held 1", "held 2"]


async def test_time_can_be_advanced_step_by_step(app, bus_test):
    async with bus_test(app) as test:
        await app.publish(app.placed, Order(order_id="a", failures=1))
        await test.advance(200)
        assert test.published(app.paid) == []
        await test.advance(100)
        await test.idle()
        assert len(test.published(app.paid)) == 1


async def test_the_dedup_window_runs_in_virtual_time(app, bus_test):
    async with bus_test(app) as test:
        for wait, paid in ((0, 1), (3000, 1), (1000, 2)):
            await test.advance(wait)
            await app.publish(app.placed, Order(order_id="a"), id="same")
            await test.idle()
            assert len(test.published("paid")) == paid


async def test_delays_and_batch_waits_cost_no_real_time(bus_test):
    bus, batches = Bus("memory://"), []

    @bus.subscribe("t", group="g", batch_wait=3600, start="earliest")
    async def handler(batch: Batch[int]):
        batches.append(batch.payloads)

    async with bus_test(bus) as test:
        await bus.publish_many("t", [1, 2])
        await bus.publish("t", 3, delay=timedelta(days=2))
        await test.idle()
    assert batches == [[1, 2], [3]]


async def test_a_stuck_handler_is_named(bus_test):
    bus = Bus("memory://", grace=0)

    @bus.subscribe("t", group="stuck")
    async def handler(value):
        await asyncio.Event().wait()

    async with bus_test(bus) as test:
        await bus.publish("t", 1)
        with pytest.raises(UnibusError, match="t/stuck"):
            await test.idle(timeout=0.1)


@pytest.mark.slow
def test_the_option_chooses_the_backend_and_other_runs_never_import_unibus(tmp_path):
    (tmp_path / "test_app.py").write_text("""
import asyncio, sys

def test_unrelated():
    assert not {"unibus", "pydantic"} & set(sys.modules)

def test_related(bus_test):
    from unibus import Bus

    global bus
    bus = Bus("memory://")
    bus.dependency_overrides[int] = float

    async def main():
        async with bus_test(bus):
            assert bus.backend == "sqlite"

    asyncio.run(main())

def test_the_override_is_gone():
    assert not bus.dependency_overrides
""")
    command = [sys.executable, "-m", "pytest", "--unibus-url", "sqlite:///bus.db"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "3 passed" in result.stdout, result.stdout
