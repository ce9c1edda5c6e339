"""The adapter guide's example, built as a wheel and run on a real Redis."""

import asyncio
import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import redis

from support.waiting import until
from unibus import AccessDenied, Bus, ConfigError, Message, PublishRefused, Reject, Topic
from unibus._engine.connection.backend import Backend
from unibus.bus import engine_of
from unibus.driver import Clock, Envelope, GroupSpec, TopicSpec
from unibus.settings import load_settings
from unibus.testing import contract

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "examples/redis_adapter"

pytestmark = pytest.mark.xdist_group("redis-adapter")


@pytest.fixture
def client(server):
    with redis.Redis.from_url(server("redis")) as client:
        yield client


@pytest.fixture
def address(server, client, namespace, installed):
    yield server("redis")
    for key in client.keys(f"*:{namespace}:*"):
        client.delete(key)


def test_it_passes_the_contract_suite_and_leaves_nothing(site, server, client):
    before = set(client.keys())
    run = subprocess.run(
        [sys.executable, "-m", "unibus", "contract", server("redis"), "--json", "--jobs", "8"],
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
        timeout=230,
    )
    verdicts = [json.loads(line) for line in run.stdout.splitlines()]
    errors = [f"{c['id']}: {c['error']}" for v in verdicts for c in v["cases"] if c["error"]]
    assert (run.returncode, run.stderr) == (0, "") and not errors, "\n".join([*errors, run.stderr])
    statuses = {verdict["promise"]: verdict["status"] for verdict in verdicts}
    assert statuses == dict.fromkeys(contract.PROMISES, "held") | {6: "unsupported"}
    assert set(client.keys()) - before == set()


async def test_a_half_declared_state_goes_with_the_last_topic(address, namespace, client):
    async with Bus(address, namespace=namespace) as bus:
        await bus.publish("t", b"")
        await engine_of(bus).runtime().connection.transport.declare_topic(TopicSpec("unibus-state"))
        await bus.delete_topic("t")
    assert client.keys(f"*{namespace}*") == []


async def test_a_worker_past_its_lease_cannot_settle_what_another_holds(address, namespace):
    settings = load_settings({"url": address, "namespace": namespace})
    transport = Backend.choose(settings, Clock()).transport()
    await transport.open()
    try:
        topic = await transport.declare_topic(TopicSpec("t"))
        await transport.declare_group(group := GroupSpec(topic, "g", lease=600))
        await transport.send(topic, [Envelope(b"m", {}, "token")])
        frozen = await transport.receiver(GroupSpec(topic, "g", lease=0.01), 1)
        [stale] = await frozen.receive(1)
        heir = await transport.receiver(group, 1)
        while not (deliveries := await heir.receive(1)):
            pass
        await frozen.ack([stale])
        assert (stale.lost, deliveries[0].count) == (True, 2)
        # The lease that counts is the holder's, however short the other's is.
        assert await frozen.receive(1) == []
        assert (await transport.stats(group)).in_flight == 1
    finally:
        await transport.close()


async def test_another_producers_entry_is_delivered(address, namespace, client):
    bus, got = Bus(address, namespace=namespace), []

    @bus.subscribe("t", group="g")
    async def handle(message: Message[bytes]):
        got.append((message.id, message.body, dict(message.headers)))

    async with bus.running():
        id = client.xadd(f"unibus-streams:1:{namespace}:t:g:queue", {"colour": b"red\xff"})
        await until(lambda: got)
    assert got == [(id.decode(), b"", {"colour": "red\ufffd"})]


async def test_messages_and_dead_letters_end_with_their_retention(address, namespace, client):
    bus = Bus(address, namespace=namespace, dead_letter_retention=1)
    brief, rejected = Topic("brief", retention=1), asyncio.Event()

    async def reject(body: bytes):
        rejected.set()
        raise Reject("no")

    bus.subscribe(brief, group="idle")(reject)
    bus.subscribe("long", group="busy")(reject)
    async with bus.running(groups=["busy"]):
        await bus.publish(brief, b"")
        await bus.publish("long", b"")
        await rejected.wait()
    async with bus:
        while (await bus.stats(brief, "idle")).ready or (await bus.stats("long", "busy")).dead:
            await asyncio.sleep(0.1)
        assert await bus.dead_letters("long", "busy").list() == []
    for key in "brief:idle:queue", "long:busy:dead":
        stream = client.xinfo_stream(f"unibus-streams:1:{namespace}:{key}")
        assert (stream["entries-added"], stream["length"]) == (1, 0)


@pytest.fixture
def private(start_broker, installed):
    return start_broker("redis")


async def test_a_worker_resumes_after_the_server_was_killed(private):
    bus, got, gate = Bus(private.url, publish_timeout=60), set(), asyncio.Event()

    @bus.subscribe("t", group="g", concurrency=1, prefetch=0, lease=3)
    async def handle(number: int):
        await gate.wait()
        got.add(number)

    async with bus.running():
        await bus.publish_many("t", [1, 2])
        await asyncio.to_thread(private.kill)
        assert not (await bus.health()).ok
        await asyncio.to_thread(private.start)
        gate.set()
        await bus.publish("t", 3)
        await until(lambda: got == {1, 2, 3})


async def test_a_full_server_refuses_publishes_and_can_be_drained(private):
    bus, got = Bus(private.url), []

    @bus.subscribe("t", group="g")
    async def handle(number: int):
        got.append(number)

    async with bus:
        await bus.publish("t", 1)
    with redis.Redis.from_url(private.url) as client:
        client.config_set("maxmemory", 1)
    async with Bus(private.url, publish_timeout=3) as publisher:
        with pytest.raises(PublishRefused, match="maxmemory"):
            await publisher.publish("t", 2)
    async with bus.running():
        await until(lambda: got)
    async with bus:
        stats = await bus.stats("t", "g")
    assert (got, stats.ready, stats.in_flight) == ([1], 0, 0)


async def test_a_wrong_password_is_denied_and_not_quoted(address):
    with pytest.raises(AccessDenied) as caught:
        async with Bus(address.replace("://", "://nobody:hunter2@")):
            pass
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("rest", ["127.0.0.1:1,127.0.0.1:2", "127.0.0.1:1/zero"])
async def test_a_url_has_one_host_and_a_database_number(installed, rest):
    with pytest.raises(ConfigError, match="one host and a database number"):
        async with Bus(f"redis://{rest}"):
            pass


def test_the_guide_quotes_the_real_source():
    guide = (ROOT / "docs/adapters.md").read_text()
    quotes = re.findall(r"<!-- from (\S+) -->\n```\w+\n(.*?)```", guide, re.DOTALL)
    assert len(quotes) == guide.count("<!-- from") > 0
    for path, quote in quotes:
        source = (EXAMPLE / path).read_text()
        assert quote in source or textwrap.indent(quote, "    ") in source, path
