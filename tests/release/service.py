"""One small service, which runs with every version of unibus. It uses only the released API.

As a program it takes calls of `Service`'s methods on standard input, one JSON line each.
"""

import asyncio
import contextlib
import dataclasses
import json
import sys
import time

from pydantic import BaseModel

import unibus
from unibus import Bus, Dedup, Message, Reject, Retry, Topic


class Job(BaseModel):
    name: str
    fails_on: str | None = None
    """The version whose handler fails."""
    rejected: bool = False
    """That version gives up at its second attempt."""
    waits: bool = False
    """That version raises `RetryLater`."""
    padding: str = ""


TOPICS = {
    "jobs": Topic("jobs", Job, partitions=4),
    "orders": Topic("orders", Job, ordered=True, partitions=4),
    "calls": Topic("calls", Job, partitions=1),
}
GROUP = "workers"


class Service:
    """Both versions append to one journal, so its lines are in the order that things happened."""

    def __init__(self, version, journal):
        self._version, self._journal = version, journal
        self._opened, self._running = contextlib.AsyncExitStack(), contextlib.AsyncExitStack()

    async def open(
        self,
        url,
        *,
        topics=("jobs", "orders"),
        attempts=1000,
        dedup=None,
        database=None,
        **settings,
    ):
        """Declare the groups. With `database`, there is an outbox and handlers use the inbox."""
        self._bus = Bus(url, **settings)
        # The second attempt comes at once, and later ones wait long enough to stay on the broker.
        retry = Retry(attempts=attempts, delay=0.01, factor=100, max_delay=1, jitter=0)
        handler = self._handle
        if database:
            handler = await self._open_database(database)
        for name in topics:
            store = Dedup(dedup, window=600) if dedup else None
            # The first release has neither breakers nor `RetryLater`.
            flow = {"breaker": unibus.Breaker(failures=1, probe=0.2)} if name == "calls" else {}
            self._bus.subscribe(TOPICS[name], group=GROUP, retry=retry, dedup=store, **flow)(
                handler
            )
        await self._opened.enter_async_context(self._bus)

    async def _open_database(self, url):
        # Imported here, to spare the tests that have no database a second.
        from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine

        from unibus.outbox import Inbox, Outbox

        engine = create_async_engine(url)
        self._sessions = async_sessionmaker(engine)
        self._opened.push_async_callback(engine.dispose)
        self._outbox = Outbox(self._bus, engine, retry=Retry(attempts=1))
        await self._outbox.create_tables()

        @Inbox(self._bus, engine).handler
        async def once(message: Message[Job], session):
            await self._handle(message)

        return once

    async def start(self):
        await self._running.enter_async_context(self._bus.running())

    async def relay(self):
        await self._running.enter_async_context(self._outbox.relaying())

    async def stop(self):
        await self._running.aclose()

    async def close(self):
        await self.stop()
        await self._opened.aclose()

    async def publish(self, topic, job, **options):
        await self._bus.publish(TOPICS[topic], Job(**job), id=job["name"], **options)

    async def add(self, topic, job, **options):
        async with self._sessions.begin() as session:
            self._outbox.add(session, TOPICS[topic], Job(**job), id=job["name"], **options)

    async def pause(self, topic):
        await self._bus.pause(topic, GROUP)

    async def resume(self, topic):
        await self._bus.resume(topic, GROUP)

    async def paused(self):
        return sorted(info.topic for info in await self._bus.groups() if info.paused)

    async def warnings(self):
        return list((await self._bus.health()).warnings.values())

    async def failed_rows(self):
        return _plain(await self._outbox.failed())

    async def retry_rows(self):
        await self._outbox.retry()

    async def keys_aside(self, topic):
        return (await self._bus.stats(topic, GROUP)).keys_aside

    async def dead_letters(self, topic):
        return _plain(await self._bus.dead_letters(topic, GROUP).list())

    async def redrive(self, topic):
        return await self._bus.dead_letters(topic, GROUP).redrive()

    async def purge(self, topic):
        return await self._bus.dead_letters(topic, GROUP).purge()

    async def _handle(self, message: Message[Job]):
        self._note("started", message)
        await asyncio.sleep(0.005)  # Time for a call that should not overlap this one to do so.
        job = message.payload
        if job.fails_on != self._version:
            self._note("done", message)
            return
        self._note("failed", message)
        if job.waits:
            raise unibus.RetryLater(1)
        raise Reject("no such café") if job.rejected and message.attempt > 1 else OSError("down")

    def _note(self, event, message):
        line = {
            "event": event,
            "version": self._version,
            "at": time.time(),
            "name": message.payload.name,
            "padding": message.payload.padding,
            "headers": dict(message.headers),
        }
        line |= {field: getattr(message, field) for field in ("id", "topic", "key", "attempt")}
        with open(self._journal, "ab", buffering=0) as journal:
            journal.write(json.dumps(line).encode() + b"\n")


def _plain(entries):
    """Dead letters or rows as JSON has them, by id."""
    return json.loads(json.dumps({e.id: dataclasses.asdict(e) for e in entries}, default=str))


async def serve(service):
    try:
        while line := await asyncio.to_thread(sys.stdin.readline):
            method, arguments, options = json.loads(line)
            print(json.dumps(await getattr(service, method)(*arguments, **options)), flush=True)
    finally:
        await service.close()


if __name__ == "__main__":
    asyncio.run(serve(Service(*sys.argv[1:])))
