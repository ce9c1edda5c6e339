"""Promise 4: retries and delays are durable, private and never early. Also expiry and priority."""

import time
from datetime import UTC, datetime, timedelta
from typing import Any

from unibus import InvalidMessage, Outgoing, Retry, Unsupported
from unibus.testing.contract.checks import check, equal, raises, same_items
from unibus.testing.contract.harness import Harness, failing, failing_if, hang, numbered
from unibus.testing.contract.registry import case


@case(4)
async def a_retry_is_never_early(h: Harness) -> None:
    topic, history = await h.worked_topic(failing(3), retry=Retry(delay=0.15, factor=3, jitter=0.1))
    await h.handled(history, ids := await h.send(topic, *numbered("m", 3)))
    await h.settle(topic, history)
    for id in ids:
        equal(history.attempts(id), [1, 2, 3, 4], f"The attempts of {id!r}")
        history.check_backoff(id, 0.15, 0.45, 1.35)


@case(4)
async def a_retry_is_seen_by_no_other_group(h: Harness) -> None:
    topic, bus = h.topic(), h.bus()
    flaky = h.subscribe(bus, topic, failing(2), group="flaky", retry=Retry(delay=0.3))
    steady = h.subscribe(bus, topic, group="steady")
    await h.start(bus)
    await h.handled(flaky, await h.send(topic, "m"))
    await h.settle(topic, steady, "steady", after=["m"])
    equal(steady.attempts("m"), [1], "The attempts in the group that did not fail")


@case(4)
async def waiting_retries_hold_up_no_other_message(h: Harness) -> None:
    topic = h.topic(partitions=1)
    fail_some = failing_if(lambda message: message.id.startswith("bad"))
    retry = Retry(delay=h.for_ever, max_delay=h.for_ever)
    _, history = await h.work(topic, fail_some, retry=retry, concurrency=1, prefetch=0)
    bad = await h.send(topic, *numbered("bad", 15), key="one key")
    await h.until(lambda: set(history.ids) == set(bad), "every failing message to be tried")
    await h.handled(history, good := await h.send(topic, *numbered("good", 3), key="one key"))
    same_items(history.ids, bad + good, "The runs")


@case(4)
async def a_short_backoff_does_not_wait_behind_a_long_one(h: Harness) -> None:
    topic = h.topic(partitions=1)
    fail = failing_if(lambda message: message.id == "long" or message.attempt == 1)
    retry = Retry(delay=1, factor=h.for_ever, max_delay=h.for_ever)
    _, history = await h.work(topic, fail, retry=retry, concurrency=1, prefetch=0)
    await h.send(topic, "long")
    await h.until(lambda: history.attempts("long") == [1, 2], "the long backoff to begin")
    await h.handled(history, await h.send(topic, "short"))
    equal(history.attempts("long"), [1, 2], "The attempts of the message with the long backoff")


@case(4)
async def a_backoff_longer_than_the_lease_fires_once(h: Harness) -> None:
    topic = await h.declared_topic()
    lease = h.short_lease(3)
    retry = Retry(delay=1.5 * lease, jitter=0)
    _, history = await h.work(topic, failing(1), retry=retry, lease=lease)
    await h.settle(topic, history, after=await h.send(topic, "m"))
    equal(history.attempts("m"), [1, 2], "The attempts")
    history.check_backoff("m", 1.5 * lease)


@case(4)
async def attempts_add_up_over_workers_that_come_and_go(h: Harness) -> None:
    topic, history = await h.declared_topic(), h.history()
    await h.send(topic, "m")
    for attempt in 1, 2, 3:
        retry = Retry(attempts=3, delay=1, factor=1)
        worker, _ = await h.work(topic, failing(), history=history, retry=retry)
        await h.until(lambda n=attempt: len(history.runs) >= n, f"attempt {attempt}")  # type: ignore[misc]
        await worker.stop()
    [entry] = await h.dead(topic, 1)
    equal((history.attempts("m"), entry.attempts), ([1, 2, 3], 3), "The attempts")
    history.check_backoff("m", 1, 1)


@case(4)
async def a_worker_that_joins_during_a_backoff_loses_no_retry(h: Harness) -> None:
    topic, history, retry = h.topic(), h.history(), Retry(delay=2)
    first, _ = await h.work(topic, failing(1), history=history, retry=retry)
    ids = await h.send(topic, *numbered("m", 8))
    await h.until(lambda: set(history.ids) == set(ids), "every message to fail once")
    await h.work(topic, failing(1), history=history, retry=retry)
    await first.stop()
    await h.handled(history, ids)
    for id in ids:
        equal(history.attempts(id)[-1], 2, f"The last attempt of {id!r}")


@case(4, "persistent")
async def a_backoff_and_its_count_survive_the_death_of_every_worker(h: Harness) -> None:
    topic, history = h.topic(partitions=1), h.history()
    retry: dict[str, Any] = {"delay": 0.1, "factor": 40, "jitter": 0}
    await h.declare(topic)
    await h.send(topic, "m", headers={"fail": "2"})
    lease = h.short_lease()
    victim = await h.spawn(topic, history, retry=retry, lease=lease, concurrency=1, prefetch=0)
    await h.until(lambda: 2 in history.attempts("m"), "the second attempt")
    # The only slot comes free once the copy for the third attempt is confirmed.
    await h.handled(history, await h.send(topic, "next"))
    await h.counted(topic, ready=0, in_flight=0)
    await victim.kill()
    await h.work(topic, failing(2), history=history, retry=Retry(**retry), lease=h.short_lease())
    await h.handled(history, ["m"])
    attempts = history.attempts("m")
    equal((attempts.count(1), attempts[-1]), (1, 3), "First attempts, and the last attempt")
    gap = history.of("m")[attempts.index(3)].started - history.of("m")[1].ended
    check(gap >= 4 - 0.002, f"The third attempt came after {gap:.3f} s, not 4 s.")


@case(4)
async def a_timeout_cancels_the_handler_and_costs_an_attempt(h: Harness) -> None:
    topic, history = await h.worked_topic(hang, timeout=0.2, retry=Retry(attempts=2, delay=0.05))
    await h.send(topic, "m")
    [entry] = await h.dead(topic, 1)
    runs = [(run.attempt, run.outcome) for run in history.runs]
    equal(runs, [(1, "cancelled"), (2, "cancelled")], "The runs")
    check(entry.error.startswith("HandlerTimeout"), f"The dead letter's error is {entry.error!r}.")


@case(4)
async def a_delayed_message_outlives_its_worker_and_is_never_early(h: Harness) -> None:
    topic = h.topic()
    worker, history = await h.work(topic)
    started = time.time()
    await h.client.publish(topic, b"", id="days", delay=timedelta(days=366))
    await h.client.publish(topic, b"", id="delay", delay=2.5)
    await h.client.publish(topic, b"", id="at", at=datetime.fromtimestamp(started + 1.5, UTC))
    await h.handled(history, await h.send(topic, "now"))
    await worker.stop()
    await h.consume(topic, ["delay", "at"], history=history)
    for id, wait in (("delay", 2.5), ("at", 1.5)):
        waited = history.of(id)[0].started - started
        check(waited >= wait, f"{id!r} ran after {waited:.3f} s, not {wait} s.")
        equal(history.attempts(id), [1], f"The attempts of {id!r}")
    await h.counted(topic, ready=0, in_flight=0, delayed=1)
    equal(history.of("days"), [], "The runs of a message that is due in days")


@case(4)
async def a_delay_beyond_a_year_is_refused(h: Harness) -> None:
    with raises(InvalidMessage, "A delay of 367 days"):
        await h.client.publish(h.topic(), b"", delay=timedelta(days=367))


@case(4)
async def an_expired_message_is_neither_handled_nor_dead_lettered(h: Harness) -> None:
    topic = await h.declared_topic()
    await h.client.publish(topic, b"", id="stale", ttl=0.05)
    expired = time.time() + 0.05
    await h.client.publish(topic, b"", id="fresh", ttl=h.for_ever)
    await h.until(lambda: time.time() > expired, "the ttl to pass")
    history = await h.consume(topic, ["fresh"])
    await h.settle(topic, history)
    equal(history.ids, ["fresh"], "The messages handled")
    await h.none_dead(topic)


@case(6, "ordering")
async def a_priority_is_refused_on_an_ordered_topic(h: Harness) -> None:
    topic = h.topic(ordered=True)
    with raises(InvalidMessage, "A priority"):
        await h.client.publish(topic, b"", key="k", priority=9)


@case(2, "priorities")
async def a_high_priority_overtakes_a_backlog(h: Harness) -> None:
    topic = await h.declared_topic()
    backlog = await h.send(topic, *numbered("m", 30))
    await h.client.publish_many(topic, [Outgoing(b"", id="urgent", priority=9)])
    history = await h.consume(topic, [*backlog, "urgent"], concurrency=1, prefetch=0)
    place = history.ids.index("urgent")
    check(place < 3, f"The urgent message ran after {place} others.")


@case(12, lacks="priorities")
async def a_priority_is_unsupported_unless_declared(h: Harness) -> None:
    with raises(Unsupported, "Publishing with a priority"):
        await h.client.publish(h.topic(), b"", priority=9)
