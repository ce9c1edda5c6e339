"""Promise 6: the unit of order is the key, whatever its partition."""

import asyncio

from unibus import Batch, Outgoing, Retry
from unibus.driver import KEY_WINDOW
from unibus.testing.contract.checks import equal, same_items
from unibus.testing.contract.harness import GROUP, Harness, failing_if, held_by, numbered
from unibus.testing.contract.promises.p06_order import keys_apart, ordered
from unibus.testing.contract.registry import case


def rounds(keys: list[str], count: int) -> list[Outgoing[bytes]]:
    return [Outgoing(b"", key=key, id=f"{key}-{n}") for n in range(count) for key in keys]


@case(6, "ordering")
async def keys_of_one_partition_run_side_by_side(h: Harness) -> None:
    topic, keys, gate = h.topic(ordered=True, partitions=1), numbered("k", 40), asyncio.Event()
    _, history = await h.work(topic, held_by(gate), concurrency=64)
    ids = await h.client.publish_many(topic, rounds(keys, 2))
    await h.until(lambda: len(history.running) >= len(keys), "a handler for each key")
    same_items(history.running, [f"{key}-0" for key in keys], "Running")
    gate.set()
    await h.handled(history, ids)
    for key in keys:
        history.check_order(key, numbered(f"{key}-", 2))


@case(6, "ordering")
async def failing_keys_stall_no_other_of_their_partition(h: Harness) -> None:
    topic, mended = h.topic(ordered=True, partitions=1), False
    stuck, free = numbered("stuck", 20), numbered("free", 10)
    fail_until_mended = failing_if(lambda message: message.key in stuck and not mended)
    retry = Retry(attempts=100_000, delay=0.5, factor=1)
    _, history = await h.work(topic, fail_until_mended, retry=retry, concurrency=2, prefetch=2)
    held = await h.client.publish_many(topic, rounds(stuck, 3))
    await h.handled(history, await h.client.publish_many(topic, rounds(free, 3)))
    mended = True
    await h.handled(history, held)
    for key in stuck + free:
        history.check_order(key, numbered(f"{key}-", 3))


@case(6, "ordering")
async def a_failing_key_is_named_for_as_long_as_it_fails(h: Harness) -> None:
    topic, (stuck, free), mended = ordered(h), keys_apart(2), False
    fail_until_mended = failing_if(lambda message: message.key == stuck and not mended)

    async def named() -> bool:
        return repr(stuck) in (await bus.health()).warnings.get(f"{topic.name}/{GROUP}", "")

    async def unnamed() -> bool:
        return not await named()

    bus, retry = h.bus(), Retry(attempts=100_000, delay=0.5, factor=1)
    _, history = await h.work(topic, fail_until_mended, bus=bus, retry=retry)
    held = await h.send(topic, *numbered("m", KEY_WINDOW + 10), key=stuck)
    await h.until(named, "health() to name the key", pause=0.2)
    await h.handled(history, await h.send(topic, "free", key=free))
    mended = True
    await h.handled(history, held)
    history.check_order(stuck, held)
    await h.until(unnamed, "the warning to end", pause=0.2)


@case(6, "ordering")
async def a_batch_does_not_wait_for_messages_that_order_forbids_it(h: Harness) -> None:
    topic, keys, bus = ordered(h), keys_apart(3), h.bus()
    seen: dict[str | None, list[str]] = {key: [] for key in keys}

    @bus.subscribe(topic, group=GROUP, batch_wait=h.for_ever)
    async def handle(batch: Batch[bytes]) -> None:
        for message in batch:
            seen[message.key].append(message.id)

    await h.declare(topic)
    await h.client.publish_many(topic, rounds(keys, 5))
    await h.start(bus)
    # Nothing waits for a key's last message, so its batch may.
    await h.until(lambda: min(map(len, seen.values())) >= 4, lambda: f"four of each key: {seen}")
    for key in keys:
        equal(seen[key][:4], numbered(f"{key}-", 4), f"The messages of {key}")
