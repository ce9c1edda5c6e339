"""What retention takes is counted, on the backends that keep time by the process's own clock."""

import time
from dataclasses import replace

import pytest

from support.waiting import until
from unibus._codec.wire import format_time
from unibus.driver import Clock, GroupSpec, Header, SideQueue, TableTransport, TopicSpec

pytestmark = pytest.mark.backends("memory", "sqlite")

PLAIN = GroupSpec(TopicSpec("orders", retention=10), "billing")
ORDERED = GroupSpec(TopicSpec("ledger", ordered=True, retention=10), "billing")
both = pytest.mark.parametrize("group", [PLAIN, ORDERED], ids=["plain", "ordered"])


class StillClock(Clock):
    time = float(int(time.time()))

    def now(self):
        return self.time


@pytest.fixture
def clock(rig, monkeypatch):
    monkeypatch.setattr(TableTransport, "sweep_interval", 0.02)
    rig.clock = StillClock()
    return rig.clock


async def ready(transport, group, count):
    async def counted():
        return (await transport.stats(group)).ready == count

    await until(counted, f"{count} ready")


@both
async def test_what_expired_with_no_worker_is_reported_once_by_the_next(rig, clock, group):
    done = replace(group, name="done")
    sweeper = await rig.declared(group, done)
    for number in range(6):
        await rig.send(sweeper, group.topic, number, key=f"k{number % 3}")
    await rig.send(sweeper, group, b"redriven", key="k0")
    receiver = await rig.join(sweeper, done)
    for _ in range(6):
        await receiver.ack(await rig.take(receiver, 1))
    clock.time += 11
    await ready(sweeper, group, 0)
    assert rig.notices.losses == []

    await rig.send(sweeper, group.topic, b"young", key="k0")
    for _ in range(2):
        receiver = await rig.join(await rig.open(), group)
        assert (await rig.take(receiver, 1))[0].body == b"young"
        await receiver.close()
    assert rig.notices.losses == [("billing", 7)]


async def test_a_full_worker_hears_of_what_expired_and_what_it_holds_is_no_loss(rig, clock):
    transport = await rig.declared(PLAIN)
    await rig.send(transport, PLAIN.topic, *range(5), priority=3)
    receiver = await rig.join(transport, PLAIN)
    held = await rig.take(receiver, 2)
    clock.time += 11
    await ready(transport, PLAIN, 0)
    await transport.check()
    await receiver.ack(held)
    assert await until(lambda: rig.notices.losses) == [("billing", 3)]


async def test_retention_and_age_count_from_when_a_message_is_due(rig, clock):
    transport = await rig.declared(PLAIN)
    await rig.send(transport, PLAIN.topic, b"prompt")
    delayed = {Header.NOT_BEFORE: format_time(clock.time + 8)}
    await rig.send(transport, PLAIN.topic, b"delayed", headers=delayed)
    await rig.send(transport, PLAIN, b"retried", not_before=clock.time + 9)
    clock.time += 12
    await ready(transport, PLAIN, 2)
    assert (await transport.stats(PLAIN)).oldest_age == 4
    kept = await rig.take(await rig.join(transport, PLAIN), 2)
    assert {delivery.body for delivery in kept} == {b"delayed", b"retried"}


@both
async def test_the_age_is_that_of_the_oldest_unfinished_message(rig, clock, group):
    transport = await rig.declared(group)

    async def age():
        return (await transport.stats(group)).oldest_age

    assert await age() == 0
    for _ in range(2):
        await rig.send(transport, group.topic, b"x", key="k")
        clock.time += 2
    assert await age() == 4
    receiver = await rig.join(transport, group)
    for expected in (4, 2):
        held = await rig.take(receiver, 1)
        assert await age() == expected
        await receiver.ack(held)
    if not group.topic.ordered:
        await rig.send(transport, group, b"parked", not_before=clock.time + 5)
    assert await age() == 0


async def test_a_dead_letter_and_a_delay_outlast_any_retention(rig, clock):
    transport = await rig.declared(PLAIN)
    year = {Header.NOT_BEFORE: format_time(clock.time + 366 * 86_400)}
    await rig.send(transport, PLAIN.topic, b"expires")
    await rig.send(transport, PLAIN.topic, b"delayed", headers=year)
    await rig.send(transport, SideQueue(PLAIN), b"dead")
    clock.time += 366 * 86_400
    await ready(transport, PLAIN, 1)
    assert (await transport.stats(PLAIN)).dead == 1


@pytest.mark.backends("sqlite")
async def test_a_declaration_lifts_the_expiry_of_the_dead_letters_that_are_there(rig, clock):
    transport = await rig.declared(limited := replace(PLAIN, dead_retention=5))
    await rig.send(transport, SideQueue(limited), b"dead")
    await rig.send(transport, PLAIN.topic, b"expires")
    await transport.declare_group(PLAIN)
    clock.time += 11
    await ready(transport, PLAIN, 0)
    assert (await transport.stats(PLAIN)).dead == 1
