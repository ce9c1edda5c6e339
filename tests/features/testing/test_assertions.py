import asyncio

import pytest

from support.waiting import until
from unibus import Batch, Bus, Message
from unibus.testing import BusTest


def asserts(message: Message):
    assert message.attempt > 1, "wrong total"


async def fails(batch: Batch[int]):
    pytest.fail("wrong total")


async def asserts_in_a_task(message: Message):
    async with asyncio.TaskGroup() as group:
        group.create_task(asyncio.to_thread(asserts, message))


@pytest.mark.parametrize(
    ("handler", "kind"),
    [
        (asserts, AssertionError),
        (fails, pytest.fail.Exception),
        (asserts_in_a_task, ExceptionGroup),
    ],
)
def test_an_assertion_in_a_handler_fails_the_test(handler, kind):
    bus = Bus("memory://")
    bus.subscribe("t", group="g")(handler)
    with BusTest(bus) as test:
        bus.sync.publish("t", 1)
        with pytest.raises(kind):
            test.idle()


async def test_it_does_so_also_if_the_test_never_waits_for_idle():
    bus = Bus("memory://")
    bus.subscribe("t", group="g")(asserts)
    with pytest.raises(AssertionError, match="wrong total"):
        async with BusTest(bus) as test:
            await bus.publish("t", 1)
            await until(test.dead)
