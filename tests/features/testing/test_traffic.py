"""A test's view of the port hides no part of it."""

from support.waiting import until
from unibus import Bus
from unibus.testing import BusTest


async def test_a_replay_reaches_the_backend(tmp_path):
    bus, seen = Bus("memory://"), []

    @bus.subscribe("t", group="g")
    async def handle(number: int):
        seen.append(number)

    async with BusTest(bus, url=f"sqlite:///{tmp_path}/bus.db") as test:
        await bus.publish("t", 1)
        await test.idle()
        await bus.replay("t", "g", "earliest")
        await until(lambda: seen == [1, 1])
