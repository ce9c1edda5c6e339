"""Topics and groups on the broker: finding, declaring and restoring them."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from typing import Any

from unibus.driver import Destination, GroupSpec, Shelf, TopicSpec
from unibus.errors import AccessDenied, NotFound, TopicMismatch
from unibus.runtime.link import Link
from unibus.runtime.trouble import log
from unibus.topic import Topic


class Catalog:
    """Remembers how the broker has each topic that this bus has used."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._transport = link.transport
        self._config = link.backend.config
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._found: dict[str, TopicSpec] = {}

    def known(self, topic: Topic[Any] | str) -> TopicSpec | None:
        """The topic on the broker, if it has been looked up and agrees."""
        return self._found.get(topic if isinstance(topic, str) else topic._identity)

    async def topic(self, topic: Topic[Any] | str) -> TopicSpec:
        """The topic on the broker, created if need be. A bare name takes it as it finds it."""
        wanted = topic if isinstance(topic, str) else topic._spec
        name, key = (topic, topic) if isinstance(topic, str) else (topic.name, topic._identity)
        async with self._locks[name]:
            if key not in self._found:
                self._found[key] = await self._link.call(lambda: self._establish(wanted))
            return self._found[key]

    async def existing(self, name: str) -> TopicSpec:
        """The topic on the broker, which this never creates."""
        found = await self._link.call(lambda: self._transport.describe(name))
        if found is None:
            raise self._missing(name)
        return found

    async def declare(self, group: GroupSpec) -> None:
        """Make sure that a group exists, where the bus may provision."""
        if self._config.provision and not group.temporary:
            await self._link.call(lambda: self._transport.declare_group(group))

    async def restore(self, destination: Destination) -> None:
        """Declare again what a destination needs, after some of it went missing."""
        if not self._config.provision:
            return
        target = destination.group if isinstance(destination, Shelf) else destination
        topic = target.topic if isinstance(target, GroupSpec) else target
        async with self._locks[topic.name]:
            try:
                await self._link.once(lambda: self._establish(topic))
            except TopicMismatch:
                self.forget(topic.name)
                raise
        if isinstance(target, GroupSpec) and not target.temporary:
            await self._link.once(lambda: self._transport.declare_group(target))

    def forget(self, name: str) -> None:
        for key in [key for key, spec in self._found.items() if spec.name == name]:
            del self._found[key]

    async def _establish(self, wanted: TopicSpec | str) -> TopicSpec:
        spec = TopicSpec(wanted) if isinstance(wanted, str) else wanted
        self._link.backend.require_topic(spec)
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
        if not isinstance(wanted, str):
            self._compare(wanted, found)
        return found

    def _compare(self, wanted: TopicSpec, found: TopicSpec) -> None:
        foreign = self._config.resource(wanted.name) is not None
        # Someone else's unordered topic can have any number of partitions.
        same_partitions = wanted.partitions == found.partitions or (foreign and not found.ordered)
        same_durability = wanted.durable == found.durable or foreign
        if not (wanted.ordered == found.ordered and same_partitions and same_durability):
            raise TopicMismatch(
                f'Topic "{wanted.name}" has {_shape(wanted)} here, but {_shape(found)} on the '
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


def _shape(topic: TopicSpec) -> str:
    return f"ordered={topic.ordered}, partitions={topic.partitions}, durable={topic.durable}"
