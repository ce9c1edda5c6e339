"""An error between the handler and the acknowledgement has a backoff, an end and a warning."""

import asyncio
import ctypes
import logging

import pytest

from support.waiting import until
from unibus import Batch, Bus, Busy, Message, PublishRefused, Retry, Topic
from unibus._engine.consume import copies, dispatcher
from unibus.driver import GroupSpec, SideQueue
from unibus.testing import BusTest
from unibus_memory.receiver import MemoryReceiver
from unibus_memory.transport import MemoryTransport

TWICE = Retry(attempts=2, delay=0.01)


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(dispatcher, "_AFTER_OWN_ERROR", 0.01)
    monkeypatch.setattr(copies, "_AFTER_REFUSAL", 0.01)


@pytest.fixture
def refuse(monkeypatch):
    """Set `.error(destination, envelope)` to give the broker's answer to a send."""
    store = MemoryTransport.send

    async def send(self, destination, batch):
        return [
            send.error(destination, envelope) or (await store(self, destination, [envelope]))[0]
            for envelope in batch
        ]

    send.error = lambda destination, envelope: None
    monkeypatch.setattr(MemoryTransport, "send", send)
    return send


async def dead(bus):
    return await until(bus.dead_letters("t", "g").list)


@pytest.mark.parametrize("kind", ["async", "plain", "batch"])
@pytest.mark.parametrize("error", [GeneratorExit, SystemExit, asyncio.CancelledError])
async def test_any_exception_is_one_failed_attempt(bus, kind, error):
    runs = []

    def plain(number: int):
        runs.append(number)
        raise error

    async def single(number: int):
        plain(number)

    async def batch(numbers: Batch[int]):
        plain(1)

    handler = {"async": single, "plain": plain, "batch": batch}[kind]
    bus.subscribe("t", group="g", retry=TWICE)(handler)
    async with bus.running():
        await bus.publish("t", 1)
        (entry,) = await dead(bus)
    assert (runs, entry.error) == ([1, 1], error.__name__)


class BrokenRetry(Retry):
    def backoff(self, attempt):
        raise OverflowError("no such time")


async def broken_policy(bus, runs):
    @bus.subscribe("t", group="g", retry=BrokenRetry(attempts=3))
    async def handler(message: Message[int]):
        runs.append(message.attempt)
        raise ValueError


async def cancels_itself(bus, runs):
    @bus.subscribe("t", group="g", retry=Retry(attempts=3, delay=0.01))
    async def handler(message: Message[int]):
        runs.append(message.attempt)
        asyncio.current_task().cancel()
        raise ValueError


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("subscribe", [broken_policy, cancels_itself])
async def test_an_error_outside_the_handler_ends_in_a_dead_letter(bus, subscribe, ordered):
    runs = []
    async with bus:
        await bus.publish(Topic("t", ordered=ordered), 0, key="k")
        await subscribe(bus, runs)
        async with bus.running():
            await bus.publish("t", 1, key="k")
            await dead(bus)
            warnings = (await bus.health()).warnings
    assert sorted(set(runs)) == [1, 2, 3]
    assert "An error outside the handler" in warnings["t/g"]


@pytest.mark.parametrize("after", [None, 0], ids=["at once", "from a timer"])
async def test_a_cancellation_left_by_a_handler_does_not_cut_its_backoff_short(bus, after):
    topic, runs = Topic("t", ordered=True), []

    @bus.subscribe(topic, group="g", retry=Retry(attempts=2, delay=3600))
    async def handler(message: Message[int]):
        runs.append(message.attempt)
        if len(runs) == 1:
            cancel = asyncio.current_task().cancel
            cancel() if after is None else asyncio.get_running_loop().call_later(after, cancel)
            raise ValueError

    async with BusTest(bus) as test:
        await bus.publish(topic, 1, key="k")
        await test.idle()
    assert runs == [1, 2]


@pytest.mark.parametrize("turns", range(30))
async def test_idle_waits_for_an_ordered_retry_at_whichever_turn_of_the_loop_it_begins(bus, turns):
    topic, runs = Topic("t", ordered=True), []

    @bus.subscribe(topic, group="g", retry=Retry(attempts=2, delay=3600))
    async def handler(message: Message[int]):
        runs.append(message.attempt)
        for _ in range(turns):
            await asyncio.sleep(0)
        if message.attempt == 1:
            raise ValueError

    async with BusTest(bus) as test:
        await bus.publish(topic, 1, key="k")
        await test.idle()
        assert runs == [1, 2]


async def test_a_logging_filter_that_raises_does_not_repeat_a_message(bus, monkeypatch):
    runs = []

    def explode(record):
        raise RuntimeError("a broken filter")

    @bus.subscribe("t", group="g", retry=TWICE)
    async def handler(number: int):
        runs.append(number)
        raise ValueError

    monkeypatch.setattr(logging.getLogger("unibus"), "filters", [explode])
    async with bus.running():
        await bus.publish("t", 1)
        await dead(bus)
        assert "a broken filter" in (await bus.health()).warnings["t/g"]
    assert runs == [1, 1]


async def test_a_retry_that_the_broker_will_never_take_waits_in_the_worker(bus, refuse):
    refuse.error = lambda to, _: PublishRefused("too large") if isinstance(to, GroupSpec) else None

    @bus.subscribe("t", group="g", retry=TWICE)
    async def handler(number: int):
        raise ValueError

    async with bus.running():
        await bus.publish("t", 1)
        (entry,) = await dead(bus)
        assert "too large" in (await bus.health()).warnings["t/g"]
    assert entry.attempts == 2


async def test_a_dead_letter_with_no_room_for_its_error_is_kept_without(bus, refuse):
    refuse.error = lambda _, e: PublishRefused("too large") if "unibus-error" in e.headers else None
    bus.subscribe("t", group="g", retry=Retry(attempts=1))(lambda _: 1 / 0)
    async with bus.running():
        await bus.publish("t", 1, id="m")
        (entry,) = await dead(bus)
    assert (entry.id, entry.body) == ("m", b"1")


async def test_a_refused_dead_letter_is_held_and_shows_in_health(bus, refuse):
    refuse.error = lambda to, _: PublishRefused("no right") if isinstance(to, SideQueue) else None
    runs = []

    @bus.subscribe("t", group="g", retry=Retry(attempts=1))
    async def handler(number: int):
        runs.append(number)
        raise ValueError

    async def reason():
        return (await bus.health()).reasons.get("t/g")

    async with bus.running():
        await bus.publish("t", 1)
        assert "no right" in await until(reason)
        refuse.error = lambda *_: None
        await dead(bus)
        assert (await bus.health()).ok
    assert runs == [1]


async def test_redelivered_messages_drain_from_a_broker_that_stores_nothing(
    bus, refuse, monkeypatch
):
    runs, receive = [], MemoryReceiver.receive

    async def redeliver(self, limit):
        for delivery in (deliveries := await receive(self, limit)):
            delivery.count = 5
        return deliveries

    monkeypatch.setattr(MemoryReceiver, "receive", redeliver)
    monkeypatch.setattr("unibus._engine.consume.crashes._WRITE_TIMEOUT", 0.05)
    bus.subscribe("t", group="g")(runs.append)
    async with bus:
        await bus.publish("t", 1)
        refuse.error = lambda *_: Busy("the disk is full")
        async with bus.running():
            await until(lambda: runs)
            assert "the disk is full" in (await bus.health()).warnings["t/g"]


@pytest.mark.parametrize("takes", [int, Message[int], Batch[int]])
async def test_a_handler_that_holds_the_gil_past_its_lease_runs_once(tmp_path, takes):
    bus, runs = Bus(f"sqlite:///{tmp_path}/bus.db"), []

    def handler(argument):
        runs.append(argument)
        ctypes.PyDLL(None).usleep(1_300_000)

    async def drained():
        stats = await bus.stats("t", "g")
        return runs and not (stats.ready or stats.in_flight)

    handler.__annotations__["argument"] = takes
    bus.subscribe("t", group="g", lease=1)(handler)
    async with bus.running():
        await bus.publish("t", 1, id="slow")
        await until(drained)
        assert "'slow'" in (await bus.health()).warnings["t/g"]
        assert await bus.dead_letters("t", "g").list() == []
    assert len(runs) == 1
