import asyncio
import json
import time
from dataclasses import replace

import pytest

from adapters.sqs.support import GROUP, ORDERED, ORDERED_GROUP, TOPIC
from support.fault_proxy import Refuse
from support.rig import envelope, send, take
from unibus.driver import (
    Busy,
    ConfigError,
    GroupSpec,
    NotFound,
    SideQueue,
    TopicMismatch,
    TopicSpec,
    Unsupported,
)

pytestmark = pytest.mark.backends("sqs")

TEMPORARY = GroupSpec(TOPIC, "tail", temporary=True)


@pytest.mark.parametrize("group", [GROUP, ORDERED_GROUP], ids=["plain", "ordered"])
async def test_the_plan_is_what_is_made_and_deletion_leaves_nothing(rig, plain, group):
    transport = await rig.declared(group)
    plan = [*transport.plan(group.topic), *transport.plan(group)]
    assert {(resource.kind, resource.name) for resource in plan} == {
        *(("SNS topic", arn.rpartition(":")[2]) for arn in plain.topics()),
        *(("SQS queue", name) for name in plain.queues()),
        *(("SNS subscription", s["Endpoint"].rpartition(":")[2]) for s in plain.subscriptions()),
    }
    other = await rig.open()
    await other.delete_topic(group.topic.name)
    assert await other.describe(group.topic.name) is None
    assert (plain.topics(), plain.queues(), plain.subscriptions()) == ([], {}, [])


async def test_deletion_finds_queues_that_the_listing_does_not_show_yet(rig, proxy, plain):
    proxy.on_request = lambda request: request.operation == "ListQueues" and {"QueueUrls": []}
    transport = await rig.declared(ORDERED_GROUP, url=proxy.url)
    await transport.delete_topic(ORDERED.name)
    assert plain.queues() == {}


async def test_racing_plain_and_ordered_declarations_make_one_topic(rig, plain):
    transport = await rig.open()
    rivals = [TopicSpec("t", bool(n % 2), n + 1, 61.5) for n in range(6)]
    (winner,) = set(await asyncio.gather(*map(transport.declare_topic, rivals)))
    assert winner in rivals
    assert await transport.describe("t") == winner
    assert plain.topic().endswith(".fifo") == winner.ordered


async def test_an_existing_queue_keeps_its_settings_and_other_statements(rig, plain):
    theirs = {"Sid": "theirs", "Effect": "Deny", "Principal": "*", "Action": "sqs:PurgeQueue"}
    transport = await rig.declared(GROUP)
    queue = plain.queue()
    (ours,) = json.loads(plain.attributes(queue)["Policy"])["Statement"]
    assert ours["Principal"] == {"Service": "sns.amazonaws.com"}
    assert ours["Resource"] == plain.attributes(queue)["QueueArn"]
    assert ours["Condition"] == {"ArnEquals": {"aws:SourceArn": plain.topic()}}
    policy = {"Version": "2012-10-17", "Id": "kept", "Statement": [theirs]}
    changed = {"Policy": json.dumps(policy), "MessageRetentionPeriod": "777"}
    plain.sqs.set_queue_attributes(QueueUrl=queue, Attributes=changed)
    await transport.declare_group(GROUP)
    await transport.declare_group(GROUP)
    assert json.loads(plain.attributes(queue)["Policy"]) == policy | {"Statement": [theirs, ours]}
    assert plain.attributes(queue)["MessageRetentionPeriod"] == "777"


@pytest.mark.parametrize("group", [GROUP, ORDERED_GROUP], ids=["plain", "ordered"])
async def test_what_sns_cannot_deliver_is_in_the_dead_letters(rig, plain, group):
    transport = await rig.declared(group)
    arn = plain.subscriptions()[0]["SubscriptionArn"]
    redrive = plain.sns.get_subscription_attributes(SubscriptionArn=arn)["Attributes"]
    target = json.loads(redrive["RedrivePolicy"])["deadLetterTargetArn"].rpartition(":")[2]
    assert plain.topic() in plain.attributes(plain.queues()[target])["Policy"]
    plain.sqs.delete_queue(QueueUrl=plain.queue(group.name))
    await send(transport, group.topic, *range(12), partition=0 if group.topic.ordered else None)
    await transport.declare_group(group)
    assert (await transport.stats(group)).dead == 12
    browser, bodies = await transport.browse(SideQueue(group)), []
    while page := await browser.next(100):
        bodies += [int(entry.body) for entry in page]
    await browser.close()
    assert sorted(bodies) == list(range(12))
    assert (await transport.stats(group)).dead == 12


async def test_every_new_resource_gets_the_key_and_the_tags(rig, plain):
    tags = {"team": "payments", "cost centre": "a:7"}
    options = {"kms_key": "alias/bus", "tags": "team:payments,cost centre:a:7"}
    await rig.declared(ORDERED_GROUP, **options)
    assert (len(plain.queues()), len(plain.topics())) == (5, 2)
    for queue in plain.queues().values():
        assert plain.attributes(queue)["KmsMasterKeyId"] == "alias/bus"
        assert plain.sqs.list_queue_tags(QueueUrl=queue)["Tags"] == tags
    for arn in plain.topics():
        attributes = plain.sns.get_topic_attributes(TopicArn=arn)["Attributes"]
        assert attributes["KmsMasterKeyId"] == "alias/bus"
        found = plain.sns.list_tags_for_resource(ResourceArn=arn)["Tags"]
        assert {tag["Key"]: tag["Value"] for tag in found} == tags


@pytest.mark.parametrize(("options", "on"), [({}, "true"), ({"sqs_managed_sse": False}, "false")])
async def test_queues_are_encrypted_unless_told_otherwise(rig, plain, options, on):
    await rig.declared(GROUP, **options)
    assert plain.attributes(plain.queue())["SqsManagedSseEnabled"] == on


async def test_a_name_that_was_just_deleted_is_busy_and_says_why(rig, proxy, namespace):
    refusal = Refuse("AWS.SimpleQueueService.QueueDeletedRecently")
    proxy.on_request = lambda request: request.operation == "CreateQueue" and refusal
    with pytest.raises(Busy, match=rf"{namespace}-orders.* deleted less than 60 seconds ago"):
        await rig.declared(GROUP, url=proxy.url)


async def test_a_new_queue_is_left_alone_before_it_is_subscribed(rig, proxy):
    times = {}
    proxy.on_request = lambda request: times.setdefault(request.operation, []).append(
        time.monotonic()
    )
    await rig.declared(GROUP, creation_wait=0.3, url=proxy.url)
    assert min(times["Subscribe"]) - max(times["CreateQueue"]) >= 0.3


async def test_a_send_to_what_is_gone_is_not_found(rig):
    transport = await rig.declared(GROUP)
    other = await rig.open()
    await other.delete_topic(TOPIC.name)
    for destination in (TOPIC, GROUP, SideQueue(GROUP)):
        (error,) = await transport.send(destination, [envelope("x")])
        assert isinstance(error, NotFound)


async def test_restoring_a_deleted_sns_topic_reconnects_its_groups(rig, plain):
    transport = await rig.declared(GROUP)
    plain.sns.delete_topic(TopicArn=plain.topic())
    await transport.declare_topic(TOPIC)
    await send(transport, TOPIC, "x")
    assert (await transport.stats(GROUP)).ready == 1


async def test_a_temporary_group_leaves_nothing(rig, plain):
    transport = await rig.open()
    await transport.declare_topic(TOPIC)
    receiver = await transport.receiver(TEMPORARY, 10)
    await send(transport, TOPIC, "x")
    assert [delivery.body for delivery in await take(receiver, 1)] == [b"x"]
    await transport.close()
    await receiver.close()
    assert (plain.queues(), plain.subscriptions()) == ({}, [])


async def test_the_next_temporary_group_removes_an_abandoned_one_only(rig, plain):
    transport = await rig.open(audit_interval=0.001)
    await transport.declare_topic(TOPIC)
    abandoned = await transport.receiver(TEMPORARY, 10)
    (old,) = plain.queues()
    alive = await transport.receiver(TEMPORARY, 10)
    before = plain.queues()
    for queue in before.values():
        plain.sqs.tag_queue(QueueUrl=queue, Tags={"unibus-alive": "1000"})
    await alive.extend([])
    newest = await transport.receiver(TEMPORARY, 10)
    assert set(before) - set(plain.queues()) == {old}
    assert len(plain.subscriptions()) == 2
    for receiver in (abandoned, alive, newest):
        await receiver.close()


async def test_a_temporary_group_needs_provisioning(rig):
    transport = await rig.open(provision=False)
    with pytest.raises(Unsupported, match="provision=False"):
        await transport.receiver(TEMPORARY, 10)


async def test_a_binding_that_cannot_work_names_the_difference(rig, namespace, plain):
    plain.sqs.create_queue(QueueName=f"{namespace}.fifo", Attributes={"FifoQueue": "true"})
    resources = {
        "orders": "absent",
        "orders/billing": f"{namespace}.fifo",
        "orders/far": "arn:aws:sns:eu-west-1:123456789012:far",
    }
    transport = await rig.open(resources=resources)
    with pytest.raises(NotFound, match="bound to absent"):
        await transport.declare_topic(TOPIC)
    with pytest.raises(TopicMismatch, match=r"FIFO queue .* needs ordered=True"):
        await transport.declare_group(GROUP)
    with pytest.raises(ConfigError, match="not a queue"):
        await transport.declare_group(replace(GROUP, name="far"))
    assert list(plain.queues()) == [f"{namespace}.fifo"]
