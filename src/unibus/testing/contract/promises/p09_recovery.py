"""Promise 9: it comes back, or says so. These are the outages that a client can cause."""

import asyncio
import itertools
from typing import Any

from unibus import Bus, Message, Retry, Topic
from unibus.testing.contract.checks import check
from unibus.testing.contract.harness import GROUP, Harness, failing, numbered
from unibus.testing.contract.history import History
from unibus.testing.contract.registry import case


@case(9)
async def health_is_true_while_running_and_gives_a_reason_once_closed(h: Harness) -> None:
    topic = h.topic()
    worker, history = await h.work(topic)
    await h.handled(history, await h.send(topic, "m"))
    await _healthy(h, worker.bus)
    await worker.stop()
    health = await worker.bus.health()
    check(not health.ok and health.reasons, f"The health of a closed bus is {health}.")


@case(9)
async def a_group_deleted_under_its_worker_is_restored(h: Harness) -> None:
    topic = h.topic()
    worker, history = await h.work(topic, failing(1), retry=Retry(delay=0.3))
    await h.handled(history, await h.send(topic, "before"))
    await h.drained(topic)
    await h.client.delete_group(topic, GROUP)
    await _resumes(h, topic, worker.bus, history)


@case(9)
async def a_topic_deleted_under_its_worker_and_publisher_is_restored(h: Harness) -> None:
    topic = h.topic()
    worker, history = await h.work(topic)
    await h.handled(history, await h.send(topic, "before"))
    await h.drained(topic)
    async with h.bus() as operator:
        await operator.delete_topic(topic)
    await _resumes(h, topic, worker.bus, history)


@case(9)
async def a_handler_that_raises_a_cancellation_does_not_end_its_subscription(h: Harness) -> None:
    topic, history, retry = h.topic(), h.history(), Retry(delay=0.05)

    async def cancel_once(message: Message[bytes]) -> None:
        if len(history.runs) == 1:
            raise asyncio.CancelledError

    worker, _ = await h.work(topic, cancel_once, history=history, concurrency=1, retry=retry)
    await h.handled(history, await h.send(topic, "first", "second"))
    await _healthy(h, worker.bus)


async def _resumes(h: Harness, topic: Topic[Any], bus: Bus, history: History) -> None:
    probes = itertools.count()

    async def a_probe_arrived() -> bool:
        # What is published before the group is back is owed to nobody.
        await h.send(topic, f"probe{next(probes)}")
        return any(id.startswith("probe") for id in history.done)

    await h.until(a_probe_arrived, "the subscription to resume", pause=0.5)
    await _healthy(h, bus)
    await h.handled(history, await h.send(topic, *numbered("after", 8)))


async def _healthy(h: Harness, bus: Bus) -> None:
    async def ok() -> bool:
        health = await bus.health()
        check(health.ok != bool(health.reasons), f"Health contradicts itself: {health}.")
        return health.ok

    await h.until(ok, "health to be true", pause=0.1)
