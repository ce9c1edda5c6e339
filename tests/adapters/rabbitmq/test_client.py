"""What client/ assumes of aiormq and pamqp. A failure means that a workaround needs a look.

Alarms, and the text of a refused login, need a private broker and are in test_secured.py.
"""

import asyncio
import contextlib
import inspect
import itertools
import logging
import random
import re

import aiormq
import pamqp.frame
import pytest
from pamqp.header import ContentHeader

import localbrokers
from support.rig import envelope
from support.waiting import until
from unibus.driver import Disconnected, GroupSpec, SideQueue, TopicSpec, UnibusError
from unibus_rabbitmq.client.connection import Dialer
from unibus_rabbitmq.client.sockets import PacedReader, Repairer, Socket

pytestmark = pytest.mark.backends("rabbitmq")

TOPIC = TopicSpec("orders")
GROUP = GroupSpec(TOPIC, "g")


@pytest.fixture
async def connection(rig):
    dialer = Dialer(rig.build().config)
    rig.push_async_callback(dialer.close)
    return await dialer.connect("test", 15)


async def test_the_clients_queues_have_no_bound(connection):
    channel = await connection.channel()
    assert aiormq.Connection.FRAME_BUFFER_SIZE > 0
    assert (connection.client.write_queue.maxsize, channel.frames.maxsize) == (0, 0)


async def test_channel_numbers_wrap_at_the_brokers_limit_and_skip_those_in_use(connection):
    connection.client.connection_tune.channel_max = 3
    first, second, third = [await connection.channel() for _ in range(3)]
    with pytest.raises(UnibusError, match="Raise its channel_max"):
        await connection.channel()
    await connection.close_channel(second)
    assert [first.number, (await connection.channel()).number, third.number] == [1, 2, 3]


async def test_an_alarm_and_its_reason_are_read_from_the_client(rig, monkeypatch):
    readers, feed = [], PacedReader.feed_data
    monkeypatch.setattr(PacedReader, "feed_data", lambda r, d: (readers.append(r), feed(r, d)))
    transport = await rig.open()
    publishing = readers[-1]
    publishing.feed_data(pamqp.frame.marshal(aiormq.spec.Connection.Blocked("low on luck"), 0))
    with pytest.raises(UnibusError, match=r"alarm \(low on luck\)"):
        await transport.check()
    publishing.feed_data(pamqp.frame.marshal(aiormq.spec.Connection.Unblocked(), 0))
    await transport.check()


async def test_the_applications_own_use_of_the_client_is_still_logged(rig, url, caplog):
    caplog.set_level(logging.DEBUG, "aiormq")
    await (await rig.open()).close()
    assert not caplog.records
    async with aiormq.connect(url):
        assert caplog.records


async def test_a_login_that_the_broker_does_not_offer_names_those_that_it_does(rig, monkeypatch):
    monkeypatch.setattr(type(rig.build().config.options), "ssl_context", lambda *_, **__: None)
    with pytest.raises(UnibusError, match=r"only offers .*PLAIN"):
        await rig.open(auth="external", tls_cert="unread.pem")


def test_a_property_that_pamqp_cannot_decode_still_needs_repair():
    header = ContentHeader(0, 0, aiormq.spec.Basic.Properties(correlation_id="??"))
    frame = pamqp.frame.marshal(header, 1).replace(b"??", b"\xff\xfe")
    with pytest.raises(pamqp.exceptions.UnmarshalingException):
        pamqp.frame.unmarshal(frame)
    repaired = pamqp.frame.unmarshal(Repairer().feed(frame))[2]
    assert repaired.properties.headers == {"amqp-raw-correlation-id": "//4="}


def test_the_client_reads_its_socket_in_the_ways_that_the_paced_reader_serves():
    calls = re.findall(r"reader\.(\w+)\(", inspect.getsource(aiormq.connection))
    # Its one `read` only fills an error's text.
    assert set(calls) == {"at_eof", "readexactly", "read"}
    assert calls.count("read") == 1


CALLS = {
    "open": lambda transport: transport.open(),
    "receiver": lambda transport: transport.receiver(GROUP, 4),
    "browse": lambda transport: transport.browse(SideQueue(GROUP)),
    "send": lambda transport: transport.send(TOPIC, [envelope("a"), envelope("b")]),
    "declare_topic": lambda transport: transport.declare_topic(TOPIC),
    "declare_group": lambda transport: transport.declare_group(GROUP),
}


@pytest.fixture
def sockets(monkeypatch):
    """The writer of every socket that is opened from now on."""
    writers, create = [], Socket.create

    async def remember(self, *args, **kwargs):
        reader, writer = await create(self, *args, **kwargs)
        writers.append(writer)
        return reader, writer

    monkeypatch.setattr(Socket, "create", remember)
    return writers


@contextlib.contextmanager
def at_turn(number, action):
    """Act in that turn of the loop. Turns in which it waits for the broker are not added."""
    loop, turns = asyncio.get_running_loop(), itertools.count()
    run_once = loop._run_once

    def counted():
        if next(turns) == number:
            loop.call_soon(action)
        run_once()

    loop._run_once = counted
    try:
        yield
    finally:
        del loop._run_once


@pytest.mark.parametrize("call", CALLS)
async def test_a_call_cancelled_at_any_turn_leaves_nothing_once_closed(rig, sockets, call, caplog):
    await (await rig.declared(GROUP)).close()
    transport, before = rig.build(), asyncio.all_tasks()
    for turn in itertools.count():
        if call != "open":
            await transport.open()
        task = asyncio.create_task(CALLS[call](transport))
        with at_turn(turn, task.cancel):
            await asyncio.wait([task])
        await transport.close()
        assert asyncio.all_tasks() == before, f"after turn {turn}"
        assert all(writer.is_closing() for writer in sockets), f"after turn {turn}"
        if not task.cancelled():
            task.result()
            break
    assert turn > 5
    assert not caplog.records


async def test_closing_ends_a_handshake_with_a_silent_broker(rig, url, sockets):
    host, port = rig.build().config.url.addresses(5672)[0]
    with localbrokers.Proxy(port) as proxy:
        proxy.stall()
        transport = rig.build(url.replace(f"{host}:{port}", f"127.0.0.1:{proxy.port}"))
        before, opening = asyncio.all_tasks(), asyncio.create_task(transport.open())
        await until(lambda: sockets)
        await transport.close()
        with pytest.raises(Disconnected, match="was closed"):
            await opening
        assert asyncio.all_tasks() == before


@pytest.mark.parametrize("seed", range(10))
async def test_reads_of_any_size_give_the_bytes_in_order(seed):
    chance, reader = random.Random(seed), PacedReader()
    sizes = [chance.choice([0, 1, 7, 300, 8192, 40_000]) for _ in range(60)]
    data = chance.randbytes(sum(sizes))

    async def feed():
        at = 0
        while at < len(data):
            size = chance.choice([1, 100, 9000, 70_000])
            reader.feed_data(data[at : at + size])
            at += size
            await asyncio.sleep(0)
        reader.feed_eof()

    feeding = asyncio.create_task(feed())
    parts = [await reader.readexactly(size) for size in sizes]
    await feeding
    assert list(map(len, parts)) == sizes
    assert b"".join(parts) == data
    assert reader.at_eof() and reader.unread == 0


async def test_the_end_comes_only_after_the_last_byte():
    reader = PacedReader()
    reader.feed_data(b"abcd")
    reader.feed_eof()
    assert await reader.readexactly(2) == b"ab"
    assert not reader.at_eof()
    with pytest.raises(asyncio.IncompleteReadError):
        await reader.readexactly(3)
