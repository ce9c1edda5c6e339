"""`every`, `bus.now()` and `Message.stopping`."""

import asyncio
import contextlib
import itertools
import threading
import time
from datetime import UTC, date, datetime, timedelta
from typing import Annotated
from zoneinfo import ZoneInfo

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from support.waiting import until
from unibus import (
    Batch,
    Bus,
    ConfigError,
    Depends,
    Message,
    Retry,
    RetryLater,
    Router,
    Unsupported,
)
from unibus._api.schedule import Schedule
from unibus.aws import lambda_handler
from unibus.driver import Clock
from unibus.testing import BusTest
from unibus_memory.broker import MemoryState

ZONES = ("UTC", "Europe/Berlin", "America/Santiago", "Australia/Lord_Howe", "Asia/Kathmandu")
HOUR = 3600


def collect(bus, when, name="job", ticks=None, **options):
    ticks = [] if ticks is None else ticks

    @bus.every(when, name=name, **options)
    async def job(tick: datetime):
        ticks.append(tick)

    return ticks


@pytest.fixture
def clock(monkeypatch):
    """The time of every bus, which stands still until a test sets `at`. It begins at 00:30."""

    class Still:
        at = datetime(2030, 1, 1, 0, 30, tzinfo=UTC).timestamp()
        alarms = []  # noqa: RUF012

    async def sleep_until(self, when):
        Still.alarms.append(when)
        try:
            await until(lambda: Still.at >= when)
        finally:
            Still.alarms.remove(when)

    monkeypatch.setattr(Clock, "now", lambda self: Still.at)
    monkeypatch.setattr(Clock, "sleep_until", sleep_until)
    return Still


def hours(ticks):
    return [tick.hour for tick in ticks]


async def drained(bus):
    async def empty():
        return not any((await bus.stats("every.job", "job")).counts().values())

    await until(empty)


async def go_on(clock, *steps, workers=1):
    """Move the time on in steps of seconds. After each, the workers have sent what is due."""
    for step in (0, *steps):
        clock.at += step
        await until(lambda: sum(alarm > clock.at for alarm in clock.alarms) == workers)


# Registering


@pytest.mark.parametrize(
    ("when", "options", "text"),
    [
        ("61 * * * *", {}, "Bad minute"),
        ("0 0 30 2 *", {}, "Bad day-of-month"),
        ("0 0 */31 2 1#2", {}, "matches no date"),
        ("0 30 2 * * *", {}, "five fields"),
        ("nightly", {}, "five fields"),
        (0, {}, "1 ms or more"),
        (0.0001, {}, "1 ms or more"),
        (None, {}, "five fields"),
        ("1h", {"tz": "Europe/Berlim"}, "Unknown time zone"),
        ("1h", {"tz": "Europe"}, "Unknown time zone"),
        ("1h", {"tz": ""}, "Unknown time zone"),
        ("1h", {"tz": None}, "Unknown time zone"),
        ("1h", {"missed": "all"}, '"latest" or "skip"'),
        ("1h", {"name": "a b"}, "schedule name"),
        ("1h", {"concurrency": 2}, "no option 'concurrency'"),
        ("1h", {"retry": 3}, "must be a Retry"),
    ],
)
def test_a_bad_schedule_fails_at_registration(when, options, text):
    with pytest.raises(ConfigError, match=text):
        Router().every(when, **{"name": "job"} | options)


@pytest.mark.parametrize("annotation", [int, Batch[datetime], Message[str]])
def test_a_handler_must_take_the_tick(bus, annotation):
    def job(tick: annotation): ...

    with pytest.raises(ConfigError, match="must take a datetime"):
        bus.every("1h", name="job")(job)


def test_lambda_refuses_a_schedule(bus):
    class Context:
        def get_remaining_time_in_millis(self):
            return 10_000

    collect(bus, "1h")
    handler = lambda_handler(bus)
    with contextlib.closing(handler), pytest.raises(Unsupported, match='"job" needs a worker'):
        handler({"Records": []}, Context())


async def test_without_shared_state_a_schedule_is_refused(bus, monkeypatch):
    async def refuse(self, changes):
        raise Unsupported("It is off.")

    monkeypatch.setattr(MemoryState, "exchange", refuse)
    collect(bus, "1h")
    with pytest.raises(Unsupported, match='"job" needs the namespace\'s shared state'):
        async with bus.running():
            pass


# The calendar


async def test_a_year_has_one_tick_on_each_local_day(bus):
    zones = {zone: collect(bus, "30 2 * * *", zone.replace("/", "."), tz=zone) for zone in ZONES}
    async with BusTest(bus) as test:
        await test.advance("366d")
    for zone, ticks in zones.items():
        assert len(ticks) in (365, 366, 367)
        assert {b.date() - a.date() for a, b in itertools.pairwise(ticks)} == {timedelta(days=1)}
        assert all(t.utcoffset() == t.astimezone(ZoneInfo(zone)).utcoffset() for t in ticks)
        moved = [f"{tick:%H:%M}" for tick in ticks if f"{tick:%H:%M}" != "02:30"]
        assert set(moved) == ({"03:00"} if zone == "Europe/Berlin" else set())


@pytest.mark.parametrize("line", ["30 2 * * *", "0 0 * * *", "*/20 * * * *", "15 */2 * * *"])
@pytest.mark.parametrize(
    ("zone", "day"),
    [
        ("Europe/Berlin", date(2027, 3, 28)),
        ("Europe/Berlin", date(2027, 10, 31)),
        ("America/Santiago", date(2027, 4, 4)),
        ("America/Santiago", date(2027, 9, 5)),
        ("Australia/Lord_Howe", date(2027, 4, 4)),
        ("Australia/Lord_Howe", date(2027, 10, 3)),
    ],
)
def test_workers_agree_on_the_ticks_whenever_they_start_as_clocks_change(line, zone, day):
    if "Lord_Howe" in zone:  # cronsim steps over hours, and so misses a tick after half of one.
        line = line.replace("*/2 ", "* ")
    schedule = Schedule.checked(line, zone)
    midnight = datetime(day.year, day.month, day.day, tzinfo=ZoneInfo(zone)).timestamp()
    ticks = [schedule.after(since := midnight - 30 * HOUR)]
    while ticks[-1] < midnight + 6 * HOUR:
        ticks.append(schedule.after(ticks[-1]))
    for now in range(int(midnight) - 2 * HOUR, int(midnight) + 6 * HOUR, 900):
        assert schedule.after(now) == min(tick for tick in ticks if tick > now)
        assert schedule.latest(now, since) == max(tick for tick in ticks if tick <= now)


# Under bus_test


async def test_idle_ignores_a_schedule_and_advance_runs_it(bus):
    ticks, got = collect(bus, timedelta(minutes=7)), []
    bus.subscribe("t", group="g")(lambda payload: got.append(bus.now()))
    async with BusTest(bus) as test:
        await bus.publish("t", 1, delay="2d")
        await test.idle()
        await test.advance(0)
        assert ticks == []
        assert got[0] > datetime.now(UTC) + timedelta(days=1)
        await test.advance("70m")
    assert len(ticks) == 10
    assert {tick.timestamp() % 420 for tick in ticks} == {0}
    assert abs(bus.now().timestamp() - time.time()) < HOUR


async def test_a_routers_schedule_takes_dependencies_and_runs_only_with_its_group(bus):
    router, got = Router(), []
    other = collect(router, "1h", "other")

    @router.every("1h", name="job")
    def job(tick: Message[datetime], answer: Annotated[int, Depends(lambda: 42)]):
        got.append((tick.group, answer))

    bus.include(router)
    async with BusTest(bus, groups=["job"]) as test:
        await test.advance("2h")
    assert (got, other) == ([("job", 42)] * 2, [])


async def test_a_retry_keeps_its_tick_and_a_dead_tick_stops_nothing_and_can_be_redriven(bus):
    runs, failing = [], True

    @bus.every("1h", name="job", retry=Retry(attempts=2, delays=["150m"]))
    async def job(tick: datetime):
        runs.append(tick)
        if failing:
            raise ValueError("boom")

    async with BusTest(bus) as test:
        while len(await test.dead()) < 2:
            await test.advance("20m")
        failing = False
        await test.advance("4h")
        dead = [
            datetime.fromisoformat(entry.body.decode().strip('"')) for entry in await test.dead()
        ]
        assert runs[:4] == [dead[0], dead[0], dead[1], dead[1]]
        assert dead[1] - dead[0] == timedelta(hours=2)
        assert runs[-1] > test.now() - timedelta(hours=1)
        await bus.dead_letters("every.job", "job").redrive()
        await test.idle()
        assert runs[-2:] == dead


async def test_each_tick_has_its_own_trace(memory_url):
    provider, traces = TracerProvider(), []
    bus = Bus(memory_url, tracer_provider=provider)
    bus.every("1h", name="job")(lambda _: traces.append(trace.get_current_span().context.trace_id))
    with provider.get_tracer("test").start_as_current_span("outer") as outer:
        async with BusTest(bus) as test:
            await test.advance("3h")
    assert len(set(traces) - {outer.context.trace_id}) == 3


# Workers


@pytest.mark.parametrize(("missed", "expected"), [("latest", [1, 5, 6]), ("skip", [1, 6])])
async def test_after_downtime_the_latest_tick_runs_or_none(bus, clock, missed, expected):
    ticks = collect(bus, "0 * * * *", missed=missed, lease=HOUR)
    for down, up in ((0, 1), (0, 0), (4, 0), (0, 1)):
        clock.at += down * HOUR
        async with bus.running():
            await go_on(clock, up * HOUR)
            await drained(bus)
        async with bus:
            (info,) = await bus.groups()
            assert (info.schedule.last, info.schedule.next) == (ticks[-1], None)
    assert hours(ticks) == expected


async def test_a_new_or_changed_schedule_has_missed_nothing(memory_url, clock):
    ticks = []
    async with Bus(memory_url) as client:
        for line in ("0 * * * *", "15 * * * *"):
            collect(bus := Bus(memory_url), line, ticks=ticks)
            async with bus.running():
                await go_on(clock)
                await drained(client)
            clock.at += 5 * HOUR
    assert ticks == []


@pytest.mark.parametrize("missed", ["latest", "skip"])
async def test_a_pause_builds_no_backlog(bus, clock, missed):
    ticks = collect(bus, "1m", missed=missed)
    async with bus.running():
        await bus.pause("every.job", "job")
        await go_on(clock, *[60] * 60)
        stats = await bus.stats("every.job", "job")
        assert ticks == []
        assert 0 < stats.ready + stats.in_flight < 10
        await bus.resume("every.job", "job")
        await drained(bus)
    assert [tick.timestamp() for tick in ticks] == [clock.at]


async def test_skip_drops_a_tick_that_a_pause_made_late_and_says_so(bus, clock):
    ticks = collect(bus, "1h", missed="skip")
    async with bus.running():
        await bus.pause("every.job", "job")
        await go_on(clock, HOUR, HOUR)
        await bus.resume("every.job", "job")
        await drained(bus)
        assert "could not start on time" in (await bus.health()).warnings["every.job/job"]
        clock.at += HOUR / 2
        await until(lambda: ticks)
    assert hours(ticks) == [3]


async def test_a_long_tick_is_followed_by_the_latest_alone(memory_url, clock):
    buses, ticks, go = [Bus(memory_url) for _ in range(3)], [], asyncio.Event()
    async with contextlib.AsyncExitStack() as stack:
        for bus in buses:

            @bus.every("1h", name="job")
            async def job(tick: datetime):
                ticks.append(tick)
                await go.wait()

            await stack.enter_async_context(bus.running())
        await go_on(clock, HOUR, workers=3)
        await until(lambda: ticks)
        await go_on(clock, *[HOUR] * 5, workers=3)
        assert hours(ticks) == [1]
        go.set()
        await drained(bus)
    assert hours(ticks) == [1, 6]


async def test_frequent_ticks_rarely_write_a_lasting_entry(bus, monkeypatch):
    written, exchange = [], MemoryState.exchange

    async def counted(self, changes):
        written.extend(key for key, text in changes.items() if text and key.startswith("schedule/"))
        return await exchange(self, changes)

    monkeypatch.setattr(MemoryState, "exchange", counted)
    ticks = collect(bus, "10m")
    async with BusTest(bus) as test:
        await test.advance("1d")
    assert len(ticks) == 144
    assert len(written) <= 4


async def test_a_tick_waits_while_the_last_one_cannot_be_read(bus, clock, monkeypatch):
    async def refuse(self, changes):
        raise Unsupported("It is off.")

    async def unhealthy():
        return "Reading the last tick" in (await bus.health()).reasons.get("every.job/job", "")

    ticks = collect(bus, "1h")
    async with bus.running():
        with monkeypatch.context() as patch:
            patch.setattr(MemoryState, "exchange", refuse)
            await go_on(clock, HOUR)
            await until(unhealthy)
            assert ticks == []
        await until(lambda: ticks)


# Stopping


async def test_a_long_job_hears_of_a_stop_and_leaves_the_rest_to_another_worker(bus):
    seen, began = [], threading.Event()

    @bus.subscribe("t", group="g")
    def job(message: Message[int]):
        seen.append((message.stopping, message.attempt))
        if not began.is_set():
            began.set()
            while not (message.stopping or message.lost):
                time.sleep(0.005)
            seen.append(message.lost)
            raise RetryLater(0)

    async with bus.running():
        await bus.publish("t", 1)
        await until(began.is_set)
    async with bus.running():
        await until(lambda: len(seen) == 3)
    assert seen == [(False, 1), False, (False, 1)]
