"""A namespace's groups: listing them, and counting them once or over time."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import AsyncGenerator, Container, Mapping, Sequence
from dataclasses import dataclass, field

from unibus import Bus, Message, NotFound, Stats, UnibusError
from unibus._admin import KeyStatus, operations
from unibus._admin.application import Group
from unibus._admin.trend import Trend
from unibus._api.schedule import KEY, schedule_topic
from unibus._api.status import GroupInfo
from unibus._api.topic import encryption_record, reply_topic
from unibus._util.text import suggest


@dataclass(frozen=True)
class Count:
    stats: Stats = field(default_factory=Stats)
    retention: float = 0.0
    """For how many seconds the topic keeps a message."""
    near_retention: bool | None = None
    """Whether waiting messages will soon be removed. None if their age is unknown."""
    keys: Sequence[KeyStatus] = ()
    error: UnibusError | None = None
    """Why nothing else is known."""


async def count(
    bus: Bus, groups: Sequence[Group], keys_of: Container[Group] = ()
) -> dict[Group, Count]:
    """Each group's counts, and for some the keys that are aside, which can take another pass."""
    engine, few_at_once = operations(bus), asyncio.Semaphore(8)

    async def one(group: Group) -> Count:
        try:
            async with few_at_once:
                stats, retention, near = await engine.count(*group)
                listed = stats.keys_aside and group in keys_of
                keys = await engine.keys_aside(*group) if listed else ()
                return Count(stats, retention, near, keys)
        except UnibusError as error:
            return Count(error=error)

    return dict(zip(groups, await asyncio.gather(*map(one, groups)), strict=True))


async def watch(
    bus: Bus, groups: Sequence[Group], interval: float, *, flow: bool = False
) -> AsyncGenerator[Mapping[Group, Trend], None]:
    """Yield the groups' trends after each sample. Raises `NotFound` if none of them exists.

    `flow` adds the rates in and out, by receiving every new message. It runs the bus, which must
    have no handlers, until the generator is closed.
    """
    trends = {name: Trend() for name in groups}
    results = await count(bus, groups)
    if results and all(isinstance(result.error, NotFound) for result in results.values()):
        raise NotFound(str(results[groups[0]].error))
    # Only topics that exist, because subscribing would create the others.
    found = {topic for (topic, _), result in results.items() if not result.error}
    published = Counter(dict.fromkeys(found if flow else (), 0))

    async def note(message: Message[bytes]) -> None:
        published[message.topic] += 1

    operations(bus).observe()
    for topic in published:
        bus.subscribe(topic, group=None, concurrency=256)(note)
    async with bus.running() if flow else bus:
        for number in itertools.count():
            if number or published:
                results = await count(bus, groups)
            now, on_hold = time.monotonic(), await operations(bus).paused()
            for name, trend in trends.items():
                trend.paused, result = name in on_hold, results[name]
                if result.error:
                    trend.fail(now, str(result.error))
                else:
                    trend.add(now, result.stats, published.get(name[0]))
                    trend.retention, trend.near_retention = result.retention, result.near_retention
            yield trends
            await asyncio.sleep(interval)


@dataclass(frozen=True)
class GroupStatus:
    info: GroupInfo
    """Its names, whether it is paused, and its live workers with their health."""
    count: Count

    @property
    def workers(self) -> int | None:
        return None if self.info.workers is None else len(self.info.workers)

    @property
    def unattended(self) -> bool:
        """Messages wait, and no worker has announced itself."""
        stats = self.count.stats
        return self.info.workers == () and bool(stats.ready or stats.in_flight or stats.delayed)


async def directory(bus: Bus, topic: str | None = None) -> dict[str, list[GroupInfo]]:
    """Each topic, or one, with its groups. It counts nothing. `NotFound` for a wrong name."""
    found = await operations(bus).directory()
    if topic is not None:
        if topic not in found:
            await operations(bus).topic(topic)
        return {topic: found.get(topic, [])}
    own = {beside(name).name for name in found for beside in (reply_topic, encryption_record)}
    return {topic: groups for topic, groups in found.items() if groups or topic not in own}


async def overview(
    bus: Bus, topic: str | None = None, without_keys: Container[Group] = ()
) -> dict[str, list[GroupStatus]]:
    """The directory, or one topic of it, with counts. Raises `NotFound` for a wrong name."""
    found = await directory(bus, topic)
    names = [(info.topic, info.group) for groups in found.values() for info in groups]
    counts = await count(bus, names, {name for name in names if name not in without_keys})
    return {
        name: [GroupStatus(info, counts[name, info.group]) for info in groups]
        for name, groups in found.items()
    }


async def run_now(bus: Bus, name: str) -> GroupInfo:
    """Have a schedule run once more, with the present as its tick."""
    topic, infos = schedule_topic(name), await bus.groups()
    for info in infos:
        if (info.topic, info.group) == (topic.name, name):
            await bus.publish(topic, bus.now(), key=KEY)
            return info
    hint = suggest(name, known) if (known := [i.group for i in infos if i.schedule]) else ""
    raise NotFound(f'There is no schedule "{name}" in namespace "{bus.namespace}".{hint}')


async def group_names(bus: Bus, topic: str | None = None) -> list[Group]:
    """Every group, or those of one topic. Raises `NotFound` if there is none."""
    found = await directory(bus, topic)
    if not (names := [(info.topic, info.group) for groups in found.values() for info in groups]):
        where = f'in namespace "{bus.namespace}"' if topic is None else f'on the topic "{topic}"'
        raise NotFound(f"Found no groups {where}.")
    return names
