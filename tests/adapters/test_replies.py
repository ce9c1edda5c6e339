"""A reply reaches its asker alone."""

import re
from collections import Counter

import pytest

from support.waiting import until
from unibus import Bus, Topic
from unibus._api.topic import reply_topic
from unibus._codec import wire
from unibus._engine.consume.copies import CopyWriter
from unibus._engine.consume.dispatcher import Dispatcher
from unibus._engine.steps.attempt import Reply
from unibus.testing import BusTest

KEY = "A" * 43 + "="


@pytest.fixture
def replies(monkeypatch):
    """How many replies the broker has delivered to each asker."""
    counts, admit = Counter(), Dispatcher.admit

    def counting(self, session, deliveries):
        if self.group.temporary:
            counts[self] += len(deliveries)
        admit(self, session, deliveries)

    monkeypatch.setattr(Dispatcher, "admit", counting)
    return counts


async def responder(rig, topic, **settings):
    bus = rig.bus(**settings)
    rig.delete_later(reply_topic("t").name)

    @bus.respond(topic)
    async def double(number: int) -> int:
        return 2 * number

    await rig.enter_async_context(bus.running())
    return bus


@pytest.mark.parametrize("encrypted", [False, True])
async def test_an_asker_receives_only_its_own_replies(rig, backend, replies, encrypted):
    topic, settings = Topic("t", int, encrypted=encrypted), {"encryption_keys": [KEY]}
    await responder(rig, topic, **settings)
    # On SQS a temporary queue needs provisioning.
    settings["provision"] = backend == "sqs"
    askers = [await rig.enter_async_context(rig.bus(**settings)) for _ in range(3)]
    for number in range(3):
        for bus in askers:
            assert await bus.request(topic, number) == 2 * number
    if backend == "kafka":  # It has no filters, so each reads all since its first request.
        await until(lambda: sorted(replies.values()) == [7, 8, 9])
    else:
        assert list(replies.values()) == [3, 3, 3]


async def test_a_reply_without_a_route_reaches_its_asker(rig, monkeypatch):
    """As a responder sends it that knows no routes, or for a token that names no asker."""
    monkeypatch.setattr("unibus._engine.consume.copies._ASKER", re.compile("never"))
    bus = await responder(rig, "t")
    assert await bus.request("t", 2) == 4


async def test_a_reply_to_an_asker_that_is_gone_is_dropped_quietly(rig, caplog, monkeypatch):
    reply = CopyWriter.reply

    async def twice(self, attempt, answer):
        await reply(self, attempt, Reply(f"asker-{wire.new_id()}.1", 0))
        await reply(self, attempt, answer)

    monkeypatch.setattr(CopyWriter, "reply", twice)
    bus = await responder(rig, "t")
    assert await bus.request("t", 2) == 4
    assert "Cannot reply" not in caplog.text


async def test_a_test_becomes_idle_after_two_buses_have_asked():
    first, second = Bus(), Bus()
    first.respond("t")(lambda number: number)
    async with BusTest(first, second) as test:
        assert [await bus.request("t", 1) for bus in (first, second, first)] == [1, 1, 1]
        await test.idle()
