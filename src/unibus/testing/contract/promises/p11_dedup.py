"""Promise 11: duplicates are dropped on request, and only the newest message of a slot runs."""

import asyncio
import itertools
from typing import Any

from unibus import Dedup, Message, Retry
from unibus.testing.contract.checks import check, equal
from unibus.testing.contract.harness import GROUP, Harness, failing_if
from unibus.testing.contract.registry import case


def store(h: Harness) -> str:
    return f"sqlite:///{h.folder}/dedup.db"


@case("ordering", name="without_dedup_an_ordered_topic_repeats_an_id_too", ordered=True)
async def without_dedup_a_repeated_id_is_delivered_again(h: Harness, **shape: Any) -> None:
    topic, history = await h.worked_topic(**shape)
    await h.send(topic, "m", "m", key="k")
    await h.send(topic, "m", key="k")
    await h.until(lambda: len(history.done) == 3, "all three copies to be handled")


async def a_completed_id_is_not_handled_again_even_by_the_next_worker(h: Harness) -> None:
    worker, history = await h.work(topic := h.topic(), dedup=Dedup(store(h)))
    await h.handled(history, await h.send(topic, "a", "b"))
    await worker.stop()
    await h.work(topic, history=history, dedup=Dedup(store(h)))
    await h.send(topic, "a", "c", "b", "a")
    await h.ran_only(topic, history, ["a", "b", "c"])
    await h.none_dead(topic)


async def dedup_is_scoped_by_topic_group_and_source(h: Harness) -> None:
    one, two, bus, dedup = h.topic(".1"), h.topic(".2"), h.bus(), Dedup("memory://")
    pairs = [(one, "a"), (one, "b"), (two, "a")]
    histories = [h.subscribe(bus, topic, group=group, dedup=dedup) for topic, group in pairs]
    await h.start(bus)
    async with h.bus(source="/elsewhere") as elsewhere:
        for publisher, topic in itertools.product((h.client, elsewhere, h.client), (one, two)):
            await publisher.publish(topic, b"", id="m")
    await h.until(lambda: all(len(each.done) >= 2 for each in histories), "a run for each source")
    for (topic, group), history in zip(pairs, histories, strict=True):
        await h.ran_only(topic, history, ["m", "m"], group)


async def an_id_is_handled_again_after_the_window(h: Harness) -> None:
    topic, history = await h.worked_topic(dedup=Dedup(store(h), window=0.5))

    async def repeated() -> bool:
        await h.send(topic, "m")
        return len(history.done) >= 2

    await h.until(repeated, "the id to be handled again", pause=0.3)
    gap = history.runs[1].started - history.runs[0].ended
    check(gap >= 0.5 - 0.002, f"The id ran again after {gap:.3f} s, within its window of 0.5 s.")


@case(name="a_duplicate_waits_for_its_twin_and_runs_if_that_fails", succeeds=False)
async def a_duplicate_waits_for_its_twin_and_is_dropped(h: Harness, succeeds: bool = True) -> None:
    topic, gate = h.topic(partitions=1), asyncio.Event()

    async def hold_the_first(message: Message[bytes]) -> None:
        if message.body == b"first":
            await gate.wait()
            if not succeeds:
                raise ValueError("boom")

    dedup, retry = Dedup(store(h)), Retry(attempts=1)
    _, history = await h.work(topic, hold_the_first, dedup=dedup, retry=retry, lease=6)
    await h.client.publish(topic, b"first", id="m")
    await h.until(lambda: history.running, "the first twin to start")
    await h.client.publish(topic, b"second", id="m")
    await h.sentinel(topic, history)
    equal(history.ids, ["m"], "The runs while the first twin was running")
    gate.set()
    await h.settle(topic, history, after=["m"])
    await h.dead(topic, 0 if succeeds else 1)
    runs = [(run.body, run.attempt, run.outcome) for run in history.runs]
    both = [(b"first", 1, "failed"), (b"second", 1, "done")]
    equal(runs, [(b"first", 1, "done")] if succeeds else both, "The runs")


async def a_retried_or_redriven_message_is_no_duplicate(h: Harness) -> None:
    topic, history = h.topic(), h.history()
    fail_twice = failing_if(lambda _: len(history.runs) <= 2)
    retry, dedup = Retry(attempts=2, delay=0.05), Dedup(store(h))
    await h.work(topic, fail_twice, history=history, retry=retry, dedup=dedup)
    await h.send(topic, "m")
    await h.dead(topic, 1)
    await h.client.dead_letters(topic, GROUP).redrive()
    await h.handled(history, ["m"])
    equal(history.attempts("m"), [1, 2, 1], "The attempts")


@case("persistent")
async def a_message_whose_worker_died_is_no_duplicate(h: Harness) -> None:
    topic, history = await h.declared_topic(), h.history()
    await h.send(topic, "m", headers={"wait": ""})
    victim = await h.spawn(topic, history, dedup=store(h), lease=h.short_lease())
    await h.until(lambda: history.running, "the handler to start")
    await victim.kill()
    await h.consume(topic, ["m"], history=history, dedup=Dedup(store(h)), lease=h.short_lease())


async def every_group_runs_only_the_newest_message_of_a_slot(h: Harness) -> None:
    topic, bus = h.topic(), h.bus()
    await h.declare(topic, GROUP, "other")
    await h.send(topic, "old", "older", slot="moved")
    await h.send(topic, "new", slot="moved", delay=0.3)
    await h.send(topic, "cancelled", slot="gone")
    await h.client.cancel(topic, "gone")
    histories = {group: h.subscribe(bus, topic, group=group) for group in (GROUP, "other")}
    await h.start(bus)
    for group, history in histories.items():
        await h.handled(history, ["new"])
        await h.drained(topic, group)
        equal(set(history.done), {"new"}, f"What group {group!r} handled")
