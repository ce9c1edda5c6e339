"""Whatever the event loop is like, and whenever a call is cancelled, nothing is left behind."""

import asyncio
import gc
import itertools
import socket
import sys

import pytest
import sentry_sdk
from sentry_sdk.integrations.asyncio import AsyncioIntegration

from unibus.driver import GroupSpec, SideQueue, TopicSpec

pytestmark = pytest.mark.backends("kafka")

GROUP = GroupSpec(TopicSpec("orders", partitions=1), "g")
TEMPORARY = GroupSpec(GROUP.topic, "tmp", temporary=True)


@pytest.fixture
async def sockets(monkeypatch):
    """Every socket that the loop connects."""
    made, loop = [], asyncio.get_running_loop()
    connect = loop.sock_connect

    async def noting(sock: socket.socket, address):
        made.append(sock)
        await connect(sock, address)

    monkeypatch.setattr(loop, "sock_connect", noting)
    return made


@pytest.fixture
async def complaints():
    """What asyncio would log: unclosed clients, and failures that nobody heard."""
    said = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: said.append(context))
    return said


async def cancel_at(turn, call, monkeypatch):
    """Cancel a call at that turn of the loop. Says whether it was still running."""
    loop, turns = asyncio.get_running_loop(), itertools.count()
    task, run_once = asyncio.create_task(call), loop._run_once

    def counting():
        # A callback in every turn would keep the loop from sleeping, and multiply the turns.
        if next(turns) == turn:
            loop.call_soon(task.cancel)
        run_once()

    with monkeypatch.context() as patch:
        patch.setattr(loop, "_run_once", counting)
        await asyncio.wait([task])
    if not task.cancelled():
        task.result()
    return next(turns) > turn


CALLS = {
    "open": lambda transport, n: transport.open(),
    "receiver": lambda transport, n: transport.receiver(GROUP, 8),
    "temporary": lambda transport, n: transport.receiver(TEMPORARY, 8),
    "browse": lambda transport, n: transport.browse(SideQueue(GROUP)),
    "declare_topic": lambda transport, n: transport.declare_topic(TopicSpec(f"t{n}", partitions=1)),
    "declare_group": lambda transport, n: transport.declare_group(GroupSpec(GROUP.topic, f"g{n}")),
}


@pytest.mark.parametrize("call", CALLS)
async def test_a_call_that_is_cancelled_at_any_turn_leaves_nothing(
    rig, call, sockets, complaints, monkeypatch
):
    keeper = await rig.declared(GROUP)
    await keeper.close()
    await rig.topics()
    for turn in itertools.count():
        before, transport = asyncio.all_tasks(), rig.build()
        sockets.clear()
        if call != "open":
            await transport.open()
        cancelled = await cancel_at(turn, CALLS[call](transport, turn), monkeypatch)
        await transport.close()
        assert asyncio.all_tasks() <= before, f"at turn {turn}"
        assert all(sock.fileno() == -1 for sock in sockets), f"at turn {turn}"
        if not cancelled:
            break
    assert turn > 5
    gc.collect()
    assert not complaints


async def work(rig):
    before, transport = asyncio.all_tasks(), await rig.declared(GROUP)
    receivers = [await transport.receiver(group, 8) for group in (GROUP, TEMPORARY)]
    for destination in (GROUP.topic, SideQueue(GROUP)):
        await rig.send(transport, destination, b"x")
    for receiver in receivers:
        await receiver.ack(await rig.take(receiver, 1))
        await receiver.flush()
    assert (await transport.stats(GROUP)).counts() == {
        "ready": 0,
        "in_flight": 0,
        "delayed": 0,
        "dead": 1,
    }
    await transport.close()
    assert asyncio.all_tasks() <= before


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Eager tasks came with Python 3.12.")
async def test_it_works_with_eager_tasks(rig, complaints):
    asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
    await work(rig)
    assert not complaints


async def test_it_works_under_sentry_and_gives_it_nothing_to_report(rig):
    events = []
    sentry_sdk.init(
        integrations=[AsyncioIntegration()],
        default_integrations=False,
        before_send=lambda event, _: events.append(event),
    )
    try:
        assert asyncio.get_running_loop().get_task_factory() is not None
        await work(rig)
    finally:
        sentry_sdk.get_global_scope().set_client(None)
    assert not events
