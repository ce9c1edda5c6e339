"""What a worker holds, and what it says of keys that do not move."""

import asyncio

import pytest

from support.waiting import until
from unibus import Batch, ConfigError, Message, Outgoing, Retry, Topic
from unibus._engine.consume import copies, monitor
from unibus_memory.receiver import MemoryReceiver


@pytest.mark.parametrize(("size", "held"), [(10, 502), (100_000, 12), (3_000_000, 3)])
async def test_waiting_messages_are_bounded_by_bytes_as_well_as_by_count(bus, size, held):
    gate, done, count = asyncio.Event(), [], 2 * held

    @bus.subscribe("t", group="g", concurrency=2, prefetch=500, prefetch_bytes=1_000_000)
    async def handler(body: bytes):
        await gate.wait()
        done.append(len(body))

    async def in_flight():
        return (await bus.stats("t", "g")).in_flight

    async def full():
        return await in_flight() >= held

    async with bus.running():
        await bus.publish_many("t", [bytes(size)] * count)
        await until(full)
        for _ in range(20):
            await asyncio.sleep(0)
        assert await in_flight() == held
        gate.set()
        await until(lambda: len(done) == count)


async def test_a_small_bound_on_bytes_does_not_lower_the_concurrency(bus):
    running = []

    @bus.subscribe("t", group="g", concurrency=8, prefetch_bytes=1)
    async def handler(body: bytes):
        running.append(body)
        await until(lambda: len(running) == 8)

    async with bus.running():
        await bus.publish_many("t", [bytes(1000)] * 8)
        await until(lambda: len(running) == 8)


def test_the_bound_on_bytes_is_a_positive_number(bus):
    with pytest.raises(ConfigError, match="prefetch_bytes must be a whole number of 1 or more"):
        bus.subscribe("t", group="g", prefetch_bytes="32MB")


async def test_a_fresh_message_passes_delayed_ones_that_are_being_parked(bus, monkeypatch):
    stored, done, park = asyncio.Event(), [], copies.CopyWriter.park

    async def slow_park(*arguments):
        await stored.wait()
        return await park(*arguments)

    monkeypatch.setattr(copies.CopyWriter, "park", slow_park)

    @bus.subscribe("t", group="g", concurrency=1, prefetch=0)
    async def handler(number: int):
        done.append(number)

    async def parked():
        return (await bus.stats("t", "g")).delayed == 200

    async with bus.running():
        await bus.publish_many("t", [Outgoing(0, delay=3600)] * 200 + [1])
        await until(lambda: done)
        stored.set()
        await until(parked)
    assert done == [1]


async def test_a_batch_still_gathers_where_order_holds_nothing_back(bus):
    topic, batches = Topic("t", ordered=True, key=str), []

    @bus.subscribe(topic, group="g", batch_size=3, batch_wait=600)
    async def handler(batch: Batch[int]):
        batches.append(batch.payloads)

    async with bus.running():
        for number in range(3):
            await bus.publish(topic, number)
            await asyncio.sleep(0.02)  # Its chance to go early.
        assert await until(lambda: batches) == [[0, 1, 2]]


async def test_a_batch_does_not_wait_for_a_partition_whose_window_is_full(bus, monkeypatch):
    monkeypatch.setattr(MemoryReceiver, "partition_window", 2)
    topic, batches = Topic("t", ordered=True, key=str, partitions=1), []

    @bus.subscribe(topic, group="g", batch_wait=600)
    async def handler(batch: Batch[int]):
        batches.append(batch.payloads)

    async with bus.running():
        await bus.publish_many(topic, [0, 1])
        assert await until(lambda: batches) == [[0, 1]]


async def test_a_failing_key_is_named_and_a_slow_one_that_holds_up_nothing_is_not(bus, monkeypatch):
    monkeypatch.setattr(monitor, "STUCK_AFTER", 0.05)
    monkeypatch.setattr(MemoryReceiver, "partition_window", 2)
    topic, mended = Topic("t", ordered=True, partitions=1), asyncio.Event()

    @bus.subscribe(topic, group="g", retry=Retry(attempts=10**6, delay=0.01, factor=1))
    async def handler(message: Message[int]):
        if message.key == "slow":
            await mended.wait()
        elif not mended.is_set():
            raise ValueError

    async def warning(word=""):
        text = (await bus.health()).warnings.get("t/g", "")
        return text if word in text else ""

    async def calm():
        return not await warning()

    async with bus.running():
        await bus.publish_many(topic, [Outgoing(1, key="slow"), Outgoing(1, key="a\n", id="m")])
        text = await until(warning)
        assert "key 'a\\n' (message 'm', attempt " in text
        assert "slow" not in text
        await bus.publish(topic, 1, key="b")
        assert "key 'b'" in await until(lambda: warning("key 'b'"))
        assert (await bus.health()).ok
        mended.set()
        await until(calm)
