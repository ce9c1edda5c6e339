"""What 1,000 keys that are aside cost everyone else, as ratios within one run.

Each measurement publishes a backlog and then starts a worker, so that no publisher sets the pace.
"""

import asyncio
import itertools
import random
import signal
import time
from collections import Counter, defaultdict

from chaos.history import Reader
from chaos.processes import Fleet
from chaos.report import Result
from chaos.scenarios.memory import peak_mib
from chaos.stage import Stuck
from unibus import Bus, Message, Outgoing, Retry, RetryLater, Topic
from unibus.driver import partition_for

BACKENDS = ("sqlite", "rabbitmq", "kafka", "nats", "postgres")
TOPIC = Topic("measured", ordered=True, partitions=8)
GROUP = "measured"

_KEYS, _FREE_KEYS, _BACKLOG = 1000, 200, 5000
_COUNTS = {"free": 10_000, "single": 3000, "released": 3000, "last": TOPIC.partitions}
_MARK_EVERY, _CHUNK = 100, 1000
_NEW_OWNER = 10.0
_NOTICE = 0.5
"""For how many seconds a key may fill its window before it is set aside."""
_GROWTH = 1.25
"""Keeping the bodies in memory would about double it."""


def _bus(settings):
    return Bus(settings["url"], namespace="chaos", publish_timeout=120, connect_timeout=120)


def worker(seat):
    bus, calls = _bus(seat.settings), Counter()

    @bus.subscribe(TOPIC, group=GROUP, lease=seat.settings["lease"], retry=Retry(attempts=1))
    async def handle(message: Message[bytes]):
        kind = message.key.partition("-")[0]
        if kind == "released" and not (calls[kind] or (seat.folder / "repaired").exists()):
            raise RuntimeError("as scripted")
        calls[kind] += 1
        if calls[kind] % _MARK_EVERY == 0 or calls[kind] in (1, _COUNTS.get(kind)):
            seat.history.write(kind, count=calls[kind], cpu=time.process_time())
        if kind == "aside":
            raise RetryLater("1h")
        if kind == "hot":  # Once it has served its purpose, it is one more key that is aside.
            if calls.total() > calls[kind]:
                raise RetryLater("1h")
            await asyncio.sleep(0.02)

    bus.run()


def _keys_in(kind, partition):
    keys = (f"{kind}-{number}" for number in itertools.count())
    return (key for key in keys if partition_for(key, TOPIC.partitions) == partition)


def _rate(marks, clock="t"):
    return (marks[-1]["count"] - marks[0]["count"]) / (marks[-1][clock] - marks[0][clock])


class Bench:
    def __init__(self, fleet, folder, options, settings):
        self.fleet, self.folder, self.options = fleet, folder, options
        self.bus, self.reader = _bus(settings), Reader(folder)
        self.marks, self.dice = defaultdict(list), random.Random(options.seed)
        self.worker, self.started_at, self.free_at = None, 0.0, 0.0

    async def publish(self, keys):
        items = (Outgoing(self.dice.randbytes(256).hex().encode(), key=key) for key in keys)
        while chunk := list(itertools.islice(items, _CHUNK)):
            await self.bus.publish_many(TOPIC, chunk)

    async def start(self, keys):
        await self.publish(keys)
        await asyncio.sleep(self.free_at - time.monotonic())
        self.worker, self.started_at = self.fleet.start("worker"), time.monotonic()

    async def handled(self, kind, count=None):
        """This worker's marks, once it has handled so many."""
        marks, since = self.marks[self.worker.name, kind], time.monotonic()
        while not marks or marks[-1]["count"] < (count or _COUNTS[kind]):
            await asyncio.sleep(0.05)
            for news in self.reader.news():
                self.marks[news["by"], news["e"]].append(news)
                since = time.monotonic()
            if self.fleet.surprises() or time.monotonic() - since > self.options.patience:
                raise Stuck("; ".join([f'waited for "{kind}" messages', *self.fleet.surprises()]))
        return marks

    async def end(self, number=signal.SIGTERM):
        """Returns the worker's peak memory."""
        peak = peak_mib(self.worker)
        self.worker.end(number)
        await asyncio.to_thread(self.worker.process.join, self.options.patience)
        self.free_at = time.monotonic() + self.options.lease * (number == signal.SIGKILL)
        return peak

    async def free_keys(self):
        await self.start(f"free-{number % _FREE_KEYS}" for number in range(_COUNTS["free"]))
        return await self.handled("free")

    async def set_aside(self, count):
        """Returns the seconds that it took, and the peak memory of the worker, which is killed."""
        keys = [f"aside-{number % (_KEYS - 2)}" for number in range(count)]
        for at in range(count, 0, -100):  # To show that the worker is getting on.
            keys.insert(at, "passing")
        await self.start(keys + [next(_keys_in("last", n)) for n in range(TOPIC.partitions)])
        took = (await self.handled("last"))[-1]["t"] - self.started_at
        deadline = time.monotonic() + self.options.patience
        while (await self.bus.stats(TOPIC, GROUP)).keys_aside < _KEYS:
            if time.monotonic() > deadline:
                raise Stuck(f"waited for {_KEYS} keys to be aside")
            await asyncio.sleep(0.5)
        return took, await self.end(signal.SIGKILL)

    async def measure(self, row):
        few, many = self.options.messages // 10, self.options.messages
        usual = await self.free_keys()
        row["Usual, /s"] = round(_rate(usual))
        await self.end()
        await self.start(["single"] * _COUNTS["single"])
        single = await self.handled("single")
        row["One key, /s"] = round(_rate(single))
        await self.end()

        neighbours = itertools.islice(_keys_in("neighbour", 0), _FREE_KEYS)
        await self.start(itertools.islice(itertools.cycle(neighbours), _BACKLOG))
        row["Reading past, s"] = _BACKLOG / _rate(await self.handled("neighbour", _BACKLOG))
        await self.end()
        await self.start([next(_keys_in("hot", 0))] * _BACKLOG + [next(_keys_in("quiet", 0))])
        quiet, hot = await self.handled("quiet", 1), await self.handled("hot", 1)
        row["Quiet key, s"] = quiet[0]["t"] - hot[0]["t"]
        await self.end()

        await self.publish(["released"] * _COUNTS["released"])
        _, peak = await self.set_aside(few)
        await self.free_keys()
        row["Peak with a tenth, MiB"] = max(peak, await self.end())
        took, peak = await self.set_aside(many - few)
        row["Going aside, /s"] = round((many - few) / took)
        # The takeover has its own target, and lasts until every partition has run a message.
        await self.publish(next(_keys_in("last", n)) for n in range(TOPIC.partitions))
        others, owned = await self.free_keys(), (await self.handled("last"))[-1]["t"]
        others = [mark for mark in others if mark["t"] >= owned]
        row["New owner, s"] = owned - self.started_at
        row["Other keys"] = _rate(others) / _rate(usual)
        row["Other keys, by CPU"] = _rate(others, "cpu") / _rate(usual, "cpu")

        (self.folder / "repaired").touch()
        await self.bus.dead_letters(TOPIC, GROUP).redrive()
        released = await self.handled("released")
        row["Catch-up"] = _rate(released) / _rate(single)
        row["Catch-up, by CPU"] = _rate(released, "cpu") / _rate(single, "cpu")
        row["Peak, MiB"] = max(peak, await self.end())

    async def run(self, row):
        self.bus.subscribe(TOPIC, group=GROUP)(lambda _: None)
        async with self.bus:
            await self.measure(row)


def _misses(row):
    targets = {
        "the other keys ran at less than half their rate": row["Other keys"] >= 0.5,
        "memory grew with the backlog": row["Peak, MiB"] <= row["Peak with a tenth, MiB"] * _GROWTH,
        f"a new owner took over {_NEW_OWNER:g} s": row["New owner, s"] <= _NEW_OWNER,
        "a released key caught up at less than half the rate": row["Catch-up"] >= 0.5,
        "a quiet key waited for longer than it takes to read past a backlog": (
            row["Quiet key, s"] <= row["Reading past, s"] + _NOTICE
        ),
    }
    return [text for text, met in targets.items() if not met]


def run(site, folder, options):
    settings = {"url": site.broker.url if site.broker else site.url, "lease": options.lease}
    began, row = time.monotonic(), {"Backend": site.label}
    with Fleet(folder, {"worker": worker}, settings, preload=[__name__]) as fleet:
        try:
            asyncio.run(Bench(fleet, folder, options, settings).run(row))
        except Stuck as stuck:
            return Result(row, [str(stuck)])
    return Result(row | {"Run, s": round(time.monotonic() - began)}, _misses(row))
