"""An application grows from SQLite to PostgreSQL to a broker, by docs/migrating.md."""

import asyncio
from datetime import UTC, datetime

import pytest

from support.waiting import until
from unibus import Bus, Topic

ORDERS = Topic("orders", int, ordered=True, partitions=2)


@pytest.mark.backends("nats")
async def test_a_key_keeps_its_order_over_both_moves(url, server, namespace, tmp_path):
    seen, numbers, go = [], iter(range(100)), asyncio.Event()

    def application(*urls, **settings):
        bus = Bus(list(urls), namespace=namespace, **settings)

        @bus.subscribe(ORDERS, group="billing")
        async def handle(number: int):
            await go.wait()
            seen.append(number)

        return bus

    async def publish(bus):
        for _ in range(5):
            await bus.publish(ORDERS, next(numbers), key="k")

    sqlite, postgres = f"sqlite:///{tmp_path}/bus.db", server("postgres")
    for move, (old, new) in enumerate([(sqlite, postgres), (postgres, url)], 1):
        go.clear()
        async with application(old).running() as before:
            await publish(before)
            async with application(new, old, cutover=datetime.now(UTC)).running() as during:
                await publish(during)
                go.set()
                await until(lambda move=move: len(seen) == 10 * move)
    assert seen == list(range(20))
    async with application(url) as bus:
        await bus.delete_topic(ORDERS)
