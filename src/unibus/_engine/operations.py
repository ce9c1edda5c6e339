"""All that `unibus._admin` may ask of an engine, beyond what `Bus` offers."""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from unibus._api.message import Outgoing
from unibus._api.status import GroupInfo
from unibus._api.subscription import Subscription
from unibus._api.topic import Topic, spec_of
from unibus._codec import wire
from unibus._engine.connection.connection import Connection
from unibus._engine.consume.monitor import NEAR_RETENTION
from unibus._engine.control.filters import Filters
from unibus._engine.control.strays import strays
from unibus._engine.dead_letters import DeadLetters
from unibus._engine.engine import Engine
from unibus._engine.groups import proxy_spec
from unibus._engine.keys_aside import KeysAside
from unibus._engine.keys_aside import KeyStatus as KeyStatus
from unibus._engine.publish.envelopes import to_envelope
from unibus._engine.runtime import group_spec
from unibus._engine.state.store import needs_state
from unibus._util.faults import Backoff
from unibus._util.logs import log
from unibus.driver import Clock, Delivery, GroupSpec, Resource, Stats, TopicSpec, uninterrupted
from unibus.errors import Busy, Disconnected, TopicMismatch, UnibusError, Unsupported

# SQS keeps a deleted queue's name for a minute, and `unibus doctor` may have just deleted it.
_DECLARE_PATIENCE = 75.0
_READ_PATIENCE = 10.0
_WINDOW = 500
# No broker marks the end of its history, so it has ended when nothing old comes for this long.
_QUIET = 2.0


class Operations:
    """It imports `multi` only where that is used, to keep a worker's start short."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._runtime = engine, engine.runtime
        self.settings, self.arguments = engine.settings, engine.arguments
        self.topics, self.hints = engine.registry.topics, engine.backend.adapter.hints
        self.select, self.reconfigure = engine.registry.select, engine.reconfigure
        self.check_support, self.service = engine.check_support, engine.backend.service

    # Without a connection

    @staticmethod
    def check_options(topic: str, **options: Any) -> None:
        """Raise what a publish with these options would, whatever its payload and its broker."""
        to_envelope(Topic(topic), "", Outgoing(b"", **options), Clock())

    def check_url(self) -> None:
        self._engine.backend.transport()

    def group_specs(
        self, topic: TopicSpec, among: Sequence[Subscription], named: Sequence[str] = ()
    ) -> list[GroupSpec]:
        """A topic's durable groups among these subscriptions, and those known only by name."""
        own = [each for each in among if each.topic_name == topic.name and each.group is not None]
        proxies = [proxy_spec(topic, name, self.settings) for name in named]
        return [group_spec(topic, each, self.settings) for each in own] + proxies

    def plan(self, target: TopicSpec | GroupSpec | None) -> Sequence[Resource]:
        """The resources of a topic, of a group, or with None of the namespace."""
        transport = self._engine.backend.transport()
        if target is None:
            return transport.shared_state.plan() if transport.shared_state else ()
        if isinstance(target, TopicSpec):
            self._engine.backend.require_topic(target)
        return transport.plan(target)

    def dead_letters(self, topic: str, group: str, models: "Operations") -> DeadLetters:
        """A group's dead letters, with another bus's models to validate a new body."""
        decoder = functools.partial(models._engine.registry.decoder, topic, group)
        return DeadLetters(self._runtime, topic, group, decoder)

    # Declaring

    async def declare(
        self, subscriptions: Sequence[Subscription], topics: Mapping[str, Topic[Any]]
    ) -> None:
        runtime = self._runtime()
        runtime.groups.in_full = True
        await runtime.declare(subscriptions, topics)
        for topic in topics.values():
            spec = await runtime.declare_topic(topic)
            await runtime.state.enrol(await runtime.groups.declare(spec, (), topic.groups or ()))

    async def apply(self, topic: Topic[Any]) -> None:
        await self._runtime().topology.apply(spec_of(topic))

    async def declare_state(
        self, subscriptions: Sequence[Subscription], topics: Mapping[str, Topic[Any]]
    ) -> None:
        """A worker does without it quietly, but this is the step that is meant to create it."""
        durable = [each for each in subscriptions if each.group is not None]
        filters = {each.label: Filters(each, each.definition(topics)).own for each in durable}
        state, backoff = self._runtime().state, Backoff()
        deadline = time.monotonic() + _DECLARE_PATIENCE
        while state.port is not None and filters:
            try:
                await state.finish_enrolling()
                await state.make_newest(filters)
                return
            except Unsupported as error:
                log.warning("%s", needs_state("A pause or a rate", error))
                return
            except (Busy, Disconnected):
                if time.monotonic() > deadline:
                    raise
            await backoff.wait()

    # Looking

    async def topic(self, name: str) -> TopicSpec:
        """The topic as the broker has it. Raises `NotFound`, and never creates it."""
        return await self._runtime().topic(name)

    def observe(self) -> None:
        """Have later subscriptions show every message, and never restore a deleted topic."""
        from unibus._engine.multi.member import Member

        self._runtime().observes = True
        members = [each for each in self.brokers().values() if isinstance(each, Member)]
        for topology in (self._runtime().topology, *(member.topology for member in members)):
            topology.restores = False

    def compare(self, topic: Topic[Any], found: TopicSpec) -> None:
        """Raise `TopicMismatch` if any setting differs."""
        topology = self._runtime().topology
        topology.compare(spec_of(topic), found)
        if difference := topology.difference(spec_of(topic), found):
            raise TopicMismatch(f'{difference} Run "unibus declare --apply", or change the Topic.')

    async def count_early(self, name: str) -> int | None:
        """How many messages wait for a topic's first group. None if it keeps none."""
        connection, topic = self._runtime().connection, await self.topic(name)
        return await connection.call(lambda: connection.transport.count_early(topic))

    async def directory(self) -> dict[str, list[GroupInfo]]:
        return await self._runtime().state.directory()

    async def count(self, topic: str, group: str) -> tuple[Stats, float, bool | None]:
        """A group's counts, its retention, and whether its oldest message is near that."""
        spec = await self._runtime().group(topic, group)
        stats, retention = await self._runtime().stats(spec), spec.topic.retention
        age = stats.oldest_age
        return stats, retention, None if age is None else age > retention * NEAR_RETENTION

    async def paused(self) -> set[tuple[str, str]]:
        """The groups that are known to be paused."""
        state = self._runtime().state
        age = time.monotonic() - state.read_at
        if state.port is not None and (age >= state.port.interval or not state.snapshot.whole):
            with contextlib.suppress(UnibusError, TimeoutError):  # Then the last reading stands.
                async with asyncio.timeout(_READ_PATIENCE):
                    await state.exchange()
        return {name for name in state.snapshot.groups() if state.snapshot.paused("/".join(name))}

    def silent(self) -> set[str]:
        return self._runtime().state.whole.silent()

    def being_read(self, since: float) -> set[tuple[str, str]]:
        return self._runtime().side_queues.being_read(since)

    def largest_body(self) -> int:
        """No body of more bytes than this can be published."""
        limit = self._runtime().connection.max_message_bytes()
        return max(limit, self.settings.max_blob_bytes) if self.settings.blob_store else limit

    async def check_connection(self) -> Mapping[str, str]:
        """Returns the capabilities that this server lacks, each with the reason."""
        connection = self._runtime().connection
        await connection.call(connection.transport.check)
        return connection.transport.lacks

    async def strays(self, among: Sequence[Subscription]) -> list[str]:
        return await strays(self._runtime(), among, ())

    def reasons(self) -> Mapping[str, str]:
        return self._runtime().conditions.reasons()

    def warnings(self) -> Mapping[str, str]:
        return self._runtime().conditions.warnings()

    async def advise(self, target: TopicSpec | GroupSpec, timeout: float) -> Sequence[str]:
        connection = self._runtime().connection
        return await connection.once(lambda: connection.transport.advise(target), timeout)

    def brokers(self) -> dict[str | None, Connection]:
        """By the labels of several, or under None the only one."""
        return {broker.label: broker for broker in self._runtime().connection.brokers}

    async def read_history(
        self, label: str | None, topic: str, since: float, note: Callable[[Delivery], bool]
    ) -> None:
        """Pass on a topic's messages from one broker. `note` says whether a message is old."""
        broker, loop = self.brokers()[label], self._runtime().loop
        if not broker.capabilities.replay:
            raise Unsupported(f"{broker.backend.adapter.name} keeps no history.")
        broker.require("A search asks for the topic's history", lambda has: has.replay)
        spec, size = await self._runtime().topology.existing(topic), broker.capabilities.max_batch
        group = GroupSpec(spec, f"tmp-{wire.new_id()}", temporary=True, start=since)
        receiver = await broker.once(lambda: broker.transport.receiver(group, _WINDOW))
        until, keys = loop.time() + _QUIET, self._runtime().keys
        try:
            with contextlib.suppress(TimeoutError):
                while loop.time() < until:
                    async with asyncio.timeout_at(until):
                        page = await broker.once(lambda: receiver.receive(_WINDOW), None)
                    for each in page:
                        each.body = keys.readable(topic, each.headers, each.body)
                    old = sum(map(note, page))
                    for start in range(0, len(page), size):
                        part = page[start : start + size]
                        await broker.once(functools.partial(receiver.ack, part))
                    await asyncio.sleep(0)
                    until = loop.time() + _QUIET if old else until
        finally:
            with contextlib.suppress(UnibusError):
                await uninterrupted(broker.once(receiver.close, 5.0))

    # Keys that are aside

    async def keys_aside(self, topic: str, group: str) -> list[KeyStatus]:
        return await (await self._keys(topic, group)).statuses()

    async def end_wait(self, key: KeyStatus, verb: str) -> None:
        """Do "retry" or "give-up" to a key. Raises `NotFound` if it is no longer as it was seen."""
        keys = await self._keys(key.topic, key.group)
        letters = self.dead_letters(key.topic, key.group, self)
        await (keys.retry(key, letters.redrive) if verb == "retry" else keys.give_up(key))

    async def _keys(self, topic: str, group: str) -> KeysAside:
        return KeysAside(self._runtime(), await self._runtime().group(topic, group))

    # Leaving a broker

    def why_last_is_published_to(self) -> str | None:
        """Why publishers with these settings use the last of several brokers, if they do."""
        from unibus._engine.multi.sender import cutover_time

        brokers, policy = len(self.settings.urls), self.settings.publish_policy
        if brokers > 1 and policy in ("spread", "mirror"):
            return f'publish_policy is "{policy}"'
        if brokers == 2 and cutover_time(self.settings) > self._engine.backend.config.clock.now():
            return "the cutover has not come"
        return None

    def count_lag(self) -> float:
        """Seconds by which the broker's counts can be out of date."""
        from unibus._engine.multi.member import count_lag

        return count_lag(self._engine.backend, self.settings)

    async def count_left(self, topic: str, group: str, *, detached: bool) -> Stats:
        from unibus._engine.multi.leaving import count_left

        spec = await self._runtime().group(topic, group)
        return await count_left(self._runtime(), spec, detached=detached)

    async def move_dead_letters(
        self, topic: str, group: str, to: "Operations"
    ) -> tuple[int, list[str]]:
        from unibus._engine.multi.leaving import move_dead_letters

        return await move_dead_letters(self._runtime(), to._runtime(), topic, group)
