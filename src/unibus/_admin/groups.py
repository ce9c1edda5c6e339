"""A namespace's groups without the application's code: listing, pausing and resuming them."""

from __future__ import annotations

from dataclasses import dataclass

from unibus._admin.application import Group
from unibus._admin.stats import Count, count
from unibus._api.status import GroupInfo
from unibus._api.topic import reply_topic
from unibus.bus import Bus, engine_of
from unibus.errors import NotFound, UnibusError


@dataclass(frozen=True)
class GroupStatus:
    info: GroupInfo
    """Its names, whether it is paused, and its live workers with their health."""
    count: Count | UnibusError

    @property
    def unattended(self) -> bool:
        """Messages wait, and no worker has announced itself."""
        if self.info.workers != () or not isinstance(self.count, Count):
            return False
        stats = self.count.stats
        return bool(stats.ready or stats.in_flight or stats.delayed)


async def directory(bus: Bus, topic: str | None = None) -> dict[str, list[GroupInfo]]:
    """Each topic, or one, with its groups. It counts nothing. `NotFound` for a wrong name."""
    found = await engine_of(bus).runtime().state.directory()
    if topic is not None:
        if topic not in found:
            await engine_of(bus).runtime().topic(topic)
        return {topic: found.get(topic, [])}
    replies = {reply_topic(name).name for name in found}
    return {topic: groups for topic, groups in found.items() if groups or topic not in replies}


async def overview(bus: Bus, topic: str | None = None) -> dict[str, list[GroupStatus]]:
    """The directory, or one topic of it, with counts. Raises `NotFound` for a wrong name."""
    found = await directory(bus, topic)
    names = [(info.topic, info.group) for groups in found.values() for info in groups]
    counts = dict(zip(names, await count(bus, names), strict=True))
    return {
        name: [GroupStatus(info, counts[name, info.group]) for info in groups]
        for name, groups in found.items()
    }


async def group_names(bus: Bus, topic: str | None = None) -> list[Group]:
    """Every group, or those of one topic. Raises `NotFound` if there is none."""
    found = await directory(bus, topic)
    if not (names := [(info.topic, info.group) for groups in found.values() for info in groups]):
        where = f'in namespace "{bus.namespace}"' if topic is None else f'on the topic "{topic}"'
        raise NotFound(f"Found no groups {where}.")
    return names
