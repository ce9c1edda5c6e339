"""Topics and groups on the broker: finding, declaring and restoring them."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from unibus._api.topic import Topic, spec_of
from unibus._engine.connection.connection import Connection
from unibus._util.logs import log
from unibus.driver import Destination, GroupSpec, SideQueue, TopicSpec, Unsupported, topic_of
from unibus.errors import AccessDenied, BrokerError, ConfigError, NotFound, TopicMismatch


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
        self.replace: Callable[[TopicSpec], Awaitable[bool]] = lambda _: asyncio.sleep(0, False)
        self.guessed: set[str] = set()
        """The topics that a bare name has created."""
        self._few_at_once = asyncio.Semaphore(4)
        self.dropping: set[str] = set()
        """The topics that a bare name has created, and whose early messages the broker drops."""
        self.declared: dict[str, Declared] = {}
        self._found: dict[TopicSpec | str, TopicSpec] = {}
        """By how the application names or defines it, each topic that agrees with the broker."""

    def known(self, topic: Topic[Any] | str) -> TopicSpec | None:
        """The topic on the broker, if it has been looked up and agrees."""
        return self._found.get(topic if isinstance(topic, str) else spec_of(topic))

    def names(self) -> set[str]:
        return {spec.name for spec in self._found.values()}

    async def topic(self, topic: Topic[Any] | str) -> TopicSpec:
        """The topic on the broker, created if need be. A bare name takes it as it finds it."""
        wanted = topic if isinstance(topic, str) else spec_of(topic)
        async with self._locks[topic if isinstance(topic, str) else topic.name]:
            if wanted not in self._found:
                self._found[wanted] = await self._look_up(wanted)
            return self._found[wanted]

    async def _look_up(self, wanted: TopicSpec | str) -> TopicSpec:
        establish = partial(self._connection.call, lambda: self._establish(wanted))
        if isinstance(wanted, str):
            return await establish()
        try:
            found = await establish()
            if not (self.difference(wanted, found) and await self.replace(wanted)):
                return await self._grow(wanted, found)
        except TopicMismatch:
            if not await self.replace(wanted):
                raise
        return await self._grow(wanted, await establish())

    async def existing(self, name: str) -> TopicSpec:
        """The topic on the broker, which this never creates."""
        if (found := await self._connection.call(lambda: self._transport.describe(name))) is None:
            raise self._missing(name)
        return found

    async def declare(self, group: GroupSpec) -> None:
        """Make sure that a group exists, on a topic that keeps no early messages."""
        async with self._few_at_once:
            await self._connection.call(lambda: self._transport.declare_group(group))
        self.record(group)

    async def keeps_early(self, topic: TopicSpec) -> bool:
        """Whether the topic is waiting for its first groups. One try."""
        if topic.durable:
            # An account whose rights name each resource could not have had them kept either.
            with suppress(AccessDenied):
                return await self._transport.count_early(topic) is not None
        return False

    async def hand_over(self, topic: TopicSpec, groups: Sequence[GroupSpec]) -> None:
        """Declare a topic's first groups. One try."""
        await self._transport.hand_over(topic, groups)
        self.record(*groups)

    async def restore_groups(self, group: GroupSpec, among: Iterable[GroupSpec]) -> None:
        """Declare a group, or if its topic is new, all of them. One try."""
        once, topic = self._connection.once, group.topic
        if await once(lambda: self.keeps_early(topic)):
            groups = list(({each.name: each for each in among} | {group.name: group}).values())
            await once(lambda: self.hand_over(topic, groups), None)
        else:
            await once(lambda: self._transport.declare_group(group))
            self.record(group)

    def groups_of(self, topic: str) -> Mapping[str, GroupSpec]:
        """The groups that this bus has declared."""
        return self.declared[topic].groups if topic in self.declared else {}

    def has(self, group: GroupSpec) -> bool:
        """Whether declaring this group would add nothing."""
        found = self.groups_of(group.topic.name).get(group.name)
        return found is not None and (group.by_proxy or not found.by_proxy)

    def record(self, *targets: TopicSpec | GroupSpec) -> None:
        for target in targets:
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
        known = list(self.groups_of(topic.name).values())
        if isinstance(target, TopicSpec):
            for group in known:
                if group.by_proxy:
                    await self.restore_groups(group, known)
        elif not target.temporary:
            await self.restore_groups(target, known)
        self.record(target)

    def forget(self, name: str, group: str | None = None) -> None:
        """Have a group, or a topic with its groups, declared again when it is next needed."""
        if group is not None:
            if name in self.declared:
                self.declared[name].groups.pop(group, None)
            return
        self.declared.pop(name, None)
        for key in [key for key, spec in self._found.items() if spec.name == name]:
            del self._found[key]

    async def _establish(self, wanted: TopicSpec | str) -> TopicSpec:
        spec = TopicSpec(wanted, keeps_early=True) if isinstance(wanted, str) else wanted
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
            if isinstance(wanted, str):
                self.guessed.add(wanted)
                if not await self.keeps_early(found):
                    self.dropping.add(wanted)
        elif self._config.provision and await self.keeps_early(found):
            # Its creator may not yet have connected what keeps them, or have crashed before that.
            found = await self._transport.declare_topic(replace(found, keeps_early=True))
        if not isinstance(wanted, str):
            self.compare(wanted, found)
        return replace(found, keeps_early=spec.keeps_early and found.durable)

    def compare(self, wanted: TopicSpec, found: TopicSpec) -> None:
        """Raise `TopicMismatch` unless the application's topic can be the broker's."""
        foreign = self._config.resource(wanted.name) is not None
        # Someone else's topic does not say whether unibus would call it durable.
        if not wanted.fits(replace(found, durable=wanted.durable) if foreign else found):
            raise TopicMismatch(
                f'Topic "{wanted.name}" has {wanted.shape()} here, but {found.shape()} on the '
                "broker. Make them agree, use a new name, or delete the topic."
            )

    def difference(self, wanted: TopicSpec, found: TopicSpec) -> str | None:
        """How the settings that can change differ, unless the topic is someone else's."""
        parts = []
        if abs(wanted.retention - found.retention) >= 1:
            parts.append(f"a retention of {found.retention:g} s, not {wanted.retention:g} s")
        if wanted.partitions != found.partitions:
            parts.append(f"{found.partitions} partitions, not {wanted.partitions}")
        if not parts or self._config.resource(wanted.name) is not None:
            return None
        return f'On the broker, topic "{wanted.name}" has {", and ".join(parts)}.'

    async def apply(self, wanted: TopicSpec) -> None:
        """Give a topic these settings, even if messages go by that. Raises `Unsupported`."""
        self.compare(wanted, found := await self.existing(wanted.name))
        if difference := self.difference(wanted, found):
            try:
                await self._connection.call(lambda: self._transport.update_topic(wanted))
            except Unsupported as error:
                raise Unsupported(f"{difference} {error}") from None
            self.forget(wanted.name)

    async def _grow(self, wanted: TopicSpec, found: TopicSpec) -> TopicSpec:
        """Make the changes that can lose nothing, and log those that remain."""
        retention = max(wanted.retention, found.retention)
        partitions = max(wanted.partitions, found.partitions)
        grown = replace(found, retention=retention, partitions=partitions)
        remedy = '"unibus declare --apply" changes that.'
        if self._config.provision and self.difference(grown, found):
            try:
                await self._connection.call(lambda: self._transport.update_topic(grown))
                found = grown
            except (Unsupported, AccessDenied, ConfigError, BrokerError) as error:
                remedy = str(error)
        if difference := self.difference(wanted, found):
            log.warning("%s %s", difference, remedy, extra={"topic": wanted.name})
        return found

    def _missing(self, name: str) -> NotFound:
        hint = "" if self._config.provision else ' Provisioning is off: run "unibus declare".'
        return NotFound(
            f'There is no topic "{name}" in namespace "{self._config.namespace}".{hint}'
        )
