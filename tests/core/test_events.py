"""Several event types on one topic."""

import json

import pytest
from pydantic import BaseModel

from support.payloads import arrived, sent
from support.waiting import until
from unibus import ConfigError, InvalidMessage, Message, Retry, Topic, event
from unibus._api.topic import types_of
from unibus._codec import JsonBytes, decoder_for
from unibus._codec.events import NoClass
from unibus.bus import engine_of
from unibus.driver import Envelope, TopicSpec


class OrderEvent(BaseModel):
    order_id: str


everything = Topic("orders", OrderEvent)


@event("order.placed")
class Placed(OrderEvent):
    amount: int = 0


@event("order.paid")
class Paid(OrderEvent):
    pass


orders = Topic("orders", Placed | Paid, key="order_id", ordered=True)


@pytest.mark.parametrize("topic", [orders, everything])
def test_the_headers_tell_a_messages_class(topic):
    class_of = types_of(topic).class_of
    assert class_of({"ce-type": "order.paid"}) is Paid
    assert class_of({"ce-type": "order.refunded"}) is NoClass.UNKNOWN
    assert class_of({"ce-type": "orders"}) is class_of({}) is NoClass.UNNAMED
    assert types_of(topic).named() == {"order.paid": Paid, "order.placed": Placed}


def test_a_model_without_events_knows_no_unknown_type():
    assert types_of(Topic("t", int)).class_of({"ce-type": "any"}) is NoClass.UNNAMED


def test_mistakes_in_naming_events_are_refused():
    class Again(Paid):
        pass

    with pytest.raises(ConfigError, match="both the event"):
        Topic("t", Paid | Again)
    with pytest.raises(ConfigError, match="takes a name"):
        event(Again)
    with pytest.raises(ConfigError, match="already"):
        event("other")(Paid)


async def test_a_message_has_its_type_and_a_group_can_filter_by_it(bus):
    types, paid = [], []

    @bus.subscribe("t", group="all", concurrency=1)
    async def note(message: Message):
        types.append(message.type)

    bus.subscribe("t", group="paid", where={"ce-type": "order.paid"})(paid.append)
    async with bus.running():
        await bus.publish("t", 1)
        await bus.publish("t", 2, type="counted")
        await bus.publish("t", Paid(order_id="1"))
        await until(lambda: len(types) == 3 and paid)
    assert types == ["t", "counted", "order.paid"]
    assert paid == [{"order_id": "1"}]


@pytest.mark.parametrize("topic", [orders, everything])
@pytest.mark.parametrize("payload", [Placed(order_id="1", amount=5), Paid(order_id="1")])
def test_an_event_arrives_whole_as_its_class(topic, payload, caplog):
    assert arrived(topic, payload) == payload
    assert caplog.messages == []


def test_a_codec_carries_events_too():
    class Codec:
        content_type = "text/plain"

        def encode(self, payload):
            return payload.order_id.encode()

        def decode(self, body):
            return {"order_id": body.decode()}

    paid = Paid(order_id="1")
    assert arrived(Topic("t", Placed | Paid, codec=Codec()), paid) == paid


def test_plain_data_takes_its_class_from_the_type():
    assert arrived(orders, {"order_id": "1"}, type="order.paid") == Paid(order_id="1")
    assert arrived(orders, JsonBytes(b'{"order_id":"1"}'), type="order.paid") == Paid(order_id="1")


@pytest.mark.parametrize(
    ("payload", "name", "cause"),
    [
        ({"order_id": "1"}, None, "could be order.placed or order.paid"),
        ({"order_id": "1"}, "order.piad", 'Did you mean "order.paid"'),
        (Paid(order_id="1"), "order.placed", 'is the event "order.paid"'),
        (Paid(order_id="1"), "a\nb", "printable"),
        (b"", "", "printable"),
    ],
)
def test_a_type_that_is_unclear_or_wrong_is_refused(payload, name, cause):
    with pytest.raises(InvalidMessage, match=cause):
        sent(orders, payload, type=name)


@pytest.mark.parametrize("headers", [{"ce-type": "orders"}, {}])
def test_a_message_without_a_type_is_decoded_only_if_it_fits_one_class(headers):
    decode = decoder_for(orders.model, None, "orders")
    assert decode(b'{"order_id":"1","amount":"all"}', headers) == Paid(order_id="1")
    assert decode(b'{"order_id":"1"}', headers | {"unibus-class": "Paid"}) == Paid(order_id="1")
    with pytest.raises(ValueError, match=r"could be order\.placed or order\.paid"):
        decode(b'{"order_id":"1","amount":5}', headers)


@pytest.mark.parametrize("topic", [orders, everything])
def test_a_message_without_a_type_is_not_taken_for_the_one_event_that_is_handled(bus, topic):
    def paid(event: Paid): ...

    def any_event(event: OrderEvent): ...

    bus.subscribe(topic, group="one")(paid)
    bus.group(topic, "by-type").on(paid)
    bus.subscribe(topic, group="base")(any_event)
    one, by_type, base = (s.decoder(topic) for s in engine_of(bus).registry.subscriptions)
    for decode in (one, by_type):
        with pytest.raises(ValueError, match=r"AmbiguousType.*order\.placed"):
            decode(b'{"order_id":"1"}', {})
    assert base(b'{"order_id":"1"}', {}) == OrderEvent(order_id="1")


def test_a_handler_never_gets_one_event_as_another():
    with pytest.raises(ValueError, match=r"type 'order.paid'.* only order.placed"):
        arrived(orders, Paid(order_id="1"), Placed)


def test_every_event_must_have_the_key():
    with pytest.raises(ConfigError, match='Paid has no field "amount"'):
        Topic("t", Placed | Paid, key="amount")


async def test_another_producers_event_is_read_and_filtered_by_its_own_type(bus):
    got = []

    @bus.subscribe("t", group="g", where={"ce-type": "order.paid"}, retry=Retry(1))
    async def note(message: Message[Placed | Paid]):
        got.append((message.type, message.payload))
        raise ValueError

    async with bus.running():
        for name in ("order.placed", "order.paid"):
            event = {"specversion": "1.0", "id": name, "source": "/s", "type": name}
            body = json.dumps(event | {"data": {"order_id": "1"}}).encode()
            await (
                engine_of(bus).runtime().publisher.send(TopicSpec("t"), [Envelope(body, {}, name)])
            )
        (entry,) = await until(lambda: bus.dead_letters("t", "g").list())
    assert (entry.type, got) == ("order.paid", [("order.paid", Paid(order_id="1"))])
