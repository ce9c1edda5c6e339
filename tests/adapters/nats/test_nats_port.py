"""What is particular to JetStream, through the port on the shared server."""

import asyncio
import time
from dataclasses import replace

import pytest
from nats.js.api import AckPolicy

from support.waiting import until
from unibus.driver import (
    BrokerError,
    ConfigError,
    Envelope,
    GroupSpec,
    NotFound,
    PublishRefused,
    SideQueue,
    Stats,
    TopicSpec,
)

pytestmark = pytest.mark.backends("nats")

TOPIC = TopicSpec("orders")
GROUP = GroupSpec(TOPIC, "billing")
ORDERED = GroupSpec(TopicSpec("ledger", ordered=True, partitions=4), "billing")


def resources(transport, group, kind):
    plan = [*transport.plan(group.topic), *transport.plan(group)]
    return [resource.name for resource in plan if resource.kind == kind]


def consumer(transport, group, index=0):
    return resources(transport, group, "consumer")[index].split("/")


def bodies(deliveries):
    return [delivery.body for delivery in deliveries]


async def streams(js, namespace):
    return sorted(
        [info.config.name for info in await js.streams_info() if namespace in info.config.name]
    )


async def test_a_topic_is_described_as_declared_by_whoever_won_the_race(rig):
    topics = [TopicSpec("t", partitions=n, retention=n + 0.25) for n in range(1, 6)]
    transports = [await rig.open() for _ in topics]
    assert await transports[0].describe("t") is None
    found = await asyncio.gather(*map(lambda t, s: t.declare_topic(s), transports, topics))
    assert found == [await transports[0].describe("t")] * 5
    assert found[0] in topics


async def test_the_plan_is_what_is_made_and_deletion_leaves_nothing(rig, js):
    transport = await rig.declared(GROUP)
    await rig.declared(ORDERED)
    planned = [name for group in (GROUP, ORDERED) for name in resources(transport, group, "stream")]
    assert await streams(js, rig.namespace) == sorted(planned)
    made = [f"{name}/{info.name}" for name in planned for info in await js.consumers_info(name)]
    assert made == [
        *resources(transport, GROUP, "consumer"),
        *resources(transport, ORDERED, "consumer"),
    ]

    await rig.send(transport, ORDERED, b"redriven", partition=1)
    await transport.delete_group("ledger", "billing")
    state = (await js.stream_info(resources(transport, ORDERED, "stream")[0])).state
    assert (state.messages, state.consumer_count) == (0, 0)
    for topic in ("orders", "ledger"):
        await (await rig.open()).delete_topic(topic)
    assert await streams(js, rig.namespace) == []
    for destination in (TOPIC, GROUP, SideQueue(GROUP)):
        (result,) = await transport.send(destination, [Envelope(b"", {}, "a")])
        assert isinstance(result, NotFound)


async def test_a_redrive_to_a_deleted_ordered_group_is_not_confirmed(rig):
    transport = await rig.declared(ORDERED)
    await transport.delete_group("ledger", "billing")
    with pytest.raises(NotFound):
        await rig.send(transport, ORDERED, b"x", partition=0)


async def test_a_resent_envelope_is_stored_once(rig):
    transport = await rig.declared(GROUP)
    for token in ("a", "a", "b"):
        assert await transport.send(TOPIC, [Envelope(b"", {"ce-id": "same"}, token)]) == [None]
    assert (await transport.stats(GROUP)).ready == 2


async def test_headers_that_take_a_body_over_the_limit_are_refused_here(rig):
    transport = await rig.declared(GROUP)
    over = Envelope(bytes(2**20 - 10), {"a": "b"}, "1")
    wordy = Envelope(b"", {"a": "b" * 70_000}, "2")
    fitting = Envelope(bytes(transport.max_message_bytes), {}, "3")
    *refused, stored = await transport.send(TOPIC, [over, wordy, fitting])
    assert [type(error) for error in refused] == [PublishRefused] * 2
    assert "1048576" in str(refused[0])
    assert stored is None
    await transport.check()


async def test_a_backlog_of_large_messages_does_not_overrun_the_connection(rig):
    transport = await rig.declared(GROUP)
    for _ in range(9):
        await rig.send(transport, TOPIC, *[bytes(10**6)] * 10)
    deliveries = await rig.take(await rig.join(transport, GROUP, 90), 90)
    assert [delivery.count for delivery in deliveries] == [1] * 90
    await transport.delete_topic(TOPIC.name)


async def test_a_pull_brings_at_most_prefetch_bytes_or_else_one_message(rig):
    group = replace(GROUP, prefetch_bytes=100_000)
    transport = await rig.declared(group)
    sent = [*[bytes(10_000)] * 30, bytes(300_000), b"last"]
    await rig.send(transport, TOPIC, *sent)
    receiver, received = await rig.join(transport, group, 100), []
    while len(received) < len(sent):
        batch = bodies(await receiver.receive(100))
        received += batch
        buffered = sent[len(received) : (await transport.stats(group)).in_flight]
        assert sum(map(len, batch + buffered)) <= 100_000 or sent[-2] in batch + buffered
    assert received == sent


async def test_many_parked_messages_hold_up_nothing_and_waiting_is_no_delivery(rig):
    transport = await rig.declared(GROUP)
    for _ in range(20):
        await rig.send(transport, GROUP, *[b"later"] * 250, not_before=time.time() + 3600)
    due, headers = time.time() + 0.5, {"note": "Nats-Schedule: x", "Nats-Schedule": "@hourly"}
    await rig.send(transport, GROUP, b"soon", not_before=due, headers=headers)
    await rig.send(transport, TOPIC, b"now")
    deliveries = await rig.take(await rig.join(transport, GROUP), 2)
    assert time.time() >= due
    assert {d.body: (d.count, d.headers) for d in deliveries} == {
        b"now": (1, {}),
        b"soon": (1, headers),
    }
    assert await transport.stats(GROUP) == Stats(ready=0, in_flight=2, delayed=5000, dead=0)
    await transport.delete_topic(TOPIC.name)


async def test_a_redrive_waits_its_turn_in_the_partition_and_no_other_group_sees_it(rig):
    other = replace(ORDERED, name="audit")
    transport = await rig.declared(ORDERED, other)
    await rig.send(transport, ORDERED.topic, b"first", partition=2)
    await rig.send(transport, ORDERED, b"redriven", partition=2)
    await rig.send(transport, ORDERED.topic, b"last", partition=2)
    assert (await transport.stats(other)).ready == 2
    deliveries = await rig.take(await rig.join(transport, ORDERED), 3)
    assert bodies(deliveries) == [b"first", b"redriven", b"last"]


@pytest.mark.parametrize("group", [GROUP, ORDERED], ids=["plain", "ordered"])
async def test_what_an_open_pull_brings_is_handed_back_at_close(rig, js, group):
    transport = await rig.declared(group)
    receiver = await rig.join(transport, group)
    receiving = asyncio.create_task(receiver.receive(10))

    async def pulling():
        return (await js.consumer_info(*consumer(transport, group))).num_waiting

    await until(pulling)
    receiving.cancel()
    await asyncio.wait([receiving])
    partition = 0 if group.topic.ordered else None
    await asyncio.gather(
        receiver.close(), rig.send(transport, group.topic, b"x", partition=partition)
    )
    (delivery,) = await rig.take(await rig.join(transport, group), 1)
    assert delivery.count <= 2


async def test_ack_wait_follows_the_lease_and_is_reported(rig, url, js):
    transport = await rig.declared(GROUP)
    await rig.send(transport, TOPIC, b"kept")
    await transport.declare_group(replace(GROUP, lease=45))
    for index in (0, 1):
        assert (await js.consumer_info(*consumer(transport, GROUP, index))).config.ack_wait == 45
    receiver = await rig.join(await rig.open(url, provision=False), GROUP)
    assert receiver.lease == 45
    held = await rig.take(receiver, 1)
    assert bodies(held) == [b"kept"]

    await transport.declare_group(replace(GROUP, lease=10))
    with pytest.raises(BrokerError, match="was cut to 10 s"):
        await until(lambda: receiver.extend(held))


@pytest.mark.parametrize("group", [GROUP, ORDERED], ids=["plain", "ordered"])
async def test_a_consumer_is_restored_from_where_its_group_began(rig, js, group):
    partition = 0 if group.topic.ordered else None
    transport = await rig.open()
    await transport.declare_topic(group.topic)
    await rig.send(transport, group.topic, b"before", partition=partition)
    await transport.declare_group(group)
    receiver = await rig.join(transport, group)
    await js.delete_consumer(*consumer(transport, group))
    await rig.send(transport, group.topic, b"meanwhile", partition=partition)
    with pytest.raises(NotFound):
        await rig.take(receiver, 1)
    await receiver.close()
    await js.delete_stream(resources(transport, group, "stream")[-1])

    stranger = await rig.declared(group)
    assert (await stranger.stats(group)).ready == 1
    assert bodies(await rig.take(await rig.join(stranger, group), 1)) == [b"meanwhile"]


async def test_a_worker_restores_a_consumer_from_what_it_knew_to_be_finished(rig, js):
    transport = await rig.declared(GROUP)
    await rig.send(transport, TOPIC, b"finished")
    receiver = await rig.join(transport, GROUP)
    await receiver.ack(await rig.take(receiver, 1))
    await receiver.close()

    async def finished():
        return not (await transport.stats(GROUP)).in_flight

    await until(finished)
    await rig.join(transport, GROUP)
    await js.delete_consumer(*consumer(transport, GROUP))
    await rig.send(transport, TOPIC, b"meanwhile")
    await transport.declare_group(GROUP)
    assert (await transport.stats(GROUP)).ready == 1


async def test_a_group_gets_all_of_a_stream_that_was_made_anew(rig, js):
    transport = await rig.open()
    await transport.declare_topic(TOPIC)
    await rig.send(transport, TOPIC, b"1", b"2", b"3")
    await transport.declare_group(GROUP)
    await js.delete_stream(resources(transport, GROUP, "stream")[0])
    await transport.declare_topic(TOPIC)
    await rig.send(transport, TOPIC, b"new")
    await transport.declare_group(GROUP)
    assert bodies(await rig.take(await rig.join(transport, GROUP), 1)) == [b"new"]


async def test_a_pass_over_a_side_queue_skips_gaps_and_ends(rig):
    transport = await rig.declared(GROUP)
    for number in range(50):
        await rig.send(transport, SideQueue(GROUP), b"%d" % number, headers={"n": f" {number}é"})
        await rig.send(transport, SideQueue(GROUP, "trial"), b"note")
    browser = await transport.browse(SideQueue(GROUP))
    page = await browser.next(45)
    await browser.remove(page[1:])
    await browser.remove(page[1:])
    browser = await transport.browse(SideQueue(GROUP))
    await rig.send(transport, SideQueue(GROUP), b"newer")
    page = await browser.next(100)
    assert bodies(page) == [b"0", b"45", b"46", b"47", b"48", b"49"]
    assert page[0].headers == {"n": " 0é"}
    assert await browser.next(100) == []


@pytest.mark.parametrize("topic", [TOPIC, ORDERED.topic], ids=["plain", "ordered"])
async def test_a_temporary_group_leaves_nothing(rig, js, topic):
    partition = 1 if topic.ordered else None
    transport = await rig.open()
    await transport.declare_topic(topic)
    await rig.send(transport, topic, b"before", partition=partition)
    group = GroupSpec(topic, "tail", temporary=True)
    receiver = await rig.join(transport, group)
    await rig.send(transport, topic, b"after", partition=partition)
    assert bodies(await rig.take(receiver, 1)) == [b"after"]
    assert (await js.consumer_info(*consumer(transport, group))).config.inactive_threshold == 60
    await receiver.close()
    (stream,) = await streams(js, rig.namespace)
    assert await js.consumers_info(stream) == []


async def test_a_stream_with_other_subjects_is_left_as_it_is(rig, js):
    transport = await rig.open()
    name = transport.plan(TOPIC)[0].name
    before = await js.add_stream(name=name, subjects=[f"{rig.namespace}.other"])
    with pytest.raises(ConfigError, match=rf"subjects=\['{rig.namespace}.other'\]"):
        await transport.declare_topic(TOPIC)
    assert (await js.stream_info(name)).config == before.config


async def test_a_consumer_that_would_lose_messages_is_refused_and_left(rig, js):
    name = rig.namespace
    await js.add_stream(name=name, subjects=[name])
    before = await js.add_consumer(name, durable_name="theirs", ack_policy=AckPolicy.ALL)
    with pytest.raises(ConfigError, match="ack_policy='all'"):
        await rig.declared(GROUP, resources={"orders": name, "orders/billing": "theirs"})
    assert (await js.consumer_info(name, "theirs")).config == before.config


async def test_a_bound_stream_needs_one_subject_to_publish_to(rig, js):
    name = rig.namespace
    with pytest.raises(NotFound, match=name):
        await rig.declared(GROUP, resources={"orders": name})
    await js.add_stream(name=name, subjects=[f"{name}.*"])
    whole = await rig.declared(GROUP, resources={"orders": name})
    with pytest.raises(PublishRefused, match=f"{name}/SUBJECT"):
        await rig.send(whole, TOPIC, b"x")

    group = replace(GROUP, name="eu")
    narrow = await rig.declared(group, resources={"orders": f"{name}/{name}.eu"})
    await rig.send(narrow, TOPIC, b"eu")
    await js.publish(f"{name}.us", b"us")
    assert ((await whole.stats(GROUP)).ready, (await narrow.stats(group)).ready) == (2, 1)
