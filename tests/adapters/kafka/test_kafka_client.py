"""What the adapter's `client` package assumes of aiokafka.

These use the plain client. When one fails after an upgrade, change or delete its workaround.
"""

import asyncio
import inspect
import itertools
import logging
import struct
import subprocess
import sys

import pytest
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.client import AIOKafkaClient
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.errors import (
    KafkaConnectionError,
    KafkaError,
    OffsetOutOfRangeError,
    UnknownError,
    for_code,
)
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.record.memory_records import MemoryRecords

from support.waiting import until
from unibus.driver import Busy, GroupSpec, TopicSpec
from unibus_kafka.client import admin
from unibus_kafka.client.cluster import Layout, Producer
from unibus_kafka.client.consumer import Poller, positions_in

on_kafka = pytest.mark.backends("kafka")


def test_the_admin_client_cannot_delete_a_group_or_remove_a_member():
    names = [name for name in dir(AIOKafkaAdminClient) if "group" in name or "member" in name]
    assert not [name for name in names if name.startswith(("delete", "remove"))]


def test_a_client_asks_the_broker_to_create_the_topics_that_it_looks_up():
    assert MetadataRequest(["t"]).prepare({3: (4, 4)}).allow_auto_topic_creation
    assert "auto" not in inspect.getsource(AIOKafkaClient._metadata_update)


def test_a_group_starts_its_task_before_it_is_ready():
    source = inspect.getsource(GroupCoordinator.__init__)
    assert source.index("create_task(") < source.index("self._closing =")


def test_a_commit_is_shielded():
    source = "".join(inspect.getsource(GroupCoordinator.commit_offsets).split())
    assert "asyncio.shield(self._do_commit_offsets(" in source


def test_an_invalid_record_and_a_spent_quota_are_unknown_errors():
    assert for_code(87) is for_code(89) is UnknownError


@on_kafka
async def test_only_our_clients_read_past_an_empty_control_batch(rig, monkeypatch):
    # A batch at offset 0 that is transactional and a control batch, with no records.
    empty = struct.pack(">qiibIhiqqqhii", 0, 49, 0, 2, 0, 0x30, 0, 0, 0, 1, 0, -1, 0)
    monkeypatch.setattr("aiokafka.consumer.fetcher.MemoryRecords", lambda _: MemoryRecords(empty))
    tp = TopicPartition(await rig.create(f"{rig.namespace}-t"), 0)
    await (await rig.producer()).send_and_wait(tp.topic, b"x")
    async with (await rig.open())._cluster.reader("read", [tp]) as ours:
        ours._fetcher._check_crcs = False
        ours.resume(tp)
        while await ours.position(tp) == 0:
            assert await ours.getmany(timeout_ms=50) == {}
    theirs = await rig.consumer(tp.topic, isolation_level="read_committed", check_crcs=False)
    with pytest.raises(KafkaError, match="did not contain any records"):
        await theirs.getone()


@on_kafka
async def test_a_worker_reads_the_metadata_of_its_own_topics_alone(rig):
    group = GroupSpec(TopicSpec("orders", partitions=1), "g")
    transport = await rig.declared(group)
    known = (await rig.join(transport, group))._consumer._client.cluster.topics()
    assert known == {*rig.names(transport, group.topic), rig.names(transport, group)[1]}


def test_importing_the_adapter_changes_nothing():
    code = """
import logging, aiokafka.client, unibus_kafka.transport
assert not logging.getLogger("aiokafka").filters
assert aiokafka.client.create_task.__module__ == "aiokafka.util"
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@on_kafka
def test_using_the_adapter_replaces_one_name_in_aiokafka(url):
    code = """
import asyncio, sys, aiokafka.admin, unibus

def names():
    modules = [module for name, module in sys.modules.items() if name.startswith("aiokafka")]
    classes = [c for module in modules for c in vars(module).values() if isinstance(c, type)]
    holders = [*modules, *(c for c in classes if c.__module__.startswith("aiokafka"))]
    return {(holder, name): value for holder in holders for name, value in vars(holder).items()}

async def main():
    before = names()
    async with unibus.Bus(sys.argv[1]) as bus:
        await bus.groups()
    after = names()
    replaced = {key[1] for key, value in before.items() if after[key] is not value}
    assert replaced == {"create_task"}, replaced

asyncio.run(main())
"""
    subprocess.run([sys.executable, "-c", code, url], check=True)


@on_kafka
async def test_a_client_that_a_handler_starts_is_aiokafkas_own_and_outlives_the_bus(rig):
    bus, made, theirs = rig.bus(), [], []
    topic, loop = await rig.create(f"{rig.namespace}-own"), asyncio.get_running_loop()

    def factory(loop, coroutine, **options):
        made.append(coroutine.__qualname__)
        return asyncio.Task(coroutine, loop=loop, **options)

    @bus.subscribe("orders", group="g")
    async def start(body: int):
        loop.set_task_factory(factory)
        theirs.extend([await rig.producer(), await rig.consumer(topic, group_id=topic)])
        loop.set_task_factory(None)

    async with bus.running():
        await bus.publish("orders", 1)
        await until(lambda: theirs)
    producer, consumer = theirs
    await producer.send_and_wait(topic, b"x")
    assert (await consumer.getone()).value == b"x"
    await consumer.commit()
    assert {"Sender._sender_routine", "GroupCoordinator._coordination_routine"} <= set(made)
    parts = [*vars(producer).values(), *vars(consumer).values(), *producer.client._conns.values()]
    assert not [part for part in parts if type(part).__module__.startswith("unibus")]


@on_kafka
async def test_a_spent_quota_of_partitions_is_waited_out(rig, monkeypatch):
    """As on MSK Serverless, which may also let only some of a request's topics through."""
    create, calls = admin.create_topics, itertools.count()

    async def throttled(cluster, wanted):
        first, *rest = wanted
        if wanted[first]["replication_factor"] > 1:
            return await create(cluster, wanted)
        if next(calls) == 0:
            return [(name, 89, None) for name in wanted]
        return [*await create(cluster, {first: wanted[first]}), *((n, 89, None) for n in rest)]

    monkeypatch.setattr(admin, "create_topics", throttled)
    with pytest.raises(Busy, match="quota of partitions"):
        await rig.declared(TopicSpec("orders"), restricted=True)
    bus, seen = rig.bus(options={"restricted": True}), []
    bus.subscribe("orders", group="g")(lambda body: seen.append(body))
    async with bus.running():
        await bus.publish("orders", 1)
        await until(lambda: seen)


@on_kafka
async def test_a_restricted_cluster_is_never_asked_for_what_redpanda_refuses(rig):
    transport, group = await rig.open(restricted=True), GroupSpec(TopicSpec("orders"), "g")
    plan = [*transport.plan(group.topic), *transport.plan(group), *transport.shared_state.plan()]
    assert "retention.ms" in str(plan) and "delete.retention.ms" not in str(plan)


@on_kafka
async def test_the_applications_own_clients_are_left_alone(rig, caplog):
    transport = await rig.declared(TopicSpec("orders"))
    producer = await rig.producer()
    await transport.close()
    with caplog.at_level(logging.DEBUG, "aiokafka"):
        await producer.send_and_wait(*await rig.topics(), b"x")
    assert "aiokafka.conn" in {record.name for record in caplog.records}


@on_kafka
async def test_a_client_hides_why_it_cannot_connect(rig):
    consumer = AIOKafkaConsumer(
        bootstrap_servers=rig.servers,
        security_protocol="SASL_PLAINTEXT",
        sasl_plain_username="nobody",
        sasl_plain_password="wrong",
    )
    with pytest.raises(KafkaConnectionError, match="Unable to bootstrap") as caught:
        await consumer.start()
    await consumer.stop()
    assert caught.value.__cause__ is None


@on_kafka
async def test_a_poll_of_nothing_or_one_that_is_interrupted_takes_no_record(rig):
    tp = TopicPartition(await rig.create(f"{rig.namespace}-t"), 0)
    consumer = await rig.consumer(tp.topic)
    poller = Poller(consumer)
    asyncio.get_running_loop().call_soon(poller.interrupt)
    assert await poller.poll([tp], 3600, 1) == {}
    producer = await rig.producer()
    for body in (b"1", b"2"):
        await producer.send_and_wait(tp.topic, body)
    assert (await consumer.getmany(timeout_ms=20_000, max_records=1))[tp][0].value == b"1"
    await poller.idle(0.2)
    assert (await poller.poll([tp], 20, 1))[tp][0].value == b"2"


@on_kafka
async def test_an_offset_that_is_out_of_range_is_named_in_the_error(rig):
    tp = TopicPartition(await rig.create(f"{rig.namespace}-t"), 0)
    consumer = await rig.enter_async_context(
        AIOKafkaConsumer(bootstrap_servers=rig.servers, auto_offset_reset="none")
    )
    consumer.assign([tp])
    consumer.seek(tp, 7)
    with pytest.raises(OffsetOutOfRangeError) as caught:
        await consumer.getone()
    assert positions_in(caught.value) == {tp: 7}


@on_kafka
async def test_a_producer_knows_what_it_is_told_of_a_topic(rig):
    name, cluster = await rig.create(f"{rig.namespace}-t", 3), (await rig.open())._cluster
    producer = Producer(cluster, None)
    assert producer.layout(name) is None
    producer.learn(await cluster.metadata([name]))
    assert producer.layout(name) == Layout(3, [0, 1, 2])
    producer.learn(await cluster.metadata([]))
    assert producer.layout(name) is None
