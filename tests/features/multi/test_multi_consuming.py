"""Consuming from two brokers: one window, leases, copies and order."""

import asyncio
import time
from datetime import UTC, datetime

import pytest

from support import released
from support.waiting import until
from unibus import Bus, Disconnected, Message, Reject, Retry, Stats, Topic
from unibus._codec import wire
from unibus._engine.consume.holds import fence
from unibus._engine.multi import order
from unibus._engine.multi.order import Barrier
from unibus.bus import engine_of
from unibus.driver import GroupSpec, TopicSpec, partition_for

ORDERED = Topic("t", ordered=True, partitions=2)


async def declared(bus):
    async with bus:
        return bus


async def test_two_backlogs_share_one_window(both, new, old):
    bus, go, running, seen = both(), asyncio.Event(), set(), []

    @bus.subscribe("t", group="g", concurrency=4, prefetch=2)
    async def handle(number: int):
        running.add(number)
        await go.wait()
        seen.append(number)

    await declared(bus)
    await new.publish("t", *range(100))
    await old.publish("t", *range(100, 200))
    async with bus.running():
        await until(lambda: len(running) == 4)
        assert (await bus.stats("t", "g")).in_flight <= 6 + 3
        assert len(running) == 4
        go.set()
        await until(lambda: len(seen) == 200)
    assert {number < 100 for number in seen[:20]} == {True, False}
    assert sorted(seen) == list(range(200))


async def test_a_members_death_loses_its_own_deliveries_alone(both, new, old):
    bus, go, started, ended = both(), asyncio.Event(), [], []

    @bus.subscribe("t", group="g")
    async def handle(message: Message[str]):
        started.append(message.payload)
        try:
            await go.wait()
        finally:
            ended.append((message.payload, message.lost))

    async with bus.running():
        await new.publish("t", "new")
        await old.publish("t", "old")
        await until(lambda: len(started) == 2)
        await old.kill()
        await until(lambda: ended)
        go.set()
        await bus.publish("t", "later")
        await until(lambda: len(ended) == 3)
        old.start()
        await until(lambda: len(ended) == 4)
    assert ended == [("old", True), ("new", False), ("later", False), ("old", False)]


async def test_a_member_renews_its_leases_while_another_is_down(new, tmp_path):
    file = f"sqlite:///{tmp_path}/bus.db"
    buses, runs, done = [Bus([file, new.url]), Bus(file)], [], asyncio.Event()

    async def slow(message: Message[int]):
        runs.append(message)
        await asyncio.sleep(4.5)
        done.set()

    for bus in buses:
        bus.subscribe("t", group="g", lease=3)(slow)
    async with buses[0].running():
        await buses[0].publish("t", 1)
        await until(lambda: runs)
        await new.kill()
        async with buses[1].running():
            await until(done.is_set)
    assert [message.lost for message in runs] == [False]


@pytest.mark.parametrize(("policy", "leaves"), [("first", True), ("mirror", False)])
async def test_retries_and_dead_letters_go_where_publishes_do(both, new, old, policy, leaves):
    bus = both(publish_policy=policy)

    @bus.subscribe("t", group="g", retry=Retry(delay=100))
    async def handle(reject: bool):
        raise Reject("no") if reject else ValueError("later")

    async def stored():
        return await bus.stats("t", "g") == Stats(0, 0, 2, 1)

    async with bus.running():
        await old.publish("t", True, False)
        await old.publish("t", False, delay=100)
        await until(stored)
    assert await (new if leaves else old).stats() == Stats(0, 0, 2, 1)
    (record,) = (new if leaves else old).transports[0]._topic("t").groups["g"].side_queues["dead"]
    assert "unibus-origin" not in record.envelope.headers


async def test_dead_letters_are_listed_redriven_and_purged_across_members(both, new, old):
    async def reject(_: bytes):
        raise Reject("no")

    for broker, name in ((new, "new"), (old, "old")):
        alone = Bus(broker.url)
        alone.subscribe("t", group="g")(reject)
        async with alone.running():
            for number in range(2):
                await alone.publish("t", 0, id=f"{name}{number}")
            await until(lambda: has_dead(alone, 2))  # noqa: B023
    async with both() as bus:
        dead = bus.dead_letters("t", "g")
        assert sorted(entry.id for entry in await dead.list()) == ["new0", "new1", "old0", "old1"]
        assert await dead.redrive(["new0", "old0"]) == 2
        assert await dead.purge() == 2
    assert (await new.stats(), await old.stats()) == (Stats(2, 0, 0, 0), Stats(0, 0, 0, 0))


async def has_dead(bus, count):
    return (await bus.stats("t", "g")).dead == count


async def test_a_member_that_is_down_is_not_taken_for_empty(both, old):
    bus = both(publish_policy="failover", connect_timeout=0.2)
    bus.subscribe("t", group="g")(lambda _: None)
    async with bus:
        await old.kill()
        dead = bus.dead_letters("t", "g")
        for call in (lambda: bus.stats("t", "g"), dead.list, lambda: bus.delete_topic("t")):
            with pytest.raises(Disconnected, match=old.url):
                await call()


def recording(bus, seen, go=None):
    @bus.subscribe(ORDERED, group="g")
    async def handle(number: int):
        seen.append(number)
        if go is not None:
            await go.wait()

    return bus


async def held_back(broker):
    """Wait until a worker has fetched from a broker, and has had time to look at the older one."""
    await until(lambda: in_flight(broker))
    await asyncio.sleep(0.6)


async def in_flight(broker):
    return (await broker.stats()).in_flight


async def test_a_key_waits_for_its_message_that_another_worker_has_from_the_old(both, new, old):
    seen, go = [], asyncio.Event()
    bus = await declared(recording(both(), seen))
    async with recording(Bus(old.url), seen, go).running():
        await old.publish(ORDERED, 1, key="k")
        await until(lambda: seen)
        async with bus.running():
            await bus.publish(ORDERED, 2, key="k")
            await held_back(new)
            assert seen == [1]
            go.set()
            await until(lambda: seen == [1, 2])


async def test_an_old_broker_that_was_empty_once_is_looked_at_again(both, new, old):
    seen, go = [], asyncio.Event()
    async with recording(both(), seen, go).running() as bus:
        go.set()
        await bus.publish(ORDERED, 0, key="early")
        await until(lambda: seen)
        await old.kill()
        await until(
            lambda: not engine_of(bus).runtime().connection.transport.members[1].up.is_set()
        )
        await bus.publish(ORDERED, 1, key="k")
        await held_back(new)
        assert seen == [0]
        assert list((await bus.health()).reasons) == [f"broker {old.url}"]
        old.start()
        await until(lambda: seen == [0, 1])


async def test_order_holds_for_a_backlog_on_both_sides_of_a_cutover(both, new, old):
    seen, cutover = [], time.time() + 1.5
    bus = recording(both(cutover=datetime.fromtimestamp(cutover, UTC)), seen)
    async with bus:
        await old.publish(ORDERED, *range(20), key="k")
        await until(lambda: time.time() > cutover - 0.9)
        await bus.publish(ORDERED, 20, key="k")
        assert time.time() >= cutover
        await new.publish(ORDERED, *range(21, 40), key="k")
        assert (await new.stats()).ready == 20
        async with bus.running():
            await until(lambda: len(seen) == 40)
    assert seen == list(range(40))


@pytest.mark.backends("rabbitmq")
@pytest.mark.parametrize("format_1", [True, False])
async def test_order_holds_although_rabbitmq_cannot_count_what_is_in_flight(
    new, url, namespace, format_1, monkeypatch
):
    fences = []
    monkeypatch.setattr(order, "fence", lambda *which: fences.append(which) or fence(*which))
    if format_1:
        await released.declare_format_1(url, namespace, GroupSpec(TopicSpec("t", True, 2), "g"))
    seen, go = [], asyncio.Event()
    bus = await declared(recording(Bus([new.url, url], namespace=namespace), seen))
    try:
        async with recording(Bus(url, namespace=namespace), seen, go).running() as other:
            await other.publish(ORDERED, 1, key="k")
            await until(lambda: seen)
            async with bus.running():
                await bus.publish(ORDERED, 2, key="k")
                await until(lambda: fences or len(seen) > 1)
                await asyncio.sleep(0.6)
                assert seen == [1]
                go.set()
                await until(lambda: seen == [1, 2])
            assert len(fences) < 10, "A flood of fences would pass for a backlog."
            assert not await other.dead_letters("t", "g").list()
    finally:
        async with bus:
            await bus.delete_topic("t")


async def test_a_message_that_must_wait_holds_up_no_other_partition(both, new, monkeypatch):
    seen, cold, hot = [], *({partition_for(k, 2): k for k in "abcdefgh"}[p] for p in (0, 1))
    bus = await declared(recording(both(), seen))
    await new.publish(ORDERED, -1, key=cold)
    monkeypatch.setattr(wire, "timestamp", lambda: "2000-01-01T00:00:00Z")
    await new.publish(ORDERED, *range(50), key=hot)

    async def clear_only_the_past(barrier):
        if barrier._clear_until > 0:
            await asyncio.Event().wait()
        barrier._clear_until = time.time() - 3600

    monkeypatch.setattr(Barrier, "_look_at_older", clear_only_the_past)
    async with bus.running():
        await until(lambda: len(seen) == 50)
    assert seen == list(range(50))
