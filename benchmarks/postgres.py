"""unibus on PostgreSQL, beside PgQueuer and procrastinate: `python -m benchmarks.postgres`.

The contenders take turns on one private server, so compare figures only within a run. The server's
CPU is read from /proc, and so needs Linux.
"""

import argparse
import asyncio
import contextlib
import itertools
import logging
import statistics
import time
from collections import defaultdict
from pathlib import Path

import asyncpg
import procrastinate
import psycopg
import uvloop
from pgqueuer import AsyncpgDriver, Queries, QueueManager

import localbrokers
from benchmarks.contenders.base import Contender, in_background, pause
from benchmarks.contenders.with_unibus import Unibus
from benchmarks.meter import Meter
from benchmarks.work import IN_FLIGHT, Order, orders


def _batches(items):
    remaining = iter(items)
    while batch := list(itertools.islice(remaining, IN_FLIGHT)):
        yield batch


class Ours(Unibus):
    async def publish_all(self, orders):
        for batch in _batches(orders):
            await self.bus.publish_many(self.topic, batch)


class PgQueuer(Contender):
    """With asyncpg, and batches of 100."""

    async def open(self):
        self.connection = await asyncpg.connect(self.url)
        self.queries = Queries(AsyncpgDriver(self.connection))
        await self.queries.install()

    async def close(self):
        await self.queries.uninstall()
        await self.connection.close()

    async def publish(self, order):
        await self.publish_all([order])

    async def publish_all(self, orders):
        for batch in _batches(orders):
            bodies = [order.model_dump_json().encode() for order in batch]
            await self.queries.enqueue(["orders"] * len(batch), bodies, [0] * len(batch))

    @contextlib.asynccontextmanager
    async def consuming(self, handle, *, prompt):
        manager = QueueManager(self.queries)

        @manager.entrypoint("orders")
        async def on_order(job):
            order = Order.model_validate_json(job.payload)
            await pause()
            handle(order)

        running = asyncio.create_task(manager.run(batch_size=100))
        yield
        manager.shutdown.set()
        await running

    async def backlog(self):
        return await self.connection.fetchval("SELECT count(*) FROM pgqueuer")


class Procrastinate(Contender):
    async def open(self):
        self.app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=self.url))

        @self.app.task(name="orders")
        async def on_order(**fields):
            order = Order.model_validate(fields)
            await pause()
            self._handle(order)

        self.task = on_order
        await self.app.open_async()
        await self.app.schema_manager.apply_schema_async()

    async def close(self):
        await self.app.connector.execute_query_async("DROP SCHEMA public CASCADE")
        await self.app.connector.execute_query_async("CREATE SCHEMA public")
        await self.app.close_async()

    async def publish(self, order):
        await self.publish_all([order])

    async def publish_all(self, orders):
        for batch in _batches(orders):
            await self.task.batch_defer_async(*(order.model_dump() for order in batch))

    def consuming(self, handle, *, prompt):
        self._handle = handle
        work = self.app.run_worker_async(concurrency=IN_FLIGHT // 2, install_signal_handlers=False)
        return in_background(work)

    async def backlog(self):
        owed = "SELECT count(*) FROM procrastinate_jobs WHERE status <> 'succeeded'"
        return (await self.app.connector.execute_query_one_async(owed))["count"]


@contextlib.contextmanager
def measuring(server, count, figures):
    """Add the client's and the server's costs for each of `count` messages to `figures`."""

    def spent():
        main = server.pid()
        ticks = 0
        for pid in (main, *Path(f"/proc/{main}/task/{main}/children").read_text().split()):
            with contextlib.suppress(OSError):
                ticks += sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:17]))
        (wal,) = admin.execute("SELECT pg_current_wal_insert_lsn() - '0/0'").fetchone()
        return ticks * 1e4, float(wal)

    with psycopg.connect(server.url, autocommit=True) as admin:
        before = spent()
        with Meter(False) as meter:
            yield
        cpu, wal = ((now - then) / count for now, then in zip(spent(), before, strict=True))
    own = meter.figures(count)
    figures.append((own["cpu_us"], own["rate"], cpu, wal))


async def trial(server, label, contender, count, results):
    work, handled, done = list(orders(count)), set(), asyncio.Event()

    def handle(order):
        handled.add(order.number)
        if len(handled) == count:
            done.set()

    await contender.open()
    with measuring(server, count, results["publish", label]):
        await contender.publish_all(work)
    if len(getattr(contender, "groups", "1")) == 1:
        with measuring(server, count, results["consume", label]):
            async with contender.consuming(handle, prompt=False):
                await done.wait()
        assert not await contender.backlog()
    await contender.close()


async def idle_latency(url):
    """The median milliseconds from a publish to the handler of an idle worker on another bus."""
    worker, arrived, samples = Unibus(url), asyncio.Queue(), []
    await worker.open()
    async with (
        worker.consuming(lambda order: arrived.put_nowait(time.perf_counter()), prompt=True),
        type(worker.bus)(url, namespace=worker.name) as publisher,
    ):
        for order in orders(21):
            await asyncio.sleep(0.2)
            began = time.perf_counter()
            await publisher.publish(worker.topic, order)
            samples.append((await arrived.get() - began) * 1000)
    await worker.close()
    return statistics.median(samples)


async def main(server, options):
    url, results = server.url, defaultdict(list)
    for _ in range(options.rounds):
        for label, contender, share in (
            ("unibus", Ours(url), 1),
            ("PgQueuer", PgQueuer(url), 1),
            ("unibus, 10 groups", Ours(url, groups=10), 1),
            ("procrastinate", Procrastinate(url), 10),
        ):
            await trial(server, label, contender, options.messages // share, results)
    print("| Case | Library | Client CPU, µs | Messages/s | Server CPU, µs | WAL bytes |")
    print("| --- " * 6 + "|")
    for names, rows in sorted(results.items()):
        medians = (f"{statistics.median(column):,.0f}" for column in zip(*rows, strict=True))
        print("| " + " | ".join((*names, *medians)) + " |")
    print(f"\nAn idle unibus worker has a message after {await idle_latency(url):.1f} ms.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--messages", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=3)
    logging.disable(logging.WARNING)
    with localbrokers.start("postgres") as started:
        uvloop.run(main(started, parser.parse_args()))
