import asyncio
import contextvars

import pytest
import sqlalchemy as sa
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from pydantic import BaseModel
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncSession

from support.waiting import until
from unibus import Bus, ConfigError, InvalidMessage, Message, Middleware, Topic, Unsupported
from unibus.outbox import DatabaseError, Outbox

DRIVERS = ["psycopg", "psycopg_async", "psycopg2", "asyncpg", "pysqlite", "aiosqlite"]


class Order(BaseModel):
    customer: str
    total: int


placed = Topic("placed", Order, key="customer", ordered=True)


@pytest.mark.parametrize("driver", DRIVERS)
async def test_a_commit_publishes_and_a_rollback_does_not(db, bus, outbox, watch):
    seen = watch(placed)

    def failing(session):
        outbox.add(session, placed, Order(customer="a", total=1))
        raise LookupError

    with pytest.raises(LookupError):
        await db.in_session(failing)
    order = Order(customer="a", total=2)
    id = await db.in_session(lambda s: outbox.add(s, placed, order, headers={"shop": "é"}))
    async with bus.running(), outbox.relaying():
        await until(lambda: seen and not db.count())
    assert [(m.id, m.key, m.payload, m.headers) for m in seen] == [(id, "a", order, {"shop": "é"})]


@pytest.mark.parametrize("driver", ["asyncpg"])
async def test_add_works_with_and_without_await(db, outbox):
    async with AsyncSession(db.engine) as session, session.begin():
        ids = [outbox.add(session, "t", 1), await outbox.add(session, "t", 2)]
    with db.begin() as session:
        ids += [outbox.add(session, "t", 3), await outbox.add(session, "t", 4)]
    assert db.sql("SELECT id FROM unibus_outbox ORDER BY seq") == [(id,) for id in ids]


async def test_a_savepoint_that_is_rolled_back_takes_its_rows_with_it(db, outbox):
    with db.begin() as session:
        outbox.add(session, "t", 1, id="before")
        savepoint = session.begin_nested()
        outbox.add(session, "t", 2, id="inside")
        savepoint.rollback()
        outbox.add(session, "t", 3, id="after")
    assert db.sql("SELECT id FROM unibus_outbox ORDER BY seq") == [("before",), ("after",)]


async def test_a_connection_and_a_scoped_session_will_do(db, outbox):
    with db.plain.connect() as connection:
        outbox.add(connection, "t", 1, id="undone")
        connection.rollback()
        outbox.add(connection, "t", 1, id="connection")
        connection.commit()
    scoped = orm.scoped_session(orm.sessionmaker(db.plain))
    outbox.add(scoped, "t", 1, id="scoped")
    scoped.commit()
    assert db.sql("SELECT id FROM unibus_outbox ORDER BY seq") == [("connection",), ("scoped",)]


@pytest.mark.parametrize("driver", ["aiosqlite"])
async def test_what_cannot_take_a_row_is_refused(db, outbox):
    with pytest.raises(ConfigError, match="takes a Session"):
        outbox.add(db.plain, "t", 1)
    async with db.engine.connect() as connection:
        with pytest.raises(ConfigError, match="AsyncConnection"):
            outbox.add(connection, "t", 1)


@pytest.mark.parametrize(
    ("topic", "payload", "options", "reason"),
    [
        (placed, {"customer": "a"}, {}, "total"),
        (Topic("t", ordered=True), 1, {}, "needs a key"),
        (Topic("t", ordered=True), 1, {"key": "k", "priority": 1}, "break the order"),
        ("t", 1, {"delay": "367d"}, "a year"),
        (Topic("t", durable=False), 1, {}, "not durable"),
        ("t", 1, {"headers": {"unibus-x": ""}}, "reserved"),
        ("t", 1, {"id": ""}, "The id"),
    ],
)
def test_what_could_never_be_sent_is_refused_at_once(bus, topic, payload, options, reason):
    session = orm.Session()
    with pytest.raises(InvalidMessage, match=reason):
        Outbox(bus, sa.create_engine("sqlite://")).add(session, topic, payload, **options)
    assert not session.new


def test_a_feature_that_the_backend_lacks_is_refused_at_once():
    outbox = Outbox(Bus("kafka://127.0.0.1:1"), sa.create_engine("sqlite://"))
    with pytest.raises(Unsupported, match="priority"):
        outbox.add(orm.Session(), "t", 1, priority=3)


async def test_any_bytes_and_text_come_out_as_they_went_in(db, bus, outbox, watch):
    seen, text = watch(Topic("t", bytes)), "'\0%s :x 🎈\n"
    with db.begin() as session:
        outbox.add(session, "t", bytes(range(256)), id=text, key=text, headers={"ce-id": text})
        outbox.add(session, "t", b"")
    async with bus.running(), outbox.relaying():
        await until(lambda: len(seen) == 2)
    empty, full = sorted(seen, key=lambda message: message.body)
    assert (empty.body, full.body) == (b"", bytes(range(256)))
    assert (full.id, full.key, full.headers) == (text, text, {"ce-id": text})


@pytest.mark.parametrize("driver", ["pysqlite"])
async def test_the_handler_continues_the_trace_of_the_caller(db, outbox):
    provider, traces = TracerProvider(), []
    bus = Bus(outbox.bus.url, namespace=outbox.bus.namespace, tracer_provider=provider)

    @bus.subscribe("t", group="g")
    async def handle(payload):
        traces.append(trace.get_current_span().get_span_context().trace_id)

    tracer = provider.get_tracer("test")
    with tracer.start_as_current_span("request") as request, db.begin() as session:
        outbox.add(session, "t", 1)
    with tracer.start_as_current_span("start-up"):
        async with bus.running(), Outbox(bus, db.engine).relaying():
            await until(lambda: traces)
    assert traces == [request.get_span_context().trace_id]


@pytest.mark.parametrize("driver", ["pysqlite"])
async def test_publish_middleware_runs_once_in_the_callers_context(db, outbox):
    tenant, seen, calls = contextvars.ContextVar("tenant"), [], []

    class Stamp(Middleware):
        async def publish(self, topic, messages, call_next):
            calls.append(topic.name)
            messages[0].headers["tenant"] = tenant.get()
            await call_next()

    bus = Bus(outbox.bus.url, middleware=[Stamp()])

    @bus.subscribe("t", group="g")
    async def handle(message: Message):
        seen.append(message.headers)

    outbox = Outbox(bus, db.engine)
    with db.begin() as session:
        with pytest.raises(LookupError):
            outbox.add(session, "t", 0)
        tenant.set("acme")
        outbox.add(session, "t", 1)
    async with bus.running(), outbox.relaying():
        await until(lambda: seen and not db.count())
    assert (seen, calls) == ([{"tenant": "acme"}], ["t", "t"])


async def test_the_hook_for_headers_serves_add_and_publish_alike(db, outbox):
    class Stamp(Middleware):
        def publish_headers(self, topic, message):
            return {"tenant": "acme", "topic": topic.name}

    bus, seen = Bus(outbox.bus.url, middleware=[Stamp()]), {}

    @bus.subscribe("t", group="g")
    async def handle(message: Message[int]):
        seen[message.payload] = message.headers

    outbox = Outbox(bus, db.engine)
    with db.begin() as session:
        outbox.add(session, "t", 1, headers={"tenant": "own"})
    async with bus.running(), outbox.relaying():
        await bus.publish("t", 2)
        await until(lambda: len(seen) == 2)
    assert seen == {1: {"tenant": "own", "topic": "t"}, 2: {"tenant": "acme", "topic": "t"}}


async def test_publish_middleware_that_waits_is_an_error_and_can_be_left_out():
    class Slow(Middleware):
        async def publish(self, topic, messages, call_next):
            await call_next()
            await asyncio.sleep(1)

    bus, session = Bus("memory://", middleware=[Slow()]), orm.Session()
    engine = sa.create_engine("sqlite://")
    with pytest.raises(ConfigError, match="middleware waited"):
        Outbox(bus, engine).add(session, "t", 1)
    with pytest.raises(ConfigError, match="middleware waited"):
        await asyncio.to_thread(Outbox(bus, engine).add, session, "t", 1)
    assert not session.new
    Outbox(bus, engine, middleware=[]).add(session, "t", 1)
    assert len(session.new) == 1


async def test_a_relay_without_tables_says_how_to_make_them(db, bus):
    with pytest.raises(DatabaseError, match="create_tables"):
        async with Outbox(bus, db.engine).relaying():
            pass


async def test_a_relay_refuses_an_engine_with_one_shared_connection(bus):
    with pytest.raises(ConfigError, match="use a file"):
        async with Outbox(bus, sa.create_engine("sqlite://")).relaying():
            pass


async def test_several_processes_may_create_the_tables_at_once(db, bus):
    await asyncio.gather(*(Outbox(bus, db.engine).create_tables() for _ in range(4)))
    assert db.count() == db.count("unibus_inbox") == 0
