"""Cancellations and hang-ups leave no task, thread or descriptor, whatever makes the tasks."""

import asyncio
import contextlib
import dataclasses
import itertools
import os
import threading
from urllib.parse import urlsplit

import pytest
import sentry_sdk
from sentry_sdk.integrations.asyncio import AsyncioIntegration

import localbrokers
from support.waiting import until
from unibus.driver import Disconnected, GroupSpec, SideQueue, TopicSpec

pytestmark = pytest.mark.backends("memory", "sqlite", "nats")

GROUP = GroupSpec(TopicSpec("orders"), "billing")
CALLS = {
    "open": lambda transport: transport.open(),
    "declare_topic": lambda transport: transport.declare_topic(GROUP.topic),
    "declare_group": lambda transport: transport.declare_group(GROUP),
    "receiver": lambda transport: transport.receiver(GROUP, 10),
    "temporary": lambda transport: transport.receiver(
        dataclasses.replace(GROUP, name=os.urandom(8).hex(), temporary=True), 10
    ),
    "browse": lambda transport: transport.browse(SideQueue(GROUP)),
    "close": lambda transport: transport.close(),
}


@pytest.fixture(params=["plain", "sentry", *["eager"] * hasattr(asyncio, "eager_task_factory")])
async def factory(request):
    loop = asyncio.get_running_loop()
    if request.param == "eager":
        loop.set_task_factory(asyncio.eager_task_factory)
    elif request.param == "sentry":
        AsyncioIntegration.setup_once()
        assert loop.get_task_factory() is not None
    with sentry_sdk.isolation_scope() as scope:
        if request.param == "sentry":
            integrations = [AsyncioIntegration()]
            scope.set_client(
                sentry_sdk.Client(dsn="", default_integrations=False, integrations=integrations)
            )
        yield
    loop.set_task_factory(None)


def holdings():
    # The loop's own pool of threads lasts as long as the loop.
    threads = {thread for thread in threading.enumerate() if not thread.name.startswith("asyncio")}
    return {*asyncio.all_tasks(), *threads, *os.listdir("/dev/fd")}


@pytest.mark.parametrize("call", CALLS)
async def test_a_call_that_is_cancelled_at_any_turn_leaves_nothing(rig, factory, call, monkeypatch):
    await (await rig.declared(GROUP)).close()
    transport, before = rig.build(), holdings()
    loop = asyncio.get_running_loop()
    call_soon = loop.call_soon

    for turns in itertools.count():
        if call != "open":
            await transport.open()
        task, steps = asyncio.create_task(CALLS[call](transport)), itertools.count()

        # Counting scheduled callbacks, unlike spinning, skips the turns in which nothing happens.
        def counting(*args, task=task, steps=steps, turns=turns, **more):
            if next(steps) == turns:
                call_soon(task.cancel)
            return call_soon(*args, **more)

        with monkeypatch.context() as patch:
            patch.setattr(loop, "call_soon", counting)
            await asyncio.wait([task])
        if not task.cancelled() and hasattr(task.result(), "close"):
            await task.result().close()
        await transport.close()
        assert holdings() <= before, f"Cancelled at step {turns}"
        if next(steps) <= turns:
            break


@pytest.mark.backends("nats")
@pytest.mark.parametrize("busy", [False, True], ids=["idle", "writing"])
async def test_a_hang_up_is_noticed(rig, url, factory, busy):
    await (await rig.declared(GROUP)).close()
    before = asyncio.all_tasks()
    with localbrokers.Proxy(urlsplit(url).port) as proxy:
        transport = await rig.open(f"nats://127.0.0.1:{proxy.port}")
        await rig.send(transport, GROUP.topic, b"held")
        receiver = await transport.receiver(GROUP, 10)
        (held,) = await rig.take(receiver, 1)
        proxy.cut()
        with contextlib.suppress(Disconnected):
            async with asyncio.timeout(20):
                while busy:
                    await receiver.ack([held])
                    await asyncio.sleep(0)
        if not busy:
            await until(lambda: held.lost)
        await receiver.close()
        await transport.close()
    assert asyncio.all_tasks() == before
