"""A bus as a Lambda function. The tests play Lambda's part, with events in AWS's shape."""

import asyncio
import base64
import contextvars
import copy
import json
import selectors
import threading
import time
from contextlib import ExitStack, closing, suppress

import botocore.httpsession
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from pydantic import BaseModel

from adapters.sqs.support import collect, fail
from unibus import Batch, Bus, ConfigError, Dedup, NotFound, Retry, Topic, UnibusError, Unsupported
from unibus.aws import lambda_handler

pytestmark = pytest.mark.backends("sqs")

ORDERED = Topic("orders", ordered=True, partitions=1)
PARTIAL = {"partial_batches": True}


class Order(BaseModel):
    total: int


class Context:
    def __init__(self, seconds=120):
        self._end = time.monotonic() + seconds

    def get_remaining_time_in_millis(self):
        return int((self._end - time.monotonic()) * 1000)


class Function:
    """A deployed function with its event source mapping."""

    def __init__(self, bus, plain, **options):
        self.bus, self.plain, self.handler = bus, plain, lambda_handler(bus, **options)
        assert self.handler({"Records": []}, Context()) == {"batchItemFailures": []}
        self.queue = plain.queue()
        self.arn = plain.attributes(self.queue)["QueueArn"]

    def event(self):
        messages = self.plain.sqs.receive_message(
            QueueUrl=self.queue,
            MaxNumberOfMessages=10,
            WaitTimeSeconds=10,
            MessageAttributeNames=["All"],
            MessageSystemAttributeNames=["All"],
        )["Messages"]
        return {"Records": [self._record(message) for message in messages]}

    def invoke(self, event=None, seconds=120):
        """Returns the bodies that were reported as failures, which are visible again at once."""
        event, context = event or self.event(), Context(seconds)
        response = json.loads(json.dumps(self.handler(copy.deepcopy(event), context)))
        failed = [failure["itemIdentifier"] for failure in response["batchItemFailures"]]
        for record in event["Records"]:
            where = {"QueueUrl": self.queue, "ReceiptHandle": record["receiptHandle"]}
            if record["messageId"] in failed:
                self.plain.sqs.change_message_visibility(**where, VisibilityTimeout=0)
            else:
                self.plain.sqs.delete_message(**where)
        return [record["body"] for record in event["Records"] if record["messageId"] in failed]

    def dead_letter(self):
        message = self.plain.receive(self.plain.queue(suffix="-dead"))
        return message["Body"], json.dumps(message["MessageAttributes"])

    def _record(self, message):
        attributes = {}
        for name, value in message.get("MessageAttributes", {}).items():
            attributes[name] = {"stringListValues": [], "binaryListValues": []}
            attributes[name]["dataType"] = value["DataType"]
            if "BinaryValue" in value:
                attributes[name]["binaryValue"] = base64.b64encode(value["BinaryValue"]).decode()
            else:
                attributes[name]["stringValue"] = value["StringValue"]
        return {
            "messageId": message["MessageId"],
            "receiptHandle": message["ReceiptHandle"],
            "body": message["Body"],
            "attributes": message["Attributes"],
            "messageAttributes": attributes,
            "md5OfBody": message["MD5OfBody"],
            "eventSource": "aws:sqs",
            "eventSourceARN": self.arn,
            "awsRegion": "us-east-1",
        }


@pytest.fixture
def bus(url, namespace):
    return Bus(url, namespace=namespace)


@pytest.fixture
def deploy(plain):
    with ExitStack() as stack:

        def deploy(bus, options=PARTIAL):
            function = Function(bus, plain, **options)
            stack.enter_context(closing(function.handler))
            stack.enter_context(closing(bus.sync))
            return function

        yield deploy


def test_messages_are_validated_retried_and_dead_lettered_as_in_a_worker(bus, deploy):
    runs = []

    @bus.subscribe("orders", group="billing", retry=Retry(attempts=2, delay=0.01))
    async def charge(order: Order):
        runs.append(order.total)
        if order.total < 0:
            raise ValueError("negative")

    function = deploy(bus)
    bus.sync.publish_many("orders", [{"total": 5}, {"total": -1}])
    assert function.invoke() == []
    assert function.invoke() == []
    body, attributes = function.dead_letter()
    assert (json.loads(body), sorted(runs)) == ({"total": -1}, [-1, -1, 5])
    assert "negative" in attributes
    bus.sync.publish("orders", {"total": "many"})
    assert function.invoke() == []
    assert "many" in function.dead_letter()[0]


def test_another_producers_message_arrives_as_it_would_in_a_worker(bus, deploy, plain):
    seen = collect(bus)
    function = deploy(bus)
    attributes = {
        "n": {"DataType": "Number", "StringValue": "7"},
        "b": {"DataType": "Binary", "BinaryValue": b"\xff"},
    }
    sent = plain.sqs.send_message(
        QueueUrl=function.queue, MessageBody="é", MessageAttributes=attributes
    )
    assert function.invoke() == []
    assert [(m.id, m.body.decode(), dict(m.headers)) for m in seen] == [
        (sent["MessageId"], "é", {"n": "7", "b": "/w=="})
    ]


def test_a_duplicate_in_a_later_invocation_is_skipped(bus, deploy):
    seen = collect(bus, dedup=Dedup("memory://"))
    function = deploy(bus)
    for _ in range(2):
        bus.sync.publish("orders", b"x", id="same")
        assert function.invoke() == []
    assert len(seen) == 1


def test_nothing_of_a_fifo_group_runs_after_a_message_that_waits(url, namespace, deploy, plain):
    bus = Bus(url, namespace=namespace, options={"message_group": "partition"})

    async def fail_on_b(message):
        if message.body == b"b":
            raise ValueError("no")

    seen = collect(bus, ORDERED, then=fail_on_b, retry=Retry(attempts=2, delay=600))
    function = deploy(bus)
    for body in (b"a", b"b", b"c"):
        bus.sync.publish(ORDERED, body, key=body.decode())
    plain.sqs.send_message(
        QueueUrl=function.queue, MessageBody="z", MessageGroupId="z", MessageDeduplicationId="z"
    )
    assert function.invoke(seconds=4) == ["b", "c"]
    assert sorted(message.body for message in seen) == [b"a", b"b", b"z"]
    # Its wait does not fit into an invocation, and it still has an end.
    assert function.invoke() == []
    assert [(m.body, m.attempt) for m in seen[3:]] == [(b"b", 2), (b"c", 1)]
    assert function.dead_letter()[0] == "b"


def test_with_groups_by_key_a_message_that_waits_holds_only_its_key(url, namespace, deploy):
    async def fail_on_first(message):
        if message.body == b"a1":
            raise ValueError("no")

    bus = Bus(url, namespace=namespace)
    seen = collect(bus, ORDERED, then=fail_on_first, retry=Retry(attempts=2, delay=600))
    function = deploy(bus)
    for body, key in ((b"a1", "key a"), (b"b1", "key b"), (b"a2", "key a")):
        bus.sync.publish(ORDERED, body, key=key)
    assert function.invoke(seconds=4) == ["a1", "a2"]
    assert sorted((m.body, m.key) for m in seen) == [(b"a1", "key a"), (b"b1", "key b")]


def test_by_default_what_is_finished_is_deleted_and_the_invocation_fails(bus, deploy, plain):
    async def fail_on_bad(message):
        if message.body == b"bad":
            raise ValueError("no")

    collect(bus, ORDERED, then=fail_on_bad, retry=Retry(attempts=2, delay=600))
    function = deploy(bus, {})
    for body in (b"good", b"bad", b"behind"):
        bus.sync.publish(ORDERED, body, key="k")
    event = function.event()
    with pytest.raises(UnibusError, match="2 of its 3 messages unfinished"):
        function.handler(event, Context(4))
    assert plain.attributes(function.queue)["ApproximateNumberOfMessagesNotVisible"] == "2"


def test_a_retry_is_no_link_in_a_loop_but_a_publish_is(bus, deploy, monkeypatch):
    async def publish_and_fail(message):
        await bus.publish("audit", b"x")
        raise ValueError("no")

    def note(session, request):
        action = f"{request.headers.get('X-Amz-Target')} {request.body}"
        for name in ("SendMessageBatch", "PublishBatch"):
            if name in action:
                linked[name] = "X-Amzn-Trace-Id" in request.headers
        return send(session, request)

    collect(bus, then=publish_and_fail)
    function, linked, send = deploy(bus, {}), {}, botocore.httpsession.URLLib3Session.send
    bus.sync.publish("orders", b"x", headers={f"h{n}": "folded" for n in range(12)})
    monkeypatch.setenv("AWS_LAMBDA_FUNCTION_NAME", "billing")
    monkeypatch.setenv("_X_AMZN_TRACE_ID", "Root=1-5759e988-bd862e3fe1be46a994272793;Lineage=a:3")
    monkeypatch.setattr(botocore.httpsession.URLLib3Session, "send", note)
    assert function.invoke() == []
    assert linked == {"SendMessageBatch": False, "PublishBatch": True}


def test_a_fifo_retry_that_fits_runs_in_place(url, namespace, deploy):
    bus = Bus(url, namespace=namespace, options={"message_group": "partition"})

    async def fail_once(message):
        if len(seen) == 1:
            raise ValueError("no")

    seen = collect(bus, ORDERED, then=fail_once, retry=Retry(delay=0.01))
    function = deploy(bus)
    for body in (b"a", b"b"):
        bus.sync.publish(ORDERED, body, key=body.decode())
    assert function.invoke() == []
    assert [message.body for message in seen] == [b"a", b"a", b"b"]


@pytest.mark.parametrize("kind", ["async", "thread"])
def test_when_time_runs_out_the_slow_one_fails_and_the_rest_are_reported(bus, deploy, kind):
    released = threading.Event()

    async def never(body: bytes):
        await asyncio.Event().wait()

    def stuck(body: bytes):
        released.wait(60)

    subscribe = bus.subscribe("orders", group="billing", concurrency=1, retry=Retry(attempts=1))
    subscribe(never if kind == "async" else stuck)
    function = deploy(bus)
    bus.sync.publish_many("orders", [b"slow", b"second", b"third"])
    failures = function.invoke(seconds=5)
    released.set()
    # On a slow machine the dead letter may be stored only after the answer.
    assert failures in (["second", "third"], ["slow", "second", "third"])
    if len(failures) == 2:
        body, attributes = function.dead_letter()
        assert (body, "HandlerTimeout" in attributes) == ("slow", True)


def test_the_answer_leaves_a_part_of_the_time_even_if_the_stop_hangs(bus, deploy, monkeypatch):
    class Skipping(selectors.DefaultSelector):
        """While `skipped` is a number, waits take no time and only move the clock."""

        skipped = None

        def select(self, timeout=None):
            if self.skipped is None:
                return super().select(timeout)
            self.skipped += timeout
            return super().select(0)

    async def stubborn(message):
        while not over:
            with suppress(asyncio.CancelledError):
                await asyncio.sleep(1)

    over, selector = False, Skipping()
    monkeypatch.setattr(asyncio, "new_event_loop", lambda: asyncio.SelectorEventLoop(selector))
    collect(bus, ORDERED, then=stubborn)
    function = deploy(bus)
    monkeypatch.undo()
    bus.sync.publish(ORDERED, b"x", key="k")
    event, began, selector.skipped = function.event(), time.monotonic(), 0.0
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: began + selector.skipped)
        response = function.handler(event, Context(3))
    spent, selector.skipped, over = selector.skipped, None, True
    assert spent == pytest.approx(2.75, abs=0.01)
    assert len(response["batchItemFailures"]) == 1


def test_a_batch_handler_gets_the_event_without_waiting_for_more(bus, deploy):
    sizes = []

    @bus.subscribe("orders", group="billing", batch_size=100, batch_wait=600)
    async def handle(batch: Batch[int]):
        sizes.append(len(batch))

    function = deploy(bus)
    bus.sync.publish_many("orders", range(4))
    assert function.invoke() == []
    assert sizes == [4]


def test_an_at_most_once_message_is_deleted_before_it_runs(bus, deploy, plain):
    hidden = []

    async def look(message):
        hidden.append(plain.attributes(function.queue)["ApproximateNumberOfMessagesNotVisible"])

    collect(bus, then=look, delivery="at-most-once")
    function = deploy(bus)
    bus.sync.publish("orders", b"x")
    assert function.invoke() == []
    assert hidden == ["0"]


def test_the_trace_goes_on_and_is_exported_before_the_answer(url, namespace, deploy):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=600_000))
    bus = Bus(url, namespace=namespace, tracer_provider=provider)
    collect(bus)
    function = deploy(bus)
    bus.sync.publish("orders", b"x")
    function.invoke()
    sent, processed = exporter.get_finished_spans()
    assert (processed.name, processed.parent.span_id) == ("process orders", sent.context.span_id)
    provider.shutdown()


def test_an_event_that_is_not_for_this_bus_fails_the_invocation(bus, deploy):
    seen = collect(bus, then=fail)
    function = deploy(bus)
    bus.sync.publish("orders", b"x")
    event = function.event()
    event["Records"][0]["eventSourceARN"] = function.arn.replace("us-east-1", "eu-west-1")
    with pytest.raises(ConfigError, match=r"comes from .*eu-west-1.* in us-east-1"):
        function.handler(event, Context())
    for other in ({}, None, {"Records": [{"EventSource": "aws:sns", "Sns": {}}]}):
        with pytest.raises(ConfigError, match="not an SQS event"):
            function.handler(other, Context())
    assert not seen


@pytest.mark.parametrize(
    ("group", "error", "reason"),
    [("billing", Unsupported, "one sqs:// URL"), (None, ConfigError, "each needs a group")],
)
def test_a_bus_that_cannot_run_in_lambda_says_why(group, error, reason):
    bus = Bus("memory://")
    collect(bus, group=group)
    with closing(lambda_handler(bus)) as handler, pytest.raises(error, match=reason):
        handler({"Records": []}, Context())


def test_a_missing_dead_letter_queue_fails_the_first_invocation(bus, deploy, url, plain):
    collect(bus)
    deploy(bus)
    plain.sqs.delete_queue(QueueUrl=plain.queue(suffix="-dead"))
    cold = Bus(url, namespace=bus.namespace, provision=False)
    collect(cold)
    with closing(lambda_handler(cold)) as handler, pytest.raises(NotFound, match="-dead"):
        handler({"Records": []}, Context())


def test_every_invocation_sees_the_lifespans_context_variables(url, namespace, deploy):
    variable, seen = contextvars.ContextVar("v", default=None), []

    async def lifespan(bus):
        variable.set("set")
        yield

    bus = Bus(url, namespace=namespace, lifespan=lifespan)
    bus.subscribe("orders", group="billing")(lambda _: seen.append(variable.get()))
    function = deploy(bus)
    bus.sync.publish("orders", 1)
    assert (function.invoke(), seen) == ([], ["set"])
