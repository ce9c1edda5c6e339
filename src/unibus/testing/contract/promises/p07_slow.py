"""Promise 7: slow is not dead."""

import asyncio
import contextlib
import threading
import time
from typing import Any

from unibus import Message, Outgoing, Retry
from unibus.testing.contract.checks import check, equal, same_items
from unibus.testing.contract.harness import Harness, numbered
from unibus.testing.contract.registry import case


@case("ordering", name="ordered_messages_outlast_three_leases", ordered=True)
async def running_and_buffered_messages_outlast_three_leases(h: Harness, **shape: Any) -> None:
    await h.declare(topic := h.topic(**shape), "loop", "thread")
    bus, lease, lost, gate = h.bus(), h.short_lease(3), [], threading.Event()

    async def in_loop(message: Message[bytes]) -> None:
        while not (gate.is_set() or h.over):
            await asyncio.sleep(0.05)

    def in_thread(message: Message[bytes]) -> None:
        h.block(gate.is_set)
        if message.lost:
            lost.append(message.id)

    # The window has room to spare, so that a message whose lease ran out would arrive again.
    options: dict[str, Any] = {"lease": lease, "concurrency": 1, "prefetch": 8}
    groups = {
        "loop": h.subscribe(bus, topic, in_loop, group="loop", **options),
        "thread": h.subscribe(bus, topic, in_thread, group="thread", **options),
    }
    await h.start(bus)
    ids = await h.send(topic, "a0", "a1", key="a") + await h.send(topic, "b0", key="b")
    await h.until(lambda: all(history.runs for history in groups.values()), "the handlers to start")
    end = time.monotonic() + 3 * lease + 0.2
    while time.monotonic() < end and not h.over:
        await asyncio.sleep(0.1)
    gate.set()
    for group, history in groups.items():
        await h.settle(topic, history, group, after=ids)
        runs = [(run.id, run.attempt, run.outcome) for run in history.runs]
        same_items(runs, [(id, 1, "done") for id in ids], f"The runs in the {group}")
    equal(lost, [], "Messages that a thread saw as lost")


async def past_max_lease_the_attempt_fails_and_a_thread_is_told(h: Harness) -> None:
    def until_lost(message: Message[bytes]) -> None:
        h.block(lambda: message.lost)

    topic, _ = await h.worked_topic(until_lost, lease=2, max_lease=2, retry=Retry(attempts=1))
    await h.send(topic, "m")
    entries = await h.dead(topic, 1)
    check(entries[0].error.startswith("HandlerTimeout"), f"The error is {entries[0].error!r}.")


async def a_worker_runs_and_holds_no_more_than_it_was_told(h: Harness) -> None:
    topic, history, gate, peak = await h.declared_topic(), h.history(), asyncio.Event(), 0

    async def wait(message: Message[bytes]) -> None:
        nonlocal peak
        peak = max(peak, len(history.running))
        await gate.wait()

    ids = await h.send(topic, *numbered("m", 40))
    await h.work(topic, wait, history=history, concurrency=3, prefetch=2)
    await h.until(lambda: len(history.running) >= 3, "three handlers to start")
    # An adapter may buffer one window, or one receive of ten, beyond the worker's five.
    await h.counted(topic, ready=range(25, 41), in_flight=range(3, 16))
    gate.set()
    await h.handled(history, ids)
    equal(peak, 3, "The most handlers at once")


async def a_second_worker_gets_part_of_a_backlog(h: Harness) -> None:
    topic, history, helped = await h.declared_topic(), h.history(), asyncio.Event()

    async def slow_until_helped(message: Message[bytes]) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(helped.wait(), 1.5)

    async def help_out(message: Message[bytes]) -> None:
        helped.set()

    ids = await h.client.publish_many(topic, [Outgoing(b"", key=k) for k in numbered("k", 60)])
    await h.work(topic, slow_until_helped, history=history, concurrency=1, prefetch=1)
    await h.until(lambda: history.runs, "the first worker to start on the backlog")
    await h.work(topic, help_out, history=history)
    await h.until(helped.is_set, "the second worker to get a message")
    await h.handled(history, ids)
