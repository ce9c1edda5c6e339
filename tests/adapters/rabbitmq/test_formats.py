"""Stored formats. Running systems depend on these values: a failure here is not a stale test."""

import pytest

from unibus.driver import Config, Envelope, GroupSpec, TopicSpec, Url
from unibus_rabbitmq import wire
from unibus_rabbitmq.layout import PARTITION_WINDOW, main_queues, plan, side_queues
from unibus_rabbitmq.names import LATER, GroupNames, TopicNames
from unibus_rabbitmq.receiver import RING, priority
from unibus_rabbitmq.settings import RabbitOptions
from unibus_rabbitmq.transport import tier_for


def config(namespace="shop", resources=None, **options):
    return Config(
        url=Url.parse("amqp://"),
        namespace=namespace,
        options=RabbitOptions(**options),
        resources=resources or {},
    )


def names(config, target):
    named = ("queue", "stream", "exchange")
    return [resource.name for resource in plan(config, target) if resource.kind.endswith(named)]


def queues(config, group, *, format_1=False):
    """The arguments of a group's queues, by name."""
    names = GroupNames.of(config, group, format_1=format_1)
    both = side_queues(config, group, names) + main_queues(config, group, names)
    return {queue.name: queue.settings["arguments"] for queue in both}


def test_the_names_of_a_topic_and_its_group():
    topic = TopicSpec("order.placed")
    assert names(config(), topic) == [
        "unibus:shop:order.placed",
        "unibus:shop:order.placed/catalog",
        "unibus:shop:order.placed/spec-1bf17d09aab9d8d6",
        "unibus:shop:order.placed/now",
        "unibus:shop:order.placed/later",
    ]
    assert names(config(), GroupSpec(topic, "billing")) == [
        "unibus:shop:order.placed:billing/dropped",
        "unibus:shop:order.placed:billing/dead",
        "unibus:shop:order.placed:billing/trial",
        "unibus:shop:order.placed:billing/wait-0.25s",
        "unibus:shop:order.placed:billing/wait-1s",
        "unibus:shop:order.placed:billing/wait-4s",
        "unibus:shop:order.placed:billing/wait-32s",
        "unibus:shop:order.placed:billing/wait-512s",
        "unibus:shop:order.placed:billing/delayed",
        "unibus:shop:order.placed:billing",
        "unibus:shop:order.placed/group-0c95c7ece1ce1a97",
    ]


def test_the_names_of_an_ordered_group():
    group = GroupSpec(TopicSpec("t", ordered=True, partitions=2), "g")
    assert list(queues(config(), group, format_1=True)) == [
        "unibus:shop:t:g/dropped",
        "unibus:shop:t:g/dead",
        "unibus:shop:t:g/trial",
        "unibus:shop:t:g/aside",
        "unibus:shop:t:g/0",
        "unibus:shop:t:g/1",
    ]
    assert names(config(), group)[:-1] == [
        "unibus:shop:t:g/dropped",
        "unibus:shop:t:g/v2/dead",
        "unibus:shop:t:g/trial",
        "unibus:shop:t:g/aside",
        "unibus:shop:t:g/v2/0",
        "unibus:shop:t:g/v2/1",
    ]
    assert queues(config(), group)["unibus:shop:t:g/trial"]["x-expires"] == 315_360_000_000
    assert PARTITION_WINDOW == 256


def test_the_longest_names_fit_and_stay_distinct():
    long, topic = config("n" * 200), TopicSpec("t" * 200)
    assert (
        names(long, topic)[0] == f"unibus:{'n' * 15}+1be63cc0bde6bd45:{'t' * 47}+8cbeafc05ce09a3e"
    )
    assert max(map(len, names(long, topic))) <= 127
    queues = [name for end in "ab" for name in names(long, GroupSpec(topic, "g" * 199 + end))]
    assert len(set(queues)) == 22
    assert len(queues[-1]) <= 127  # An exchange.
    assert max(map(len, queues)) <= 255


def test_a_plan_leaves_out_what_is_bound():
    bound, topic = config(resources={"t": "events", "t/g": "work"}), TopicSpec("t")
    assert names(bound, topic) == ["unibus:shop:t/catalog"]
    assert not {"work", "unibus:shop:t:g"} & set(names(bound, GroupSpec(topic, "g")))


def test_the_name_of_a_history():
    assert names(config(stream=True), TopicSpec("t"))[-1] == "unibus:shop:t/history"


def test_routing_keys():
    key = TopicNames(config(), "t").key
    assert (key(None, None), key(None, "a.b"), key(0, None), key(3, "a")) == ("", "a.b", "0", "3.a")
    assert LATER == "/later" + "./later" * 11
    for resource, expected in [("x", "t"), ("x|k", "k"), ("x|", ""), ("x|#", "a.b")]:
        assert TopicNames(config(resources={"t": resource}), "t").key(None, "a.b") == expected


def test_the_arguments_of_queues():
    arguments = queues(config(replicas=5), GroupSpec(TopicSpec("t"), "g"), format_1=True)
    quorum = {
        "x-queue-type": "quorum",
        "x-delivery-limit": 2147483647,
        "x-quorum-initial-group-size": 5,
    }
    held = quorum | {"x-consumer-timeout": 2**40}
    assert arguments["unibus:shop:t:g"] == held | {"x-message-ttl": 604_800_000}
    assert arguments["unibus:shop:t:g/dead"] == held
    assert arguments["unibus:shop:t:g/wait-4s"] == quorum | {
        "x-message-ttl": 4000,
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": "unibus:shop:t:g",
        "x-dead-letter-strategy": "at-least-once",
        "x-overflow": "reject-publish",
    }


def test_what_format_2_adds():
    group = GroupSpec(TopicSpec("t"), "g")
    old, new = queues(config(), group, format_1=True), queues(config(), group)
    delayed = old["unibus:shop:t:g/wait-1s"] | {"x-message-ttl": 60_000}
    assert new.pop("unibus:shop:t:g/delayed") == delayed
    assert new.pop("unibus:shop:t:g/dropped")["x-message-ttl"] == 1_209_600_000
    added = {name: dict(new[name].items() - old[name].items()) for name in new}
    added = {name: arguments for name, arguments in added.items() if arguments}
    guard = {
        "x-dead-letter-exchange": "",
        "x-dead-letter-routing-key": "unibus:shop:t:g/dropped",
        "x-overflow": "reject-publish",
    }
    assert added == {"unibus:shop:t:g": guard, "unibus:shop:t:g/dead": guard}


def test_the_properties_of_a_message():
    headers = {"ce-id": "1", "content-type": "text/plain", "x-Région": "é", "CC": "x"}
    properties = wire.encode(Envelope(b"", headers, "token"))
    assert {name: value for name, value in properties if value} == {
        "content_type": "text/plain",
        "headers": {"ce-id": "1", "x-Région": "é", "unibus-folded": '{"CC":"x"}'},
        "delivery_mode": 2,
        "message_id": "token",
    }


@pytest.mark.parametrize(
    ("wait", "tier"),
    [(0.01, 0.25), (0.6, 0.25), (0.8, 1), (1.1, 1), (3.9, 4), (31, 4), (300, 32), (1e6, 512)],
)
def test_a_wait_is_rounded_up_by_at_most_a_quarter_of_a_second(wait, tier):
    assert tier_for(wait) == tier


def test_two_workers_get_half_of_the_partitions_each():
    for other in range(1001, RING, 9973):
        won = sum(priority(7, p, 8) > priority(other, p, 8) for p in range(8))
        assert won == 4
