"""A rolling deploy widens a filter and adds a type, through kills, an outage and an alarm.

Each absence is longer than heartbeats last. A message that the new version wants and never gets, a
dead letter, a key that ends on an older message, and a rate that is exceeded are violations.
"""

import asyncio
import contextlib
import signal
import time
from collections import defaultdict

from pydantic import BaseModel

from chaos import sites
from chaos.history import Reader
from chaos.processes import Fleet
from chaos.report import Result
from chaos.stage import Stuck
from unibus import Bus, Outgoing, PublishManyError, Topic, event

BACKENDS = sites.BACKENDS
GROUP, RATE = "billing", 10
RATED = Topic("rated", int, partitions=4)

_WORKERS = 3


@event("chaos.placed")
class Placed(BaseModel):
    number: int


@event("chaos.paid")
class Paid(BaseModel):
    number: int


def _topics(model):
    return Topic("plain", model, partitions=4), Topic("ordered", model, ordered=True, partitions=4)


def worker(seat):
    new, lease = seat.settings["new"], seat.settings["lease"]
    bus = Bus(seat.settings["url"], namespace="chaos", grace=5, connect_timeout=120)

    async def placed(payload: Placed):
        seat.history.write("handled", number=payload.number)

    async def both(payload: Placed | Paid):
        await placed(payload)

    @bus.subscribe(RATED, group=GROUP, rate=f"{RATE}/s", lease=lease)
    async def rated(number: int):
        seat.history.write("rated")

    for topic in _topics(Placed | Paid if new else Placed):
        # With "skip", only the record of the new version's types keeps them from being dropped.
        options = {"route": ["eu", "us"] if new else "eu", "unknown": "skip", "lease": lease}
        bus.group(topic, GROUP, **options).on(both if new else placed)

    async def main():
        stop = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        async with bus.running():
            seat.history.write("ready")
            await stop.wait()

    asyncio.run(main())


class Deploy:
    def __init__(self, site, fleet, folder, options):
        self.site, self.fleet, self.options = site, fleet, options
        self.bus = Bus(site.url, namespace="chaos", publish_timeout=5, connect_timeout=120)
        self.reader = Reader(folder)
        self.ready, self.handled, self.rated = set(), [], []
        self.wanted, self.unwanted = {}, set()
        """`wanted` has each confirmed message's key, or None on the plain topic."""
        self.alarm = None

    async def wait(self, condition, what):
        progress, since = 0, time.monotonic()
        while True:
            for news in self.reader.news():
                if news["e"] == "ready":
                    self.ready.add(news["by"])
                elif news["e"] == "rated":
                    self.rated.append(news["t"])
                else:
                    self.handled.append(news["number"])
            if surprises := self.fleet.surprises():
                raise Stuck("; ".join(surprises))
            if condition():
                return
            if len(self.handled) > progress:
                progress, since = len(self.handled), time.monotonic()
            if time.monotonic() - since > self.options.patience:
                raise Stuck(f"waited {self.options.patience:g} s for {what}")
            await asyncio.sleep(0.1)

    async def start(self, role):
        member = self.fleet.start(role, new=role == "new")
        await self.wait(lambda: member.name in self.ready, f"{member.name} to run")

    async def end(self, role, number):
        (member := self.fleet.serving(role)[0]).end(number)
        await self.wait(lambda: member.gone, f"{member.name} to exit")

    async def publish(self):
        """One message at a time of each key, so that a doubtful one cannot blur the order."""
        number, size = 0, 2 if self.site.backend == "sqs" else 12
        while True:
            for topic in _topics(Placed | Paid):
                items = {}
                for _ in range(size):
                    number += 1
                    route, key = ("eu", "us", "asia")[number % 3], f"k{number % 37}"
                    payload = (Placed if number % 5 < 3 else Paid)(number=number)
                    items[str(number)] = Outgoing(payload, id=str(number), key=key, route=route)
                    if route == "asia":
                        self.unwanted.add(number)
                try:
                    confirmed = await self.bus.publish_many(topic, items.values())
                except PublishManyError as error:
                    confirmed = error.accepted
                for id in confirmed:
                    if int(id) not in self.unwanted:
                        self.wanted[int(id)] = items[id].key if topic.ordered else None
            await asyncio.sleep(0.5)

    async def disturb(self):
        absence, broker = self.options.outages[0], self.site.broker
        await self.end("new", signal.SIGTERM)
        await asyncio.sleep(3)
        await self.start("new")
        await self.end("old", signal.SIGKILL)
        await self.start("old")
        await self.end("new", signal.SIGKILL)
        await asyncio.sleep(absence)
        await self.start("new")
        if self.site.backend == "rabbitmq":
            await asyncio.to_thread(broker.ctl, "set_vm_memory_high_watermark", "0.0001")
            began = time.monotonic()
            await asyncio.sleep(absence + 10)
            self.alarm = began, time.monotonic()
            await asyncio.to_thread(broker.ctl, "set_vm_memory_high_watermark", "0.6")
        elif self.site.backend in sites.SERVERS:
            await asyncio.to_thread(broker.kill)
            await asyncio.sleep(absence)
            await asyncio.to_thread(broker.start)
        before = len(self.wanted)
        await self.wait(lambda: len(self.wanted) > before + 20, "publishes to be confirmed again")

    async def run(self):
        async with self.bus:
            for role in ["old"] * (_WORKERS - 1) + ["new"]:
                await self.start(role)
            if self.site.backend == "rabbitmq":
                await self.bus.publish_many(
                    RATED, range(int(4 * RATE * self.options.outages[0]) + 999)
                )
            publishing = asyncio.create_task(self.publish())
            try:
                await self.disturb()
            finally:
                publishing.cancel()
                with contextlib.suppress(asyncio.CancelledError):
                    await publishing
            while self.fleet.serving("old"):
                await self.end("old", signal.SIGTERM)
            with contextlib.suppress(Stuck):  # What is missing is named below.
                await self.wait(lambda: self.wanted.keys() <= {*self.handled}, "the last messages")
                await self.wait(lambda: not self.stale_keys(), "repeats to catch up")
            await self.end("new", signal.SIGTERM)
            return [e for t in _topics(None) async for e in self.bus.dead_letters(t.name, GROUP)]

    def stale_keys(self):
        runs = defaultdict(list)
        for number in self.handled:
            if key := self.wanted.get(number):
                runs[key].append(number)
        return [key for key, numbers in runs.items() if numbers[-1] != max(numbers)]

    def judge(self, dead):
        skipped = sorted(self.wanted.keys() - {*self.handled})
        problems = [f"message {number} was skipped" for number in skipped]
        problems += [f"message {entry.id} is a dead letter: {entry.error}" for entry in dead]
        problems += [f"message {n} passed no filter" for n in self.unwanted & {*self.handled}]
        problems += [f"key {key} ended on an older message" for key in self.stale_keys()]
        row = {"Wanted": len(self.wanted), "Skipped": len(skipped), "Dead letters": len(dead)}
        if self.alarm:
            # By its last ten seconds every heartbeat has run out.
            row["Rate in the alarm"] = rate = (
                sum(0 < self.alarm[1] - t <= 10 for t in self.rated) / 10
            )
            if not 0 < rate <= RATE * 1.2:
                problems.append(f"{rate} calls a second in the alarm, at a rate of {RATE}")
        return row, problems


def run(site, folder, options):
    settings, row = {"url": site.url, "lease": options.lease}, {"Backend": site.label}
    with Fleet(folder, {"old": worker, "new": worker}, settings, preload=[__name__]) as fleet:
        deploy = Deploy(site, fleet, folder, options)
        try:
            figures, problems = deploy.judge(asyncio.run(deploy.run()))
        except Stuck as stuck:
            return Result(row, [str(stuck)])
    return Result(row | figures, problems)
