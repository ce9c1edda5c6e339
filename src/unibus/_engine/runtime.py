"""Everything that an open bus has."""

from __future__ import annotations

import asyncio
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from unibus._api.status import Health
from unibus._api.subscription import Subscription
from unibus._api.topic import Topic, reply_topic
from unibus._engine.connection.backend import Backend
from unibus._engine.consume.isolation import IsolationLock
from unibus._engine.consume.keeper import SeveralBrokers
from unibus._engine.consume.subscriber import Subscriber, group_spec
from unibus._engine.control.presence import Presence
from unibus._engine.requests import Requests
from unibus._engine.services import Services
from unibus._engine.steps.injection import Injector
from unibus._telemetry import Telemetry
from unibus._util.logs import log
from unibus.driver import (
    GroupSpec,
    Rewindable,
    Stats,
    TopicSpec,
    cancel_and_wait,
    gather_or_cancel,
    spawn,
    uninterrupted,
)
from unibus.errors import ConfigError
from unibus.settings import Settings

_STOP_TIMEOUT = 30.0


class Runtime(Services):
    """Belongs to one event loop in one process, and opens once."""

    def __init__(self, settings: Settings, backend: Backend, telemetry: Telemetry) -> None:
        super().__init__(settings, backend, telemetry)
        self.requests = Requests(self)
        self.loop = asyncio.get_running_loop()
        self.pid = os.getpid()
        self.running = False
        self.subscribers: list[Subscriber] = []
        self._isolation = IsolationLock()
        self.lists_groups = settings.provision
        """Whether the groups that it declares are entered in the shared state."""
        self.presence = Presence(self, lambda: self.subscribers)
        self._declared: dict[tuple[str, str], GroupSpec] = {}
        self._sdk_watcher: asyncio.Task[None] | None = None

    async def open(self) -> None:
        """Connect. Call `close` also if this fails or is cancelled."""
        await self.connection.open()
        self._sdk_watcher = spawn(self.telemetry.watch())

    async def close(self) -> None:
        try:
            await self.requests.close()
            await self.state.close()
            await self.publisher.close()
        finally:
            await cancel_and_wait([self._sdk_watcher])
            await self.connection.close()
            if self.blobs is not None:
                await self.blobs.close()

    async def declare(
        self, subscriptions: Sequence[Subscription], topics: Mapping[str, Topic[Any]]
    ) -> list[GroupSpec]:
        """Declare the groups that this runtime has not declared yet."""
        few_at_once, before = asyncio.Semaphore(4), set(self._declared)

        async def one(subscription: Subscription) -> GroupSpec:
            name = subscription.topic_name
            async with few_at_once:
                topic = await self.topics.topic(topics.get(name, name))
                if subscription.at_most_once and topic.ordered:
                    raise ConfigError(
                        f'Topic "{name}" is ordered, which an at-most-once group cannot honour: '
                        "an early acknowledgement lets the next message of its key go."
                    )
                if subscription.responds:
                    await self.topics.topic(reply_topic(name))
                group = group_spec(topic, subscription, self.settings)
                if not group.temporary and (name, group.name) not in self._declared:
                    await self.topics.declare(group)
                    self._declared[name, group.name] = group
                return group

        groups = await gather_or_cancel(map(one, subscriptions))
        if self.lists_groups and (new := self._declared.keys() - before):
            await self.state.enrol(map("/".join, new))
        return groups

    async def topic(self, name: str) -> TopicSpec:
        """A topic that should exist."""
        async with self.state.naming(name):
            return await self.topics.existing(name)

    async def group(self, topic: str, group: str) -> GroupSpec:
        """A group that should exist, whoever declared it."""
        if declared := self._declared.get((topic, group)):
            return declared
        spec = await self.topic(topic)
        return GroupSpec(spec, group, dead_retention=self.settings.dead_letter_retention)

    async def stats(self, group: GroupSpec) -> Stats:
        async with self.state.naming(group.topic.name, group.name):
            return await self.connection.call(lambda: self.connection.transport.stats(group))

    async def set_paused(self, topic: str, group: str, paused: bool) -> None:
        spec = await self.group(topic, group)
        stats = await self.stats(spec)  # A wrong name must not pass for a success.
        await self.state.set_paused(spec, paused)
        if paused and await self.state.has_strangers(spec, stats):
            log.warning(
                "%s/%s seems to have a worker that will not pause: one of unibus 0.1.0, one that "
                "cannot use the shared state, or another program. Stop that one yourself.",
                *(topic, group),
                extra={"topic": topic, "group": group},
            )

    async def start(
        self,
        subscriptions: Sequence[Subscription],
        topics: Mapping[str, Topic[Any]],
        injector: Injector | None = None,
    ) -> list[Subscriber]:
        """Start a subscriber for each subscription, or none. The caller stops them."""
        started: list[Subscriber] = []
        # Each join has a deadline, which hundreds at once would spend waiting for each other.
        some_at_once = asyncio.Semaphore(32)

        async def join(subscriber: Subscriber) -> None:
            async with some_at_once:
                await subscriber.start()

        try:
            groups = await self.declare(subscriptions, topics)
            for subscription, group in zip(subscriptions, groups, strict=True):
                topic = subscription.topic
                if isinstance(topic, str):
                    topic = topics.get(topic) or Topic(topic)
                started.append(
                    Subscriber(self, subscription, topic, group, self._isolation, injector)
                )
            self.subscribers += started
            self.presence.begin(started)
            await gather_or_cancel(map(join, started))
            await self.presence.announce(started)
        except BaseException:
            await self.stop(started, self.settings.grace)
            raise
        return started

    async def stop(self, subscribers: Sequence[Subscriber], grace: float) -> None:
        """Stop those that are still running."""
        subscribers = [subscriber for subscriber in subscribers if subscriber in self.subscribers]
        self.subscribers = [other for other in self.subscribers if other not in subscribers]
        stops = [spawn(subscriber.stop(grace)) for subscriber in subscribers]
        try:
            for stop in stops:
                await asyncio.shield(stop)
        except BaseException:
            # This ends their grace. They still hand back what they hold.
            await uninterrupted(cancel_and_wait(stops, _STOP_TIMEOUT))
            raise
        finally:
            await uninterrupted(self.presence.leave())

    async def delete(self, topic: str, group: str | None) -> None:
        """Delete a group, or a topic with all of its groups."""

        def doomed(topic_name: str, group_name: str) -> bool:
            return topic_name == topic and group in (None, group_name)

        # A running subscriber would declare its group again.
        running = [s for s in self.subscribers if doomed(s.group.topic.name, s.group.name)]
        await self.stop(running, grace=0)
        self._declared = {key: spec for key, spec in self._declared.items() if not doomed(*key)}
        connection, transport = self.connection, self.connection.transport
        if group is not None:
            await connection.call(lambda: transport.delete_group(topic, group))
            await self.state.forget(topic, group)
            return
        await self.requests.forget([topic])
        replies = reply_topic(topic).name
        has_replies = await connection.call(lambda: transport.describe(replies))
        for name in (replies, topic) if has_replies else (topic,):
            try:
                await connection.call(functools.partial(transport.delete_topic, name))
            finally:
                self.topics.forget(name)
        await self.state.forget(topic, None)

    async def rewind(self, topic: str, group: str, since: float) -> None:
        self.connection.require(
            f'Group "{group}" on "{topic}" asks for a replay', lambda has: has.replay
        )
        spec, transport = await self.group(topic, group), self.connection.transport
        assert isinstance(transport, Rewindable)
        # Once, and with no deadline: some brokers copy the messages, which takes its time.
        async with self.state.naming(topic, group):
            await self.connection.once(lambda: transport.rewind(spec, since), timeout=None)

    async def health(self) -> Health:
        subscribers = list(self.subscribers)
        labels = ["connection", *(subscriber.subscription.label for subscriber in subscribers)]
        reasons = await gather_or_cancel(
            [self.connection.probe(), *(subscriber.problem() for subscriber in subscribers)]
        )
        if self.blobs is not None:
            labels.append("blob store")
            reasons.append(self.blobs.fault.reason)
        found = {label: reason for label, reason in zip(labels, reasons, strict=True) if reason}
        if isinstance(self.connection.transport, SeveralBrokers):
            found |= await self.connection.transport.problems()
        return Health(found, self.warnings.current())
