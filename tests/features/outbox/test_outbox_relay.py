import asyncio
import contextlib
import logging
import random

import pytest
import sqlalchemy as sa
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from sqlalchemy import orm

import localbrokers
from support.waiting import until
from unibus import Bus, Busy, Message, PublishRefused, Retry, Topic
from unibus._api.topic import spec_of
from unibus.bus import engine_of
from unibus.outbox import Outbox

events = Topic("events", int, ordered=True, partitions=3)
QUICK = Retry(attempts=3, delay=0.01)


def twin(bus, **options):
    """Another process's bus, which knows no topic."""
    return Bus(bus.url, namespace=bus.namespace, **options)


def add(db, outbox, key, numbers, topic=events):
    with db.begin() as session:
        for number in numbers:
            outbox.add(session, topic, number, key=key, id=f"{key}{number}")


def of(seen, key):
    return [message.payload for message in seen if message.key == key]


def intercept(bus, before):
    """Call `before(envelopes)` ahead of each send of an open bus. It may give the results."""
    transport = engine_of(bus).runtime().connection.transport
    send = transport.send

    async def intercepted(destination, envelopes):
        return await before(envelopes) or await send(destination, envelopes)

    transport.send = intercepted


def refuse(bus, ids):
    """Have the broker refuse the ids that are in a set, and what follows them in their key."""
    transport = engine_of(bus).runtime().connection.transport
    send = transport.send

    async def refusing(destination, envelopes):
        results, stopped = [], set()
        for envelope in envelopes:
            if envelope.key in stopped:
                results.append(Busy("behind another"))
            elif envelope.headers["ce-id"] in ids:
                stopped.add(envelope.key)
                results.append(PublishRefused("not this one"))
            else:
                results += await send(destination, [envelope])
        return results

    transport.send = refusing


async def set_aside(outbox, number=1):
    return (await outbox.stats()).set_aside == number


@pytest.mark.parametrize("driver", ["asyncpg"])
async def test_a_row_that_commits_after_a_later_one_is_published(db, bus, outbox, watch):
    seen = watch(events)
    async with bus.running(), outbox.relaying():
        with orm.Session(db.plain) as slow:
            outbox.add(slow, events, 4, key="k")
            slow.flush()
            add(db, outbox, "k", [5])
            await until(lambda: seen and not db.count())
            slow.commit()
        await until(lambda: len(seen) == 2)
    assert of(seen, "k") == [5, 4]


@pytest.mark.parametrize("driver", ["psycopg"])
async def test_transactions_that_share_a_lock_are_published_in_commit_order(db, bus, outbox, watch):
    seen = watch(events)
    db.sql("CREATE TABLE counter AS SELECT 0 AS n")

    def write():
        for _ in range(25):
            with db.begin() as session:
                n = session.scalar(sa.text("UPDATE counter SET n = n + 1 RETURNING n"))
                outbox.add(session, events, n, key="k")

    one, two = (Outbox(twin(bus), db.engine, lease=600) for _ in range(2))
    async with bus.running(), one.relaying(), two.relaying():
        await asyncio.gather(*(asyncio.to_thread(write) for _ in range(4)))
        await until(lambda: len(seen) >= 100)
    assert of(seen, "k") == list(range(1, 101))


async def test_several_relays_send_each_row_once_and_in_order(db, bus, outbox, watch):
    seen, chance = watch(events), random.Random(1)
    rows = [(chance.choice("abcde"), number) for number in range(300)]
    with db.begin() as session:
        for key, number in rows:
            outbox.add(session, events, number, key=key)
    async with bus.running(), contextlib.AsyncExitStack() as stack:
        for _ in range(3):
            relay = Outbox(twin(bus), db.engine, batch_size=20, lease=600)
            await stack.enter_async_context(relay.relaying())
        await until(lambda: len(seen) >= 300 and not db.count())
    for key in "abcde":
        assert of(seen, key) == [number for k, number in rows if k == key]


async def test_another_relay_takes_over_from_one_that_froze_while_sending(db, bus, outbox, watch):
    seen, frozen, thaw = watch(events), asyncio.Event(), asyncio.Event()
    first = Outbox(twin(bus, publish_timeout=60), db.engine, lease=0.3, batch_size=3)

    async def freeze(envelopes):
        engine_of(first.bus).runtime().connection.up.clear()  # It stops renewing its lease.
        frozen.set()
        await thaw.wait()

    add(db, outbox, "k", range(6))
    async with bus.running(), first.bus:
        intercept(first.bus, freeze)
        async with first.relaying():
            await frozen.wait()
            async with Outbox(twin(bus), db.engine, lease=0.3).relaying():
                await until(lambda: len(seen) == 6 and not db.count())
            # What the frozen relay deletes on waking must not be these.
            add(db, outbox, "k", range(6, 9))
            thaw.set()
            engine_of(first.bus).runtime().connection.up.set()
            await until(lambda: len(seen) == 12 and not db.count())
    assert of(seen, "k") == [0, 1, 2, 3, 4, 5, 0, 1, 2, 6, 7, 8]
    assert len({message.id for message in seen}) == 9


async def test_a_relay_that_stops_hands_over_at_once(db, bus, outbox, watch):
    seen = watch(events)
    async with bus.running():
        for number in range(2):
            async with Outbox(bus, db.engine, lease=3600).relaying():
                add(db, outbox, "k", [number])
                await until(lambda: not db.count())
        await until(lambda: len(seen) == 2)


@pytest.mark.parametrize("driver", ["psycopg", "psycopg_async", "psycopg2", "asyncpg"])
async def test_a_commit_wakes_the_relay_also_after_its_connections_were_cut(db, bus, outbox):
    mine = "FROM pg_stat_activity WHERE usename = current_user"

    def listeners():
        return set(db.sql(f"SELECT pid {mine} AND state = 'idle' AND query LIKE 'LISTEN%'"))

    async with Outbox(bus, db.engine, poll_interval=3600).relaying():
        gone = set()
        for _ in range(2):
            await until(lambda gone=gone: listeners() - gone)
            for _ in range(3):
                await db.in_session(lambda session: outbox.add(session, "t", 1))
                await until(lambda: not db.count())
            gone = listeners()
            db.sql(f"SELECT pg_terminate_backend(pid) {mine} AND query LIKE 'LISTEN%'")
        await until(lambda: listeners() - gone)
    await until(lambda: not listeners())


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_the_relay_rides_out_the_loss_of_its_database_connections(db, bus, outbox):
    async with outbox.relaying():
        for _ in range(2):
            add(db, outbox, "k", [1])
            await until(lambda: not db.count())
            db.plain.dispose()
            db.sql(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
                "WHERE usename = current_user AND pid <> pg_backend_pid()"
            )


@pytest.mark.parametrize("driver", ["asyncpg"])
async def test_polling_finds_rows_that_came_with_no_notification(db, bus, outbox):
    async with Outbox(bus, db.engine, poll_interval=0.05).relaying():
        for number in range(3):
            add(db, Outbox(bus, db.engine, notify=False), "k", [number])
            await until(lambda: not db.count())


@pytest.mark.parametrize("driver", ["pysqlite"])
async def test_a_relay_that_knows_only_names_creates_the_topic_as_it_was_defined(db, bus, outbox):
    topic = Topic("defined", ordered=True, partitions=3, retention=3600)
    add(db, outbox, "k", [1], topic)
    add(db, outbox, "k", [2], "defined")
    async with Outbox(twin(bus), db.engine).relaying() as relay:
        await until(lambda: not db.count())
        assert await engine_of(relay.bus).runtime().topology.existing("defined") == spec_of(topic)


async def test_a_relay_leaves_other_namespaces_alone_and_says_so(db, bus, outbox, caplog):
    for name in ("aaa", "zzz"):
        add(db, Outbox(Bus(bus.url, namespace=name), db.engine), "k", [1])
    async with outbox.relaying():
        add(db, outbox, "k", [2])
        await until(lambda: db.count() == 2)
    assert db.sql("SELECT namespace FROM unibus_outbox ORDER BY seq") == [("aaa",), ("zzz",)]
    assert "need a relay of their own" in caplog.text


async def test_a_refused_row_is_set_aside_and_holds_only_its_key(db, bus, outbox, watch, caplog):
    seen, refused = watch(events), {"a1"}
    outbox = Outbox(bus, db.engine, retry=QUICK, batch_size=4)
    add(db, outbox, "a", range(10))
    add(db, outbox, "b", range(3))
    async with bus.running():
        refuse(bus, refused)
        async with outbox.relaying():
            await until(lambda: set_aside(outbox))
            add(db, outbox, "a", [10])
            add(db, outbox, "b", [3])
            await until(lambda: len(of(seen, "b")) == 4 and db.count() == 10)
            stats, (row,) = await outbox.stats(), await outbox.failed()
            assert (stats.ready, stats.held, of(seen, "a")) == (0, 9, [0])
            assert (row.id, row.key, row.state, row.attempts) == ("a1", "a", "set aside", 3)
            assert "not this one" in row.error
            refused.clear()
            assert await outbox.retry(["unknown"]) == 0
            assert await outbox.retry(["a1"]) == 1
            await until(lambda: len(seen) == 15)
    assert of(seen, "a") == list(range(11))
    assert [r.levelno for r in caplog.records if "set aside" in r.message] == [logging.ERROR]


async def test_a_failing_row_waits_out_its_backoff(db, bus, outbox):
    outbox = Outbox(bus, db.engine, retry=Retry(delay=3600))
    add(db, outbox, "a", [1])
    async with bus:
        refuse(bus, {"a1"})
        async with outbox.relaying():
            await until(outbox.failed)
        async with outbox.relaying():
            add(db, outbox, "b", [1])
            await until(lambda: db.count() == 1)
    assert [(row.state, row.attempts) for row in await outbox.failed()] == [("failing", 1)]


@pytest.mark.parametrize("how", ["discard", "by hand"])
async def test_a_key_goes_on_once_its_bad_row_is_gone(db, bus, outbox, watch, how):
    seen = watch(events)
    outbox = Outbox(bus, db.engine, retry=Retry(attempts=1), lease=0.5)
    add(db, outbox, "a", range(4))
    db.sql("UPDATE unibus_outbox SET format = 99 WHERE id = 'a1'")
    async with bus.running(), outbox.relaying():
        await until(lambda: db.count("unibus_outbox WHERE state = 3") == 2)
        assert "Upgrade" in (await outbox.failed())[0].error
        if how == "discard":
            assert await outbox.discard(["a1", "a2"]) == 1
        else:
            db.sql("DELETE FROM unibus_outbox WHERE id = 'a1'")
        await until(lambda: 3 in of(seen, "a"))
    assert list(dict.fromkeys(of(seen, "a"))) == [0, 2, 3]


@pytest.mark.parametrize("driver", ["pysqlite"])
async def test_rows_that_only_the_broker_can_judge_do_not_stop_their_batch(db, bus, outbox, watch):
    seen = watch(events)
    writer = Outbox(twin(bus), db.engine)
    with db.begin() as session:
        writer.add(session, "events", 0, key="good")
        writer.add(session, "events", 0, id="keyless")
        writer.add(session, "events", bytes(bus.capabilities.max_message_bytes), key="x", id="big")
        writer.add(session, "events", 1, key="x")
        writer.add(session, Topic("events"), 0, id="mismatch")
        writer.add(session, "events", 0, key="y", id="damaged")
        writer.add(session, "events", 1, key="good")
    db.sql("UPDATE unibus_outbox SET headers = '[' WHERE id = 'damaged'")
    async with bus.running(), Outbox(bus, db.engine, retry=Retry(attempts=1)).relaying():
        await until(lambda: set_aside(outbox, 4))
        await until(lambda: len(seen) == 2)
    assert of(seen, "good") == [0, 1]
    assert {row.id: row.error.partition(":")[0] for row in await outbox.failed()} == {
        "keyless": "InvalidMessage",
        "big": "MessageTooLarge",
        "mismatch": "TopicMismatch",
        "damaged": "InvalidMessage",
    }


@pytest.mark.parametrize("driver", ["pysqlite"])
async def test_a_busy_topic_spends_no_attempts_and_lets_others_go(db, bus, outbox):
    busy = True

    async def decline(envelopes):
        if busy and envelopes[0].headers["ce-type"] == "events":
            return [Busy("full")] * len(envelopes)
        return None

    relay = Outbox(twin(bus, publish_timeout=0.2), db.engine, retry=Retry(attempts=1), batch_size=2)
    add(db, outbox, "a", range(4))
    add(db, outbox, "a", range(4), "other")
    async with relay.bus:
        intercept(relay.bus, decline)
        async with relay.relaying():
            await until(lambda: db.sql("SELECT DISTINCT topic FROM unibus_outbox") == [("events",)])
            assert [(row.state, row.attempts) for row in await outbox.failed()] == [("failing", 0)]
            busy = False
            await until(lambda: not db.count())


@pytest.mark.parametrize("driver", ["asyncpg"])
async def test_an_outage_costs_the_rows_nothing_and_shows_as_lag(db, start_broker, caplog):
    broker, reader, seen = start_broker("nats"), InMemoryMetricReader(), []
    port = broker.nodes[0].port
    bus = Bus(broker.url)

    @bus.subscribe(events, group="g")
    async def keep(message: Message):
        seen.append(message.payload)

    def gauge(name):
        data = reader.get_metrics_data()
        found = data.resource_metrics[0].scope_metrics[0].metrics if data else []
        return sum(p.value for m in found if m.name == name for p in m.data.data_points)

    with localbrokers.Proxy(port) as proxy:
        options = {"publish_timeout": 0.5, "connect_timeout": 0.5}
        through = broker.url.replace(f":{port}", f":{proxy.port}")
        relay_bus = Bus(through, meter_provider=MeterProvider([reader]), **options)
        outbox = Outbox(relay_bus, db.engine, retry=Retry(attempts=1), lease=1)
        await outbox.create_tables()
        proxy.refuse()  # It is down from the start, and again later.
        async with bus.running(), outbox.relaying():
            for numbers in (range(5), range(5, 10)):
                add(db, outbox, "k", numbers)
                await until(lambda: gauge("unibus.outbox.lag") > 1)
                assert gauge("unibus.outbox.rows") == 5
                assert db.sql("SELECT max(attempts) FROM unibus_outbox") == [(0,)]
                proxy.accept()
                await until(lambda: not db.count() and gauge("unibus.outbox.lag") == 0)
                proxy.refuse()
                proxy.cut()
            await until(lambda: 9 in seen)
    assert list(dict.fromkeys(seen)) == list(range(10))
    assert "set aside" not in caplog.text


@pytest.mark.parametrize("driver", ["psycopg", "pysqlite"])
@pytest.mark.parametrize("analyzed", [False, True])
async def test_a_batch_does_not_read_the_backlog(db, bus, outbox, analyzed):
    """Counts the database's own work for a batch, behind held rows and ahead of ready ones."""
    add(db, outbox, "k", [0])
    columns = "format, namespace, topic, definition, id, headers, body, added_at, due_at, attempts"
    for state, lane in ((3, "'stuck'"), (0, "'lane' || i")):
        db.sql(
            "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 10000) "
            f"INSERT INTO unibus_outbox (state, lane, {columns}) "
            f"SELECT {state}, {lane}, {columns} FROM unibus_outbox, n WHERE seq = 1"
        )
    if analyzed:
        db.sql("ANALYZE unibus_outbox")
    work = []

    def rows_read(plan):
        own = plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)
        return max([own * plan["Actual Loops"], *map(rows_read, plan.get("Plans", ()))])

    @sa.event.listens_for(db.engine, "before_cursor_execute")
    def measure(connection, cursor, statement, parameters, *rest):
        if db.is_postgres:
            cursor.execute(f"EXPLAIN (ANALYZE, FORMAT JSON) {statement}", parameters)
            work.append(rows_read(cursor.fetchone()[0][0]["Plan"]))
        else:
            cursor.connection.set_progress_handler(lambda: work.append(1), 20)

    rows, _ = await outbox._store().next_batch(0, 50)
    assert len(rows) == 50
    assert 0 < sum(work) < 500


@pytest.mark.parametrize("driver", ["psycopg"])
async def test_the_callers_own_commit_notifies_nobody(db, bus, outbox):
    with db.engine.connect() as listener, db.engine.connect() as writer:
        listener.exec_driver_sql("LISTEN unibus_outbox")
        listener.commit()
        outbox.add(writer, "t", 1)
        writer.commit()
        writer.exec_driver_sql("NOTIFY unibus_outbox, 'committed'")
        writer.commit()
        writer.close()
        heard = listener.connection.driver_connection.notifies(timeout=20, stop_after=2)
        assert [notification.payload for notification in heard] == ["committed", bus.namespace]
