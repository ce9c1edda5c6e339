"""What a running subscription looks at from time to time: long calls, stuck keys, its backlog."""

import asyncio
import contextlib
import dataclasses
import math
import time
from collections.abc import Iterable, Mapping

from unibus._codec import wire
from unibus._engine.consume.dispatcher import Dispatcher
from unibus._engine.consume.job import Job
from unibus._engine.consume.lanes import Lanes
from unibus._engine.consume.renewal import keep_renewing
from unibus._engine.keys.notes import DEAD, Note
from unibus._engine.runtime import Runtime
from unibus.driver import Stats
from unibus.errors import UnibusError

STUCK_AFTER = 5.0
_NAMED = 5
_TROUBLE = ("retry", "later", "worker", "blob", "codec", "key", "store")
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
            tasks.create_task(_watch_keys(runtime, dispatcher, dispatcher.lanes))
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
                        stats = await connection.once(lambda: connection.stats(group))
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


async def _watch_keys(runtime: Runtime, dispatcher: Dispatcher, lanes: Lanes) -> None:
    """Name the keys that are in trouble, whether they are set aside or wait in this worker."""
    label, shared = dispatcher.subscription.label, runtime.connection.transport.shared_state
    try:
        while True:
            began = time.monotonic()
            with contextlib.suppress(UnibusError):
                notes = [job.note for lane in lanes if (job := lane[0]).note is not None]
                for session in list(dispatcher.sessions.values()):
                    notes += (Note.parse(key.note) for key in await session.keys_aside())
                since = runtime.clock.now() - STUCK_AFTER
                by_key = {note.headers.get(wire.KEY, ""): note for note in notes}
                held = {key: note for key, note in by_key.items() if note.reason == DEAD}
                stuck = {
                    k: n for k, n in by_key.items() if n.reason in _TROUBLE and n.since < since
                }
                for cause, found, text in (
                    ("held keys", held, "Held until a dead letter is redriven or purged"),
                    ("stuck keys", stuck, "Stuck on a message that keeps failing or waiting"),
                ):
                    if found:
                        runtime.conditions.show(label, cause, f"{text}: {_listed(found)}.")
                    else:
                        runtime.conditions.hide(label, cause)
            pause = max(shared.interval if shared else _LOOK_INTERVAL, _LOOK_INTERVAL)
            await asyncio.sleep(max(pause, min(100 * (time.monotonic() - began), _COUNT_INTERVAL)))
    finally:
        runtime.conditions.hide(label, "stuck keys")
        runtime.conditions.hide(label, "held keys")


def _listed(notes: Mapping[str, Note]) -> str:
    def one(key: str) -> str:
        headers = notes[key].headers
        id, attempt = headers.get(wire.ID, "")[:100], wire.attempt(headers)
        return f"key {key[:100]!r} (message {id!r}, attempt {attempt})"

    oldest = sorted(notes, key=lambda key: notes[key].since)[:_NAMED]
    more = f" and {len(notes) - _NAMED:,} more" if len(notes) > _NAMED else ""
    return ", ".join(map(one, oldest)) + more
