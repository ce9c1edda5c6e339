"""What is particular to SQS about keys that are set aside."""

import asyncio
import math
import secrets
from collections import Counter
from dataclasses import replace

import pytest

from adapters.test_keys_in_place import GROUP, TOPIC, drain, held, publish
from support.waiting import until
from unibus import Message, Retry, Topic
from unibus._engine.consume import aside
from unibus.aws import EventReceiver
from unibus.driver import Busy, PublishRefused, Unsupported
from unibus.driver.invocation import Record
from unibus_sqs import document, limits, notes, wire

pytestmark = pytest.mark.backends("sqs")


async def notes_queue(transport):
    return await transport._lookup.queue(transport._lookup.names_of(GROUP).notes)


async def test_a_message_that_comes_back_early_is_hidden_again_and_can_still_be_shown(
    rig, monkeypatch
):
    monkeypatch.setattr(notes, "_MAX_HIDE", 1)
    transport, receiver = await held(rig)
    monkeypatch.undo()
    waiting = asyncio.create_task(drain(receiver, 3))

    async def hidden_again():
        (note,) = (await (await transport._notes_of(GROUP)).listed()).values()
        return note.receives == 2

    await until(hidden_again)
    stats = await transport.stats(GROUP)
    assert (stats.in_flight, stats.delayed, stats.keys_aside) == (0, 3, 1)
    assert await transport.amend(GROUP, *await transport.keys_aside(GROUP), "go", 0)
    assert await waiting == [("a1", "go"), ("a2", ""), ("a3", "")]


async def test_a_wait_ends_before_the_message_would_expire(rig, monkeypatch):
    sent_long_ago = lambda *args, on=notes._on: (n := on(*args))._replace(sent=n.sent - 46)  # noqa: E731
    monkeypatch.setattr(notes, "_on", sent_long_ago)
    _, receiver = await held(rig, replace(GROUP, topic=replace(TOPIC, retention=60)))
    assert await drain(receiver, 3) == [("a1", "why"), ("a2", ""), ("a3", "")]


async def test_keys_that_keep_coming_back_leave_polls_for_newer_messages(rig, monkeypatch):
    async def slow_read(self, read=notes.Notes._read):
        await asyncio.sleep(0.4)
        return await read(self)

    monkeypatch.setattr(notes.Notes, "_read", slow_read)
    monkeypatch.setattr(aside, "_SHORT", 0)
    bus, runs, topic = rig.bus(), Counter(), Topic("t", ordered=True, key=str)
    retry = Retry(attempts=1000, delay=0.1, factor=1)
    rig.delete_later("t")

    @bus.subscribe(topic, group="g", retry=retry, concurrency=1, prefetch=1)
    async def handle(message: Message[bytes]):
        runs[message.key] += 1
        if message.key != "healthy":
            raise ValueError("down")

    async with bus.running():
        for key in range(12):
            await bus.publish(topic, b"x", key=str(key))
        await until(lambda: runs["0"] > 2)
        await bus.publish(topic, b"x", key="healthy")
        await until(lambda: runs["healthy"])


async def test_the_first_key_aside_raises_the_retention(rig):
    transport, _ = await held(rig)
    found = await (await transport._lookup.queue(GROUP)).attributes("MessageRetentionPeriod")
    assert int(found["MessageRetentionPeriod"]) == limits.MAX_RETENTION


async def test_a_note_that_does_not_fit_is_refused_alone_and_the_others_share_writes(
    rig, monkeypatch
):
    transport, saves = await rig.declared(GROUP), Counter()
    await publish(rig, transport, *"abcdef")
    receiver = await rig.join(transport, GROUP)
    first, *others = await rig.take(receiver, 6)
    huge, save = secrets.token_urlsafe(limits.QUEUE_BYTES), document.Document.save
    monkeypatch.setattr(document.Document, "save", lambda *a: saves.update("n") or save(*a))
    await asyncio.gather(*(receiver.set_aside([d], "small", math.inf) for d in others[1:]))
    assert saves["n"] <= 2
    calls = receiver.set_aside([first], huge, 0), receiver.set_aside(others[:1], "small", math.inf)
    refused, stored = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(refused, PublishRefused) and stored is None
    await receiver.extend([first])
    await receiver.ack([first])
    assert not first.lost
    with pytest.raises(PublishRefused):
        await transport.amend(GROUP, (await transport.keys_aside(GROUP))[0], huge, math.inf)
    assert [key.note for key in await transport.keys_aside(GROUP)] == ["small"] * 5


async def test_notes_that_cannot_be_read_are_not_taken_for_none(rig, monkeypatch):
    transport, receiver = await held(rig, until=0)
    monkeypatch.setattr(notes, "PATIENCE", 0)
    monkeypatch.setattr(document, "_WAIT_SECONDS", 0)
    monkeypatch.setattr(document, "_HIDE_SECONDS", 60)
    await document.read(await notes_queue(transport), lock=True)
    with pytest.raises(Busy):
        await drain(receiver, 1)


async def test_a_note_whose_worker_died_after_deleting_the_message_is_not_listed(rig, monkeypatch):
    transport, receiver = await held(rig, until=0)
    monkeypatch.setattr(notes.Notes, "forget", lambda *_: asyncio.sleep(0))
    await drain(receiver, 3)
    assert await transport.keys_aside(GROUP) == []


@pytest.mark.parametrize("lacking", ["groups by key", "the queue of notes"])
async def test_a_key_that_cannot_go_aside_is_still_held(rig, lacking):
    by_key = lacking != "groups by key"
    transport = await rig.declared(GROUP, message_group="key" if by_key else "partition")
    if by_key:
        await (await notes_queue(transport)).call("delete_queue")
    await publish(rig, transport, "a1")
    out = await rig.take(receiver := await rig.join(transport, GROUP), 1)
    with pytest.raises(Unsupported):
        await receiver.set_aside(out, "why", math.inf)
    await receiver.release(out)
    assert await drain(receiver, 1) == [("a1", "")]


async def test_an_invocation_sets_a_key_aside_and_a_later_one_gets_its_note(rig, monkeypatch):
    transport = await rig.declared(GROUP)
    queue = await transport._lookup.queue(GROUP)

    async def invoke():
        messages = await asyncio.to_thread(queue.poll, 10, 10, 30)
        deliveries = [wire.decode(message, TOPIC) for message in messages]
        for delivery, message in zip(deliveries, messages, strict=True):
            delivery.handle = message
        fed = EventReceiver(transport, [Record(GROUP, d, "a") for d in deliveries], 5)
        await fed.admit()
        return fed

    await publish(rig, transport, "a1", "a2", "a3")
    await drain(fed := await invoke(), 1)
    monkeypatch.setattr(notes, "_MAX_HIDE", 1)
    await fed.set_aside(await fed.receive(10), "why", math.inf)
    monkeypatch.undo()
    for each in (fed, await invoke()):
        assert not each.busy and [d.body for d in each.unfinished] == [b"a2", b"a3"]
    assert await transport.amend(GROUP, *await transport.keys_aside(GROUP), "go", 0)
    assert await drain(await invoke(), 2) == [("a2", "go"), ("a3", "")]
    assert await transport.keys_aside(GROUP) == []
