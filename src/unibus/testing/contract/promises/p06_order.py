"""Promise 6: order by key, on request."""

import asyncio
import itertools
import random
import signal
from typing import Any

from unibus import Message, Outgoing, PublishRefused, Retry, Topic
from unibus.driver import partition_for
from unibus.testing.contract.checks import equal, raises, same_items
from unibus.testing.contract.harness import GROUP, Harness, failing_if, hang, numbered
from unibus.testing.contract.registry import case

PARTITIONS = 4


def keys_apart(count: int) -> list[str]:
    """Keys that each fall in a partition of their own."""
    by_partition = {partition_for(key, PARTITIONS): key for key in numbered("key", 50)}
    return list(by_partition.values())[:count]


def ordered(h: Harness) -> Topic[Any]:
    return h.topic(ordered=True, partitions=PARTITIONS)


async def dawdle(message: Message[bytes]) -> None:
    """Take uneven times, so that messages run side by side would overtake each other."""
    await asyncio.sleep(random.Random(message.id).uniform(0, 0.02))


@case(6, "ordering")
async def a_key_runs_one_at_a_time_in_the_order_of_its_batch(h: Harness) -> None:
    topic = ordered(h)
    await h.declare(topic)
    published = {key: numbered(f"{key}-", 12) for key in ("a", "b", "ключ 🔑")}
    items = [Outgoing(b"", key=key, id=ids[n]) for n in range(12) for key, ids in published.items()]
    all_ids = await h.client.publish_many(topic, items)
    _, history = await h.work(topic, dawdle)
    await h.handled(history, all_ids)
    for key, ids in published.items():
        history.check_order(key, ids)


@case(6, "ordering")
async def a_key_keeps_its_order_across_publishers_and_a_string_finds_its_topic(h: Harness) -> None:
    topic, ids = ordered(h), numbered("m", 12)
    await h.declare(topic)
    async with h.bus() as stranger:
        for by_topic, by_name in zip(ids[::2], ids[1::2], strict=True):
            await h.client.publish(topic, b"", key="k", id=by_topic)
            await stranger.publish(topic.name, b"", key="k", id=by_name)
    _, history = await h.work(topic.name, dawdle)
    await h.handled(history, ids)
    history.check_order("k", ids)


@case(6, "ordering")
async def a_publish_without_a_key_is_refused(h: Harness) -> None:
    topic = ordered(h)
    with raises(PublishRefused, "Publishing without a key"):
        await h.client.publish(topic, b"")
    await h.client.publish(topic, b"", key="k")
    async with h.bus() as stranger:
        with raises(PublishRefused, "Publishing without a key, by the topic's name"):
            await stranger.publish(topic.name, b"")


@case(6, "ordering")
async def keys_in_different_partitions_run_side_by_side(h: Harness) -> None:
    topic = ordered(h)
    _, history = await h.work(topic, hang, grace=0.1)
    for key in keys_apart(PARTITIONS):
        await h.send(topic, *numbered(f"{key}-", 2), key=key)
    await h.until(lambda: len(history.running) >= PARTITIONS, "a handler for each partition")
    same_items(history.running, [f"{key}-0" for key in keys_apart(PARTITIONS)], "Running")


@case(6, "ordering")
async def a_failing_message_holds_back_its_key_while_other_partitions_flow(h: Harness) -> None:
    topic, mended = ordered(h), False
    stuck, free = keys_apart(2)
    fail_until_mended = failing_if(lambda message: message.id == "stuck0" and not mended)
    retry = Retry(attempts=100_000, delay=0.1, factor=1)
    _, history = await h.work(topic, fail_until_mended, retry=retry, concurrency=2, prefetch=2)
    # More than the worker would run and prefetch, so that the stuck key alone could fill it.
    held = await h.send(topic, *numbered("stuck", 25), key=stuck)
    await h.until(lambda: len(history.of("stuck0")) >= 2, "the first message to be retried")
    await h.handled(history, flowing := await h.send(topic, *numbered("free", 5), key=free))
    mended = True
    await h.handled(history, held)
    history.check_order(stuck, held)
    history.check_order(free, flowing)
    history.check_backoff("stuck0", *[0.1] * len(history.runs))


@case(6, "ordering")
async def a_dead_letter_can_free_its_key_and_its_redrive_runs_last(h: Harness) -> None:
    topic, mended, gate = ordered(h), False, asyncio.Event()

    async def behave(message: Message[bytes]) -> None:
        if message.id == "bad" and not mended:
            raise ValueError("boom")
        if message.id == "slow":
            await gate.wait()

    _, history = await h.work(
        topic, behave, retry=Retry(attempts=2, delay=0.05), on_dead="continue"
    )
    await h.send(topic, "bad", "slow", key="k")
    await h.until(lambda: history.running == ["slow"], "the key to move on")
    await h.dead(topic, 1)
    mended = True
    equal(await h.client.dead_letters(topic, GROUP).redrive(), 1, "The number redriven")
    await h.dead(topic, 0)
    await asyncio.sleep(0.5)  # Its chance to jump in. No sentinel can pass a key that is held.
    gate.set()
    await h.handled(history, ["bad", "slow"])
    equal(history.ids, ["bad", "bad", "slow", "bad"], "The runs")
    history.check_one_at_a_time("k")


@case(6, "ordering")
async def a_key_resumes_in_order_on_the_next_worker(h: Harness) -> None:
    topic, history = ordered(h), h.history()

    async def hold_the_third(message: Message[bytes]) -> None:
        if message.id == "m2":
            await hang(message)

    worker, _ = await h.work(topic, hold_the_third, history=history, grace=0.1)
    ids = await h.send(topic, *numbered("m", 10), key="k")
    await h.until(lambda: "m2" in history.running, "the third message to start")
    await worker.stop()
    await h.work(topic, dawdle, history=history)
    await h.handled(history, ids)
    history.check_order("k", ids)


@case(6, "ordering", "persistent", posix=True)
async def order_holds_across_processes_that_retry_join_leave_and_die(h: Harness) -> None:
    topic, history = ordered(h), h.history()
    published: dict[str, list[str]] = {key: [] for key in keys_apart(PARTITIONS)}
    options: dict[str, Any] = {"retry": {"delay": 0.05}, "concurrency": 2, "prefetch": 2}

    async def publish_a_round() -> list[str]:
        items = []
        for _, (key, ids) in itertools.product(range(4), published.items()):
            headers = {"sleep": "0.03", "fail": "1" if len(ids) % 4 == 1 else "0"}
            ids.append(f"{key}-{len(ids)}")
            items.append(Outgoing(b"", key=key, id=ids[-1], headers=headers))
        return list(await h.client.publish_many(topic, items))

    async def both_take_part() -> bool:
        await h.handled(history, await publish_a_round())
        return len(history.workers) == 2 or one_stands_by

    # A server that cannot divide the partitions among workers has to say so.
    h.subscribe(first := h.bus(), topic)
    worker = await h.start(first)
    one_stands_by = "stand by" in (await first.health()).warnings.get(f"{topic.name}/{GROUP}", "")
    await worker.stop()
    leaver = await h.spawn(topic, history, lease=h.short_lease(4), **options)
    victim = await h.spawn(topic, history, lease=h.short_lease(4), **options)
    await h.until(both_take_part, "both workers to get messages")
    ids = await publish_a_round()
    await h.until(lambda: set(ids) & set(history.ids), "a round to start")
    leaver.signal(signal.SIGTERM)
    await h.until(lambda: leaver.exit_code is not None, "a worker to leave")
    await h.handled(history, ids)
    ids = await publish_a_round()
    await h.until(lambda: set(ids) & set(history.done), "a round to be under way")
    await victim.kill()
    await h.work(topic, dawdle, history=history, lease=h.short_lease(4))
    await h.handled(history, ids)
    await h.drained(topic)
    for key, ids in published.items():
        history.check_order(key, ids, repeats=True)
    await h.none_dead(topic)
