"""A gate holds back or paces the calls of a handler."""

import math

from unibus import Batch, Bus, Topic
from unibus._engine.control.gates import Gate
from unibus.bus import engine_of
from unibus.testing import BusTest


class Shut(Gate):
    fetching = False

    def opens_at(self, ahead):
        return math.inf


class OneAMinute(Gate):
    def __init__(self, clock):
        self.clock, self.next = clock, 0.0

    def opens_at(self, ahead):
        return math.inf if ahead else self.next

    def take(self):
        self.next = self.clock.monotonic() + 60


def gates_of(bus):
    return next(iter(engine_of(bus).worker().subscribers)).dispatcher.gates


async def test_held_messages_keep_their_order_and_do_not_delay_a_stop():
    bus, topic, seen, gate = Bus(), Topic("numbers", int, ordered=True), [], Shut()

    @bus.subscribe(topic, group="g")
    async def handle(number: int):
        seen.append(number)

    async with BusTest(bus) as test:
        gates_of(bus).add(gate)
        for number in range(30):
            await bus.publish(topic, number, key="k")
        await test.idle()
        assert seen == []
        gates_of(bus).remove(gate)
        await test.idle()
        assert seen == list(range(30))
        gates_of(bus).add(gate)
        await bus.publish(topic, 30, key="k")
        await test.idle()
    assert len(seen) == 30


async def test_a_batch_is_one_call():
    bus, topic, sizes = Bus(), Topic("numbers", int), []

    @bus.subscribe(topic, group="g", batch_size=5)
    async def handle(batch: Batch[int]):
        sizes.append(len(batch))

    async with BusTest(bus) as test:
        gates_of(bus).add(OneAMinute(engine_of(bus).runtime().clock))
        await bus.publish_many(topic, range(15))
        await test.advance(90)
        assert sizes == [5, 5]
        await test.idle()
        assert sizes == [5, 5, 5]
