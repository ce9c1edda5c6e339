"""A partition's window: handing it over and handing it back."""

import asyncio
import random
from dataclasses import replace

import pytest

from support import released
from support.rig import send, take
from support.waiting import until
from unibus import Message, Retry, Topic
from unibus.driver import GroupSpec, TopicSpec
from unibus_rabbitmq import receiver as receiver_module

pytestmark = pytest.mark.backends("rabbitmq")

TOPIC = TopicSpec("orders", ordered=True, partitions=1)
GROUP = GroupSpec(TOPIC, "g")
ORDERS = Topic("orders", int, ordered=True, partitions=1)


@pytest.fixture(autouse=True)
def brisk(monkeypatch):
    monkeypatch.setattr(receiver_module, "CLAIM_INTERVAL", 0.2)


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


@pytest.mark.parametrize("format_1", [True, False])
async def test_both_formats_have_the_same_window(rig, format_1, window=256):
    if format_1:
        await released.declare_format_1(rig.url, rig.namespace, GROUP)
    transport = await rig.declared(GROUP)
    await send(transport, TOPIC, *range(300), key="k")
    worker = await rig.open(provision=False)
    receiver = await rig.join(worker, GROUP, 1000)
    assert receiver.partition_window == window
    assert numbers(await take(receiver, window)) == list(range(window))
    assert (await worker.stats(GROUP)).ready == 300 - window


async def test_a_partition_of_format_1_keeps_its_order_and_gives_up_an_anchor(rig, plain, claim):
    await released.declare_format_1(rig.url, rig.namespace, GROUP)
    await send(await rig.open(), TOPIC, *range(3), key="k")
    queue = await plain.get_queue(f"unibus:{rig.namespace}:orders:g/0")
    await plain.set_qos(prefetch_count=1)
    await queue.consume((held := asyncio.Queue()).put)
    await held.get()
    await plain.close()
    transport = await rig.declared(GROUP)
    owner = await rig.join(transport, GROUP)
    anchor, *rest = await take(owner, 3)
    assert (numbers([anchor, *rest]), anchor.takeover) == ([0, 1, 2], True)
    anchor.anchor = True
    await owner.ack(rest)
    claim(1)
    newcomer = await rig.join(transport, GROUP)
    await until(lambda: anchor.recalled)
    await owner.release([anchor])
    assert [(d.body, d.takeover) for d in await take(newcomer, 1)] == [(b"0", True)]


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
            await until(lambda: len(seen) == 2)
    assert seen == [("first", 0), ("second", 2)]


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


async def test_a_group_moves_to_format_2_as_the_docs_say(rig, bus):
    await released.declare_format_1(rig.url, rig.namespace, GROUP)
    old, seen = bus(), []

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
