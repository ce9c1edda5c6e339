"""Opening the file, sharing it, and what can go wrong with it."""

import asyncio
import contextlib
import os
import sqlite3
import sys
import threading

import pytest

from support.waiting import until
from unibus import BrokerError, Bus
from unibus.driver import (
    AccessDenied,
    Busy,
    ConfigError,
    Disconnected,
    Envelope,
    NotFound,
    SideQueue,
)

CHILD = """
import asyncio, sys
from unibus.driver import Config, Envelope, GroupSpec, TopicSpec, Url
from unibus_sqlite.settings import SqliteOptions
from unibus_sqlite.transport import SqliteTransport

async def main(path, role):
    url = Url.parse(f"sqlite:///{path}")
    transport = SqliteTransport(Config(url=url, namespace="test", options=SqliteOptions()))
    print("ready", flush=True)
    sys.stdin.readline()
    await transport.open()
    group = GroupSpec(await transport.declare_topic(TopicSpec("t")), "g")
    await transport.declare_group(group)
    for n in range(20):
        await transport.send(group.topic, [Envelope(f"{role}{n}".encode(), {}, "token")])
    if role == "hold":
        await (await transport.receiver(group, 10)).receive(5)
        print("holding", flush=True)
        await asyncio.sleep(60)
    await transport.close()

asyncio.run(main(*sys.argv[1:]))
"""


async def children(rig, *roles):
    pipe = asyncio.subprocess.PIPE
    started = [
        await asyncio.create_subprocess_exec(
            sys.executable, "-c", CHILD, rig.path, role, stdin=pipe, stdout=pipe
        )
        for role in roles
    ]
    for child in started:
        assert await child.stdout.readline() == b"ready\n"
    for child in started:
        child.stdin.close()
    return started


@pytest.mark.slow
async def test_processes_race_to_create_the_file_and_share_it(rig):
    started = await children(rig, *"abcd")
    transport = await rig.open()
    receiver = await transport.receiver(await rig.group(transport), 100)
    assert [await child.wait() for child in started] == [0] * 4
    got = await rig.take(receiver, 80)
    assert len({delivery.body for delivery in got}) == 80
    assert rig.sql("PRAGMA auto_vacuum") == [(2,)]


async def test_many_connections_race_to_create_a_file(rig):
    for n in range(10):
        url = f"sqlite:///{rig.path}{n}"
        transports = await asyncio.gather(*(rig.open(url) for _ in range(6)))
        groups = await asyncio.gather(*(rig.group(transport) for transport in transports))
        assert len(set(groups)) == 1
        await asyncio.gather(*(transport.close() for transport in transports))


async def test_an_idle_receiver_notices_another_process(rig):
    transport = await rig.open()
    receiver = await transport.receiver(await rig.group(transport), 100)
    waiting = asyncio.create_task(rig.take(receiver, 20))
    (child,) = await children(rig, "a")
    assert len(await waiting) == 20
    assert await child.wait() == 0


async def test_a_killed_worker_loses_nothing_and_its_deliveries_are_counted(rig):
    (child,) = await children(rig, "hold")
    assert await child.stdout.readline() == b"holding\n"
    child.kill()
    await child.wait()
    transport = await rig.open()
    receiver = await transport.receiver(await rig.group(transport), 100)
    await receiver.ack(free := await receiver.receive(100))
    assert [delivery.count for delivery in free] == [1] * 15
    rig.clock.ahead = 31
    assert [delivery.count for delivery in await receiver.receive(100)] == [2] * 5


async def test_a_relative_path_is_settled_at_once_and_its_folders_are_made(rig, monkeypatch):
    monkeypatch.chdir(rig.path.parent)
    transport = rig.build("sqlite:///a b/c%3F/bus.db")
    monkeypatch.chdir("/")
    await transport.open()
    assert (rig.path.parent / "a b/c?/bus.db").is_file()


@pytest.mark.parametrize(
    "url", ["sqlite://bus.db", "sqlite://", "sqlite:///", "sqlite:///:memory:"]
)
def test_a_url_without_a_file_is_refused(rig, url):
    with pytest.raises(ConfigError, match=r"names? a file"):
        rig.build(url)


async def test_a_path_that_cannot_be_a_database_is_refused_and_left_alone(rig):
    rig.path.write_text(text := "Somebody's notes.\n" * 50)
    with pytest.raises(ConfigError, match="not a SQLite database"):
        await rig.open()
    with pytest.raises(ConfigError, match="not a folder"):
        await rig.open(f"sqlite:///{rig.path}/bus.db")
    with pytest.raises(ConfigError, match="is a folder"):
        await rig.open(f"sqlite:///{rig.path.parent}")
    assert rig.path.read_text() == text


async def test_a_file_that_may_not_be_written_is_denied(rig):
    transport = await rig.open()
    await transport._file.read(lambda db: db.execute("PRAGMA query_only = 1").fetchall())
    with pytest.raises(AccessDenied, match="must be writable"):
        await rig.group(transport)


async def test_a_newer_format_is_refused(rig):
    await (await rig.open()).close()
    rig.sql("UPDATE unibus_formats SET version = 2")
    with pytest.raises(ConfigError, match=r"format 2.*Upgrade unibus"):
        await rig.open()


@pytest.mark.parametrize("table", ["unibus_formats", "unibus_messages"])
async def test_somebody_elses_table_of_our_name_is_refused(rig, table):
    rig.sql(f"CREATE TABLE {table} (theirs)")
    with pytest.raises(ConfigError, match="unibus did not make"):
        await rig.open()
    assert rig.sql("SELECT name FROM sqlite_master") == [(table,)]


async def test_the_applications_tables_can_share_the_file(rig):
    rig.sql("CREATE TABLE messages AS SELECT 'mine'")
    rig.sql("PRAGMA user_version = 7")
    await rig.group(await rig.open())
    assert rig.sql("SELECT * FROM messages") == [("mine",)]
    assert rig.sql("PRAGMA user_version") == [(7,)]


async def test_without_provisioning_no_file_is_made(rig):
    with pytest.raises(ConfigError, match="unibus declare"):
        await rig.open(provision=False)
    assert not rig.path.exists()
    await rig.group(await rig.open())
    assert await (await rig.open(provision=False)).describe("t")


async def test_a_held_lock_is_reported_and_ridden_out(rig):
    transport = await rig.open(busy_timeout=0.05)
    group = await rig.group(transport)
    receiver = await transport.receiver(group, 10)
    await rig.send(transport, group.topic, *[b"a", b"b"])
    held = await receiver.receive(1)
    with contextlib.closing(sqlite3.connect(rig.path)) as other:
        other.execute("BEGIN IMMEDIATE")
        waiting = asyncio.gather(receiver.ack(held), receiver.receive(1))
        with pytest.raises(Busy, match="held its lock"):
            await rig.send(transport, group.topic, *[b"refused"])
        with pytest.raises(Busy):
            await transport.check()
    assert (await waiting)[1][0].body == b"b"
    await transport.check()
    assert rig.rows("messages") == 1


async def test_a_full_disk_stores_nothing_of_a_batch(rig):
    transport = await rig.open()
    group = await rig.group(transport)
    await transport._file.read(lambda db: db.execute("PRAGMA max_page_count = 50").fetchall())
    with pytest.raises(Busy, match="disk is full"):
        await rig.send(transport, group.topic, *[b"small", b"x" * 500_000])
    assert rig.rows("messages") == 0
    await rig.send(transport, group.topic, *[b"small"])


async def test_nothing_is_confirmed_into_a_deleted_file(rig):
    transport = await rig.open()
    group = await rig.group(transport)
    waiting = asyncio.create_task((await transport.receiver(group, 10)).receive(1))
    for file in os.listdir(rig.path.parent):
        os.remove(rig.path.parent / file)
    with pytest.raises(Disconnected):
        await rig.send(transport, group.topic, *[b"x"])
    with pytest.raises(Disconnected):
        await waiting
    await transport.open()
    with pytest.raises(NotFound):
        await rig.send(transport, group.topic, *[b"x"])


async def test_closing_fails_calls_and_ends_the_thread_and_opening_works_again(rig):
    threads = set(threading.enumerate())
    transport = await rig.open()
    group = await rig.group(transport)
    receiver = await transport.receiver(group, 10)
    waiting = asyncio.create_task(receiver.receive(1))
    await transport.check()
    await transport.close()
    with pytest.raises(Disconnected):
        await waiting
    await receiver.close()
    assert set(threading.enumerate()) <= threads
    await transport.open()
    await rig.send(transport, group.topic, *[b"x"])


async def test_messages_are_synced_by_default(rig):
    transport = await rig.open(synchronous=type(rig.build().config.options)().synchronous)
    group = await rig.group(transport)
    statements = []
    await transport._file.read(lambda db: db.set_trace_callback(statements.append))
    await rig.send(transport, group.topic, *[b"x"] * 50)
    assert statements.count("COMMIT") == 1
    assert statements[statements.index("BEGIN IMMEDIATE") - 1] == "PRAGMA synchronous = full"
    assert rig.sql("PRAGMA journal_mode") == [("wal",)]


async def test_a_transient_topic_skips_the_sync_but_its_retries_do_not(rig):
    transport = await rig.open(synchronous="full")
    group = await rig.group(transport, durable=False)
    assert not (await transport.describe("t")).durable
    statements = []
    await transport._file.read(lambda db: db.set_trace_callback(statements.append))
    for destination in (group.topic, group):
        await rig.send(transport, destination, *[b"x"])
    assert [s.split()[-1] for s in statements if "synchronous" in s] == ["normal", "full"]


async def test_format_1(rig):
    rig.clock.now = lambda: 1000.0
    transport = await rig.open(history_bytes=None)
    group = await rig.group(transport, ordered=True, partitions=4, retention=60)
    envelope = Envelope(b"\0\xff", {"ce-id": "1", "Né": ""}, "token", "k", 3)
    for destination in (group.topic, SideQueue(group)):
        await transport.send(destination, [envelope])
    (delivery,) = await (await transport.receiver(group, 10)).receive(1)
    assert (delivery.body, delivery.headers) == (envelope.body, envelope.headers)

    def table(name):
        columns = [row[1] for row in rig.sql(f"PRAGMA table_info(unibus_{name})")]
        (row,) = rig.sql(f"SELECT * FROM unibus_{name}")
        return dict(zip(columns, row, strict=True))

    topic, grp, token = table("topics")["id"], table("groups")["id"], table("entries")["token"]
    content = {"headers": '{"ce-id":"1","N\\u00e9":""}', "body": b"\0\xff"}
    assert table("formats") == {"name": "bus", "version": 1}
    assert table("topics") == {
        "id": topic,
        "namespace": "test",
        "name": "t",
        "ordered": 1,
        "partitions": 4,
        "retention": 60,
        "durable": 1,
        "history": 2**20,
        "written": 128,
        "horizon": 0,
        "cut": 0,
        "urgent": None,
    }
    assert table("groups") == {"id": grp, "topic": topic, "name": "g", "cursor": 1, "expires": None}
    assert table("messages") == dict(
        id=1, topic=topic, position=0, stored=1000, expires=1060, lane=3, key="k", **content
    )
    assert table("entries") == {
        "id": 1,
        "grp": grp,
        "message": 1,
        "lane": 3,
        "key": "k",
        "due": 1030,
        "token": token,
        "count": 1,
    }
    assert table("shelved") == dict(id=1, grp=grp, kind="dead", expires=float("inf"), **content)


@pytest.mark.parametrize("pattern", ["bus.db", "bus.db*"])
async def test_a_live_worker_restores_a_deleted_file(rig, pattern):
    worker, web = Bus(f"sqlite:///{rig.path}"), Bus(f"sqlite:///{rig.path}")
    seen = asyncio.Queue()

    @worker.subscribe("t", group="g")
    async def handle(payload: str):
        seen.put_nowait(payload)

    async with asyncio.timeout(20), worker.running(), web:
        await web.publish("t", "before")
        assert await seen.get() == "before"
        await until(lambda: rig.rows("entries") == 0)
        for file in rig.path.parent.glob(pattern):
            file.unlink()
        while True:
            with contextlib.suppress(BrokerError):
                await worker.stats("t", "g")
                break
            await asyncio.sleep(0.01)
        await web.publish("t", "after")
        assert await seen.get() == "after"
    assert rig.sql("PRAGMA integrity_check") == [("ok",)]
