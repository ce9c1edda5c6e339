"""What a worker held when its connection broke: back at once if that is safe, and never else."""

import asyncio
import contextlib
import gc
import socket

import pytest

import localbrokers
from support.waiting import until
from unibus.driver import Disconnected, Envelope, GroupSpec, TopicSpec, UnibusError

pytestmark = pytest.mark.xdist_group("nats-private")

PLAIN = GroupSpec(TopicSpec("orders"), "billing", lease=300)
ORDERED = GroupSpec(TopicSpec("ledger", ordered=True, partitions=1), "billing", lease=300)


@pytest.fixture(scope="module")
def broker(start_broker):
    return start_broker("nats", config=lambda node: "max_payload: 131072")


@pytest.fixture
def url(broker):
    return broker.url


@pytest.fixture
def proxy(broker):
    with localbrokers.Proxy(broker.nodes[0].port) as proxy:
        proxy.url = f"nats://127.0.0.1:{proxy.port}"
        yield proxy


async def lose(receiver):
    with pytest.raises(Disconnected):
        async with asyncio.timeout(10):
            await receiver.receive(1)
    await receiver.close()


async def test_the_size_limit_is_the_servers(rig, broker):
    assert (await rig.open(broker.url)).max_message_bytes == 120 * 1024
    assert (await rig.open(broker.url, max_payload=65536)).max_message_bytes == 56 * 1024


@pytest.mark.parametrize("group", [PLAIN, ORDERED], ids=["plain", "ordered"])
@pytest.mark.parametrize("fault", ["cut", "shutdown", "kill"])
async def test_a_held_message_comes_back_long_before_its_lease_ends(
    rig, broker, proxy, group, fault
):
    transport = await rig.declared(group, url=proxy.url)
    await rig.send(transport, group.topic, b"held", partition=0 if group.topic.ordered else None)
    receiver = await rig.join(transport, group)
    (held,) = await rig.take(receiver, 1)
    if fault == "cut":
        proxy.cut()
    else:
        getattr(broker, fault)()
        broker.start()
    await until(lambda: held.lost)
    await lose(receiver)
    await transport.open()
    assert (await rig.take(await rig.join(transport, group), 1))[0].body == b"held"


async def test_a_partition_flows_again_after_a_kill_that_forgot_acknowledgements(rig, broker):
    transport = await rig.declared(ORDERED, url=broker.url)
    await rig.send(transport, ORDERED.topic, *(b"%d" % n for n in range(200)), partition=0)
    receiver = await rig.join(transport, ORDERED)
    for _ in range(150):
        await receiver.ack(await rig.take(receiver, 1))
    await rig.take(receiver, 1)
    broker.kill()
    broker.start()
    await lose(receiver)
    await transport.open()
    receiver, seen = await rig.join(transport, ORDERED), []
    while 199 not in seen:
        (delivery,) = await rig.take(receiver, 1)
        seen.append(int(delivery.body))
        await receiver.ack([delivery])
    assert seen[0] <= 150
    assert seen == list(range(seen[0], 200))


async def test_a_reset_under_load_fails_sends_and_leaves_no_task(rig, proxy, caplog):
    transport = await rig.declared(PLAIN, url=proxy.url)
    await transport.close()
    before = asyncio.all_tasks()

    async def flood():
        with contextlib.suppress(UnibusError):
            while True:
                await transport.send(PLAIN.topic, [Envelope(b"x", {}, "same")])

    for _ in range(10):
        await transport.open()
        receiver = await transport.receiver(PLAIN, 1)
        async with asyncio.timeout(10), asyncio.TaskGroup() as tasks:
            for _ in range(20):
                tasks.create_task(flood())
                await asyncio.sleep(0)
            proxy.cut()
        await receiver.close()
        await transport.close()
    gc.collect()
    assert asyncio.all_tasks() == before
    assert [record for record in caplog.records if record.name.startswith("nats")] == []
    assert "never retrieved" not in caplog.text


async def test_hosts_that_are_down_or_silent_are_passed_over(rig, broker, proxy):
    proxy.stall()
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(Disconnected, match=down):
            await rig.open(f"nats://{down}")
        transport = await rig.open(f"{proxy.url},{down},{broker.nodes[0].address}")
    await transport.check()
