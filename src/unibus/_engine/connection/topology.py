"""Topics and groups on the broker: finding, declaring and restoring them."""

from __future__ import annotations

import asyncio
import functools
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from unibus._api.topic import Topic, spec_of
from unibus._engine.connection.connection import Connection
from unibus._util.logs import log
from unibus._util.text import suggest
from unibus.driver import Destination, GroupSpec, SideQueue, TopicSpec, topic_of
from unibus.errors import AccessDenied, NotFound, TopicMismatch


@dataclass
class Declared:
    topic: TopicSpec
    groups: dict[str, GroupSpec] = field(default_factory=dict)


class Topology:
    """The one record of what this bus has declared or found on one broker."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._transport = connection.transport
        self._config = connection.backend.config
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self.restores = True
        self.declared: dict[str, Declared] = {}
        self._found: dict[TopicSpec | str, TopicSpec] = {}
        """By how the application names or defines it, each topic that agrees with the broker."""

    def known(self, topic: Topic[Any] | str) -> TopicSpec | None:
        """The topic on the broker, if it has been looked up and agrees."""
        return self._found.get(topic if isinstance(topic, str) else spec_of(topic))

    async def topic(self, topic: Topic[Any] | str, *, publishing: bool = False) -> TopicSpec:
        """The topic on the broker, created if need be. A bare name takes it as it finds it."""
        wanted = topic if isinstance(topic, str) else spec_of(topic)
        async with self._locks[topic if isinstance(topic, str) else topic.name]:
            if wanted not in self._found:
                establish = functools.partial(self._establish, wanted, publishing=publishing)
                self._found[wanted] = await self._connection.call(establish)
            return self._found[wanted]

    async def existing(self, name: str) -> TopicSpec:
        """The topic on the broker, which this never creates."""
        found = await self._connection.call(lambda: self._transport.describe(name))
        if found is None:
            raise self._missing(name)
        return found

    async def declare(self, group: GroupSpec) -> None:
        """Make sure that a group exists, where the bus may provision."""
        self._connection.conditions.clear(group.topic, "unread")
        if self._config.provision and not group.temporary:
            await self._connection.call(lambda: self._transport.declare_group(group))
        self._record(group)

    def group(self, topic: str, name: str) -> GroupSpec | None:
        """A group that this bus has declared."""
        return self.declared[topic].groups.get(name) if topic in self.declared else None

    def _record(self, target: TopicSpec | GroupSpec) -> None:
        topic = topic_of(target)
        declared = self.declared.setdefault(topic.name, Declared(topic))
        if isinstance(target, GroupSpec) and not target.temporary:
            declared.groups[target.name] = target

    async def restore(self, destination: Destination) -> None:
        """Declare again what a destination needs, after some of it went missing."""
        if not (self._config.provision and self.restores):
            return
        target = destination.group if isinstance(destination, SideQueue) else destination
        topic = topic_of(destination)
        async with self._locks[topic.name]:
            try:
                await self._connection.once(lambda: self._establish(topic))
            except TopicMismatch:
                self.forget(topic.name)
                raise
        if isinstance(target, GroupSpec) and not target.temporary:
            await self._connection.once(lambda: self._transport.declare_group(target))
        self._record(target)

    def forget(self, name: str, group: str | None = None) -> None:
        """Have a group, or a topic with its groups, declared again when it is next needed."""
        if group is not None:
            if name in self.declared:
                self.declared[name].groups.pop(group, None)
            return
        self.declared.pop(name, None)
        for key in [key for key, spec in self._found.items() if spec.name == name]:
            del self._found[key]

    async def _establish(self, wanted: TopicSpec | str, *, publishing: bool = False) -> TopicSpec:
        spec = TopicSpec(wanted) if isinstance(wanted, str) else wanted
        self._connection.backend.require_topic(spec)
        found = None
        if isinstance(wanted, str) or not self._config.provision:
            try:
                found = await self._transport.describe(spec.name)
            except AccessDenied:
                # An account that may only send and receive has to take the application's word.
                if self._config.provision or isinstance(wanted, str):
                    raise
                return spec
        if found is None:
            if not self._config.provision:
                raise self._missing(spec.name)
            found = await self._transport.declare_topic(spec)
            if publishing and isinstance(wanted, str):
                self._warn_unread(found)
        if not isinstance(wanted, str):
            self.compare(wanted, found)
        return found

    def _warn_unread(self, topic: TopicSpec) -> None:
        others = {spec.name for spec in self._found.values()}
        hint = suggest(topic.name, others) if others else ""
        text = (
            "A publish to this name has created the topic. It has no group, so nobody gets its "
            f"messages until one is declared.{hint if hint.endswith('?') else ''}"
        )
        self._connection.conditions.warn(topic, "unread", text)

    def compare(self, wanted: TopicSpec, found: TopicSpec) -> None:
        """Raise `TopicMismatch` unless the application's topic can be the broker's."""
        foreign = self._config.resource(wanted.name) is not None
        # Someone else's topic does not say whether unibus would call it durable.
        if not wanted.fits(replace(found, durable=wanted.durable) if foreign else found):
            raise TopicMismatch(
                f'Topic "{wanted.name}" has {wanted.shape()} here, but {found.shape()} on the '
                "broker. Make them agree, use a new name, or delete the topic."
            )
        if abs(wanted.retention - found.retention) >= 1 and not foreign:
            log.warning(
                'Topic "%s" keeps the retention that it has on the broker, %g s, not %g s.',
                *(wanted.name, found.retention, wanted.retention),
                extra={"topic": wanted.name},
            )

    def _missing(self, name: str) -> NotFound:
        hint = "" if self._config.provision else ' Provisioning is off: run "unibus declare".'
        return NotFound(
            f'There is no topic "{name}" in namespace "{self._config.namespace}".{hint}'
        )
