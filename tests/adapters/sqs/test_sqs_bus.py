"""A whole bus on an AWS that misbehaves, and beside other people's clients."""

import asyncio
import json
import time
from collections import Counter
from contextlib import AsyncExitStack
from urllib.parse import urlsplit

import pytest
from cloudevents.core.bindings import http
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent

import localbrokers
from adapters.sqs.support import attributes, collect, endpoint_of, fail
from support.fault_proxy import FaultProxy, Refuse
from support.waiting import until
from unibus import Bus, Outgoing, Reject, Retry, Topic
from unibus._engine.control import presence
from unibus_sqs.document import SqsState

pytestmark = pytest.mark.backends("sqs")


async def drained(bus, topic="orders"):
    stats = await bus.stats(topic, "billing")
    return stats.ready == stats.in_flight == stats.delayed == 0


async def test_one_failed_entry_is_sent_again_and_the_other_nine_are_not(proxy, namespace):
    sent = Counter()

    def fail_once(request, entry):
        sent[entry["Message"]] += 1
        return (entry["Message"], sent["4"]) == ("4", 1) and Refuse("InternalError", 500)

    proxy.on_entry = fail_once
    async with Bus(proxy.url, namespace=namespace) as bus:
        await bus.publish_many("orders", range(10))
    assert sent == Counter("01234567894")


async def test_nothing_is_lost_among_failures_duplicates_and_reordering(url, namespace):
    chances = dict.fromkeys(("throttle", "fail_entry", "lose_answer", "duplicate"), 0.1)
    with FaultProxy(url, seed=1, reorder=0.5, **chances) as proxy:
        bus = Bus(proxy.url, namespace=namespace, publish_timeout=60)
        seen = collect(bus, lease=2, max_crashes=100)
        async with bus.running():
            ids = await bus.publish_many("orders", range(80))
            await until(lambda: {message.id for message in seen} == set(ids))
            await until(lambda: drained(bus))
        assert len(seen) > len(ids)
        assert proxy.injected["fail_entry"]


async def test_keys_keep_their_order_among_partial_failures(url, namespace):
    topic = Topic("orders", ordered=True, partitions=2)
    with FaultProxy(url, seed=2, throttle=0.1, fail_entry=0.1) as proxy:
        bus = Bus(proxy.url, namespace=namespace, publish_timeout=60)
        seen = collect(bus, topic)
        async with bus.running():
            await bus.publish_many(topic, [Outgoing(n, key=str(n % 6)) for n in range(36)])
            await until(lambda: len(seen) == 36)
        assert proxy.injected["fail_entry"]
    for key in range(6):
        assert [int(m.body) for m in seen if m.key == str(key)] == list(range(key, 36, 6))


@pytest.mark.usefixtures("unhurried")
async def test_a_message_under_load_costs_about_three_tenths_of_a_request(proxy, namespace):
    bus = Bus(proxy.url, namespace=namespace, publish_timeout=60)
    seen = collect(bus)
    async with bus:
        proxy.requests.clear()
        await bus.publish_many("orders", range(300))
        async with bus.running():
            await until(lambda: len(seen) == 300)
    moving = [n for name, n in proxy.requests.items() if name.endswith(("Batch", "Message"))]
    assert sum(moving) <= 0.35 * 300, proxy.requests


def is_state(request):
    return "-state-" in request.params.get("QueueUrl", "")


async def test_an_idle_group_only_polls_and_shares_its_state(proxy, namespace):
    bus = Bus(proxy.url, namespace=namespace, options={"poll_wait": 1})
    collect(bus)
    shared = Counter()
    async with bus.running():
        await until(lambda: proxy.requests["ReceiveMessage"])
        proxy.on_request = lambda r: shared.update([r.operation] * is_state(r))
        proxy.requests.clear()
        await until(lambda: proxy.requests["ReceiveMessage"] >= 4)
        assert (await bus.health()).ok
        assert list(proxy.requests - shared) == ["ReceiveMessage"]


async def test_the_shared_state_costs_at_most_twelve_requests_a_minute(
    proxy, namespace, monkeypatch
):
    """A minute is five intervals. They are shortened here, and a worker always has news."""
    assert 60 / SqsState.interval <= 5
    faster = 60
    for name in ("interval", "write_interval"):
        monkeypatch.setattr(SqsState, name, getattr(SqsState, name) / faster)
    monkeypatch.setattr(presence, "_HEARTBEAT", 0)
    bus, requests = Bus(proxy.url, namespace=namespace), []
    for group in ("billing", "mail"):
        bus.subscribe("orders", group=group)(print)
    async with bus.running():
        proxy.on_request = lambda r: requests.append(time.monotonic()) if is_state(r) else None
        await until(lambda: len(requests) > 24)
        proxy.on_request = lambda _: None
    assert min(b - a for a, b in zip(requests, requests[12:], strict=False)) > 60 / faster


@pytest.fixture
def link(url):
    port = urlsplit(endpoint_of(url)).port
    with localbrokers.Proxy(port) as link:
        link.url = url.replace(str(port), str(link.port))
        yield link


async def healthy(bus, expected):
    return (await bus.health()).ok == expected


async def test_a_silent_endpoint_shows_in_the_health_of_an_idle_publisher(link, namespace):
    async with Bus(link.url, namespace=namespace, options={"poll_wait": 1}) as bus:
        link.stall()
        await until(lambda: healthy(bus, False))
        link.resume()
        await until(lambda: healthy(bus, True))


async def test_an_outage_shorter_than_the_lease_shows_but_disturbs_no_handler(link, namespace):
    bus, go_on = Bus(link.url, namespace=namespace), asyncio.Event()
    seen = collect(bus, then=lambda message: go_on.wait())
    async with bus.running():
        await bus.publish("orders", 1)
        await until(lambda: seen)
        link.refuse()
        link.cut()
        await until(lambda: healthy(bus, False))
        go_on.set()
        link.accept()
        await until(lambda: healthy(bus, True))
        await until(lambda: drained(bus))
    assert len(seen) == 1
    assert not seen[0].lost


async def test_a_removed_subscription_and_dead_letter_queue_are_restored(url, namespace, plain):
    async def reject(message):
        raise Reject("no")

    async def buried():
        return (await bus.stats("orders", "billing")).dead == 1

    bus = Bus(url, namespace=namespace, options={"poll_wait": 1, "audit_interval": 0.5})
    collect(bus, then=reject)
    async with bus.running():
        plain.sns.unsubscribe(SubscriptionArn=plain.subscriptions()[0]["SubscriptionArn"])
        await until(plain.subscriptions)
        plain.sqs.delete_queue(QueueUrl=plain.queue(suffix="-dead"))
        await bus.publish("orders", 1)
        await until(buried)


async def test_raw_and_enveloped_deliveries_are_the_same(url, namespace, plain):
    bus = Bus(url, namespace=namespace)
    raw, enveloped = collect(bus), collect(bus, group="enveloped")
    async with bus:
        (theirs,) = [s for s in plain.subscriptions() if "enveloped" in s["Endpoint"]]
        plain.sns.set_subscription_attributes(
            SubscriptionArn=theirs["SubscriptionArn"],
            AttributeName="RawMessageDelivery",
            AttributeValue="",  # moto takes "false" for true.
        )
        await bus.publish("orders", b"probe")
        queue = plain.queue("enveloped")
        probe = plain.receive(queue)
        assert json.loads(probe["Body"])["Type"] == "Notification"
        plain.sqs.delete_message(QueueUrl=queue, ReceiptHandle=probe["ReceiptHandle"])
        headers = {f"h{n}": "é" * n for n in range(20)}
        bodies = [b"", bytes(range(256)), "é\r\n".encode(), probe["Body"].encode()]
        await bus.publish_many("orders", [Outgoing(body, headers=headers) for body in bodies])
        theirs = attributes({"b": "é"})
        plain.sns.publish(TopicArn=plain.topic(), Message="theirs", MessageAttributes=theirs)
        async with bus.running():
            await until(lambda: (len(raw), len(enveloped)) == (6, 5))
    expected = dict.fromkeys(bodies, headers) | {b"theirs": {"b": "é"}}
    got = {m.body: dict(m.headers) for m in enveloped}
    assert got[b"theirs"].pop("sns-topic-arn").startswith("arn:") and got == expected
    assert {m.body: dict(m.headers) for m in raw} == expected | {b"probe": {}}


async def test_the_cloudevents_sdk_and_boto3_read_what_is_published(url, namespace, plain):
    bus = Bus(url, namespace=namespace)
    collect(bus)
    async with bus:
        id = await bus.publish("orders", {"total": "9 €"}, headers={"tenant": "acme"})
    message = plain.receive(plain.queue())
    headers = {name: value["StringValue"] for name, value in message["MessageAttributes"].items()}
    assert headers["tenant"] == "acme"
    event = http.from_binary(http.HTTPMessage(headers, message["Body"].encode()), JSONFormat())
    assert (event.get_id(), event.get_data()) == (id, {"total": "9 €"})


@pytest.mark.parametrize("mode", [http.to_binary, http.to_structured])
async def test_an_event_of_the_cloudevents_sdk_is_received(url, namespace, plain, mode):
    fields = {"id": "e1", "source": "shop", "type": "t", "datacontenttype": "application/json"}
    sent = mode(CloudEvent(fields, {"total": 9}), JSONFormat())
    bus = Bus(url, namespace=namespace)
    seen = collect(bus)
    async with bus.running():
        carried = attributes(sent.headers)
        plain.sns.publish(
            TopicArn=plain.topic(), Message=sent.body.decode(), MessageAttributes=carried
        )
        (message,) = await until(lambda: seen)
    assert (message.id, json.loads(message.body)) == ("e1", {"total": 9})


async def test_a_bare_message_in_a_bound_queue_fails_across_workers_once(url, namespace, plain):
    topic = plain.sns.create_topic(Name=f"{namespace}-theirs")["TopicArn"]
    queue = plain.sqs.create_queue(QueueName=f"{namespace}-theirs")["QueueUrl"]
    before = plain.attributes(queue)
    plain.sns.subscribe(TopicArn=topic, Protocol="sqs", Endpoint=before["QueueArn"])
    resources = {"orders": topic, "orders/billing": queue}
    buses = [Bus(url, namespace=namespace, resources=resources) for _ in range(3)]
    runs = [collect(bus, then=fail, retry=Retry(attempts=3, delay=0.05)) for bus in buses]
    async with buses[0] as bus:
        async with AsyncExitStack() as stack:
            for worker in buses:
                await stack.enter_async_context(worker.running())
            id = plain.sns.publish(TopicArn=topic, Message="bare")["MessageId"]
            await until(lambda: sum(map(len, runs)) == 3)
            await until(lambda: drained(bus))
        assert sorted((m.id, m.attempt) for run in runs for m in run) == [
            (id, n) for n in (1, 2, 3)
        ]
        (letter,) = await bus.dead_letters("orders", "billing").list()
        assert (letter.id, letter.body, letter.attempts) == (id, b"bare", 3)
        await bus.delete_topic("orders")
    assert plain.attributes(queue) == before
    assert (plain.topics(), list(plain.queues().values())) == ([topic], [queue])
    assert len(plain.subscriptions()) == 1


async def test_a_group_on_a_bound_fifo_topic_takes_group_ids_as_keys(url, namespace, plain):
    arn = plain.sns.create_topic(Name=f"{namespace}.fifo", Attributes={"FifoTopic": "true"})
    bus = Bus(url, namespace=namespace, resources={"orders": f"{namespace}.fifo"})
    seen = collect(bus)
    async with bus.running():
        for n in "012":
            plain.sns.publish(
                TopicArn=arn["TopicArn"], Message=n, MessageGroupId="k", MessageDeduplicationId=n
            )
        await until(lambda: len(seen) == 3)
    assert [(m.key, m.body) for m in seen] == [("k", b"0"), ("k", b"1"), ("k", b"2")]
