"""Watching a group's backlog: for the gauges, and to warn before retention removes it."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import math
import time
from collections.abc import Iterable

from unibus._codec import wire
from unibus._engine.consume.dispatcher import Dispatcher
from unibus._engine.consume.job import Job
from unibus._engine.services import Services
from unibus.driver import Stats
from unibus.errors import UnibusError

_COUNT_INTERVAL = 15.0
_LOOK_INTERVAL = 1.0
NEAR_RETENTION = 0.75
"""The share of its retention at which a backlog's age is warned of."""


async def watch_backlog(services: Services, dispatcher: Dispatcher) -> None:
    """Runs until cancelled. The broker is asked only for metrics, or if a held message is old."""
    telemetry, connection, group = services.telemetry, services.connection, dispatcher.group
    label, retention = dispatcher.subscription.label, group.topic.retention
    interval, counted_at = min(_COUNT_INTERVAL, retention / 10), -math.inf
    with telemetry.backlog(group.topic.name, group.name) as report:
        while True:
            if time.monotonic() - counted_at >= interval:
                held = _oldest_age(dispatcher.jobs, services.clock.now())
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
                    services.warnings.show(label, "retention", text)
                else:
                    services.warnings.hide(label, "retention")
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
