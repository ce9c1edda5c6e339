"""Promise 3: at least once, also for batches, requests and listeners. Its opposite by name."""

import asyncio
import contextlib
import threading

from unibus import Batch, Message, Outgoing, Reject, RequestTimeout, ResponderError, Retry
from unibus.testing.contract import harness
from unibus.testing.contract.checks import check, equal, raises, same_items
from unibus.testing.contract.harness import GROUP, Harness, failing_if, hanging_on, numbered
from unibus.testing.contract.registry import case


@case(name="later_successes_do_not_acknowledge_a_failed_message", fails=True)
async def later_successes_do_not_acknowledge_an_open_one(h: Harness, fails: bool = False) -> None:
    topic, retry = h.topic(partitions=1), Retry(attempts=1000, delay=1, factor=1)
    behaviour = failing_if(lambda message: message.id == "first") if fails else hanging_on("first")
    worker, before = await h.work(topic, behaviour, retry=retry, grace=None if fails else 0.1)
    await h.send(topic, "first")
    await h.handled(before, await h.send(topic, *numbered("later", 5)))
    await h.until(lambda: before.of("first"), "the first message to start")
    await worker.stop()
    await h.consume(topic, ["first"], retry=retry)


async def a_finished_message_does_not_come_back_after_a_restart(h: Harness) -> None:
    worker, before = await h.work(topic := h.topic())
    await h.handled(before, await h.send(topic, *numbered("old", 12)))
    await worker.stop()
    await h.consume_only(topic, await h.send(topic, *numbered("new", 4)))


async def a_handler_in_a_thread_is_retried_and_acknowledged_alike(h: Harness) -> None:
    topic, threads = h.topic(), set()

    def fail_once(message: Message[bytes]) -> None:
        threads.add(threading.current_thread())
        if message.attempt == 1:
            raise ValueError("boom")

    _, history = await h.work(topic, fail_once, retry=Retry(delay=0.05))
    await h.ran_only(topic, history, 2 * await h.send(topic, *numbered("m", 4)))
    check(threading.current_thread() not in threads, "A plain handler ran on the event loop.")


@case("persistent")
async def a_worker_killed_mid_handler_loses_nothing(h: Harness) -> None:
    topic, history = await h.declared_topic(partitions=1), h.history()
    held = await h.send(topic, *numbered("held", 2), headers={"wait": ""})
    victim = await h.spawn(topic, history, concurrency=3, lease=h.short_lease())
    await h.until(lambda: len(history.running) == 2, "two handlers to start")
    await h.handled(history, await h.send(topic, *numbered("quick", 3)))
    held += await h.send(topic, *numbered("held", 4, start=2), headers={"wait": ""})
    await h.until(lambda: len(history.running) == 3, "the worker to be full")
    await victim.kill()
    await h.consume(topic, held, lease=h.short_lease())
    await h.none_dead(topic)


async def only_the_failed_items_of_a_batch_are_retried(h: Harness) -> None:
    topic, bus = await h.declared_topic(), h.bus()
    calls: list[list[tuple[int, int]]] = []

    @bus.subscribe(topic, group=GROUP, batch_size=5, batch_wait=0.5, retry=Retry(delay=0.05))
    async def handle(batch: Batch[int]) -> None:
        calls.append([(message.payload, message.attempt) for message in batch])
        for message in batch:
            if message.payload == 3 and message.attempt == 1:
                batch.fail(message, ValueError("boom"))
            if message.payload == 4:
                batch.fail(message, Reject("never"))

    items = [Outgoing(number, id=str(number)) for number in range(12)]
    await h.client.publish_many(topic, [*items, Outgoing(b"not a number", id="malformed")])
    await h.start(bus)
    expected = [(number, 1) for number in range(12)] + [(3, 2)]
    await h.until(lambda: sum(map(len, calls)) >= len(expected), lambda: f"13 items: {calls}")
    same_items([entry.id for entry in await h.dead(topic, 2)], ["4", "malformed"], "The dead")
    await h.drained(topic)
    same_items([item for call in calls for item in call], expected, "The items handled")
    check(1 < max(map(len, calls)) <= 5, f"The batches had {list(map(len, calls))} items.")


async def an_at_most_once_group_repeats_nothing(h: Harness) -> None:
    worker, history = await h.work(
        topic := h.topic(), harness.hang, grace=0, delivery="at-most-once"
    )
    await h.send(topic, "cancelled")
    await h.until(lambda: history.running, "the handler to start")
    await worker.stop()
    await h.work(topic, harness.failing(), history=history, delivery="at-most-once")
    await h.send(topic, "failed")
    await h.until(lambda: history.of("failed"), "the next message")
    await h.settle(topic, history)
    equal(history.ids, ["cancelled", "failed"], "The runs")
    await h.none_dead(topic)


@case("temporary_groups")
async def a_request_gets_its_own_reply_or_its_responders_failure(h: Harness) -> None:
    topic, bus, release = h.topic(), h.bus(), asyncio.Event()

    @bus.respond(topic)
    async def invert(number: int) -> float:
        if number < 0:
            await release.wait()
        return 1 / number

    async def ask(payload: object, timeout: float = h.patience) -> float:
        return await caller.request(topic, payload, reply=float, timeout=timeout)

    await h.start(bus)
    async with h.bus() as caller:
        equal(await asyncio.gather(*map(ask, (1, 2, 4))), [1.0, 0.5, 0.25], "The replies")
        for payload, cause in ((0, "ZeroDivisionError"), ("text", "ValidationError")):
            with raises(ResponderError, f"Asking with {payload!r}") as caught:
                await ask(payload)
            check(cause in str(caught.error), f"The error does not name {cause}: {caught.error}")
        with raises(RequestTimeout, "A responder that is too slow"):
            await ask(-1, timeout=0.5)
        release.set()
        equal(await ask(5), 0.2, "The reply after a late one")
    await h.drained(topic, "responders")
    await h.none_dead(topic, "responders")


async def a_listener_finishes_what_it_has_read_and_hands_back_the_rest(h: Harness) -> None:
    topic = await h.declared_topic(partitions=1)
    ids = await h.send(topic, "a", "b", "c", "d")
    async with h.bus().listen(topic, GROUP) as messages:
        finished = [(await anext(messages)).id]
    with contextlib.suppress(LookupError):
        async with h.bus().listen(topic, GROUP) as messages:
            finished.append((await anext(messages)).id)
            await anext(messages)
            raise LookupError
    history = await h.consume_only(topic, list(set(ids) - set(finished)))
    same_items([*finished, *history.ids], ids, "The messages")
    equal({run.attempt for run in history.runs}, {1}, "The attempts")
