"""Slots that are taken and cancelled with a transaction."""

import time

import pytest

from support.waiting import until
from unibus import Bus, Topic, Unsupported
from unibus.driver import Clock
from unibus.outbox import Outbox

numbers = Topic("numbers", int, key=lambda number: "k", ordered=True)


async def handled(db, bus, outbox, seen):
    async with outbox.relaying():
        await until(lambda: db.count() == 0)
        await bus.publish(numbers, 0)
        async with bus.running():
            await until(lambda: seen and seen[-1].payload == 0)
    return [message.payload for message in seen[:-1]]


async def test_a_slot_follows_the_transactions_that_commit(db, bus, outbox, watch, monkeypatch):
    seen = watch(numbers)
    with db.begin() as session:
        with monkeypatch.context() as patch:
            patch.setattr(Clock, "now", lambda self: time.time() + 3600)
            outbox.add(session, numbers, 1, slot="moved")
        outbox.add(session, numbers, 2, slot="moved")
        outbox.add(session, numbers, 3, slot="gone")
        outbox.cancel(session, numbers, "gone")
        outbox.add(session, numbers, 4)
    with db.begin() as session:
        outbox.cancel(session, numbers, "moved")
        session.rollback()
    assert await handled(db, bus, outbox, seen) == [2, 4]


async def test_a_row_that_is_relayed_late_replaces_nothing_newer(db, bus, outbox, watch):
    seen = watch(numbers)
    with db.begin() as session:
        outbox.add(session, numbers, 1, slot="moved")
        outbox.add(session, numbers, 2, slot="gone")
        outbox.cancel(session, numbers, "back")
    async with bus:
        await bus.publish(numbers, 3, slot="moved")
        await bus.cancel(numbers, "gone")
        await bus.publish(numbers, 4, slot="back")
    assert await handled(db, bus, outbox, seen) == [3, 4]


def test_without_a_store_a_slot_is_refused_at_once(db):
    with db.begin() as session, pytest.raises(Unsupported, match="the setting store"):
        Outbox(Bus("nats://127.0.0.1:1"), db.engine).add(session, numbers, 1, slot="s")
