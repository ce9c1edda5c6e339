from __future__ import annotations

import asyncio
import contextvars
import dataclasses
import functools
import gc
import sys
import threading
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from support.waiting import until
from unibus import (
    Batch,
    Bus,
    ConfigError,
    Dedup,
    Disconnected,
    InvalidMessage,
    Message,
    Middleware,
    PublishRefused,
    Reject,
    Retry,
    Topic,
)
from unibus._engine.consume.job import STARTING
from unibus._stores.dedup.memory import MemoryStore
from unibus.bus import engine_of

QUICK = Retry(attempts=2, delay=0.01)


class Order(BaseModel):
    order_id: int = Field(alias="orderId")


@dataclasses.dataclass
class Point:
    x: int


async def deliver(bus, topic, handler, payload, **options):
    """Run one message to its end, and return the dead letters."""
    bus.subscribe(topic, group="g", retry=QUICK, **options)(handler)

    async def idle():
        stats = await bus.stats(topic, "g")
        return not (stats.ready or stats.in_flight or stats.delayed)

    async with bus.running():
        await bus.publish(topic, payload)
        await until(idle)
        return await bus.dead_letters(topic, "g").list()


@pytest.mark.parametrize(
    ("annotation", "payload", "expected"),
    [
        (Order, Order(orderId=1), Order(orderId=1)),
        (Point, {"x": "2"}, Point(2)),
        (list[int] | None, [1], [1]),
        (Annotated[int, Field(gt=0)], 3, 3),
        (str, "é", "é"),
        (bytes, {"a": 1}, b'{"a":1}'),
        (Point, b'\xef\xbb\xbf{"x": 1}', Point(1)),
        (None, {"a": [1]}, {"a": [1]}),
        (None, b"12", b"12"),
    ],
)
async def test_the_annotation_decides_what_a_handler_gets(bus, annotation, payload, expected):
    got = []

    async def handler(value):
        got.append(value)

    handler.__annotations__ = {"value": annotation} if annotation else {}
    assert await deliver(bus, "t", handler, payload) == []
    assert got == [expected]


async def test_without_an_annotation_the_topics_model_validates(bus):
    got = []

    def handler(message: Message):
        got.append((message.payload, message.key, message.topic, message.group))

    await deliver(bus, Topic("t", Order, key="order_id"), handler, {"orderId": 7})
    assert got == [(Order(orderId=7), "7", "t", "g")]


async def test_an_annotation_may_name_a_local_class(bus):
    class Local(BaseModel):
        x: int

    @bus.subscribe("t", group="g")
    async def handler(message: Message[Local]): ...

    assert bus.subscriptions[0].handler.model is Local


async def test_an_async_handler_behind_a_plain_wrapper_is_awaited(bus):
    async def handler(value):
        raise Reject("ran")

    (entry,) = await deliver(bus, "t", functools.wraps(handler)(lambda v: handler(v)), 1)
    assert entry.error == "Reject: ran"


def test_a_handler_that_cannot_work_is_refused(bus):
    def generator(value):
        yield value

    def unknown(value: Nowhere): ...  # noqa: F821

    def unvalidatable(value: threading.Thread): ...

    for handler in (generator, unknown, unvalidatable, lambda: None, lambda a, b: None):
        with pytest.raises(ConfigError):
            bus.subscribe("t", group="g")(handler)
    with pytest.raises(ConfigError, match="Batch"):
        bus.subscribe("t", group="g", batch_size=5)(lambda value: None)


@pytest.mark.parametrize("threaded", [False, True])
@pytest.mark.parametrize("error", [SystemExit(1), asyncio.CancelledError(), TimeoutError()])
async def test_any_exception_costs_an_attempt_and_the_worker_lives(bus, threaded, error):
    def plain(value):
        raise error

    async def coroutine(value):
        raise error

    (entry,) = await deliver(bus, "t", plain if threaded else coroutine, 1)
    assert (entry.attempts, entry.error.partition(":")[0]) == (2, type(error).__name__)


async def test_a_reject_inside_a_task_group_is_not_retried(bus):
    async def reject():
        raise Reject("no")

    async def handler(value):
        async with asyncio.TaskGroup() as group:
            group.create_task(reject())

    (entry,) = await deliver(bus, "t", handler, 1)
    assert (entry.attempts, entry.error) == (1, "Reject: no")


async def test_a_huge_or_unencodable_error_still_reaches_the_dead_letters(bus):
    async def handler(value):
        raise ValueError("\ud800" + "😀" * 1_000_000)

    (entry,) = await deliver(bus, "t", handler, 1)
    assert entry.error.startswith("ValueError: \\ud800😀") and len(entry.error) < 2048


@pytest.mark.parametrize("body", [b"[" * 1_000_000, b'{"specversion":' * 10_000, b"1" * 2_000_001])
async def test_a_body_nested_or_sized_past_the_limit_is_dead_lettered_at_once(memory_url, body):
    async def handler(value: list | dict | int): ...

    (entry,) = await deliver(Bus(memory_url, max_body_bytes=2_000_000), "t", handler, body)
    assert (entry.attempts, entry.body) == (1, body)


async def test_a_payload_is_in_no_error_and_no_log_unless_asked_for(memory_url, caplog):
    async def handler(order: Order): ...

    bus = Bus(memory_url)
    (entry,) = await deliver(bus, "t", handler, {"orderId": "private"})
    async with bus:
        with pytest.raises(InvalidMessage, match="orderId") as caught:
            await bus.publish(Topic("t", Order), {"orderId": "private"})
    (record,) = caplog.records
    assert (record.topic, record.group, record.id, record.attempt) == ("t", "g", entry.id, 1)
    assert "private" not in f"{entry.error} {entry.traceback} {caught.value} {vars(record)}"
    await deliver(Bus(memory_url, log_payloads=True), "u", handler, {"orderId": "private"})
    assert "private" in caplog.records[-1].payload


async def test_text_from_a_message_cannot_put_escapes_in_the_log(bus, caplog):
    async def handler(text: str):
        raise ValueError(text)

    await deliver(bus, "t", handler, "\x1b[2J\nforged line")
    assert [record.message.isprintable() for record in caplog.records] == [True, True]


@pytest.mark.parametrize("threaded", [False, True])
async def test_a_context_variable_never_leaks_into_the_next_message(bus, threaded):
    variable, seen = contextvars.ContextVar("variable", default=None), []

    def plain(value):
        seen.append(variable.get())
        variable.set(value)

    async def coroutine(value):
        plain(value)

    bus.subscribe("t", group="g", concurrency=1)(plain if threaded else coroutine)
    async with bus.running():
        await bus.publish_many("t", range(20))
        await until(lambda: len(seen) == 20)
    assert seen == [None] * 20


async def test_middleware_nests_from_the_bus_inwards_and_can_change_messages(memory_url):
    steps = []

    class Outer(Middleware):
        async def publish(self, topic, messages, call_next):
            messages[0].headers["tenant"] = topic.name
            await call_next()

        async def handle(self, messages, call_next):
            steps.append(("outer", messages[0].headers))
            await call_next()

    async def inner(messages, call_next):
        messages[0].payload += 1
        await call_next()
        steps.append("inner after")

    await deliver(Bus(memory_url, middleware=[Outer()]), "t", steps.append, 1, middleware=[inner])
    assert steps == [("outer", {"tenant": "t"}), 2, "inner after"]


async def test_middleware_cannot_make_an_unsent_message_look_accepted(memory_url):
    class Skips(Middleware):
        async def publish(self, topic, messages, call_next): ...

    async with Bus(memory_url, middleware=[Skips()]) as bus:
        with pytest.raises(PublishRefused, match="Skips"):
            await bus.publish("t", 1)


async def test_middleware_wraps_a_whole_batch_and_raising_fails_every_item(bus):
    sizes = []

    async def measure(messages, call_next):
        sizes.append(len(messages))
        await call_next()

    @bus.subscribe("t", group="g", batch_size=3, batch_wait=60, retry=QUICK, middleware=[measure])
    def handler(batch: Batch[int]):
        raise ValueError(sorted(batch.payloads))

    async with bus.running():
        await bus.publish_many("t", [1, 2, 3])
        await until(lambda: sizes == [3, 3])
    async with bus:
        entries = await bus.dead_letters("t", "g").list()
    assert [entry.error for entry in entries] == ["ValueError: [1, 2, 3]"] * 3


async def test_stopping_runs_a_batch_that_was_still_gathering(bus):
    got = []

    @bus.subscribe("t", group="g", batch_wait=3600)
    async def handler(batch: Batch[int]):
        got.extend(batch.payloads)

    async with bus.running():
        await bus.publish_many("t", [1, 2])
        await until(
            lambda: engine_of(bus).worker().subscribers[0].dispatcher.window.jobs[STARTING] == 2
        )
    assert got == [1, 2]


async def test_work_is_recorded_as_done_even_if_its_delivery_is_lost_just_after(bus, monkeypatch):
    runs, write = [], MemoryStore.write

    async def lose_the_delivery_first(self, changes):
        if not runs:
            return await write(self, changes)
        monkeypatch.setattr(MemoryStore, "write", write)
        engine_of(bus).worker().subscribers[0].keepers[0].session.fail(Disconnected("cut"))
        raise Disconnected("The store is cut off too.")

    monkeypatch.setattr(MemoryStore, "write", lose_the_delivery_first)
    assert await deliver(bus, "t", runs.append, 1, dedup=Dedup(bus.url)) == []
    assert runs == [1]


async def test_memory_is_flat_however_many_messages_pass(bus):
    handled = 0

    @bus.subscribe(Topic("t", int, key=str, ordered=True), group="g")
    async def handler(number):
        nonlocal handled
        handled += 1

    async def objects_after(total):
        await bus.publish_many("t", range(handled, total))
        await until(lambda: handled == total)
        gc.collect()
        return sys.getallocatedblocks()

    async with bus.running():
        before = await objects_after(5_000)
        assert await objects_after(10_000) - before < 1_000
