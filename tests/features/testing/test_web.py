"""`bus_test` around a web application: its lifespan, its test client's loop, and plain tests."""

import asyncio
import contextlib
import threading
from datetime import UTC, datetime, timedelta
from typing import Annotated

import pytest
import sqlalchemy as sa
from fastapi import FastAPI
from fastapi.testclient import TestClient

from unibus import Bus, ConfigError, Depends, NotOpen, Retry, UnibusError
from unibus.outbox import Outbox
from unibus.testing import BusTest
from unibus.testing.application import overrides_undone


class Site:
    def __init__(self):
        self.log, self.handled = [], []
        self.bus = bus = Bus("amqp://127.0.0.1:1", lifespan=self.bus_lifespan)
        self.app = app = FastAPI(lifespan=self.lifespan)

        async def client():
            self.log.append("client")

        @bus.subscribe("t", group="g", retry=Retry(2, delay="1h", jitter=0))
        async def handle(n: int, _: Annotated[None, Depends(client, scope="bus")]):
            self.handled.append(n)
            if n < 0:
                raise ValueError(n)

        @bus.respond("double")
        async def double(n: int):
            return 2 * n

        @app.post("/{n}")
        async def post(n: int, delay: int | None = None):
            await bus.publish("t", n, delay=delay)

        @app.get("/{n}")
        async def get(n: int):
            return await bus.request("double", n)

    async def bus_lifespan(self, bus):
        self.log.append("start")
        yield
        self.log.append("stop")

    @contextlib.asynccontextmanager
    async def lifespan(self, app):
        async with self.bus.running():
            yield

    def post_three(self, client):
        for path in ("/1", "/2?delay=600", "/-1"):
            assert client.post(path).status_code == 200

    async def check(self, test):
        await test.advance(0)
        assert sorted(self.handled) == [-1, 1]
        await test.advance(601)
        assert sorted(self.handled) == [-1, 1, 2]
        await test.idle()
        self.check_the_end(test, await test.dead())

    def check_the_end(self, test, dead):
        assert sorted(self.handled) == [-1, -1, 1, 2]
        assert [message.payload for message in test.published("t")] == [1, 2, -1]
        assert [entry.body for entry in dead] == [b"-1"]


@pytest.fixture
def site():
    return Site()


ONCE = ["start", "client", "stop"]
any_groups = pytest.mark.parametrize("groups", [None, []], ids=["all", "left to the app"])


@any_groups
async def test_the_real_lifespan_joins_the_test(bus_test, site, groups):
    async with bus_test(site.bus, groups=groups) as test, site.lifespan(site.app):
        for n, delay in ((1, None), (2, 600), (-1, None)):
            await site.bus.publish("t", n, delay=delay)
        await site.check(test)
    assert site.log == ONCE


@any_groups
async def test_a_test_client_runs_the_lifespan_on_its_own_loop(bus_test, site, groups):
    async with bus_test(site.bus, groups=groups) as test:
        with TestClient(site.app) as client:
            site.post_three(client)
            await site.check(test)
    assert site.log == ONCE


async def test_messages_outlive_the_test_client(bus_test, site):
    async with bus_test(site.bus) as test:
        with TestClient(site.app) as client:
            site.post_three(client)
        await site.check(test)


async def test_a_test_client_may_skip_the_lifespan(bus_test, site):
    async with bus_test(site.bus) as test:
        site.post_three(TestClient(site.app))
        await site.check(test)
    assert site.log == ONCE


def test_a_plain_test_has_it_all_on_every_backend(site, url):
    with BusTest(site.bus, url=url) as test, TestClient(site.app) as client:
        site.post_three(client)
        test.advance(0)
        assert sorted(site.handled) == [-1, 1]
        test.idle()
        site.check_the_end(test, test.dead())
        assert test.skipped > 3000
    assert site.log == ONCE


def test_an_endpoint_gets_its_reply_in_a_plain_test(bus_test, site):
    with bus_test(site.bus):
        assert TestClient(site.app).get("/21").json() == 42
        assert site.bus.sync.request("double", 2) == 4
    assert "unibus test" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("when", ["start", "stop"])
def test_a_plain_test_sees_the_error_of_a_lifespan(bus_test, when):
    async def lifespan(bus):
        if when == "stop":
            yield
        raise KeyError(when)

    with pytest.raises(KeyError, match=when), bus_test(Bus("memory://", lifespan=lifespan)):
        pass


async def test_the_application_still_cannot_run_its_bus_twice(bus_test, site):
    async with bus_test(site.bus), site.bus.running():
        with pytest.raises(ConfigError, match="running already"):
            await site.bus.running().__aenter__()


async def test_after_a_test_another_loop_is_refused_again(bus_test):
    bus = Bus("memory://")
    async with bus_test(bus):
        await asyncio.to_thread(asyncio.run, bus.publish("t", 1))
    async with bus:
        for call in (bus.publish("t", 1), bus.__aenter__()):
            with pytest.raises(NotOpen, match="another event loop"):
                await asyncio.to_thread(asyncio.run, call)


async def test_now_is_the_virtual_time(bus_test, site):
    async with bus_test(site.bus) as test:
        await test.advance("3d")
        assert test.now() - datetime.now(UTC) > timedelta(days=2.9)
        await site.bus.publish("t", 1, at=test.now() + timedelta(hours=1))
        await test.advance("30m")
        assert site.handled == []
        await test.advance("31m")
        assert site.handled == [1]


async def test_idle_says_what_to_do_about_an_endless_schedule(bus_test):
    bus = Bus("memory://")

    @bus.subscribe("t", group="g")
    async def again(n: int):
        await bus.publish("t", n, delay="1d")

    async with bus_test(bus) as test:
        await bus.publish("t", 1, delay="1d")
        await test.advance(0)
        with pytest.raises(UnibusError, match=r"use advance\(\)"):
            await test.idle(timeout=0.5)


def test_idle_waits_for_a_relay_on_the_loop_of_the_test_client(bus_test, tmp_path):
    bus, engine = Bus("memory://"), sa.create_engine(f"sqlite:///{tmp_path}/app.db")
    outbox = Outbox(bus, engine, poll_interval="1h")

    @bus.subscribe("t", group="g")
    def count_down(n: int):
        if n:
            with engine.begin() as connection:
                outbox.add(connection, "t", n - 1)

    @contextlib.asynccontextmanager
    async def lifespan(app):
        await outbox.create_tables()
        async with outbox.relaying():
            yield

    with bus_test(bus) as test, TestClient(FastAPI(lifespan=lifespan)):
        count_down(6)
        test.idle()
        assert [message.payload for message in test.published("t")] == [5, 4, 3, 2, 1, 0]
    engine.dispose()


def test_overrides_are_undone_whether_set_before_the_block_or_in_it():
    bus = Bus("memory://")
    bus.dependency_overrides[int] = float
    with overrides_undone():  # As the fixture does.
        bus.dependency_overrides[list] = tuple
        with BusTest(bus):
            bus.dependency_overrides = {set: frozenset}
        assert bus.dependency_overrides == {int: float, list: tuple}
    assert bus.dependency_overrides == {int: float}
