"""Promise 4: waiting without spending attempts, and choosing what is retried."""

from unibus import Breaker, DeadLetter, Message, Middleware, Retry, RetryLater
from unibus.testing.contract.checks import check, equal, same_items
from unibus.testing.contract.harness import GROUP, Harness, failing_if, numbered
from unibus.testing.contract.registry import case


@case(4)
async def retry_later_spends_no_attempt(h: Harness) -> None:
    topic, waits = h.topic(), [0.05, 0.05]

    async def busy(message: Message[bytes]) -> None:
        if waits:
            raise RetryLater(waits.pop())

    _, history = await h.work(topic, busy, retry=Retry(attempts=1))
    await h.send(topic, "m")
    await h.handled(history, ["m"])
    equal(history.attempts("m"), [1, 1, 1], "The attempts")


@case(4)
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


async def _outage(h: Harness, *, ordered: bool) -> None:
    topic, down = h.topic(ordered=ordered), True

    async def charge(message: Message[bytes]) -> None:
        if down:
            raise ConnectionError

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


@case(4)
async def an_open_breaker_spends_no_attempts(h: Harness) -> None:
    await _outage(h, ordered=False)


@case(4, "ordering")
async def an_open_breaker_keeps_the_order(h: Harness) -> None:
    await _outage(h, ordered=True)


@case(4)
async def messages_that_always_fail_do_not_keep_a_breaker_open(h: Harness) -> None:
    handle = failing_if(lambda message: message.id != "good")
    breaker = Breaker(failures=1, probe=0.3)
    topic, history = await h.worked_topic(handle, breaker=breaker, concurrency=1, prefetch=0)
    await h.send(topic, *numbered("bad", 4))
    await h.until(lambda: len(history.runs) >= 5, "a probe of each")
    await h.send(topic, "good")
    await h.handled(history, ["good"])


@case(4)
async def a_dead_tenant_opens_only_its_own_breaker(h: Harness) -> None:
    handle, breaker = failing_if(lambda m: m.key == "dead"), Breaker(failures=1, probe=60)
    topic, history = await h.worked_topic(handle, breaker=breaker, per=lambda m: m.key)
    await h.send(topic, *numbered("m", 40), key="dead")
    await h.handled(history, await h.send(topic, *numbered("n", 5), key="well"))
    equal({run.attempt for run in history.runs}, {1}, "The attempts")
