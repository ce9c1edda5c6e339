"""Queues alone, with no SNS. These run on any server that speaks SQS, so they use no proxy."""

import json

import pytest

from adapters.sqs.support import client, collect, fail
from support.waiting import until
from unibus import (
    Bus,
    ConfigError,
    NotFound,
    Outgoing,
    Reject,
    Retry,
    Topic,
    TopicMismatch,
    Unsupported,
)
from unibus_sqs.client.aws import Aws

pytestmark = pytest.mark.backends("sqs")

TWICE = Retry(attempts=2, delay=0.05)


@pytest.fixture(autouse=True)
def _asks_sqs_alone(url, monkeypatch):  # After `url`, which may skip the test.
    services, request = set(), Aws.request

    def recorded(self, endpoint, *args, **params):
        services.add(endpoint[0])
        return request(self, endpoint, *args, **params)

    monkeypatch.setattr(Aws, "request", recorded)
    yield
    assert services == {"sqs"}


@pytest.fixture
def sqs(url, namespace):
    sqs = client(url, "sqs")
    yield sqs
    for queue in sqs.list_queues(QueueNamePrefix=namespace).get("QueueUrls", ()):
        sqs.delete_queue(QueueUrl=queue)


@pytest.fixture
def new_queue(sqs, namespace):
    def create(name, fifo=False, **attributes):
        attributes |= {"FifoQueue": "true"} if fifo else {}
        name = f"{namespace}-{name}{'.fifo' * fifo}"
        return sqs.create_queue(QueueName=name, Attributes=attributes)["QueueUrl"]

    return create


@pytest.fixture
def bus_on(url, namespace):
    def make(queue, dead=None, **settings):
        resources = {"jobs": queue, "jobs/workers": queue}
        resources |= {"jobs/workers/dead": dead} if dead else {}
        return Bus(url, namespace=namespace, resources=resources, **settings)

    return make


def attributes_of(sqs, queue):
    return sqs.get_queue_attributes(QueueUrl=queue, AttributeNames=["All"])["Attributes"]


async def dead(bus, count):
    await until(lambda: dead_count(bus, count), f"{count} dead letters")


async def dead_count(bus, count):
    stats = await bus.stats("jobs", "workers")
    return (stats.dead, stats.ready, stats.in_flight) == (count, 0, 0)


@pytest.mark.parametrize("form", ["url", "arn"])
@pytest.mark.parametrize("fifo", [False, True], ids=["standard", "fifo"])
async def test_publish_retry_dead_letter_and_redrive(sqs, new_queue, bus_on, fifo, form):
    queue = new_queue("jobs", fifo)
    bus = bus_on(queue if form == "url" else attributes_of(sqs, queue)["QueueArn"])
    seen = collect(bus, "jobs", "workers", then=fail, retry=TWICE)
    async with bus.running():
        id = await bus.publish("jobs", b"\x00\xff", key="k", headers={"tenant": "acme"})
        await dead(bus, 1)
        (letter,) = await bus.dead_letters("jobs", "workers").list()
        assert (letter.id, letter.body, letter.headers) == (id, b"\x00\xff", {"tenant": "acme"})
        assert await bus.dead_letters("jobs", "workers").redrive() == 1
        await until(lambda: len(seen) == 4)
        assert (await bus.health()).ok
    assert [(m.id, m.attempt) for m in seen] == [(id, 1), (id, 2)] * 2


async def test_a_fifo_queue_keeps_each_key_in_order(new_queue, bus_on):
    topic, bus = Topic("jobs", ordered=True), bus_on(new_queue("jobs", fifo=True))
    seen = collect(bus, topic, "workers")
    async with bus.running():
        await bus.publish_many(topic, [Outgoing(n, key=str(n % 3)) for n in range(18)])
        await until(lambda: len(seen) == 18)
    for key in range(3):
        assert [int(m.body) for m in seen if m.key == str(key)] == list(range(key, 18, 3))


async def test_boto3_is_understood_in_both_directions(sqs, new_queue, bus_on):
    queue = new_queue("jobs")
    async with bus_on(queue, provision=False) as publisher:
        await publisher.publish("jobs", {"n": 1})
    (message,) = sqs.receive_message(QueueUrl=queue, WaitTimeSeconds=10)["Messages"]
    assert json.loads(message["Body"]) == {"n": 1}
    sqs.delete_message(QueueUrl=queue, ReceiptHandle=message["ReceiptHandle"])
    id = sqs.send_message(QueueUrl=queue, MessageBody="theirs")["MessageId"]
    bus = bus_on(queue)
    seen = collect(bus, "jobs", "workers")
    async with bus.running():
        await until(lambda: seen)
    assert [(m.id, m.body) for m in seen] == [(id, b"theirs")]


@pytest.mark.parametrize("fifo", [False, True], ids=["standard", "fifo"])
async def test_an_existing_dead_letter_queue_is_used_and_kept(
    rig, sqs, namespace, new_queue, bus_on, fifo
):
    async def reject(message):
        raise Reject("no")

    queue, theirs = new_queue("jobs", fifo), new_queue("failed", fifo)
    group = {"MessageGroupId": "k", "MessageDeduplicationId": "1"} if fifo else {}
    sqs.send_message(QueueUrl=theirs, MessageBody="earlier", **group)
    bus = bus_on(queue, theirs)
    collect(bus, "jobs", "workers", then=reject)
    async with bus.running():
        await bus.publish_many("jobs", [Outgoing(n, key="k") for n in range(12)])
        await dead(bus, 13)
        letters = await bus.dead_letters("jobs", "workers").list()
    assert {letter.body for letter in letters} == {b"earlier", *(b"%d" % n for n in range(12))}
    assert {letter.key for letter in letters} == ({"k"} if fifo else {"k", None})
    transport = await rig.open(resources={"jobs": queue, "jobs/workers": queue})
    await transport.delete_topic("jobs")
    await transport.shared_state.delete()
    assert set(sqs.list_queues(QueueNamePrefix=namespace)["QueueUrls"]) == {queue, theirs}


@pytest.mark.parametrize("provision", [True, False])
@pytest.mark.parametrize("missing", ["jobs", "failed"])
async def test_a_missing_queue_stops_the_start(sqs, new_queue, bus_on, provision, missing):
    queues = {name: new_queue(name) for name in ("jobs", "failed")}
    sqs.delete_queue(QueueUrl=queues[missing])
    bus = bus_on(queues["jobs"], queues["failed"], provision=provision)
    collect(bus, "jobs", "workers")
    with pytest.raises(NotFound, match=f"is bound to .*-{missing}, which is not there"):
        async with bus.running():
            pass


async def test_without_provisioning_a_missing_side_queue_stops_the_start(new_queue, bus_on):
    bus = bus_on(new_queue("jobs"), provision=False)
    collect(bus, "jobs", "workers")
    with pytest.raises(NotFound, match=r"no queue .*-dead .*unibus declare"):
        async with bus.running():
            pass


@pytest.mark.parametrize(
    ("topic", "group", "error", "reason"),
    [
        ("jobs", "others", ConfigError, 'Bind "jobs/others" to it too'),
        ("jobs", None, Unsupported, "would take the workers' messages"),
        (Topic("jobs", ordered=True), "workers", TopicMismatch, "ordered=False.* on the broker"),
    ],
)
async def test_what_one_queue_cannot_do_is_refused(new_queue, bus_on, topic, group, error, reason):
    bus = bus_on(new_queue("jobs"))
    collect(bus, topic, group)
    with pytest.raises(error, match=reason):
        async with bus.running():
            pass


async def test_a_queue_cannot_be_its_own_dead_letter_queue(new_queue, bus_on):
    queue = new_queue("jobs")
    bus = bus_on(queue, queue)
    collect(bus, "jobs", "workers")
    with pytest.raises(ConfigError, match="both bound to the queue"):
        async with bus.running():
            pass


async def test_a_foreign_message_near_256_kib_is_retried_and_dead_lettered_whole(
    sqs, new_queue, bus_on
):
    queue, body = new_queue("jobs"), "x" * 262_109
    sqs.send_message(QueueUrl=queue, MessageBody=body)
    bus = bus_on(queue)
    seen = collect(bus, "jobs", "workers", then=fail, retry=TWICE)
    async with bus.running():
        await dead(bus, 1)
        (letter,) = await bus.dead_letters("jobs", "workers").list()
    assert [message.attempt for message in seen] == [1, 2]
    assert letter.body == body.encode()
