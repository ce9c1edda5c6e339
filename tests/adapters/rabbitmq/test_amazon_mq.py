"""The documented URL, on a local broker with the default limits of Amazon MQ's RabbitMQ 4."""

import asyncio
import re
from pathlib import Path

import pytest

from support.waiting import until
from unibus import Bus, Message, PublishRefused

pytestmark = pytest.mark.xdist_group("rabbitmq-private")

LIMITS = "consumer_max_per_channel = 10\nmax_message_size = 524288\ncluster_queue_limit = 100"


@pytest.fixture(scope="module")
def documented(start_broker):
    page = (Path(__file__).parents[3] / "docs/deployments.md").read_text()
    query = re.search(r"\| Amazon MQ .*?(\?.*?)`", page)[1]
    return start_broker("rabbitmq", config=lambda node: LIMITS).url + query


async def test_a_busy_worker_fills_every_slot_and_starts_each_handler_once(documented, namespace):
    bus, full, started, finished = Bus(documented, namespace=namespace), asyncio.Event(), [], []

    @bus.subscribe("orders", group="g", concurrency=64, prefetch_bytes=2**18)
    async def handle(message: Message[bytes]):
        started.append(message.id)
        await full.wait()
        finished.append(message.id)

    async with bus.running():
        await bus.publish_many("orders", [bytes(100_000)] * 150)
        await until(lambda: len(started) >= 64)
        full.set()
        await until(lambda: len(finished) >= 150)
    assert len(started) == len(set(started)) == 150


async def test_a_message_over_the_limit_is_refused_before_it_is_sent(documented, namespace):
    async with Bus(documented, namespace=namespace) as bus:
        await bus.publish("orders", bytes(500_000))
        with pytest.raises(PublishRefused, match="blob_store"):
            await bus.publish("orders", bytes(600_000))
