"""`unibus publish` with an application's topics, and with whole CloudEvents."""

import json

import pytest

APP = """
    from pydantic import BaseModel
    from unibus import Bus, Topic

    class Order(BaseModel):
        customer: int

    class Digits:
        content_type = "text/x-digits"
        async def encode(self, order): return b"#%d" % order.customer
        def decode(self, body): return {"customer": body[1:]}

    bus = Bus()
    orders = Topic("orders", %s)
"""
EVENT = {"specversion": "1.0", "id": "e1", "source": "/s", "type": "placed", "subject": "x"}


def app(arguments):
    return APP.replace("%s", arguments)


@pytest.mark.parametrize(
    ("arguments", "body"),
    [
        ('Order, key="customer"', b'{"customer":7}'),
        ('Order, key="customer", codec=Digits()', b"#7"),
        ('key="customer"', b'{"customer": "7"}'),
    ],
)
def test_the_topics_model_codec_and_key_apply(unibus, write, billing, arguments, body):
    write("app.py", app(arguments))
    write("in.jsonl", '{"customer": "7"}\n{"other": 1}\n')
    assert unibus("publish", "orders", '{"customer": "7"}', "--app", "app").status == 0
    error = unibus("publish", "orders", "-f", "in.jsonl", "--app", "app").error
    assert "Line 2 was refused" in error and "customer" in error
    assert [(m.body, m.key) for m in billing.take()] == [(body, "7")] * 2


def test_a_new_topic_is_made_as_the_application_defines_it(unibus, write):
    write("app.py", app('Order, key="customer", ordered=True'))
    for _ in range(2):
        assert unibus("publish", "orders", '{"customer": 7}', "--app", "app").status == 0
    assert "is ordered" in unibus("publish", "orders", '{"customer": 7}').error


@pytest.mark.parametrize(
    ("members", "body"),
    [({"data": {"n": 1}}, b'{"n": 1}'), ({"data_base64": "/w=="}, b"\xff"), ({}, b"")],
)
def test_a_whole_event_is_published_as_that_event(unibus, billing, members, body):
    event = EVENT | {"partitionkey": "k", "time": "2030-01-01T00:00:00Z"} | members
    assert unibus("publish", "orders", json.dumps(event)).out == "e1\n"
    (m,) = billing.take()
    assert (m.body, m.id, m.source, m.type, m.key) == (body, "e1", "/s", "placed", "k")
    assert (m.headers, m.time.year) == ({"ce-subject": "x"}, 2030)
