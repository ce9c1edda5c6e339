"""A partition's window: handing it over, handing it back, and keeping the release out of it."""

import asyncio
import random
from dataclasses import replace

import pytest

from support import released
from support.rig import send, take
from support.waiting import until
from unibus import Message, Retry, Topic
from unibus.driver import GroupSpec, SideQueue, Stats, TopicSpec
from unibus_rabbitmq import handover
from unibus_rabbitmq import receiver as receiver_module

pytestmark = pytest.mark.backends("rabbitmq")

TOPIC = TopicSpec("orders", ordered=True, partitions=1)
GROUP = GroupSpec(TOPIC, "g")
ORDERS = Topic("orders", int, ordered=True, partitions=1)

RELEASE = """
import asyncio, sys
from unibus import Bus, Topic, UnibusError

async def main(url, namespace):
    topic = Topic("orders", int, ordered=True, partitions=1)

    async def work(**settings):
        bus = Bus(url, namespace=namespace, **settings)

        @bus.subscribe(topic, group="g")
        async def handle(number: int) -> None:
            print("handled")

        async with bus.running():
            pass

    async def redrive():
        async with Bus(url, namespace=namespace) as bus:
            return await bus.dead_letters("orders", "g").redrive()

    # With another retention, the broker might name only that difference, which is tolerated.
    other = work(dead_letter_retention=60)
    for step in (work(provision=False), redrive(), work(), other, redrive()):
        try:
            print(await step)
        except UnibusError as error:
            print(type(error).__name__)
    async with Bus(url, namespace=namespace) as bus:
        await bus.publish(topic, 7, key="k")

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr(handover, "INTERVAL", 0.2)


@pytest.fixture
def claim(monkeypatch, version):
    """Sets the priority of whoever joins a partition first from now on. Each keeps its own."""
    if version < (4, 0):
        pytest.skip("one worker has every partition")
    claims, following = {}, [0]
    monkeypatch.setattr(
        receiver_module, "priority", lambda position, *_: claims.setdefault(position, following[0])
    )
    return lambda priority: following.__setitem__(0, priority)


def numbers(deliveries):
    return [int(delivery.body) for delivery in deliveries]


@pytest.mark.parametrize(("queue_format", "window"), [(1, 1), (2, 256)])
async def test_a_worker_learns_the_window_from_the_broker(rig, queue_format, window):
    await rig.declared(GROUP, queue_format=queue_format)
    transport = await rig.declared(GROUP, queue_format=3 - queue_format)
    await send(transport, TOPIC, *range(300), key="k")
    worker = await rig.open(provision=False, queue_format=3 - queue_format)
    receiver = await rig.join(worker, GROUP, 1000)
    assert receiver.partition_window == window
    assert numbers(await take(receiver, window)) == list(range(window))
    assert (await worker.stats(GROUP)).ready == 300 - window


async def test_processes_that_prefer_different_formats_make_one_set_of_queues(rig):
    racers = [await rig.declared(TOPIC, queue_format=number) for number in (1, 2, 1, 2)]
    await asyncio.gather(*(racer.declare_group(GROUP) for racer in racers))
    stem, control = f"unibus:{rig.namespace}:orders:g", racers[0]._connection("control")
    assert await control.has_queue(f"{stem}/0") != await control.has_queue(f"{stem}/v2/0")
    await send(racers[0], TOPIC, 1, key="k")
    assert numbers(await take(await rig.join(racers[1], GROUP), 1)) == [1]


async def test_each_owner_gets_exactly_what_is_unacknowledged_in_order(rig):
    transport, owed, chance = await rig.declared(GROUP), list(range(900)), random.Random(1)
    await send(transport, TOPIC, *owed, key="k")
    while owed:
        receiver = await transport.receiver(GROUP, 256)
        held = await take(receiver, min(len(owed), 256))
        assert numbers(held) == owed[:256]
        for delivery in chance.sample(held, min(len(held), 150)):
            await receiver.ack([delivery])
            owed.remove(int(delivery.body))
        await receiver.close()


@pytest.mark.parametrize("temporary", [False, True])
async def test_a_release_returns_the_partition_once_the_rest_is_settled(rig, temporary):
    group = replace(GROUP, temporary=temporary)
    transport = await rig.declared(TOPIC if temporary else group)
    receiver = await rig.join(transport, group)
    await send(transport, TOPIC, *range(5), key="k")
    running, released_first, waiting = await take(receiver, 3)
    await receiver.release([released_first])
    assert running.recalled
    assert waiting.recalled
    await receiver.release([waiting])
    await receiver.ack([running])
    assert numbers(await take(receiver, 4)) == [1, 2, 3, 4]


async def test_a_stuck_key_does_not_hold_up_a_partition_that_moves(bus, claim):
    first, second, seen = bus(), bus(), []
    for name, worker in (("first", first), ("second", second)):

        async def handle(message: Message[int], name=name) -> None:
            seen.append((name, message.payload))
            if message.key == "stuck":
                raise OSError("down")

        worker.subscribe(ORDERS, group="g", retry=Retry(delay=600, max_delay=600))(handle)
    async with first.running():
        for number in (0, 1):
            await first.publish(ORDERS, number, key="stuck")
        await until(lambda: seen)
        claim(1)
        async with second.running():
            await first.publish(ORDERS, 2, key="other")
            await until(lambda: len(seen) == 3)
            # Here, since the stuck key goes back to the first worker when the second stops.
            assert sorted(seen) == [("first", 0), ("second", 0), ("second", 2)]


async def test_a_partition_moves_only_after_its_running_handler_and_says_so(
    rig, claim, heard, monkeypatch
):
    monkeypatch.setattr(receiver_module, "SLOW_HAND_BACK", 0.01)
    transport = await rig.declared(GROUP)
    owner = await rig.join(transport, GROUP)
    await send(transport, TOPIC, 0, 1, key="k")
    running, waiting = await take(owner, 2)
    claim(1)
    newcomer = await rig.join(transport, GROUP)
    await send(transport, TOPIC, 2, key="k")
    await until(lambda: waiting.recalled)
    await owner.release([waiting])
    assert "g/v2/0" in await until(lambda: heard.warnings.get("hand-over"))
    assert not running.lost
    await owner.ack([running])
    assert numbers(await take(newcomer, 2)) == [1, 2]
    assert not heard.warnings


async def test_a_worker_with_no_room_gives_a_newcomer_its_share(rig, claim):
    transport = await rig.declared(GROUP)
    await send(transport, TOPIC, *range(300), key="k")
    await rig.join(transport, GROUP)
    claim(1)
    assert numbers(await take(await rig.join(transport, GROUP), 256)) == list(range(256))


async def test_the_release_can_only_publish_to_a_windowed_group(rig, url, plain, tmp_path, version):
    if version >= (4, 3):
        pytest.skip("the release does not run on RabbitMQ 4.3")
    transport = await rig.declared(GROUP)
    await send(transport, SideQueue(GROUP), 1, headers={"ce-id": "1", "ce-partitionkey": "k"})
    (script := tmp_path / "release.py").write_text(RELEASE)
    outcomes = (await released.run(script, url, rig.namespace)).split()
    assert outcomes == ["NotFound", "NotFound", "ConfigError", "ConfigError", "0"]

    # What its declarations left behind is not bound, and confuses nobody.
    stray = await plain.declare_queue(f"unibus:{rig.namespace}:orders:g/0", passive=True)
    assert stray.declaration_result.message_count == 0
    await transport.declare_group(GROUP)
    assert await transport.stats(GROUP) == Stats(ready=1, delayed=0, dead=1)
    assert numbers(await take(await rig.join(transport, GROUP), 1)) == [7]


async def test_a_group_moves_to_format_2_as_the_docs_say(rig, bus):
    old, seen = bus(options={"queue_format": 1}), []

    @old.subscribe(ORDERS, group="g")
    async def handle(number: int) -> None:
        seen.append(number)

    async with old.running():
        for number in (0, 1):
            await old.publish(ORDERS, number, key="k")
        await until(lambda: len(seen) == 2)
    async with bus() as operator:
        stats = await operator.stats("orders", "g")
        assert (stats.ready, stats.dead) == (0, 0)
        await operator.delete_group("orders", "g")

    new, together = bus(), asyncio.Barrier(2)

    @new.subscribe(ORDERS, group="g")
    async def meet(number: int) -> None:
        await together.wait()
        seen.append(number)

    async with new.running():
        await new.publish(ORDERS, 2, key="k")
        await new.publish(ORDERS, 3, key="other")
        await until(lambda: len(seen) == 4)
    assert sorted(seen) == [0, 1, 2, 3]
