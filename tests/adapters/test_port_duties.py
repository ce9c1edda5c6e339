"""The duties in the port's docstrings that the contract suite cannot reach through a bus."""

import asyncio
import contextlib
import time
from dataclasses import replace

import pytest

from support.waiting import until
from unibus.driver import Busy, GroupSpec, NotFound, SideQueue, TopicSpec, UnibusError

pytestmark = pytest.mark.backends(
    "memory", "sqlite", "rabbitmq", "kafka", "nats", "sqs", "postgres", "redis"
)

TOPIC = TopicSpec("orders", partitions=1)
GROUP, OTHER = GroupSpec(TOPIC, "billing"), GroupSpec(TOPIC, "audit")
DEAD = SideQueue(GROUP)


@pytest.fixture
def url(url, backend, request):
    if backend == "redis":
        request.getfixturevalue("installed")
    return url


def bodies(deliveries):
    return sorted(delivery.body for delivery in deliveries)


async def one_pass(transport, side_queue, on_page=None):
    browser, seen = await transport.browse(side_queue), []
    try:
        while page := await browser.next(2):
            assert len(page) <= 2
            seen += page
            if on_page:
                await on_page(browser, page)
    finally:
        await browser.close()
    return bodies(seen)


# Transport


async def test_closing_is_safe_at_any_time_and_opening_can_follow_it(rig):
    transport = rig.build()
    assert transport.plan(TOPIC) and transport.plan(GROUP)
    for step in ["close", "open", "open", "close", "close", "open", "check"]:
        await getattr(transport, step)()
    assert await transport.describe(TOPIC.name) is None


async def test_a_topic_stays_as_it_was_first_declared_and_in_its_namespace(rig, namespace):
    transport = await rig.declared(first := replace(TOPIC, retention=3600))
    assert await (await rig.open()).declare_topic(replace(first, retention=7200)) == first
    assert await transport.describe(first.name) == first
    assert await (await rig.open(namespace=f"{namespace}x")).describe(first.name) is None


async def test_declaring_a_group_again_loses_nothing_and_brings_nothing_earlier(rig):
    transport = await rig.declared(TOPIC)
    await rig.send(transport, TOPIC, "before")
    await transport.declare_group(GROUP)
    await rig.send(transport, TOPIC, "after")
    await rig.declared(GROUP)
    assert bodies(await rig.take(await rig.join(transport, GROUP), 1)) == [b"after"]


async def test_deleting_what_does_not_exist_is_no_error(rig):
    transport = await rig.declared(TOPIC)
    await transport.delete_group(TOPIC.name, "unknown")
    await transport.delete_group("unknown", "unknown")
    await transport.delete_topic("unknown")
    assert await transport.describe(TOPIC.name)


async def test_a_group_goes_with_its_topic_and_is_then_not_found(rig):
    transport = await rig.declared(GROUP)
    await (await rig.open()).delete_topic(TOPIC.name)
    for destination in (GROUP, DEAD):
        with pytest.raises(NotFound):
            (error,) = await transport.send(destination, [rig.envelope("lost")])
            raise error or AssertionError("It was confirmed.")
    with pytest.raises(NotFound):
        await transport.stats(GROUP)
    with pytest.raises(NotFound):
        await transport.browse(DEAD)
    with pytest.raises(NotFound):
        await (await rig.join(transport, GROUP)).receive(1)


async def test_a_parked_message_holds_up_nothing_and_reaches_one_group(rig):
    transport = await rig.declared(GROUP, OTHER)
    await rig.send(transport, GROUP, "parked", not_before=time.time() + 600)
    await rig.send(transport, GROUP, "direct")
    await rig.send(transport, TOPIC, "published")
    own, other = [await rig.join(transport, group) for group in (GROUP, OTHER)]
    assert bodies(await rig.take(own, 2)) == [b"direct", b"published"]
    assert bodies(await rig.take(other, 1)) == [b"published"]


# Receiver


async def test_releasing_one_delivery_leaves_the_receiver_and_the_others_working(rig):
    transport = await rig.declared(GROUP)
    receiver = await rig.join(transport, GROUP)
    await rig.send(transport, TOPIC, 1, 2, 3)
    released, *kept = await rig.take(receiver, 3)
    await receiver.release([released])
    await rig.send(transport, TOPIC, 4)
    again = await rig.take(receiver, 2)
    assert bodies(again) == [released.body, b"4"]
    await receiver.extend(kept)
    await receiver.ack([*kept, *again])
    await receiver.flush()
    assert not any(delivery.lost for delivery in (*kept, *again))


async def test_settling_works_after_a_cancelled_receive_and_in_any_order(rig):
    transport = await rig.declared(GROUP)
    receiver = await rig.join(transport, GROUP)
    await rig.send(transport, TOPIC, 1, 2, 3)
    first, second, third = await rig.take(receiver, 3)
    waiting = asyncio.create_task(receiver.receive(1))
    await asyncio.sleep(0)
    waiting.cancel()
    await asyncio.wait([waiting])
    await receiver.extend([first, second, third])
    await receiver.ack([third, first])
    await receiver.release([second])
    await receiver.close()
    assert bodies(await rig.take(await rig.join(transport, GROUP), 1)) == [second.body]


async def test_closing_hands_back_what_the_core_never_saw(rig):
    transport = await rig.declared(GROUP)
    await rig.send(transport, TOPIC, *range(5))
    receiver = await rig.join(transport, GROUP)
    await receiver.ack(seen := await rig.take(receiver, 1))
    await receiver.close()
    rest = await rig.take(await rig.join(transport, GROUP), 4)
    assert bodies([*seen, *rest]) == [b"0", b"1", b"2", b"3", b"4"]


async def test_a_waiting_receiver_notices_that_its_group_is_gone(rig):
    transport = await rig.declared(GROUP)
    waiting = asyncio.create_task(rig.take(await rig.join(transport, GROUP), 1))
    await (await rig.open()).delete_group(TOPIC.name, GROUP.name)
    with pytest.raises(UnibusError):
        await waiting


async def test_a_receiver_can_be_closed_after_its_transport(rig):
    transport = await rig.declared(GROUP)
    receiver = await transport.receiver(replace(GROUP, lease=6), 32)
    await transport.close()
    tasks = asyncio.all_tasks()
    await receiver.close()
    assert asyncio.all_tasks() <= tasks


# Browser


async def test_a_pass_takes_away_only_what_it_removes_and_of_its_own_side_queue(rig):
    transport = await rig.declared(GROUP)
    await rig.send(transport, DEAD, 1, 2, 3)
    await rig.send(transport, SideQueue(GROUP, "trial"), "marker")

    async def remove_two(browser, page):
        if doomed := [entry for entry in page if entry.body == b"2"]:
            await browser.remove(doomed)

    assert await one_pass(transport, DEAD, remove_two) == [b"1", b"2", b"3"]
    assert await one_pass(transport, DEAD) == [b"1", b"3"]
    assert await one_pass(transport, SideQueue(GROUP, "trial")) == [b"marker"]


async def test_a_pass_ends_although_entries_keep_arriving(rig):
    transport = await rig.declared(GROUP)
    await rig.send(transport, DEAD, 1, 2, 3)
    seen = await one_pass(transport, DEAD, lambda *_: rig.send(transport, DEAD, "new", "new"))
    assert seen[:3] == [b"1", b"2", b"3"]


# SharedState


async def test_an_exchange_returns_its_own_changes_and_outlasts_another_declaration(rig):
    state = (await rig.declared(TOPIC)).shared_state
    await state.declare()
    assert await state.exchange({"paused/a": "1", "paused/b": "é"}) == {
        "paused/a": "1",
        "paused/b": "é",
    }
    await state.exchange({"paused/a": "2", "paused/b": None, "paused/unknown": None})
    other = (await rig.open()).shared_state
    await other.declare()

    async def agrees():
        with contextlib.suppress(Busy):
            return await other.exchange({}) == {"paused/a": "2"}

    await until(agrees)


async def test_a_state_that_was_never_declared_is_not_made_by_an_exchange(rig):
    state = (await rig.declared(TOPIC)).shared_state
    for changes in ({"paused/a": "1"}, {}) if state.plan() else ():
        with pytest.raises(NotFound):
            await state.exchange(changes)
    await state.delete()
