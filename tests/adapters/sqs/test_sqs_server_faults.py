"""AWS answers with a 500 outside the path of messages."""

import pytest

from adapters.sqs.support import GROUP, TOPIC, collect
from support.fault_proxy import Refuse
from support.rig import send
from support.waiting import until
from unibus import Bus, Disconnected
from unibus_sqs.client.aws import DELAYED, HIDDEN, READY

pytestmark = pytest.mark.backends("sqs")


def fail_once(proxy, operation):
    """Returns a list that is empty once the fault has been served."""
    faults = [Refuse("InternalError", 500)]

    def on_request(request):
        try:
            return request.operation == operation and faults.pop()
        except IndexError:
            return None

    proxy.on_request = on_request
    return faults


@pytest.mark.parametrize(
    ("operation", "group"),
    [
        ("GetCallerIdentity", "billing"),
        ("GetTopicAttributes", "billing"),
        ("CreateTopic", "billing"),
        ("CreateQueue", "billing"),
        ("Subscribe", "billing"),
        ("GetQueueAttributes", "billing"),
        ("ListQueues", None),
        ("Subscribe", None),
    ],
)
async def test_a_worker_starts_through_a_passing_fault(proxy, namespace, plain, operation, group):
    faults, seen = fail_once(proxy, operation), []
    bus = Bus(proxy.url, namespace=namespace)

    @bus.subscribe("orders", group=group)
    async def handle(body: bytes):
        seen.append(body)

    async with bus.running():
        assert not faults
        await bus.publish("orders", b"x")
        await until(lambda: seen)
        # Until the topic has a group, its early messages have a queue too.
        early = [each["Endpoint"].endswith("-early") for each in plain.subscriptions()]
        assert sorted(early) == ([False] if group else [False, True])
    assert seen == [b"x"]


async def test_counting_listing_and_deleting_ride_out_a_passing_fault(rig, proxy, namespace, plain):
    await rig.declared(GROUP, url=proxy.url)
    async with Bus(proxy.url, namespace=namespace) as bus:
        for operation, call in [
            ("GetTopicAttributes", lambda: bus.stats("orders", "billing")),
            ("GetQueueAttributes", lambda: bus.stats("orders", "billing")),
            ("GetQueueAttributes", bus.dead_letters("orders", "billing").list),
            ("Unsubscribe", lambda: bus.delete_group("orders", "billing")),
            ("DeleteTopic", lambda: bus.delete_topic("orders")),
        ]:
            faults = fail_once(proxy, operation)
            await call()
            assert not faults
    assert (plain.topics(), plain.queues(), plain.subscriptions()) == ([], {}, [])


async def test_the_error_names_the_request_and_the_fault(rig, proxy):
    fail_once(proxy, "CreateQueue")
    with pytest.raises(Disconnected, match=r"SQS create_queue .* InternalError"):
        await rig.declared(GROUP, url=proxy.url)


async def test_restoring_a_topic_reconnects_its_groups_through_a_fault(rig, proxy, plain):
    transport = await rig.declared(GROUP, url=proxy.url)
    plain.sns.delete_topic(TopicArn=plain.topic())
    faults = fail_once(proxy, "Subscribe")
    await transport.declare_topic(TOPIC)
    assert not faults
    await send(transport, TOPIC, "x")
    assert (await transport.stats(GROUP)).ready == 1


@pytest.mark.parametrize("then", ["start a worker", "delete a group"])
async def test_an_empty_read_of_the_state_is_not_taken_for_an_empty_state(rig, proxy, then):
    rig.delete_later("orders")
    bus, misses = rig.bus(proxy.url), ["ReceiveMessage", "GetQueueAttributes"]
    seen, _ = collect(bus), collect(bus, group="audit")
    async with bus:
        await bus.pause("orders", "billing")
        await bus.publish("orders", b"waits")

    def miss_once(request):
        if "state" not in request.target or misses[:1] != [request.operation]:
            return None
        zeros = dict.fromkeys((READY, HIDDEN, DELAYED), "0")
        return {"Messages": []} if misses.pop(0) == "ReceiveMessage" else {"Attributes": zeros}

    proxy.on_request = miss_once
    if then == "start a worker":
        worker = rig.bus(proxy.url)
        seen, audited = collect(worker), collect(worker, group="audit")
        async with worker.running():
            await until(lambda: audited)
    else:
        async with rig.bus(proxy.url) as admin:
            await admin.delete_group("orders", "audit")
    assert (misses, seen) == ([], [])
    assert "paused/orders/billing" in await (await rig.open()).shared_state.exchange({})
