"""Counting many groups, once or over time."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass

from unibus._admin.application import Group
from unibus._admin.trend import Trend
from unibus._engine.consume.monitor import NEAR_RETENTION
from unibus.bus import Bus, engine_of
from unibus.driver import Stats
from unibus.errors import NotFound, UnibusError

_STATE_PATIENCE = 10.0


@dataclass(frozen=True)
class Count:
    stats: Stats
    retention: float
    """For how many seconds the topic keeps a message."""

    @property
    def near_retention(self) -> bool | None:
        """Whether waiting messages will soon be removed. None if their age is unknown."""
        age = self.stats.oldest_age
        return None if age is None else age > self.retention * NEAR_RETENTION


async def count(bus: Bus, groups: Sequence[Group]) -> list[Count | UnibusError]:
    """Each group's counts, or why there are none."""
    runtime, few_at_once = engine_of(bus).runtime(), asyncio.Semaphore(8)

    async def one(group: Group) -> Count | UnibusError:
        try:
            async with few_at_once:
                spec = await runtime.group(*group)
                stats = await runtime.stats(spec)
        except UnibusError as error:
            return error
        return Count(stats, spec.topic.retention)

    return await asyncio.gather(*map(one, groups))


async def paused(bus: Bus) -> set[Group]:
    """The groups that are known to be paused."""
    state = engine_of(bus).runtime().state
    if state.port is not None and time.monotonic() - state.read_at >= state.port.interval:
        with contextlib.suppress(UnibusError, TimeoutError):  # Then the last reading stands.
            async with asyncio.timeout(_STATE_PATIENCE):
                await state.exchange()
    return {name for name in state.snapshot.groups() if state.snapshot.paused("/".join(name))}


async def watch(
    bus: Bus, groups: Sequence[Group], interval: float, *, flow: bool = False
) -> AsyncGenerator[Mapping[Group, Trend], None]:
    """Yield the groups' trends after each sample. Raises `NotFound` if none of them exists.

    `flow` adds the rates in and out, by receiving every new message. It runs the bus, which must
    have no handlers, until the generator is closed.
    """
    trends = {name: Trend() for name in groups}
    results = await count(bus, groups)
    if results and all(isinstance(result, NotFound) for result in results):
        raise NotFound(str(results[0]))
    # Only topics that exist, because subscribing would create the others.
    found = {name[0] for name, r in zip(groups, results, strict=True) if isinstance(r, Count)}
    published = Counter(dict.fromkeys(found if flow else (), 0))
    for topic in published:
        _count_messages(bus, topic, published)
    async with bus.running() if flow else bus:
        for number in itertools.count():
            if number or published:
                results = await count(bus, groups)
            now, on_hold = time.monotonic(), await paused(bus)
            for (name, trend), result in zip(trends.items(), results, strict=True):
                trend.paused = name in on_hold
                if isinstance(result, UnibusError):
                    trend.fail(now, str(result))
                else:
                    trend.add(now, result.stats, published.get(name[0]))
                    trend.retention, trend.near_retention = result.retention, result.near_retention
            yield trends
            await asyncio.sleep(interval)


def _count_messages(bus: Bus, topic: str, published: Counter[str]) -> None:
    @bus.subscribe(topic, group=None, concurrency=256)
    async def note(body: bytes) -> None:
        published[topic] += 1


def being_read(bus: Bus, since: float) -> set[Group]:
    return engine_of(bus).runtime().side_queues.being_read(since)
