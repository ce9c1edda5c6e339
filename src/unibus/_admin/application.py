"""An application's topics and groups: declaring them, and listing what that takes."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unibus._api.subscription import Subscription
from unibus._api.topic import Topic, reply_topic, spec_of
from unibus._engine.control.filters import Filters
from unibus._engine.runtime import group_spec
from unibus._engine.state.entries import Interest
from unibus._engine.state.store import StateStore, needs_state
from unibus._util.faults import Backoff
from unibus._util.logs import log
from unibus.bus import Bus, engine_of
from unibus.driver import GroupSpec, Resource, TopicSpec
from unibus.errors import Busy, Disconnected, Unsupported

# SQS keeps a deleted queue's name for a minute, and `unibus doctor` may have just deleted it.
_STATE_PATIENCE = 75.0

Group = tuple[str, str]
"""A topic's name and a group's."""


@dataclass(frozen=True)
class Application:
    """A bus with its handlers, which the operations never open."""

    bus: Bus
    name: str = ""
    other_topics: Sequence[Topic[Any]] = ()
    """Those that it may only publish to."""

    @property
    def topics(self) -> dict[str, Topic[Any]]:
        others = {topic.name: topic for topic in self.other_topics}
        return dict(sorted((others | engine_of(self.bus).registry.topics).items()))

    @property
    def groups(self) -> list[Group]:
        """The durable groups."""
        return [(s.topic_name, s.group) for s in self.bus.subscriptions if s.group is not None]

    @property
    def undefined_topics(self) -> list[str]:
        """The topics of its groups that it knows only by name."""
        return sorted({topic for topic, _ in self.groups} - set(self.topics))

    @property
    def grace(self) -> float:
        """Seconds that running handlers get to finish at a stop."""
        return engine_of(self.bus).settings.grace

    def subscriptions(self, groups: Iterable[str] | None = None) -> Sequence[Subscription]:
        """What `bus.running(groups)` would run."""
        return engine_of(self.bus).registry.select(groups)

    def bare_bus(self, **overrides: Any) -> Bus:
        """A bus with the same settings and no handlers, so opening it declares nothing."""
        return Bus(**(engine_of(self.bus).arguments | overrides))

    def group_specs(self, topic: TopicSpec) -> list[GroupSpec]:
        return [
            group_spec(topic, s, engine_of(self.bus).settings)
            for s in self.bus.subscriptions
            if s.topic_name == topic.name and s.group is not None
        ]


@dataclass(frozen=True)
class PlannedResource:
    topic: str | None
    """None for what belongs to the namespace."""
    group: str | None
    resource: Resource


def redirect(bus: Bus, url: str | None, namespace: str | None) -> None:
    """Give a bus that is not open another URL or namespace. None leaves one as it is."""
    engine_of(bus).reconfigure(url=url, namespace=namespace)


async def declare(application: Application) -> Mapping[str, list[str]]:
    """Create what is missing, and return each topic's groups."""
    topics, groups = application.topics, application.groups
    async with _provisioner(application) as bus:
        runtime = engine_of(bus).runtime()
        for topic in topics.values():
            await runtime.topology.topic(topic)
        await runtime.declare(application.bus.subscriptions, topics)
        await _declare_state(runtime.state, _filters(application))
    names = sorted([*topics, *application.undefined_topics])
    return {name: [group for topic, group in groups if topic == name] for name in names}


def _filters(application: Application) -> dict[str, Interest]:
    durable = [each for each in application.bus.subscriptions if each.group is not None]
    return {each.label: Filters(each, each.definition(application.topics)).own for each in durable}


async def _declare_state(state: StateStore, filters: Mapping[str, Interest]) -> None:
    """A worker does without it quietly, but this is the step that is meant to create it."""
    deadline, backoff = time.monotonic() + _STATE_PATIENCE, Backoff()
    while state.port is not None and filters:
        try:
            await state.finish_enrolling()
            return await state.make_newest(filters)
        except Unsupported as error:
            log.warning("%s", needs_state("A pause or a rate", error))
            break
        except (Busy, Disconnected):
            if time.monotonic() > deadline:
                raise
        await backoff.wait()
    return None


def plan(application: Application) -> list[PlannedResource]:
    """Every resource that `declare` needs. An undefined topic is taken for a plain one. No I/O."""
    backend = engine_of(_provisioner(application)).backend
    transport = backend.transport()
    topics = {name: spec_of(topic) for name, topic in application.topics.items()}
    topics |= {name: TopicSpec(name) for name in application.undefined_topics}
    replies = [reply_topic(s.topic_name) for s in application.bus.subscriptions if s.responds]
    topics |= {topic.name: spec_of(topic) for topic in replies}
    planned = []
    for name, topic in topics.items():
        backend.require_topic(topic)
        planned += [PlannedResource(name, None, each) for each in transport.plan(topic)]
        for group in application.group_specs(topic):
            planned += [PlannedResource(name, group.name, each) for each in transport.plan(group)]
    if application.groups and transport.shared_state is not None:
        planned += [PlannedResource(None, None, each) for each in transport.shared_state.plan()]
    return planned


def _provisioner(application: Application) -> Bus:
    """An application that may not provision relies on `declare` to do it."""
    engine_of(application.bus).check_support()
    return application.bare_bus(provision=True)
