"""What the core does with each answer that a transport can give."""

import asyncio
import pickle
import random

import pytest

from support.waiting import until
from unibus import (
    BrokerError,
    Bus,
    Busy,
    Disconnected,
    Outgoing,
    PublishManyError,
    PublishRefused,
    PublishUnknown,
    Topic,
)
from unibus._engine.publish import send_queue
from unibus.bus import engine_of
from unibus_memory.transport import MemoryTransport


@pytest.fixture
def answers(monkeypatch):
    """Set `.decide(envelope)` to give the error for a send. `.batches` records the bodies."""
    store = MemoryTransport.send

    async def send(self, destination, batch):
        send.batches.append([envelope.body for envelope in batch])
        await send.gate.wait()
        results, failed_keys = [], set()
        for envelope in batch:
            error = Busy("behind") if envelope.key in failed_keys else send.decide(envelope)
            if error is None:
                await store(self, destination, [envelope])
            elif envelope.key is not None:
                failed_keys.add(envelope.key)
            results.append(error)
        return results

    send.batches, send.decide, send.gate = [], lambda envelope: None, asyncio.Event()
    send.gate.set()
    monkeypatch.setattr(MemoryTransport, "send", send)
    return send


async def test_concurrent_publishes_share_a_send(bus, answers):
    async with bus:
        await bus.publish("t", 0)
        await asyncio.gather(*(bus.publish("t", number) for number in range(50)))
    assert list(map(len, answers.batches)) == [1, 50]


async def test_only_the_entry_that_was_declined_is_sent_again(bus, answers):
    declines = [Busy("throttled")]
    answers.decide = lambda e: declines.pop() if e.body == b"3" and declines else None
    async with bus:
        await bus.publish_many("t", range(10))
    assert answers.batches[1:] == [[b"3"]]


async def test_the_error_lists_each_item_as_accepted_refused_or_unknown(memory_url, answers):
    errors = {b"1": PublishRefused("no"), b"2": Busy("alarm"), b"3": BrokerError("lost answer")}
    answers.decide = lambda envelope: errors.get(envelope.body)

    async def hurry():
        # Expire between two sends, when nothing is under way.
        await until(lambda: len(answers.batches) > 1)
        (pending,) = engine_of(bus).runtime().publisher._queues.values()
        for item in pending._open:
            item.call.deadline = 0
        pending._expire()

    async with Bus(memory_url) as bus:
        task = asyncio.create_task(hurry())
        with pytest.raises(PublishManyError) as caught:
            await bus.publish_many("t", [Outgoing(n, id=str(n)) for n in range(4)])
        await task
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.accepted, error.refused, error.unknown) == (["0"], ["1", "2"], ["3"])


async def test_a_send_that_hangs_is_unknown_by_the_deadline_and_leaves_no_task(memory_url, answers):
    before = asyncio.all_tasks()
    async with Bus(memory_url, publish_timeout=0.5) as bus:
        await engine_of(bus).runtime().topology.topic("t")
        answers.gate.clear()
        with pytest.raises(PublishUnknown):
            await bus.publish("t", 1)
    assert asyncio.all_tasks() == before


async def test_waiting_publishes_are_bounded(bus, answers, monkeypatch):
    monkeypatch.setattr(send_queue, "MAX_WAITING", 5)
    monkeypatch.setattr(send_queue, "_STALLED_AFTER", 0)
    async with bus:
        answers.gate.clear()
        waiting = asyncio.create_task(bus.publish_many("t", range(5)))
        await until(lambda: answers.batches)
        with pytest.raises(PublishRefused, match="too many publishes are waiting"):
            await bus.publish("t", 5)
        answers.gate.set()
        assert len(await waiting) == 5


async def test_nothing_of_a_key_is_sent_after_one_of_its_messages_was_refused(bus, answers):
    answers.decide = lambda envelope: PublishRefused("no") if envelope.body == b'"a1"' else None
    items = [Outgoing(name, key=name[0], id=name) for name in ["a0", "b0", "a1", "b1", "a2"]]
    async with bus:
        with pytest.raises(PublishManyError) as caught:
            await bus.publish_many(Topic("t", ordered=True), items)
    assert (caught.value.accepted, caught.value.refused) == (["a0", "b0", "b1"], ["a1", "a2"])


@pytest.mark.parametrize("ordered_batches", [False, True])
async def test_keys_keep_their_order_through_random_failures(bus, answers, ordered_batches):
    topic, got, chance = Topic("t", ordered=True), [], random.Random(7)
    answers.decide = lambda envelope: Busy("later") if chance.random() < 0.05 else None

    @bus.subscribe(topic, group="g")
    async def handler(pair: tuple[str, int]):
        got.append(pair)

    pairs = [(key, number) for number in range(20) for key in "abcde"]
    async with bus.running():
        link = engine_of(bus).runtime().connection
        link.capabilities = type(link.capabilities)(
            max_message_bytes=2**20, max_batch=7, ordered_batches=ordered_batches
        )
        await bus.publish_many(topic, [Outgoing(pair, key=pair[0]) for pair in pairs])
        await until(lambda: len(got) == len(pairs))
    assert sorted(got, key=lambda pair: pair[0]) == sorted(pairs)


async def test_a_clients_own_exception_is_wrapped_without_the_password(monkeypatch):
    async def explode(self):
        raise OSError("cannot reach user:s3cret@host")

    monkeypatch.setattr(MemoryTransport, "open", explode)
    with pytest.raises(BrokerError, match=r"OSError: cannot reach user:\*\*\*@host") as caught:
        await Bus("memory://user:s3cret@host").__aenter__()
    assert caught.value.__cause__ is None and caught.value.__suppress_context__


async def test_it_reconnects_for_as_long_as_it_takes_and_logs_once(bus, monkeypatch, caplog):
    tries = []

    async def down(self):
        tries.append(self)
        raise Disconnected("connection refused")

    async with bus:
        with monkeypatch.context() as outage:
            outage.setattr(MemoryTransport, "open", down)
            outage.setattr(MemoryTransport, "check", down)
            assert "connection refused" in (await bus.health()).reasons["connection"]
            await until(lambda: len(tries) > 5)
            waiting = asyncio.create_task(bus.publish(Topic("t", groups=["g"]), 1))
        assert await waiting
        assert (await bus.health()).ok
    assert len(caplog.records) == 1


@pytest.fixture
async def opened(memory_url, answers):
    async with Bus(memory_url) as bus:
        await bus.publish("t", 0)
        answers.batches.clear()
        yield bus


@pytest.mark.parametrize("failure", [Busy("throttled"), BrokerError("lost answer")])
async def test_a_publish_that_fails_is_sent_again(opened, answers, failure):
    failures = [failure]
    answers.decide = lambda envelope: failures.pop() if failures else None
    await opened.publish("t", 1)
    assert answers.batches == [[b"1"], [b"1"]]


@pytest.mark.parametrize(
    ("failures", "expected"),
    [
        ([PublishRefused("no")], PublishRefused),
        ([Busy("throttled"), PublishRefused("no")], PublishRefused),
        ([BrokerError("lost answer"), PublishRefused("no")], PublishUnknown),
    ],
)
async def test_a_publish_is_refused_only_if_no_try_can_have_been_stored(
    opened, answers, failures, expected
):
    remaining = iter(failures)
    answers.decide = lambda envelope: next(remaining)
    with pytest.raises(expected):
        await opened.publish("t", 1)
    assert len(answers.batches) == len(failures)


async def test_cancelling_a_publish_costs_the_next_one_nothing(opened, answers):
    answers.gate.clear()
    first, second = (asyncio.create_task(opened.publish("t", number)) for number in (1, 2))
    await until(lambda: answers.batches)
    first.cancel()
    answers.gate.set()
    assert await second
    assert first.cancelled()


async def test_closing_waits_for_a_publish(memory_url, answers):
    async with Bus(memory_url) as bus:
        await bus.publish("t", 0)
        answers.gate.clear()
        publishing = asyncio.create_task(bus.publish("t", 1))
        await until(lambda: len(answers.batches) == 2)
        asyncio.get_running_loop().call_later(0.05, answers.gate.set)
    assert publishing.done() and publishing.result()
