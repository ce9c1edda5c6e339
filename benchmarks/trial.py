"""One contender on one backend, in a process of its own: `python -m benchmarks.trial JSON`."""

import asyncio
import contextlib
import dataclasses
import gc
import json
import sys
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import contenders, work
from benchmarks.contenders.base import Contender
from benchmarks.meter import Meter, peak_mb
from benchmarks.tally import PATIENCE, Tally, expect_backlog
from benchmarks.turns import Turns
from benchmarks.work import IN_FLIGHT, Order, orders

LAST_ACKS = 0.02
"""How long CPU is still counted after the last handler, for acknowledgements on their way."""
IDLE_SECONDS = 5.0

OPENING, SMALL, LARGE, LATENCY, SERIAL, ORDERED, TRACED, CLOSING = range(8)
"""The programme, for taking turns."""


@dataclass
class Trial:
    contender: str
    broker: str
    url: str
    cases: list[str]
    size: float
    loop: str
    profile: bool
    round: int
    output: str
    turns: Turns
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def count(self, messages: float) -> int:
        """A whole number of windows, so that no fetch waits for a last batch to fill."""
        return max(1, round(messages * self.size / IN_FLIGHT)) * IN_FLIGHT

    def record(self, case: str, figures: dict[str, Any], lap: int = 0) -> None:
        """Rows of the same round and lap were measured in adjacent turns."""
        row = {"broker": self.broker, "contender": self.contender, "case": case}
        self.rows.append({**row, "round": self.round, "lap": lap, **figures})

    def laps(self, count: int) -> range:
        return range(1 if self.profile else count)

    def wants(self, *cases: str) -> bool:
        return any(case in self.cases for case in cases)

    def meter(self) -> Meter:
        gc.collect()
        return Meter(self.profile)

    @contextlib.asynccontextmanager
    async def opened(self, stage: int, until: int, **options: Any) -> AsyncIterator[Any]:
        """A contender for some stages of the programme."""
        kind = contenders.load(self.contender, self.broker)
        await self.turns.take(stage)
        contender = kind(self.url, **options)
        await contender.open()
        try:
            yield contender
            await self.turns.take(until)
        finally:
            await contender.close()

    async def run(self) -> None:
        if self.wants("core"):
            await self.core()
        elif self.wants("requests"):
            await self.requests()
        elif self.cases[0].startswith("scale"):
            await self.scale(self.cases[0])
        else:
            await self.compare()
        await self.turns.take(CLOSING)

    async def compare(self) -> None:
        messages, laps = work.MESSAGES[self.broker], work.LAPS
        if self.contender == "faststream":
            # On Kafka it waits for a commit after each message.
            messages //= 32 if self.broker == "kafka" else 2
        if self.contender in ("faststream", "kombu", "repid"):
            laps = 1  # No target depends on them.
        if self.wants("publish", "consume", "large", "serial", "latency"):
            async with self.opened(OPENING, ORDERED) as contender:
                for lap in self.laps(laps) if self.wants("publish", "consume") else ():
                    await self.throughput(contender, "", (SMALL, lap), self.count(messages))
                if self.wants("large"):
                    count = self.count(768)
                    await self.throughput(contender, "large ", (LARGE, 0), count, work.LARGE)
                if self.wants("latency"):
                    await self.latency(contender)
                if self.wants("serial"):
                    await self.serial(contender)
        if self.wants("ordered"):
            async with self.opened(ORDERED, TRACED, ordered=True) as contender:
                count = self.count(messages / (4 if self.broker == "kafka" else 6))
                await self.throughput(contender, "ordered ", (ORDERED, 0), count)
        if self.wants("traced"):
            provider = tracer_provider()
            async with self.opened(TRACED, CLOSING, tracer_provider=provider) as contender:
                await self.throughput(contender, "traced ", (TRACED, 0), self.count(messages / 4))

    async def throughput(
        self,
        contender: Contender,
        prefix: str,
        place: tuple[int, int],
        count: int,
        size: int = work.SMALL,
    ) -> None:
        """Publish a backlog in one turn, and consume it in the next."""
        await self.turns.take(*place, 0)
        batch = list(orders(IN_FLIGHT + count, size))
        # The first window opens channels and finds leaders.
        await contender.publish_all(batch[:IN_FLIGHT])
        with self.meter() as meter:
            await contender.publish_all(batch[IN_FLIGHT:])
        if self.contender != "kombu":
            self.record(f"{prefix}publish", meter.figures(count), place[1])
        del batch
        await expect_backlog(contender, IN_FLIGHT + count)
        await self.turns.take(*place, 1)
        self.record(f"{prefix}consume", await self.drain(contender, IN_FLIGHT + count), place[1])

    async def drain(self, contender: Contender, count: int, groups: int = 1) -> dict[str, Any]:
        tally = Tally(count * groups)
        async with contextlib.AsyncExitStack() as stack:
            # Subscribing is counted, or whatever a client reads ahead meanwhile would be free.
            with self.meter() as meter:
                await stack.enter_async_context(contender.consuming(tally, prompt=False))
                await tally.complete()
                await asyncio.sleep(LAST_ACKS)
        tally.verify(groups)
        await expect_backlog(contender, 0)
        return meter.figures(count * groups, tally.times[-1] - tally.times[0])

    async def serial(self, contender: Contender) -> None:
        """One awaited publish at a time, in many short turns. Leaves its messages behind."""
        batch, durations, meter = list(orders(work.SERIAL_TURN)), [], self.meter()
        for lap in range(work.SERIAL_TURNS):
            await self.turns.take(SERIAL, lap)
            await contender.publish(batch[0])
            with meter:
                for order in batch:
                    began = time.perf_counter()
                    await contender.publish(order)
                    durations.append(time.perf_counter() - began)
        await self.turns.take(SERIAL, work.SERIAL_TURNS)
        await expect_backlog(contender, len(durations) + work.SERIAL_TURNS)
        self.record("serial", meter.figures(len(durations)) | _percentiles(durations))

    async def latency(self, contender: Contender) -> None:
        """From the call of publish to the start of the handler, at steady rates."""
        counts = {name: int(rate * work.LATENCY_TURN) for name, rate in work.RATES.items()}
        lead = 4 * work.PARTITIONS
        total = lead + sum(counts[name] * turns for name, turns in work.LATENCY_TURNS.items())
        tally, batch = Tally(total), orders(total)
        await self.turns.take(LATENCY)
        async with contender.consuming(tally, prompt=True):
            for number in range(lead):
                await contender.publish(next(batch))
                await tally.reach(number + 1)
            for index, (name, rate) in enumerate(work.RATES.items()):
                delays, meter = [], self.meter()
                for lap in range(work.LATENCY_TURNS[name]):
                    await self.turns.take(LATENCY, index, lap)
                    paced = [next(batch) for _ in range(counts[name])]
                    with meter:
                        delays += await _pace(contender, tally, paced, rate)
                self.record(f"latency {name}", meter.figures(len(delays)) | _percentiles(delays))
            await self.turns.take(LATENCY, len(work.RATES))
            await asyncio.sleep(LAST_ACKS)
        tally.verify()
        await expect_backlog(contender, 0)

    async def core(self) -> None:
        """A publish and its handling together, while the others of its heat consume."""
        count = self.count(work.MESSAGES[self.broker])
        batch = list(orders(count))
        async with self.opened(OPENING, CLOSING) as contender:
            for lap in self.laps(work.LAPS):
                await self.turns.take(SMALL, lap, 1)
                tally = Tally(count)
                async with contender.consuming(tally, prompt=False):
                    with self.meter() as meter:
                        await contender.publish_all(batch)
                        await tally.complete()
                tally.verify()
                await expect_backlog(contender, 0)
                self.record("core", meter.figures(count), lap)

    async def requests(self) -> None:
        """Count what AWS would bill, under load and then idle."""
        from support.fault_proxy import FaultProxy

        count = max(10, int(work.MESSAGES[self.broker] * self.size))
        tally = Tally(count)
        with FaultProxy(self.url) as proxy:
            # Short polls let a few seconds show what an idle group does.
            self.url = f"{proxy.url}&poll_wait=2"
            async with self.opened(OPENING, CLOSING) as contender:
                before, deletes = proxy.requests.copy(), -1
                await contender.publish_all(orders(count))
                async with contender.consuming(tally, prompt=False):
                    await tally.complete()
                    polls = proxy.requests["ReceiveMessage"]
                    while proxy.requests["DeleteMessageBatch"] != deletes:
                        deletes = proxy.requests["DeleteMessageBatch"]
                        await asyncio.sleep(1)
                    settled = proxy.requests.copy()
                    await asyncio.sleep(IDLE_SECONDS)
                    idle = proxy.requests - settled
                tally.verify()
                await expect_backlog(contender, 0)
        # Polls after the last message are those of an idle group.
        settled["ReceiveMessage"] = polls
        figures = {"messages": count, "loaded": settled - before, "idle": idle}
        self.record("requests", figures | {"idle_seconds": IDLE_SECONDS})

    async def scale(self, case: str) -> None:
        """Consume a backlog, with ten times as much of whatever the case names."""
        backlog, groups, parked = (
            10 if case == f"scale {what}" else 1 for what in ("backlog", "groups", "parked")
        )
        count = self.count(work.SCALE_MESSAGES[self.broker]) * backlog
        async with self.opened(OPENING, CLOSING, groups=groups) as contender:
            await _park(contender, work.SCALE_PARKED * parked)
            for lap in self.laps(work.SCALE_LAPS):
                await self.turns.take(SMALL, lap, 0)
                await contender.publish_all(orders(count))
                await expect_backlog(contender, count * groups)
                await self.turns.take(SMALL, lap, 1)
                figures = await self.drain(contender, count, groups)
                self.record(case, figures | {"peak_mb": peak_mb()}, lap)


async def _park(contender: Any, count: int) -> None:
    """Leave messages waiting on the broker, due long after the trial."""
    from unibus import Outgoing

    bus, topic = contender.bus, contender.topic
    await bus.publish_many(topic, [Outgoing(order, delay=3600) for order in orders(count)])
    async with contender.consuming(Tally(0), prompt=False), asyncio.timeout(PATIENCE):
        for group in contender.groups:
            while ((await bus.stats(topic, group)).delayed or 0) < count:
                await asyncio.sleep(0.1)
    await expect_backlog(contender, 0)


async def _pace(contender: Contender, tally: Tally, paced: list[Order], rate: int) -> list[float]:
    """Publish at a steady rate, and return how long each message took to reach the handler."""
    first, sent = len(tally.numbers), {}
    async with asyncio.TaskGroup() as publishes:
        start = time.perf_counter()
        for index, order in enumerate(paced):
            due = start + index / rate
            if (wait := due - time.perf_counter()) > 0:
                await asyncio.sleep(wait)
            # Timers are good to a millisecond. Any more is the client's doing.
            sent[order.number] = min(time.perf_counter(), due + 0.002)
            publishes.create_task(contender.publish(order))
        # Asleep, as between any two messages: polling would slow the last one down.
        await asyncio.sleep(1 / rate)
    await tally.reach(first + len(paced))
    arrivals = zip(tally.numbers[first:], tally.times[first:], strict=True)
    return [at - sent[number] for number, at in arrivals]


def _percentiles(seconds: list[float]) -> dict[str, float]:
    ranked = sorted(seconds)
    return {f"p{p}_ms": round(ranked[(len(ranked) - 1) * p // 100] * 1e3, 3) for p in (50, 99)}


def tracer_provider() -> Any:
    """The SDK with every span sampled, and no exporter, which would cost both sides the same."""
    from opentelemetry.sdk.trace import TracerProvider

    return TracerProvider()


def main() -> None:
    trial, factory = Trial(**json.loads(sys.argv[1]), turns=Turns()), None
    if trial.loop == "uvloop":
        import uvloop

        factory = uvloop.new_event_loop
    with asyncio.Runner(loop_factory=factory) as runner:
        runner.run(trial.run())
    Path(trial.output).write_text(json.dumps(trial.rows))


if __name__ == "__main__":
    main()
