"""`RetryLater`, retry rules, the breaker and `Middleware.dead_letter`, on virtual time."""

import asyncio
import logging

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from pydantic import BaseModel

from unibus import (
    Batch,
    Breaker,
    Bus,
    ConfigError,
    Message,
    Middleware,
    Outgoing,
    Reject,
    Retry,
    RetryLater,
    Topic,
)
from unibus.testing import BusTest


class Order(BaseModel):
    n: int


def application(kind, work, *, ordered=False, bus=None, **options):
    """A bus whose handler, of one kind or another, passes each message to `work`."""
    bus, topic = bus or Bus(), Topic("orders", Order, ordered=ordered, retention="1d")

    async def single(message: Message[Order]):
        work(message)

    async def raising(batch: Batch[Order]):
        for message in batch:
            work(message)

    async def failing(batch: Batch[Order]):
        for message in batch:
            try:
                work(message)
            except Exception as error:
                batch.fail(message, error)

    if kind == "group":
        bus.group(topic, "g", **options).on(single)
    else:
        options |= {} if kind == "single" else {"batch_size": 10}
        handler = {"single": single, "batch": raising, "batch.fail": failing}[kind]
        bus.subscribe(topic, group="g", **options)(handler)

    async def send(*numbers):
        await bus.publish_many(topic, [Outgoing(Order(n=n), key=f"k{n % 20}") for n in numbers])

    return bus, send


KINDS = pytest.mark.parametrize("kind", ["single", "group", "batch", "batch.fail"])
ORDERS = pytest.mark.parametrize("ordered", [False, True])


@KINDS
@ORDERS
async def test_retry_later_spends_no_attempt_and_ends_after_a_year(kind, ordered):
    attempts = []

    def work(message):
        attempts.append(message.attempt)
        raise RetryLater("80d")

    bus, send = application(kind, work, ordered=ordered)
    async with BusTest(bus) as test:
        await send(1)
        await test.advance("4h")
        assert attempts == [1]
        await test.idle()
        [entry] = await test.dead()
    assert attempts == [1] * 5 and "would wait for more than" in entry.error


@KINDS
@ORDERS
async def test_an_outage_costs_few_calls_and_no_dead_letter(kind, ordered):
    calls, done, down = [], [], True

    def work(message):
        calls.append(message.payload.n)
        if down:
            raise ConnectionError("the bank is down")
        done.append(message.payload.n)

    bus, send = application(kind, work, ordered=ordered, breaker=Breaker(on=ConnectionError))
    async with BusTest(bus) as test:
        await send(*range(100))
        await test.advance(300)
        assert 60 <= len(calls) <= 120
        assert "the bank is down" in (await bus.health()).warnings["orders/g"]
        down = False
        await test.advance(5.5)
        assert sorted(done) == list(range(100))
        assert await test.dead() == [] and (await bus.health()).warnings == {}
    if ordered:
        assert sorted(done, key=lambda n: n % 20) == sorted(range(100), key=lambda n: n % 20)


@ORDERS
@pytest.mark.parametrize(
    ("on", "messages", "dead"), [(OSError, 1, 0), (Exception, 2, 0), (Exception, 1, 1)]
)
async def test_an_outage_under_few_messages_opens_it_in_time(ordered, on, messages, dead):
    down, done = True, []

    def work(message):
        if down:
            raise ConnectionError
        done.append(message.payload.n)

    bus, send = application("single", work, ordered=ordered, breaker=Breaker(on))
    async with BusTest(bus) as test:
        await send(*range(messages))
        await test.advance(300)
        down = False
        await test.idle()
        assert (len(await test.dead()), len(done)) == (dead, messages - dead)


@ORDERS
@pytest.mark.parametrize("failures", [1, 3])
async def test_messages_that_always_fail_let_good_ones_by_and_then_die(ordered, failures):
    done = []

    def work(message):
        if message.payload.n < 5:
            raise ValueError
        done.append(message.payload.n)

    breaker = Breaker(failures=failures, patience="10m")
    options = {"breaker": breaker, "concurrency": 1, "prefetch": 0}
    bus, send = application("single", work, ordered=ordered, **options)
    async with BusTest(bus) as test:
        await send(*range(5))
        await test.advance(100)
        await send(*range(5, 10))
        await test.advance(200)
        assert len(done) == 5
        await test.idle()
        assert len(await test.dead()) == 5


async def test_only_the_named_failures_count_and_a_gauge_shows_the_state():
    reader, errors = InMemoryMetricReader(), [ValueError, Reject, PermissionError, OSError]

    def work(message):
        raise errors[message.payload.n]

    def gauge():
        [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
        [metric] = [each for each in scope.metrics if each.name == "unibus.breaker.open"]
        return metric.data.data_points[0].value

    bus, send = application(
        "single",
        work,
        bus=Bus(meter_provider=MeterProvider([reader], shutdown_on_exit=False)),
        breaker=Breaker(on=(OSError, Reject), failures=1),
        retry=Retry(give_up_on=PermissionError),
    )
    async with BusTest(bus) as test:
        await send(0, 1, 2)
        await test.idle()
        assert gauge() == 0 and len(await test.dead()) == 3
        await send(3)
        await test.advance(0)
        assert gauge() == 1


def test_a_list_of_delays_is_kept_to():
    assert Retry(delays=[1, "1m"]).attempts == 3
    assert [Retry(9, delays=[1, "1m"]).backoff(n) for n in (1, 2, 8)] == [1, 60, 60]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Retry(delays=[]),
        lambda: Retry(delays="15"),
        lambda: Retry(delay=3, delays=[1]),
        lambda: Retry(on="OSError"),
        lambda: Breaker(on=OSError()),
        lambda: Breaker(probe=0),
        lambda: RetryLater("soon"),
        lambda: Bus().subscribe("t", group="g", breaker=True),
        lambda: Bus().subscribe("t", group="g", breaker=Breaker(), delivery="at-most-once"),
    ],
)
def test_a_mistake_is_refused(make):
    with pytest.raises(ConfigError):
        make()


async def test_many_deaths_of_one_cause_give_one_hint(caplog):
    bus, send = application("single", lambda message: 1 / 0, retry=Retry(1))
    async with BusTest(bus) as test:
        await send(*range(30))
        await test.idle()
    assert caplog.text.count("Breaker(on=ZeroDivisionError)") == 1


async def test_debug_has_every_outcome_with_its_key_and_id(caplog):
    caplog.set_level(logging.DEBUG, "unibus")
    bus, send = application("single", lambda message: 1 / message.payload.n, retry=Retry(2))
    async with BusTest(bus) as test:
        await send(0, 1)
        await test.idle()
    lines = [r for r in caplog.records if r.levelno == logging.DEBUG and hasattr(r, "key")]
    assert all(r.id in r.getMessage() and r.key in r.getMessage() for r in lines)
    assert sorted((r.key, r.attempt) for r in lines) == [("k0", 1), ("k0", 2), ("k1", 1)]


async def test_an_alert_that_fails_or_is_slow_changes_nothing():
    heard, handled = [], asyncio.Event()

    class Alert(Middleware):
        async def dead_letter(self, entry):
            await handled.wait()
            heard.append(entry)
            raise OSError("no pager")

    options = {"middleware": [Alert()], "on_dead": "continue"}
    bus, _ = application("single", lambda m: handled.set(), ordered=True, **options)
    async with BusTest(bus) as test:
        await bus.publish_many("orders", [Outgoing(p, key="k") for p in (b"{", Order(n=1))])
        await test.idle()
        assert heard == await test.dead() and heard[0].group == "g"
        assert "no pager" in (await bus.health()).warnings["orders/g"]
