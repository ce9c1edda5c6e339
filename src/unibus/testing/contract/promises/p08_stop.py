"""Promise 8: stop is clean."""

import asyncio
import signal
import threading
from typing import Any

from unibus import Batch, Message, NotOpen, Retry
from unibus.testing.contract.checks import check, equal, raises, same_items, show
from unibus.testing.contract.harness import GROUP, Harness, hang, held_by, numbered
from unibus.testing.contract.registry import case


async def stop_finishes_what_runs_and_hands_back_the_rest_at_once(h: Harness) -> None:
    topic, gate = await h.declared_topic(partitions=1), asyncio.Event()
    ids = await h.send(topic, *numbered("m", 8))
    worker, before = await h.work(topic, held_by(gate), concurrency=2, prefetch=4, lease=h.for_ever)
    await h.until(lambda: len(before.running) == 2, "two handlers to start")
    running = before.running
    worker.stopping.set()
    await asyncio.sleep(0.3)  # Its chance to cancel the handlers, which it must not take.
    check(not worker.task.done(), "The worker stopped while its handlers were running.")
    gate.set()
    await worker.stop()
    same_items(before.done, running, "Messages finished during the stop")
    after = await h.consume_only(topic, list(set(ids) - set(running)))
    equal({run.attempt for run in after.runs}, {1}, "The attempts on the next worker")


async def a_cancelled_handler_spends_no_attempt_however_often(h: Harness) -> None:
    topic, history = await h.declared_topic(), h.history()
    options: dict[str, Any] = {"retry": Retry(attempts=1), "max_crashes": 2, "lease": h.for_ever}
    await h.send(topic, "m")
    for _ in range(3):
        worker, _ = await h.work(topic, hang, history=history, grace=0.1, **options)
        await h.until(lambda: history.running, "the message to reach the next worker")
        await worker.stop()
    await h.consume(topic, ["m"], history=history, **options)
    runs = [(run.attempt, run.outcome) for run in history.runs]
    equal(runs, [(1, "cancelled")] * 3 + [(1, "done")], "The runs")
    await h.none_dead(topic)


async def cancelling_the_task_that_runs_a_bus_loses_nothing(h: Harness) -> None:
    worker, before = await h.work(topic := h.topic(), hang, grace=0.1, lease=h.for_ever)
    await h.send(topic, "m")
    await h.until(lambda: before.running, "the handler to start")
    worker.task.cancel()
    await h.until(worker.task.done, "the cancelled task to end")
    check(worker.task.cancelled(), "The bus swallowed the cancellation.")
    equal(before.running, [], "Handlers still running")
    after = await h.consume(topic, ["m"])
    equal(after.attempts("m"), [1], "The attempts on the next worker")


async def a_poll_under_way_at_stop_keeps_no_message(h: Harness) -> None:
    worker, history = await h.work(topic := h.topic(), lease=h.for_ever)
    await h.settle(topic, history)
    worker.stopping.set()
    ids = await h.send(topic, *numbered("during", 3))
    await h.until(worker.task.done, "the idle worker to stop")
    ids += await h.send(topic, *numbered("after", 3))
    await h.consume(topic, ids, history=history)


@case("persistent", posix=True)
@case("persistent", posix=True, name="sigint_drains_and_exits_with_zero", number=signal.SIGINT)
async def sigterm_drains_and_exits_with_zero(h: Harness, number: int = signal.SIGTERM) -> None:
    topic, history = await h.declared_topic(partitions=1), h.history()
    ids = await h.send(topic, *numbered("m", 6), headers={"wait": ""})
    process = await h.spawn(topic, history, concurrency=2, lease=h.for_ever)
    await h.until(lambda: len(history.running) == 2, "two handlers to start")
    process.signal(number)
    await asyncio.sleep(0.3)  # Its chance to cancel the handlers, which it must not take.
    process.open_gate()
    await h.until(lambda: process.exit_code is not None, "the worker to exit")
    check(process.exit_code == 0, str(process))
    equal({run.outcome for run in history.runs}, {"done"}, "How its handlers ended")
    await h.work(topic, history=history)
    await h.ran_only(topic, history, ids)


@case("ordering", name="a_thread_past_its_timeout_keeps_its_key", ordered=True)
async def a_thread_past_its_timeout_keeps_its_slot(h: Harness, ordered: bool = False) -> None:
    topic, gate = h.topic(ordered=ordered), threading.Event()

    def overrun_once(message: Message[bytes]) -> None:
        h.block(lambda: gate.is_set() or (message.id, message.attempt) != ("slow", 1))

    retry, concurrency = Retry(delay=0.05), 4 if ordered else 1
    _, history = await h.work(topic, overrun_once, timeout=1, retry=retry, concurrency=concurrency)
    await h.send(topic, "slow", key="k")
    await h.until(lambda: history.running, "the thread to start")
    await h.send(topic, "next", key="k")
    await asyncio.sleep(1.6)
    equal(history.ids, ["slow"], "The runs while the thread overran")
    gate.set()
    await h.until(lambda: history.done.count("slow") == 2, "the retry after the timeout")
    await h.handled(history, ["next"])
    equal(history.attempts("slow"), [1, 2], "The attempts")
    history.check_one_at_a_time("k")
    if ordered:
        equal(history.ids, ["slow", "slow", "next"], "The runs")


@case(alone=True)
async def a_bus_can_be_run_again_and_leaves_no_task_behind(h: Harness) -> None:
    topic, bus = h.topic(), h.bus()
    history = h.subscribe(bus, topic)
    # An open bus may start a task at any time, such as a channel's reader at its first check.
    await h.close_client()
    before = asyncio.all_tasks()
    for id in (ids := numbered("m", 3)):
        async with bus, bus.running():
            await h.handled(history, [await bus.publish(topic, b"", id=id)])
    same_items(history.ids, ids, "The runs")
    await h.until(
        lambda: asyncio.all_tasks() <= before,
        lambda: f"tasks to end: {show([task.get_coro() for task in asyncio.all_tasks() - before])}",
    )


async def tasks_may_open_and_close_one_bus_at_the_same_time(h: Harness) -> None:
    (topic, history), bus = await h.worked_topic(), h.bus()

    async def use(id: str, together: asyncio.Barrier) -> None:
        async with bus:
            await bus.publish(topic, b"", id=id)
            await together.wait()

    for ids in numbered("a", 5), numbered("b", 5):
        together = asyncio.Barrier(len(ids))
        async with asyncio.TaskGroup() as group:
            for id in ids:
                group.create_task(use(id, together))
        await h.handled(history, ids)
    with raises(NotOpen, "Asking for stats after the last close"):
        await bus.stats(topic, GROUP)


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
