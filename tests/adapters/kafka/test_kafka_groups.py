"""Offsets, rebalances, delivery counts and parking, through the port."""

import asyncio
import time
from dataclasses import replace

import pytest
from aiokafka import TopicPartition

from support.waiting import until
from unibus.driver import BrokerError, GroupSpec, SideQueue, Stats, TopicSpec
from unibus_kafka.client import admin

pytestmark = pytest.mark.backends("kafka")

ONE = GroupSpec(TopicSpec("orders", partitions=1), "g")
ORDERED = GroupSpec(TopicSpec("orders", ordered=True, partitions=2), "g")


def numbers(*span):
    return [b"%d" % n for n in range(*span)]


def bodies(deliveries):
    return [delivery.body for delivery in deliveries]


async def committed(rig, transport, group=ONE):
    tp = TopicPartition(rig.names(transport, group.topic)[0], 0)
    found = await rig.admin.list_consumer_group_offsets(rig.names(transport, group)[0], None, [tp])
    return found[tp].offset


async def vanish(transport, receiver):
    """What the broker does to a dead worker once its lease has run out."""
    await admin.evict(transport._cluster, receiver.names.consumers, receiver.client_id)
    await receiver.close()


async def test_a_commit_never_passes_an_unfinished_record(rig):
    transport = await rig.declared(ONE)
    await rig.send(transport, ONE.topic, *numbers(4))
    receiver = await transport.receiver(ONE, 8)
    a, b, c, d = await rig.take(receiver, 4)
    await receiver.ack([d, a, c])
    await receiver.flush()
    assert await committed(rig, transport) == 1
    assert await transport.stats(ONE) == Stats(ready=0, in_flight=1, delayed=0, dead=0)
    await receiver.ack([b])

    async def caught_up():
        return await committed(rig, transport) == 4

    await until(caught_up)


async def test_a_clean_stop_repeats_nothing_and_counts_nothing(rig):
    transport = await rig.declared(ONE)
    await rig.send(transport, ONE.topic, *numbers(6))
    receiver = await transport.receiver(ONE, 8)
    held = await rig.take(receiver, 5)
    await receiver.ack([held[1], held[2], held[4]])
    await receiver.close()
    again = await rig.take(await transport.receiver(ONE, 8), 3)
    assert [(d.body, d.count) for d in again] == [(b"0", 1), (b"3", 1), (b"5", 1)]


async def test_each_crash_is_counted_for_what_could_have_been_held(rig):
    transport = await rig.declared(ONE)
    await rig.send(transport, ONE.topic, *numbers(40))
    for count in (1, 2, 3):
        receiver = await transport.receiver(ONE, 2)
        assert [d.count for d in await rig.take(receiver, 2)] == [count, count]
        await vanish(transport, receiver)
    counts = [d.count for d in await rig.take(await transport.receiver(ONE, 64), 40)]
    assert counts == [4] * 2 + [2] * 8 + [1] * 30


async def test_an_anchor_is_outrun_and_makes_no_suspects_of_later_records(rig, monkeypatch):
    monkeypatch.setattr("unibus_kafka.partition.MAX_GAP", 50)
    transport = await rig.declared(ORDERED)
    await rig.send(transport, ORDERED.topic, *numbers(301), partition=0)
    receiver = await transport.receiver(ORDERED, 256)
    (anchor,) = await rig.take(receiver, 1)
    anchor.anchor = True
    for _ in range(30):
        await receiver.ack(await rig.take(receiver, 10))
    await receiver.flush()
    await vanish(transport, receiver)
    assert anchor.lost
    successor = await transport.receiver(ORDERED, 256)
    (first,) = await rig.take(successor, 1)
    first.anchor = True
    await rig.send(transport, ORDERED.topic, b"new", partition=0)
    got = [(d.body, d.count, d.takeover) for d in [first, *await rig.take(successor, 1)]]
    assert got == [(b"0", 2, True), (b"new", 1, False)]


async def test_a_commit_that_collides_with_a_rebalance_does_not_stop_consumption(rig):
    transport = await rig.declared(ONE)
    await rig.send(transport, ONE.topic, *numbers(2))
    receiver = await transport.receiver(ONE, 8)
    first, second = await rig.take(receiver, 2)
    await admin.evict(transport._cluster, receiver.names.consumers)
    await receiver.ack([first])
    with pytest.raises(BrokerError, match="rebalance"):
        await receiver.flush()
    assert second.lost
    assert bodies(await rig.take(receiver, 2)) == numbers(2)


async def test_a_redrive_reaches_the_owner_of_its_partition(rig):
    transport = await rig.declared(ORDERED)
    receivers = [await transport.receiver(ORDERED, 10) for _ in range(2)]
    for partition in (0, 1):
        await rig.send(transport, ORDERED.topic, b"new", partition=partition)
        await rig.send(transport, ORDERED, b"redriven", partition=partition)
    for receiver in receivers:
        one, other = await rig.take(receiver, 2)
        assert one.partition == other.partition
        assert {one.body, other.body} == {b"new", b"redriven"}


async def test_a_stuck_partition_is_capped_and_buffers_stay_small(rig):
    transport = await rig.declared(ORDERED)
    for _ in range(5):
        await rig.send(transport, ORDERED.topic, *[bytes(1000)] * 1000, partition=0)
    receiver = await transport.receiver(ORDERED, 12)
    await rig.take(receiver, 12)
    for body in numbers(3):
        await rig.send(transport, ORDERED.topic, body, partition=1)
        assert bodies(await receiver.receive(12)) == [body]
    assert sum(len(p.buffer) for p in receiver._assignment.partitions.values()) < 250


@pytest.mark.parametrize(("size", "batch"), [(1000, 5), (50_000, 2)])
async def test_what_is_out_and_what_is_buffered_keep_to_prefetch_bytes(rig, size, batch):
    share = 30_000
    group = replace(ORDERED, prefetch_bytes=2 * share)
    transport = await rig.declared(group)
    for _ in range(30):
        await rig.send(transport, group.topic, *[bytes(size)] * batch, partition=0)
    receiver = await rig.join(transport, group, 256)
    held = await rig.take(receiver, -(-share // size))
    for body in numbers(3):
        await rig.send(transport, group.topic, body, partition=1)
        assert bodies(await rig.take(receiver, 1)) == [body]
    # What the client has fetched and not yet handed over counts too.
    raw = await receiver._consumer.getmany()
    kept = [len(r.value) for records in raw.values() for r in records]
    kept += [len(r.body) for p in receiver._assignment.partitions.values() for r in p.buffer]
    assert 0 < sum(kept) <= max(share, size * batch)
    await receiver.ack(held[:1])
    assert bodies(await rig.take(receiver, 1)) == [bytes(size)]


async def test_a_long_wait_holds_up_no_shorter_one(rig):
    transport = await rig.declared(ONE)
    receiver = await transport.receiver(ONE, 8)
    now = time.time()
    for wait in (86_400, 600, 30, 0.9):
        await rig.send(transport, ONE, b"%g" % wait, not_before=now + wait)
    assert bodies(await rig.take(receiver, 1)) == [b"0.9"]
    assert time.time() >= now + 0.9
    assert (await transport.stats(ONE)).delayed == 3


async def test_a_group_whose_offsets_are_gone_starts_from_the_beginning(rig):
    transport = await rig.declared(ONE)
    await rig.send(transport, ONE.topic, b"owed")
    await admin.delete_group(transport._cluster, rig.names(transport, ONE)[0])
    await transport.declare_group(ONE)
    assert bodies(await rig.take(await transport.receiver(ONE, 8), 1)) == [b"owed"]


async def test_a_group_whose_topics_are_gone_keeps_its_offsets(rig):
    transport = await rig.open()
    await transport.declare_topic(ONE.topic)
    await rig.send(transport, ONE.topic, b"before")
    await transport.declare_group(ONE)
    await rig.send(transport, ONE.topic, b"owed")
    await rig.delete(*rig.names(transport, ONE)[1:])
    await transport.declare_group(ONE)
    assert bodies(await rig.take(await transport.receiver(ONE, 8), 1)) == [b"owed"]


async def test_racing_declarations_skip_nothing(rig):
    transports = [await rig.open() for _ in range(5)]

    async def declare_and_publish(transport, body):
        assert await transport.declare_topic(ONE.topic) == ONE.topic
        await transport.declare_group(ONE)
        await rig.send(transport, ONE.topic, body)

    await asyncio.gather(*map(declare_and_publish, transports, numbers(5)))
    assert sorted(bodies(await rig.take(await transports[0].receiver(ONE, 8), 5))) == numbers(5)


async def test_an_offset_outside_the_log_resumes_at_its_start(rig):
    transport = await rig.declared(ONE)
    tp = TopicPartition(rig.names(transport, ONE.topic)[0], 0)
    await rig.send(transport, ONE.topic, *numbers(3))
    plain = await rig.consumer(group_id=rig.names(transport, ONE)[0], enable_auto_commit=False)
    plain.assign([tp])
    await plain.commit({tp: 1000})
    assert bodies(await rig.take(await transport.receiver(ONE, 8), 3)) == numbers(3)


async def test_a_group_can_start_and_rewind_by_time_but_never_forwards(rig):
    transport = await rig.open()
    await transport.declare_topic(ONE.topic)
    plain = await rig.producer()
    now = int(time.time())
    for age in (30, 20, 10):
        name = rig.names(transport, ONE.topic)[0]
        await plain.send_and_wait(name, b"%d" % age, timestamp_ms=(now - age) * 1000)
    await transport.declare_group(replace(ONE, start=now - 25))
    await transport.rewind(ONE, now - 15)
    receiver = await transport.receiver(ONE, 8)
    got = await rig.take(receiver, 2)
    assert bodies(got) == [b"20", b"10"]
    await receiver.ack(got)
    with pytest.raises(BrokerError, match="Stop them first"):
        await transport.rewind(ONE, 0)
    await receiver.close()
    await transport.rewind(ONE, 0)
    assert bodies(await rig.take(await transport.receiver(ONE, 8), 3)) == [b"30", b"20", b"10"]
    temporary = GroupSpec(ONE.topic, "tmp", temporary=True, start=now - 15)
    assert bodies(await rig.take(await transport.receiver(temporary, 8), 1)) == [b"10"]


async def test_removed_and_expired_dead_letters_are_neither_listed_nor_counted(rig):
    transport = await rig.declared(replace(ONE, dead_retention=3600))
    old = int((time.time() - 3660) * 1000)
    plain = await rig.producer()
    await plain.send_and_wait(rig.names(transport, ONE)[2], b"expired", b"old", timestamp_ms=old)
    await rig.send(transport, SideQueue(ONE), b"", b"removed", b"kept")
    assert (await transport.stats(ONE)).dead == 3
    browser = await transport.browse(SideQueue(ONE))
    await browser.remove([d for d in await browser.next(10) if d.body == b"removed"])
    await browser.close()
    for reader in (transport, await rig.open()):
        assert (await reader.stats(ONE)).dead == 2
        browser = await reader.browse(SideQueue(ONE))
        assert bodies(await browser.next(10)) == [b"", b"kept"]
        assert not await browser.next(10)
        await browser.close()


async def test_a_waiting_receive_goes_on_as_soon_as_a_rebalance_has_ended(rig, monkeypatch):
    monkeypatch.setattr("unibus_kafka.assignment._POLL_WAIT", 600)
    transport = await rig.declared(ONE)
    receiver = await rig.join(transport, ONE)
    old = receiver._assignment
    old.end()
    waiting = asyncio.create_task(rig.take(receiver, 1))
    receiver._member.rejoin()
    await until(lambda: receiver._assignment is not old and receiver._assignment.serving)
    await rig.send(transport, ONE.topic, "after")
    assert [delivery.body for delivery in await waiting] == [b"after"]
