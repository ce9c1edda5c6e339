"""The port's duties for keys that are set aside, on each adapter that does that in place."""

import asyncio
import math
import time
from dataclasses import replace
from datetime import UTC, datetime

import pytest

from support.waiting import until
from unibus.driver import GroupSpec, KeyAside, NotFound, TopicSpec
from unibus.testing.traffic import Traffic, VirtualClock, WatchedTransport

pytestmark = pytest.mark.backends("memory", "sqlite", "postgres", "sqs")
counting = pytest.mark.backends("memory", "sqlite", "postgres")

TOPIC = TopicSpec("ledger", ordered=True, partitions=1)
GROUP = GroupSpec(TOPIC, "books")


async def publish(rig, transport, *bodies, topic=TOPIC, headers=None):
    """The key of each is its first letter."""
    for body in bodies:
        own = {"ce-partitionkey": body[0], **(headers or {})}
        envelope = replace(rig.envelope(body), key=body[0], partition=0, headers=own)
        assert await transport.send(topic, [envelope]) == [None]


async def drain(receiver, count):
    """The body and note of so many messages, which are acknowledged."""
    seen = []
    async with asyncio.timeout(30):
        while len(seen) < count:
            for delivery in await receiver.receive(10):
                seen.append((delivery.body.decode(), delivery.note))
                await receiver.ack([delivery])
    return seen


async def held(rig, group=GROUP, until=math.inf):
    """A transport and a receiver that has set the key "a" aside, with three messages."""
    transport = await rig.declared(group)
    await publish(rig, transport, "a1", "a2", topic=group.topic)
    receiver = await rig.join(transport, group)
    await receiver.set_aside(await receiver.receive(10), "why", until)
    await publish(rig, transport, "a3", topic=group.topic)
    return transport, receiver


async def test_a_key_waits_alone_until_it_is_amended_and_then_goes_on_in_order(rig):
    transport, receiver = await held(rig)
    await receiver.close()
    receiver = await rig.join(await rig.open(), GROUP)
    await publish(rig, transport, "b1")
    assert await drain(receiver, 1) == [("b1", "")]
    waiting = asyncio.create_task(drain(receiver, 3))
    (aside,) = await transport.keys_aside(GROUP)
    assert aside.note == "why" and aside.messages in (3, None)
    assert not await transport.amend(GROUP, replace(aside, note="stale"), "no", 0)
    assert not await transport.amend(GROUP, KeyAside("un\0known", "why", 1), "no", 0)
    assert await transport.amend(GROUP, aside, "go é", 0)
    assert await waiting == [("a1", "go é"), ("a2", ""), ("a3", "")]
    assert await transport.keys_aside(GROUP) == []


async def test_a_note_comes_at_its_time_with_a_count_of_one_and_outlasts_a_release(rig):
    transport, receiver = await held(rig, until=0)
    due = time.time() + 1
    await receiver.set_aside(await receiver.receive(10), "again", due)
    first, *_ = out = await receiver.receive(10)
    assert time.time() >= due - 0.05
    assert (first.body, first.note, first.count) == (b"a1", "again", 1)
    (aside,) = await transport.keys_aside(GROUP)
    assert not await transport.amend(GROUP, aside, "a worker has it", 0)
    await receiver.release(out)
    assert (await drain(receiver, 3))[0] == ("a1", "again")


async def test_an_amendment_replaces_the_time_of_a_key_that_is_due(rig):
    transport, receiver = await held(rig, until=0)
    (aside,) = await transport.keys_aside(GROUP)
    assert await transport.amend(GROUP, aside, "held", math.inf)
    await publish(rig, transport, "b1")
    assert await drain(receiver, 1) == [("b1", "")]
    assert [key.note for key in await transport.keys_aside(GROUP)] == ["held"]
    assert (await transport.stats(GROUP)).keys_aside == 1


async def test_several_keys_go_aside_at_once(rig):
    transport = await rig.declared(GROUP)
    await publish(rig, transport, *"abcdef")
    receiver = await rig.join(transport, GROUP)
    out = await rig.take(receiver, 6)
    await asyncio.gather(*(receiver.set_aside([d], d.body.decode(), math.inf) for d in out))
    assert sorted(key.note for key in await transport.keys_aside(GROUP)) == [*"abcdef"]


@counting
async def test_a_key_that_is_not_due_is_delayed_and_has_no_age(rig):
    transport, _ = await held(rig)
    stats = await transport.stats(GROUP)
    assert (stats.ready, stats.in_flight, stats.delayed) == (0, 0, 3)
    assert (stats.keys_aside, stats.oldest_age) == (1, 0)
    released = time.time()
    await transport.amend(GROUP, *await transport.keys_aside(GROUP), "go", 0)
    stats = await transport.stats(GROUP)
    assert (stats.ready, stats.delayed, stats.keys_aside) == (3, 0, 0)
    assert stats.oldest_age <= time.time() - released + 0.5


@counting
async def test_retention_spares_a_key_while_it_has_a_note_and_until_it_has_had_its_turn(rig):
    group = replace(GROUP, topic=replace(TOPIC, retention=1))
    transport, receiver = await held(rig, group)
    await receiver.close()
    await publish(rig, transport, "b1", topic=group.topic)

    async def only_the_other_key_is_gone():
        stats = await transport.stats(group)
        return (stats.ready, stats.delayed) == (0, 3)

    await until(only_the_other_key_is_gone)
    await transport.amend(group, *await transport.keys_aside(group), "go", 0)
    receiver = await rig.join(transport, group)
    assert await drain(receiver, 3) == [("a1", "go"), ("a2", ""), ("a3", "")]


@pytest.mark.backends("sqlite", "postgres")
async def test_a_replay_leaves_a_key_aside(rig):
    transport, receiver = await held(rig)
    await transport.rewind(GROUP, 0)
    await publish(rig, transport, "b1")
    assert await drain(receiver, 1) == [("b1", "")]
    assert await transport.amend(GROUP, *await transport.keys_aside(GROUP), "go", 0)
    assert await drain(receiver, 4) == [("a1", "go"), ("a1", ""), ("a2", ""), ("a3", "")]


async def test_the_header_of_a_delay_neither_holds_nor_reorders_an_ordered_message(rig):
    transport = await rig.declared(GROUP)
    later = datetime.fromtimestamp(time.time() + 3600, UTC).isoformat()
    await publish(rig, transport, "a1", "a2", headers={"unibus-not-before": later})
    await publish(rig, transport, "a3")
    assert (await transport.stats(GROUP)).delayed == 0
    assert await drain(await rig.join(transport, GROUP), 3) == [("a1", ""), ("a2", ""), ("a3", "")]


async def test_notes_go_with_their_group(rig):
    transport, receiver = await held(rig)
    await receiver.close()
    await transport.delete_group(TOPIC.name, GROUP.name)
    with pytest.raises(NotFound):
        await transport.keys_aside(GROUP)


async def test_under_a_virtual_clock_a_timed_note_is_skipped_and_no_held_message_is_due(rig):
    traffic, name = Traffic(clock := VirtualClock()), (TOPIC.name, GROUP.name)
    rig.push_async_callback(traffic.close)
    transport = WatchedTransport(await rig.declared(GROUP), traffic)
    receiver = await rig.join(transport, GROUP)
    await publish(rig, transport, "a1", "a2")
    await receiver.set_aside(await receiver.receive(10), "brief", clock.now() + 30)
    await transport.amend(GROUP, *await transport.keys_aside(GROUP), "held", math.inf)
    await publish(rig, transport, "a3")
    await until(lambda: clock.next_alarm() is None)
    assert traffic.due(name) == 0
    await transport.amend(GROUP, *await transport.keys_aside(GROUP), "timed", clock.now() + 3600)
    assert traffic.due(name) == 0
    clock.jump_to(clock.next_alarm())
    assert traffic.due(name) == 3
    assert await drain(receiver, 3) == [("a1", "timed"), ("a2", ""), ("a3", "")]
    assert traffic.due(name) == 0
