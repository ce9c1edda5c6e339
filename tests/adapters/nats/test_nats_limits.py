"""Accounts that require a limit on every stream, and streams and accounts that are full."""

import time
from dataclasses import replace

import pytest

import unibus_nats.limits
import unibus_nats.receiver
from support.waiting import until
from unibus import Message, Retry, Topic
from unibus.driver import Busy, ConfigError, GroupSpec, PublishRefused, SideQueue, TopicSpec
from unibus_nats.client.connection import Connection

pytestmark = pytest.mark.xdist_group("nats-private")

PLAIN = GroupSpec(TopicSpec("orders"), "billing")
ORDERED = GroupSpec(TopicSpec("ledger", ordered=True, partitions=2), "billing")
ACCOUNTS = """accounts {
  STRICT {
    jetstream { max_file: 16M, max_bytes_required: true }
    users: [{ user: strict, password: x }]
  }
  SMALL { jetstream { max_file: 100K }, users: [{ user: small, password: x }] }
}"""


@pytest.fixture(scope="module")
def address(start_broker):
    return start_broker("nats", config=lambda node: ACCOUNTS).nodes[0].address


@pytest.fixture
def url(address, request, monkeypatch):
    monkeypatch.setattr(unibus_nats.receiver, "WATCH_SECONDS", 0.02)
    monkeypatch.setattr(unibus_nats.limits, "TRIM_SECONDS", 0)
    return f"nats://{getattr(request, 'param', 'strict')}:x@{address}"


async def fill(rig, transport, destination, size=4000, **fields):
    """Send until one is declined, and return the numbers of those that were confirmed."""
    for number in range(200):
        envelope = rig.envelope(bytes(size), {"n": str(number)}, **fields)
        (result,) = await transport.send(destination, [envelope])
        if result is not None:
            assert isinstance(result, Busy), result
            return list(range(number))
    raise AssertionError("It never filled.")


async def finish(rig, receiver, count):
    numbers = []
    for _ in range(count):
        await receiver.ack(held := await rig.take(receiver, 1))
        numbers.append(int(held[0].headers["n"]))
    await receiver.flush()
    return numbers


async def test_an_account_that_requires_a_limit_names_the_option(rig):
    with pytest.raises(ConfigError, match="Set the option max_bytes"):
        await rig.declared(PLAIN)


@pytest.mark.parametrize("shape", [{}, {"ordered": True}, {"durable": False}])
async def test_with_the_option_a_bus_publishes_retries_and_dead_letters(rig, url, shape):
    bus, topic = rig.bus(f"{url}?max_bytes=2MiB&group_max_bytes=1MB"), Topic("orders", **shape)
    rig.delete_later("orders")

    @bus.subscribe(topic, group="billing", retry=Retry(attempts=2, delay=0.3))
    async def handle(message: Message[bytes]):
        raise ValueError("no")

    async with bus.running():
        await bus.publish(topic, b"x", key="k")
        (dead,) = await until(bus.dead_letters(topic, "billing").list)
    assert dead.attempts == 2


@pytest.mark.parametrize("group", [PLAIN, ORDERED], ids=["plain", "ordered"])
async def test_a_full_topic_declines_until_its_slowest_group_has_moved(rig, group):
    slow, fields = replace(group, name="slow"), {"partition": 1} if group.topic.ordered else {}
    transport = await rig.declared(group, slow, max_bytes="64KiB")
    stored = await fill(rig, transport, group.topic, **fields)
    assert await finish(rig, await rig.join(transport, group), len(stored)) == stored
    for _ in range(2):
        assert await fill(rig, transport, group.topic, **fields) == []
    assert rig.notices.warnings == {}

    receiver = await rig.join(transport, slow)
    assert await finish(rig, receiver, 5) == stored[:5]
    (held,) = await rig.take(receiver, 1)
    await fill(rig, transport, group.topic, **fields)
    assert await fill(rig, transport, group.topic, **fields) == list(range(5))
    assert "cannot be replayed" in rig.notices.warnings["trimmed"]
    await receiver.release([held])
    assert sorted(await finish(rig, receiver, len(stored))) == stored
    assert rig.notices.losses == []


async def test_nothing_is_trimmed_while_a_groups_consumer_is_missing(rig, js):
    transport = await rig.declared(PLAIN, max_bytes="64KiB")
    await js.delete_consumer(*transport.plan(PLAIN)[0].name.split("/"))
    stored = await fill(rig, transport, PLAIN.topic)
    await transport.declare_group(PLAIN)
    assert (await transport.stats(PLAIN)).ready == len(stored)


async def test_full_dead_letters_are_kept_and_removing_one_makes_room(rig):
    transport = await rig.declared(PLAIN, max_bytes="64KiB")
    stored = await fill(rig, transport, SideQueue(PLAIN))
    browser = await transport.browse(SideQueue(PLAIN))
    page = await browser.next(100)
    assert [int(entry.headers["n"]) for entry in page] == stored
    await browser.remove(page[:1])
    assert await fill(rig, transport, SideQueue(PLAIN)) == [0]


async def test_a_full_retry_stream_drops_nothing_and_is_emptied_before_the_topic(rig):
    await rig.declared(PLAIN, max_bytes="64KiB")
    transport = await rig.open(provision=False)
    await rig.send(transport, PLAIN.topic, b"", headers={"n": "-1"})
    stored = await fill(rig, transport, PLAIN, not_before=time.time() + 0.3)
    assert "over half full" in rig.notices.warnings["retries"]
    (refusal,) = await transport.send(PLAIN, [rig.envelope(bytes(20_000))])
    assert isinstance(refusal, PublishRefused)
    handled = await finish(rig, await rig.join(transport, PLAIN), len(stored) + 1)
    assert sorted(handled) == [-1, *stored]
    assert handled.index(-1) >= 3
    assert rig.notices.warnings == {}


@pytest.mark.parametrize("url", ["small"], indirect=True)
async def test_in_a_full_account_a_worker_drains_and_no_retry_is_stranded(rig, monkeypatch):
    monkeypatch.setattr(unibus_nats.limits, "RECHECK_SECONDS", 0.05)
    monkeypatch.setattr(unibus_nats.limits, "OVERDUE_SECONDS", 0.5)
    hog = TopicSpec("hog")
    transport = await rig.declared(PLAIN, hog)
    await rig.send(transport, PLAIN.topic, b"", headers={"n": "0"})
    await rig.send(transport, PLAIN, b"", not_before=time.time() + 3600)
    due = time.time() + 1.5
    await rig.send(transport, PLAIN, bytes(8000), headers={"n": "1"}, not_before=due)
    await fill(rig, transport, hog)
    for destination in (PLAIN.topic, PLAIN, SideQueue(PLAIN)):
        await fill(rig, transport, destination)
    receiver = await rig.join(transport, PLAIN)
    assert await finish(rig, receiver, 1) == [0]
    await until(lambda: time.time() > due + 1)
    await transport.delete_topic("hog")
    assert await finish(rig, receiver, 1) == [1]

    async def only_the_later_one_is_left():
        return (await transport.stats(PLAIN)).delayed == 1

    await until(only_the_later_one_is_left)


@pytest.mark.parametrize("url", ["small"], indirect=True)
async def test_in_a_full_account_an_ordered_group_says_why_it_waits(rig):
    hog = TopicSpec("hog")
    transport = await rig.declared(ORDERED, hog)
    await rig.send(transport, ORDERED.topic, b"", headers={"n": "0"}, partition=0)
    for size in (4000, 0):
        await fill(rig, transport, hog, size)
    receiver = await rig.join(transport, ORDERED)
    assert "cannot store its lease" in rig.notices.warnings["owners"]
    await transport.delete_topic("hog")
    assert await finish(rig, receiver, 1) == [0]
    assert rig.notices.warnings == {}


async def test_an_account_with_only_an_r1_tier_is_told_to_set_replicas(rig, monkeypatch):
    call = Connection.call

    async def tiered(self, subject, request=None, *args):
        if subject.startswith("STREAM.CREATE") and request["num_replicas"] > 1:
            text = "no JetStream default or applicable tiered limit present"
            return {"error": {"code": 400, "err_code": 10120, "description": text}}
        return await call(self, subject, request, *args)

    monkeypatch.setattr(Connection, "call", tiered)
    with pytest.raises(ConfigError, match=r"no stream with 3 replicas.*replicas=1"):
        await rig.declared(PLAIN, max_bytes="1MiB")
    await rig.declared(PLAIN, max_bytes="1MiB", replicas=1)
