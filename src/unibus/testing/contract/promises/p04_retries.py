"""Promise 4: retries are durable and private."""

from __future__ import annotations

from typing import Any

from unibus import Message, Retry
from unibus.testing.contract.checks import check, equal, same_items
from unibus.testing.contract.harness import Harness, failing, hang, numbered
from unibus.testing.contract.registry import case


@case(4)
async def a_retry_is_never_early(h: Harness) -> None:
    topic = h.topic()
    _, history = await h.work(topic, failing(3), retry=Retry(delay=0.15, factor=3, jitter=0.1))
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
    await h.handled(steady, ["m"])
    await h.settle(topic, steady, "steady")
    equal(steady.attempts("m"), [1], "The attempts in the group that did not fail")


@case(4)
async def waiting_retries_hold_up_no_other_message(h: Harness) -> None:
    topic = h.topic(partitions=1)

    async def fail_some(message: Message[bytes]) -> None:
        if message.id.startswith("bad"):
            raise ValueError("boom")

    retry = Retry(delay=h.for_ever, max_delay=h.for_ever)
    _, history = await h.work(topic, fail_some, retry=retry, concurrency=1, prefetch=0)
    bad = await h.send(topic, *numbered("bad", 15), key="one key")
    await h.until(lambda: set(history.ids) == set(bad), "every failing message to be tried")
    await h.handled(history, good := await h.send(topic, *numbered("good", 3), key="one key"))
    same_items(history.ids, bad + good, "The runs")


@case(4)
async def a_short_backoff_does_not_wait_behind_a_long_one(h: Harness) -> None:
    topic = h.topic(partitions=1)

    async def fail(message: Message[bytes]) -> None:
        if message.id == "long" or message.attempt == 1:
            raise ValueError("boom")

    retry = Retry(delay=1, factor=h.for_ever, max_delay=h.for_ever)
    _, history = await h.work(topic, fail, retry=retry, concurrency=1, prefetch=0)
    await h.send(topic, "long")
    await h.until(lambda: history.attempts("long") == [1, 2], "the long backoff to begin")
    await h.handled(history, await h.send(topic, "short"))
    equal(history.attempts("long"), [1, 2], "The attempts of the message with the long backoff")


@case(4)
async def a_backoff_longer_than_the_lease_fires_once(h: Harness) -> None:
    topic = h.topic()
    await h.declare(topic)
    lease = h.short_lease(3)
    retry = Retry(delay=1.5 * lease, jitter=0)
    _, history = await h.work(topic, failing(1), retry=retry, lease=lease)
    await h.handled(history, await h.send(topic, "m"))
    await h.settle(topic, history)
    equal(history.attempts("m"), [1, 2], "The attempts")
    history.check_backoff("m", 1.5 * lease)


@case(4)
async def attempts_add_up_over_workers_that_come_and_go(h: Harness) -> None:
    topic, history = h.topic(), h.history()
    await h.declare(topic)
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
    victim = await h.spawn(
        topic, history, retry=retry, lease=h.short_lease(), concurrency=1, prefetch=0
    )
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
    topic = h.topic()
    _, history = await h.work(topic, hang, timeout=0.2, retry=Retry(attempts=2, delay=0.05))
    await h.send(topic, "m")
    [entry] = await h.dead(topic, 1)
    runs = [(run.attempt, run.outcome) for run in history.runs]
    equal(runs, [(1, "cancelled"), (2, "cancelled")], "The runs")
    check(entry.error.startswith("HandlerTimeout"), f"The dead letter's error is {entry.error!r}.")
