"""Routers, the lifespan and dependencies."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import sqlite3
import threading
import time
from typing import TYPE_CHECKING, Annotated

import fastapi
import pytest
from pydantic import BaseModel
from sqlalchemy import create_engine
from sqlalchemy.ext.asyncio import create_async_engine

from support.waiting import until
from unibus import Batch, Bus, ConfigError, Depends, Message, Retry, Router, Topic
from unibus._engine.steps.threads import UnitOfWork
from unibus.outbox import Inbox
from unibus.testing import BusTest

if TYPE_CHECKING:
    from decimal import Decimal

ONCE = Retry(attempts=1)


async def run(bus, *payloads):
    """Returns the errors of the dead letters."""
    async with BusTest(bus) as test:
        await bus.publish_many("t", payloads)
        await test.idle()
        return [entry.error for entry in await test.dead()]


def noting(steps, name):
    async def middleware(messages, call_next):
        steps.append(name)
        await call_next()

    return middleware


async def test_a_router_serves_several_buses_inside_their_middleware():
    steps, outer = [], Router()
    inner = Router(middleware=[noting(steps, "router")])
    outer.include(inner)
    buses = [Bus("memory://", middleware=[noting(steps, name)]) for name in "ab"]
    for bus in buses:
        bus.include(outer)

    @inner.subscribe("t", group="g", middleware=[noting(steps, "own")])
    async def late(number: int, bus: Bus):
        steps.append(buses.index(bus))

    for bus in buses:
        await run(bus, 1)
    assert steps == ["a", "router", "own", 0, "b", "router", "own", 1]


async def test_what_cannot_be_included_or_added(bus):
    router = Router()
    bus.include(router)
    for includer, included in ((bus, router), (router, router), (router, bus)):
        with pytest.raises(ConfigError, match="included once"):
            includer.include(included)
    with pytest.raises(ConfigError, match="not a APIRouter"):
        bus.include(fastapi.APIRouter())
    async with bus.running():
        with pytest.raises(ConfigError, match="before the bus starts"):
            router.subscribe("t", group="g")(print)


async def test_the_lifespan_surrounds_dependencies_and_handlers_and_can_publish(memory_url):
    steps = []

    async def lifespan(bus):
        steps.append("start")
        await bus.publish("t", 1)
        yield
        await bus.publish("t", 2)
        steps.append("stop")

    def pool():
        steps.append("open")
        yield "pool"
        steps.append("close")

    bus = Bus(memory_url, lifespan=lifespan)

    @bus.subscribe("t", group="g")
    async def handler(number: int, given: Annotated[str, Depends(pool, scope="bus")]):
        steps.append(given)
        await asyncio.sleep(0.02)
        steps.append("handled")

    async with bus:
        assert steps == []
        async with bus.running():
            await until(lambda: "pool" in steps)
    assert steps == ["start", "open", "pool", "handled", "close", "stop"]


async def test_a_failure_at_start_up_closes_what_was_opened(memory_url):
    steps = []

    @contextlib.asynccontextmanager
    async def lifespan(bus):
        try:
            yield
        finally:
            steps.append("stop")

    async def broken():
        raise OSError("no database")

    bus, tasks = Bus(memory_url, lifespan=lifespan), asyncio.all_tasks()

    @bus.subscribe("t", group="g")
    async def handler(number: int, given: Annotated[None, Depends(broken, scope="bus")]): ...

    with pytest.raises(OSError, match="no database"):
        await bus.running().__aenter__()
    assert (steps, asyncio.all_tasks()) == (["stop"], tasks)


async def no_yield(bus): ...


@pytest.mark.parametrize("lifespan", [no_yield, contextlib.nullcontext(), "name"])
def test_a_lifespan_of_another_form_is_refused(lifespan):
    with pytest.raises(ConfigError, match="yields once"):
        Bus("memory://", lifespan=lifespan)


@pytest.mark.parametrize("kind", ["async", "plain", "batch"])
async def test_a_dependency_is_made_once_for_each_call_and_closed_last_first(bus, kind):
    steps = []

    @contextlib.asynccontextmanager
    async def connection():
        steps.append("connect")
        yield object()
        steps.append("disconnect")

    def session(connection: Annotated[object, Depends(connection)]):
        yield connection
        steps.append("commit")

    A, B = Annotated[object, Depends(connection)], Annotated[object, Depends(session)]

    def plain(number: int, a: A, *, b: B):
        steps.append(a is b)

    async def single(number: int, a: A, b: B):
        steps.append(a is b)

    async def batch(numbers: Batch[int], a: A, b: B):
        steps.append(a is b)

    handler = {"async": single, "plain": plain, "batch": batch}[kind]
    size = {"batch_size": 1} if kind == "batch" else {}
    bus.subscribe("t", group="g", concurrency=1, **size)(handler)
    assert await run(bus, 1, 2) == []
    assert steps == ["connect", True, "commit", "disconnect"] * 2


async def test_a_responder_has_dependencies_and_they_see_the_message(bus):
    def tenant(message: Message):
        return message.headers["tenant"]

    @bus.respond("t")
    async def answer(number: int, tenant: Annotated[str, Depends(tenant)]):
        return f"{tenant} {number}"

    async with bus.running():
        assert await bus.request("t", 1, headers={"tenant": "north"}) == "north 1"


async def test_a_generator_sees_the_error_and_cannot_hide_it_and_can_fail_itself(bus):
    seen = []

    def transaction():
        try:
            yield
        except ValueError as error:
            seen.append(str(error))
        else:
            raise OSError("the commit failed")

    @bus.subscribe("t", group="g", retry=ONCE)
    async def handler(fail: bool, _: Annotated[None, Depends(transaction)]):
        if fail:
            raise ValueError("boom")

    assert sorted(await run(bus, True, False)) == ["OSError: the commit failed", "ValueError: boom"]
    assert seen == ["boom"]


async def test_a_plain_handler_shares_its_dependencys_thread_and_context(bus):
    tenant, rows = contextvars.ContextVar("tenant"), []

    def database():
        token = tenant.set("north")
        with contextlib.closing(sqlite3.connect(":memory:")) as connection:
            yield connection
        tenant.reset(token)

    @bus.subscribe("t", group="g", retry=ONCE)
    def handler(number: int, db: Annotated[sqlite3.Connection, Depends(database)]):
        rows.extend(db.execute("SELECT ?", [tenant.get()]))

    assert await run(bus, *range(50)) == []
    assert rows == [("north",)] * 50


def transaction_noting(steps):
    def transaction():
        thread = threading.get_ident()
        try:
            yield thread
        except BaseException as error:
            steps.append(type(error).__name__)
            raise
        steps.append("commit" if threading.get_ident() == thread else "another thread")

    return Depends(transaction)


async def test_a_plain_handler_and_its_plain_dependencies_take_one_hop(bus, monkeypatch):
    steps, hops, start = [], [], UnitOfWork.start
    monkeypatch.setattr(UnitOfWork, "start", lambda *call: hops.append(1) or start(*call))
    transaction = transaction_noting(steps)

    def session(thread: Annotated[int, transaction]):
        return thread

    @bus.subscribe("t", group="g")
    def handler(number: int, thread: Annotated[int, Depends(session)]):
        assert thread == threading.get_ident()

    assert await run(bus, *range(20)) == []
    assert steps == ["commit"] * 20
    assert len(hops) == 20


@pytest.mark.parametrize("hidden", ["provider", "handler"])
async def test_a_thread_is_kept_while_something_that_looked_plain_is_awaited(bus, hidden):
    steps = []
    transaction = transaction_noting(steps)

    def nap():
        return asyncio.sleep(0.001, "rested") if hidden == "provider" else "rested"

    @bus.subscribe("t", group="g", retry=ONCE, concurrency=8)
    def handler(number: int, thread: Annotated[int, transaction], n: Annotated[str, Depends(nap)]):
        assert (thread, n) == (threading.get_ident(), "rested")
        return asyncio.sleep(0.001) if hidden == "handler" else None

    assert await run(bus, *range(40)) == []
    assert steps == ["commit"] * 40


async def test_a_plain_handler_that_ran_past_its_timeout_commits_nothing(bus):
    steps = []
    transaction = transaction_noting(steps)

    @bus.subscribe("t", group="g", retry=ONCE, timeout=0.5)
    def handler(number: int, _: Annotated[int, transaction]):
        time.sleep(0.51)

    (error,) = await run(bus, 1)
    assert error.startswith("HandlerTimeout: the handler ran")
    assert steps == ["HandlerTimeout"]


@pytest.mark.parametrize("stuck_in", ["provider", "handler"])
async def test_a_plain_call_that_a_stop_gave_up_commits_nothing(memory_url, stuck_in):
    bus, steps = Bus(memory_url, grace=0), []
    transaction = transaction_noting(steps)

    def wait_in(place, message):
        steps.append(place)
        while place == stuck_in and not message.lost:
            time.sleep(0.001)

    def slow(message: Message, _: Annotated[int, transaction]):
        wait_in("provider", message)

    @bus.subscribe("t", group="g")
    def handler(message: Message[int], _: Annotated[None, Depends(slow)]):
        wait_in("handler", message)

    async with bus.running():
        await bus.publish("t", 1)
        await until(lambda: stuck_in in steps)
    await until(lambda: "CancelledError" in steps)
    assert steps[-2:] == [stuck_in, "CancelledError"]


async def test_a_stop_closes_the_dependencies_of_a_cancelled_handler(memory_url):
    bus, steps = Bus(memory_url, grace=0), []

    def resource():
        try:
            yield
            steps.append("commit")
        finally:
            steps.append("close")

    @bus.subscribe("t", group="g")
    async def handler(number: int, _: Annotated[None, Depends(resource)]):
        steps.append("run")
        await asyncio.Event().wait()

    async with bus.running():
        await bus.publish("t", 1)
        await until(lambda: steps)
    assert steps == ["run", "close"]


async def test_a_dependency_that_hangs_meets_the_timeout(bus):
    async def never():
        await asyncio.Event().wait()

    @bus.subscribe("t", group="g", retry=ONCE, timeout=0.01)
    async def handler(number: int, _: Annotated[None, Depends(never)]): ...

    (error,) = await run(bus, 1)
    assert error.startswith("HandlerTimeout: the handler's dependencies")


@pytest.mark.parametrize("scope", ["message", "bus"])
async def test_an_override_replaces_a_dependency_at_any_depth(bus, scope):
    seen = []

    def real():
        raise OSError("the real one")

    def client(inner: Annotated[str, Depends(real, scope=scope)]):
        return inner

    async def fake(bus: Bus):
        yield bus.backend

    @bus.subscribe("t", group="g")
    async def handler(number: int, given: Annotated[str, Depends(client)]):
        seen.append(given)

    bus.dependency_overrides[real] = fake
    assert (await run(bus, 1), seen) == ([], ["memory"])


async def test_parameters_with_defaults_are_left_alone(bus):
    seen, other = [], Bus("memory://")

    @bus.subscribe("t", group="g")
    async def handler(number: int, rate: Decimal | None = None, to: Bus = other, *more, **rest):
        seen.append((rate, to, more, rest))

    await run(bus, 1)
    assert seen == [(None, other, (), {})]


async def test_the_inboxs_session_comes_before_the_dependencies(bus, tmp_path):
    engine, seen = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/app.db"), []
    inbox = Inbox(bus, engine)

    @bus.subscribe("t", group="g")
    @inbox.handler
    async def handler(number: int, session, given: Annotated[int, Depends(int)], bus: Bus):
        seen.append((number, type(session).__name__, given, bus))

    await inbox.create_tables()
    assert await run(bus, 7) == []
    await engine.dispose()
    assert seen == [(7, "AsyncSession", 0, bus)]


def per_message(): ...
def lasting(inner: Annotated[None, Depends(per_message)]): ...
def circular(inner: Annotated[None, Depends(circular)]): ...
def unprovided(n: int, client: object): ...
def unreadable(n: int, rate: Decimal): ...
def theirs(n: int, db: Annotated[None, fastapi.Depends(per_message)]): ...
def their_default(n: int, db=fastapi.Depends(per_message)): ...  # noqa: B008
def our_default(n: int, db=Depends(per_message)): ...  # noqa: B008
def outlives(n: int, db: Annotated[None, Depends(lasting, scope="bus")]): ...
def loops(n: int, db: Annotated[None, Depends(circular)]): ...
def one_of_many(batch: Batch[int], message: Message): ...


@pytest.mark.parametrize(
    ("handler", "words"),
    [
        (unprovided, '"client" of unprovided gets nothing'),
        (unreadable, "TYPE_CHECKING"),
        (theirs, "another library's Depends"),
        (their_default, "another library's Depends"),
        (our_default, "must be written Annotated"),
        (outlives, "Give both one scope"),
        (loops, "depends on itself"),
        (one_of_many, "takes a Batch"),
    ],
)
def test_a_mistake_fails_at_registration_and_names_the_mend(handler, words):
    with pytest.raises(ConfigError, match=words):
        Router().subscribe("t", group="g")(handler)


class Video(BaseModel):
    id: str
    size: int


class Size(BaseModel):
    size: int


class Sound(BaseModel):
    length: int


def test_a_model_that_the_topic_cannot_carry_is_warned_of_and_a_view_is_not(bus, caplog):
    def view(payload: Size): ...
    def wrong(payload: Message[Sound]): ...

    for handler in (view, wrong):
        bus.subscribe(Topic("t", Video), group=handler.__name__)(handler)
    (record,) = caplog.records
    assert 'wrong takes Sound, whose field "length"' in record.getMessage()


@pytest.mark.parametrize("is_async", [False, True], ids=["plain", "async"])
async def test_a_router_has_an_inbox_without_importing_a_bus(bus_test, tmp_path, is_async):
    if is_async:
        engine = create_async_engine(f"sqlite+aiosqlite:///{tmp_path}/app.db")
    else:
        engine = create_engine(f"sqlite:///{tmp_path}/app.db")
    router, inbox, seen = Router(), Inbox(None, engine), []

    def plain(n: int, session, bus: Bus):
        seen.append(bus.namespace)

    async def in_a_task(n: int, session, bus: Bus):
        seen.append(bus.namespace)

    router.subscribe("t", group="g")(inbox.handler(in_a_task if is_async else plain))
    await inbox.create_tables()
    for runs in (1, 2):
        bus = Bus("memory://")
        bus.include(router)
        async with bus_test(bus) as test:
            for _ in range(2):
                await bus.publish("t", 1, id="same")
            await test.idle()
            assert (len(seen), seen[-1]) == (runs, bus.namespace)
    await engine.dispose() if is_async else engine.dispose()
