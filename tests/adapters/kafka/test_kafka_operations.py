"""What operators, managed services and other clients do to a topic."""

import asyncio
import json
import time
from dataclasses import asdict, replace

import confluent_kafka
import pytest
from aiokafka import TopicPartition
from aiokafka.admin import NewPartitions, NewTopic, RecordsToDelete

from support.waiting import until
from unibus import Bus, InvalidMessage, Message, Retry, Topic
from unibus.driver import GroupSpec, Header, PublishRefused, TopicSpec
from unibus_kafka.client import admin

pytestmark = pytest.mark.backends("kafka")

ONE = GroupSpec(TopicSpec("orders", partitions=1), "g")


@pytest.fixture
def told(rig, monkeypatch):
    """What transports of the rig give notice of."""
    said = []
    monkeypatch.setattr(rig.notices, "warn", lambda about, cause, text: said.append((cause, text)))
    monkeypatch.setattr(rig.notices, "lost", lambda group, count, why: said.append(("lost", count)))
    return said


def first(rig, transport):
    return TopicPartition(rig.names(transport, ONE.topic)[0], 0)


async def committed(rig, transport):
    tp = first(rig, transport)
    found = await rig.admin.list_consumer_group_offsets(rig.names(transport, ONE)[0], None, [tp])
    return found[tp].offset


async def cut(rig, transport, offset):
    await rig.admin.delete_records({first(rig, transport): RecordsToDelete(offset)})


async def test_added_partitions_are_read_by_running_workers(rig):
    transport = await rig.declared(ONE)
    groups = ONE, GroupSpec(ONE.topic, "tmp", temporary=True)
    receivers = [await rig.join(transport, group) for group in groups]
    name = first(rig, transport).topic
    await rig.admin.create_partitions({name: NewPartitions(2)})

    async def grown():
        return (await transport.describe("orders")).partitions == 2

    await until(grown)
    plain = await rig.producer()
    for partition in (0, 1):
        await plain.send_and_wait(name, b"%d" % partition, partition=partition)

    async def read_both(receiver):
        bodies = set()  # The rebalance brings back what was taken before it, and not settled.
        while len(bodies) < 2:
            bodies |= {delivery.body for delivery in await rig.take(receiver, 1, 30)}
        return bodies

    assert await asyncio.gather(*map(read_both, receivers)) == [{b"0", b"1"}] * 2
    assert (await transport.declare_topic(ONE.topic)).fits(ONE.topic)


async def test_partitions_added_to_an_ordered_topic_are_pointed_out(rig, told):
    group = GroupSpec(replace(ONE.topic, ordered=True), "g")
    transport = await rig.declared(group)
    await rig.join(transport, group)
    await rig.admin.create_partitions({first(rig, transport).topic: NewPartitions(3)})
    assert "3 partitions, not 1" in (await until(lambda: told))[0][1]


async def test_too_few_replicas_are_pointed_out(rig, told, monkeypatch):
    transport = await rig.declared(ONE)
    assert not told
    assert not await transport.advise(ONE)
    strict = await rig.declared(ONE, replicas=3)
    assert [cause for cause, _ in told] == ["replicas"] * 2
    assert "1 of 3 replicas" in (await strict.advise(ONE.topic))[0]

    async def two_are_down(cluster):
        return 3

    monkeypatch.setattr(admin, "cluster_size", two_are_down)
    await rig.declared(TopicSpec("new", partitions=1))
    assert f'1 of 3 replicas of "{rig.namespace}.new' in told[2][1]


async def test_transaction_markers_are_no_lag_and_no_loss(rig, told):
    transport = await rig.declared(ONE)
    name, plain = first(rig, transport).topic, await rig.producer(transactional_id=rig.namespace)
    receiver = await rig.join(transport, ONE)
    for body, end in ((b"kept", plain.commit_transaction), (b"gone", plain.abort_transaction)):
        await plain.begin_transaction()
        await plain.send_and_wait(name, body)
        await end()
    await receiver.ack(await rig.take(receiver, 1))
    idle = asyncio.create_task(receiver.receive(1))

    async def caught_up():
        return await committed(rig, transport) == 4

    await until(caught_up)
    assert idle.cancel()
    await receiver.close()
    stats = await transport.stats(ONE)
    assert (stats.ready, stats.oldest_age) == (0, 0)
    await cut(rig, transport, 4)
    await rig.send(transport, ONE.topic, b"next")
    await rig.take(await rig.join(transport, ONE), 1)
    assert not told


async def test_a_gap_is_reported_once_with_its_count(rig, told):
    transport = await rig.declared(ONE)
    await rig.send(transport, ONE.topic, *range(10))
    receiver = await rig.join(transport, ONE)
    await receiver.ack((await rig.take(receiver, 3))[1:])
    await receiver.close()
    await cut(rig, transport, 7)
    for _ in range(2):
        receiver = await rig.join(transport, ONE)
        assert (await rig.take(receiver, 1))[0].body == b"7"
        await receiver.close()
    assert told == [("lost", 5)]


async def test_a_gap_ahead_of_a_running_worker_is_reported(rig, told):
    transport = await rig.declared(ONE)
    await rig.send(transport, ONE.topic, *[bytes(50_000)] * 40, b"last")
    receiver = await rig.join(transport, ONE)
    got = await rig.take(receiver, 1)
    await cut(rig, transport, 40)
    while got[-1].body != b"last":
        got += await rig.take(receiver, 1)
    assert told == [("lost", 41 - len(got))]


async def test_a_group_without_offsets_has_lost_nothing(rig, told):
    transport = await rig.declared(ONE.topic, resources={"orders/g": f"{rig.namespace}-g"})
    await rig.send(transport, ONE.topic, *range(3))
    await cut(rig, transport, 2)
    await transport.declare_group(ONE)
    await rig.take(await rig.join(transport, ONE), 1)
    assert not told


async def test_the_oldest_age_is_of_what_is_due_and_unfinished(rig):
    transport = await rig.declared(ONE)
    await rig.send(transport, ONE, b"later", not_before=time.time() + 3600)
    assert (await transport.stats(ONE)).oldest_age == 0
    plain, now = await rig.producer(), int(time.time())
    for age in (5000, 1000):
        await plain.send_and_wait(first(rig, transport).topic, b"", timestamp_ms=(now - age) * 1000)
    assert 5000 <= (await transport.stats(ONE)).oldest_age < 5300
    receiver = await rig.join(transport, ONE)
    await receiver.ack((await rig.take(receiver, 2))[:1])
    await receiver.flush()
    assert 1000 <= (await transport.stats(ONE)).oldest_age < 1300


async def test_the_longest_delay_is_kept_for_the_retention_after_it(rig):
    transport = await rig.declared(ONE)
    kept = (await rig.settings(rig.names(transport, ONE)[1]))["retention.ms"]
    assert int(kept) >= 2 * ONE.topic.retention * 1000
    longer = GroupSpec(replace(ONE.topic, retention=ONE.topic.retention * 2), "g")
    assert "Set retention.ms=" in (await transport.advise(longer))[0]


async def test_a_compacted_topic_refuses_keyless_messages_alone(rig):
    name = await rig.create(f"{rig.namespace}-table", cleanup_policy="compact")
    transport = await rig.open(resources={"orders": name})
    batch = [rig.envelope(b"x", key=key) for key in ("k", None, None, None)]
    stored, *refused = await transport.send(ONE.topic, batch)
    assert stored is None
    assert all(isinstance(e, PublishRefused) and "needs a key" in str(e) for e in refused)
    assert isinstance((await transport.send(ONE.topic, batch[1:2]))[0], PublishRefused)


@pytest.mark.parametrize("ordered", [False, True])
async def test_crc32_agrees_with_confluent_kafka(rig, ordered):
    name, theirs = await rig.create(f"{rig.namespace}-shared", 7), {}
    keys = [f"kéy-{n}" for n in range(100)]
    plain = confluent_kafka.Producer({"bootstrap.servers": rig.servers})
    for key in keys:
        plain.produce(
            name, b"", key, on_delivery=lambda _, m: theirs.update({m.key(): m.partition()})
        )
    assert await asyncio.to_thread(plain.flush, 60) == 0
    plain.close()
    group = GroupSpec(TopicSpec("orders", ordered, 7), "g")
    transport = await rig.declared(group, resources={"orders": name}, partitioner="crc32")
    batch = [rig.envelope(b"ours", key=key, partition=0 if ordered else None) for key in keys]
    assert not any(await transport.send(group.topic, batch))
    reader = await rig.consumer(name)
    records = [await reader.getone() for _ in range(200)]
    assert {r.key: r.partition for r in records if r.value == b"ours"} == theirs
    if ordered:
        for key in keys[:5]:
            await rig.send(transport, group, key, key=key)
        got = await rig.take(await rig.join(transport, group, 128), 105)
        redriven = {d.body: d.partition for d in got if d.body != b"ours"}
        assert redriven == {key.encode(): theirs[key.encode()] for key in keys[:5]}


@pytest.mark.parametrize("fields", [{}, {"ordered": True}, {"durable": False}])
async def test_a_restricted_cluster_is_asked_for_few_settings(rig, fields):
    group = GroupSpec(TopicSpec("orders", partitions=1, **fields), "g")
    transport = await rig.declared(group, restricted=True)
    assert await (await rig.open()).describe("orders") == group.topic
    for resource in (*transport.plan(group.topic), *transport.plan(group)[1:]):
        configs = resource.settings["configs"]
        assert set(configs) == {"cleanup.policy", "retention.ms", "max.message.bytes"}
        assert int(configs["max.message.bytes"]) <= 8 * 2**20
        assert (await rig.settings(resource.name))["segment.ms"] == "604800000"


async def test_what_another_tool_creates_from_the_plan_is_enough(rig):
    group, planner = GroupSpec(TopicSpec("orders", partitions=2), "g"), rig.build(replicas=1)
    plan = json.dumps([asdict(r) for target in (group.topic, group) for r in planner.plan(target)])
    topics = [
        NewTopic(r["name"], s["num_partitions"], s["replication_factor"], None, s["configs"])
        for r in json.loads(plan)
        if (s := r["settings"])
    ]
    await rig.admin.create_topics(topics)

    async def created():
        return len(await rig.topics()) == 4

    await until(created)
    bus, topic = rig.bus(provision=False), Topic("orders", partitions=2)

    @bus.subscribe(topic, group="g", retry=Retry(attempts=2, delay=0.1))
    async def fail(body: bytes) -> None:
        raise ValueError(body)

    async with bus.running():
        await bus.publish(topic, b"x")
        (entry,) = await until(bus.dead_letters(topic, "g").list)
    assert (entry.body, entry.attempts) == (b"x", 2)
    assert await (await rig.open()).describe("orders") == group.topic


async def test_a_null_value_is_marked_and_an_empty_one_is_not(rig):
    transport, plain = await rig.declared(ONE), await rig.producer()
    for value in (None, b""):
        await plain.send_and_wait(first(rig, transport).topic, value, b"k")
    got = await rig.take(await rig.join(transport, ONE), 2)
    assert [d.headers.get(Header.TOMBSTONE) for d in got] == ["1", None]


async def test_a_tombstone_with_a_binary_key_stays_so_through_every_copy(rig):
    bus, keys, out = rig.bus(), [], Topic("out", ordered=True, key=str, partitions=2)

    @bus.subscribe("orders", group="g", retry=Retry(attempts=2, delay=0.1))
    async def handle(message: Message[bytes]) -> None:
        keys.append(message.key)
        if len(keys) < 3:
            raise ValueError("not yet")
        await bus.publish(out, b"passed on", key=message.key)

    transport = await rig.open()
    async with bus.running():
        await (await rig.producer()).send_and_wait(first(rig, transport).topic, None, b"\xc8")
        await until(bus.dead_letters("orders", "g").list)
        await bus.dead_letters("orders", "g").redrive()
        await until(lambda: len(keys) == 3)
    assert keys == ["\udcc8"] * 3
    assert (
        await (await rig.consumer(*rig.names(transport, TopicSpec("out")))).getone()
    ).key == b"\xc8"
    copies = await rig.consumer(*rig.names(transport, ONE)[1:3])
    records = [await copies.getone() for _ in range(4)]
    marks = [dict(r.headers).get(Header.TOMBSTONE) for r in records if r.value is not None]
    assert marks[:3] == [b"1"] * 3


@pytest.mark.backends("memory", "sqlite", "rabbitmq", "kafka", "nats", "sqs", "postgres")
async def test_a_binary_key_can_be_passed_on_to_any_backend(url, namespace):
    bus, keys = Bus(url, namespace=namespace), []
    topic = Topic("out", ordered=True, key=str, partitions=2)

    @bus.subscribe(topic, group="g")
    async def handle(message: Message[bytes]) -> None:
        keys.append(message.key)

    async with bus.running():
        await bus.publish(topic, b"x", key="k\udcc8")
        assert await until(lambda: keys) == ["k\udcc8"]
        for key in ("\ud800", "\udcc3\udca9"):
            with pytest.raises(InvalidMessage, match="surrogate"):
                await bus.publish(topic, b"x", key=key)
    async with bus:
        await bus.delete_topic("out")
