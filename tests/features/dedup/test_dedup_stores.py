"""What every store does, on the real thing."""

import asyncio
import contextlib
import sqlite3
import sys
import threading
import time
import uuid

import psycopg
import pytest
import redis

from support.claims import claim, complete, release
from support.waiting import until
from unibus import ConfigError
from unibus._stores.dedup.store import Change, WatchedStore
from unibus._util.faults import Fault

LONG, SHORT = 60, 0.05


def only(*kinds):
    marks = {kind: pytest.mark.xdist_group(f"dedup-{kind}") for kind in kinds}
    return pytest.mark.parametrize("kind", [pytest.param(k, marks=marks[k]) for k in kinds])


def entries(count):
    return [uuid.uuid4().hex * 2 for _ in range(count)]


async def granted(store, entry, token):
    return await claim(store, entry, token, LONG) == "granted"


async def outlast_short(store):
    """Return once the store's own clock has passed every short lease that was given so far."""
    (marker,) = entries(1)
    await claim(store, marker, "first", SHORT)
    await until(lambda: granted(store, marker, "second"))
    await release(store, marker, "second")


def sql(store, url, statement):
    if url.startswith("sqlite"):
        connection = sqlite3.connect(store.url.path[1:])
    else:
        connection = psycopg.connect(url)
    with contextlib.closing(connection), connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


async def test_a_claim_is_held_against_others_and_can_be_repeated(store, entry):
    assert await claim(store, entry, "a", LONG) == "granted"
    assert await claim(store, entry, "b", LONG) == "held"
    assert await claim(store, entry, "a", LONG) == "granted"


@pytest.mark.parametrize("token", ["done", "'; --%s", '1 "\\', "007", "x" * 64])
async def test_a_token_is_only_text(store, entry, token):
    await claim(store, entry, token, LONG)
    assert await claim(store, entry, "b", LONG) == "held"
    assert await granted(store, entry, token)


async def test_a_completed_entry_is_final_for_everyone(store, new_store, store_url, entry):
    await claim(store, entry, "a", SHORT)
    await complete(store, entry, LONG)
    await complete(store, entry, LONG)
    await release(store, entry, "a")
    assert await claim(store, entry, "a", SHORT) == "completed"
    await outlast_short(store)
    await store.close()
    assert await claim(new_store(store_url), entry, "b", LONG) == "completed"


async def test_completing_needs_no_claim_and_overrules_one(store):
    unclaimed, taken = entries(2)
    await claim(store, taken, "twin", LONG)
    for entry in (unclaimed, taken):
        await complete(store, entry, LONG)
        assert await claim(store, entry, "twin", LONG) == "completed"


async def test_only_the_holder_can_release(store, entry):
    await release(store, entry, "a")
    await claim(store, entry, "a", LONG)
    await release(store, entry, "b")
    assert await claim(store, entry, "b", LONG) == "held"
    await release(store, entry, "a")
    assert await granted(store, entry, "b")


async def test_a_lease_and_a_window_end_and_not_early(store):
    claimed, completed = entries(2)
    began = time.time()
    await claim(store, claimed, "a", 0.3)
    await until(lambda: granted(store, claimed, "b"))
    assert time.time() - began >= 0.299
    began = time.time()
    await complete(store, completed, 0.3)
    await until(lambda: granted(store, completed, "b"))
    assert time.time() - began >= 0.299


async def test_a_refused_claim_does_not_change_the_lease(store, entry):
    await claim(store, entry, "a", LONG)
    await claim(store, entry, "b", SHORT)
    await outlast_short(store)
    assert await claim(store, entry, "b", LONG) == "held"


async def test_one_write_answers_for_each_change(store):
    mine, theirs, lapsed, absent, done, freed = entries(6)
    held = [Change(mine, "a", LONG), Change(theirs, "b", LONG), Change(freed, "a", LONG)]
    await store.write([*held, Change(lapsed, "b", SHORT)])
    await outlast_short(store)
    claims = [Change(entry, "a", SHORT) for entry in (theirs, mine, lapsed, absent)]
    holders = await store.write([Change(done, None, LONG), *claims, Change(freed, "a", 0)])
    assert holders[:-1] == [None, "b", "a", "a", "a"]
    assert await granted(store, freed, "c")
    await outlast_short(store)
    assert await granted(store, mine, "c")
    assert not await granted(store, theirs, "c")


async def test_writes_of_the_same_entries_in_opposite_orders_do_not_deadlock(new_store, store_url):
    stores, names = [new_store(store_url), new_store(store_url)], entries(1000)
    await asyncio.gather(*(store.check() for store in stores))
    for _ in range(3):
        forwards, backwards = await asyncio.gather(
            stores[0].write([Change(name, "a", LONG) for name in names]),
            stores[1].write([Change(name, "b", LONG) for name in reversed(names)]),
        )
        assert forwards == backwards[::-1]
    if store_url.startswith("postgres"):
        # The store repeats a statement that fails, which would hide one.
        await asyncio.gather(*(store.close() for store in stores))
        assert sql(stores[0], store_url, "SELECT sum(deadlocks) FROM pg_stat_database") == [(0,)]


@pytest.fixture
async def writer(store):
    """A watched store whose `trips` lists the changes of each round trip."""
    writer, write = WatchedStore(store, Fault("The store")), store.write
    writer.trips = []
    store.write = lambda changes: writer.trips.append(changes) or write(changes)
    yield writer
    await writer.close()


async def test_concurrent_changes_share_a_round_trip_and_one_twin_wins(writer):
    names = entries(100)
    answers = [writer.write(Change(name, token, LONG)) for name in names for token in "ab"]
    assert await asyncio.gather(*answers) == ["a"] * 200
    assert list(map(len, writer.trips)) == [100, 100]


@pytest.mark.parametrize("sent", [False, True])
async def test_a_cancelled_claim_does_not_land_after_its_release(writer, store, entry, sent):
    answer = writer.write(Change(entry, "a", LONG))
    if sent:
        await asyncio.sleep(0)
    answer.cancel()
    await writer.write(Change(entry, "a", 0))
    assert [change.keep for (change,) in writer.trips] == [LONG] * sent + [0]
    assert await granted(store, entry, "b")


async def test_new_stores_race_to_set_up_and_one_wins_each_claim(new_store, store_url):
    stores, names = [new_store(store_url) for _ in range(5)], entries(30)

    async def race(entry):
        return await asyncio.gather(*(granted(s, entry, str(n)) for n, s in enumerate(stores)))

    assert [sum(won) for won in await asyncio.gather(*map(race, names))] == [1] * 30
    await asyncio.gather(*(complete(stores[0], entry, LONG) for entry in names))
    assert {await claim(stores[1], entry, "x", LONG) for entry in names} == {"completed"}


CHILD = """
import asyncio, sys
from unibus._stores.dedup import store_at
from unibus.driver import Url
from unibus._stores.dedup.store import Change

async def main(url, token, *entries):
    store = store_at(Url.parse(url))
    print(flush=True)
    sys.stdin.read()
    for entry in entries:
        if await store.write([Change(entry, token, 60)]) == [token]:
            print(entry)
    await store.close()

asyncio.run(main(*sys.argv[1:]))
"""


@only("sqlite", "postgres", "redis")
@pytest.mark.slow
async def test_claims_are_atomic_across_processes(store_url):
    names, pipe = entries(200), asyncio.subprocess.PIPE
    children = [
        await asyncio.create_subprocess_exec(
            sys.executable, "-c", CHILD, store_url, token, *names, stdin=pipe, stdout=pipe
        )
        for token in "ab"
    ]
    for child in children:
        await child.stdout.readline()
    for child in children:
        child.stdin.close()
    won = [name for child in children for name in (await child.stdout.read()).decode().split()]
    assert [await child.wait() for child in children] == [0, 0]
    assert sorted(won) == sorted(names)


async def test_cancelled_calls_leave_the_store_usable(store, entry):
    await complete(store, entry, LONG)
    for turns in range(12):
        calls = [asyncio.create_task(claim(store, name, "a", LONG)) for name in entries(6)]
        for _ in range(turns):
            await asyncio.sleep(0)
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
        assert await claim(store, entry, "a", LONG) == "completed"


async def test_closing_leaves_nothing_running_and_the_next_call_connects(store, entry):
    tasks, threads = asyncio.all_tasks(), set(threading.enumerate())
    await store.close()
    await store.check()
    await claim(store, entry, "a", LONG)
    await store.close()
    await store.close()
    assert asyncio.all_tasks() == tasks
    assert not [t for t in set(threading.enumerate()) - threads if "unibus" in t.name]
    assert await claim(store, entry, "b", LONG) == "held"


async def test_old_entries_are_removed_and_live_ones_stay(kind, store, store_url):
    done, held, *old = entries(1102)
    await claim(store, done, "a", SHORT)
    await complete(store, done, LONG)
    await claim(store, held, "a", LONG)
    await claim(store, old[0], "a", SHORT)
    await store.write([Change(entry, None, SHORT) for entry in old[1:]])
    await outlast_short(store)
    await store.sweep()
    if kind == "memory":
        left = len(store._rows)
    elif kind == "redis":
        with redis.Redis.from_url(store_url) as client:
            left = client.exists(*(f"unibus:dedup:{entry}" for entry in (done, held, *old)))
    else:
        ((left,),) = sql(store, store_url, "SELECT count(*) FROM unibus_dedup")
    assert left == 2
    assert await claim(store, done, "b", LONG) == "completed"
    assert await claim(store, held, "b", LONG) == "held"


@only("sqlite", "postgres")
async def test_a_sweep_uses_the_index(kind, store, store_url):
    await store.check()
    module = sys.modules[type(store).__module__]
    if kind == "sqlite":
        query = f"EXPLAIN QUERY PLAN {module._EXPIRED.replace('?', '0')}"
    else:
        fill = "SELECT int8send(n), NULL, now() + '1 day' FROM generate_series(1, 50000) n"
        sql(store, store_url, f"INSERT INTO unibus_dedup {fill}; ANALYZE unibus_dedup")
        query = f"EXPLAIN {module._SWEEP}"
    plan = str(sql(store, store_url, query))
    assert "unibus_dedup_expires" in plan
    assert "Seq Scan" not in plan and "SCAN" not in plan


@only("sqlite", "postgres")
async def test_format_1_of_the_tables_and_a_newer_one(store, store_url):
    await claim(store, "aa" * 32, "token", LONG)
    await complete(store, "bb" * 32, LONG)
    rows = sql(store, store_url, "SELECT entry, token, expires FROM unibus_dedup ORDER BY 1")
    assert [row[:2] for row in rows] == [(b"\xaa" * 32, "token"), (b"\xbb" * 32, None)]
    assert sql(store, store_url, "SELECT * FROM unibus_formats") == [("dedup", 1)]
    await store.close()
    sql(store, store_url, "UPDATE unibus_formats SET version = 2")
    with pytest.raises(ConfigError, match=r"format 2.*Upgrade unibus"):
        await claim(store, "cc" * 32, "token", LONG)


@only("sqlite", "postgres")
async def test_somebody_elses_table_of_our_name_is_refused(new_store, store, store_url):
    await store.check()
    await store.close()
    for statement in ("DROP TABLE unibus_dedup", "DROP TABLE unibus_formats"):
        sql(store, store_url, statement)
    sql(store, store_url, "CREATE TABLE unibus_dedup (theirs text)")
    with pytest.raises(ConfigError, match="unibus did not make"):
        await store.check()


@only("postgres")
async def test_a_dropped_table_is_made_again(store, store_url, entry):
    await store.check()
    sql(store, store_url, "DROP TABLE unibus_dedup")
    assert await granted(store, entry, "a")


@only("redis")
async def test_format_1_of_the_keys(store, store_url):
    held, done = entries(2)
    await claim(store, held, "token", LONG)
    await complete(store, done, LONG)
    with redis.Redis.from_url(store_url) as client:
        values = client.mget(f"unibus:dedup:{name}" for name in (held, done, "format"))
    assert values == [b"held:token", b"done", b"1"]


async def test_an_unknown_option_is_refused_without_its_value(new_store, store_url):
    with pytest.raises(ConfigError, match=r"no options|pasword") as caught:
        await new_store(store_url.partition("?")[0] + "?pasword=hunter2").check()
    assert "hunter2" not in str(caught.value)
