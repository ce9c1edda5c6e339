"""One contender on one backend, in a process of its own: `python -m benchmarks.trial JSON`."""

import asyncio
import contextlib
import dataclasses
import gc
import json
import resource
import sys
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import contenders, work
from benchmarks.contenders.base import Contender
from benchmarks.meter import Meter
from benchmarks.work import IN_FLIGHT, Order, orders

PATIENCE = 60.0
LAST_ACKS = 0.02
"""How long CPU is still counted after the last handler, for acknowledgements on their way."""
IDLE_SECONDS = 5.0


class Miscount(Exception):
    """The broker or the handler has other messages than were sent."""


class Tally:
    """The handler: it notes which messages came, and when."""

    def __init__(self, expected: int) -> None:
        self.numbers: list[int] = []
        self.times: list[float] = []
        self._expected = expected
        self._loop = asyncio.get_running_loop()
        self._complete = asyncio.Event()

    def __call__(self, order: Order) -> None:
        self.numbers.append(order.number)
        self.times.append(time.perf_counter())
        if len(self.numbers) == self._expected:
            self._loop.call_soon_threadsafe(self._complete.set)

    async def complete(self) -> None:
        try:
            await asyncio.wait_for(self._complete.wait(), PATIENCE)
        except TimeoutError:
            raise Miscount(f"{len(self.numbers)} of {self._expected} were handled") from None

    def verify(self, times_each: int = 1) -> None:
        counts = [0] * (self._expected // times_each)
        for number in self.numbers:
            counts[number] += 1
        if wrong := sum(count != times_each for count in counts):
            raise Miscount(f"{wrong} messages were not handled exactly once in each group")


async def expect_backlog(contender: Contender, expected: int) -> None:
    deadline = time.monotonic() + 15
    while (found := await contender.backlog()) != expected:
        if time.monotonic() > deadline:
            raise Miscount(f"the broker counts {found} messages, not {expected}")
        await asyncio.sleep(0.02)


@dataclass
class Trial:
    contender: str
    broker: str
    url: str
    cases: list[str]
    size: float
    loop: str
    profile: bool
    output: str
    rows: list[dict[str, Any]] = dataclasses.field(default_factory=list)

    def count(self, messages: float) -> int:
        """A whole number of windows, so that no fetch waits for a last batch to fill."""
        return max(1, round(messages * self.size / IN_FLIGHT)) * IN_FLIGHT

    def record(self, case: str, figures: dict[str, Any]) -> None:
        self.rows.append(
            {"broker": self.broker, "contender": self.contender, "case": case, **figures}
        )

    def wants(self, *cases: str) -> bool:
        return any(case in self.cases for case in cases)

    def meter(self) -> Meter:
        gc.collect()
        return Meter(self.profile)

    @contextlib.asynccontextmanager
    async def opened(self, **options: Any) -> AsyncIterator[Any]:
        contender = contenders.load(self.contender, self.broker)(self.url, **options)
        await contender.open()
        try:
            yield contender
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

    async def compare(self) -> None:
        messages = work.MESSAGES[self.broker]
        if self.contender == "faststream":
            # On Kafka it waits for a commit after each message.
            messages //= 16 if self.broker == "kafka" else 2
        if self.wants("publish", "consume", "large", "serial", "latency"):
            async with self.opened() as contender:
                if self.wants("publish", "consume"):
                    await self.throughput(contender, "", self.count(messages))
                if self.wants("large"):
                    await self.throughput(contender, "large ", self.count(768), work.LARGE)
                if self.wants("latency"):
                    await self.latency(contender)
                if self.wants("serial"):
                    await self.serial(contender)
        if self.wants("ordered"):
            async with self.opened(ordered=True) as contender:
                share = 2 if self.broker == "kafka" else 6
                await self.throughput(contender, "ordered ", self.count(messages / share))
        if self.wants("traced"):
            async with self.opened(tracer_provider=_tracer_provider()) as contender:
                await self.throughput(contender, "traced ", self.count(messages / 4))

    async def throughput(
        self, contender: Contender, prefix: str, count: int, size: int = work.SMALL
    ) -> None:
        """Publish a backlog, and then consume it."""
        batch = list(orders(IN_FLIGHT + count, size))
        # The first window opens channels and finds leaders.
        await contender.publish_all(batch[:IN_FLIGHT])
        with self.meter() as meter:
            await contender.publish_all(batch[IN_FLIGHT:])
        if self.contender != "kombu":
            self.record(f"{prefix}publish", meter.figures(count))
        del batch
        await expect_backlog(contender, IN_FLIGHT + count)
        self.record(f"{prefix}consume", await self.drain(contender, IN_FLIGHT + count))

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
        """One awaited publish at a time. Leaves its messages behind."""
        batch, durations = list(orders(IN_FLIGHT)), []
        await contender.publish(batch[0])
        with self.meter() as meter:
            for order in batch:
                began = time.perf_counter()
                await contender.publish(order)
                durations.append(time.perf_counter() - began)
        await expect_backlog(contender, len(batch) + 1)
        self.record("serial", meter.figures(len(batch)) | _percentiles(durations))

    async def latency(self, contender: Contender) -> None:
        """From the call of publish to the start of the handler, at steady rates."""
        counts = {name: int(rate * 0.6) for name, rate in work.RATES.items()}
        lead = 4 * work.PARTITIONS
        tally, batch = Tally(lead + sum(counts.values())), orders(lead + sum(counts.values()))
        sent: dict[int, float] = {}
        async with contender.consuming(tally, prompt=True), asyncio.timeout(PATIENCE):
            for number in range(lead):
                await contender.publish(next(batch))
                await _until(tally, number + 1)
            for name, rate in work.RATES.items():
                paced, first = [next(batch) for _ in range(counts[name])], len(tally.numbers)
                with self.meter() as meter:
                    async with asyncio.TaskGroup() as publishes:
                        start = time.perf_counter()
                        for index, order in enumerate(paced):
                            due = start + index / rate
                            if (wait := due - time.perf_counter()) > 0:
                                await asyncio.sleep(wait)
                            # Timers are good to a millisecond. Any more is the client's doing.
                            sent[order.number] = min(time.perf_counter(), due + 0.002)
                            publishes.create_task(contender.publish(order))
                    await _until(tally, first + len(paced))
                arrivals = zip(tally.numbers[first:], tally.times[first:], strict=True)
                delays = [at - sent[number] for number, at in arrivals]
                self.record(f"latency {name}", meter.figures(len(paced)) | _percentiles(delays))
            await asyncio.sleep(LAST_ACKS)
        tally.verify()
        await expect_backlog(contender, 0)

    async def core(self) -> None:
        """A publish and its handling together."""
        count = self.count(work.MESSAGES[self.broker])
        tally, batch = Tally(count), list(orders(count))
        async with self.opened() as contender:
            async with contender.consuming(tally, prompt=False):
                with self.meter() as meter:
                    await contender.publish_all(batch)
                    await tally.complete()
            tally.verify()
            await expect_backlog(contender, 0)
        self.record("core", meter.figures(count))

    async def requests(self) -> None:
        """Count what AWS would bill, under load and then idle."""
        from sqs.fault_proxy import FaultProxy

        count = max(10, int(work.MESSAGES[self.broker] * self.size))
        tally = Tally(count)
        with FaultProxy(self.url) as proxy:
            # Short polls let a few seconds show what an idle group does.
            self.url = f"{proxy.url}&poll_wait=2"
            async with self.opened() as contender:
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
        async with self.opened(groups=groups) as contender:
            await _park(contender, work.SCALE_PARKED * parked)
            runs = []
            # The cases with few messages are over too soon to trust one run.
            for _ in range(3 if backlog == groups == 1 else 1):
                await contender.publish_all(orders(count))
                await expect_backlog(contender, count * groups)
                runs.append(await self.drain(contender, count, groups))
        figures = sorted(runs, key=lambda run: run["cpu_us"])[len(runs) // 2]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        unit = 2**20 if sys.platform == "darwin" else 2**10
        self.record(case, figures | {"peak_mb": round(peak / unit, 1)})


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


async def _until(tally: Tally, handled: int) -> None:
    while len(tally.numbers) < handled:
        await asyncio.sleep(0.001)


def _percentiles(seconds: list[float]) -> dict[str, float]:
    ranked = sorted(seconds)
    return {f"p{p}_ms": round(ranked[(len(ranked) - 1) * p // 100] * 1e3, 3) for p in (50, 99)}


def _tracer_provider() -> Any:
    """The SDK with every span sampled, and no exporter, which would cost both sides the same."""
    from opentelemetry.sdk.trace import TracerProvider

    return TracerProvider()


def main() -> None:
    trial, factory = Trial(**json.loads(sys.argv[1])), None
    if trial.loop == "uvloop":
        import uvloop

        factory = uvloop.new_event_loop
    with asyncio.Runner(loop_factory=factory) as runner:
        runner.run(trial.run())
    Path(trial.output).write_text(json.dumps(trial.rows))


if __name__ == "__main__":
    main()
