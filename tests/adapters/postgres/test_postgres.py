"""What is particular to PostgreSQL: transactions, operations, and sharing a server."""

import asyncio
import math
import os
import shutil
import subprocess
import time
from dataclasses import replace

import psycopg
import pytest

import localbrokers
from support.prerequisites import required
from support.rig import Rig
from support.waiting import until
from unibus import cli
from unibus.driver import AccessDenied, GroupSpec, SideQueue, Stats, TopicSpec, Unsupported
from unibus_postgres import transport as adapter

pytestmark = [pytest.mark.backends("postgres"), pytest.mark.xdist_group("postgres")]

PLAIN = GroupSpec(TopicSpec("jobs"), "workers")
KEYED = GroupSpec(TopicSpec("orders", ordered=True, partitions=1), "billing")


@pytest.fixture
def connect(url):
    opened = []

    def connect(to=url, **options):
        opened.append(psycopg.connect(to, **options))
        return opened[-1]

    yield connect
    for connection in opened:
        connection.close()


@pytest.fixture
def add(namespace):
    """Publish to one key of the ordered topic, in a connection's open transaction."""

    def add(connection, body):
        connection.execute(
            "SELECT unibus.unibus_send(%s, 'orders', NULL, '{0}', '{0}', '{k}', %s, %s)",
            [namespace, ["{}"], [body]],
        )

    return add


async def handle(rig, receiver, count):
    """Take and acknowledge deliveries one at a time, and return their bodies."""
    bodies = []
    for _ in range(count):
        await receiver.ack(taken := await rig.take(receiver, 1))
        bodies.append(taken[0].body)
    return bodies


def port_of(url):
    return psycopg.conninfo.conninfo_to_dict(url)["port"]


# Transactions


async def test_a_lower_id_that_commits_late_is_not_missed(rig, connect, add):
    receiver = await rig.join(await rig.declared(KEYED), KEYED)
    add(late := connect(), b"late")
    add(connect(autocommit=True), b"prompt")
    assert await handle(rig, receiver, 1) == [b"prompt"]
    add(connect(autocommit=True), b"next")
    assert await handle(rig, receiver, 1) == [b"next"]
    late.commit()
    add(connect(autocommit=True), b"after")
    assert await handle(rig, receiver, 2) == [b"late", b"after"]


async def test_a_write_that_stays_open_holds_up_nothing(rig, connect, add):
    transport = await rig.declared(KEYED)
    add(idle := connect(), b"never")
    await rig.send(transport, KEYED.topic, "one", "two", key="k")
    assert await handle(rig, await rig.join(transport, KEYED), 2) == [b"one", b"two"]
    idle.rollback()
    assert await transport.stats(KEYED) == Stats(0, 0, 0, 0)


async def test_an_older_transaction_does_not_overtake_a_commit(rig, connect, add):
    transport = await rig.declared(KEYED)
    (older := connect()).execute("SELECT pg_current_xact_id()")
    add(connect(autocommit=True), b"A")
    add(older, b"B")
    older.commit()
    assert await handle(rig, await rig.join(transport, KEYED), 2) == [b"A", b"B"]


async def test_a_database_that_defaults_to_serializable_works(rig, monkeypatch):
    monkeypatch.setenv("PGOPTIONS", "-c default_transaction_isolation=serializable")
    transport = await rig.declared(KEYED)
    await asyncio.gather(*(rig.send(transport, KEYED.topic, n, n, key=str(n)) for n in range(10)))
    receivers = [await rig.join(await rig.open(), KEYED) for _ in range(2)]
    halves = await asyncio.gather(*(handle(rig, receiver, 10) for receiver in receivers))
    assert sorted(map(int, halves[0] + halves[1])) == sorted([*range(10)] * 2)


# Operations


async def owe(rig, transport):
    """Leave a message in each state."""
    await rig.send(transport, KEYED.topic, "done", "held", "behind", key="k")
    receiver = await transport.receiver(replace(KEYED, lease=0.5), 32)
    assert await handle(rig, receiver, 1) == [b"done"]
    await rig.take(receiver, 1)
    await rig.send(transport, PLAIN, "parked", not_before=time.time() + 600)
    await rig.send(transport, SideQueue(PLAIN), "dead")
    await rig.send(transport, KEYED.topic, "incoming", key="k")
    await transport.close()


async def check_owed(url, namespace):
    async with Rig(url, namespace) as rig:
        transport = await rig.open()
        await rig.send(transport, KEYED.topic, "new", key="k")
        receiver = await rig.join(transport, KEYED)
        assert await handle(rig, receiver, 4) == [b"held", b"behind", b"incoming", b"new"]
        assert await transport.stats(KEYED) == Stats(0, 0, 0, 0)
        assert await transport.stats(PLAIN) == Stats(0, 0, 1, 1)


def tool(name, *arguments, **options):
    program = localbrokers.KINDS["postgres"].install().with_name(name)
    return subprocess.run([program, *arguments], check=True, capture_output=True, **options).stdout


@pytest.fixture(scope="module")
def primary(start_broker):
    return start_broker("postgres")


@pytest.fixture(scope="module")
def spare(start_broker):
    return start_broker("postgres")


async def test_a_dump_restored_into_a_new_cluster_delivers_what_was_owed(primary, spare, namespace):
    async with Rig(primary.url, namespace) as rig:
        await owe(rig, await rig.declared(KEYED, PLAIN))
        dump = tool("pg_dump", primary.url)
    tool("psql", "--set=ON_ERROR_STOP=1", spare.url, input=dump)
    await check_owed(spare.url, namespace)


async def test_a_promoted_synchronous_standby_delivers_what_was_owed(primary, spare, namespace):
    spare.shutdown()
    data = spare.nodes[0].dir / "data"
    owner = data.stat()
    shutil.rmtree(data)
    tool("pg_basebackup", "-d", primary.url, "-D", data, "-R", "--no-sync", "--checkpoint=fast")
    for path in (data, *data.rglob("*")):
        os.chown(path, owner.st_uid, owner.st_gid)
    spare.start()
    with psycopg.connect(primary.url, autocommit=True) as admin:
        admin.execute("ALTER SYSTEM SET synchronous_standby_names = '*'")
        admin.execute("SELECT pg_reload_conf()")
        in_step = "SELECT FROM pg_stat_replication WHERE sync_state = 'sync'"
        await until(lambda: admin.execute(in_step).rowcount)
    both = primary.url.replace("@", f"@{spare.nodes[0].address},")
    async with Rig(both, namespace) as rig:
        await owe(rig, await rig.declared(KEYED, PLAIN))
        primary.kill()
        with psycopg.connect(spare.url, autocommit=True) as admin:
            admin.execute("SELECT pg_promote()")
        await check_owed(both, namespace)


async def test_the_plan_makes_all_that_a_role_which_cannot_create_needs(rig, connect, namespace):
    admin, planner = connect(autocommit=True), rig.build(schema=namespace)
    for resource in (*planner.plan(PLAIN.topic), *planner.plan(PLAIN)) * 2:
        for statement in resource.settings["statements"]:
            admin.execute(statement)
    admin.execute(
        f"CREATE ROLE {namespace} LOGIN PASSWORD 'secret';"
        f"GRANT USAGE ON SCHEMA {namespace} TO {namespace};"
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {namespace} TO {namespace}"
    )
    own = f"postgresql://{namespace}:secret@{rig.url.partition('@')[2]}"
    transport = await rig.open(own, schema=namespace, provision=False)
    await rig.send(transport, PLAIN.topic, "one")
    assert await handle(rig, await rig.join(transport, PLAIN), 1) == [b"one"]

    admin.execute(f"UPDATE {namespace}.unibus_format SET version = 2")
    with pytest.raises(Unsupported, match="has format 2"):
        await rig.open(schema=namespace)
    with pytest.raises(AccessDenied) as refusal:
        await rig.open(own.replace("secret", "s3cret"))
    assert "s3cret" not in str(refusal.value)


# A good guest


@pytest.fixture
def pooled(url):
    server = f"* = host=127.0.0.1 port={port_of(url)}"
    with required():
        pooler = localbrokers.start("pgbouncer", config=lambda node: server)
    with pooler:
        yield pooler.url


async def test_pgbouncer_is_left_no_state_and_changes_nothing(pooled, connect, namespace):
    async with Rig(pooled, namespace) as rig:
        transport, other = await rig.declared(KEYED), await rig.open()
        handling = asyncio.create_task(handle(rig, await rig.join(other, KEYED), 30))
        for number in range(30):
            await rig.send(transport, KEYED.topic, number, key="k")
        assert list(map(int, await handling)) == list(range(30))
        left = "SELECT name FROM pg_prepared_statements UNION SELECT pg_listening_channels()"
        for connection in [connect(pooled) for _ in range(3)]:
            assert connection.execute(left).fetchall() == []
            connection.commit()


async def test_many_groups_share_a_few_connections(rig, connect, namespace):
    groups = [replace(PLAIN, name=f"g{number}") for number in range(20)]
    transport = await rig.declared(*groups, application_name=namespace)
    receivers = [await rig.join(transport, group) for group in groups]
    await rig.send(transport, PLAIN.topic, "one")
    await asyncio.gather(*(handle(rig, receiver, 1) for receiver in receivers))
    sessions = "SELECT FROM pg_stat_activity WHERE application_name = %s"
    assert connect().execute(sessions, [namespace]).rowcount <= 4


async def flow(rig, transport, receiver, count):
    batch = [rig.envelope("x" * 200)] * 500
    for _ in range(count // len(batch)):
        await transport.send(PLAIN.topic, batch)
        await receiver.ack(await rig.take(receiver, len(batch)))


async def test_tables_stay_flat_under_a_steady_flow(rig, connect, namespace, monkeypatch):
    monkeypatch.setattr(adapter.PostgresTransport, "sweep_interval", 0.02)
    transport = await rig.declared(PLAIN, schema=namespace, history_bytes=0)
    receiver, admin = await rig.join(transport, PLAIN), connect(autocommit=True)
    tables = [f"{namespace}.unibus_{name}" for name in ("messages", "entries", "incoming")]
    rows = " UNION ALL ".join(f"SELECT FROM {table}" for table in tables)
    for _ in range(2):
        await flow(rig, transport, receiver, 1000)
        await until(lambda: admin.execute(rows).rowcount == 0)


async def test_a_held_snapshot_slows_no_claim_and_doctor_names_it(
    rig, connect, namespace, monkeypatch, capsys, tmp_path
):
    transport = await rig.declared(PLAIN, schema=namespace)
    holder, admin = connect(application_name="report"), connect(autocommit=True)
    holder.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    holder.execute("SELECT 1")
    ten_minutes = 600 * 100
    await flow(rig, transport, await rig.join(transport, PLAIN), ten_minutes)
    (group,) = admin.execute(f"SELECT id FROM {namespace}.unibus_groups").fetchone()
    claim = f"SELECT seen, floors FROM {namespace}.unibus_claim"
    claim += "(%s, 1, 30, 1, '{0}', '{1}', %s, %s)"

    def pages(*hints, leased=0):
        explain = f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {claim}"
        plan = admin.execute(explain, [group, *hints]).fetchone()[0][0]["Plan"]
        assert plan["Actual Rows"] == 1 + leased
        return plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]

    def hints():
        return admin.execute(claim, [group, None, None]).fetchone()

    # Twenty lanes, each a descent through three levels of an index.
    await until(lambda: pages(*hints()) < 100)
    assert pages(None, None) > 1000
    # The first of these also plans the statements that lease.
    for most in (math.inf, 250):
        before = hints()
        await rig.send(transport, PLAIN.topic, "one")
        assert pages(*before, leased=1) < most

    monkeypatch.setattr(adapter, "OLD_SNAPSHOT", 0.0)
    named = f'pid {holder.info.backend_pid} (user postgres, application "report")'
    assert any(named in line for line in await transport.advise(PLAIN.topic))
    where = "--url", f"{rig.url}?schema={namespace}", "--namespace", namespace
    monkeypatch.setenv("COLUMNS", "400")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / f"{namespace}.py").write_text(
        "from unibus import Bus, Topic\nbus, jobs = Bus(), Topic('jobs', int)\n"
        "@bus.subscribe(jobs, group='workers')\nasync def work(job: int): ...\n"
    )
    await asyncio.to_thread(cli.main, ["doctor", "--app", f"{namespace}:bus", *where])
    assert named in capsys.readouterr().out


@pytest.mark.parametrize("upkeep", ["ANALYZE", "VACUUM"])
@pytest.mark.parametrize("group", [PLAIN, KEYED], ids=["plain", "ordered"])
async def test_statistics_of_a_drained_queue_make_no_call_read_the_backlog(
    rig, connect, namespace, monkeypatch, group, upkeep
):
    monkeypatch.setattr(adapter.PostgresTransport, "sweep_interval", 3600)
    transport = await rig.declared(group, schema=namespace, history_bytes=0)
    admin = connect(autocommit=True, options=f"-c search_path={namespace}")
    topic, id = admin.execute("SELECT topic, id FROM unibus_groups").fetchone()

    async def publish(count):
        batch = [rig.envelope("", key=f"k{n}", partition=0) for n in range(count)]
        await transport.send(group.topic, batch)

    def rows_read_for_ten():
        read = """SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
            WHERE relnamespace = current_schema()::regnamespace"""
        claim = "SELECT message, id FROM unibus_claim(%s, 10, 30, 1, '{0}', '{10}', NULL, NULL)"
        settle = "SELECT unibus_settle(%s, %s, %s, %s, 30, NULL, %s, %s, %s)"
        with admin.transaction():
            (before,) = admin.execute(read).fetchone()
            leased = map(list, zip(*admin.execute(claim, [id]).fetchall()[1:], strict=True))
            handles = *leased, [1] * 10
            for action in "extend", "ack":
                values = topic, id, group.topic.ordered, action, *handles
                assert len(admin.execute(settle, values).fetchone()[0]) == 10
            admin.execute("SELECT unibus_sweep(%s)", [topic])
            return admin.execute(read).fetchone()[0] - before

    for _ in range(3):
        await publish(10)
        rows_read_for_ten()
    admin.execute(f"{upkeep} unibus_messages, unibus_entries, unibus_incoming, unibus_history")
    await publish(10)
    rows_read_for_ten()
    await publish(1500)
    assert rows_read_for_ten() < 20 * 1500
    await publish(10)
    assert rows_read_for_ten() < 3000
    await publish(10)
    assert rows_read_for_ten() < 500


async def test_keys_that_are_aside_slow_no_claim(rig, connect, namespace):
    transport, admin = await rig.declared(KEYED, schema=namespace), connect(autocommit=True)
    receiver = await rig.join(transport, KEYED, 256)
    (group,) = admin.execute(f"SELECT id FROM {namespace}.unibus_groups").fetchone()
    claim = f"SELECT * FROM {namespace}.unibus_claim(%s, 1, 30, 1, '{{0}}', '{{1}}', NULL, NULL)"

    async def pages(key):
        await rig.send(transport, KEYED, "quiet", key=key)
        admin.execute(f"VACUUM {namespace}.unibus_entries, {namespace}.unibus_incoming")
        plan = admin.execute(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {claim}", [group])
        plan = plan.fetchone()[0][0]["Plan"]
        assert plan["Actual Rows"] == 2
        return plan["Shared Hit Blocks"] + plan["Shared Read Blocks"]

    _, before = await pages("warm"), await pages("before")
    batch = [rig.envelope("", key=f"k{n % 100}", partition=0) for n in range(10_000)]
    await transport.send(KEYED, batch)
    for first in await rig.take(receiver, 100):
        await receiver.set_aside([first], "note", math.inf)
    assert await pages("after") < 2 * before


async def test_retention_counts_what_it_takes_and_spares_what_is_held(rig, monkeypatch):
    monkeypatch.setattr(adapter.PostgresTransport, "sweep_interval", 0.05)
    group = replace(KEYED, topic=replace(KEYED.topic, retention=1))
    transport = await rig.declared(group)
    receiver = await rig.join(transport, group)
    await rig.send(transport, group.topic, "held", "behind", key="a")
    await rig.take(receiver, 1)
    await rig.send(transport, group.topic, "old", "old", key="b")
    await until(lambda: rig.notices.losses == [("billing", 2)])
    assert await transport.stats(group) == Stats(1, 1, 0, 0)


async def test_early_messages_beyond_the_bound_go_oldest_first_and_are_counted(rig, monkeypatch):
    monkeypatch.setattr(adapter.PostgresTransport, "sweep_interval", 0.02)
    topic = replace(PLAIN.topic, keeps_early=True)
    transport = await rig.declared(topic)
    await rig.send(transport, topic, "oldest")
    await rig.join(transport, GroupSpec(topic, "tap", temporary=True))  # Ends the first batch.
    await rig.send(transport, topic, *[bytes(2**20)] * 64)

    async def trimmed():
        return await transport.count_early(topic) == 64

    await transport.delete_group(topic.name, "tap")
    await until(trimmed)
    await transport.hand_over(topic, [PLAIN])
    assert (await transport.stats(PLAIN)).ready == 64
    assert (rig.notices.losses, await transport.count_early(topic)) == ([("workers", 1)], None)
