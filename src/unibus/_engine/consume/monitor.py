"""What a running subscription looks at from time to time: long calls, stuck keys, its backlog."""

import asyncio
import contextlib
import dataclasses
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence

from unibus._codec import wire
from unibus._engine.conditions import Conditions
from unibus._engine.consume.dispatcher import Dispatcher
from unibus._engine.consume.holds import is_fence
from unibus._engine.consume.job import RUNNING, STARTING, WAITING, Job
from unibus._engine.consume.lanes import Lanes
from unibus._engine.consume.renewal import keep_renewing
from unibus._engine.runtime import Runtime
from unibus.driver import Stats
from unibus.errors import UnibusError

STUCK_AFTER = 5.0
_NAMED = 5
_COUNT_INTERVAL = 15.0
_LOOK_INTERVAL = 1.0
NEAR_RETENTION = 0.75
"""The share of its retention at which a backlog's age is warned of."""


async def monitor(runtime: Runtime, dispatcher: Dispatcher) -> None:
    """Runs until cancelled."""
    async with asyncio.TaskGroup() as tasks:
        if not dispatcher.group.temporary:
            tasks.create_task(_watch_backlog(runtime, dispatcher))
            tasks.create_task(keep_renewing(runtime, dispatcher.group))
        if dispatcher.lanes is not None:
            tasks.create_task(_watch_keys(runtime.conditions, dispatcher, dispatcher.lanes))
        while True:
            await asyncio.sleep(min(dispatcher.subscription.max_lease / 10, 10.0))
            dispatcher.expire()


async def _watch_backlog(runtime: Runtime, dispatcher: Dispatcher) -> None:
    """Warn before retention removes it. The broker is asked for metrics, or if a job is old."""
    telemetry, connection, group = runtime.telemetry, runtime.connection, dispatcher.group
    label, retention = dispatcher.subscription.label, group.topic.retention
    interval, counted_at = min(_COUNT_INTERVAL, retention / 10), -math.inf
    with telemetry.backlog(group.topic.name, group.name) as report:
        while True:
            if time.monotonic() - counted_at >= interval:
                held = _oldest_age(dispatcher.jobs, runtime.clock.now())
                stats = Stats(oldest_age=held)
                if telemetry.metering or (held or 0) > retention / 2:
                    counted_at = time.monotonic()
                    # A gap in the graph is truer than an old value.
                    with contextlib.suppress(UnibusError):
                        stats = await connection.once(lambda: connection.transport.stats(group))
                    if stats.oldest_age is None:
                        stats = dataclasses.replace(stats, oldest_age=held)
                    report(stats)
                if (age := stats.oldest_age or 0) > retention * NEAR_RETENTION:
                    text = (
                        f"Its oldest waiting message is {age:,.0f} s old, and the topic keeps "
                        f"messages for {retention:,.0f} s. Add workers, or they will be lost."
                    )
                    runtime.conditions.show(label, "retention", text)
                else:
                    runtime.conditions.hide(label, "retention")
            await asyncio.sleep(min(_LOOK_INTERVAL, interval))


def _oldest_age(jobs: Iterable[Job], now: float) -> float | None:
    """By its own headers, the age of the message that this worker has held for longest."""
    for job in jobs:
        headers = job.attempt.headers
        since = wire.parse_time(headers.get(wire.NOT_BEFORE) or headers.get(wire.TIME))
        # A redrive keeps the time of its first publish.
        if since is not None and (wire.REDRIVE not in headers or wire.NOT_BEFORE in headers):
            return max(0.0, now - since.timestamp())
    return None


async def _watch_keys(warnings: Conditions, dispatcher: Dispatcher, lanes: Lanes) -> None:
    """A failing key is always named, a slow one if it holds up others."""
    label, since = dispatcher.subscription.label, dict[Job, float]()
    try:
        while True:
            await asyncio.sleep(STUCK_AFTER / 5)
            now = time.monotonic()
            # A pause and a breaker stop every key, and have warnings of their own.
            begun = () if dispatcher.gates.shut else [lane for lane in lanes if _begun(lane[0])]
            since = {lane[0]: since.get(lane[0], now) for lane in begun}
            stuck = [lane for lane in begun if now - since[lane[0]] >= STUCK_AFTER]
            failing = [lane for lane in stuck if _failing(lane[0])]
            blocking = _blocking(stuck, dispatcher)
            for cause, found, text in (
                ("stuck keys", failing, "Stuck on a message that keeps failing or waiting"),
                ("stuck partitions", blocking, "So much waits that other keys are held up, behind"),
            ):
                if found:
                    warnings.show(label, cause, f"{text}: {_listed(found)}.")
                else:
                    warnings.hide(label, cause)
    finally:
        warnings.hide(label, "stuck keys")
        warnings.hide(label, "stuck partitions")


def _failing(job: Job) -> bool:
    waits = job.state is WAITING or job.stays or job.attempt.number > 1
    return waits and not is_fence(job.delivery)


def _begun(job: Job) -> bool:
    return STARTING <= job.state <= RUNNING or _failing(job)


def _blocking(stuck: list[Sequence[Job]], dispatcher: Dispatcher) -> list[Sequence[Job]]:
    """The lanes of partitions whose window is full of stuck keys' messages."""
    group, found = dispatcher.group, []
    partitions: defaultdict[object, list[Sequence[Job]]] = defaultdict(list)
    for lane in stuck:
        # Many slow keys that fill a window between them are only a busy worker.
        if len(lane) > 1 or _failing(lane[0]):
            partitions[lane[0].session, lane[0].delivery.partition].append(lane)
    for lanes in partitions.values():
        sizes = [len(job.delivery.body) for lane in lanes for job in lane]
        heavy = sum(sizes) >= group.prefetch_bytes / group.topic.partitions
        if heavy or len(sizes) >= lanes[0][0].session.partition_window:
            found += lanes
    return found


def _listed(lanes: list[Sequence[Job]]) -> str:
    def one(job: Job) -> str:
        attempt = job.attempt
        key = attempt.headers.get(wire.KEY, "")[:100]
        where = f"partition {job.delivery.partition}, message {attempt.id[:100]!r}"
        return f"key {key!r} ({where}, attempt {attempt.number})"

    longest = sorted(lanes, key=len, reverse=True)[:_NAMED]
    more = f" and {len(lanes) - _NAMED:,} more" if len(lanes) > _NAMED else ""
    return ", ".join(one(lane[0]) for lane in longest) + more
