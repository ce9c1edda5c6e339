"""The clauses of CloudEvents' JSON format and bindings, and what other producers write."""

import enum
import json
from typing import Literal, NewType

import pytest
from pydantic import BaseModel

from support.waiting import until
from unibus import Message, Retry
from unibus._codec import decoder_for, explain, wire
from unibus.bus import engine_of
from unibus.driver import Envelope, TopicSpec
from unibus_nats import wire as nats

EVENT = {"specversion": "1.0", "id": "1", "source": "/s", "type": "x"}
REPEATED = {f"ce-{name}": value for name, value in EVENT.items()}
STRUCTURED = {"content-type": "application/cloudevents+json"}
Colour = enum.StrEnum("Colour", ["red"])


class Order(BaseModel):
    n: int


def event(**members):
    return json.dumps(EVENT | members).encode()


def read(model, body, headers):
    headers, body = wire.unwrapped(headers, body, 2**20)
    return decoder_for(model, None, "t", 2**20)(body, headers)


@pytest.mark.parametrize(
    ("model", "body", "headers", "payload"),
    [
        (int, event(data=1), STRUCTURED | REPEATED, 1),
        (int, event(data=1), {"Content-Type": "Application/CloudEvents+JSON"} | REPEATED, 1),
        (int, event(data=1), nats.decode(STRUCTURED | REPEATED | {"ce-datacontenttype": "a/b"}), 1),
        (dict, event(data=1), {"content-type": "application/json"} | REPEATED, EVENT | {"data": 1}),
        (
            int,
            event(data=1).decode().encode("utf-16"),
            {"content-type": "application/cloudevents+json; charset=utf-16"},
            1,
        ),
        (None, event(data_base64="/w=="), {}, b"\xff"),
        (bytes | None, event(data_base64="/w=="), {}, b"\xff"),
        (bytes | None, event(data_base64="/w==", datacontenttype="image/png"), {}, b"\xff"),
        (str, event(data_base64="aGk="), {}, "hi"),
        (int, event(data=1, data_base64=None, datacontenttype=None, subject=None), {}, 1),
        (str | None, event(data=None), {}, None),
        (str | None, event(data=None, datacontenttype="text/plain"), {}, None),
        (str, event(data="1"), {}, "1"),
        (None, event(data="1", datacontenttype="Application/Vnd.A+JSON; v=1"), {}, "1"),
        (str, event(data="<a/>", datacontenttype="application/xml"), {}, "<a/>"),
        (None, event(data="1\n2", datacontenttype="application/x-ndjson"), {}, b"1\n2"),
        (str, b'"hi"', REPEATED | {"ce-datacontenttype": "text/plain"}, '"hi"'),
        (str, b"Hello from SQS!", {}, "Hello from SQS!"),
        (str, b"123", {}, "123"),
        (str, b'{"n": 1}', {}, '{"n": 1}'),
        (str, b'"hi" she said', {}, '"hi" she said'),
        (str, b'"hi"', {}, "hi"),
        (str, b"", {}, ""),
        (str, b"hi", {"content-type": "application/octet-stream"}, "hi"),
        (str | None, b"null", {}, None),
        (Colour, b"red", {}, Colour.red),
        (Literal["ping"], b"ping", {}, "ping"),
        (NewType("Name", str), b"Ann", {}, "Ann"),
    ],
)
def test_a_message_is_read_as_its_producer_meant(model, body, headers, payload):
    assert read(model, body, headers) == payload


@pytest.mark.parametrize(
    ("body", "headers", "named"),
    [
        (b'\0\0\0\0\7{"n": 1}', {}, "schema registry"),
        (b"\3\0" + b"u" * 16 + b'{"n": 1}', {}, "schema registry"),
        (b'{"schema": null, "payload": {"n": 1}}', {}, "Kafka Connect"),
        (b'{"messageType": ["urn:message:Order"], "message": {"n": 1}}', {}, "MassTransit"),
        (b'{"detail-type": "x", "detail": {"n": 1}}', {}, "EventBridge"),
        (b'{"TopicArn": "arn:", "Message": "{}"}', {}, "SNS"),
        (b'{"op": "c", "after": {"n": 1}}', {}, "Debezium"),
        (b"\x1f\x8b\x08", {}, "gzip"),
        (b"[%s]" % event(), {"content-type": "application/cloudevents-batch+json"}, "batch"),
        (event(data={"n": 1}, data_base64="MQ=="), STRUCTURED, "not one valid event"),
        (event(data={"n": 1}, id=None), STRUCTURED, "not one valid event"),
    ],
)
def test_the_error_names_what_is_round_a_payload(body, headers, named):
    with pytest.raises(ValueError) as caught:
        read(Order, body, headers)
    assert named in explain(caught.value)


async def test_an_event_that_repeats_its_attributes_is_unwrapped_on_every_attempt(bus):
    got = []

    @bus.subscribe("t", group="g", retry=Retry(2, delay=0.01))
    async def handler(message: Message[Order]):
        got.append((message.payload.n, message.time.isoformat(), message.headers))
        raise ValueError

    body = event(data={"n": 1}, time="2030-01-02t03:04:05.123456789z", on=True, rank=5)
    async with bus.running():
        send = engine_of(bus).runtime().publisher.send
        await send(TopicSpec("t"), [Envelope(body, STRUCTURED | REPEATED, "1")])
        (entry,) = await until(lambda: bus.dead_letters("t", "g").list())
    assert got == [(1, "2030-01-02T03:04:05.123456+00:00", {"ce-on": "true", "ce-rank": "5"})] * 2
    assert entry.body == body
