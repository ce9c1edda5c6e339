"""What limits an application whose handlers wait: `python -m benchmarks.scenarios JSON`.

One case on one backend, which prints its figures. docs/performance.md describes each.
"""

import asyncio
import contextlib
import json
import logging
import resource
import secrets
import sys
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.meter import peak_mb
from unibus import Batch, Bus, Message, Outgoing, Retry, Topic

HANDLER_SECONDS = 0.02
PATIENCE = 120
QUIET_SECONDS = 3
BATCH_SECONDS = 10
SETTLE_SECONDS, IDLE_SECONDS = 2, 5
JOB_SECONDS, CHANGE_SECONDS = 10, 2

Figures = dict[str, Any]


async def reaches(condition: Callable[[], object], seconds: float) -> bool:
    """Wait for a condition, and say whether it came in time."""
    end = time.monotonic() + seconds
    while not condition() and time.monotonic() < end:
        await asyncio.sleep(0.02)
    return bool(condition())


async def require(condition: Callable[[], object], what: str) -> None:
    if not await reaches(condition, PATIENCE):
        raise TimeoutError(f"Waited {PATIENCE} s for {what}.")


@dataclass
class Scenario:
    broker: str
    contender: str
    case: str
    url: str
    size: float
    loop: str
    tidy: bool
    """The broker outlives the benchmark, so topics must be deleted."""

    async def run(self) -> Figures:
        name = "plain_consumers" if self.contender == "plain" else self.case.replace("-", "_")
        return await getattr(self, name)()

    def count(self, full: int) -> int:
        return max(1, round(full * self.size))

    def key_names(self) -> list[str]:
        return [f"key{n}" for n in range(self.count(100 if self.broker == "sqs" else 1000))]

    def bus(self, namespace: str | None = None, **options: Any) -> Bus:
        namespace = namespace or f"bench-{secrets.token_hex(5)}"
        return Bus(self.url, namespace=namespace, options=options, publish_timeout=60, grace=1)

    @contextlib.asynccontextmanager
    async def opened(self, bus: Bus, *topics: Topic[Any]) -> AsyncIterator[None]:
        async with bus:
            try:
                yield
            finally:
                for topic in topics if self.tidy else ():
                    await bus.delete_topic(topic)

    async def keys(self) -> Figures:
        bus, topic, keys = self.bus(), Topic("keys", int, ordered=True), self.key_names()
        handled: defaultdict[str | None, list[int]] = defaultdict(list)
        starts, ends, at_once = [], [], 0

        @bus.subscribe(topic, group="workers", concurrency=256)
        async def handle(message: Message[int]) -> None:
            nonlocal at_once
            starts.append(time.monotonic())
            at_once = max(at_once, len(starts) - len(ends))
            await asyncio.sleep(HANDLER_SECONDS)
            handled[message.key].append(message.payload)
            ends.append(time.monotonic())

        numbers = list(range(5))
        async with self.opened(bus, topic):
            await bus.publish_many(topic, [Outgoing(n, key=key) for n in numbers for key in keys])
            async with bus.running():
                await require(lambda: len(ends) >= len(numbers) * len(keys), "every message")
        if wrong := [key for key in keys if handled[key] != numbers]:
            raise AssertionError(f"Key {wrong[0]} ran as {handled[wrong[0]]}.")
        rate = len(ends) / (ends[-1] - starts[0])
        return {"keys": len(keys), "at_once": at_once, "rate": round(rate, 1)}

    async def stalls(self) -> Figures:
        stalled = {f"by_{failing}": await self._stalled_by(failing) for failing in (1, 20)}
        return {"keys": len(self.key_names()), **stalled}

    async def _stalled_by(self, failing: int) -> int:
        bus, topic, keys = self.bus(), Topic("stalls", int, ordered=True), self.key_names()
        waiting, calls = set(keys), []

        @bus.subscribe(topic, group="workers", concurrency=256, retry=Retry(delay=600))
        async def handle(message: Message[int]) -> None:
            await asyncio.sleep(HANDLER_SECONDS)
            calls.append(time.monotonic())
            if message.key.startswith("failing"):
                raise ConnectionError("This key fails on purpose.")
            waiting.discard(message.key)

        async with self.opened(bus, topic):
            bad = [Outgoing(n, key=f"failing{key}") for n in range(3) for key in range(failing)]
            await bus.publish_many(topic, bad)
            await bus.publish_many(topic, [Outgoing(0, key=key) for key in keys])
            async with bus.running():
                await require(lambda: calls, "the first message")
                await require(
                    lambda: not waiting or time.monotonic() > calls[-1] + QUIET_SECONDS, "an end"
                )
        return len(waiting)

    async def batches(self) -> Figures:
        hot = [f"hot{n}" for n in range(5)]
        figures = await self._in_batches("spread", self.key_names() * 2)
        return figures | await self._in_batches("hot", hot * self.count(50))

    async def _in_batches(self, name: str, keys: Sequence[str]) -> Figures:
        bus, topic, ends = self.bus(), Topic(name, int, ordered=True), []

        @bus.subscribe(topic, group="workers", batch_size=100)
        async def handle(batch: Batch[int]) -> None:
            await asyncio.sleep(HANDLER_SECONDS)
            ends.extend([time.monotonic()] * len(batch))

        async with self.opened(bus, topic):
            await bus.publish_many(topic, [Outgoing(0, key=key) for key in keys])
            async with bus.running():
                began = time.monotonic()
                done = await reaches(lambda: len(ends) >= len(keys), BATCH_SECONDS)
                seconds = (ends[-1] if done else time.monotonic()) - began
                return {name: len(ends), f"{name}_s": round(seconds, 2)}

    async def delays(self) -> Figures:
        bus, topic, delayed, fresh = self.bus(), Topic("delays", int), self.count(20_000), 16
        starts = []

        @bus.subscribe(topic, group="workers")
        async def handle(number: int) -> None:
            starts.append(time.monotonic())
            await asyncio.sleep(HANDLER_SECONDS)

        async with self.opened(bus, topic):
            await bus.publish_many(topic, [Outgoing(n, delay=3600) for n in range(delayed)])
            # Several, each on its own, since partitions are read in no fixed order.
            for number in range(fresh):
                await bus.publish(topic, number, key=str(number))
            began = time.monotonic()
            async with bus.running():
                await require(lambda: len(starts) >= fresh, "the fresh messages")
        return {"delayed": delayed, "wait_s": round(starts[-1] - began, 3)}

    async def buffers(self) -> Figures:
        bus, topic, count, handled = self.bus(), Topic("large"), self.count(400), []

        @bus.subscribe(topic, group="workers", concurrency=4, prefetch=count)
        async def handle(body: bytes) -> None:
            await asyncio.sleep(HANDLER_SECONDS)
            handled.append(len(body))

        async with self.opened(bus, topic):
            for _ in range(count):
                await bus.publish(topic, secrets.token_bytes(512 * 1024))
            before = peak_mb()
            async with bus.running():
                await require(lambda: len(handled) >= count, "every message")
        return {"backlog_mb": sum(handled) / 2**20, "before_mb": before, "peak_mb": peak_mb()}

    async def long_job(self) -> Figures:
        topics = Topic("plain", int), Topic("ordered", int, ordered=True)
        namespace, changes = f"bench-{secrets.token_hex(5)}", 0
        starts: Counter[str] = Counter()
        finished = set()

        async def job(message: Message[int]) -> None:
            starts[message.topic] += 1
            await asyncio.sleep(JOB_SECONDS)
            finished.add(message.topic)

        def worker() -> Bus:
            bus = self.bus(namespace, drain=1)
            for topic in topics:
                bus.subscribe(topic, group="workers", lease=6)(job)
            return bus

        def is_finished() -> bool:
            return len(finished) == len(topics)

        steady = worker()
        async with self.opened(steady, *topics), steady.running():
            for topic in topics:
                await steady.publish(topic, 0, key="job")
            await require(lambda: len(starts) == len(topics), "the jobs to start")
            end = time.monotonic() + 2 * JOB_SECONDS
            while not is_finished() and time.monotonic() < end:
                changes += 1
                async with worker().running():
                    changes += not await reaches(is_finished, CHANGE_SECONDS)
                await reaches(is_finished, CHANGE_SECONDS)
            # A job that finished and was not acknowledged would start again about now.
            await asyncio.sleep(CHANGE_SECONDS)
            if not is_finished() and max(starts.values()) == 1:
                raise AssertionError("A job neither finished nor started again.")
        return {"starts": max(starts.values()), "changes": changes, "finished": is_finished()}

    async def subscriptions(self) -> Figures:
        bus, reached = self.bus(), set()
        topics = [Topic(f"topic{n}", int) for n in range(self.count(200))]

        async def handle(number: int) -> None:
            await asyncio.sleep(HANDLER_SECONDS)
            reached.add(number)

        for topic in topics:
            bus.subscribe(topic, group="workers")(handle)
        began = time.monotonic()
        async with self.opened(bus, *topics), bus.running():
            seconds = round(time.monotonic() - began, 1)
            await asyncio.gather(*(bus.publish(topic, n) for n, topic in enumerate(topics)))
            await require(lambda: len(reached) == len(topics), "a message for each subscription")
            return {"started": len(reached), "start_s": seconds, "idle_cpu": await _idle_cpu()}

    async def plain_consumers(self) -> Figures:
        """What `subscriptions` does, with aiokafka alone."""
        from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
        from aiokafka.admin import AIOKafkaAdminClient, NewTopic

        servers = {"bootstrap_servers": self.url.removeprefix("kafka://")}
        names = [f"bench-{secrets.token_hex(5)}" for _ in range(self.count(200))]
        reached, stop = set(), asyncio.Event()

        async def consume(name: str) -> None:
            async with AIOKafkaConsumer(
                name,
                group_id=name,
                auto_offset_reset="earliest",
                enable_auto_commit=False,
                **servers,
            ) as consumer:
                while not stop.is_set():
                    if await consumer.getmany(timeout_ms=1000):
                        await consumer.commit()
                        reached.add(name)

        async with contextlib.AsyncExitStack() as stack:
            admin = AIOKafkaAdminClient(**servers)
            await admin.start()
            stack.push_async_callback(admin.close)
            await admin.create_topics([NewTopic(name, 8, 1) for name in names])
            async with AIOKafkaProducer(**servers) as producer:
                for name in names:
                    await producer.send_and_wait(name, b"0")
            async with asyncio.TaskGroup() as tasks:
                for name in names:
                    tasks.create_task(consume(name))
                await require(lambda: len(reached) == len(names), "a message for each consumer")
                idle = await _idle_cpu()
                stop.set()
            if self.tidy:
                await admin.delete_topics(names)
        return {"started": len(reached), "idle_cpu": idle}


async def _idle_cpu() -> float:
    """The share of one core that this process uses, once it has settled."""
    await asyncio.sleep(SETTLE_SECONDS)
    cpu, wall = time.process_time(), time.monotonic()
    await asyncio.sleep(IDLE_SECONDS)
    return round((time.process_time() - cpu) / (time.monotonic() - wall), 5)


def main() -> None:
    scenario, factory = Scenario(**json.loads(sys.argv[1])), None
    logging.basicConfig(level=logging.ERROR)
    # Hundreds of connections, where the usual soft limit is 1,024 or 256 files.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 8192 if hard == resource.RLIM_INFINITY else min(8192, hard)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    if scenario.loop == "uvloop":
        import uvloop

        factory = uvloop.new_event_loop
    with asyncio.Runner(loop_factory=factory) as runner:
        print(json.dumps(runner.run(scenario.run())))


if __name__ == "__main__":
    main()
