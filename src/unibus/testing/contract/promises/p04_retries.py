"""Promise 4: retries and delays are durable, private and never early. Some waits are free."""

import time
from datetime import UTC, datetime, timedelta
from typing import Any

from unibus import Breaker, DeadLetter, InvalidMessage, Message, Middleware, Retry, RetryLater
from unibus.testing.contract.checks import check, equal, raises, same_items
from unibus.testing.contract.harness import GROUP, Harness, failing, failing_if, hang, numbered
from unibus.testing.contract.registry import case


async def a_retry_is_seen_by_no_other_group_and_is_never_early(h: Harness) -> None:
    topic, bus = h.topic(), h.bus()
    flaky = h.subscribe(bus, topic, failing(3), retry=Retry(delay=0.15, factor=3, jitter=0.1))
    steady = h.subscribe(bus, topic, group="steady")
    await h.start(bus)
    await h.settle(topic, flaky, after=(ids := await h.send(topic, *numbered("m", 3))))
    await h.settle(topic, steady, "steady", after=ids)
    for id in ids:
        equal(steady.attempts(id), [1], "The attempts in the group that did not fail")
        equal(flaky.attempts(id), [1, 2, 3, 4], f"The attempts of {id!r}")
        flaky.check_backoff(id, 0.15, 0.45, 1.35)


async def long_backoffs_hold_up_no_other_message_and_no_short_backoff(h: Harness) -> None:
    fail = failing_if(lambda message: message.id.startswith("bad") or message.attempt == 1)
    retry = Retry(delay=1, factor=h.for_ever, max_delay=h.for_ever)
    topic = h.topic(partitions=1)
    _, history = await h.work(topic, fail, retry=retry, concurrency=1, prefetch=0)
    bad = await h.send(topic, *numbered("bad", 15), key="one key")
    await h.until(lambda: len(history.runs) >= 2 * len(bad), "the long backoffs to begin")
    await h.handled(history, good := await h.send(topic, *numbered("good", 3), key="one key"))
    same_items(history.ids, 2 * (bad + good), "The runs")


async def a_backoff_longer_than_the_lease_fires_once(h: Harness) -> None:
    topic, lease = await h.declared_topic(), h.short_lease(3)
    retry = Retry(delay=1.5 * lease, jitter=0)
    _, history = await h.work(topic, failing(1), retry=retry, lease=lease)
    await h.settle(topic, history, after=await h.send(topic, "m"))
    equal(history.attempts("m"), [1, 2], "The attempts")
    history.check_backoff("m", 1.5 * lease)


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


async def a_worker_that_joins_during_a_backoff_loses_no_retry(h: Harness) -> None:
    first, history = await h.work(topic := h.topic(), failing(1), retry=(retry := Retry(delay=2)))
    ids = await h.send(topic, *numbered("m", 8))
    await h.until(lambda: set(history.ids) == set(ids), "every message to fail once")
    await h.work(topic, failing(1), history=history, retry=retry)
    await first.stop()
    await h.handled(history, ids)
    for id in ids:
        equal(history.attempts(id)[-1], 2, f"The last attempt of {id!r}")


@case("persistent")
async def a_backoff_and_its_count_survive_the_death_of_every_worker(h: Harness) -> None:
    topic, history = await h.declared_topic(partitions=1), h.history()
    retry: dict[str, Any] = {"delay": 0.1, "factor": 40, "jitter": 0}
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


async def a_timeout_cancels_the_handler_and_costs_an_attempt(h: Harness) -> None:
    topic, history = await h.worked_topic(hang, timeout=0.2, retry=Retry(attempts=2, delay=0.05))
    await h.send(topic, "m")
    [entry] = await h.dead(topic, 1)
    runs = [(run.attempt, run.outcome) for run in history.runs]
    equal(runs, [(1, "cancelled"), (2, "cancelled")], "The runs")
    check(entry.error.startswith("HandlerTimeout"), f"The dead letter's error is {entry.error!r}.")


async def a_delayed_message_outlives_its_worker_and_is_never_early(h: Harness) -> None:
    worker, history = await h.work(topic := h.topic())
    with raises(InvalidMessage, "A delay of 367 days"):
        await h.client.publish(topic, b"", delay=timedelta(days=367))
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


async def an_expired_message_is_neither_handled_nor_dead_lettered(h: Harness) -> None:
    topic = await h.declared_topic()
    await h.client.publish(topic, b"", id="stale", ttl=0.05)
    expired = time.time() + 0.05
    await h.client.publish(topic, b"", id="fresh", ttl=h.for_ever)
    await h.until(lambda: time.time() > expired, "the ttl to pass")
    await h.consume_only(topic, ["fresh"])
    await h.none_dead(topic)


async def retry_later_spends_no_attempt(h: Harness) -> None:
    topic, waits = h.topic(), [0.05, 0.05]

    async def busy(message: Message[bytes]) -> None:
        if waits:
            raise RetryLater(waits.pop())

    _, history = await h.work(topic, busy, retry=Retry(attempts=1))
    await h.handled(history, await h.send(topic, "m"))
    equal(history.attempts("m"), [1, 1, 1], "The attempts")


async def rules_choose_what_is_retried_and_middleware_hears_of_the_rest(h: Harness) -> None:
    topic, heard = h.topic(), []
    errors = {"retried": OSError, "given-up": PermissionError, "other": ValueError}

    class Alert(Middleware):
        async def dead_letter(self, entry: DeadLetter) -> None:
            heard.append(entry)

    async def fail(message: Message[bytes]) -> None:
        raise errors[message.id]

    retry = Retry(on=OSError, give_up_on=PermissionError, delays=[0.05])
    await h.work(topic, fail, retry=retry, middleware=[Alert()])
    await h.send(topic, *errors)
    entries = await h.dead(topic, 3)
    attempts = {entry.id: entry.attempts for entry in entries}
    equal(attempts, {"retried": 2, "given-up": 1, "other": 1}, "The attempts")
    await h.until(lambda: len(heard) == 3, "the middleware to hear of each")
    same_items([e.entry_id for e in heard], [e.entry_id for e in entries], "What it heard of")


@case("ordering", name="an_open_breaker_keeps_the_order", ordered=True)
async def an_open_breaker_spends_no_attempts(h: Harness, ordered: bool = False) -> None:
    topic, down = h.topic(ordered=ordered), True
    charge = failing_if(lambda _: down, kind=ConnectionError)
    breaker, retry = Breaker(failures=2, probe=0.1), Retry(attempts=2, delay=0.05)
    worker, history = await h.work(topic, charge, breaker=breaker, retry=retry, concurrency=2)
    ids = await h.send(topic, *numbered("m", 6), key="k")
    await h.until(lambda: len(history.runs) >= 5, "some probes")
    health = await worker.bus.health()
    check(health.ok and "breaker" in health.warnings[f"{topic.name}/{GROUP}"], f"It has {health}.")
    down = False
    await h.handled(history, ids)
    if ordered:
        equal(list(dict.fromkeys(history.done)), ids, "The order")
    await h.none_dead(topic)
    check("breaker is" not in str((await worker.bus.health()).warnings), "The warning has stayed.")


async def messages_that_always_fail_do_not_keep_a_breaker_open(h: Harness) -> None:
    handle = failing_if(lambda message: message.id != "good")
    breaker = Breaker(failures=1, probe=0.3)
    topic, history = await h.worked_topic(handle, breaker=breaker, concurrency=1, prefetch=0)
    await h.send(topic, *numbered("bad", 4))
    await h.until(lambda: len(history.runs) >= 5, "a probe of each")
    await h.handled(history, await h.send(topic, "good"))


async def a_dead_tenant_opens_only_its_own_breaker(h: Harness) -> None:
    handle, breaker = failing_if(lambda m: m.key == "dead"), Breaker(failures=1, probe=60)
    topic, history = await h.worked_topic(handle, breaker=breaker, per=lambda m: m.key)
    await h.send(topic, *numbered("m", 40), key="dead")
    await h.handled(history, await h.send(topic, *numbered("n", 5), key="well"))
    equal({run.attempt for run in history.runs}, {1}, "The attempts")
