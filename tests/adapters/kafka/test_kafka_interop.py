"""Messages to and from the plain client and the CloudEvents SDK."""

import contextlib
import os

import pytest
from aiokafka.partitioner import DefaultPartitioner
from aiokafka.record.default_records import _DefaultRecordBatchBuilderPy
from cloudevents.core.bindings import kafka as binding
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent

from support.waiting import until
from unibus import Message, Retry, Topic
from unibus.driver import TopicSpec

pytestmark = pytest.mark.backends("kafka")


@pytest.fixture
async def name(rig):
    return rig.names(await rig.open(), TopicSpec("orders"))[0]


@pytest.fixture
async def inbox(rig):
    bus, messages = rig.bus(), []

    @bus.subscribe("orders", group="g")
    async def handle(message: Message[bytes]) -> None:
        messages.append(message)

    async with bus.running():
        yield messages


async def test_the_plain_client_and_the_sdk_read_a_published_message(rig, name):
    async with rig.bus() as bus:
        topic = Topic("orders", key="user", ordered=True)
        id = await bus.publish(topic, {"user": "zoë"}, headers={"Region": "eu"})
    record = await (await rig.consumer(name)).getone()
    everywhere = list(range(8))
    assert record.key == "zoë".encode()
    assert record.partition == DefaultPartitioner()(record.key, everywhere, everywhere)
    assert dict(record.headers)["Region"] == b"eu"
    message = binding.KafkaMessage(dict(record.headers), record.key, record.value)
    event = binding.from_binary(message, JSONFormat())
    assert (event.get_id(), event.get_type(), event.get_data()) == (id, "orders", {"user": "zoë"})


@pytest.mark.parametrize("mode", [binding.to_binary, binding.to_structured])
async def test_an_event_from_the_sdk_is_handled(rig, name, inbox, mode):
    attributes = {"id": "e1", "source": "/shop", "type": "sold", "specversion": "1.0"}
    attributes |= {"datacontenttype": "application/json", "partitionkey": "k"}
    sent = mode(CloudEvent(attributes, {"n": 1}), JSONFormat())
    plain = await rig.producer()
    await plain.send_and_wait(name, sent.value, b"k", headers=list(sent.headers.items()))
    (message,) = await until(lambda: inbox)
    assert (message.id, message.key, message.body.replace(b" ", b"")) == ("e1", "k", b'{"n":1}')


async def test_bare_compressed_and_null_records_are_handled(rig, name, inbox):
    codecs = ["gzip", "lz4", "snappy", "zstd"]
    for codec in codecs:
        await (await rig.producer(compression_type=codec)).send_and_wait(name, codec.encode() * 99)
    await (await rig.producer()).send_and_wait(name, None, b"gone", headers=[("raw", b"\xff")])
    await until(lambda: len(inbox) == 5)
    null, *others = sorted(inbox, key=lambda message: message.body)
    assert (null.body, null.key, dict(null.headers)) == (b"", "gone", {"raw": "\\xff"})
    assert [message.body for message in others] == [codec.encode() * 99 for codec in codecs]
    assert len({message.id for message in inbox}) == 5


async def test_a_tombstone_that_a_handler_cannot_take_holds_its_key_and_no_other(rig, name):
    bus, seen = rig.bus(), []

    @bus.subscribe(Topic("orders", ordered=True, key=str), group="g")
    async def handle(number: int) -> None:
        seen.append(number)

    async with bus.running():
        plain = await rig.producer()
        for value, key in ((None, b"key"), (b"7", b"key"), (b"8", b"other")):
            await plain.send_and_wait(name, value, key, partition=0)
        dead = bus.dead_letters("orders", "g")
        assert [entry.body for entry in await until(dead.list)] == [b""]
        assert await until(lambda: seen) == [8]
        await dead.purge()
        await until(lambda: seen == [8, 7])


async def test_a_full_size_record_without_an_id_fails_over_three_workers_once(rig, name):
    buses, runs = [rig.bus() for _ in range(3)], []
    async with contextlib.AsyncExitStack() as stack:
        for bus in buses:

            @bus.subscribe("orders", group="g", retry=Retry(attempts=4, delay=0.2))
            async def fail(message: Message[bytes]) -> None:
                runs.append((message.id, message.attempt))
                raise ValueError("no" * 5000)

            await stack.enter_async_context(bus.running())
        body = os.urandom(2**20 + 900)
        await (await rig.producer(max_request_size=2**21)).send_and_wait(name, body)
        (entry,) = await until(buses[0].dead_letters("orders", "g").list)
    assert runs == [(entry.id, attempt) for attempt in (1, 2, 3, 4)]
    assert entry.body == body


@pytest.mark.parametrize("codec", [None, "gzip"])
async def test_a_header_name_that_is_not_utf8_makes_a_dead_letter(rig, name, inbox, codec):
    class Name(str):
        def encode(self, *_):
            return b"bad\xff"

    batch = _DefaultRecordBatchBuilderPy(2, int(bool(codec)), 0, -1, -1, -1, 2**20)
    for offset, body in enumerate([b"before", b"odd", b"after"]):
        batch.append(offset, None, None, body * 50, [(Name("n"), b"v")] * (body == b"odd"))
    plain = await rig.producer()
    await plain.send_and_wait(name, b"first" * 50, partition=0)
    builder = plain.create_batch()
    builder._builder, builder._relative_offset = batch, 3
    await (await plain.send_batch(builder, name, partition=0))
    async with rig.bus() as bus:
        (entry,) = await until(bus.dead_letters("orders", "g").list)
        assert (entry.body, entry.headers) == (b"odd" * 50, {"bad\\xff": "v"})
        assert "not UTF-8" in entry.error
        await bus.dead_letters("orders", "g").redrive()
        await until(lambda: len(inbox) >= 4)
    assert sorted(m.body for m in inbox) == [
        b * 50 for b in (b"after", b"before", b"first", b"odd")
    ]
