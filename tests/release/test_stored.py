"""Today's code finishes what each release stored."""

import time

import psycopg
import pytest
import sqlalchemy as sa

from support import released
from support.waiting import until

HEADERS = {"Tenant": "café ☕", "content-type": "the user's own"}
LARGE = "0123456789" * 200
DELAY = 3
PAUSED = ["jobs", "orders"]


def job(name, **fields):
    """A job that the release cannot finish, however long it runs."""
    return {"name": name, "fails_on": "released", **fields}


@pytest.fixture
def blobs(tmp_path):
    (tmp_path / "blobs").mkdir()
    return {"blob_store": (tmp_path / "blobs").as_uri(), "blob_threshold": 1000}


@pytest.fixture
def postgres(server, namespace):
    """The URL of an account with an empty schema, which comes first in its search path."""
    shared = server("postgres")
    with psycopg.connect(shared, autocommit=True) as admin:
        admin.execute(f"CREATE ROLE {namespace} LOGIN PASSWORD '{namespace}'")
        admin.execute(f"CREATE SCHEMA AUTHORIZATION {namespace}")
        own = sa.make_url(shared).set(username=namespace, password=namespace)
        yield own.render_as_string(hide_password=False)
        admin.execute(f"DROP OWNED BY {namespace}")
        admin.execute(f"DROP ROLE {namespace}")


@pytest.fixture
def store(request, server, tmp_path):
    """The URL of a database. Ask for it before `old` and `new`, so that it outlasts them."""
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/store.db"
    return server("redis") if request.param == "redis" else request.getfixturevalue("postgres")


def with_driver(url):
    return url.replace("sqlite:", "sqlite+aiosqlite:").replace("postgresql:", "postgresql+asyncpg:")


async def hold_retries(old, journal):
    """Leave messages that wait without spending an attempt."""
    await old.publish("jobs", job("later", waits=True))
    await old.publish("orders", job("c1", waits=True), key="c")
    await old.publish("orders", job("c2"), key="c")
    await old.publish("calls", job("behind a breaker"))

    def is_held(name):
        attempts = [line.attempt for line in journal(event="failed", name=name)]
        return len(set(attempts)) < len(attempts)

    await until(lambda: all(map(is_held, ("later", "c1", "behind a breaker"))))


async def check_the_pauses_and_resume(new, journal):
    async def both_obey():
        return sum("paused" in warning for warning in await new.warnings()) == len(PAUSED)

    await until(both_obey)
    await until(lambda: journal.done(topic="calls"))
    assert await new.paused() == PAUSED
    assert {line.topic for line in journal(version="current")} == {"calls"}
    *_, held, finished = journal(event="started", topic="calls")
    assert finished.attempt == held.attempt
    for topic in PAUSED:
        await new.resume(topic)


@pytest.mark.backends("sqlite", "rabbitmq", "kafka", "nats", "sqs")
async def test_messages_retries_delays_dead_letters_blobs_and_pauses(
    old, new, broker, blobs, journal, tmp_path, commit
):
    has_flow_control = commit != released.FORMAT_1
    settings = {**broker, **blobs, "topics": ["jobs", "orders", *["calls"] * has_flow_control]}
    await old.open(**settings)
    await old.start()
    await old.publish("jobs", job("dead", rejected=True), key="k", headers=HEADERS)
    await old.publish("jobs", job("dead blob", rejected=True, padding=LARGE))
    await old.publish("orders", job("dead in order", rejected=True), key="z")
    await until(lambda: len(journal(event="failed", attempt=2)) == 3)
    due = {"parked": time.time() + DELAY}
    await old.publish("jobs", job("parked"), delay=DELAY)
    await old.publish("jobs", job("retry"), headers=HEADERS)
    await old.publish("jobs", job("retry blob", padding=LARGE))
    await until(lambda: all(journal(name=name, attempt=2) for name in ("retry", "retry blob")))
    if has_flow_control:
        await hold_retries(old, journal)
    await old.stop()

    dead = {topic: await old.dead_letters(topic) for topic in ("jobs", "orders")}
    assert sorted([*dead["jobs"], *dead["orders"]]) == ["dead", "dead blob", "dead in order"]
    await old.publish("jobs", job("backlog"), headers=HEADERS)
    await old.publish("jobs", job("backlog blob", padding=LARGE))
    for name in ("a1", "b1", "a2", "b2", "a3"):
        await old.publish("orders", job(name), key=name[0])
    due["delayed"] = time.time() + DELAY
    await old.publish("jobs", job("delayed"), delay=DELAY)
    if has_flow_control:
        for topic in PAUSED:
            await old.pause(topic)
    await old.close()
    assert any(path.is_file() for path in (tmp_path / "blobs").rglob("*"))

    await new.open(**settings)
    await new.start()
    waiting = {"parked", "retry", "retry blob", "backlog", "backlog blob", "delayed"}
    waiting |= {"a1", "b1", "a2", "b2", "a3"}
    if has_flow_control:
        await check_the_pauses_and_resume(new, journal)
        waiting |= {"later", "c1", "c2", "behind a breaker"}
    await until(lambda: waiting <= set(journal.done()))
    assert sorted(journal.done()) == sorted(waiting)
    assert journal.done(key="a") == ["a1", "a2", "a3"]
    assert journal.done(key="b") == ["b1", "b2"]
    assert journal.done(key="c") == (["c1", "c2"] if has_flow_control else [])
    for name in ("retry", "retry blob"):
        attempts = [line.attempt for line in journal(event="started", name=name)]
        assert len(attempts) >= 3
        assert attempts == list(range(1, len(attempts) + 1))
    for name, earliest in due.items():
        assert journal(name=name)[0].at >= earliest

    for topic, entries in dead.items():
        listed = await new.dead_letters(topic)
        assert listed.keys() == entries.keys()
        assert all(entries[id].items() <= listed[id].items() for id in entries)
        assert await new.redrive(topic) == len(entries)
        assert await new.dead_letters(topic) == {}
    await until(lambda: {*dead["jobs"], *dead["orders"]} <= set(journal.done()))

    for line in journal(event="done"):
        assert line.id == line.name
        assert line.padding == (LARGE if "blob" in line.name else "")
        assert line.headers == (HEADERS if line.name in ("dead", "retry", "backlog") else {})
        assert line.attempt == 1 or line.name in (
            "retry",
            "retry blob",
            "parked",
            "behind a breaker",
        )


@pytest.mark.backends("sqlite", "rabbitmq", "kafka", "nats", "sqs")
async def test_an_ordered_group_is_finished_and_then_holds_keys(old, new, broker, journal, backend):
    settings = {**broker, "topics": ["orders"], "attempts": 2}
    await old.open(**settings)
    await old.start()
    await old.publish("orders", job("a1"), key="a")
    await until(lambda: old.dead_letters("orders"))
    await old.stop()
    for name in ("a2", "b1", "a3"):
        await old.publish("orders", job(name), key=name[0])
    await old.close()

    await new.open(**settings)
    await new.start()
    await until(lambda: len(journal.done()) == 3)  # The release's dead letter holds nothing.
    assert await new.redrive("orders") == 1
    await until(lambda: "a1" in journal.done())
    assert journal.done(key="a") == ["a2", "a3", "a1"]

    await new.publish("orders", job("b2", fails_on="current"), key="b")
    await new.publish("orders", job("b3"), key="b")
    await until(lambda: new.dead_letters("orders"))
    if backend == "sqs":  # The releases made message groups of partitions, which cannot be held.
        await until(lambda: "b3" in journal.done())
        assert any("no dead letter holds one" in warning for warning in await new.warnings())
        return
    await new.publish("orders", job("a4"), key="a")
    await until(lambda: "a4" in journal.done())
    await until(lambda: new.keys_aside("orders"))
    assert not journal(name="b3")
    assert await new.purge("orders") == 1
    await until(lambda: "b3" in journal.done())
    assert journal.done(key="b") == ["b1", "b3"]


async def check_that_a_repeat_is_dropped(old, new, journal, **settings):
    await old.open(topics=["orders"], **settings)
    await old.start()
    await old.publish("orders", {"name": "paid"}, key="k")
    await until(lambda: journal.done())
    await old.close()

    await new.open(topics=["orders"], **settings)
    await new.start()
    for name in ("paid", "next"):
        await new.publish("orders", {"name": name}, key="k")
    await until(lambda: "next" in journal.done())
    assert journal.done(version="released") == ["paid"]
    assert journal.done(version="current") == ["next"]


@pytest.mark.backends("sqlite")
@pytest.mark.parametrize("store", ["sqlite", "postgres", "redis"], indirect=True)
async def test_dedup_entries(store, old, new, broker, journal):
    await check_that_a_repeat_is_dropped(old, new, journal, dedup=store, **broker)


@pytest.mark.backends("sqlite")
@pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)
async def test_inbox_entries(store, old, new, broker, journal):
    await check_that_a_repeat_is_dropped(old, new, journal, database=with_driver(store), **broker)


@pytest.mark.backends("sqlite")
@pytest.mark.parametrize("store", ["sqlite", "postgres"], indirect=True)
async def test_outbox_rows_that_are_ready_set_aside_or_held(
    store, old, new, broker, blobs, journal
):
    settings = {**broker, **blobs, "database": with_driver(store)}
    await old.open(**settings, max_blob_bytes=len(LARGE) // 2)
    await old.add("orders", job("too large", padding=LARGE), key="a")
    await old.add("orders", job("held"), key="a")
    await old.relay()
    await until(lambda: old.failed_rows())
    await old.stop()
    failed = await old.failed_rows()
    await old.add("orders", job("b1"), key="b", headers=HEADERS)
    await old.add("orders", job("b2"), key="b")
    due = time.time() + 1
    await old.add("jobs", job("delayed"), delay=1)
    await old.close()

    await new.open(**settings)
    await new.start()
    await new.relay()
    await until(lambda: len(journal.done()) >= 3)
    assert sorted(journal.done()) == ["b1", "b2", "delayed"]
    assert journal.done(key="b") == ["b1", "b2"]
    assert journal(name="b1")[0].headers == HEADERS
    assert journal(name="delayed")[0].at >= due

    assert failed["too large"].items() <= (await new.failed_rows())["too large"].items()
    await new.retry_rows()
    await until(lambda: "held" in journal.done())
    assert journal.done(key="a") == ["too large", "held"]
    assert journal(name="too large")[0].padding == LARGE
