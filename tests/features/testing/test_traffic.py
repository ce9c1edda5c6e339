"""A test's view of the port hides no part of it."""

import pytest

from support.waiting import until
from unibus import Bus
from unibus.driver import Receiver, Rewindable, Transport
from unibus.testing import BusTest
from unibus.testing.traffic import WatchedReceiver, WatchedTransport


@pytest.mark.parametrize(
    ("port", "watched"),
    [(Transport, WatchedTransport), (Rewindable, WatchedTransport), (Receiver, WatchedReceiver)],
)
def test_every_part_of_the_port_is_passed_on(port, watched):
    parts = {name for name in vars(port) if not name.startswith("_")}
    assert parts <= set(vars(watched))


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
