"""What is on the broker: created, bound, deleted and restored."""

import asyncio
import uuid
from dataclasses import replace

import pytest
from aiokafka import TopicPartition

from support.waiting import until
from unibus import Reject, Retry, Topic, TopicMismatch, UnibusError
from unibus.driver import (
    ConfigError,
    Envelope,
    GroupSpec,
    NotFound,
    PublishRefused,
    SideQueue,
    TopicSpec,
)

pytestmark = pytest.mark.backends("kafka")

GROUP = GroupSpec(TopicSpec("orders", partitions=2), "g")
ONE = GroupSpec(TopicSpec("orders", partitions=1), "g")


@pytest.mark.parametrize(
    ("fields", "kind"),
    [({}, "86400000"), ({"ordered": True}, "86400001"), ({"durable": False}, "86400002")],
)
async def test_a_topic_is_read_back_as_declared(rig, fields, kind):
    topic = TopicSpec("orders", partitions=3, retention=90.5, **fields)
    transport = await rig.open()
    assert await transport.describe("orders") is None
    assert await transport.declare_topic(topic) == topic
    assert await (await rig.open()).describe("orders") == topic
    assert await transport.declare_topic(TopicSpec("orders")) == topic
    assert (await rig.settings(*rig.names(transport, topic)))["delete.retention.ms"] == kind


async def test_the_plan_is_what_gets_made_and_deletion_leaves_nothing(rig):
    transport = await rig.declared(GROUP)
    consumers, *own = rig.names(transport, GROUP)
    topic = set(rig.names(transport, GROUP.topic))
    assert (await rig.topics(), await rig.groups()) == ({*topic, *own}, {consumers})
    assert (await rig.settings(own[1]))["cleanup.policy"] == "compact,delete"
    temporary = await transport.receiver(GroupSpec(GROUP.topic, "tmp", temporary=True), 8)
    await rig.send(transport, GROUP.topic, b"x")
    await temporary.ack(await rig.take(temporary, 1))
    await temporary.close()
    await transport.delete_group("orders", "g")
    assert (await rig.topics(), await rig.groups()) == (topic, set())
    await transport.declare_group(replace(GROUP, name="other"))
    await (await rig.open()).delete_topic("orders")
    assert (await rig.topics(), await rig.groups()) == (set(), set())


async def test_native_settings_reach_new_topics(rig):
    transport = await rig.declared(
        GROUP,
        compression="zstd",
        topic_settings={"retention.bytes": 10**9, "preallocate": False, "segment.ms": 10**6},
        topics={"orders": {"settings": {"segment.ms": 10**7}}, "wide": {"replicas": 99}},
    )
    settings = await rig.settings(*rig.names(transport, GROUP.topic))
    assert (settings["retention.bytes"], settings["segment.ms"]) == ("1000000000", "10000000")
    # Twice the topic's limit fits only if it is compressed.
    await rig.send(transport, GROUP.topic, bytes(2**21))
    (delivery,) = await rig.take(await transport.receiver(GROUP, 8), 1)
    assert delivery.body == bytes(2**21)
    with pytest.raises(ConfigError, match="replication factor of 99"):
        await transport.declare_topic(TopicSpec("wide"))


async def test_a_retry_topic_with_other_partitions_is_named_and_left(rig):
    transport = await rig.open()
    await transport.declare_topic(GROUP.topic)
    retry = await rig.create(rig.names(transport, GROUP)[1], partitions=2)
    with pytest.raises(TopicMismatch, match="has 2 partitions and needs 9"):
        await transport.declare_group(GROUP)
    assert len((await rig.admin.describe_topics([retry]))[0]["partitions"]) == 2


async def test_a_send_to_what_another_process_deleted_is_not_found(rig):
    transport = await rig.declared(GROUP)
    destinations = [GROUP.topic, GROUP, SideQueue(GROUP)]
    for destination in destinations:
        await rig.send(transport, destination, b"first")
    await (await rig.open()).delete_topic("orders")
    for destination in destinations:
        with pytest.raises(NotFound):
            (error,) = await transport.send(destination, [Envelope(b"second", {}, "token")])
            raise error
    await transport.declare_topic(GROUP.topic)
    await transport.declare_group(GROUP)
    await rig.send(transport, GROUP.topic, b"third")
    assert (await transport.stats(GROUP)).ready == 1


async def test_a_record_over_the_topics_limit_is_refused_alone(rig):
    name = await rig.create(f"{rig.namespace}-small", max_message_bytes=2000)
    transport = await rig.open(resources={"orders": name})
    batch = [Envelope(bytes(size), {}, uuid.uuid4().hex) for size in (1500, 1501, 3000)]
    first, second, third = await transport.send(GROUP.topic, batch)
    assert first is second is None
    assert isinstance(third, PublishRefused)
    await rig.send(transport, GROUP.topic, b"on")
    plain = await rig.consumer(name)
    assert [len((await plain.getone()).value) for _ in range(3)] == [1500, 1501, 2]


async def made_anew(rig, transport, topic, *bodies):
    await rig.delete(*rig.names(transport, topic))
    publisher = await rig.declared(topic)
    await rig.send(publisher, topic, *bodies)


async def test_a_late_commit_for_a_deleted_topic_skips_nothing_in_its_successor(rig):
    transport = await rig.declared(ONE)
    consumers, tp = (
        rig.names(transport, ONE)[0],
        TopicPartition(*rig.names(transport, ONE.topic), 0),
    )
    await rig.send(transport, ONE.topic, b"before")
    receiver = await rig.join(transport, ONE)
    await receiver.ack(await rig.take(receiver, 1))
    await receiver.close()
    last = await rig.admin.list_consumer_group_offsets(consumers, None, [tp])
    await made_anew(rig, transport, ONE.topic, b"after", b"later")
    # The client tries a commit again for as long as its topic is unknown.
    plain = await rig.consumer(group_id=consumers, enable_auto_commit=False)
    plain.assign([tp])
    await plain.commit(last)
    assert (await transport.stats(ONE)).ready == 2
    assert (await rig.take(await rig.join(transport, ONE), 1))[0].body == b"after"


async def test_a_worker_that_missed_the_deletion_notices_the_successor(rig, monkeypatch):
    transport = await rig.declared(ONE)
    await rig.send(transport, ONE.topic, b"before")
    receiver = await rig.join(transport, ONE)
    await receiver.ack(await rig.take(receiver, 1))
    await receiver.flush()
    look_up, replaced = transport._cluster.look_up, asyncio.Event()

    async def late(*topics, **options):
        await replaced.wait()
        return await look_up(*topics, **options)

    monkeypatch.setattr(transport._cluster, "look_up", late)
    await made_anew(rig, transport, ONE.topic, b"after")
    replaced.set()
    with pytest.raises(UnibusError, match=r"made anew|does not know"):
        await rig.take(receiver, 2)
    await receiver.close()
    assert (await rig.take(await rig.join(transport, ONE), 1))[0].body == b"after"


@pytest.mark.parametrize("doomed", ["topic", "retry", "dead"])
async def test_a_deleted_resource_is_restored_under_a_live_worker(rig, doomed):
    bus, seen = rig.bus(), []
    topic = Topic("orders", partitions=2)

    @bus.subscribe(topic, group="g", retry=Retry(attempts=2, delay=0.1))
    async def fail(body: bytes) -> None:
        seen.append(body)
        raise ValueError(body)

    async def buried(body):
        try:
            return body in [entry.body for entry in await bus.dead_letters(topic, "g").list()]
        except NotFound:
            return False

    transport = await rig.open()
    main, (_, retry, dead, _) = rig.names(transport, GROUP.topic)[0], rig.names(transport, GROUP)
    async with bus.running():
        await bus.publish(topic, b"before")
        await until(lambda: buried(b"before"))
        await rig.admin.delete_topics([{"topic": main, "retry": retry, "dead": dead}[doomed]])
        # The deletion may be undone too soon to see, but it precedes a later change.
        await rig.create(f"{rig.namespace}-later")
        await bus.publish(topic, b"after")
        await until(lambda: buried(b"after"))
    assert seen.count(b"after") >= 2


async def test_an_existing_topic_and_consumer_group_are_used_as_they_are(rig):
    name = await rig.create(f"{rig.namespace}-legacy", retention_ms=3_600_000)
    before = await rig.settings(name)
    producer = await rig.producer()
    for body in (b"done", b"owed"):
        await producer.send_and_wait(name, body)
    old = await rig.consumer(name, group_id=f"{name}-readers", enable_auto_commit=False)
    await old.getone()
    await old.commit()
    await old.stop()

    bus, seen = rig.bus(resources={"orders": name, "orders/g": f"{name}-readers"}), []

    @bus.subscribe("orders", group="g", retry=Retry(attempts=3, delay=0.1))
    async def handle(body: bytes) -> None:
        seen.append(body)
        raise ValueError(body) if len(seen) == 1 else Reject("no")

    async with bus.running():
        (entry,) = await until(bus.dead_letters("orders", "g").list)
        assert (entry.body, entry.attempts, seen) == (b"owed", 2, [b"owed"] * 2)
    async with bus:
        await bus.delete_topic("orders")
    assert (await rig.topics(), await rig.groups()) == ({name}, {f"{name}-readers"})
    assert await rig.settings(name) == before


async def test_a_bound_topic_is_never_created(rig):
    async with rig.bus(resources={"orders": f"{rig.namespace}-missing"}) as bus:
        with pytest.raises(UnibusError, match='-missing" does not exist'):
            await bus.publish("orders", b"x")
    assert not await rig.topics()
