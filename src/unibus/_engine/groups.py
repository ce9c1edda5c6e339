"""Declaring a topic's groups: this bus's own, and those that it knows of for other services."""

import asyncio
import contextlib
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from unibus._api.topic import Topic
from unibus._engine.conditions import subject_of
from unibus._engine.connection.connection import Connection
from unibus._engine.connection.topology import Topology
from unibus._engine.state.store import StateStore
from unibus._util.text import suggest
from unibus.driver import GroupSpec, TopicSpec, UnibusError, gather_or_cancel
from unibus.settings import Settings

_PROBE_TIMEOUT = 2.0


def proxy_spec(topic: TopicSpec, group: str, settings: Settings) -> GroupSpec:
    """A group that is known only by name."""
    kept = settings.dead_letter_retention or math.inf
    return GroupSpec(topic, group, dead_retention=kept, by_proxy=True)


class Groups:
    def __init__(
        self, connection: Connection, topology: Topology, state: StateStore, settings: Settings
    ) -> None:
        self._connection, self._topology, self._state = connection, topology, state
        self._settings = settings
        self.listed = settings.provision
        """Whether the groups that it declares are entered in the shared state."""
        self.in_full = False
        """Whether it declares for workers that may be unable to create anything later."""
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._preparing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._ready: dict[tuple[TopicSpec, tuple[str, ...] | None], TopicSpec] = {}
        self._waiting: dict[str, TopicSpec] = {}
        """The topics whose early messages this bus has warned of."""

    async def declare(
        self, topic: TopicSpec, own: Sequence[GroupSpec], named: Sequence[str]
    ) -> list[str]:
        """Declare those that this bus has not yet. Returns the labels of those still to list."""
        async with self._locks[topic.name]:
            wanted = {name: proxy_spec(topic, name, self._settings) for name in named}
            wanted |= {group.name: group for group in own if not group.temporary}
            if not (new := [group for group in wanted.values() if not self._topology.has(group)]):
                return []
            new = [replace(group, in_full=self.in_full) for group in new]
            if not self._settings.provision:
                self._topology.record(*new)
                await self._warn_of_early(topic)
                return []
            self._connection.conditions.clear(topic, "unread")
            if await self._connection.call(lambda: self._topology.keeps_early(topic)):
                await self._hand_over(topic, new)
                return []
            await gather_or_cancel(map(self._topology.declare, new))
            return list(map(subject_of, new)) if self.listed else []

    async def _hand_over(self, topic: TopicSpec, groups: list[GroupSpec]) -> None:
        if self.listed:
            # Listed first, so that whoever finishes includes the groups of a declaration that
            # crashed or races it: both read after writing, and at least one sees the other.
            await self._state.enrol(map(subject_of, groups))
            listed = {name for on, name in self._state.snapshot.groups() if on == topic.name}
            others = sorted(listed - {group.name for group in groups})
            groups = groups + [proxy_spec(topic, name, self._settings) for name in others]
        await self._connection.call(lambda: self._topology.hand_over(topic, groups), None)

    def destination(self, topic: Topic[Any] | str) -> TopicSpec | None:
        """What `prepare` returned for publishing, while that holds."""
        spec = self._topology.known(topic)
        named = None if isinstance(topic, str) else topic.groups
        return spec if spec is not None and self._ready.get((spec, named)) is spec else None

    async def prepare(self, topic: Topic[Any] | str) -> TopicSpec:
        name, named = (topic, None) if isinstance(topic, str) else (topic.name, topic.groups)
        async with self._preparing[name]:  # Publishes go on in the order in which they came.
            spec = await self._topology.topic(topic)
            if self._ready.get((spec, named)) is not spec:
                if named and (labels := await self.declare(spec, (), named)):
                    await self._state.enrol(labels)
                if spec.keeps_early and not self._topology.groups_of(name):
                    await self._warn_of_early(spec)
                self._ready[spec, named] = spec
            return spec

    async def _warn_of_early(self, topic: TopicSpec) -> None:
        try:
            kept = await self._connection.once(lambda: self._topology.keeps_early(topic))
        except UnibusError:
            return  # A warning is not worth a failed publish.
        if kept:
            self._waiting[topic.name] = topic
            until = "one is declared" if self._settings.provision else '"unibus declare" names one'
            text = f"The topic has never had a group. Its messages are kept until {until}."
        elif topic.name in self._topology.dropping:
            text = "The topic is new, and nobody gets its messages until it has a group."
        else:
            return
        hint = suggest(topic.name, self._topology.names() - {topic.name})
        self._connection.conditions.warn(topic, "unread", text + hint * hint.endswith("?"))

    async def probe(self) -> None:
        """End the warnings about topics that another process has given a group."""

        async def look(topic: TopicSpec) -> None:
            with contextlib.suppress(UnibusError):
                once, keeps_early = self._connection.once, self._topology.keeps_early
                if not await once(lambda: keeps_early(topic), _PROBE_TIMEOUT):
                    self._waiting.pop(topic.name, None)
                    self._connection.conditions.clear(topic, "unread")

        await gather_or_cancel(map(look, list(self._waiting.values())))
