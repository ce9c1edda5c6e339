"""The parts of the port that an adapter can take ready made."""

import asyncio
import time
from dataclasses import replace

import pytest

import unibus_memory
from support.waiting import until
from unibus import Reject
from unibus.driver import (
    BufferedReceiver,
    Delivery,
    Disconnected,
    GroupSpec,
    HoldingBrowser,
    NotFound,
    SideQueueState,
    TopicSpec,
    Transport,
)
from unibus_memory.transport import MemoryTransport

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


class Bare(Transport):
    """Has the methods that every adapter must write, and none of the ready-made parts."""

    def __init__(self, config):
        super().__init__(config)
        self.inner = MemoryTransport(config)

    def open(self):
        return self.inner.open()

    def close(self):
        return self.inner.close()

    def check(self):
        return self.inner.check()

    def describe(self, topic):
        return self.inner.describe(topic)

    def declare_topic(self, topic):
        return self.inner.declare_topic(topic)

    def declare_group(self, group):
        return self.inner.declare_group(group)

    def delete_group(self, topic, group):
        return self.inner.delete_group(topic, group)

    def delete_topic(self, topic):
        return self.inner.delete_topic(topic)

    def plan(self, target):
        return self.inner.plan(target)

    def send(self, destination, batch):
        return self.inner.send(destination, batch)

    def receiver(self, group, window):
        return self.inner.receiver(group, window)

    def browse(self, queue):
        return self.inner.browse(queue)

    def stats(self, group):
        return self.inner.stats(group)


@pytest.mark.backends("memory")
async def test_an_adapter_needs_none_of_them(rig, backend, monkeypatch):
    bare = replace(unibus_memory.ADAPTER, transport=f"{__name__}:Bare")
    monkeypatch.setattr(unibus_memory, "ADAPTER", bare)
    bus = rig.bus()

    @bus.subscribe("orders", group="billing")
    async def reject(body: bytes):
        raise Reject("no")

    async with bus.running():
        await bus.publish("orders", b"x")
        await until(bus.dead_letters("orders", "billing").list)
        assert (await bus.stats("orders", "billing")).dead == 1
