"""The shared state, through the port of each adapter."""

import asyncio
import logging

import pytest

from support.waiting import until
from unibus.driver import Busy, GroupSpec, NotFound, TopicSpec, Unsupported
from unibus_rabbitmq.state import _Follower

GROUP = GroupSpec(TopicSpec("shop.orders"), "billing")


async def exchange(state, changes):
    """As the core does, it tries again while another writer has its turn."""
    while True:
        try:
            return await state.exchange(changes)
        except Busy:
            await asyncio.sleep(0.05)


async def test_writers_that_race_keep_each_others_keys(rig, backend):
    states = [(await rig.declared(GROUP.topic)).shared_state for _ in range(3)]
    await asyncio.gather(*(state.declare() for state in states))

    async def write(number, state):
        for round in range(3):
            await exchange(state, {f"worker/{number}": str(round), f"group/a.b/{number}": "é"})
        await exchange(state, {f"group/a.b/{number}": None if number else "kept"})

    await asyncio.gather(*(write(*each) for each in enumerate(states)))
    expected = {"worker/0": "2", "worker/1": "2", "worker/2": "2", "group/a.b/0": "kept"}
    for state in (*states, (await rig.open()).shared_state):

        async def agrees(state=state):
            return await exchange(state, {}) == expected

        await until(agrees)


@pytest.mark.backends("rabbitmq", "kafka", "nats", "sqs")
async def test_a_reader_follows_a_state_that_is_deleted_and_made_again(rig, backend):
    reader, writer = [(await rig.declared(GROUP.topic)).shared_state for _ in range(2)]
    with pytest.raises(NotFound):
        await reader.exchange({})
    await writer.declare()
    await writer.exchange({"paused/t/old": "{}"})
    assert await reader.exchange({}) == {"paused/t/old": "{}"}
    await writer.delete()
    with pytest.raises(NotFound):
        await writer.exchange({"paused/t/lost": "{}"})
    await writer.declare()
    await writer.exchange({"paused/t/new": "{}"})

    async def follows():
        return await exchange(reader, {}) == {"paused/t/new": "{}"}

    await until(follows)


@pytest.mark.backends("rabbitmq")
async def test_a_state_that_is_deleted_during_a_read_is_not_found(rig, backend, monkeypatch):
    reader, other = [(await rig.declared(GROUP.topic)).shared_state for _ in range(2)]
    await other.declare()
    await reader.exchange({})
    catch_up, both = _Follower.catch_up, asyncio.Barrier(2)

    async def overtaken(follower):
        if await both.wait() == 0:
            await other.delete()
        await until(lambda: not follower._channel.consumers)
        await catch_up(follower)

    monkeypatch.setattr(_Follower, "catch_up", overtaken)
    with pytest.raises(NotFound):
        await reader.exchange({})


@pytest.mark.backends("rabbitmq")
async def test_whoever_deletes_the_state_need_not_hear_of_it(rig, backend, monkeypatch):
    """RabbitMQ may confirm a deletion before it cancels the consumers."""

    async def unheard(channel, frame):
        pass

    state = (await rig.declared(GROUP.topic)).shared_state
    await state.declare()
    await state.exchange({"paused/t/g": "{}"})
    monkeypatch.setattr("aiormq.Channel._on_cancel_frame", unheard)
    await state.delete()
    with pytest.raises(NotFound):
        await state.exchange({})


@pytest.mark.backends("memory", "sqlite", "kafka", "nats", "sqs")
async def test_a_group_that_has_no_entry_is_listed_by_the_broker(rig, backend):
    await rig.declared(group := GroupSpec(TopicSpec("a.b"), "billing"))
    async with rig.bus() as bus:
        assert [(info.topic, info.group) for info in await bus.groups()] == [("a.b", group.name)]


@pytest.mark.backends("rabbitmq", "kafka", "nats", "sqs")
async def test_deleting_the_last_topic_leaves_no_state(rig, backend):
    bus = rig.bus()
    rig.delete_later("orders")
    bus.subscribe("orders", group="billing")(print)
    async with bus:
        async with bus.running():
            await bus.pause("orders", "billing")
        await bus.delete_topic("orders")
    with pytest.raises(NotFound):
        await (await rig.open()).shared_state.exchange({})


@pytest.mark.backends("sqlite", "rabbitmq", "kafka", "nats", "sqs")
@pytest.mark.parametrize("why", ["not declared", "options"])
async def test_a_deployment_without_the_state_runs_quietly(rig, backend, caplog, why):
    options = {"rabbitmq": {"streams": False}, "kafka": {"restricted": True}}.get(backend)
    settings = {"options": options} if options and why == "options" else {"provision": False}
    transport = await rig.declared(GROUP, **settings.get("options", {}))
    bus, seen = rig.bus(**settings), []
    bus.subscribe(GROUP.topic.name, group=GROUP.name)(lambda body: seen.append(body))
    async with bus.running():
        await bus.publish(GROUP.topic.name, 1)
        await until(lambda: seen)
        assert not (await bus.health()).warnings
        with pytest.raises(Unsupported, match="shared state") as refusal:
            await bus.pause(GROUP.topic.name, GROUP.name)
    assert all(resource.name in str(refusal.value) for resource in transport.shared_state.plan())
    assert [r for r in caplog.records if r.name == "unibus" and r.levelno > logging.INFO] == []


async def test_a_reader_hears_what_was_written_while_it_was_disconnected(rig, backend):
    reader, writer = [await rig.declared(GROUP.topic) for _ in range(2)]
    await writer.shared_state.declare()
    await exchange(reader.shared_state, {"paused/t/g": "{}"})
    await reader.close()
    await exchange(writer.shared_state, {"paused/t/g": None, "group/t/g": "{}"})
    await reader.open()
    assert await exchange(reader.shared_state, {}) == {"group/t/g": "{}"}
