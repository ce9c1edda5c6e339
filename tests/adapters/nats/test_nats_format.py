"""Formats 1 and 2. A failure here means that stored data would be stranded."""

import random
from urllib.parse import unquote

import pytest

from unibus.driver import (
    Config,
    ConfigError,
    GroupSpec,
    TopicSpec,
    Url,
    headers_size,
    unfold_headers,
)
from unibus_nats import wire
from unibus_nats.names import GroupNames, TopicNames
from unibus_nats.settings import NatsOptions
from unibus_nats.transport import NatsTransport


def config(namespace="shop", url="nats://127.0.0.1", **more):
    return Config(url=Url.parse(url), namespace=namespace, options=NatsOptions(), **more)


def names(namespace, topic, group):
    return GroupNames(config(namespace), TopicNames(config(namespace), topic), group)


def test_resource_names_are_pinned():
    transport, topic = NatsTransport(config()), TopicSpec("order.placed")
    plan = [*transport.plan(topic), *transport.plan(GroupSpec(topic, "billing"))]
    assert [(resource.kind, resource.name) for resource in plan] == [
        ("stream", "unibus_shop_order-placed_f5103d46c9086b54"),
        ("consumer", "unibus_shop_order-placed_f5103d46c9086b54/billing_ed906e7358e05b5b"),
        ("stream", "unibus_shop_order-placed_billing_retry_ed906e7358e05b5b"),
        ("consumer", "unibus_shop_order-placed_billing_retry_ed906e7358e05b5b/due"),
        ("stream", "unibus_shop_order-placed_billing_dead_ed906e7358e05b5b"),
    ]
    ordered = GroupSpec(TopicSpec("order.placed", ordered=True, partitions=2), "billing")
    assert [resource.name.rpartition("/")[2] for resource in transport.plan(ordered)] == [
        "unibus_shop_order-placed_billing_owners_ed906e7358e05b5b",
        "unibus_shop_order-placed_billing_aside_ed906e7358e05b5b",
        "billing_ed906e7358e05b5b_p0",
        "billing_ed906e7358e05b5b_p1",
        "unibus_shop_order-placed_billing_dead_ed906e7358e05b5b",
    ]


def test_subjects_are_pinned():
    group = names("shop", "order.placed", "eu.billing")
    assert group.topic.subjects(None) == [
        "unibus.shop.order~placed.msg",
        "unibus.shop.order~placed.msg.>",
    ]
    assert group.topic.routed(3, None) == "unibus.shop.order~placed.p3"
    assert group.redrive(3) == "unibus.shop.order~placed.to.eu~billing.3"
    assert group.due == "unibus.shop.order~placed.group.eu~billing.due"
    assert group.waiting("t1") == "unibus.shop.order~placed.group.eu~billing.wait.t1"
    assert group.owners == "unibus.shop.order~placed.group.eu~billing.owners"
    assert group.side_queue("dead") == "unibus.shop.order~placed.group.eu~billing.dead"


def test_similar_and_long_names_stay_distinct():
    words = ["a.b", "a_b", "a-b", "A.b", "a", "b.c", "c", "x" * 200, "x" * 199 + "y"]
    groups = [names(n, t, g) for n in words for t in words for g in words]
    for attribute in ("retry_stream", "dead_stream", "own_consumer"):
        values = {getattr(group, attribute).lower() for group in groups}
        assert len(values) == len(groups)
        assert max(map(len, values)) < 200
    assert len({group.due for group in groups}) == len(groups)
    assert len({group.topic.stream.lower() for group in groups}) == len(words) ** 2


def test_headers_are_pinned():
    headers = {
        "ce-id": 'é "5%"',
        "ce-time": "2030-01-02T03:04:05Z",
        "content-type": "application/json",
        "region": "Zürich 100%",
        "Status": "404",
        "Nats-Rollup": "all",
        "empty": "",
    }
    encoded = wire.encode(headers, {"Nats-Msg-Id": "token"})
    assert encoded == {
        "Nats-Msg-Id": "token",
        "ce-id": 'é "5%"',
        "ce-time": "2030-01-02T03:04:05Z",
        "ce-datacontenttype": "application/json",
        "region": "Zürich 100%",
        "unibus-folded": '{"Status":"404","Nats-Rollup":"all","empty":""}',
    }
    assert wire.decode(encoded) == headers
    assert wire.schedule(1893553445.25) == "@at 2030-01-02T03:04:05.250000Z"


@pytest.mark.parametrize("id", ["order 1", "é", '"a"', "100%", "a%20b", "a%2Fb", "50%de"])
def test_an_attribute_is_right_as_it_stands_and_once_decoded_as_the_release_does(id):
    encoded = wire.encode({"ce-id": id}, {})
    assert encoded["ce-id"] == id
    assert unfold_headers(encoded | {"ce-id": unquote(id)}) == {"ce-id": id}
    assert wire.decode(encoded) == {"ce-id": id}


def test_attributes_that_were_percent_encoded_are_read():
    assert wire.decode({"ce-id": "%C3%A9%20%225%25%22"}) == {"ce-id": 'é "5%"'}
    assert wire.encode({"ce-id": " a\n"}, {}) == {"ce-id": "%20a%0A"}
    assert wire.decode({"ce-id": "50%de"}) == {"ce-id": "50%de"}


def test_any_headers_come_back_and_fit_the_room_kept_for_them():
    chance = random.Random(1)
    keys = ["ce-id", "CE-ID", "ce-a", "ce-b", "content-type", "Content-Type", "ce-datacontenttype"]
    keys += ["a b", "a:b", "nats-x", "Description", "unibus-folded", "plain"]
    for _ in range(200):
        headers = {
            key: "".join(chance.choices(' a2%"\r\n\té\u2003😀', k=chance.choice([0, 1, 3, 900])))
            for key in chance.sample(keys, 6)
        }
        encoded = wire.encode(headers, {})
        lines = "".join(f"{name}: {value}\r\n" for name, value in encoded.items())
        block = f"NATS/1.0\r\n{lines}\r\n".encode()
        assert wire.decode(wire.parse(block)) == headers
        assert len(block) == wire.size(encoded) <= headers_size(headers) + wire.OVERHEAD


@pytest.mark.parametrize("resources", [{"t": "a.b"}, {"t": "A/b c"}, {"t/g": "a b"}, {"t": ""}])
def test_a_binding_that_is_no_name_is_refused(resources):
    with pytest.raises(ConfigError, match="is bound to"):
        NatsTransport(config(resources=resources)).plan(GroupSpec(TopicSpec("t"), "g"))


def test_a_url_with_a_path_is_refused():
    with pytest.raises(ConfigError, match="no path"):
        NatsTransport(config(url="nats://127.0.0.1/vhost"))
