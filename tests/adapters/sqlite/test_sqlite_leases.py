import asyncio
import random

import pytest

from support.rig import take
from unibus._codec import wire
from unibus.driver import GroupSpec, Stats, TopicSpec, partition_for


def bodies(deliveries):
    return [delivery.body for delivery in deliveries]


@pytest.mark.parametrize("action", ["ack", "extend", "release"])
async def test_a_stale_holder_loses_the_message_and_changes_nothing(rig, action):
    transport = await rig.open()
    group = await rig.group(transport)
    slow, other = await transport.receiver(group, 10), await transport.receiver(group, 10)
    await rig.send(transport, group.topic, *[b"a"])
    stale = await slow.receive(1)
    rig.clock.ahead += 31
    (fresh,) = await other.receive(1)
    before = rig.sql("SELECT * FROM unibus_entries")

    await getattr(slow, action)(stale)

    assert stale[0].lost and not fresh.lost
    assert (fresh.count, fresh.broker_id) == (2, stale[0].broker_id)
    assert rig.sql("SELECT * FROM unibus_entries") == before


async def test_a_receiver_that_gets_its_own_expired_message_loses_the_first_copy(rig):
    transport = await rig.open()
    group = await rig.group(transport)
    receiver = await transport.receiver(group, 10)
    await rig.send(transport, group.topic, *[b"a"])
    (first,) = await receiver.receive(1)
    waiting = asyncio.create_task(receiver.receive(1))
    rig.clock.ahead += 31
    (second,) = await waiting
    assert first.lost and not second.lost


async def test_extending_keeps_a_message_and_a_clean_release_is_not_counted(rig):
    transport = await rig.open()
    group = await rig.group(transport)
    receiver = await transport.receiver(group, 10)
    await rig.send(transport, group.topic, *[b"a"])
    held = await receiver.receive(1)
    for _ in range(3):
        await receiver.extend(held)
        rig.clock.ahead += 20
        assert await transport.stats(group) == Stats(0, 1, 0, 0)
    await receiver.release(held)
    assert [d.count for d in await receiver.receive(1)] == [1]


async def test_a_cancelled_receive_hands_back_what_it_had_leased(rig):
    transport = await rig.open()
    group = await rig.group(transport)
    await rig.send(transport, group.topic, *[b"a"])
    receiver = await transport.receiver(group, 10)
    receiving = asyncio.create_task(receiver.receive(1))
    for _ in range(2):  # It starts, and then so does its claim.
        await asyncio.sleep(0)
    while not rig.rows("entries"):  # Blocks the loop, so the task cannot see its result.
        pass
    receiving.cancel()
    await asyncio.wait([receiving])
    await receiver.close()
    assert rig.sql("SELECT count, token FROM unibus_entries") == [(0, None)]


async def test_waking_within_a_process_needs_no_polling(rig):
    worker, publisher = await rig.open(), await rig.open()
    worker.tasks[0].cancel()  # The poller.
    group = await rig.group(worker)
    receiver = await worker.receiver(group, 10)
    waiting = asyncio.create_task(rig.take(receiver, 2))
    await asyncio.sleep(0)
    await worker.check()
    due = rig.clock.now() + 0.2
    await rig.send(publisher, group, *[b"later"], not_before=due)
    await rig.send(publisher, group.topic, *[b"now"])
    assert sorted(bodies(await waiting)) == [b"later", b"now"]
    assert rig.clock.now() >= due


async def test_only_the_head_of_a_key_is_out_however_long_its_queue(rig):
    transport = await rig.open()
    group = await rig.group(transport, ordered=True, partitions=1)
    await rig.send(transport, group.topic, *[b"%d" % n for n in range(1000)], key="stuck")
    await rig.send(transport, group.topic, *[b"other"], key="other")
    await rig.send(transport, group, *[b"redriven"], key="stuck")
    receiver = await transport.receiver(group, 10)
    held = await rig.take(receiver, 2)
    assert bodies(held) == [b"redriven", b"other"]
    await receiver.ack(held)
    assert bodies(await receiver.receive(10)) == [b"0"]


async def test_a_stuck_partition_takes_only_its_window(rig):
    transport = await rig.open()
    group = await rig.group(transport, ordered=True, partitions=2)
    keys = [[k for k in map(str, range(99)) if partition_for(k, 2) == p] for p in (0, 1)]
    for key in [*keys[0], keys[1][0]]:
        await rig.send(transport, group.topic, *[b""], key=key)
    receiver = await transport.receiver(group, 12)
    held = await receiver.receive(99)
    assert sorted(d.partition for d in held) == [0] * 12 + [1]
    waiting = asyncio.create_task(receiver.receive(99))
    await receiver.ack([d for d in held if d.partition == 0][:3])
    assert len(await waiting) == 3


async def test_keys_stay_in_order_through_releases_and_expired_leases(rig):
    chance = random.Random(1)
    transport = await rig.open()
    group = await rig.group(transport, ordered=True)
    for n in range(30):
        for key in "abcdefgh":
            await rig.send(transport, group.topic, *[f"{key}{n}".encode()], key=key)
    receivers = [await transport.receiver(group, 10) for _ in range(3)]
    done = {key: [] for key in "abcdefgh"}
    while (await transport.stats(group)).ready:
        receiver = chance.choice(receivers)
        for delivery in await receiver.receive(chance.randint(1, 8)):
            if (roll := chance.random()) < 0.7:
                await receiver.ack([delivery])
                done[chr(delivery.body[0])].append(int(delivery.body[1:]))
            elif roll < 0.85:
                await receiver.release([delivery])
        rig.clock.ahead += 31
    assert done == {key: list(range(30)) for key in done}
    assert rig.rows("messages", "entries") == 0


async def test_rows_edited_by_hand_do_not_block_a_key(rig):
    transport = await rig.open()
    group = await rig.group(transport, ordered=True)
    await rig.send(transport, group, *[b"deleted", b"edited"], key="k")
    rig.sql("DELETE FROM unibus_messages WHERE body = ?", b"deleted")
    rig.sql("UPDATE unibus_messages SET headers = '[', body = 'text'")
    (delivery,) = await (await transport.receiver(group, 10)).receive(10)
    assert (delivery.body, delivery.headers) == (b"text", {})


async def test_delayed_publishes_with_a_backlog_behind_them_are_not_delivered_early(rig):
    transport = await rig.open()
    group = await rig.group(transport)
    due = {"unibus-not-before": wire.format_time(rig.clock.now() + 600)}
    await rig.send(transport, group.topic, *[b"later"] * 100, headers=due)
    await rig.send(transport, group.topic, *[b"fresh"] * 300)
    receiver = await transport.receiver(group, 10)
    fresh = await take(receiver, 300)
    assert bodies(fresh) == [b"fresh"] * 300
    await receiver.ack(fresh)
    assert await transport.stats(group) == Stats(0, 0, 100, 0)
    rig.clock.ahead += 601
    assert bodies(await receiver.receive(100)) == [b"later"] * 100


async def test_a_partition_with_its_share_of_bytes_out_gives_no_more(rig):
    transport = await rig.open()
    group = GroupSpec(TopicSpec("t", ordered=True, partitions=2), "g", prefetch_bytes=200)
    await transport.declare_topic(group.topic)
    await transport.declare_group(group)
    receiver = await transport.receiver(group, 256)
    for key, partition in ("a", 0), ("b", 0), ("c", 1):
        await rig.send(transport, group.topic, key.encode() * 100, key=key, partition=partition)
    first, second = await receiver.receive(1), await receiver.receive(10)
    assert bodies([*first, *second]) == [b"a" * 100, b"c" * 100]
    await receiver.ack(first)
    assert bodies(await receiver.receive(10)) == [b"b" * 100]
