"""What the shared state costs a large fleet, and what its workers still hear."""

import asyncio
import contextlib
import json
import time
import uuid
from collections import Counter

import pytest

from support.virtual_time import World
from unibus import Bus, Outgoing
from unibus.bus import engine_of
from unibus_memory.broker import MemoryState


@pytest.fixture
def cost(monkeypatch):
    """Counts exchanges and what they return, as on a broker that leaves heartbeats out."""
    cost, exchange = Counter(), MemoryState.exchange

    async def counted(state, changes):
        entries = await exchange(state, changes)
        if not state.whole:
            entries = {k: v for k, v in entries.items() if not k.startswith(state.HEARTBEAT)}
        cost.update(requests=1, records=len(entries), bytes=sum(map(len, entries.values())))
        return entries

    monkeypatch.setattr(MemoryState, "exchange", counted)
    return cost


def worker(url, seen, **options):
    bus = Bus(url)

    @bus.subscribe("t", group="g", **options)
    async def handle(number: int):
        seen.append(number)

    return bus


@contextlib.asynccontextmanager
async def fleet(size, **options):
    url, seen = f"memory://{uuid.uuid4().hex}", []
    async with contextlib.AsyncExitStack() as stack:
        buses = [worker(url, seen, **options) for _ in range(size)]
        await asyncio.gather(*(stack.enter_async_context(bus.running()) for bus in buses))
        await asyncio.sleep(20)  # A worker that starts reads everything a few times.
        yield url, buses, seen


@pytest.mark.slow
def test_ten_times_the_workers_cost_about_ten_times_as_much(cost):
    async def measure(size):
        async with fleet(size, route="eu"):
            cost.clear()
            await asyncio.sleep(10)
            return cost.copy()

    few, many = (World().run(lambda size=size: measure(size)) for size in (20, 200))
    for name in ("requests", "records", "bytes"):
        assert few[name] < many[name] < 12 * few[name]


def test_every_worker_hears_of_a_pause_and_is_listed(cost):
    async def main():
        async with fleet(6) as (url, buses, seen), Bus(url) as operator:
            await asyncio.sleep(70)
            await operator.pause("t", "g")
            await asyncio.sleep(2)
            await operator.publish_many("t", range(50))
            await asyncio.sleep(2)
            assert not seen
            for bus in (operator, *buses):
                assert [len(group.workers) for group in await bus.groups()] == [6]

    World().run(main)


def test_every_worker_hears_of_a_new_filter_in_time(cost):
    async def main():
        async with fleet(6, route="eu") as (url, _, _):
            await asyncio.sleep(5)
            async with worker(url, wanted := [], route="us").running() as new:
                beats = (await engine_of(new).runtime().state.exchange()).workers.values()
                assert [len(beat.roles["t/g"].knows) for beat in beats] == [1] * 7
                await new.publish_many("t", [Outgoing(n, route="us") for n in range(10)])
                async with asyncio.timeout(3000):
                    while len(wanted) < 10:
                        await asyncio.sleep(1)

    World().run(main)


def test_the_dead_are_removed_and_a_clock_is_named_after_the_watchers_have_left(cost):
    def beat(host, ahead=0):
        return json.dumps({"host": host, "pid": 1, "version": "", "until": time.time() + ahead})

    async def main():
        async with fleet(6) as (url, buses, _), Bus(url) as operator:
            buses.sort(key=lambda bus: engine_of(bus).worker().presence._key)
            for bus in buses[:3]:
                presence = engine_of(bus).worker().presence
                await presence.leave(presence._controls)
            state = engine_of(operator).runtime().state
            await state.exchange(lambda: {"worker/dead": beat("dead")})
            for _ in range(30):
                await state.exchange(lambda: {"worker/far": beat("far", 600)})
                await asyncio.sleep(5)
            workers = (await state.exchange()).workers
            assert len(workers) == 4 and "worker/dead" not in workers
            assert "that of one on far" in (await buses[3].health()).warnings["connection"]

    World().run(main)
