"""Naming several brokers, and what the bus can do on them."""

import json
import subprocess
import sys

import pytest

from unibus import Bus, ConfigError, MessageTooLarge, Topic, TopicMismatch, Unsupported
from unibus.bus import engine_of

KAFKA, RABBIT = "kafka://a:9092,b:9092", "amqp://user:hunter2@c/"


@pytest.mark.parametrize(
    "text", [f"{KAFKA} {RABBIT}", f"{KAFKA},{RABBIT}", json.dumps([KAFKA, RABBIT])]
)
def test_the_variable_takes_a_list_and_keeps_a_urls_hosts_together(text, monkeypatch):
    monkeypatch.setenv("UNIBUS_URL", text)
    bus = Bus()
    assert (bus.url, bus.backend) == ("kafka://a:9092,b:9092 amqp://c/", "kafka+rabbitmq")


def test_the_file_takes_a_list_a_policy_and_a_cutover(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (
        f'url = ["{KAFKA}", "{RABBIT}"]\npublish_policy = "spread"\ncutover = 2030-01-31T09:00:00Z'
    )
    (tmp_path / "unibus.toml").write_text(text)
    bus = Bus()
    assert (bus.backend, bus.capabilities.ordering) == ("kafka+rabbitmq", False)
    assert engine_of(bus).settings.cutover.year == 2030


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"url": []}, "at least one URL"),
        ({"url": [RABBIT, RABBIT]}, "amqp://c/ twice"),
        ({"url": [KAFKA, "user:hunter2@c"]}, "URL 2 must start with a scheme"),
        ({"url": [KAFKA, RABBIT + "?tsl=true"]}, "URL 2 of 2: Unknown rabbitmq option"),
        ({"url": f"[{RABBIT}]"}, "must be JSON"),
        ({"url": [KAFKA, RABBIT], "publish_policy": "both"}, "'mirror'"),
        ({"url": [KAFKA, RABBIT], "cutover": "2030-01-31T09:00"}, "a time with a zone"),
    ],
)
def test_a_wrong_setting_is_named_without_its_secret(settings, words):
    with pytest.raises(ConfigError, match=words) as raised:
        Bus(**settings)
    assert "hunter2" not in str(raised.value)


def test_one_url_loads_nothing_of_this():
    code = "import sys, unibus; unibus.Bus(['memory://'])"
    code += "; sys.exit('unibus._engine.multi' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0


def test_capabilities_are_those_that_every_member_has():
    sqs, mixed = Bus("sqs://eu-west-1").capabilities, Bus([RABBIT, "sqs://eu-west-1"]).capabilities
    assert (mixed.priorities, mixed.replay, mixed.existing_resources) == (False, False, True)
    assert (mixed.max_message_bytes, mixed.max_lease) == (sqs.max_message_bytes, sqs.max_lease)
    assert (mixed.min_batch, mixed.linger) == (sqs.min_batch, sqs.linger)


async def test_a_feature_that_one_member_lacks_is_refused_in_its_name(new, tmp_path):
    bus = Bus([f"sqlite:///{tmp_path}/bus.db", new.url])
    bus.subscribe("t", group="g", start="earliest")(lambda _: None)
    with pytest.raises(Unsupported, match="which memory does not support"):
        await bus.__aenter__()


async def test_the_smallest_size_limit_holds_whichever_broker_is_published_to(both, old):
    async with both() as bus:
        old.transports[0].max_message_bytes = 50_000
        with pytest.raises(MessageTooLarge):
            await bus.publish("t", bytes(60_000))


@pytest.mark.parametrize("policy", ["failover", "spread", "mirror"])
async def test_a_policy_that_cannot_keep_order_is_refused(both, old, policy):
    ordered = Topic("t", ordered=True)
    async with both(publish_policy=policy) as bus:
        with pytest.raises(Unsupported, match=policy):
            await bus.publish(ordered, 1, key="k")
    await old.publish(ordered, 1, key="k")
    by_name = both(publish_policy=policy)
    by_name.subscribe("t", group="g")(lambda _: None)
    with pytest.raises(Unsupported, match=policy):
        await by_name.__aenter__()


async def test_a_topic_gets_the_shape_on_the_new_broker_that_it_has_on_the_old(both, new, old):
    ordered = Topic("t", ordered=True, partitions=3)
    await old.publish(ordered, 1, key="k")
    async with both() as bus:
        with pytest.raises(TopicMismatch):
            await bus.publish(Topic("t"), 1)
        await bus.publish("t", 1, key="k")
    with pytest.raises(TopicMismatch, match="partitions=3, durable=True on the broker"):
        await new.publish(Topic("t"), 1)
