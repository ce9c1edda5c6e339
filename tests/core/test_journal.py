"""The journal keeps each key's order wherever its writer dies, freezes or hands over.

These run on a simulated broker and on virtual time, so that every step can be tried.
"""

import asyncio
import contextlib
import logging
import math
import os
import random
import time
import uuid
from collections import defaultdict

import pytest

import unibus_memory
from support import partitioned
from support.partitioned import Broker, Host
from support.virtual_time import World
from unibus import Bus, Message, Outgoing, Retry, Topic

LEASE = 6


@pytest.fixture(autouse=True)
def _simulated(monkeypatch):
    monkeypatch.setattr(unibus_memory, "ADAPTER", partitioned.ADAPTER)
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


class Ledger:
    """Messages are numbered within their keys. Some fail once, and some until they are redriven."""

    def __init__(self, seed, partitions):
        random.seed(seed)
        self.random = random.Random(seed)
        self.broker, self.url = Broker(self.random), f"memory://{uuid.uuid4().hex}"
        self.topic = Topic("t", ordered=True, partitions=partitions)
        self.client, self.workers = Bus(self.url), []
        self.published, self.runs, self.mended = defaultdict(int), defaultdict(list), set()

    async def start(self):
        host = self.broker.next_host = Host(self.broker)
        bus = Bus(self.url, grace=1)

        @bus.subscribe(self.topic, group="g", lease=LEASE, retry=Retry(delays=[0.5, 5]))
        async def handle(message: Message[bytes]):
            while host.cut:  # A process that is dead or frozen runs nothing.
                await asyncio.sleep(1)
            fails = int(message.headers["fails"]) * (message.id not in self.mended)
            done = message.attempt > fails
            self.runs[message.key].append((int(message.id.split("-")[1]), done))
            await asyncio.sleep(0.1 if message.key == "hot" else 0)
            if not done:
                raise ValueError

        stack = contextlib.AsyncExitStack()
        await stack.enter_async_context(bus.running())
        self.broker.next_host = None
        self.workers.append((host, stack))
        return host

    async def publish(self, key, *fails, delay=None):
        items = []
        for each in fails:
            id, headers = f"{key}-{self.published[key]}", {"fails": str(each)}
            body = self.random.randbytes(self.random.choice([10, 10, 3000]))
            items.append(Outgoing(body, id=id, key=key, headers=headers, delay=delay))
            self.published[key] += 1
        await self.client.publish_many(self.topic, items)

    async def redrive(self):
        def mend(entry):
            self.mended.add(entry.id)
            return True

        await self.client.dead_letters("t", "g").redrive(where=mend)

    async def finish(self):
        deadline = time.monotonic() + 600
        while any((stats := await self.client.stats("t", "g")).counts().values()):
            assert time.monotonic() < deadline, (stats, self.runs)
            await self.redrive()
            await asyncio.sleep(5)
        await asyncio.sleep(10)
        for key, count in self.published.items():
            due = 0
            for number, done in self.runs[key]:
                assert number <= due, f"{key} skipped a message: {self.runs[key]}"
                due = number + done
            assert due == count, f"{key} ended on an older message: {self.runs[key]}"

    def live(self, story):
        async def main():
            async with self.client:
                try:
                    await story()
                    await self.finish()
                finally:
                    for _, stack in self.workers:
                        await stack.aclose()

        World().run(main)


def cut_at(step, seconds):
    """One worker is cut off at a step, and another takes over. Returns how many steps it made."""
    ledger, hosts = Ledger(step or 0, partitions=1), []

    async def story():
        hosts.append(host := await ledger.start())
        host.steps, host.cut_at, host.cut_for = 0, step, seconds
        await ledger.publish("a", 0, 9, 0)
        await ledger.publish("b", 0, 2, 0)
        await asyncio.sleep(8)
        await ledger.publish("a", 0)
        await ledger.redrive()
        await ledger.publish("b", 0)
        await asyncio.sleep(4)
        hosts.append(host.steps)
        await ledger.start()
        for _ in range(1 if seconds == math.inf else 4):  # Until a frozen one has woken.
            await asyncio.sleep(LEASE)
            await ledger.publish("a", 0)
            await ledger.publish("b", 0)

    ledger.live(story)
    return hosts[1]


@pytest.mark.parametrize("seconds", [math.inf, 3 * LEASE], ids=["killed", "frozen"])
def test_order_holds_with_its_writer_cut_off_between_any_two_steps(seconds):
    steps = cut_at(None, 0)
    assert steps > 60
    for step in range(1, steps + 1):
        cut_at(step, seconds)


def test_a_key_ends_on_its_newest_message_if_its_owner_dies_as_it_comes_back():
    ledger = Ledger(0, partitions=1)

    async def story():
        host = await ledger.start()
        await ledger.publish("a", 2)
        await asyncio.sleep(3)
        host.journal_lag = 10**6
        await asyncio.sleep(4)
        await ledger.publish("a", 0)
        await asyncio.sleep(2)
        assert ledger.runs["a"][-2:] == [(0, True), (1, True)]
        host.back_at = math.inf
        await ledger.start()

    ledger.live(story)


@pytest.mark.parametrize("seed", range(int(os.environ.get("UNIBUS_TEST_SEEDS", 10))))
def test_order_holds_through_a_day_of_dead_letters_deploys_kills_and_freezes(seed):
    ledger = Ledger(seed, partitions=3)
    chance = ledger.random

    async def story():
        await ledger.start()
        for _ in range(60):
            up = [worker for worker in ledger.workers if not worker[0].cut]
            match chance.choice("ppppphdlrsjk"):
                case "p":
                    fails = chance.choices([0, 1, 2, 9], [12, 2, 1, 1], k=chance.randint(1, 20))
                    await ledger.publish(f"k{chance.randrange(8)}", *fails)
                case "h":
                    await ledger.publish("hot", *[0] * 50)
                case "d":
                    await ledger.publish(f"k{chance.randrange(8)}", 0, delay=chance.randint(1, 30))
                case "l" if up:
                    chance.choice(up)[0].journal_lag = chance.choice([0, 0.3, 2])
                case "r":
                    await ledger.redrive()
                case "j" if len(up) < 3:
                    await ledger.start()
                case "s" if up:
                    await chance.choice(up)[1].aclose()
                case "k" if up:
                    host = chance.choice(up)[0]
                    host.cut_at = host.steps + chance.randint(1, 30)
                    host.cut_for = chance.choice([1, 2 * LEASE, 5 * LEASE, math.inf])
            await asyncio.sleep(chance.choice([0, 0.01, 0.3, 4]))
        await ledger.start()

    ledger.live(story)
    assert len(ledger.broker.journal) <= 2 * 3, "The journal has not been swept."
