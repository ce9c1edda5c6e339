"""A seeded day in the life of one group, with its features and its troubles drawn at random.

It uses only the public API and the memory backend, so it also runs on a release:
`python model.py SEED...` prints the rules that those seeds break.
"""

import asyncio
import contextlib
import inspect
import json
import logging
import random
import sys
import time
import uuid
from collections import defaultdict
from unittest import mock

from pydantic import BaseModel

from support.virtual_time import World
from unibus import Batch, Breaker, Bus, Busy, Dedup, Outgoing, Retry, RetryLater, Topic, event
from unibus_memory.transport import MemoryState

RATE, WORKERS = 5, 3
FEATURES = ("order", "batch", "dedup", "rate", "breaker", "filter", "types")
HAS_PER = "per" in inspect.signature(Bus.subscribe).parameters


@event("model.old")
class Old(BaseModel):
    number: int


@event("model.new")
class New(BaseModel):
    number: int


@event("model.future")
class Future(BaseModel):
    number: int


class Day:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.has = {name for name in FEATURES if self.random.random() < 0.5}
        # Drawn apart, so that a seed has the same day on a release without it.
        wanted = HAS_PER and random.Random(f"per{seed}").random() < 0.5
        if wanted and self.has & {"rate", "breaker"} and "batch" not in self.has:
            self.has.add("per")
        self.url = f"memory://{uuid.uuid4().hex}"
        self.topic = self._topic(Old | New | Future)
        self.client = Bus(self.url)
        self.workers = {}
        self.state, self.paused, self.provider_down = "up", False, False
        self.down_since = self.longest_outage = 0.0
        self.keys = {}
        """The key of each message that the newest worker wants, by its number."""
        self.handled, self.calls, self.broken = [], defaultdict(list), {}

    def _topic(self, model):
        return Topic("t", model, ordered="order" in self.has)

    # The application

    def tenant(self, payload):
        number = payload.number
        return "" if "per" not in self.has else "noise" if number < 0 else f"t{number % 2}"

    async def call(self, payloads):
        self.calls[self.tenant(payloads[0])].append(time.monotonic())
        if self.paused:
            self.broken["pause"] = f"A call started in a pause, with {payloads[0]}."
        await asyncio.sleep(self.random.choice([0.01] * 9 + [6 if "batch" in self.has else 0.5]))
        errors = [self._error(payload.number) for payload in payloads]
        self.handled += [p.number for p, e in zip(payloads, errors, strict=True) if e is None]
        return errors

    def _error(self, number):
        if number < 0:
            return RetryLater(30)
        if not self.provider_down:
            return None
        self.longest_outage = max(self.longest_outage, time.monotonic() - self.down_since)
        return ConnectionError()

    def version(self, *, new):
        bus, has = Bus(self.url, grace=self.random.choice([0, 10])), self.has
        options = {"retry": Retry(attempts=1000, max_delay=5)}
        if "rate" in has:
            options["rate"] = f"{RATE}/s"
        if "breaker" in has:
            options["breaker"] = Breaker(on=ConnectionError)
        if "per" in has:
            options["per"] = lambda message: self.tenant(message.payload)
        if "dedup" in has:
            options["dedup"] = Dedup(self.url)
        if "filter" in has:
            options["route"] = ["eu", "us"] if new else "eu"

        async def many(batch: Batch[Old | New]):
            for message, error in zip(batch, await self.call(batch.payloads), strict=True):
                if error:
                    batch.fail(message, error)

        async def old(payload: Old):
            if error := (await self.call([payload]))[0]:
                raise error

        async def both(payload: Old | New):
            await old(payload)

        if "batch" in has:
            bus.subscribe(self._topic(Old | New), group="g", batch_size=10, **options)(many)
        else:
            knows = new or "types" not in has
            topic = self._topic(Old | New if knows else Old)
            bus.group(topic, "g", **options).on(both if knows else old)
        return bus

    async def start(self, name):
        self.workers[name] = stack = contextlib.AsyncExitStack()
        await stack.enter_async_context(self.version(new=name == WORKERS - 1).running())

    # What happens

    async def publish(self):
        items = []
        for number in range(len(self.keys), len(self.keys) + self.random.randint(1, 80)):
            self.keys[number] = key = f"k{self.random.randrange(40)}"
            payload = self.random.choice([Old, New])(number=number)
            route = self.random.choice(["eu", "us"])
            items.append(Outgoing(payload, id=str(number), key=key, route=route))
            if "dedup" in self.has and self.random.random() < 0.2:
                items.append(items[-1])
            await self.client.publish_many(self.topic, items)
            items.clear()
            await asyncio.sleep(self.random.choice([0] * 5 + [0.15]))

    async def publish_noise(self):
        """Messages that wait for ever, each under a key of its own, and some that nobody wants."""
        later = [Old(number=-1)] * (15 if "rate" in self.has else 100) * ("breaker" in self.has)
        unknown = [Future(number=-1)] * 150 * ("types" in self.has and "batch" not in self.has)
        items = [Outgoing(p, key=f"noise{n}", route="eu") for n, p in enumerate(later + unknown)]
        if "filter" in self.has:
            items += [Outgoing(Old(number=-1), key="k0", route="asia")] * 10
        await self.client.publish_many(self.topic, items)

    async def toggle_pause(self):
        if self.state == "up":
            pausing, self.paused = not self.paused, False
            await (self.client.pause if pausing else self.client.resume)("t", "g")
            await asyncio.sleep(2)  # Within which workers hear of it.
            self.paused = pausing

    async def toggle_worker(self):
        name = self.random.randrange(WORKERS)
        await (self.workers.pop(name).aclose() if name in self.workers else self.start(name))

    async def toggle_state(self):
        # A worker that joins in an outage is unknown to the others, and adds a share to the rate.
        for name in {*range(WORKERS)} - {*self.workers} if "rate" in self.has else ():
            await self.start(name)
        await asyncio.sleep(2)
        self.state = self.random.choice(["down", "read-only"]) if self.state == "up" else "up"

    async def toggle_provider(self):
        self.provider_down, self.down_since = not self.provider_down, time.monotonic()

    async def exchange(self, state, changes, exchange=MemoryState.exchange):
        if self.state == "down" or (changes and self.state == "read-only"):
            raise Busy("An outage.")
        return await exchange(state, changes)

    async def live(self):
        happenings = [self.publish] * 4 + [self.toggle_worker] * 2
        happenings += [self.toggle_pause, self.toggle_state, self.toggle_provider]
        async with self.client:
            for name in range(WORKERS):
                await self.start(name)
            await self.publish_noise()
            for _ in range(25):
                await self.random.choice(happenings)()
                await asyncio.sleep(self.random.choice([0, 0, 1, 5, 25]))
            await self.recover()
            await self.workers.popitem()[1].aclose()

    async def recover(self):
        """Every trouble ends, and so does the deploy. What is owed must then be done soon."""
        self.state, self.provider_down = "up", False
        if self.paused:
            await self.toggle_pause()
        for name in range(WORKERS - 1):
            if name in self.workers:
                await self.workers.pop(name).aclose()
        if not self.workers:
            await self.start(WORKERS - 1)
        owed = len(self.keys.keys() - set(self.handled))
        # The longest wait, the time for a share of the rate to come back, and the work itself.
        soon = time.monotonic() + 60 + owed * (0.4 if {"rate", "batch"} & self.has else 0.1)
        if {"per", "breaker"} <= self.has:
            # A broken tenant's backlog is put off in proportion to the outage.
            soon += 8 * self.longest_outage
        while (left := self.keys.keys() - set(self.handled)) and time.monotonic() < soon + 200:
            await asyncio.sleep(1)
        dead = await self.client.dead_letters("t", "g").list()
        stats = await self.client.stats("t", "g")
        if left:
            self.broken["skipped"] = f"{len(left)} were never handled: {stats}, {dead[:1]}"
        elif time.monotonic() > soon:
            self.broken["starved"] = f"{owed} were done {time.monotonic() - soon:.0f} s late."

    # The rules

    def check(self):
        last, newest = {}, defaultdict(int)
        for number in self.handled if "order" in self.has else ():
            last[key := self.keys[number]] = number
            newest[key] = max(newest[key], number)
        if stale := [key for key in last if last[key] != newest[key]]:
            self.broken["order"] = f"{stale} ended on an older message."
        # A quarter more, for the seconds in which shares follow a change.
        most = round(RATE * 20 * 1.25)
        pairs = (zip(calls, calls[most:], strict=False) for calls in self.calls.values())
        spans = [later - first for each in pairs for first, later in each]
        if "rate" in self.has and min(spans, default=20) < 20:
            self.broken["rate"] = f"{most} calls started within {min(spans):.1f} s."


def broken_rules(seed):
    day = Day(seed)
    random.seed(seed)

    def exchange(state, changes):
        return day.exchange(state, changes)

    logging.disable()
    try:
        with mock.patch.object(MemoryState, "exchange", exchange):
            World().run(day.live)
    finally:
        logging.disable(logging.NOTSET)
        random.seed()
    day.check()
    return {rule: f"{text} With {sorted(day.has)}." for rule, text in day.broken.items()}


if __name__ == "__main__":
    for seed in map(int, sys.argv[1:]):
        print(json.dumps({"seed": seed, **broken_rules(seed)}), flush=True)
