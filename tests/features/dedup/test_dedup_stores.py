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

from support.waiting import until
from unibus import ConfigError
from unibus._stores.dedup.store import Claim

LONG, SHORT = 60, 0.05


def only(*kinds):
    marks = {kind: pytest.mark.xdist_group(f"dedup-{kind}") for kind in kinds}
    return pytest.mark.parametrize("kind", [pytest.param(k, marks=marks[k]) for k in kinds])


def entries(count):
    return [uuid.uuid4().hex * 2 for _ in range(count)]


async def granted(store, entry, token):
    return await store.claim(entry, token, LONG) is Claim.GRANTED


async def outlast_short(store):
    """Return once the store's own clock has passed every short lease that was given so far."""
    (marker,) = entries(1)
    await store.claim(marker, "first", SHORT)
    await until(lambda: granted(store, marker, "second"))
    await store.release(marker, "second")


def sql(store, url, statement):
    if url.startswith("sqlite"):
        connection = sqlite3.connect(store.url.path[1:])
    else:
        connection = psycopg.connect(url)
    with contextlib.closing(connection), connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else None


async def test_a_claim_is_held_against_others_and_can_be_repeated(store, entry):
    assert await store.claim(entry, "a", LONG) is Claim.GRANTED
    assert await store.claim(entry, "b", LONG) is Claim.HELD
    assert await store.claim(entry, "a", LONG) is Claim.GRANTED


@pytest.mark.parametrize("token", ["done", "'; --%s", "x" * 64])
async def test_a_token_is_only_text(store, entry, token):
    await store.claim(entry, token, LONG)
    assert await store.claim(entry, "b", LONG) is Claim.HELD
    assert await store.renew([(entry, token)], LONG) == [True]


async def test_a_completed_entry_is_final_for_everyone(store, new_store, store_url, entry):
    await store.claim(entry, "a", SHORT)
    await store.complete(entry, LONG)
    await store.complete(entry, LONG)
    await store.release(entry, "a")
    assert await store.renew([(entry, "a")], SHORT) == [False]
    assert await store.claim(entry, "a", SHORT) is Claim.COMPLETED
    await outlast_short(store)
    await store.close()
    assert await new_store(store_url).claim(entry, "b", LONG) is Claim.COMPLETED


async def test_completing_needs_no_claim_and_overrules_one(store):
    unclaimed, taken = entries(2)
    await store.claim(taken, "twin", LONG)
    for entry in (unclaimed, taken):
        await store.complete(entry, LONG)
        assert await store.claim(entry, "twin", LONG) is Claim.COMPLETED


async def test_only_the_holder_can_release(store, entry):
    await store.release(entry, "a")
    await store.claim(entry, "a", LONG)
    await store.release(entry, "b")
    assert await store.claim(entry, "b", LONG) is Claim.HELD
    await store.release(entry, "a")
    assert await granted(store, entry, "b")


async def test_a_lease_and_a_window_end_and_not_early(store):
    claimed, completed = entries(2)
    began = time.time()
    await store.claim(claimed, "a", 0.3)
    await until(lambda: granted(store, claimed, "b"))
    assert time.time() - began >= 0.299
    began = time.time()
    await store.complete(completed, 0.3)
    await until(lambda: granted(store, completed, "b"))
    assert time.time() - began >= 0.299


async def test_a_refused_claim_does_not_change_the_lease(store, entry):
    await store.claim(entry, "a", LONG)
    await store.claim(entry, "b", SHORT)
    await outlast_short(store)
    assert await store.claim(entry, "b", LONG) is Claim.HELD


async def test_renewing_answers_for_each_claim(store):
    mine, theirs, lapsed, absent = entries(4)
    await store.claim(mine, "a", LONG)
    await store.claim(theirs, "b", LONG)
    await store.claim(lapsed, "a", SHORT)
    await outlast_short(store)
    claims = [(theirs, "a"), (mine, "a"), (lapsed, "a"), (absent, "a"), (mine, "b")]
    assert await store.renew(claims, SHORT) == [False, True, False, False, False]
    assert await store.renew([], LONG) == []
    await outlast_short(store)
    assert await granted(store, mine, "c")
    assert not await granted(store, theirs, "c")


async def test_new_stores_race_to_set_up_and_one_wins_each_claim(new_store, store_url):
    stores, names = [new_store(store_url) for _ in range(5)], entries(30)

    async def race(entry):
        return await asyncio.gather(*(granted(s, entry, str(n)) for n, s in enumerate(stores)))

    assert [sum(won) for won in await asyncio.gather(*map(race, names))] == [1] * 30
    await asyncio.gather(*(stores[0].complete(entry, LONG) for entry in names))
    assert {await stores[1].claim(entry, "x", LONG) for entry in names} == {Claim.COMPLETED}


CHILD = """
import asyncio, sys
from unibus._stores.dedup import store_at
from unibus.driver import Url
from unibus import Dedup

async def main(url, token, *entries):
    store = store_at(Url.parse(url))
    print(flush=True)
    sys.stdin.read()
    for entry in entries:
        if (await store.claim(entry, token, 60)).name == "GRANTED":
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
    await store.complete(entry, LONG)
    for turns in range(12):
        calls = [asyncio.create_task(store.claim(name, "a", LONG)) for name in entries(6)]
        for _ in range(turns):
            await asyncio.sleep(0)
        for call in calls:
            call.cancel()
        await asyncio.wait(calls)
        assert await store.claim(entry, "a", LONG) is Claim.COMPLETED


async def test_closing_leaves_nothing_running_and_the_next_call_connects(store, entry):
    tasks, threads = asyncio.all_tasks(), set(threading.enumerate())
    await store.close()
    await store.check()
    await store.claim(entry, "a", LONG)
    await store.close()
    await store.close()
    assert asyncio.all_tasks() == tasks
    assert not [t for t in set(threading.enumerate()) - threads if "unibus" in t.name]
    assert await store.claim(entry, "b", LONG) is Claim.HELD


async def test_old_entries_are_removed_and_live_ones_stay(kind, store, store_url):
    done, held, *old = entries(1102)
    await store.claim(done, "a", SHORT)
    await store.complete(done, LONG)
    await store.claim(held, "a", LONG)
    await store.claim(old[0], "a", SHORT)
    await asyncio.gather(*(store.complete(entry, SHORT) for entry in old[1:]))
    await outlast_short(store)
    await store.sweep()
    if kind == "memory":
        left = len(store._table.entries)
    elif kind == "redis":
        with redis.Redis.from_url(store_url) as client:
            left = client.exists(*(f"unibus:dedup:{entry}" for entry in (done, held, *old)))
    else:
        ((left,),) = sql(store, store_url, "SELECT count(*) FROM unibus_dedup")
    assert left == 2
    assert await store.claim(done, "b", LONG) is Claim.COMPLETED
    assert await store.claim(held, "b", LONG) is Claim.HELD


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
    await store.claim("aa" * 32, "token", LONG)
    await store.complete("bb" * 32, LONG)
    rows = sql(store, store_url, "SELECT entry, token, expires FROM unibus_dedup ORDER BY 1")
    assert [row[:2] for row in rows] == [(b"\xaa" * 32, "token"), (b"\xbb" * 32, None)]
    assert sql(store, store_url, "SELECT * FROM unibus_formats") == [("dedup", 1)]
    await store.close()
    sql(store, store_url, "UPDATE unibus_formats SET version = 2")
    with pytest.raises(ConfigError, match=r"format 2.*Upgrade unibus"):
        await store.claim("cc" * 32, "token", LONG)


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
    await store.claim(held, "token", LONG)
    await store.complete(done, LONG)
    with redis.Redis.from_url(store_url) as client:
        values = client.mget(f"unibus:dedup:{name}" for name in (held, done, "format"))
    assert values == [b"held:token", b"done", b"1"]


async def test_an_unknown_option_is_refused_without_its_value(new_store, store_url):
    with pytest.raises(ConfigError, match=r"no options|pasword") as caught:
        await new_store(store_url.partition("?")[0] + "?pasword=hunter2").check()
    assert "hunter2" not in str(caught.value)
