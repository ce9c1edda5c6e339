"""The parts of the port that an adapter can take ready made."""

import asyncio
import time

import pytest

from unibus.driver import (
    BufferedReceiver,
    Delivery,
    Disconnected,
    GroupSpec,
    HoldingBrowser,
    NotFound,
    SideQueueState,
    TopicSpec,
)

GROUP = GroupSpec(TopicSpec("orders"), "billing", prefetch_bytes=1000)


class Fed(BufferedReceiver):
    def __init__(self):
        super().__init__(GROUP)
        self.asked, self.released = [], []

    async def request(self, count):
        self.asked.append(count)
        asyncio.get_running_loop().call_soon(self.put, Delivery(b"x" * 250, {}))

    async def stop(self):
        self.put(Delivery(b"late", {}))

    async def release(self, deliveries):
        self.released += [delivery.body for delivery in deliveries]

    ack = extend = release


async def test_a_buffered_receiver_asks_for_no_more_than_its_bytes():
    receiver = Fed()
    assert [len(await receiver.receive(100)) for _ in range(2)] == [1, 1]
    assert receiver.asked == [100, 4]


async def test_a_buffered_receiver_raises_its_first_failure_and_hands_back_what_was_unseen():
    receiver = Fed()
    receiver.put(Delivery(b"early", {}))
    receiver.fail(Disconnected("first"))
    receiver.fail(NotFound("second"))
    with pytest.raises(Disconnected):
        await receiver.receive(1)
    await receiver.close()
    assert receiver.released == [b"early", b"late"]


@pytest.mark.backends("memory", "sqlite")
async def test_a_holding_browser_takes_away_only_what_is_removed(rig, backend):
    transport = await rig.declared(GROUP)
    await rig.send(transport, GROUP, 1, 2, 3)
    browser = HoldingBrowser(await transport.receiver(GROUP, 32), 3)
    await rig.send(transport, GROUP, 4)
    first = await browser.next(2)
    await browser.remove(first[:1])
    assert [entry.body for entry in (*first, *await browser.next(9))] == [b"1", b"2", b"3"]
    assert not await browser.next(9)
    await browser.close()
    left = await rig.take(await rig.join(transport, GROUP), 3)
    assert sorted(delivery.body for delivery in left) == [b"2", b"3", b"4"]


@pytest.mark.backends("memory", "sqlite")
async def test_the_state_on_a_side_queue_stays_small(rig, backend, monkeypatch):
    transport, now = await rig.open(), time.time()
    state = SideQueueState(transport)
    with pytest.raises(NotFound):
        await state.exchange({})
    await state.declare()
    await state.exchange({"paused/a": "{}", "paused/b": "{}", "worker/dead": "0"})
    await state.exchange({"paused/b": None})
    for beat in range(100):
        monkeypatch.setattr(time, "time", lambda at=now + 6 * beat: at)
        await state.exchange({"worker/live": str(beat)})
    assert await SideQueueState(transport).exchange({}) == {"paused/a": "{}", "worker/live": "99"}
    assert (await transport.stats(state._LOG.group)).dead <= 5
