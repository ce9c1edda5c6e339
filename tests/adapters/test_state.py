"""The shared state, through the port of each adapter."""

import asyncio
import json
import logging
import uuid
from collections import Counter
from dataclasses import replace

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


@pytest.mark.backends("memory", "sqlite", "kafka", "nats", "sqs", "postgres")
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
    transport = await rig.declared(replace(GROUP, in_full=True), **settings.get("options", {}))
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


def beats(count):
    return {
        f"worker/{n:032x}": json.dumps({"host": uuid.uuid4().hex, "pid": n, "version": "1"})
        for n in range(count)
    }


@pytest.mark.backends("sqlite", "rabbitmq", "kafka", "nats")
async def test_a_worker_that_needs_no_heartbeats_pays_nothing_for_them(rig, backend, monkeypatch):
    cost, streams, reading = Counter(), set(), False
    create, feed = asyncio.StreamReader.__init__, asyncio.StreamReader.feed_data
    write = asyncio.StreamWriter.write

    def creating(stream, *args, **kwargs):
        create(stream, *args, **kwargs)
        streams.update([stream] * reading)

    def feeding(stream, data):
        cost["bytes"] += len(data) * (stream in streams)
        feed(stream, data)

    def writing(writer, data):
        cost["requests"] += writer._reader in streams
        write(writer, data)

    monkeypatch.setattr(asyncio.StreamReader, "__init__", creating)
    monkeypatch.setattr(asyncio.StreamReader, "feed_data", feeding)
    monkeypatch.setattr(asyncio.StreamWriter, "write", writing)
    monkeypatch.setattr(asyncio.StreamWriter, "writelines", lambda w, d: writing(w, b"".join(d)))
    others = (await rig.declared(GROUP.topic)).shared_state
    await others.declare()
    await others.exchange({"paused/t/g": "{}"})
    reading = True
    state = (await rig.open()).shared_state
    await state.exchange({"worker/own": "{}"})
    state.whole = False
    await state.exchange({})
    costs = []
    for size in (20, 200):
        cost.clear()
        await others.exchange({**beats(size), "zone/t/g": str(size)})

        async def hears(size=size):
            entries = await state.exchange({"worker/own": str(size)})
            cost["records"] = len(entries)
            return entries == {"paused/t/g": "{}", "zone/t/g": str(size)}

        await until(hears)
        costs.append(cost.copy())
    few, many = costs
    # Reading 180 more heartbeats would take over 18,000 bytes.
    assert many["bytes"] < few["bytes"] + 4000 and many["requests"] < few["requests"] + 40
    await others.exchange({"paused/t/g": None})
    state.whole = True

    async def hears_all():
        entries = await state.exchange({})
        return len(entries) == 202 and entries["worker/own"] == "200"

    await until(hears_all)


@pytest.mark.backends("sqs")
async def test_on_sqs_an_exchange_takes_as_many_requests_for_any_fleet(rig, backend, monkeypatch):
    state = (transport := await rig.declared(GROUP.topic)).shared_state
    await state.declare()
    request, asked, costs = transport._aws.request, [], []
    monkeypatch.setattr(
        transport._aws, "request", lambda *a, **k: asked.append(a) or request(*a, **k)
    )
    for size in (20, 200):
        await exchange(state, beats(size))
        asked.clear()
        await state.exchange({"worker/own": "{}"})
        costs.append(len(asked))
    assert costs == [3, 3]


@pytest.mark.backends("kafka", "nats")
async def test_a_state_with_no_place_apart_for_heartbeats_works_as_it_is(rig, backend, monkeypatch):
    maker = (await rig.declared(GROUP.topic)).shared_state
    if backend == "kafka":
        ((name, (_, settings)),) = maker._topology.wanted.state().items()
        monkeypatch.setattr(maker._topology.wanted, "state", lambda: {name: (1, settings)})
    else:
        stream = maker._stream
        monkeypatch.setattr(maker, "_stream", stream | {"subjects": stream["subjects"][:1]})
    await maker.declare()
    state = (await rig.open()).shared_state
    await state.declare()
    await maker.exchange({"paused/t/g": "{}", "worker/a": "1", "worker/b": "1"})
    state.whole = False
    assert "paused/t/g" in await state.exchange({"worker/a": "2", "worker/b": None})
    assert await maker.exchange({}) == {"paused/t/g": "{}", "worker/a": "2"}
