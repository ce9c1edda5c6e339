"""Promise 4, for waits that a publisher asks for. Also expiry and priority."""

from __future__ import annotations

import time
from datetime import UTC, datetime, timedelta

from unibus import InvalidMessage, Outgoing, Unsupported
from unibus.testing.contract.checks import check, equal, raises
from unibus.testing.contract.harness import Harness, numbered
from unibus.testing.contract.registry import case


@case(4)
async def a_delayed_message_outlives_its_worker_and_is_never_early(h: Harness) -> None:
    topic = h.topic()
    worker, history = await h.work(topic)
    started = time.time()
    await h.client.publish(topic, b"", id="days", delay=timedelta(days=3))
    await h.client.publish(topic, b"", id="delay", delay=2.5)
    await h.client.publish(topic, b"", id="at", at=datetime.fromtimestamp(started + 1.5, UTC))
    await h.handled(history, await h.send(topic, "now"))
    await worker.stop()
    await h.work(topic, history=history)
    await h.handled(history, ["delay", "at"])
    for id, wait in (("delay", 2.5), ("at", 1.5)):
        waited = history.of(id)[0].started - started
        check(waited >= wait, f"{id!r} ran after {waited:.3f} s, not {wait} s.")
        equal(history.attempts(id), [1], f"The attempts of {id!r}")
    await h.counted(topic, ready=0, in_flight=0, delayed=1)
    equal(history.of("days"), [], "The runs of a message that is due in days")


@case(4)
async def a_delay_beyond_retention_is_refused(h: Harness) -> None:
    with raises(InvalidMessage, "A delay of eight days"):
        await h.client.publish(h.topic(), b"", delay=timedelta(days=8))


@case(4)
async def an_expired_message_is_neither_handled_nor_dead_lettered(h: Harness) -> None:
    topic = h.topic()
    await h.declare(topic)
    await h.client.publish(topic, b"", id="stale", ttl=0.05)
    expired = time.time() + 0.05
    await h.client.publish(topic, b"", id="fresh", ttl=h.for_ever)
    await h.until(lambda: time.time() > expired, "the ttl to pass")
    _, history = await h.work(topic)
    await h.handled(history, ["fresh"])
    await h.settle(topic, history)
    equal(history.ids, ["fresh"], "The messages handled")
    await h.none_dead(topic)


@case(6, "ordering")
async def delayed_and_prioritised_publishes_are_refused_on_an_ordered_topic(h: Harness) -> None:
    topic = h.topic(ordered=True)
    with raises(InvalidMessage, "A delay"):
        await h.client.publish(topic, b"", key="k", delay=5)
    with raises(InvalidMessage, "A priority"):
        await h.client.publish(topic, b"", key="k", priority=9)


@case(2, "priorities")
async def a_high_priority_overtakes_a_backlog(h: Harness) -> None:
    topic = h.topic()
    await h.declare(topic)
    backlog = await h.send(topic, *numbered("m", 30))
    await h.client.publish_many(topic, [Outgoing(b"", id="urgent", priority=9)])
    _, history = await h.work(topic, concurrency=1, prefetch=0)
    await h.handled(history, [*backlog, "urgent"])
    place = history.ids.index("urgent")
    check(place < 3, f"The urgent message ran after {place} others.")


@case(12, lacks="priorities")
async def a_priority_is_unsupported_unless_declared(h: Harness) -> None:
    with raises(Unsupported, "Publishing with a priority"):
        await h.client.publish(h.topic(), b"", priority=9)
