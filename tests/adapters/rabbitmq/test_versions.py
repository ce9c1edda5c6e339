"""Other versions of the broker, brokers without streams, and groups of format 1.

Where a test gives the broker another version number, it shows what unibus asks for, and not what
that version answers. `make test-versions` runs real ones.
"""

import asyncio
import json

import aiormq
import pytest

from support import released
from support.rig import envelope, send, take
from unibus import AccessDenied, Bus, ConfigError, PublishRefused, Unsupported
from unibus.driver import GroupSpec, NotFound, SideQueue, TopicSpec
from unibus_rabbitmq import layout
from unibus_rabbitmq import receiver as receiver_module
from unibus_rabbitmq.client.connection import AmqpConnection

pytestmark = pytest.mark.backends("rabbitmq")

TOPIC = TopicSpec("orders")
GROUP = GroupSpec(TOPIC, "g")
ORDERED = GroupSpec(TopicSpec("orders", ordered=True, partitions=2), "g")


@pytest.fixture
def pretend(monkeypatch):
    def pretend(version):
        real = AmqpConnection.open

        async def open_as(self):
            if error := await real(self):
                return error
            self.client.server_properties["version"] = version
            return None

        monkeypatch.setattr(AmqpConnection, "open", open_as)

    return pretend


@pytest.fixture
def asked(monkeypatch):
    """Every method frame that the client sends and awaits."""
    frames, rpc = [], aiormq.Channel.rpc

    def remember(channel, frame, *args, **kwargs):
        frames.append(frame)
        return rpc(channel, frame, *args, **kwargs)

    monkeypatch.setattr(aiormq.Channel, "rpc", remember)
    return lambda name: [frame for frame in frames if frame.name == name]


async def test_a_version_below_the_minimum_is_refused_in_one_line(rig, pretend):
    pretend("3.12.14")
    with pytest.raises(
        Unsupported, match=r"^.* is version 3\.12, and unibus needs 3\.13 or later\.$"
    ):
        await rig.open()


async def test_3_13_lacks_priorities_except_in_classic_queues(rig, pretend):
    pretend("3.13.7")
    transport = await rig.declared(GROUP)
    assert "queue_type=classic" in transport.lacks["priorities"]
    assert "no priority" in (await transport.advise(TOPIC))[0]
    assert not (await rig.open(queue_type="classic")).lacks
    mixed = await rig.open(topics={"other": {"queue_type": "classic"}})
    assert not mixed.lacks
    urgent, plain = await mixed.send(TOPIC, [envelope("a", priority=5), envelope("b")])
    assert (type(urgent), plain) == (PublishRefused, None)


async def test_3_13_warns_that_one_worker_gets_every_partition(rig, pretend, heard):
    pretend("3.13.7")
    transport = await rig.declared(ORDERED)
    await rig.join(transport, ORDERED)
    assert await transport.advise(ORDERED) == [heard.warnings["partitions"]]


async def test_4_3_gets_no_timeout_for_a_classic_queue(rig, pretend, asked):
    pretend("4.3.5")
    transport = await rig.declared(GROUP, queue_type="classic")
    await rig.join(transport, GROUP)
    await rig.join(transport, GroupSpec(TOPIC, "t", temporary=True))
    classic = {f.queue: f for f in asked("Queue.Declare") if "classic" in f.arguments.values()}
    frames = [*classic.values(), *(f for f in asked("Basic.Consume") if f.queue in classic)]
    assert len(frames) == 4
    assert not [frame for frame in frames if "x-consumer-timeout" in frame.arguments]


async def test_every_delivery_from_a_quorum_queue_has_a_timeout_that_4_3_can_arm(rig, asked):
    """The consumer's value beats the queue's, and a get has none of its own."""
    transport = await rig.declared(GROUP)
    await send(transport, SideQueue(GROUP), "dead")
    await rig.join(transport, GROUP)
    browser = await transport.browse(SideQueue(GROUP))
    await browser.remove(await browser.next(5))
    assert await browser.next(5) == []
    await browser.close()
    consumers = [f for f in asked("Basic.Consume") if not f.queue.endswith("/catalog")]
    assert {frame.arguments["x-consumer-timeout"] for frame in consumers} == {2**40}
    assert not asked("Basic.Get")


async def test_a_queue_that_refuses_the_consumers_timeout_is_consumed_without(
    rig, plain, monkeypatch
):
    await rig.declared(GROUP, queue_type="classic")
    # Every version refuses this argument as 4.3 refuses the timeout.
    monkeypatch.setattr(receiver_module, "CONSUMER_TIMEOUT", "x-stream-offset")
    monkeypatch.setattr(receiver_module, "NO_TIMEOUT", {"x-stream-offset": "first"})
    await plain.queue_delete(f"unibus:{rig.namespace}:orders:g/delayed")  # It would refuse too.
    transport = await rig.open()
    await send(transport, TOPIC, "a")
    assert (await take(await rig.join(transport, GROUP), 1))[0].body == b"a"


async def test_a_queue_with_the_releases_timeout_opens_where_that_is_compared(rig, monkeypatch):
    transport, declare = await rig.declared(GROUP), aiormq.Channel.queue_declare

    async def as_from_4_3_2(channel, queue, **options):
        if layout.CONSUMER_TIMEOUT in (options.get("arguments") or {}):
            raise aiormq.ChannelPreconditionFailed(
                f"PRECONDITION_FAILED - inequivalent arg 'x-consumer-timeout' for queue '{queue}'"
            )
        return await declare(channel, queue, **options)

    monkeypatch.setattr(aiormq.Channel, "queue_declare", as_from_4_3_2)
    await transport.declare_group(GROUP)
    await send(transport, TOPIC, "a")
    assert (await take(await rig.join(transport, GROUP), 1))[0].body == b"a"


@pytest.mark.parametrize(("group", "queue"), [(GROUP, "g"), (ORDERED, "g/0")])
async def test_a_group_of_format_1_is_opened_and_restored_as_it_is(rig, plain, heard, group, queue):
    await released.declare_format_1(rig.url, rig.namespace, group)
    await plain.queue_delete(f"unibus:{rig.namespace}:orders:{queue}")
    transport = await rig.declared(group, group)
    assert "format 1" in (await transport.advise(group))[-1]
    await send(transport, group.topic, "a", partition=0 if group.topic.ordered else None)
    assert (await take(await rig.join(transport, group), 1))[0].body == b"a"
    control = transport._connection("control")
    assert await control.has_queue(f"unibus:{rig.namespace}:orders:{queue}")
    assert await control.has_queue(f"unibus:{rig.namespace}:orders:g/dropped") == (group is ORDERED)
    assert heard.losses == []


async def test_half_a_new_group_is_not_taken_for_format_1(rig, plain):
    transport = await rig.declared(GROUP)
    await plain.exchange_delete(transport.plan(GROUP)[-1].name)
    await transport.declare_group(GROUP)
    assert await transport.advise(GROUP) == []


async def test_without_streams_none_is_made_and_the_catalog_works(rig, asked):
    specs = [TopicSpec("orders", True, partitions, 60.5) for partitions in range(2, 6)]
    racers = [await rig.open(streams=False) for _ in specs]
    (topic,) = set(await asyncio.gather(*map(lambda t, s: t.declare_topic(s), racers, specs)))
    group = GroupSpec(topic, "g")
    for _ in range(2):
        await asyncio.gather(*(racer.declare_group(group) for racer in racers))
    assert "streams is false" in racers[0].lacks["replay"]
    stranger = await rig.open()  # Such as the command line, which was not given the option.
    assert await stranger.describe("orders") == topic
    await stranger.delete_topic("orders")
    with pytest.raises(NotFound):
        await stranger.stats(group)
    assert "stream" not in json.dumps([f.arguments for f in asked("Queue.Declare")])


@pytest.mark.parametrize("streams", [True, False])
async def test_a_catalog_of_the_other_type_is_used_as_it_is(rig, plain, streams):
    await rig.declared(TOPIC, streams=streams)
    await plain.exchange_delete(f"unibus:{rig.namespace}:orders")
    other = await rig.open(streams=not streams)
    assert await other.declare_topic(TopicSpec("orders", ordered=True)) == TOPIC


def test_a_history_needs_streams(url):
    with pytest.raises(ConfigError, match="streams=false forbids"):
        Bus(url, options={"streams": False, "topics": {"a": {"stream": True}}})


@pytest.mark.parametrize("release", ["4.2.6", "4.3.0"])
async def test_a_release_that_hides_its_resources_is_named(rig, pretend, monkeypatch, release):
    async def refuse(channel, exchange, **options):
        raise aiormq.ChannelAccessRefused(
            f"ACCESS_REFUSED - configure access to exchange '{exchange}' in vhost '/' refused"
        )

    assert await (await rig.declared(ORDERED)).advise(ORDERED.topic) == []
    pretend(release)
    transport = await rig.open()
    (advice,) = await transport.advise(ORDERED.topic)
    assert "4.2.7, 4.3.1" in advice and ("empty key" in advice) == (release == "4.3.0")
    with monkeypatch.context() as patch, pytest.raises(AccessDenied, match="Grant it to every"):
        patch.setattr(aiormq.Channel, "exchange_declare", refuse)
        await transport.receiver(ORDERED, 8)
