"""Other people's clients and resources, and resources that vanish under a running bus."""

import asyncio
import contextlib
import json

import pytest
from cloudevents.core.bindings import http
from cloudevents.core.v1.event import CloudEvent
from nats.js.errors import NotFoundError

from support.waiting import until
from unibus import Bus, Message, Reject, Retry, Topic

pytestmark = pytest.mark.backends("nats")

ORDERS = Topic("order.placed")


@pytest.fixture(autouse=True)
def _tidy(rig):
    rig.delete_later(ORDERS.name)


@pytest.fixture
def subject(namespace):
    return f"unibus.{namespace}.order~placed.msg"


def collect(bus, topic=ORDERS, **options):
    seen = []

    @bus.subscribe(topic, group="billing", **options)
    async def handle(message: Message[bytes]):
        seen.append(message)

    return seen


async def test_the_plain_client_and_the_cloudevents_sdk_read_our_messages(
    url, namespace, js, subject
):
    async with Bus(url, namespace=namespace) as bus:
        await bus.publish(ORDERS, {"total": 5}, id="é 1", key="k", headers={"region": "eu"})
    message = await (await js.subscribe(subject)).next_msg(timeout=10)
    assert json.loads(message.data) == {"total": 5}
    assert (message.headers["region"], message.headers["ce-id"]) == ("eu", "é 1")
    # The SDK has no NATS binding. That for HTTP spells and encodes attributes in the same way.
    event = http.from_binary_event(http.HTTPMessage(message.headers, message.data))
    assert (event.get_id(), event.get_extension("partitionkey")) == ("é 1", "k")
    assert (event.get_datacontenttype(), event.get_data()) == ("application/json", {"total": 5})


@pytest.mark.parametrize("mode", [http.to_binary_event, http.to_structured_event])
async def test_events_of_the_cloudevents_sdk_are_understood(url, namespace, js, subject, mode):
    bus = Bus(url, namespace=namespace)
    seen = collect(bus)
    attributes = {"id": "é 1%", "source": "/shop", "type": "placed", "partitionkey": "k 1"}
    event = mode(CloudEvent(attributes | {"datacontenttype": "application/json"}, {"total": 5}))
    async with bus.running():
        await js.publish(subject, event.body, headers=event.headers)
        await until(lambda: seen)
    assert (seen[0].id, seen[0].key, json.loads(seen[0].body)) == ("é 1%", "k 1", {"total": 5})


async def test_a_plain_message_that_looks_like_a_status_is_delivered(url, namespace, js, subject):
    bus = Bus(url, namespace=namespace)
    seen = collect(bus)
    async with bus.running():
        await js.publish(subject, b"", headers={"Status": "408", "Nats-Msg-Id": "theirs"})
        await until(lambda: seen)
    assert (seen[0].body, seen[0].headers) == (b"", {"Status": "408"})


async def test_a_message_with_no_id_has_its_attempts_in_total(url, namespace, js, subject):
    runs = []

    async def fail(message: Message[bytes]):
        runs.append((message.id, message.attempt))
        raise ValueError("no")

    async with contextlib.AsyncExitStack() as stack:
        for _ in range(3):
            bus = Bus(url, namespace=namespace)
            bus.subscribe(ORDERS, group="billing", retry=Retry(attempts=4, delay=0.05))(fail)
            await stack.enter_async_context(bus.running())
        await js.publish(subject, b"bare")
        (dead,) = await until(bus.dead_letters(ORDERS, "billing").list)
    assert runs == [(dead.id, attempt) for attempt in (1, 2, 3, 4)]
    assert (dead.body, dead.attempts) == (b"bare", 4)


async def test_a_bound_group_retries_and_buries_and_its_resources_stay(url, namespace, js):
    name = f"THEIRS_{namespace}"
    stream = await js.add_stream(name=name, subjects=[name])
    consumer = await js.add_consumer(name, durable_name="theirs", ack_wait=40, max_waiting=7)
    await js.publish(name, b"waiting")
    resources = {"order.placed": name, "order.placed/billing": "theirs"}
    bus, runs = Bus(url, namespace=namespace, resources=resources), []

    @bus.subscribe(ORDERS, group="billing", retry=Retry(attempts=2, delay=0.05))
    async def handle(body: bytes):
        runs.append(body)
        if body == b"waiting":
            raise ValueError("no")

    async with bus.running():
        await until(bus.dead_letters(ORDERS, "billing").list)
        await bus.publish(ORDERS, b"ours")
        await until(lambda: b"ours" in runs)
    assert runs == [b"waiting", b"waiting", b"ours"]
    async with bus:
        await bus.delete_topic(ORDERS)
    assert [s.config.name for s in await js.streams_info() if namespace in s.config.name] == [name]
    assert (await js.stream_info(name)).config == stream.config
    assert (await js.consumer_info(name, "theirs")).config == consumer.config


@pytest.mark.parametrize("victim", ["topic", "consumer", "retry", "retry consumer", "dead"])
async def test_a_resource_deleted_under_a_live_worker_is_restored(
    url, namespace, js, subject, victim
):
    bus = Bus(url, namespace=namespace)

    @bus.subscribe(ORDERS, group="billing", retry=Retry(delay=0.05))
    async def handle(message: Message[bytes]):
        raise ValueError("again") if message.attempt == 1 else Reject("enough")

    async with Bus(url, namespace=namespace) as earlier:
        await earlier.publish(Topic(ORDERS.name, groups=[]), b"before the group")
    prefix = subject.removesuffix(".msg")
    async with bus.running():
        subjects = (subject, f"{prefix}.group.billing.due", f"{prefix}.group.billing.dead")
        topic, retry, dead = await asyncio.gather(*map(js.find_stream_name_by_subject, subjects))
        if "consumer" in victim:
            stream = retry if "retry" in victim else topic
            await js.delete_consumer(stream, (await js.consumers_info(stream))[0].name)
        else:
            await js.delete_stream({"topic": topic, "retry": retry, "dead": dead}[victim])
        await bus.publish(ORDERS, b"meanwhile")

        async def buried():
            # The stream holds crash markers too, and may be the victim.
            with contextlib.suppress(NotFoundError):
                return await js.get_last_msg(dead, subjects[2])

        await until(buried)
        letters = await bus.dead_letters(ORDERS, "billing").list()
        assert {(letter.body, letter.attempts) for letter in letters} == {(b"meanwhile", 2)}
