"""A timeout says so when this process, and not the broker, was too slow."""

import asyncio
import time

import pytest

from unibus import Bus, PublishUnknown
from unibus._engine.conditions import Conditions
from unibus._engine.connection import connection as module
from unibus._engine.connection.backend import Backend
from unibus.driver import Clock, Disconnected
from unibus.settings import Settings
from unibus_memory.transport import MemoryTransport

OWN_FAULT = "too slow itself"


@pytest.fixture
async def connection():
    connection = module.Connection(
        Backend.choose(Settings(url="memory://"), Clock()), 5, Conditions()
    )
    await connection.open()
    yield connection
    await connection.close()


@pytest.fixture
def punctual(monkeypatch):
    """However loaded the machine is."""
    monkeypatch.setattr(module.LoopLag, "within", lambda self, span: 0)


def block(seconds):
    time.sleep(seconds)


async def test_a_blocked_loop_is_named_at_a_deadline(connection):
    asyncio.get_running_loop().call_soon(block, 0.4)
    with pytest.raises(Disconnected, match=OWN_FAULT):
        await connection.once(asyncio.Event().wait, 0.1)


async def test_a_blocked_loop_is_named_once_in_an_adapters_own_timeout(connection, monkeypatch):
    monkeypatch.setattr(module, "RECENT", 0.2)
    block(0.4)
    error = connection.translate(connection.translate(Disconnected("No answer in time.")))
    assert str(error).count(OWN_FAULT) == 1


async def test_a_silent_broker_alone_gets_the_blame(connection, punctual):
    with pytest.raises(Disconnected, match=r"did not answer within 0.01 s\.$"):
        await connection.once(asyncio.Event().wait, 0.01)


async def test_a_crowd_of_calls_is_named(connection, punctual):
    calls = [connection.once(asyncio.Event().wait, 0.01) for _ in range(60)]
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert "calls under way at once" in str(errors[-1])


async def test_a_blocked_loop_is_named_when_a_publish_times_out(monkeypatch):
    async def silent(*arguments):
        block(0.4)
        await asyncio.Event().wait()

    monkeypatch.setattr(module, "RECENT", 0.2)
    monkeypatch.setattr(MemoryTransport, "send", silent)
    async with Bus("memory://", publish_timeout=0.3) as bus:
        with pytest.raises(PublishUnknown, match=OWN_FAULT):
            await bus.publish("t", 1)
