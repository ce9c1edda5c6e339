"""Naming the keys that hold up their later messages."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence

from unibus._codec import wire
from unibus._engine.consume.dispatcher import Dispatcher
from unibus._engine.consume.job import RUNNING, WAITING, Job
from unibus._engine.consume.lanes import Lanes
from unibus._engine.warnings import Warnings

STUCK_AFTER = 5.0
_NAMED = 5


async def watch_keys(warnings: Warnings, dispatcher: Dispatcher, lanes: Lanes) -> None:
    """Runs until cancelled. A failing key is always named, a slow one if it holds up others."""
    label, since = dispatcher.subscription.label, dict[Job, float]()
    try:
        while True:
            await asyncio.sleep(STUCK_AFTER / 5)
            now = time.monotonic()
            # A pause and a breaker stop every key, and have warnings of their own.
            begun = () if dispatcher.gates.holding else [lane for lane in lanes if _begun(lane[0])]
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
    return job.phase is WAITING or job.attempt.number > 1


def _begun(job: Job) -> bool:
    return job.phase is RUNNING or _failing(job)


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
