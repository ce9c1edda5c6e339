"""Other versions of the broker, brokers without streams, and groups that the release declared.

Where a test gives the broker another version number, it shows what unibus asks for, and not what
that version answers. `make test-versions` runs real ones.
"""

import asyncio
import json
from subprocess import PIPE

import aiormq
import pytest

from support import released
from support.rig import envelope, send, take
from unibus import Bus, ConfigError, PublishRefused, Unsupported
from unibus.driver import GroupSpec, NotFound, SideQueue, TopicSpec
from unibus_rabbitmq import layout
from unibus_rabbitmq import receiver as receiver_module
from unibus_rabbitmq.client.connection import AmqpConnection

pytestmark = pytest.mark.backends("rabbitmq")

TOPIC = TopicSpec("orders")
GROUP = GroupSpec(TOPIC, "g")
ORDERED = GroupSpec(TopicSpec("orders", ordered=True, partitions=2), "g")

JOIN = """
import asyncio, sys
from unibus import Bus, ConfigError

async def main(url, namespace, provision):
    bus = Bus(url, namespace=namespace, provision=provision == "True")

    @bus.subscribe("orders", group="g")
    async def handle(body: bytes) -> None:
        handled.set()

    handled = asyncio.Event()
    try:
        async with bus.running():
            await bus.publish("orders", b"")
            await handled.wait()
        print("handled")
    except ConfigError as error:
        print(error)

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.fixture
def pretend(monkeypatch):
    def pretend(version):
        real = AmqpConnection.open

        async def open_as(self):
            await real(self)
            self.client.server_properties["version"] = version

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


@pytest.fixture
def released_worker(rig, url, tmp_path, version):
    if version >= (4, 3):
        pytest.skip("the release does not run on RabbitMQ 4.3")

    async def run(provision=True):
        (script := tmp_path / "join.py").write_text(JOIN)
        process = await released.start(script, url, rig.namespace, str(provision), stdout=PIPE)
        return (await process.communicate())[0].decode().strip()

    rig.delete_later("orders")
    return run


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


async def test_a_queue_that_refuses_the_consumers_timeout_is_consumed_without(rig, monkeypatch):
    await rig.declared(GROUP, queue_type="classic", queue_format=1)
    # Every version refuses this argument as 4.3 refuses the timeout.
    monkeypatch.setattr(receiver_module, "CONSUMER_TIMEOUT", "x-stream-offset")
    monkeypatch.setattr(receiver_module, "NO_TIMEOUT", {"x-stream-offset": "first"})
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


async def test_a_released_group_keeps_its_format_also_when_restored(rig, plain, released_worker):
    assert await released_worker() == "handled"
    await plain.queue_delete(f"unibus:{rig.namespace}:orders:g")
    transport = await rig.declared(GROUP)
    assert "rabbitmqctl set_policy" in (await transport.advise(GROUP))[-1]
    assert await released_worker() == "handled"


async def test_the_release_joins_a_group_of_format_2_if_it_does_not_provision(rig, released_worker):
    await rig.declared(GROUP)
    assert "exists with another x-dead-letter-exchange" in await released_worker()
    assert await released_worker(provision=False) == "handled"


async def test_processes_that_prefer_different_formats_share_a_group(rig):
    racers = [await rig.declared(TOPIC, queue_format=number) for number in (1, 2, 1, 2)]
    for _ in range(2):
        await asyncio.gather(*(racer.declare_group(GROUP) for racer in racers))
    await send(racers[0], TOPIC, "a")
    assert (await take(await rig.join(racers[1], GROUP), 1))[0].body == b"a"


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
