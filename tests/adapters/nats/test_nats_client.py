"""What the adapter's client/ works around or relies on in nats-py.

A failure means that the client has changed: mend the workaround, or delete it.
"""

import asyncio
import contextlib
import inspect
import json
import random
import socket

import nats
import pytest
from nats.aio.client import Client

from support.waiting import until
from unibus.driver import Unsupported
from unibus_nats import wire
from unibus_nats.client import internals
from unibus_nats.client.connection import of_connecting, violation
from unibus_nats.client.internals import QuickClient

pytestmark = pytest.mark.backends("nats")


class Script:
    """A server that greets a client and answers its pings, and otherwise does as it is told."""

    version = "2.12.0"
    greeting = b"PONG\r\n"
    deaf = False

    def __init__(self):
        self.lines, self.writers, self.tasks = [], [], []

    async def serve(self, reader, writer):
        self.writers.append(writer)
        self.tasks.append(asyncio.current_task())
        info = {"version": self.version, "max_payload": 2**26, "auth_required": True, "nonce": "n"}
        writer.write(b"INFO %b\r\n" % json.dumps(info).encode())
        answer = self.greeting
        with contextlib.suppress(ConnectionError):
            while line := await reader.readline():
                self.lines.append(line.strip())
                if line == b"PING\r\n":
                    writer.write(answer)
                    answer = b"PONG\r\n"
                    if self.deaf:
                        return


@pytest.fixture
async def script(backend):
    script = Script()
    async with await asyncio.start_server(script.serve, "127.0.0.1", 0) as server:
        script.url = f"nats://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        yield script
        for writer in script.writers:
            writer.transport.abort()
        await asyncio.gather(*script.tasks)


@pytest.fixture
async def client():
    client = Client()
    yield client
    internals.abort_socket(client)
    await internals.end(internals.tasks_of(client))


async def ignore(_): ...


async def test_every_task_of_a_client_and_a_subscription_is_among_their_attributes(plain, url):
    before = asyncio.all_tasks()
    client = await plain(url)
    assert internals.tasks_of(client) == asyncio.all_tasks() - before != set()
    before = asyncio.all_tasks()
    subscription = await client.subscribe(client.new_inbox(), cb=ignore)
    assert internals.tasks_of(subscription) == asyncio.all_tasks() - before != set()


async def test_a_reset_with_a_write_pending_makes_no_callback(client, script):
    closed = []

    async def on_closed():
        closed.append(True)

    await client.connect(script.url, allow_reconnect=False, error_cb=ignore, closed_cb=on_closed)
    subscription = await client.subscribe("a", cb=ignore)
    internals.abort_socket(client)
    while not client.is_closed:
        with contextlib.suppress(nats.errors.Error):
            await client.publish("a")
        await asyncio.sleep(0)
    await asyncio.wait(internals.tasks_of(client), timeout=20)
    await internals.end(internals.tasks_of(client))
    assert not closed
    assert not any(task.done() for task in internals.tasks_of(subscription))
    await internals.end(internals.tasks_of(subscription))


async def test_closing_waits_for_a_deaf_server_until_the_socket_is_aborted(client, script):
    script.deaf = True
    await client.connect(script.url, allow_reconnect=False, error_cb=ignore, pending_size=0)
    await client.publish("a", bytes(2**25))
    await until(lambda: not client.pending_data_size)
    closing = asyncio.create_task(client.close())
    assert not (await asyncio.wait([closing], timeout=0.1))[0]
    internals.abort_socket(client)
    await asyncio.wait_for(closing, 20)


async def test_with_a_pending_limit_a_publish_swallows_its_cancellation(client, script):
    await client.connect(script.url, allow_reconnect=False, pending_size=1)
    publishing = asyncio.create_task(client.publish("a", b"body"))
    await asyncio.sleep(0)
    assert publishing.cancel()
    assert await publishing is None


async def test_without_limits_publishing_and_subscribing_never_wait(client, script):
    await client.connect(script.url, allow_reconnect=False, pending_size=0, flusher_queue_size=0)
    turned = []
    asyncio.get_running_loop().call_soon(turned.append, True)
    for _ in range(1100):
        await client.publish("a", bytes(4096))
        await client.subscribe("a")
    assert not turned


async def test_a_ping_overtakes_what_is_queued(client, script):
    await client.connect(script.url, allow_reconnect=False)
    await client.publish("a", b"body")
    await client.flush()
    await client.flush()
    assert [line.split()[0] for line in script.lines[2:]] == [b"PING", b"PUB", b"body", b"PING"]


async def test_a_ping_is_left_waiting_when_the_connection_breaks(client, script):
    script.deaf = True
    await client.connect(script.url, allow_reconnect=False, error_cb=ignore)
    ping = asyncio.create_task(client.flush(3600))
    await asyncio.sleep(0)
    script.writers[0].close()
    await until(lambda: client.is_closed)
    assert not ping.done()
    await internals.end([ping])


async def test_only_an_error_callback_that_raises_ends_the_tries_at_one_host(client, backend):
    tries = []

    async def give_up_at_the_third(error):
        tries.append(error)
        if len(tries) >= 3:
            raise error

    with socket.socket() as closed, pytest.raises(ConnectionRefusedError):
        closed.bind(("127.0.0.1", 0))
        await client.connect(
            f"nats://127.0.0.1:{closed.getsockname()[1]}",
            allow_reconnect=False,
            reconnect_time_wait=0,
            error_cb=give_up_at_the_third,
        )
    assert len(tries) >= 3


async def test_a_refused_login_is_known_only_by_its_text(client, script):
    script.greeting = b"-ERR 'Authorization Violation'\r\n"
    with pytest.raises(nats.errors.Error) as caught:
        await client.connect(script.url, allow_reconnect=False, error_cb=ignore)
    assert type(caught.value) is nats.errors.Error
    assert "rejected me" in str(of_connecting(caught.value, "here", "me"))


async def test_a_missing_permission_is_known_only_by_its_text_in_lower_case(client, script):
    errors = asyncio.Queue()
    await client.connect(script.url, allow_reconnect=False, error_cb=errors.put)
    script.writers[0].write(b"""-ERR 'Permissions Violation for Publish to "$JS.A"'\r\n""")
    error = await asyncio.wait_for(errors.get(), 20)
    assert type(error) is nats.errors.Error and "$js.a" in str(error)
    assert violation(error) == ("publish", "$js.a")


def test_the_client_takes_no_public_key_and_signs_with_another_package():
    assert not {"nkey", "public_nkey"} & set(inspect.signature(Client.connect).parameters)
    assert "import nkeys" in inspect.getsource(Client._setup_nkeys_seed_connect)


async def test_a_server_below_the_minimum_is_refused_in_one_line(rig, script):
    script.version = "2.11.9"
    with pytest.raises(Unsupported, match=r"\ANATS at .* is version 2\.11\..* 2\.12 or later\.\Z"):
        async with rig.bus(script.url):
            pass
    assert len(script.writers) == 1


def test_headers_are_read_exactly_as_the_client_reads_them():
    chance = random.Random(1)
    parts = [b"a", b"ce-id", b":", b": ", b" ", b"\t", b"\r\n", b"\n", b"\x1c", b"\xff", b"\xc3"]
    parts += ["é".encode(), "\u2003".encode()]
    for _ in range(2000):
        block = b"".join(chance.choices(parts, k=12))
        assert QuickClient._parse_header_lines(block) == Client._parse_header_lines(block)


async def test_headers_are_written_exactly_as_the_client_writes_them():
    async def written(client, headers):
        await client._send_publish("subject", "reply", b"body", 4, headers)
        return client._pending

    values = ["plain", "é: €", " padded ", "a\r\nNats-Rollup: all", "\u00a0", ""]
    encoded = [wire.encode({"ce-id": value, "name": value}, {}) for value in values]
    for headers in (None, {}, {"name": "a\r\nb: c"}, *encoded):
        assert await written(QuickClient(), headers) == await written(Client(), headers)
