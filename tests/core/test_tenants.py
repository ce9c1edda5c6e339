"""`per`: a rate and a breaker for each tenant."""

import asyncio
import contextlib
import heapq
import itertools
import logging
import random
import time
import uuid
from collections import Counter, defaultdict

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from pydantic import BaseModel

from support.virtual_time import World
from support.waiting import until
from unibus import Batch, Breaker, Bus, Busy, ConfigError, Message, Outgoing, Retry, Router, Topic
from unibus._engine.consume.copies import CopyWriter
from unibus._engine.control.gates import TenantPacer, from_sketch, to_sketch
from unibus._engine.steps import tenants
from unibus.bus import engine_of
from unibus.driver import Clock, digest
from unibus.testing import BusTest
from unibus_memory.broker import MemoryState


def by_payload(message):
    return message.payload


class StoppedClock(Clock):
    time = 0.0

    def monotonic(self):
        return self.time


def simulate(rate, count, first, later, *, news=1.0, late=0.25):
    """A flood that reaches workers by the weights `first`, and returns to them by `later`.

    Gives the time of each start, and the length of each wait.
    """
    clock, dice, starts, waits = StoppedClock(), random.Random(1), [], []
    pacers = [TenantPacer(rate, clock, 123456789) for _ in first]
    due, said, said_at = (
        [(n / 3000, False) for n in range(count)],
        [from_sketch("")] * len(first),
        0,
    )
    while due:
        clock.time, again = heapq.heappop(due)
        [n] = dice.choices(range(len(first)), later if again else first)
        if (pacer := pacers[n]).admits([said[n], *said[:n], *said[n + 1 :]]):
            pacer.take()
            starts.append(clock.time)
        else:
            waits.append(pacer.book(again=again) - clock.time)
            heapq.heappush(due, (clock.time + waits[-1] + dice.uniform(0, late), True))
        if due and due[0][0] > said_at + news:
            clock.time = said_at = due[0][0] - (due[0][0] - said_at) % news
            said = [from_sketch(to_sketch([each])) for each in pacers]
    return starts, waits


def rates(starts, parts=5):
    """The starts a second in each part of a run."""
    edges = [starts[(len(starts) - 1) * n // parts] for n in range(parts + 1)]
    return [len(starts) / parts / (end - start) for start, end in itertools.pairwise(edges)]


SPREADS = {
    "alone": ([1], [1]),
    "even": ([1, 1, 1], [1, 1, 1]),
    "one of three": ([1, 0, 0], [1, 0, 0]),
    "uneven": ([7, 2, 1], [7, 2, 1]),
    "returning to one": ([1, 1, 1], [0, 0, 1]),
    "returning to all": ([1, 0, 0], [1, 1, 1]),
}


@pytest.mark.parametrize("rate", [1 / 60, 2, 50])
@pytest.mark.parametrize("spread", SPREADS)
def test_a_backlog_runs_at_its_rate_wherever_it_arrives_and_is_seldom_copied(spread, rate):
    starts, waits = simulate(rate, count := 3000 if rate > 2 else 1000, *SPREADS[spread])
    assert rates(starts) == pytest.approx([rate] * 5, rel=0.2)
    assert len(waits) <= 3 * count


@pytest.mark.parametrize("rate", [5, 20, 50])
def test_a_key_that_goes_to_any_worker_with_each_message_keeps_its_rate(rate):
    clock, dice, said_at = StoppedClock(), random.Random(1), 0
    pacers = [TenantPacer(rate, clock, 123456789, samples=100) for _ in range(3)]
    said = [from_sketch("")] * 3
    for _ in range(1000):
        n, again = dice.randrange(3), False
        while not pacers[n].admits([said[n], *said[:n], *said[n + 1 :]]):
            clock.time, again = max(clock.time + 0.01, pacers[n].book(again=again)), True
            if clock.time > said_at + 1:
                said, said_at = [from_sketch(to_sketch([each])) for each in pacers], clock.time
        pacers[n].take()
    assert 1000 / clock.time == pytest.approx(rate, rel=0.2)


def test_ten_workers_stay_near_the_rate_and_copy_no_more():
    starts, waits = simulate(10, 3000, [1] * 10, [1] * 10)
    assert rates(starts, 2) == pytest.approx([10, 10], rel=0.2)
    assert len(waits) <= 3 * 3000


def test_a_sketch_is_small_for_any_number_of_tenants_and_nonsense_is_no_load():
    clock, dice = StoppedClock(), random.Random(1)
    pacers = [TenantPacer(1, clock, int(digest(str(n)), 16)) for n in range(10_000)]
    for pacer in pacers:
        pacer._load = 3 * dice.random() ** 4
    sizes = [len(to_sketch(pacers[:count])) for count in (0, 10, 1000, 2000, 10_000)]
    assert sizes[0] == 0 and sizes[1] < 200 and max(sizes) < 2000
    assert {from_sketch(text) for text in ("", "?", "AAAA", "é")} == {bytes(2500)}


class Service:
    """Workers in memory, whose messages are their tenants' names."""

    def __init__(self, *, ordered=False, **options):
        self.url, self.options = f"memory://{uuid.uuid4().hex}", options
        self.topic = Topic("t", str, ordered=ordered)
        self.buses, self.down = [], set()
        self.starts, self.done, self.attempts = defaultdict(list), Counter(), set()

    def worker(self, **options):
        self.buses.append(bus := Bus(self.url))

        @bus.subscribe(self.topic, group="g", per=by_payload, **self.options, **options)
        async def handle(message: Message[str]):
            self.starts[message.payload].append(time.monotonic())
            self.attempts.add(message.attempt)
            await asyncio.sleep(0.01)
            if message.payload in self.down:
                raise ConnectionError
            self.done[message.payload] += 1

        return bus

    @contextlib.asynccontextmanager
    async def running(self, workers=1):
        async with contextlib.AsyncExitStack() as stack:
            for _ in range(workers):
                await stack.enter_async_context(self.worker().running())
            await asyncio.sleep(2)
            yield self

    async def send(self, names):
        await self.buses[0].publish_many(self.topic, [Outgoing(n, key=n) for n in names])

    def rate(self, name, seconds):
        return sum(at > time.monotonic() - seconds for at in self.starts[name]) / seconds

    async def warnings(self):
        return (await self.buses[0].health()).warnings.get("t/g", "")


@pytest.fixture
def copies(monkeypatch):
    """The length of each wait that was stored."""
    copies, park = [], CopyWriter.park

    async def counted(self, job, wait):
        copies.append(wait.delay)
        return await park(self, job, wait)

    monkeypatch.setattr(CopyWriter, "park", counted)
    return copies


@pytest.mark.parametrize("ordered", [False, True])
def test_a_rate_holds_for_three_workers_and_through_an_outage_of_the_state(ordered, monkeypatch):
    async def refuse(state, changes):
        raise Busy("An outage.")

    async def main():
        async with Service(ordered=ordered, rate="5/s").running(3) as service:
            await service.send(["a", "b"] * 600)
            await asyncio.sleep(10)
            for exchange in (MemoryState.exchange, refuse, MemoryState.exchange):
                monkeypatch.setattr(MemoryState, "exchange", exchange)
                await asyncio.sleep(35)
                assert [service.rate(name, 35) for name in "ab"] == pytest.approx([5, 5], rel=0.2)
            assert service.attempts == {1}

    World().run(main)


def test_a_tenant_that_reaches_one_worker_of_three_gets_its_whole_rate_there():
    async def main():
        service = Service(rate="5/s")
        idle = Bus(service.url), Bus(service.url)
        async with contextlib.AsyncExitStack() as stack:
            for bus in idle:
                bus.subscribe(service.topic, group="g", per=by_payload, rate="5/s")(print)
                await stack.enter_async_context(bus.running())
                [subscriber] = engine_of(bus).worker().subscribers
                await subscriber.keepers[0].stop_fetching()
            await stack.enter_async_context(service.running())
            await service.send(["a"] * 300)
            await asyncio.sleep(40)
            assert service.rate("a", 35) == pytest.approx(5, rel=0.1)
            assert len((await idle[0].groups())[0].workers) == 3

    World().run(main)


@pytest.mark.parametrize("ordered", [False, True])
def test_a_quiet_tenant_does_not_wait_behind_a_flood(ordered):
    async def main():
        async with Service(ordered=ordered, rate="1/s").running() as service:
            await service.send(["loud"] * 10_000 + ["quiet"])
            await asyncio.sleep(10)
            assert service.done["quiet"] == 1 and service.done["loud"] <= 12
            assert "rate (1 in all): 'loud'" in await service.warnings()

    World().run(main)


def test_tenants_are_forgotten_only_once_that_exceeds_no_rate(monkeypatch):
    monkeypatch.setattr(tenants, "_KEPT", 100)
    monkeypatch.setattr(tenants, "_MAX_TENANTS", 200)

    async def main():
        async with Service(rate="1/m").running() as service:
            [subscriber] = engine_of(service.buses[0]).worker().subscribers
            known = subscriber.dispatcher.steps.tenants._known
            await service.send([str(n) for n in range(400)] * 2)
            await asyncio.sleep(5)
            assert len(known) == 200 and "New tenants wait" in await service.warnings()
            await asyncio.sleep(500)
            assert service.done.total() == 800 and len(known) <= 200
            assert min(second - first for first, second in service.starts.values()) > 59.9

    World().run(main)


@pytest.mark.slow
def test_ten_thousand_tenants_keep_their_rates_in_a_small_heartbeat():
    async def main():
        async with Service(rate="4/m", breaker=Breaker()).running() as service:
            await service.send([str(n) for n in range(10_000)] * 2)
            await asyncio.sleep(14)
            assert service.done.total() == 10_000 and "10,000 in all" in await service.warnings()
            state = await engine_of(service.buses[0]).runtime().state.exchange()
            assert sum(map(len, state.entries.values())) < 3000
            await asyncio.sleep(10)
            assert service.done.total() == 20_000

    World().run(main)


@pytest.mark.parametrize(("ordered", "count"), [(False, 3000), (True, 50)])
def test_a_dead_tenant_waits_alone_spends_no_attempt_and_comes_back(ordered, count, copies, caplog):
    caplog.set_level(logging.INFO, "unibus")
    outage, retry = 1800, Retry(attempts=2)

    async def main():
        service = Service(ordered=ordered, breaker=Breaker(failures=1), retry=retry)
        async with service.running():
            service.down.add("dead\n")
            await service.send(["dead\n"] * count + ["well"] * 50)
            await asyncio.sleep(10)
            assert service.done == {"well": 50}
            assert "breaker (1 in all): 'dead\\n'" in await service.warnings()
            await asyncio.sleep(outage)
            assert service.rate("dead\n", outage) == pytest.approx(1 / 5, rel=0.4)
            service.down.clear()
            await asyncio.sleep(11)
            assert service.done["dead\n"] and "breaker" not in await service.warnings()
            async with asyncio.timeout(8 * outage + 250):
                while service.done["dead\n"] < count:
                    await asyncio.sleep(60)
            assert service.attempts == {1}

    World().run(main)
    assert ordered or len(copies) <= 3 * count
    assert [caplog.text.count(f"has {word}") for word in ("opened", "closed")] == [1, 1]


async def test_a_message_that_misses_the_handler_takes_no_token_under_bus_test():
    class Call(BaseModel):
        tenant: str

    bus, router, seen, topic = Bus(), Router(), [], Topic("calls", Call)
    group = router.group(topic, "g", rate="1/h", dedup=True, per=lambda m: m.payload.tenant)

    @group.on
    def handle(call: Call):
        seen.append(call.tenant)

    bus.include(router)
    async with BusTest(bus) as test:
        for id in ("a1", "a1", "a1", "a2", "a3", "b1"):
            await bus.publish(topic, Call(tenant=id[0]), id=id)
            await test.advance(0)
        assert seen == ["a", "b"]
        await test.idle()
        assert seen == ["a", "b", "a", "a"] and test.skipped == pytest.approx(7200, rel=0.05)


def test_it_works_without_async(bus):
    seen = []

    @bus.subscribe("t", group="g", rate="1/h", per=by_payload)
    def handle(name: str):
        seen.append(name)

    with BusTest(bus) as test:
        bus.sync.publish_many("t", ["a", "a", "b"])
        test.advance(60)
        assert sorted(seen) == ["a", "b"]
        test.idle()
        assert len(seen) == 3


@pytest.mark.parametrize(
    ("per", "error"),
    [(lambda m: m.headers["org"], "KeyError: 'org'"), (lambda m: m.key, "a str, not NoneType")],
)
async def test_a_message_without_a_tenant_is_a_dead_letter_that_says_so(per, error):
    bus, seen = Bus(), []

    @bus.subscribe("t", group="g", breaker=Breaker(failures=1), per=per)
    async def handle(number: int):
        seen.append(number)

    async with BusTest(bus) as test:
        await bus.publish("t", 1)
        await bus.publish("t", 2, key="a", headers={"org": "a"})
        await test.idle()
        [entry] = await test.dead()
        assert seen == [2] and entry.error.startswith("NoTenant: per") and error in entry.error


async def test_an_encrypted_topic_names_no_tenant_and_the_gauge_only_counts(caplog):
    reader, topic = InMemoryMetricReader(), Topic("t", str, encrypted=True)
    provider = MeterProvider([reader], shutdown_on_exit=False)
    bus = Bus(encryption_keys=["A" * 43 + "="], meter_provider=provider)

    @bus.subscribe(topic, group="g", breaker=Breaker(failures=1), per=by_payload)
    async def handle(name: str):
        raise ConnectionError(name)

    async with BusTest(bus) as test:
        await bus.publish_many(topic, [f"secret{n}" for n in range(8)])
        await test.advance(20)
        health, data = await bus.health(), reader.get_metrics_data()
        assert health.ok and "(8 in all)" in health.warnings["t/g"]
        assert "secret" not in f"{health}{caplog.text}{data.to_json()}"
        metrics = {each.name: each for each in data.resource_metrics[0].scope_metrics[0].metrics}
        points = metrics["unibus.tenants.waiting"].data.data_points
        assert {p.attributes["unibus.reason"]: p.value for p in points if p.value} == {"breaker": 8}


async def later(message): ...


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"rate": None}, "a rate or a breaker"),
        ({"delivery": "at-most-once"}, "at-least-once group"),
        ({"group": None}, "at-least-once group"),
        ({"per": "tenant"}, "plain function"),
        ({"per": later}, "plain function"),
        ({}, "a Batch mixes tenants"),
    ],
)
def test_what_cannot_work_is_refused(options, error):
    async def handle(batch: Batch[int]): ...

    with pytest.raises(ConfigError, match=error):
        Bus().subscribe("t", **{"group": "g", "rate": "1/s", "per": by_payload, **options})(handle)


@pytest.mark.parametrize("ordered", [False, True])
async def test_a_quiet_tenant_passes_a_limited_one_on_every_backend(url, namespace, ordered):
    bus, topic, seen = Bus(url, namespace=namespace), Topic("t", str, ordered=ordered), []

    @bus.subscribe(topic, group="g", rate="1/h", per=by_payload)
    async def handle(name: str):
        seen.append(name)

    async with bus.running():
        names = ["loud"] * (5 if ordered else 50) + ["quiet"]
        await bus.publish_many(topic, [Outgoing(name, key=name) for name in names])
        await until(lambda: len(seen) >= 2, "both tenants")
    assert sorted(seen) == ["loud", "quiet"]
