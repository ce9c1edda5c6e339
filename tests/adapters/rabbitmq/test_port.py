"""What the broker does that the adapter has to work around."""

import asyncio
import json
import time

import pytest

import localbrokers
from support.rig import envelope, send, take
from support.waiting import until
from unibus.driver import GroupSpec, NotFound, PublishRefused, SideQueue, TopicSpec, Url

pytestmark = pytest.mark.backends("rabbitmq")

TOPIC = TopicSpec("orders")
GROUP = GroupSpec(TOPIC, "g")


async def one_pass(transport, side, remove=lambda entry: False):
    browser, bodies = await transport.browse(side), []
    while page := await browser.next(300):
        bodies += [entry.body for entry in page]
        if unwanted := list(filter(remove, page)):
            await browser.remove(unwanted)
    await browser.close()
    return bodies


async def has_ready(transport, count):
    return (await transport.stats(GROUP)).ready == count


async def test_racing_declarations_agree_on_one_topic(rig):
    specs = [TopicSpec("orders", True, partitions, 60.5) for partitions in range(1, 6)]
    transports = [await rig.open() for _ in specs]
    found = await asyncio.gather(*map(lambda t, spec: t.declare_topic(spec), transports, specs))
    assert len(set(found)) == 1
    assert found[0] in specs
    assert await (await rig.open()).describe("orders") == found[0]


async def test_the_catalog_holds_the_topic_and_its_groups(rig, plain, namespace):
    await rig.declared(GroupSpec(TopicSpec("orders", True, 2, 60.0), "g"))
    await plain.set_qos(10)
    stream, inbox = await plain.get_queue(f"unibus:{namespace}:orders/catalog"), asyncio.Queue()
    await stream.consume(inbox.put, arguments={"x-stream-offset": "first"})
    topic, group = [json.loads((await inbox.get()).body) for _ in range(2)]
    settings = {"ordered": True, "partitions": 2, "retention": 60.0, "durable": True}
    assert topic == {"format": 1, "kind": "topic", "name": "orders", **settings}
    assert group == {"format": 1, "kind": "group", "name": "g", "partitions": 2}


async def test_a_returned_copy_is_not_confused_with_another_of_the_same_id(rig, plain, namespace):
    transport = await rig.declared(GroupSpec(TOPIC, "g", in_full=True))
    await plain.queue_delete(f"unibus:{namespace}:orders:g/wait-32s")
    same = {"ce-id": "same"}
    parked = [envelope("", same, not_before=time.time() + 100) for _ in range(2)]
    results = await transport.send(GROUP, [parked[0], envelope("", same), parked[1]])
    assert [type(result) for result in results] == [NotFound, type(None), NotFound]


async def test_a_park_is_not_confirmed_when_the_groups_queue_is_gone(rig, plain, namespace):
    transport = await rig.declared(GROUP)
    await plain.queue_delete(f"unibus:{namespace}:orders:g")
    with pytest.raises(NotFound):
        await transport.send(GROUP, [envelope("", not_before=time.time() + 100)])


async def test_a_copy_passes_the_same_wait_queue_again_and_again(rig):
    transport = await rig.declared(GROUP)
    receiver, headers = await transport.receiver(GROUP, 1), {"ce-id": "1", "x-death": "mine"}
    carried = headers
    for _ in range(3):
        copy = envelope("", headers=carried, not_before=time.time() + 0.25)
        assert await transport.send(GROUP, [copy]) == [None]
        (delivery,) = await take(receiver, 1)
        await receiver.ack([delivery])
        carried = delivery.headers
        assert carried == headers
    await receiver.close()


async def test_a_failed_batch_costs_other_destinations_nothing(rig):
    transport = await rig.declared(GROUP)
    for _ in range(3):
        missing, fine = await asyncio.gather(
            transport.send(TopicSpec("missing"), [envelope("") for _ in range(256)]),
            transport.send(TOPIC, [envelope("") for _ in range(256)]),
        )
        assert {type(result) for result in missing} == {NotFound}
        assert set(fine) == {None}


async def test_headers_beyond_one_frame_are_refused_and_the_connection_lives(rig):
    transport = await rig.declared(GROUP)
    huge, fine = await transport.send(
        TOPIC, [envelope("", headers={"a": "b" * 200_000}), envelope("")]
    )
    assert isinstance(huge, PublishRefused)
    assert fine is None
    await transport.check()


async def test_acknowledging_out_of_order_leaves_exactly_the_rest(rig):
    transport = await rig.declared(GROUP)
    await transport.send(TOPIC, [envelope(b"%d" % number) for number in range(8)])
    receiver = await transport.receiver(GROUP, 8)
    held = await take(receiver, 8)
    await receiver.ack([held[index] for index in (4, 1, 0, 6)])
    await receiver.ack([held[2]])
    await receiver.close()
    await transport.send(TOPIC, [envelope(b"last")])
    receiver = await transport.receiver(GROUP, 8)
    assert {delivery.body for delivery in await take(receiver, 4)} == {b"3", b"5", b"7", b"last"}
    await receiver.close()


@pytest.mark.parametrize("receiving", [True, False])
async def test_releasing_one_delivery_leaves_the_others_held(rig, receiving):
    transport = await rig.declared(GROUP)
    await send(transport, TOPIC, *range(4))
    receiver = await rig.join(transport, GROUP, window=8)
    held = await take(receiver, 4)
    for _ in range(2):
        released = held.pop()
        if receiving:
            (again,), _ = await asyncio.gather(take(receiver, 1), receiver.release([released]))
        else:
            await receiver.release([released])
            await until(lambda: has_ready(transport, 1))
            (again,) = await take(receiver, 1)
        assert again.body == released.body
        await receiver.ack([again])
    assert not any(delivery.lost or delivery.recalled for delivery in held)
    await receiver.ack(held)
    await receiver.close()
    assert await has_ready(transport, 0)


async def test_a_window_of_messages_that_the_core_has_set_aside_keeps_no_others_out(rig):
    transport = await rig.declared(GROUP)
    await send(transport, TOPIC, *range(30))
    receiver = await rig.join(transport, GROUP, window=10)
    set_aside = await take(receiver, 10)
    assert len(set_aside + await take(receiver, 10)) == 20


async def test_a_receiver_buffers_by_bytes_and_still_fills_its_window_on_demand(rig):
    group = GroupSpec(TOPIC, "g", prefetch_bytes=40_000)
    transport = await rig.declared(group)
    await send(transport, TOPIC, *[bytes(10_000)] * 100)
    receiver = await rig.join(transport, group, 50)
    await until(lambda: has_ready(transport, 96))
    await take(receiver, 50)
    await until(lambda: has_ready(transport, 50))  # A queue that is slow to answer counts as empty.


async def test_a_receiver_takes_no_more_once_large_messages_have_followed_small_ones(rig):
    group = GroupSpec(TOPIC, "g", prefetch_bytes=40_000)
    transport = await rig.declared(group)
    receiver = await rig.join(transport, group, 20)
    await send(transport, TOPIC, *[b"small"] * 20)
    await receiver.ack(await take(receiver, 20))
    await send(transport, TOPIC, *[bytes(10_000)] * 60)
    # The broker goes on counting a cancelled consumer while it holds messages.
    feed = receiver._feeds[f"unibus:{rig.namespace}:orders:g"]
    await until(lambda: not feed.consumers)
    seen = set()
    for _ in range(60):
        (delivery,) = await take(receiver, 1)
        seen.add(delivery.broker_id)
        await receiver.ack([delivery])
    assert len(seen) == 60


async def test_nothing_vanishes_at_the_default_delivery_limit(rig):
    transport = await rig.declared(GROUP)
    await transport.send(TOPIC, [envelope("")])
    await transport.send(SideQueue(GROUP), [envelope(b"dead")])
    for count in range(1, 24):
        assert await one_pass(transport, SideQueue(GROUP)) == [b"dead"]
        receiver = await transport.receiver(GROUP, 1)
        assert (await take(receiver, 1))[0].count == count
        await receiver.close()


async def test_a_pass_covers_more_entries_than_one_consumer_may_hold(rig):
    transport, side = await rig.declared(GROUP), SideQueue(GROUP)
    bodies = [b"%d" % number for number in range(2500)]
    for start in range(0, len(bodies), 250):
        await transport.send(side, [envelope(body) for body in bodies[start : start + 250]])
    assert await one_pass(transport, side, lambda entry: int(entry.body) % 2) == bodies
    assert sorted(await one_pass(transport, side), key=int) == bodies[::2]


async def test_a_silent_worker_loses_its_message_but_not_before_its_lease(rig, url):
    group = GroupSpec(TOPIC, "g", lease=2)
    transport, parsed = await rig.declared(group), Url.parse(url)
    host, number = parsed.addresses(5672)[0]
    await transport.send(TOPIC, [envelope("")])
    with localbrokers.Proxy(number) as proxy:
        distant = await rig.open(url.replace(f"{host}:{number}", f"127.0.0.1:{proxy.port}"))
        silent = await distant.receiver(group, 1)
        held = await take(silent, 1)
        other = await transport.receiver(group, 1)
        renewed = time.monotonic()
        await silent.extend(held)
        proxy.stall()
        assert (await take(other, 1))[0].count == 2
        assert time.monotonic() - renewed >= silent.lease >= group.lease
        await silent.close()
        await other.close()
