"""Ordered topics whose FIFO message groups are their keys, and how the two formats stay apart."""

import asyncio
from dataclasses import replace

import pytest

from adapters.sqs.support import ORDERED, ORDERED_GROUP, collect
from support.fault_proxy import Refuse
from support.waiting import until
from unibus import Batch, ConfigError, Outgoing, Reject, Retry, Topic
from unibus.driver import KEY_WINDOW, partition_for

pytestmark = pytest.mark.backends("sqs")

BY_PARTITION = {"message_group": "partition"}
ORDERS = Topic("orders", ordered=True, partitions=1)


def groups_in(plain, queue):
    """The message groups of what waits in a queue, oldest first."""
    found = plain.sqs.receive_message(
        QueueUrl=queue,
        MaxNumberOfMessages=10,
        WaitTimeSeconds=10,
        MessageSystemAttributeNames=["MessageGroupId"],
    )
    return [message["Attributes"]["MessageGroupId"] for message in found["Messages"]]


@pytest.fixture(autouse=True)
def _clean_up(rig):
    rig.delete_later("orders")


async def reject(message):
    raise Reject("no")


async def test_the_keys_of_one_partition_run_at_once(rig):
    bus, together = rig.bus(), asyncio.Barrier(40)
    seen = collect(bus, ORDERS, then=lambda _: together.wait(), concurrency=40)
    async with bus.running():
        await bus.publish_many(ORDERS, [Outgoing(n, key=f"k{n % 40}") for n in range(80)])
        await until(lambda: len(seen) == 80)
    for key in range(40):
        assert [int(m.body) for m in seen if m.key == f"k{key}"] == [key, key + 40]


async def test_failing_keys_with_a_backlog_stall_no_other(rig):
    async def fail_if_bad(message):
        if message.key.startswith("bad"):
            raise ValueError("no")

    bus = rig.bus()
    seen = collect(bus, ORDERS, then=fail_if_bad, concurrency=2, retry=Retry(delay=600))
    async with bus.running():
        await bus.publish_many(ORDERS, [Outgoing(n, key=f"bad{n % 4}") for n in range(48)])
        await bus.publish_many(ORDERS, [Outgoing(n, key=f"good{n}") for n in range(20)])
        await until(lambda: sum(m.key.startswith("good") for m in seen) == 20)
    assert {int(m.body) for m in seen if m.key.startswith("bad")} == {0, 1, 2, 3}


async def test_a_busy_worker_leaves_other_keys_to_the_next(rig):
    busy, idle, finish = rig.bus(), rig.bus(), asyncio.Event()
    held = collect(busy, ORDERS, then=lambda _: finish.wait(), concurrency=2, prefetch=2)
    seen = collect(idle, ORDERS)
    async with busy.running():
        await busy.publish_many(ORDERS, [Outgoing(n, key=f"k{n}") for n in range(40)])
        await until(lambda: len(held) == 2)
        async with idle.running():
            await until(lambda: len(seen) >= 36)
        finish.set()


async def test_any_key_has_a_group_of_its_own_and_comes_back_whole(rig):
    keys = ["a-1", "x" * 128, "x" * 129, "two words", "café", "unibus-0", "unibus-key-0"]
    transport = await rig.declared(ORDERED_GROUP)
    for key in keys:
        await rig.send(transport, ORDERED, b"x", key=key, headers={"ce-partitionkey": key})
    receiver = await rig.join(transport, ORDERED_GROUP, KEY_WINDOW)
    deliveries = await rig.take(receiver, len(keys))
    assert [(d.headers["ce-partitionkey"], d.partition) for d in deliveries] == [
        (key, partition_for(key, ORDERED.partitions)) for key in keys
    ]
    groups = [delivery.handle.group for delivery in deliveries]
    assert len(set(groups)) == len(keys)
    assert [group for group in groups if not group.startswith("unibus-key-")] == keys[:2]
    # Stored data: the SHA-256 of "café".
    assert groups[4].startswith("unibus-key-850f7dc43910ff890f8879c0ed26fe69")


@pytest.mark.parametrize("may_describe", [True, False])
@pytest.mark.parametrize(("made", "asked"), [("key", "partition"), ("partition", "key")])
async def test_publishes_and_redrives_follow_the_topic_and_not_the_option(
    rig, proxy, plain, made, asked, may_describe
):
    owner = rig.bus(options={"message_group": made})
    collect(owner, ORDERS, then=reject)
    async with owner.running():
        await owner.publish(ORDERS, b"dead", key="k")
        await until(owner.dead_letters(ORDERS, "billing").list)

    if not may_describe:
        denied = Refuse("AuthorizationError", 403)
        proxy.on_request = lambda request: request.operation == "GetTopicAttributes" and denied
    other = rig.bus(proxy.url, options={"message_group": asked}, provision=may_describe)
    collect(other, ORDERS)
    async with other:
        assert await other.dead_letters(ORDERS, "billing").redrive() == 1
        await other.publish(ORDERS, b"new", key="k")
    assert groups_in(plain, plain.queue()) == ["k" if made == "key" else "unibus-0"] * 2


async def test_racing_declarations_of_both_formats_make_one_topic(rig, plain):
    rivals = [await rig.open(message_group=unit) for unit in ("key", "partition") * 2]
    await asyncio.gather(*(rival.declare_topic(ORDERED) for rival in rivals))
    assert {rival.plan(ORDERED)[0].name for rival in rivals} == {plain.topic().split(":")[-1]}


async def test_a_deleted_topic_is_restored_in_its_format(rig, plain):
    await rig.declared(ORDERED_GROUP)
    plain.sns.delete_topic(TopicArn=plain.topic())
    transport = await rig.declared(ORDERED, **BY_PARTITION)
    await rig.send(transport, ORDERED, b"x", key="k")
    assert groups_in(plain, plain.queue("audit")) == ["k"]
    await transport.delete_topic(ORDERED.name)
    assert (plain.topics(), plain.queues()) == ([], {})


async def test_a_temporary_subscription_follows_the_topic(rig):
    await rig.declared(ORDERED)
    transport = await rig.declared(ORDERED, **BY_PARTITION)
    receiver = await rig.join(transport, replace(ORDERED_GROUP, temporary=True))
    await rig.send(transport, ORDERED, b"x", key="k")
    (delivery,) = await rig.take(receiver, 1)
    assert delivery.handle.group == "k"
    assert receiver.partition_window > KEY_WINDOW


async def test_a_batch_does_not_wait_for_what_its_partition_holds_back(rig):
    bus, handled = rig.bus(options=BY_PARTITION), []

    @bus.subscribe(ORDERS, group="billing", batch_size=100, batch_wait=600)
    async def handle(batch: Batch[int]):
        handled.extend(batch.payloads)

    async with bus:
        await bus.publish_many(ORDERS, [Outgoing(n, key=f"k{n}") for n in range(30)])
        async with bus.running():
            await until(lambda: len(handled) > 20)


@pytest.mark.parametrize("kind", ["queue", "topic"])
async def test_a_binding_says_whether_its_groups_are_keys(rig, plain, namespace, kind):
    name = f"{namespace}-theirs.fifo"
    queue = plain.sqs.create_queue(QueueName=name, Attributes={"FifoQueue": "true"})["QueueUrl"]
    target = plain.attributes(queue)["QueueArn"]
    if kind == "topic":
        arn = plain.sns.create_topic(Name=name, Attributes={"FifoTopic": "true"})["TopicArn"]
        plain.sns.subscribe(TopicArn=arn, Protocol="sqs", Endpoint=target)
        target = arn
    # The option is the opposite each time, and counts for nothing here.
    for suffix, option in (("?message_group=key", "partition"), ("", "key")):
        resources = {"ledger": target + suffix, "ledger/audit": queue}
        transport = await rig.declared(ORDERED_GROUP, resources=resources, message_group=option)
        for destination in (ORDERED, ORDERED_GROUP):
            await rig.send(transport, destination, b"x", key="k", partition=3)
    assert groups_in(plain, queue) == ["k", "k", "unibus-3", "unibus-3"]


@pytest.mark.parametrize(
    "resources",
    [
        {"ledger": "theirs?message_group=key"},
        {"ledger": "theirs.fifo?message_group=keys"},
        {"ledger/audit": "theirs.fifo?message_group=key"},
    ],
)
async def test_a_misplaced_message_group_in_a_binding_is_refused(rig, resources):
    with pytest.raises(ConfigError, match="only where a topic"):
        rig.build(resources=resources).plan(ORDERED_GROUP)


async def test_a_topic_moves_to_groups_by_key_and_keeps_its_dead_letters(rig, plain):
    """The steps of docs/backends/sqs.md."""
    before = rig.bus(options=BY_PARTITION)
    collect(before, ORDERS, then=reject)
    async with before.running():
        await before.publish(ORDERS, b"dead", key="k")
        await until(before.dead_letters(ORDERS, "billing").list)
    adviser, spec = await rig.open(), replace(ORDERED, name="orders")
    assert "are its partitions" in (await adviser.advise(spec))[0]

    # One that was left open, and may not provision, must not go on in the old format.
    async with rig.bus(provision=False) as forgotten:
        await forgotten.publish(ORDERS, b"before", key="k")
        for arn in plain.topics():
            plain.sns.delete_topic(TopicArn=arn)
        after = rig.bus()
        collect(after, ORDERS)
        async with after:
            await forgotten.publish(ORDERS, b"after", key="k")
            assert await after.dead_letters(ORDERS, "billing").redrive() == 1
    assert groups_in(plain, plain.queue()) == ["unibus-0", "k", "k"]
    assert await adviser.advise(spec) == []


async def test_rights_that_name_only_a_topic_by_partition_are_enough(rig, proxy, plain):
    await rig.declared(ORDERED_GROUP, **BY_PARTITION)
    denied = Refuse("AuthorizationError", 403)
    proxy.on_request = lambda request: request.target.endswith("-keys.fifo") and denied
    transport = await rig.open(proxy.url, provision=False)
    await rig.send(transport, ORDERED, b"x", key="k", partition=3)
    assert groups_in(plain, plain.queue("audit")) == ["unibus-3"]
