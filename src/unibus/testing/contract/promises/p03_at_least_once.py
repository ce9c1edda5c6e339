"""Promise 3: at least once."""

import threading

from unibus import Message, Retry
from unibus.testing.contract.checks import check, same_items
from unibus.testing.contract.harness import Harness, failing_if, hang, numbered
from unibus.testing.contract.registry import case


@case(3)
async def later_successes_do_not_acknowledge_an_unfinished_message(h: Harness) -> None:
    topic = h.topic(partitions=1)

    async def hold_the_first(message: Message[bytes]) -> None:
        if message.id == "first":
            await hang(message)

    worker, before = await h.work(topic, hold_the_first, grace=0.1)
    await h.send(topic, "first")
    await h.handled(before, await h.send(topic, *numbered("later", 5)))
    await h.until(lambda: before.running, "the first message to start")
    await worker.stop()
    await h.consume(topic, ["first"])


@case(3)
async def later_successes_do_not_acknowledge_a_failed_message(h: Harness) -> None:
    topic = h.topic(partitions=1)
    fail_the_first = failing_if(lambda message: message.id == "first")
    retry = Retry(attempts=1000, delay=1, factor=1)
    worker, before = await h.work(topic, fail_the_first, retry=retry)
    await h.send(topic, "first")
    await h.handled(before, await h.send(topic, *numbered("later", 5)))
    await worker.stop()
    await h.consume(topic, ["first"], retry=retry)


@case(3)
async def a_finished_message_does_not_come_back_after_a_restart(h: Harness) -> None:
    topic = h.topic()
    worker, before = await h.work(topic)
    await h.handled(before, await h.send(topic, *numbered("old", 12)))
    await worker.stop()
    ids = await h.send(topic, *numbered("new", 4))
    after = await h.consume(topic, ids)
    await h.settle(topic, after)
    same_items(after.ids, ids, "Messages after the restart")


@case(3)
async def a_handler_in_a_thread_is_retried_and_acknowledged_alike(h: Harness) -> None:
    topic, threads = h.topic(), set()

    def fail_once(message: Message[bytes]) -> None:
        threads.add(threading.current_thread())
        if message.attempt == 1:
            raise ValueError("boom")

    _, history = await h.work(topic, fail_once, retry=Retry(delay=0.05))
    await h.handled(history, ids := await h.send(topic, *numbered("m", 4)))
    await h.settle(topic, history)
    same_items(history.ids, ids * 2, "The runs")
    check(threading.current_thread() not in threads, "A plain handler ran on the event loop.")


@case(3, "persistent")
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
