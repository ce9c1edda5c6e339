"""Names and the wire format are stored data: these values never change within format version 1."""

import json
import random

import pytest
from pydantic import ValidationError

from adapters.sqs.support import GROUP, ORDERED, ORDERED_GROUP, TOPIC, attributes
from support import aws_limits
from support.rig import Rig, envelope
from unibus.driver import ConfigError, Envelope, TopicSpec, headers_size
from unibus_sqs import names, wire

NOWHERE = "sqs://us-east-1?endpoint=http://127.0.0.1:1"  # Never opened.


def test_resource_names_are_pinned():
    transport = Rig(NOWHERE, "shop.eu").build()
    assert transport.plan(ORDERED)[0].name == "shop_eu-ledger-ccaa93a1e9d5-keys.fifo"
    transport = Rig(NOWHERE, "shop.eu").build(message_group="partition")
    targets = (TOPIC, GROUP, ORDERED, ORDERED_GROUP)
    assert [f"{r.kind} {r.name}" for target in targets for r in transport.plan(target)] == [
        "SNS topic shop_eu-orders-6272a3d0f0aa",
        "SNS topic shop_eu-orders-6272a3d0f0aa-claim",
        "SQS queue shop_eu-orders-6272a3d0f0aa-billing-a6267172af",
        "SQS queue shop_eu-orders-6272a3d0f0aa-billing-a6267172af-dead",
        "SQS queue shop_eu-orders-6272a3d0f0aa-billing-a6267172af-trial",
        "SNS subscription shop_eu-orders-6272a3d0f0aa-billing-a6267172af",
        "SNS topic shop_eu-ledger-ccaa93a1e9d5.fifo",
        "SNS topic shop_eu-ledger-ccaa93a1e9d5-claim",
        "SQS queue shop_eu-ledger-ccaa93a1e9d5-audit-b292b3d8a5.fifo",
        "SQS queue shop_eu-ledger-ccaa93a1e9d5-audit-b292b3d8a5-dead",
        "SQS queue shop_eu-ledger-ccaa93a1e9d5-audit-b292b3d8a5-sns.fifo",
        "SQS queue shop_eu-ledger-ccaa93a1e9d5-audit-b292b3d8a5-trial",
        "SQS queue shop_eu-ledger-ccaa93a1e9d5-audit-b292b3d8a5-note.fifo",
        "SNS subscription shop_eu-ledger-ccaa93a1e9d5-audit-b292b3d8a5.fifo",
    ]


def test_similar_and_long_names_stay_distinct_and_within_the_limit():
    words = ["a", "a.b", "a_b", "a-b", "A.b", "b.c", "c", "x" * 200, "x" * 199 + "y"]
    triples = [(n, t, g) for n in words for t in words for g in words]
    queues = [name for triple in triples for name in names.group_names(*triple).all()]
    assert len(set(queues)) == 6 * len(triples)
    assert max(map(len, queues)) <= 80
    assert len(names.group_names(*["x" * 200] * 3).temporary(True)) == 80


@pytest.mark.parametrize(
    ("topic", "label"),
    [
        (TopicSpec("t"), "unibus 1 plain partitions 8 retention 604800"),
        (TopicSpec("t", durable=False), "unibus 1 transient partitions 8 retention 604800"),
        (TopicSpec("t", True, 3, 90.25), "unibus 1 ordered partitions 3 retention 90_25"),
    ],
)
def test_the_topics_label_is_pinned(topic, label):
    assert names.label(topic) == label
    assert names.from_label("t", label) == topic


@pytest.mark.parametrize(
    ("body", "headers", "text", "carried"),
    [
        ('{"é":1}'.encode(), {"ce-id": "1", "X": "é"}, '{"é":1}', {"ce-id": "1", "X": "é"}),
        (b"\x00\xff", {}, "AP8=", {"unibus-encoding": "base64"}),
        (b"", {}, "-", {"unibus-encoding": "empty"}),
        (b"x", {}, "x", {"unibus-encoding": "text"}),
        (b"x", {"a": "", "AWS.b": "é"}, "x", {"unibus-folded": '{"a":"","AWS.b":"\\u00e9"}'}),
        (
            b"x",
            dict.fromkeys("abcdefghijk", "1"),
            "x",
            dict.fromkeys("abcdefghi", "1") | {"unibus-folded": '{"k":"1","j":"1"}'},
        ),
    ],
)
def test_the_wire_format_is_pinned(body, headers, text, carried):
    entry, _ = wire.encode(Envelope(body, headers, "token", partition=3), to_topic=True, now=0)
    assert entry == {
        "Message": text,
        "MessageAttributes": attributes(carried),
        "MessageGroupId": "unibus-3",
        "MessageDeduplicationId": "token",
    }


def test_any_message_is_acceptable_to_aws_measured_from_above_and_comes_back():
    rng = random.Random(1)
    pieces = ["", " ", "a", "é", "\0", "\r\n", "\uffff", "😀", '"', ".", "aws.", "\x85"]
    header_names = [*"abcdefghijklmn", "a..b", ".a", "a b", "Amazon.x", "n" * 300]
    header_names += ["unibus-encoding", "unibus-folded"]
    for _ in range(500):
        text = "".join(rng.choices(pieces, k=rng.randrange(4))).encode()
        body = rng.choice([text, rng.randbytes(rng.randrange(900))])
        chosen = rng.sample(header_names, rng.randrange(15))
        sent = envelope(body, {name: "".join(rng.choices(pieces, k=2)) for name in chosen})
        entry, size = wire.encode(sent, to_topic=False, now=0)
        assert not list(aws_limits.problems("SendMessage", entry | {"QueueUrl": "q"}))
        assert size <= wire.measure(sent) <= 2 * (len(body) + headers_size(sent.headers))
        got = wire.decode(entry | {"Body": entry["MessageBody"], "MessageId": "m"})
        assert (got.body, got.headers) == (sent.body, sent.headers)


@pytest.mark.parametrize(
    ("wait", "delay"), [(-5, None), (0.1, None), (0.25, 1), (1.1, 1), (1.5, 2), (86_400, 900)]
)
def test_a_wait_becomes_whole_seconds_up_to_the_maximum(wait, delay):
    entry, _ = wire.encode(envelope("x", not_before=100 + wait), to_topic=False, now=100)
    assert entry.get("DelaySeconds") == delay


NOTIFICATION = {"Type": "Notification", "TopicArn": "arn:t", "MessageId": "1", "Message": "inner"}


def test_a_binary_attribute_is_the_same_text_raw_and_enveloped():
    raw = {"Body": "inner", "MessageAttributes": {"b": {"BinaryValue": b"\xff"}}}
    outer = NOTIFICATION | {"MessageAttributes": {"b": {"Type": "Binary", "Value": "/w=="}}}
    for message in (raw, {"Body": json.dumps(outer)}):
        got = wire.decode(message | {"MessageId": "m"})
        assert (got.body, got.headers["b"]) == (b"inner", "/w==")


def test_a_notification_has_its_subject_time_and_topic():
    outer = NOTIFICATION | {"Subject": "Hi", "Timestamp": "2030-01-01T00:00:00.000Z"}
    assert wire.decode({"Body": json.dumps(outer), "MessageId": "m"}).headers == {
        "sns-subject": "Hi",
        "sns-topic-arn": "arn:t",
        "ce-time": "2030-01-01T00:00:00.000Z",
    }


@pytest.mark.parametrize(
    ("text", "carried"),
    [
        (json.dumps(NOTIFICATION), {"ce-id": "an envelope as somebody's payload"}),
        (json.dumps(NOTIFICATION | {"Message": 5}), {}),
        (json.dumps(NOTIFICATION | {"MessageAttributes": [1]}), {}),
        ('["TopicArn"]', {}),
        ('["TopicArn",' + "[" * 100_000, {}),
        ("not base64!", {"unibus-encoding": "base64"}),
        ("not empty", {"unibus-encoding": "empty"}),
    ],
    ids=range(7),
)
def test_an_odd_message_is_delivered_as_it_is(text, carried):
    got = wire.decode({"Body": text, "MessageId": "m", "MessageAttributes": attributes(carried)})
    assert (got.body, got.headers, got.broker_id) == (text.encode(), carried, "m")


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("sqs://", "does not name a region"),
        ("sqs://localhost:4566", "does not name a region"),
        ("sqs://key:hunter2@us-east-1", "takes no credentials"),
        ("sqs://us-east-1?endpoint=localhost:4566", "must be http://"),
        ("sqs://us-east-1?endpoint=http://me:hunter2@localhost", "must be http://"),
        ("sqs://us-east-1?endpoint=http://localhost&tls=true", "need an https://"),
        ("sqs://us-east-1?tls_key_password=hunter2", "unencrypted tls_key"),
        ("sqs://us-east-1?kms_key=alias/aws/sqs", "customer managed"),
        ("sqs://us-east-1?tags=team", "NAME:VALUE"),
        ("sqs://us-east-1?tags=unibus-alive:1", "reserved"),
    ],
)
def test_a_url_that_cannot_work_says_why(url, problem):
    with pytest.raises((ConfigError, ValidationError), match=problem) as caught:
        Rig(url, "ns").build()
    assert "hunter2" not in str(caught.value)
