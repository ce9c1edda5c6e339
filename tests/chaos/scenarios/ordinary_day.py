"""Crash loops, rolling deploys and real killers, under slow handlers and batches.

One process has a subscription of each kind, with a backlog, and a quick bystander. A healthy
message in the dead letters, a stalled bystander and a slow recovery are violations.
"""

import asyncio
import itertools
import os
import signal
import sys
import time
from collections import Counter, defaultdict

from chaos import sites
from chaos.history import Reader
from chaos.processes import Fleet
from chaos.report import Result
from chaos.stage import Stuck
from unibus import Batch, Bus, Message, Outgoing, Topic

BACKENDS = ("sqlite", *sites.SERVERS)

KINDS = {
    "single": Topic("single", partitions=2),
    "ordered": Topic("ordered", ordered=True, partitions=4),
    "batch": Topic("batch", partitions=2),
    "ordered-batch": Topic("ordered-batch", ordered=True, partitions=4),
}
BYSTANDER = Topic("bystander", partitions=2)
GROUP = "g"

_BATCH = {"batch_size": 100, "batch_wait": 0.1}
_HANDLER_SECONDS = 1.0
_MEASURED_SECONDS = 8.0
_OUTSIDE_KILLS = 5
_DEPLOYS = 8
_MOST_DEATHS = {"single": 8, "ordered": 8, "batch": 11, "ordered-batch": 11}
_MOST_WAIT = 1.0


def _bus(settings, work=None, note=None):
    bus = Bus(settings["url"], namespace="chaos", publish_timeout=60, grace=0.2)

    async def single(message: Message[bytes]):
        await work(message.topic, [message.id])

    async def batch(messages: Batch[bytes]):
        await work(messages[0].topic, [message.id for message in messages])

    async def bystander(sent: float):
        note(sent)

    options = {"group": GROUP, "lease": settings["lease"]}
    for name, topic in KINDS.items():
        many = "batch" in name
        bus.subscribe(topic, **options, **_BATCH if many else {})(batch if many else single)
    bus.subscribe(BYSTANDER, **options)(bystander)
    return bus


def worker(seat):
    async def work(kind, ids):
        seat.history.write("start", kind_of=kind, ids=ids)
        if any(id.startswith("killer") for id in ids):
            await asyncio.sleep(0.1)
            seat.history.write("die", kind_of=kind)
            os.kill(os.getpid(), signal.SIGKILL)
        # In a bad deploy nothing finishes, so each kill meets the same messages.
        await asyncio.sleep(3600 if seat.settings.get("hangs") else _HANDLER_SECONDS)
        seat.history.write("done", kind_of=kind, ids=ids)

    _bus(seat.settings, work, lambda sent: seat.history.write("bystander", sent=sent)).run()


class Day:
    def __init__(self, bus, fleet, folder, options):
        self.bus, self.fleet, self.folder, self.options = bus, fleet, folder, options
        self.problems, self.events = [], []
        self.unfinished = {kind: set() for kind in KINDS}
        self.supplying = True
        self._after_killer = {}
        """By kind, the first number that was published after its killer."""
        self._reader = Reader(folder)
        self._numbers = itertools.count()
        self._started = defaultdict(set)

    async def wait(self, condition, what):
        """Follow the history, and keep backlogs and bystanders coming, until a condition holds."""
        deadline = time.monotonic() + self.options.patience
        while True:
            for event in self._reader.news():
                self.events.append(event)
                if event["e"] == "done":
                    self.unfinished[event["kind_of"]].difference_update(event["ids"])
                elif event["e"] == "start":
                    self._started[event["by"]].add(event["kind_of"])
            if surprises := self.fleet.surprises():
                raise Stuck("; ".join(surprises))
            if condition():
                return
            if time.monotonic() > deadline:
                raise Stuck(f"waited {self.options.patience:g} s for {what}")
            await self._supply()
            await asyncio.sleep(0.1)

    async def _supply(self):
        await self.bus.publish(BYSTANDER, time.monotonic())
        for kind, unfinished in self.unfinished.items():
            wanted = 600 if kind == "batch" else 64
            if self.supplying and (missing := wanted - len(unfinished)) > wanted // 4:
                numbers = list(itertools.islice(self._numbers, missing))
                items = [Outgoing(b"", id=str(n), key=f"k{n % 48}") for n in numbers]
                unfinished.update(await self.bus.publish_many(KINDS[kind], items))

    async def pause(self, seconds):
        until = time.monotonic() + seconds
        await self.wait(lambda: time.monotonic() > until, "time to pass")

    async def start(self, **settings):
        member = self.fleet.start("worker", **settings)
        await self.wait(lambda: self._started[member.name] == set(KINDS), "every handler to begin")
        return member

    async def end(self, member, number):
        member.end(number)
        await self.wait(lambda: member.gone, "a worker to end")

    def of(self, name, member=None):
        return [e for e in self.events if e["e"] == name and (not member or e["by"] == member.name)]

    async def measure(self):
        """What a new worker finishes of each kind in its first seconds, and the longest wait."""
        member = await self.start()
        await self.pause(_MEASURED_SECONDS)
        began = {}
        for event in self.of("start", member):
            began.setdefault(event["kind_of"], event["t"])
        done = Counter()
        for event in self.of("done", member):
            if event["t"] < began[event["kind_of"]] + _MEASURED_SECONDS:
                done[event["kind_of"]] += len(event["ids"])
        return member, done, self.longest_wait(member)

    def longest_wait(self, member):
        """Of the bystanders that were published once the worker had joined their group."""
        seen = self.of("bystander", member)
        if not seen:
            return float("inf")
        return max((e["t"] - e["sent"] for e in seen if e["sent"] > seen[0]["t"]), default=0.0)

    async def crash_loop(self):
        member, normal, _ = await self.measure()
        await self.end(member, signal.SIGTERM)
        for _ in range(_OUTSIDE_KILLS):
            member = await self.start(hangs=True)
            await self.pause(1.5)
            await self.end(member, signal.SIGKILL)
            await self.pause(self.options.lease + 0.5)
        member, after, wait = await self.measure()
        rates = {kind: after[kind] / normal[kind] for kind in KINDS}
        for kind, rate in rates.items():
            if rate < 0.5:
                self.problems.append(f"after the kills, {kind} ran at {rate:.0%} of its rate")
        if wait > _MOST_WAIT:
            self.problems.append(f"after the kills, a bystander waited {wait:.1f} s")
        if "A search is on" not in (self.folder / f"{member.name}.log").read_text():
            self.problems.append("the log does not say that a search is on")
        return member, {"Least rate after kills": min(rates.values()), "Bystander's wait": wait}

    async def rolling_deploys(self, member):
        """Each stop cancels handlers, since the grace is shorter than they are."""
        for _ in range(_DEPLOYS):
            successor = self.fleet.start("worker")
            await self.wait(lambda name=successor.name: self._started[name], "a new worker to work")
            await self.end(member, signal.SIGTERM)
            member = successor
        await self.end(member, signal.SIGTERM)

    async def killer(self, kind):
        """Returns how many workers it killed, and the bystanders' longest wait meanwhile."""
        await self.bus.publish(KINDS[kind], b"", id=f"killer-{kind}", key="k0")
        self._after_killer[kind] = next(self._numbers)
        verdict, wait = f"message 'killer-{kind}' is dead-lettered", 0.0
        for deaths in range(2 * _MOST_DEATHS[kind]):
            member = self.fleet.start("worker")
            member.expect(signal.SIGKILL)
            log = self.folder / f"{member.name}.log"
            await self.wait(
                lambda m=member, log=log: m.gone or (log.exists() and verdict in log.read_text()),
                f"the {kind} killer to strike or to be dead-lettered",
            )
            if self.of("bystander", member):
                wait = max(wait, self.longest_wait(member))
            if not member.gone:
                await self.end(member, signal.SIGTERM)
                if deaths > _MOST_DEATHS[kind]:
                    self.problems.append(f"the {kind} killer took {deaths} deaths")
                if wait > _MOST_WAIT:
                    self.problems.append(f"the {kind} killer held a bystander for {wait:.1f} s")
                return deaths, wait
            await self.pause(self.options.lease + 0.5)
        raise Stuck(f"the {kind} killer was never dead-lettered")

    async def _purge_killer(self, kind, blamed):
        """Its dead letter holds its key, and no other, until it is purged."""
        unfinished, behind = self.unfinished[kind], str(48 * next(self._numbers))
        unfinished.add(await self.bus.publish(KINDS[kind], b"", id=behind, key="k0"))
        later = range(self._after_killer[kind], int(behind) + 1)
        held = {str(number) for number in later if number % 48 == 0}
        await self.wait(lambda: unfinished <= held or blamed, "the keys that are not held")
        if any(event["kind_of"] == kind and held & {*event["ids"]} for event in self.of("start")):
            self.problems.append(f"the {kind} killer's dead letter did not hold its key")
        await self.bus.dead_letters(KINDS[kind], GROUP).purge()

    async def finish(self):
        """Drain, and judge the dead letters and the order."""
        self.supplying, blamed = False, set()
        for kind, topic in KINDS.items():
            dead = {entry.id async for entry in self.bus.dead_letters(topic, GROUP)}
            if f"killer-{kind}" not in dead:
                self.problems.append(f"the {kind} killer is not in the dead letters")
            blamed |= dead - {f"killer-{kind}"}
        self.problems += [f"the healthy message {id} was dead-lettered" for id in sorted(blamed)]
        member = self.fleet.start("worker")
        for kind in [kind for kind in KINDS if KINDS[kind].ordered]:
            await self._purge_killer(kind, blamed)
        await self.wait(lambda: all(ids <= blamed for ids in self.unfinished.values()), "the drain")
        await self.end(member, signal.SIGTERM)
        seen, latest = set(), defaultdict(int)
        for event in self.of("done"):
            for number in set(map(int, event["ids"])) - seen:
                seen.add(number)
                if KINDS[event["kind_of"]].ordered:
                    if number < latest[event["kind_of"], number % 48]:
                        self.problems.append(f"message {number} was handled out of order")
                    latest[event["kind_of"], number % 48] = number
        return {"Handled": len(seen), "Blamed": len(blamed)}


async def _run(site, folder, options):
    settings, row = {"url": site.url, "lease": options.lease}, {"Backend": site.label}
    with Fleet(folder, {"worker": worker}, settings, preload=[__name__]) as fleet:
        async with _bus(settings) as bus:
            day = Day(bus, fleet, folder, options)
            try:
                member, figures = await day.crash_loop()
                row |= figures
                await day.rolling_deploys(member)
                for kind in KINDS:
                    row[f"Deaths: {kind}"], wait = await day.killer(kind)
                    row["Bystander's wait"] = max(row["Bystander's wait"], wait)
                    print(f"{site.label}: {row}", file=sys.stderr)
                row |= await day.finish()
            except Stuck as stuck:
                day.problems.append(str(stuck))
    return Result(row, day.problems)


def run(site, folder, options):
    return asyncio.run(_run(site, folder, options))
