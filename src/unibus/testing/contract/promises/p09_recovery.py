"""Promise 9: it comes back, or says so. These are the outages that a client can cause."""

import asyncio
import itertools

from unibus import Bus, Retry
from unibus.testing.contract.checks import check
from unibus.testing.contract.harness import GROUP, Harness, failing, failing_if, numbered
from unibus.testing.contract.registry import case


@case(name="a_topic_deleted_under_its_worker_and_publisher_is_restored", whole=True)
async def a_group_deleted_under_its_worker_is_restored(h: Harness, whole: bool = False) -> None:
    topic, probes = h.topic(), itertools.count()
    worker, history = await h.work(topic, failing(0 if whole else 1), retry=Retry(delay=0.3))
    await h.handled(history, await h.send(topic, "before"))
    await h.drained(topic)
    if whole:
        async with h.bus() as operator:
            await operator.delete_topic(topic)
    else:
        await h.client.delete_group(topic, GROUP)

    async def a_probe_arrived() -> bool:
        # What is published before the group is back is owed to nobody.
        await h.send(topic, f"probe{next(probes)}")
        return any(id.startswith("probe") for id in history.done)

    await h.until(a_probe_arrived, "the subscription to resume", pause=0.5)
    await _healthy(h, worker.bus)
    await h.handled(history, await h.send(topic, *numbered("after", 8)))


async def health_outlasts_a_handlers_cancellation_and_ends_with_a_reason(h: Harness) -> None:
    topic, history, retry = h.topic(), h.history(), Retry(delay=0.05)
    cancel_once = failing_if(lambda _: len(history.runs) == 1, kind=asyncio.CancelledError)
    worker, _ = await h.work(topic, cancel_once, history=history, concurrency=1, retry=retry)
    await h.handled(history, await h.send(topic, "first", "second"))
    await _healthy(h, worker.bus)
    await worker.stop()
    health = await worker.bus.health()
    check(not health.ok and health.reasons, f"The health of a closed bus is {health}.")


async def _healthy(h: Harness, bus: Bus) -> None:
    async def ok() -> bool:
        health = await bus.health()
        check(health.ok != bool(health.reasons), f"Health contradicts itself: {health}.")
        return health.ok

    await h.until(ok, "health to be true", pause=0.1)
