"""The file stays bounded, and so does the work for each message."""

import asyncio
import contextlib
import math
import re
import sqlite3
from dataclasses import replace

import pytest

from support.waiting import until
from unibus.driver import GroupSpec, KeyAside, SideQueue, Stats
from unibus.driver.sqlitefile import WAL_LIMIT

DAY = 86_400
TABLES = ("topics", "groups", "messages", "entries", "shelved")


async def drain(rig, receiver, count):
    await receiver.ack(await rig.take(receiver, count))


async def test_a_message_is_stored_once_and_goes_with_its_last_group(rig):
    transport = await rig.open()
    await rig.send(transport, (await rig.group(transport, "gone")).topic, *[b"owed to one"])
    await transport.delete_group("t", "gone")
    groups = [await rig.group(transport, name) for name in "abc"]
    await rig.send(transport, groups[0].topic, *[b"x"] * 5)
    for group in groups:
        assert rig.rows("messages") == 5
        await drain(rig, await transport.receiver(group, 10), 5)
    assert rig.rows("messages", "entries") == 0


@pytest.mark.slow
async def test_a_steady_flow_leaves_the_file_flat(rig):
    transport = await rig.open(history_bytes=None)
    group = await rig.group(transport)
    receiver, pages = await transport.receiver(group, 100), []
    for _ in range(80):
        await rig.send(transport, group.topic, *[b"x" * 500] * 100)
        await drain(rig, receiver, 100)
        pages.append(rig.sql("PRAGMA page_count")[0][0])
    assert pages[-1] <= pages[25] + 4 < 400


async def test_deleting_a_group_frees_what_only_it_was_owed(rig):
    transport = await rig.open()
    slow, fast = await rig.group(transport, "slow"), await rig.group(transport, "fast")
    await rig.send(transport, slow.topic, *[b"x"] * 1300)
    await rig.send(transport, slow, *[b"retry"], not_before=rig.clock.now() + 99)
    await rig.send(transport, SideQueue(slow), *[b"dead"])
    await (await transport.receiver(slow, 10)).receive(10)
    await drain(rig, await transport.receiver(fast, 10), 1200)
    await transport.delete_group("t", "slow")
    assert rig.rows("messages") == 100
    assert await transport.stats(fast) == Stats(100, 0, 0, 0)
    await transport.delete_topic("t")
    assert rig.rows(*TABLES) == 0


async def test_retention_is_enforced_and_the_space_is_given_back(rig):
    transport = await rig.open()
    group = await rig.group(transport)
    await rig.send(transport, group.topic, *[b"x" * 10_000] * 1200)
    await rig.send(transport, group, *[b"retry"], not_before=rig.clock.now() + 3 * DAY)
    await rig.send(transport, SideQueue(replace(group, dead_retention=14 * DAY)), *[b"dead"])
    rig.clock.ahead = 7 * DAY + 1
    await until(lambda: rig.rows("messages") == 1)
    assert await transport.stats(group) == Stats(1, 0, 0, 1)
    rig.clock.ahead = 14 * DAY + 1
    await until(lambda: rig.rows("messages", "entries") == 0)
    await rig.join(transport, group)
    assert rig.notices.losses == [("g", 1201)]
    await until(lambda: rig.rows("shelved") == 0)
    await until(lambda: rig.path.stat().st_size < 1_500_000)
    await until(lambda: rig.path.with_name("bus.db-wal").stat().st_size <= WAL_LIMIT)


async def test_space_that_a_reader_held_on_to_is_given_back_once_it_has_left(rig):
    transport = await rig.open()
    group = await rig.group(transport)
    await rig.send(transport, group.topic, *[b"x" * 10_000] * 300)
    await transport._file.read(lambda db: db.execute("PRAGMA wal_checkpoint(FULL)").fetchall())
    with contextlib.closing(sqlite3.connect(rig.path)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM unibus_topics").fetchall()
        rig.clock.ahead = 7 * DAY + 1
        await until(lambda: rig.rows("messages") == 0)
        await transport._file.shrink()
        assert rig.path.stat().st_size > 3_000_000
    await until(lambda: rig.path.stat().st_size < 1_500_000)


async def test_retention_spares_a_message_that_is_being_handled(rig):
    transport = await rig.open()
    group = await rig.group(transport, ordered=True, retention=10)
    receiver = await transport.receiver(group, 10)
    await rig.send(transport, group.topic, *[b"running", b"waiting"], key="k")
    held = await receiver.receive(10)
    rig.clock.ahead = 11
    await rig.send(transport, group.topic, *[b"young"], key="k")
    await until(lambda: rig.rows("messages") == 2)
    await receiver.ack(held)
    assert not held[0].lost
    assert [d.body for d in await receiver.receive(10)] == [b"young"]


async def test_a_temporary_group_ends_with_its_receiver_or_its_process(rig):
    alive, dead = await rig.open(), await rig.open()
    topic = (await rig.group(alive)).topic
    await alive.delete_group("t", "g")
    receiver = await alive.receiver(GroupSpec(topic, "alive", temporary=True), 10)
    await dead.receiver(GroupSpec(topic, "dead", temporary=True), 10)
    await dead.close()
    await rig.send(alive, topic, *[b"a", b"b"])
    rig.clock.ahead = 45
    await until(
        lambda: rig.sql("SELECT max(expires) FROM unibus_groups")[0][0] > rig.clock.now() + 30
    )
    rig.clock.ahead = 61
    await until(lambda: rig.sql("SELECT name FROM unibus_groups") == [("alive",)])
    assert [d.body for d in await receiver.receive(1)] == [b"a"]
    await receiver.close()
    assert rig.rows("groups", "messages", "entries") == 0


async def test_an_idle_worker_takes_no_write_lock(rig):
    transport = await rig.open(poll_interval=0.005)
    group = await rig.group(transport)
    await rig.send(transport, group, *[b"parked"], not_before=rig.clock.now() + 99)
    statements = []
    await transport._file.read(lambda db: db.set_trace_callback(statements.append))
    waiting = asyncio.create_task((await transport.receiver(group, 10)).receive(1))
    await until(lambda: statements.count("PRAGMA freelist_count") >= 4)
    waiting.cancel()
    assert not [s for s in statements if not re.match(r"SELECT|PRAGMA \w+$", s)]
    assert sum("json_each" in s for s in statements) <= 2


async def exercise(rig, transport, plain, ordered, priority=0):
    """Every path that a message can take."""
    for group, key in ((plain, None), (ordered, "free")):
        receiver = await transport.receiver(group, 10)
        await rig.send(transport, group, *[b"copy"], key=key)
        await rig.send(transport, group.topic, *[b"x"], key=key, priority=0 if key else priority)
        for _ in range(2):
            held = await receiver.receive(1)
            await receiver.extend(held)
            await receiver.release(held)
            await drain(rig, receiver, 1)
        if key:
            await rig.send(transport, group.topic, *[b"x"], key=key)
            await receiver.set_aside(await receiver.receive(1), "note", math.inf)
            assert await transport.amend(group, KeyAside(key, "note", 1), "go", 0)
            await drain(rig, receiver, 1)
        await rig.send(transport, SideQueue(group), *[b"dead"])
        browser = await transport.browse(SideQueue(group))
        await browser.remove(await browser.next(1))


async def test_no_statement_scans_a_table(rig):
    transport = await rig.open()
    statements = []
    await transport._file.read(lambda db: db.set_trace_callback(statements.append))
    plain, ordered = await rig.group(transport), await rig.group(transport, "g", "o", ordered=True)
    await exercise(rig, transport, plain, ordered, priority=5)
    await transport.stats(plain)
    await transport.rewind(plain, 0)
    await transport.stats(ordered)
    for destination in (plain.topic, plain, SideQueue(replace(plain, dead_retention=DAY))):
        await rig.send(transport, destination, *[b"old"])
    rig.clock.ahead = 15 * DAY
    await until(lambda: rig.rows("messages", "shelved") == 0 and rig.notices.losses)
    await rig.send(transport, plain.topic, *[b"x"])
    await transport.delete_topic("t")
    queries = {s for s in statements if re.match("SELECT|INSERT|UPDATE|DELETE", s)}
    assert len(queries) > 40
    for query in queries:
        for *_, step in rig.sql(f"EXPLAIN QUERY PLAN {query}".replace("Inf", "9e999")):
            assert not re.match(r"SCAN (unibus_\w+|[egms]|head)\b|.*AUTOMATIC", step), (query, step)


async def steps(rig, name, size):
    """SQLite's instructions for `exercise`, beside `size` of everything that could slow it."""
    transport = await rig.open(f"sqlite:///{rig.path.with_name(name)}", history_bytes=size * 51)
    for task in transport.tasks:
        task.cancel()
    plain = await rig.group(transport)
    ordered = await rig.group(transport, "g", "o", ordered=True, partitions=1)
    for n in range(size // 10):
        await rig.group(transport, f"idle{n}")
    await rig.send(transport, plain, *[b""] * size, not_before=rig.clock.now() + DAY)
    await rig.send(transport, SideQueue(plain), *[b""] * size)
    await rig.send(transport, plain.topic, *[b""] * size)
    await rig.send(transport, ordered.topic, *[b""] * size, key="stuck")
    await rig.send(transport, ordered.topic, *[b""], key="last")
    await rig.take(receiver := await transport.receiver(ordered, size), 2)
    for n in range(size // 10):
        await rig.send(transport, ordered.topic, *[b""] * 10, key=f"aside{n}")
    for first in await rig.take(receiver, size // 10):
        await receiver.set_aside([first], "note", math.inf)
    await rig.send(transport, ordered.topic, *[b""], key="after")
    await rig.take(receiver, 1)
    counted = []
    await transport._file.read(
        sqlite3.Connection.set_progress_handler, lambda: counted.append(1), 1
    )
    await exercise(rig, transport, plain, ordered)
    return len(counted)


async def test_the_work_for_a_message_does_not_grow_with_what_else_is_stored(rig):
    small, large = await steps(rig, "small.db", 100), await steps(rig, "large.db", 2000)
    assert large == pytest.approx(small, rel=0.02)


async def test_a_wal_that_a_long_reader_let_grow_is_cut_back(rig):
    transport = await rig.open()
    group = await rig.group(transport)
    wal = rig.path.with_name("bus.db-wal")
    with contextlib.closing(sqlite3.connect(rig.path)) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM unibus_topics").fetchall()
        await rig.send(transport, group.topic, *[b"x" * 2**20] * 10)
        assert wal.stat().st_size > WAL_LIMIT
    await until(lambda: wal.stat().st_size <= WAL_LIMIT)
    assert rig.rows("messages") == 10
