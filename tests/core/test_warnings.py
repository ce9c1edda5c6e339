"""What would otherwise go unseen shows in `health().warnings` and, once, in the log."""

import asyncio
import time

import pytest

from support.waiting import until
from unibus import Bus, Topic, Unsupported
from unibus.driver import Clock, GroupSpec, TopicSpec
from unibus_memory.transport import MemoryTransport


async def warning(bus, subject):
    async def present():
        return (await bus.health()).warnings.get(subject)

    return await until(present)


async def test_a_backlog_near_its_retention_is_warned_of_until_it_has_gone(bus, monkeypatch):
    topic, go = Topic("t", retention=1000), asyncio.Event()
    monkeypatch.setattr("unibus._engine.consume.monitor._COUNT_INTERVAL", 0.01)

    @bus.subscribe(topic, group="g", lease=3600)
    async def handler(number: int):
        await go.wait()

    async def calm():
        return not (await bus.health()).warnings

    async with bus.running():
        await bus.publish(topic, 1)
        assert await calm()
        monkeypatch.setattr(Clock, "now", lambda _: time.time() + 800)
        assert "keeps messages for 1,000 s" in await warning(bus, "t/g")
        assert (await bus.health()).ok
        go.set()
        await until(calm)


async def test_messages_past_their_ttl_are_warned_of_once(bus, monkeypatch, caplog):
    bus.subscribe("t", group="g")(print)
    async with bus:
        with monkeypatch.context() as slow_clock:
            slow_clock.setattr(Clock, "now", lambda _: time.time() - 90)
            for number in range(5):
                await bus.publish("t", number, ttl=30)
        async with bus.running():
            assert "publisher's clock" in await warning(bus, "t/g")
    assert [record.levelname for record in caplog.records] == ["WARNING"]


async def test_a_publish_to_a_mistyped_name_says_that_nobody_gets_it(bus, caplog):
    bus.subscribe("order.placed", group="g")(print)
    async with bus:
        for name in ("order.placed", "order.palced", "order.palced"):
            await bus.publish(name, 1)
        (subject, text), *others = (await bus.health()).warnings.items()
    assert (subject, others, len(caplog.records)) == ("order.palced", [], 1)
    assert text.endswith('Did you mean "order.placed"?')


@pytest.fixture
def transports(monkeypatch):
    opened, original = [], MemoryTransport.open

    async def record(self):
        opened.append(self)
        await original(self)

    monkeypatch.setattr(MemoryTransport, "open", record)
    return opened


async def test_what_an_adapter_reports_lost_is_added_up_and_rarely_logged(bus, transports, caplog):
    async with bus:
        for _ in range(100):
            transports[0].config.notices.lost(GroupSpec(TopicSpec("t"), "g"), 10, "retention")
        assert "removed 1,000 of this group's messages" in await warning(bus, "t/g")
    assert {record.levelname for record in caplog.records} == {"ERROR"}
    assert len(caplog.records) < 10


async def test_what_only_this_server_lacks_is_unsupported(memory_url, monkeypatch):
    monkeypatch.setattr(MemoryTransport, "lacks", {"priorities": "It is too old."})
    async with Bus(memory_url) as bus:
        with pytest.raises(Unsupported, match=r"this server does not support\. It is too old"):
            await bus.publish("t", 1, priority=5)
