"""Promise 3, for batches, requests and listeners, and its opposite by name."""

import asyncio
import contextlib

from unibus import Batch, Outgoing, Reject, RequestTimeout, ResponderError, Retry
from unibus.testing.contract.checks import check, equal, raises, same_items
from unibus.testing.contract.harness import GROUP, Harness, failing, hang, numbered
from unibus.testing.contract.registry import case


@case(3)
async def only_the_failed_items_of_a_batch_are_retried(h: Harness) -> None:
    topic, bus = h.topic(), h.bus()
    calls: list[list[tuple[int, int]]] = []

    @bus.subscribe(topic, group=GROUP, batch_size=5, batch_wait=0.5, retry=Retry(delay=0.05))
    async def handle(batch: Batch[int]) -> None:
        calls.append([(message.payload, message.attempt) for message in batch])
        for message in batch:
            if message.payload == 3 and message.attempt == 1:
                batch.fail(message, ValueError("boom"))
            if message.payload == 4:
                batch.fail(message, Reject("never"))

    await h.declare(topic)
    items = [Outgoing(number, id=str(number)) for number in range(12)]
    await h.client.publish_many(topic, [*items, Outgoing(b"not a number", id="malformed")])
    await h.start(bus)
    expected = [(number, 1) for number in range(12)] + [(3, 2)]
    await h.until(lambda: sum(map(len, calls)) >= len(expected), lambda: f"13 items: {calls}")
    same_items([entry.id for entry in await h.dead(topic, 2)], ["4", "malformed"], "The dead")
    await h.drained(topic)
    same_items([item for call in calls for item in call], expected, "The items handled")
    check(1 < max(map(len, calls)) <= 5, f"The batches had {list(map(len, calls))} items.")


@case(8)
async def a_batch_that_is_cancelled_goes_to_the_next_worker(h: Harness) -> None:
    topic, bus, started = h.topic(), h.bus(grace=0), asyncio.Event()

    @bus.subscribe(topic, group=GROUP, batch_size=3)
    async def handle(batch: Batch[bytes]) -> None:
        started.set()
        await hang(batch[0])

    worker = await h.start(bus)
    ids = await h.send(topic, *numbered("m", 4))
    await h.until(started.is_set, "a batch")
    await worker.stop()
    history = await h.consume(topic, ids)
    equal({run.attempt for run in history.runs}, {1}, "The attempts")


@case(3)
async def an_at_most_once_group_repeats_nothing(h: Harness) -> None:
    topic = h.topic()
    worker, history = await h.work(topic, hang, grace=0, delivery="at-most-once")
    await h.send(topic, "cancelled")
    await h.until(lambda: history.running, "the handler to start")
    await worker.stop()
    await h.work(topic, failing(), history=history, delivery="at-most-once")
    await h.send(topic, "failed")
    await h.until(lambda: history.of("failed"), "the next message")
    await h.settle(topic, history)
    equal(history.ids, ["cancelled", "failed"], "The runs")
    await h.none_dead(topic)


@case(3, "temporary_groups")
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


@case(3)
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
    history = await h.consume(topic, set(ids) - set(finished))
    await h.settle(topic, history)
    same_items([*finished, *history.ids], ids, "The messages")
    equal({run.attempt for run in history.runs}, {1}, "The attempts")
