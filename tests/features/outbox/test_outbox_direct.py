"""An outbox whose database is the bus's own."""

import base64
import subprocess
import sys

import pytest
import sqlalchemy as sa

from support.waiting import until
from unibus import Bus, Topic, TopicMismatch, UnibusError
from unibus.outbox import Outbox
from unibus.testing import BusTest

ORDERS = Topic("orders", int, ordered=True)
DRIVERS = ["psycopg", "psycopg2", "psycopg_async", "asyncpg", "pysqlite", "aiosqlite"]


@pytest.fixture
def own_url(db):
    if db.is_postgres:
        return f"{db.url.replace('+psycopg', '')}?schema={sa.make_url(db.url).username}"
    return db.url


@pytest.fixture
def bus(own_url, namespace):
    return Bus(own_url, namespace=namespace)


@pytest.fixture
def seen(bus):
    seen = []

    @bus.subscribe(ORDERS, group="billing", start="earliest")
    async def keep(number: int):
        seen.append(number)

    return seen


@pytest.mark.parametrize("driver", DRIVERS)
async def test_a_commit_publishes_with_no_relay_and_a_rollback_does_not(db, bus, outbox, seen):
    def add(*numbers):
        return lambda session: [outbox.add(session, ORDERS, n, key="k") for n in numbers]

    await db.in_session(add(1, 2))  # No bus has opened this database yet.
    async with bus.running():
        with db.begin() as session:
            add(3)(session)
            with session.begin_nested() as savepoint:
                add(-1)(session)
                session.flush()
                savepoint.rollback()
        with db.plain.connect() as connection:
            add(-2)(connection)
            connection.rollback()
            add(4)(connection)
            connection.commit()
        await db.in_session(add(5))
        await until(lambda: 5 in seen)
    assert (seen, db.count()) == ([1, 2, 3, 4, 5], 0)


async def test_it_does_not_overtake_a_row_that_waits_for_the_relay(db, bus, outbox, seen):
    with db.begin() as session:
        Outbox(Bus("memory://", namespace=bus.namespace), db.engine).add(
            session, ORDERS, 1, key="k"
        )
        outbox.add(session, ORDERS, 2, key="k")
        outbox.add(session, ORDERS, 0, key="other")
    async with bus.running():
        await until(lambda: seen)
        async with outbox.relaying():
            await until(lambda: len(seen) == 3)
    assert seen == [0, 1, 2]


async def test_a_topic_that_differs_from_the_declared_one_is_refused(db, bus, outbox, seen):
    async with bus.running():
        with pytest.raises(TopicMismatch), db.begin() as session:
            outbox.add(session, Topic("orders", int), 1)


async def test_an_encrypted_topic_takes_no_clear_text(db, own_url, bus, outbox):
    keyed = Bus(
        own_url, namespace=bus.namespace, encryption_keys=[base64.b64encode(bytes(32)).decode()]
    )
    with db.begin() as session:
        Outbox(keyed, db.engine).add(session, Topic("people", str, encrypted=True), "marker")
        Outbox(keyed, db.engine).add(session, "people", "marker")
        Outbox(keyed, db.engine).add(session, "open", "marker")
    with pytest.raises(UnibusError), db.begin() as session:
        outbox.add(session, "people", "marker")
    bodies = db.sql("SELECT body FROM unibus_messages ORDER BY id")
    assert [b"marker" in bytes(body) for (body,) in bodies] == [False, False, True]


async def test_a_delay_holds_back_its_key_alone(db, bus, outbox, seen):
    with db.begin() as session:
        outbox.add(session, ORDERS, -1, key="never", delay="1d")
        outbox.add(session, ORDERS, -2, key="never")
        outbox.add(session, ORDERS, 1, key="k", delay=0.2)
        outbox.add(session, ORDERS, 2, key="k")
    async with bus.running():
        await until(lambda: 2 in seen)
    assert (seen, db.count()) == ([1, 2], 0)


async def test_the_first_group_gets_what_was_added_before_it(db, bus, outbox, watch):
    with db.begin() as session:
        id = outbox.add(session, "early", 1)
    seen = watch("early")
    async with bus.running():
        await until(lambda: seen)
    assert [message.id for message in seen] == [id]


async def test_slots_groups_and_blobs_go_through_the_relay(db, own_url, outbox, tmp_path):
    blobs = {"blob_store": tmp_path.as_uri(), "blob_threshold": 10}
    bus, seen = Bus(own_url, namespace=outbox.bus.namespace, store="memory://", **blobs), []
    bus.subscribe("mixed", group="g")(lambda body: seen.append(body))
    outbox = Outbox(bus, db.engine)
    with db.begin() as session:
        outbox.add(session, "mixed", "slot", slot="s")
        outbox.add(session, Topic("mixed", groups=["g"]), "groups")
        outbox.add(session, "mixed", "over the threshold")
        outbox.add(session, "mixed", "direct")
    assert db.count() == 3
    async with bus.running(), outbox.relaying():
        await until(lambda: len(seen) == 4)


@pytest.mark.parametrize("same_url", [False, True])
async def test_bus_test_delivers_with_no_relay_either(db, own_url, bus, outbox, seen, same_url):
    async with BusTest(bus, url=own_url if same_url else None) as test:
        with db.begin() as session:
            outbox.add(session, ORDERS, 1, key="k")
        await test.idle()
        assert seen == [message.payload for message in test.published(ORDERS)] == [1]


@pytest.mark.parametrize("driver", ["psycopg"])
@pytest.mark.parametrize("level", ["REPEATABLE READ", "SERIALIZABLE"])
async def test_it_works_at_any_isolation_level(db, bus, outbox, seen, level):
    async with bus.running():
        with db.plain.execution_options(isolation_level=level).begin() as connection:
            outbox.add(connection, ORDERS, 1, key="k")
        await until(lambda: seen)


DJANGO = """
import sys, django, sqlalchemy
from django.conf import settings
url = sqlalchemy.make_url(sys.argv[1])
database = {"ENGINE": "django.db.backends.sqlite3", "NAME": url.database}
if url.host:
    database |= {"ENGINE": "django.db.backends.postgresql", "HOST": url.host, "PORT": url.port}
    database |= {"USER": url.username, "PASSWORD": url.password}
settings.configure(DATABASES={"default": database})
django.setup()
from django.db import connection, transaction
from unibus import Bus, Topic
from unibus.outbox import Outbox, django
outbox = Outbox(Bus(sys.argv[1], namespace=sys.argv[2]), django.engine())
for number in (1, -1, 2):
    with transaction.atomic():
        outbox.add(connection, Topic("orders", int, ordered=True), number, key="k")
        transaction.set_rollback(number < 0)
"""


async def test_django_publishes_in_its_transaction(db, own_url, bus, outbox, seen):
    subprocess.run([sys.executable, "-c", DJANGO, own_url, bus.namespace], check=True)
    async with bus.running():
        await until(lambda: 2 in seen)
    assert (seen, db.count()) == ([1, 2], 0)
