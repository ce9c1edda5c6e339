"""Publishes with a long delay go round the queue that fresh messages are in."""

from datetime import UTC, datetime, timedelta

import pytest

from support import released
from support.rig import send, take
from support.waiting import until
from unibus.driver import GroupSpec, Header, Stats, TopicSpec
from unibus_rabbitmq import layout

pytestmark = pytest.mark.backends("rabbitmq")

TOPIC = TopicSpec("orders")
GROUP = GroupSpec(TOPIC, "g")


def due_in(seconds):
    return {Header.NOT_BEFORE: (datetime.now(UTC) + timedelta(seconds=seconds)).isoformat()}


async def test_a_fresh_message_is_not_behind_long_delays(rig):
    transport, later = await rig.declared(GROUP), due_in(3600)
    await send(transport, TOPIC, *["later"] * 100, headers=later)
    await send(transport, TOPIC, "fresh")
    assert await transport.stats(GROUP) == Stats(ready=1, delayed=100, dead=0)
    deliveries = await take(await rig.join(transport, GROUP, 1), 2)
    assert {d.body: d.headers for d in deliveries} == {b"fresh": {}, b"later": later}


async def test_groups_of_format_1_and_other_clients_get_a_long_delay_as_ever(rig, plain, namespace):
    old = GroupSpec(TOPIC, "old")
    await released.declare_format_1(rig.url, namespace, old)
    transport, queues, later = await rig.declared(GROUP), {}, due_in(3600)
    for key in ("#", "eu.*", "*", "us.#"):
        queues[key] = await plain.declare_queue(exclusive=True)
        await queues[key].bind(f"unibus:{namespace}:orders", key)
    await send(transport, TOPIC, "later", headers=later, route="eu.paris")
    assert await transport.stats(old) == Stats(ready=1, delayed=0, dead=0)
    got = {key: await queue.get(fail=False) for key, queue in queues.items()}
    assert {key: (m.routing_key, m.headers) for key, m in got.items() if m} == {
        "#": ("eu.paris", later),
        "eu.*": ("eu.paris", later),
    }


async def test_what_no_worker_takes_joins_the_groups_queue_before_it_is_due(rig, monkeypatch):
    monkeypatch.setattr(layout, "LONG_DELAY", 0.1)
    transport = await rig.declared(GROUP)
    await send(transport, TOPIC, "later", headers=due_in(3600))

    async def moved():
        return await transport.stats(GROUP) == Stats(ready=1, delayed=0, dead=0)

    await until(moved)


async def test_a_short_delay_goes_through_the_groups_queue(rig):
    transport = await rig.declared(GROUP)
    await send(transport, TOPIC, "soon", headers=due_in(30))
    assert await transport.stats(GROUP) == Stats(ready=1, delayed=0, dead=0)
