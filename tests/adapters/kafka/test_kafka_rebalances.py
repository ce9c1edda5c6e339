"""Running handlers while workers come and go."""

import asyncio
import random
from types import SimpleNamespace

import pytest
from aiokafka import TopicPartition
from aiokafka.coordinator.assignors.range import RangePartitionAssignor

from support.waiting import until
from unibus import Topic
from unibus.driver import ConfigError, GroupSpec, Header, TopicSpec
from unibus_kafka.client import admin
from unibus_kafka.client.consumer import Assignor

on_kafka = pytest.mark.backends("kafka")

ORDERED = GroupSpec(TopicSpec("orders", ordered=True, partitions=2), "g")
TOPICS = ["orders", "redrives"]


def rebalance(size, assignors):
    """Each member's partition numbers, by topic."""
    cluster = SimpleNamespace(partitions_for_topic=lambda _: set(range(size)))
    said = {name: assignor.metadata(TOPICS) for name, assignor in assignors.items()}
    given = next(iter(assignors.values())).assign(cluster, said)
    for name, assignor in assignors.items():
        assignor.on_assignment(given[name])
    return {name: dict(given[name].assignment) for name in assignors}


def holding(member, *numbers):
    assignor = Assignor()
    assignor.ask(member, 1, [TopicPartition(topic, n) for n in numbers for topic in TOPICS])
    return assignor


@pytest.mark.parametrize("size", [1, 3, 8])
def test_idle_workers_get_what_range_gives_them(size):
    ours = rebalance(size, {name: Assignor() for name in "cab"})
    assert ours == rebalance(size, dict.fromkeys("cab", RangePartitionAssignor))


@pytest.mark.parametrize("seed", range(20))
def test_busy_partitions_stay_and_only_those_beyond_a_fair_share_are_surplus(seed):
    rng = random.Random(seed)
    size, names = rng.randrange(1, 12), "abcd"[: rng.randrange(1, 5)]
    holders = [rng.choice([*names, "a", None]) for _ in range(size)]
    busy = {name: [n for n in range(size) if holders[n] == name] for name in names}
    assignors = {name: holding(name, *busy[name]) for name in names}
    given = rebalance(size, assignors)
    assert sorted(n for name in names for n in given[name]["orders"]) == list(range(size))
    for name, assignor in assignors.items():
        assert given[name]["orders"] == given[name]["redrives"]
        assert set(busy[name]) <= set(given[name]["orders"])
        busy[name] = [n for n in busy[name] if ("orders", n) not in assignor.surplus]
    after = rebalance(size, {name: holding(name, *busy[name]) for name in names})
    counts = [len(topics["orders"]) for topics in after.values()]
    assert max(counts) - min(counts) <= 1


def test_an_expelled_worker_keeps_nothing():
    given = rebalance(2, {"a": holding("a", 1), "b": holding("its old id", 1)})
    assert (given["a"]["orders"], given["b"]["orders"]) == ([1], [0])


def test_nobody_relies_on_a_group_that_another_client_could_lead():
    ours = Assignor()
    for members, honoured in (
        ({"a": ours, "b": Assignor()}, True),
        ({"a": ours, "b": RangePartitionAssignor}, False),
        ({"b": RangePartitionAssignor, "a": ours}, False),
    ):
        rebalance(2, members)
        assert ours.honoured is honoured


async def send(rig, transport, partition, *bodies):
    """A body's first letter is its key."""
    for body in bodies:
        headers = {Header.KEY: chr(body[0])}
        await rig.send(transport, ORDERED.topic, body, partition=partition, headers=headers)


def bodies(deliveries):
    return [delivery.body for delivery in deliveries]


@on_kafka
@pytest.mark.parametrize("busy", [0, 1])
async def test_a_busy_partition_stays_and_goes_on_in_order(rig, busy):
    transport = await rig.declared(ORDERED)
    await send(rig, transport, busy, b"a1", b"a2")
    first = await rig.join(transport, ORDERED)
    running, waiting = await rig.take(first, 2)
    second = await rig.join(transport, ORDERED)
    await send(rig, transport, 1 - busy, b"c1")
    assert bodies(await rig.take(second, 1)) == [b"c1"]
    # The release of a2 is late, and a3 must not overtake it.
    await send(rig, transport, busy, b"a3", b"b1")
    assert bodies(await rig.take(first, 1)) == [b"b1"]
    assert waiting.recalled and not running.lost
    await first.release([waiting])
    await first.ack([running])
    await first.flush()
    assert [(d.body, d.count) for d in await rig.take(first, 2)] == [(b"a2", 1), (b"a3", 1)]


@on_kafka
async def test_a_new_worker_gets_a_partition_that_is_never_idle(rig):
    transport = await rig.declared(ORDERED)
    await send(rig, transport, 0, b"a1")
    await send(rig, transport, 1, b"b1")
    first = await rig.join(transport, ORDERED)
    stays, moves = sorted(await rig.take(first, 2), key=lambda d: d.partition)
    second = await rig.join(transport, ORDERED)
    await send(rig, transport, 1, b"c1")
    (later,) = await rig.take(first, 1)
    await first.ack([moves])
    await until(lambda: later.recalled)
    await send(rig, transport, 1, b"d1")
    await send(rig, transport, 0, b"e1")
    assert bodies(await rig.take(first, 1)) == [b"e1"]
    await first.ack([later])
    assert [(d.body, d.count) for d in await rig.take(second, 1)] == [(b"d1", 1)]
    assert not any(d.lost for d in (stays, moves, later))


@on_kafka
@pytest.mark.parametrize("ending", ["stops", "is expelled"])
async def test_a_worker_renews_and_commits_while_a_join_drags_on(rig, monkeypatch, ending):
    transport = await rig.declared(ORDERED)
    first, slow = [await rig.join(transport, ORDERED) for _ in range(2)]
    for partition in (0, 1):
        await send(rig, transport, partition, b"a1", b"b1")
    done, running = await rig.take(first, 2)
    await slow.release(await rig.take(slow, 2))
    go, narrow = asyncio.Event(), slow._assignment.narrow

    async def late(drain):
        await go.wait()
        return await narrow(drain)

    monkeypatch.setattr(slow._assignment, "narrow", late)
    first._member.rejoin()
    await until(lambda: first._member.joining)
    await first.ack([done])
    await first.flush()
    await first.extend([running])
    assert not running.lost
    if ending == "stops":
        await first.ack([running])
    else:
        await admin.evict(transport._cluster, first.names.consumers, first.client_id)
        await first.extend([running])
        assert running.lost
    await first.close()
    go.set()
    await send(rig, transport, running.partition, b"c1")
    got = []
    while b"c1" not in bodies(got):
        taken = await rig.take(slow, 1)
        await slow.ack(taken)
        got += [d for d in taken if d.partition == running.partition]
    assert bodies(got) == ([b"c1"] if ending == "stops" else [b"b1", b"c1"])


@on_kafka
async def test_beside_another_client_a_rebalance_waits_for_handlers_but_not_for_ever(rig):
    transport = await rig.declared(ORDERED, drain=3)
    first = await rig.join(transport, ORDERED)
    await rig.consumer(
        await rig.create(f"{rig.namespace}-other"),
        group_id=first.names.consumers,
        partition_assignment_strategy=(RangePartitionAssignor,),
        heartbeat_interval_ms=200,
    )
    await until(lambda: not first._assignor.honoured)
    await send(rig, transport, 0, b"quick")
    await send(rig, transport, 1, b"slow")
    quick, slow = sorted(await rig.take(first, 2), key=lambda d: d.partition)
    joining = asyncio.create_task(rig.join(transport, ORDERED))
    await until(lambda: quick.recalled and slow.recalled)
    await first.ack([quick])
    second = await joining
    await until(lambda: slow.lost)
    assert not quick.lost
    await send(rig, transport, 0, b"next")
    got = [*await rig.take(first, 1), *await rig.take(second, 1)]
    assert sorted((d.body, d.count) for d in got) == [(b"next", 1), (b"slow", 1)]


@on_kafka
async def test_a_long_job_runs_once_while_workers_come_and_go(rig):
    topic, events, finish = Topic("jobs", int, partitions=2), [], asyncio.Event()

    def worker():
        bus = rig.bus(options={"drain": 0})

        @bus.subscribe(topic, group="g")
        async def job(number: int) -> None:
            events.append("started")
            await finish.wait()
            events.append("finished")

        return bus

    bus = worker()
    async with bus.running():
        await bus.publish(topic, 1)
        await until(lambda: events)
        for _ in range(2):
            async with worker().running():
                pass
        finish.set()
        await until(lambda: "finished" in events)
    assert events == ["started", "finished"]


@on_kafka
async def test_a_static_member_restarts_without_a_rebalance(rig):
    one, two = [await rig.declared(ORDERED, instance_id=name) for name in ("one", "two")]
    stays, restarts = await rig.join(one, ORDERED), await rig.join(two, ORDERED)
    for partition in (0, 1):
        await send(rig, one, partition, b"a1")
    (running,), (unfinished,) = await rig.take(stays, 1), await rig.take(restarts, 1)
    await two.close()
    back = await rig.join(await rig.open(instance_id="two"), ORDERED)
    (again,) = await rig.take(back, 1)
    assert (again.partition, again.count) == (unfinished.partition, 1)
    assert back._member.generation == stays._member.generation == restarts._member.generation
    assert not running.recalled


@on_kafka
async def test_of_two_processes_with_one_instance_id_the_earlier_stays_out(rig):
    earlier, later = [await rig.declared(ORDERED, instance_id="same") for _ in range(2)]
    fenced, winner = await rig.join(earlier, ORDERED), await rig.join(later, ORDERED)
    with pytest.raises(ConfigError, match="same instance_id"):
        await rig.take(fenced, 1)
    await fenced.close()
    with pytest.raises(ConfigError, match="same instance_id"):
        await earlier.receiver(ORDERED, 8)
    await send(rig, later, 0, b"a1")
    assert bodies(await rig.take(winner, 1)) == [b"a1"]
