"""An unordered group takes little of the broker until its first retry."""

import asyncio
import time
from dataclasses import replace

import pytest

from support.waiting import until
from unibus import Message, Retry
from unibus._admin import application
from unibus.driver import GroupSpec, NotFound, SideQueue, TopicSpec

pytestmark = pytest.mark.backends("rabbitmq", "kafka")

GROUP = GroupSpec(TopicSpec("orders"), "g")
LEAN, FULL = {"rabbitmq": 4, "kafka": 3}, {"rabbitmq": 10, "kafka": 11}


async def bill(transport):
    """The queues, or the partitions, that exist of those that the group's plan lists."""
    plan = transport.plan(GROUP)
    if topics := [resource.name for resource in plan if resource.kind == "topic"]:
        return sum((await transport._cluster.existing(*topics)).values())
    queues = [resource.name for resource in plan if resource.kind.endswith("queue")]
    return sum([await transport.control.has_queue(queue) for queue in queues])


async def test_a_group_grows_at_its_first_retry_and_not_before(rig, backend, caplog):
    rig.delete_later("orders")
    bus, transport, runs = rig.bus(), await rig.open(), []

    @bus.subscribe("orders", group="g", retry=Retry(attempts=2, delay=0.3))
    async def handle(message: Message[bytes]):
        runs.append((message.payload, message.attempt))
        if runs[-1] == (b"bad", 1):
            raise OSError("once")

    async with bus.running():
        await bus.publish("orders", b"good")
        await until(lambda: runs)
        stats = await bus.stats("orders", "g")
        assert (stats.delayed, stats.dead) == (0, 0)
        assert await bus.dead_letters("orders", "g").list() == []
        await transport.declare_group(GROUP)
        assert await bill(transport) == LEAN[backend]
        await bus.publish("orders", b"bad")
        await until(lambda: len(runs) == 3)
        assert not (await bus.health()).warnings
    assert runs == [(b"good", 1), (b"bad", 1), (b"bad", 2)]
    await transport.declare_group(GROUP)
    assert (await bill(transport), rig.notices.losses) == (FULL[backend], [])
    await transport.delete_group("orders", "g")
    assert await bill(transport) == 0


async def test_first_retries_that_race_all_reach_a_worker_that_sent_none(rig):
    worker = await rig.declared(GROUP)
    receiver = await rig.join(worker, GROUP)
    await rig.send(worker, GROUP, "running")
    (running,) = await rig.take(receiver, 1)
    senders, due = [await rig.open() for _ in range(3)], time.time() + 0.3
    await asyncio.gather(*(rig.send(t, GROUP, n, not_before=due) for n, t in enumerate(senders)))
    assert sorted(d.body for d in await rig.take(receiver, 3)) == [b"0", b"1", b"2"]
    assert not running.lost


async def test_a_first_dead_letter_is_kept(rig):
    transport = await rig.declared(GROUP)
    await rig.send(transport, SideQueue(GROUP), "dead")
    assert (await transport.stats(GROUP)).dead == 1


async def test_a_worker_that_may_not_provision_needs_a_declaration_in_full(rig, backend):
    transport, worker = await rig.declared(GROUP), await rig.open(provision=False)
    with pytest.raises(NotFound, match="unibus declare"):
        await worker.receiver(GROUP, 1)
    with pytest.raises(NotFound, match="unibus declare"):
        await rig.send(worker, GROUP, "early", not_before=time.time() + 1)
    assert await bill(transport) == LEAN[backend]
    await transport.declare_group(replace(GROUP, in_full=True))
    await rig.send(worker, GROUP, "retry", not_before=time.time() + 0.3)
    assert (await rig.take(await rig.join(worker, GROUP), 1))[0].body == b"retry"


async def test_the_command_declares_all_of_the_plan(rig, backend):
    rig.delete_later("orders")
    bus = rig.bus(provision=False)

    @bus.subscribe("orders", group="g")
    async def handle(body: bytes): ...

    await application.declare(application.Application(bus))
    assert await bill(await rig.open()) == FULL[backend]
