"""Operators' policies and queues that stop, on a private broker. Each policy has a namespace."""

import asyncio
import json
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

from support import released
from support.rig import Rig, envelope, send, take
from support.waiting import until
from unibus import Message, PublishUnknown
from unibus.driver import BrokerError, Busy, GroupSpec, Header, SideQueue, TopicSpec
from unibus_rabbitmq import receiver as receiver_module
from unibus_rabbitmq import transport as transport_module

pytestmark = pytest.mark.xdist_group("rabbitmq-private")

TOPIC = TopicSpec("orders")
GROUP = GroupSpec(TOPIC, "g")
POLICIES = {
    "length": {"max-length": 10},
    "bytes": {"max-length-bytes": 20},
    "full": {"max-length": 1},
    "drop": {"max-length": 10, "overflow": "drop-head"},
    "ttl": {"message-ttl": 1000},
    "expires": {"expires": 1000},
    "limit": {"delivery-limit": 1},
    "elsewhere": {
        "dead-letter-exchange": "missing",
        "dead-letter-routing-key": "nowhere",
        "dead-letter-strategy": "at-most-once",
    },
    "advised": {"max-length": 10, "consumer-timeout": 2**40, "overflow": "reject-publish"},
}


@pytest.fixture(scope="module")
def broker(start_broker, tmp_path_factory):
    path = tmp_path_factory.mktemp("policies") / "definitions.json"
    everything = dict.fromkeys(("configure", "write", "read"), ".*")
    policy = {"vhost": "/", "apply-to": "queues", "priority": 0}
    definitions = {
        "vhosts": [{"name": "/"}],
        "users": [{"name": "guest", "password": "guest", "tags": []}],
        "permissions": [{"user": "guest", "vhost": "/", **everything}],
        "policies": [
            policy | {"name": f"unibus-{name}", "pattern": f"^unibus:{name}:", "definition": keys}
            for name, keys in POLICIES.items()
        ],
    }
    path.write_text(json.dumps(definitions))
    lines = f"definitions.import_backend = local_filesystem\ndefinitions.local.path = {path}"
    return start_broker("rabbitmq", config=lambda node: lines)


@pytest.fixture
async def rig(broker, request, namespace):
    async with Rig(broker.url, getattr(request, "param", namespace)) as rig:
        yield rig


def under(*policies):
    return pytest.mark.parametrize("rig", policies, indirect=True)


async def confirmed(transport, count):
    results = [(await transport.send(TOPIC, [envelope(f"{n:02}")]))[0] for n in range(count)]
    return [b"%02d" % n for n, error in enumerate(results) if error is None]


@under("length", "bytes")
@pytest.mark.parametrize("queue_type", ["quorum", "classic"])
async def test_under_a_length_limit_whatever_is_confirmed_arrives(rig, heard, queue_type):
    transport = await rig.declared(GROUP, queue_type=queue_type)
    kept = await confirmed(transport, 40)
    assert 10 <= len(kept) < 40
    assert "is full" in heard.warnings["refusing"]
    receiver = await rig.join(transport, GROUP)
    held = await take(receiver, len(kept))
    assert [delivery.body for delivery in held] == kept
    await receiver.ack(held)
    await until(lambda: confirmed(transport, 1))
    assert (heard.warnings, heard.losses) == ({}, [])


@under("full")
async def test_a_queue_that_stays_full_ends_the_resending(rig, monkeypatch):
    transport = await rig.declared(GROUP)
    await confirmed(transport, 5)
    (error,) = await transport.send(TOPIC, [envelope("again")])
    assert isinstance(error, BrokerError)
    monkeypatch.setattr(transport_module, "ELECTION_TIMEOUT", 0)
    (error,) = await transport.send(TOPIC, [envelope("final")])
    assert isinstance(error, PublishUnknown)


@under("drop")
async def test_what_a_policy_pushes_out_is_counted(rig, heard):
    transport = await rig.declared(GROUP)
    assert len(await confirmed(transport, 17)) == 17
    assert (await take(await rig.join(transport, GROUP), 10))[0].body == b"07"
    await until(lambda: heard.total("max-length") == 7)


@under("ttl")
async def test_what_a_policy_lets_expire_is_counted(rig, heard):
    transport = await rig.declared(GROUP)
    receiver = await rig.join(transport, GroupSpec(TOPIC, GROUP.name, dead_retention=3600), 1)
    await send(transport, TOPIC, "held", "a", "b")
    await send(transport, SideQueue(GROUP), "dead")
    await take(receiver, 1)
    await until(lambda: heard.total("messages outlasted") == 2)
    await until(lambda: heard.total("dead letters outlasted") == 1)


async def test_retention_counts_from_when_a_message_is_due(rig, heard):
    group = GroupSpec(TopicSpec("orders", retention=1), "g")
    transport = await rig.declared(group)
    due = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
    await send(transport, group.topic, "delayed", headers={Header.NOT_BEFORE: due})
    await send(transport, group.topic, "plain")

    async def expired():
        return not (await transport.stats(group)).ready

    await until(expired)
    (delivery,) = await take(await rig.join(transport, group), 1)
    assert (delivery.body, delivery.headers) == (b"delayed", {Header.NOT_BEFORE: due})
    await until(lambda: heard.losses)
    assert heard.total("retention") == 1


@under("limit")
async def test_under_a_delivery_limit_a_message_becomes_a_dead_letter_and_stays_one(rig, heard):
    transport = await rig.declared(GROUP)
    await send(transport, TOPIC, "twice")
    for _ in range(2):
        receiver = await rig.join(transport, GROUP)
        await take(receiver, 1)
        await receiver.close()
    await rig.join(transport, GROUP)

    async def count():
        return (await transport.stats(GROUP)).dead

    for _ in range(3):  # Each listing is a delivery.
        await until(count)
        browser = await transport.browse(SideQueue(GROUP))
        assert [entry.body for entry in await browser.next(9)] == [b"twice"]
        await browser.close()
    assert "kept as dead letters" in heard.warnings["delivery-limit"]
    assert heard.losses == []


@under("limit")
async def test_under_a_delivery_limit_an_entry_goes_back_to_the_journal(rig, heard):
    group = GroupSpec(TopicSpec("ledger", ordered=True, partitions=1), "g")
    transport, aside = await rig.declared(group), SideQueue(group, "aside")
    await send(transport, aside, "entry")
    await rig.join(transport, group)

    async def entries():
        with suppress(Busy):
            browser = await transport.browse(aside)
            try:
                return [entry.body for entry in await browser.next(9)]
            finally:
                await browser.close()

    for _ in range(3):
        assert await until(entries) == [b"entry"]
    assert ((await transport.stats(group)).dead, heard.losses) == (0, [])


@under("expires")
async def test_queues_that_a_policy_deleted_are_named(rig, heard):
    transport = await rig.declared(GROUP)
    await send(transport, TOPIC, "doomed")

    async def gone():
        return not await transport._connection("control").has_queue("unibus:expires:orders:g")

    await until(gone)
    await transport.declare_group(GROUP)
    ((count, reason),) = heard.losses
    assert count is None
    assert "expires" in reason
    assert "unibus:expires:orders:g" in reason.replace(",", "").split()


async def test_a_group_that_is_deleted_or_raced_for_has_lost_nothing(rig, heard):
    racers = [await rig.declared(TOPIC) for _ in range(4)]
    for _ in range(2):
        await asyncio.gather(*(racer.declare_group(GROUP) for racer in racers))
        assert await racers[0].advise(GROUP) == []
        await racers[0].delete_group("orders", "g")
    assert heard.losses == []


@under("elsewhere")
async def test_a_dead_letter_policy_does_not_divert_retries(rig):
    transport = await rig.declared(GROUP)
    await send(transport, GROUP, "retry", not_before=rig.clock.now() + 0.2)
    assert (await take(await rig.join(transport, GROUP), 1))[0].body == b"retry"


@under("advised")
async def test_the_manuals_policy_protects_queues_of_format_1(rig):
    await released.declare_format_1(rig.url, rig.namespace, GROUP)
    transport = await rig.declared(GROUP)

    async def refuses():
        return not await confirmed(transport, 1)

    await until(refuses)


async def test_a_queue_that_has_stopped_makes_health_false(rig, broker, monkeypatch):
    monkeypatch.setattr(receiver_module, "QUEUE_INTERVAL", 0.2)
    bus, seen = rig.bus(), []
    rig.delete_later("orders")
    member = f"quorum_queues, {{'%2F_unibus:{rig.namespace}:orders:g', node()}}"

    @bus.subscribe("orders", group="g")
    async def handle(message: Message[bytes]) -> None:
        seen.append(message.body)

    async def reasons():
        return (await bus.health()).reasons

    async def healthy():
        return (await bus.health()).ok

    async with bus.running():
        await until(healthy)
        await asyncio.to_thread(broker.ctl, "eval", f"ok = ra:stop_server({member}).")
        assert "is not running" in str(await until(reasons))
        with pytest.raises(BrokerError):  # Nor can it be joined, so health stays false.
            await rig.join(await rig.open(), GROUP)
        await asyncio.to_thread(broker.ctl, "eval", f"ra:restart_server({member}).")
        await until(healthy)
        await bus.publish("orders", b"after")
        assert await until(lambda: seen) == [b"after"]
