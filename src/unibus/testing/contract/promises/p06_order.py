"""Promise 6: order by key, on request. Its unit is the key, whatever the partition."""

import asyncio
import itertools
import random
import signal
from typing import Any

from unibus import Batch, InvalidMessage, Message, Outgoing, PublishRefused, Retry
from unibus.driver import KEY_WINDOW, partition_for
from unibus.testing.contract import harness
from unibus.testing.contract.checks import equal, raises, same_items
from unibus.testing.contract.harness import GROUP, PARTITIONS, Harness, hanging_on, numbered
from unibus.testing.contract.registry import case


def keys_apart(count: int) -> list[str]:
    """Keys that each fall in a partition of their own."""
    by_partition = {partition_for(key, PARTITIONS): key for key in numbered("key", 50)}
    return list(by_partition.values())[:count]


async def _dawdle(message: Message[bytes]) -> None:
    """Take uneven times, so that messages run side by side would overtake each other."""
    await asyncio.sleep(random.Random(message.id).uniform(0, 0.02))


@case("ordering")
async def a_key_runs_one_at_a_time_in_the_order_of_its_batch(h: Harness) -> None:
    topic = await h.declared_topic(ordered=True)
    published = {key: numbered(f"{key}-", 12) for key in ("a", "b", "ключ 🔑")}
    items = [Outgoing(b"", key=key, id=ids[n]) for n in range(12) for key, ids in published.items()]
    history = await h.consume(topic, await h.client.publish_many(topic, items), behaviour=_dawdle)
    for key, ids in published.items():
        history.check_order(key, ids)


@case("ordering")
async def a_key_is_required_and_keeps_its_order_across_publishers_also_by_name(h: Harness) -> None:
    topic, ids = await h.declared_topic(ordered=True), numbered("m", 12)
    with raises(InvalidMessage, "A priority"):
        await h.client.publish(topic, b"", key="k", priority=9)
    with raises(PublishRefused, "Publishing without a key"):
        await h.client.publish(topic, b"")
    async with h.bus() as stranger:
        with raises(PublishRefused, "Publishing without a key, by the topic's name"):
            await stranger.publish(topic.name, b"")
        for by_topic, by_name in zip(ids[::2], ids[1::2], strict=True):
            await h.client.publish(topic, b"", key="k", id=by_topic)
            await stranger.publish(topic.name, b"", key="k", id=by_name)
    history = await h.consume(topic.name, ids, behaviour=_dawdle)
    history.check_order("k", ids)


@case("ordering")
@case("ordering", name="a_failing_key_is_named_for_as_long_as_it_fails", backlog=KEY_WINDOW + 10)
async def a_failing_message_holds_back_its_key_alone(h: Harness, backlog: int = 25) -> None:
    topic, (stuck, free), mended = h.topic(ordered=True), keys_apart(2), False
    fail_until_mended = harness.failing_if(lambda message: message.id == "stuck0" and not mended)

    async def is_named(expected: bool) -> bool:
        warning = (await worker.bus.health()).warnings.get(f"{topic.name}/{GROUP}", "")
        return (repr(stuck) in warning) == expected

    retry = Retry(attempts=100_000, delay=0.1, factor=1)
    worker, history = await h.work(topic, fail_until_mended, retry=retry, concurrency=2, prefetch=2)
    # More than the worker would run and prefetch, so that the stuck key alone could fill it.
    held = await h.send(topic, *numbered("stuck", backlog), key=stuck)
    await h.until(lambda: len(history.of("stuck0")) >= 2, "the first message to be retried")
    if backlog > KEY_WINDOW:
        await h.until(lambda: is_named(True), "health() to name the key", pause=0.2)
    await h.handled(history, flowing := await h.send(topic, *numbered("free", 5), key=free))
    mended = True
    await h.handled(history, held)
    history.check_order(stuck, held)
    history.check_order(free, flowing)
    history.check_backoff("stuck0", *[0.1] * len(history.runs))
    await h.until(lambda: is_named(False), "the warning to end", pause=0.2)


@case("ordering")
async def a_dead_letter_can_free_its_key_and_its_redrive_runs_last(h: Harness) -> None:
    topic, mended, gate = h.topic(ordered=True), False, asyncio.Event()

    async def behave(message: Message[bytes]) -> None:
        if message.id == "bad" and not mended:
            raise ValueError("boom")
        if message.id == "slow":
            await gate.wait()

    _, history = await h.work(topic, behave, retry=Retry(2, delay=0.05), on_dead="continue")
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


@case("ordering")
async def a_key_resumes_in_order_on_the_next_worker(h: Harness) -> None:
    worker, history = await h.work(topic := h.topic(ordered=True), hanging_on("m2"), grace=0.1)
    ids = await h.send(topic, *numbered("m", 10), key="k")
    await h.until(lambda: "m2" in history.running, "the third message to start")
    await worker.stop()
    await h.consume(topic, ids, behaviour=_dawdle, history=history)
    history.check_order("k", ids)


@case("ordering", "persistent", posix=True)
async def order_holds_across_processes_that_retry_join_leave_and_die(h: Harness) -> None:
    topic, history = h.topic(ordered=True), h.history()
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
    worker, _ = await h.work(topic, bus=(first := h.bus()))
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
    await h.consume(topic, ids, behaviour=_dawdle, history=history, lease=h.short_lease(4))
    await h.drained(topic)
    for key, ids in published.items():
        history.check_order(key, ids, repeats=True)
    await h.none_dead(topic)


@case("persistent", "ordering")
async def a_handler_that_blocks_past_its_lease_keeps_its_key_in_order(h: Harness) -> None:
    topic, history = await h.declared_topic(ordered=True, partitions=1), h.history()
    lease = h.short_lease()
    await h.send(topic, "first", key="k")
    await h.send(topic, "blocks", key="k", headers={"block": str(lease * 2 + 0.5)})
    await h.send(topic, "last", key="k")
    await h.spawn(topic, history, lease=lease)
    await h.handled(history, ["last"])
    await h.drained(topic)
    history.check_order("k", ["first", "blocks", "last"], repeats=True)


def rounds(keys: list[str], count: int) -> list[Outgoing[bytes]]:
    return [Outgoing(b"", key=key, id=f"{key}-{n}") for n in range(count) for key in keys]


@case("ordering")
@case("ordering", name="keys_in_different_partitions_run_side_by_side", apart=True)
async def keys_of_one_partition_run_side_by_side(h: Harness, apart: bool = False) -> None:
    keys, gate = keys_apart(PARTITIONS) if apart else numbered("k", 40), asyncio.Event()
    topic = h.topic(ordered=True, partitions=PARTITIONS if apart else 1)
    _, history = await h.work(topic, harness.held_by(gate), concurrency=None if apart else 64)
    ids = await h.client.publish_many(topic, rounds(keys, 2))
    await h.until(lambda: len(history.running) >= len(keys), "a handler for each key")
    same_items(history.running, [f"{key}-0" for key in keys], "Running")
    gate.set()
    await h.handled(history, ids)
    for key in keys:
        history.check_order(key, numbered(f"{key}-", 2))


@case("ordering")
async def failing_keys_stall_no_other_of_their_partition(h: Harness) -> None:
    topic, mended = h.topic(ordered=True, partitions=1), False
    stuck, free = numbered("stuck", 20), numbered("free", 10)
    fail_until_mended = harness.failing_if(lambda message: message.key in stuck and not mended)
    retry = Retry(attempts=100_000, delay=0.5, factor=1)
    _, history = await h.work(topic, fail_until_mended, retry=retry, concurrency=2, prefetch=2)
    held = await h.client.publish_many(topic, rounds(stuck, 3))
    await h.handled(history, await h.client.publish_many(topic, rounds(free, 3)))
    mended = True
    await h.handled(history, held)
    for key in stuck + free:
        history.check_order(key, numbered(f"{key}-", 3))


@case("ordering")
async def a_batch_does_not_wait_for_messages_that_order_forbids_it(h: Harness) -> None:
    topic, keys, bus = await h.declared_topic(ordered=True), keys_apart(3), h.bus()
    seen: dict[str | None, list[str]] = {key: [] for key in keys}

    @bus.subscribe(topic, group=GROUP, batch_wait=h.for_ever)
    async def handle(batch: Batch[bytes]) -> None:
        for message in batch:
            seen[message.key].append(message.id)

    await h.client.publish_many(topic, rounds(keys, 5))
    await h.start(bus)
    # Nothing waits for a key's last message, so its batch may.
    await h.until(lambda: min(map(len, seen.values())) >= 4, lambda: f"four of each key: {seen}")
    for key in keys:
        equal(seen[key][:4], numbered(f"{key}-", 4), f"The messages of {key}")
