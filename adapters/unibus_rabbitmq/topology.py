"""Declaring, describing and deleting exchanges and queues."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial

from unibus.driver import EARLY_LOSS, Config, GroupSpec, Resource, TopicSpec, Transport, Unsupported
from unibus.driver.tasks import gather_all
from unibus.errors import AccessDenied, BrokerError, Busy, ConfigError, Disconnected, NotFound
from unibus_rabbitmq import layout
from unibus_rabbitmq.catalog import Catalog
from unibus_rabbitmq.client.connection import AmqpConnection, Dialer
from unibus_rabbitmq.client.errors import differing_argument
from unibus_rabbitmq.names import TIERS, GroupNames, TopicNames, partitions
from unibus_rabbitmq.replay import HandOver, History
from unibus_rabbitmq.versions import fault_of, times_classic_queues, version_of

LOCK_HEARTBEAT = 5
LOCK_POLL = 0.25


class Topology(Transport):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._dialer = Dialer(config)
        self._shared: dict[str, AmqpConnection] = {}
        self._seen: dict[str, TopicSpec] = {}
        """The topics as last read, which are the best guess at how they are now."""

    def _connection(self, purpose: str) -> AmqpConnection:
        if (connection := self._shared.get(purpose)) is None:
            raise Disconnected(f"Not connected to RabbitMQ at {self.config.url}.")
        return connection

    @property
    def control(self) -> AmqpConnection:
        return self._connection("control")

    @property
    def publishing(self) -> AmqpConnection:
        return self._connection("publish")

    def _catalog(self, topic: str) -> Catalog:
        queue = TopicNames(self.config, topic).catalog
        return Catalog(self.control, self.publishing, queue, topic)

    def history(self, group: GroupSpec) -> History:
        names = TopicNames(self.config, group.topic.name)
        lost = partial(self.config.notices.lost, group, None)
        return History(self.control, self.publishing, names, group.topic, lost)

    async def names(self, group: GroupSpec) -> GroupNames:
        """A group's names now. Only an ordered one's depend on its format."""
        format_1 = group.topic.ordered and not group.temporary
        if format_1:
            try:
                format_1 = not await self.is_complete(group)
            except AccessDenied as error:
                # An account whose rights name each resource of format 1 may not even ask.
                if fault := fault_of(self.control):
                    raise AccessDenied(f"{error} {fault}") from None
        return GroupNames.of(self.config, group, format_1=format_1)

    async def is_complete(self, group: GroupSpec) -> bool:
        """Whether a group has been made in format 2."""
        return await self.control.has_exchange(self._marker(group))

    async def has_delayed_queue(self, group: GroupSpec, names: GroupNames) -> bool:
        if layout.diverts_delays(self.config, group.topic) and not group.temporary:
            with suppress(AccessDenied):
                return await self.control.has_queue(names.delayed)
        return False

    async def describe(self, topic: str, guess: TopicSpec | None = None) -> TopicSpec | None:
        names = TopicNames(self.config, topic)
        if not await self.control.has_exchange(names.exchange):
            return None
        if names.bound:
            return TopicSpec(topic)
        # A marker confirms a guess without read access, and while the stream has no leader.
        guess = guess or self._seen.get(topic) or TopicSpec(topic)
        marked = await self.control.has_exchange(names.marker(guess))
        spec = guess if marked else await self._catalog(topic).settings()
        if spec is not None:
            self._seen[topic] = spec
        return spec

    async def declare_topic(self, topic: TopicSpec) -> TopicSpec:
        names = TopicNames(self.config, topic.name)
        sources = layout.options_of(self.config, topic.name).sources
        if topic.ordered and (names.bound or sources):
            raise Unsupported(
                f'The ordered topic "{topic.name}" cannot be bound to an existing exchange: on '
                "rabbitmq its routing keys must be partitions."
            )
        if names.bound and sources:
            raise ConfigError(
                f'The topic "{topic.name}" has the option sources, but is bound to the exchange '
                f'"{names.exchange}", which is never reconfigured. Use one or the other.'
            )
        found = await self.describe(topic.name, topic)
        if names.bound:
            if found is None:
                raise NotFound(
                    f'The topic "{topic.name}" is bound to the exchange "{names.exchange}", '
                    "which does not exist."
                )
            found = topic
            await self.create(layout.catalog_queue(self.config, topic.name))
        elif found is None or not await self.control.has_queue(names.catalog):
            # Under the lock, or the loser of a race could bring the early queue back.
            early = found is None and topic.keeps_early
            async with self._locked(names.lock) if early else nullcontext():
                found = await self._create_topic(found or topic, early=early)
        elif topic.keeps_early:
            await self._bind_early(names)
        await self.create(*layout.extras(self.config, found))
        return found

    async def _create_topic(self, topic: TopicSpec, *, early: bool) -> TopicSpec:
        names, catalog = TopicNames(self.config, topic.name), self._catalog(topic.name)
        await self.create(layout.catalog_queue(self.config, topic.name))
        contents = await catalog.propose(topic)
        stored = contents.topic or topic
        if early and stored.durable and not contents.groups:
            with suppress(AccessDenied):
                await self.create(layout.early_queue(self.config, stored))
        # The exchange comes last, so that whoever sees it can read the rest.
        await self.create(layout.marker(names.marker(stored)), layout.topic_exchange(names))
        await self._bind_early(names)
        # If someone deleted the exchange, its bindings went with it.
        for group in contents.groups:
            with suppress(NotFound):  # The catalog also lists groups that have been deleted.
                spec = GroupSpec(stored, group)
                await self._bind(spec, await self.names(spec))
        if contents.groups and await self.control.has_queue(names.history):
            await self.create(*layout.topic_bindings(names, names.history, None))
        self._seen[topic.name] = stored
        return stored

    async def _bind_early(self, names: TopicNames) -> None:
        with suppress(NotFound, AccessDenied):
            if await self.control.has_queue(names.early):
                await self.create(*layout.topic_bindings(names, names.early, None))

    async def count_early(self, topic: TopicSpec) -> int | None:
        with suppress(NotFound):
            return await self.control.count(TopicNames(self.config, topic.name).early)
        return None

    async def hand_over(self, topic: TopicSpec, groups: Sequence[GroupSpec]) -> None:
        names = TopicNames(self.config, topic.name)
        # The topic's history feeds a group with a start, and its owner a bound queue.
        heirs = [g for g in groups if not self.config.resource(topic.name, g.name)]
        heirs = [group for group in heirs if group.start is None]
        await gather_all(self.declare_group(group) for group in groups if group not in heirs)
        made = await gather_all(map(self._make_group, heirs))

        async def connect() -> None:
            await gather_all(self._connect(g, *each) for g, each in zip(heirs, made, strict=True))

        async with self._locked(names.lock) as locked:
            if await self.count_early(topic) is None:
                await connect()
                return
            move = HandOver(locked, self.publishing, names, topic, [each[0] for each in made])
            await move.run(connect)
        for group in heirs if move.overflowed else ():
            self.config.notices.lost(group, None, EARLY_LOSS)

    async def declare_group(self, group: GroupSpec) -> None:
        await self._connect(group, *await self._make_group(group))

    async def _make_group(self, group: GroupSpec) -> tuple[GroupNames, bool]:
        """Make a group's queues. Returns their names, and whether the group is new."""
        topic, complete = group.topic, await self.is_complete(group)
        format_1 = not complete and await self._has_format_1(group)
        names = GroupNames.of(self.config, group, format_1=format_1)
        timed = times_classic_queues(version_of(self.control))
        main = layout.main_queues(self.config, group, names, timed=timed)
        side = layout.side_queues(self.config, group, names)
        if names.existing and not await self.control.has_queue(names.existing):
            raise NotFound(
                f'The group "{group.name}" on "{topic.name}" is bound to the queue '
                f'"{names.existing}", which does not exist.'
            )
        # A topic that was given by name has only been described.
        await self.create(*layout.extras(self.config, topic))
        if unstarted := await self._unstarted(group, names):
            await self.history(group).require()
        # Enrolled before anything is made, so that `delete_topic` finds even half a group.
        # Queues prove no enrolment: a worker can restore them while their topic is being deleted.
        catalog, new = self._catalog(topic.name), not (complete or format_1)
        if new or await catalog.lacks(group):
            if not await self.control.has_queue(catalog.queue):
                await self.declare_topic(topic)
            await catalog.enrol(group)
        if new and not (group.in_full or topic.ordered):
            with suppress(AccessDenied):  # An account whose rights name each resource of the plan.
                await self.create(layout.marker(self._marker(group, "lean")))
        if marked := not topic.ordered and await self._is_marked(group):
            side = [queue for queue in side if queue.name not in names.late_queues]
        if complete:
            await self._report_missing(group, main + side)
        await self.create(side[0])
        await gather_all(map(self.create, side[1:] if unstarted else side[1:] + main))
        if unstarted:
            await self._start(group, names, main)
        if marked and (group.in_full or not await self.is_lean(group)):
            await self.grow(group, marked=True)
        return names, new

    def _marker(self, group: GroupSpec, kind: str = "group") -> str:
        return TopicNames(self.config, group.topic.name).group_marker(group.name, kind)

    async def _is_marked(self, group: GroupSpec) -> bool:
        with suppress(AccessDenied):
            return await self.control.has_exchange(self._marker(group, "lean"))
        return False

    async def is_lean(self, group: GroupSpec) -> bool:
        """Whether a group lacks its `late_queues` because it has never needed them."""
        last = GroupNames.of(self.config, group).late_queues[-1]
        if group.topic.ordered or group.temporary or await self.control.has_queue(last):
            return False
        return await self._is_marked(group)

    async def grow(self, group: GroupSpec, *, marked: bool = False) -> None:
        """Make a lean group's `late_queues`, the last one last. Many processes may race."""
        if not (marked or await self.is_lean(group)):
            return
        if not self.config.provision:
            raise NotFound(f'"{group.name}" has no queues for retries yet. Run "unibus declare".')
        names = GroupNames.of(self.config, group)
        queues = {queue.name: queue for queue in layout.side_queues(self.config, group, names)}
        *waits, last = (queues[name] for name in names.late_queues)
        await gather_all(map(self.create, waits))
        await self.create(last)
        await self.control.delete(exchanges=[self._marker(group, "lean")])

    async def _connect(self, group: GroupSpec, names: GroupNames, new: bool) -> None:
        await self._bind(group, names)
        if new:
            await self.create(layout.marker(self._marker(group)))

    async def _has_format_1(self, group: GroupSpec) -> bool:
        """`dropped` is made first and asked for last, or half a new group would pass for one."""
        names = GroupNames.of(self.config, group, format_1=True)
        first = [queue.name for queue in layout.main_queues(self.config, group, names)[:1]]
        for queue in (names.side_queue("dead"), *first):
            if await self.control.has_queue(queue):
                # An ordered group has other names in format 2, and `dropped` in both.
                return names.ordered or not await self.control.has_queue(names.dropped)
        return False

    async def _report_missing(self, group: GroupSpec, expected: list[Resource]) -> None:
        """Say which queues of a complete group are gone, before they are made again."""
        # A group can be complete, and older than its journal.
        queues = [q.name for q in expected if not q.name.endswith(("/trial", "/aside"))]
        found = await gather_all(map(self.control.has_queue, queues))
        if missing := [queue for queue, there in zip(queues, found, strict=True) if not there]:
            deleted = f"deleted {', '.join(missing)} with whatever was there"
            self.config.notices.lost(group, None, f"a policy's expires, or an operator, {deleted}")

    async def _unstarted(self, group: GroupSpec, names: GroupNames) -> bool:
        """Whether a group asks for a past that it has not been given."""
        if group.start is None:
            return False
        if names.existing:
            raise Unsupported(
                f'The group "{group.name}" is bound to the queue "{names.existing}", which began '
                "without it, so it cannot have a start. Replay it instead."
            )
        # In this order, because the flag is raised before the queue is made.
        made = await self.control.has_queue(names.queue(partitions(group.topic)[0]))
        return not made or await self.control.has_queue(names.starting)

    async def _start(self, group: GroupSpec, names: GroupNames, main: list[Resource]) -> None:
        """Create a group with its past: once, however many race, and afresh after a crash."""
        async with self._locked(names.lock):
            if not await self._unstarted(group, names):
                return
            await self.create(layout.starting_flag(names))
            await gather_all(self.control.delete(queue.name) for queue in main)
            await gather_all(map(self.create, main))
            bind = partial(self._bind, group, names)
            await self.history(group).fill(names.queue, group.start or 0, bind)
            await self.control.delete(names.starting)

    @asynccontextmanager
    async def _locked(self, name: str) -> AsyncIterator[AmqpConnection]:
        """An exclusive queue is a lock that ends with its connection."""
        connection = await self._dialer.connect("lock", LOCK_HEARTBEAT)
        try:
            while True:
                with suppress(Busy):
                    async with connection.borrow() as channel:
                        await channel.queue_declare(
                            name, exclusive=True, arguments={"x-queue-type": "classic"}
                        )
                    break
                await asyncio.sleep(LOCK_POLL)
            yield connection
        finally:
            await connection.close()

    async def rewind(self, group: GroupSpec, since: float) -> None:
        names, history = await self.names(group), self.history(group)
        for partition in partitions(group.topic):
            await self.control.count(names.queue(partition))
        await history.require()
        await history.rewind(names.queue, since)

    async def delete_group(self, topic: str, group: str) -> None:
        spec = await self.describe(topic)
        if spec is None and not TopicNames(self.config, topic).bound:
            spec = await self._catalog(topic).settings()
        await self._delete_group(topic, group, spec.partitions if spec and spec.ordered else 0)

    async def delete_topic(self, topic: str) -> None:
        names = TopicNames(self.config, topic)
        exchanges = [] if names.bound else [names.exchange, names.later, names.now]
        if await self.control.has_queue(names.catalog):
            contents = await self._catalog(topic).contents()
            for group, count in contents.groups.items():
                await self._delete_group(topic, group, count)
            if contents.topic is not None:
                exchanges.append(names.marker(contents.topic))
        await self.control.delete(names.early, names.history, names.catalog, exchanges=exchanges)
        self._seen.pop(topic, None)

    async def _delete_group(self, topic: str, group: str, count: int) -> None:
        spec = GroupSpec(TopicSpec(topic), group)
        own = GroupNames(GroupNames.of(self.config, spec).stem)  # Never a queue that is bound.
        queues = [own.side_queue("dead"), own.side_queue("trial"), own.starting]
        if count:
            v2 = replace(own, ordered=True)
            queues += [*map(own.queue, range(count)), *map(v2.queue, range(count))]
            queues += [v2.side_queue("dead"), v2.side_queue("aside")]
        else:
            queues += [*map(own.tier, TIERS), own.delayed, own.queue(None)]
        await self.control.delete(exchanges=[self._marker(spec)])
        with suppress(AccessDenied):  # Then the group was never lean.
            await self.control.delete(exchanges=[self._marker(spec, "lean")])
        await gather_all(map(self.control.delete, queues))
        await self.control.delete(own.dropped)

    async def create(self, *resources: Resource) -> None:
        """Make each in turn. One that exists stays as it is."""
        for resource in resources:
            if resource.kind == "binding":
                await self.control.bind([resource])
                continue
            # RabbitMQ 3.13 answers the loser of a race before the stream runs, and then drops the
            # connection that uses it.
            racy = resource.kind == "stream" and version_of(self.control) < (4, 0)
            async with self._locked(f"{resource.name}/lock") if racy else nullcontext():
                await self._declare(resource)

    async def _declare(self, resource: Resource) -> None:
        name, settings = resource.name, resource.settings
        options = {"durable": True, "arguments": settings["arguments"]}
        kind = "exchange" if "type" in settings else "queue"
        try:
            async with self.control.borrow() as channel:
                if kind == "exchange":
                    options |= {"exchange_type": settings["type"], "internal": settings["internal"]}
                    await channel.exchange_declare(name, **options)
                else:
                    await channel.queue_declare(name, **options)
        except BrokerError as error:
            if (argument := differing_argument(error)) is None:
                raise
            if argument not in layout.tolerated(resource):
                raise ConfigError(
                    f'The {kind} "{name}" exists with another {argument}, and was left as it is. '
                    "Make the options agree, delete it, or bind to it with the setting resources. "
                    f"({error})"
                ) from None

    async def _bind(self, group: GroupSpec, names: GroupNames) -> None:
        topic = TopicNames(self.config, group.topic.name)
        if diverted := await self.has_delayed_queue(group, names):
            await self.create(*layout.diversion(topic))
        await self.create(*layout.bindings(topic, group, names, diverted=diverted))
