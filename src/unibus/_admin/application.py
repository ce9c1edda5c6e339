"""An application's topics and groups: declaring them, and listing what that takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from unibus import Bus, Unsupported
from unibus._admin import operations
from unibus._api.topic import Topic, encryption_record, reply_topic, spec_of
from unibus.driver import GroupSpec, TopicSpec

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
        return dict(sorted((others | operations(self.bus).topics).items()))

    @property
    def groups(self) -> list[Group]:
        """The durable groups."""
        return [(s.topic_name, s.group) for s in self.bus.subscriptions if s.group is not None]

    @property
    def named_groups(self) -> list[Group]:
        """The groups that its topics name, and that it does not run."""
        named = {(name, g) for name, topic in self.topics.items() for g in topic.groups or ()}
        return sorted(named.difference(self.groups))

    @property
    def undefined_topics(self) -> list[str]:
        """The topics of its groups that it knows only by name."""
        return sorted({topic for topic, _ in self.groups} - set(self.topics))

    def bare_bus(self, **overrides: Any) -> Bus:
        """A bus with the same settings and no handlers, so opening it declares nothing."""
        return Bus(**(operations(self.bus).arguments | overrides))


async def declare(application: Application, *, apply: bool = False) -> Mapping[str, list[str]]:
    """Create what is missing, and return each topic's groups. `apply` also changes settings."""
    topics, groups = application.topics, [*application.groups, *application.named_groups]
    async with _provisioner(application) as bus:
        await operations(bus).declare(application.bus.subscriptions, topics)
        await operations(bus).declare_state(application.bus.subscriptions, topics)
        refusals = []
        for topic in topics.values() if apply else ():
            try:
                await operations(bus).apply(topic)
            except Unsupported as error:
                refusals.append(str(error))
        if refusals:
            raise Unsupported(" ".join(refusals))
    names = sorted([*topics, *application.undefined_topics])
    return {name: [group for topic, group in groups if topic == name] for name in names}


def plan(application: Application) -> list[dict[str, Any]]:
    """Every resource that `declare` needs. An undefined topic is taken for a plain one. No I/O."""
    engine, subscriptions = operations(_provisioner(application)), application.bus.subscriptions
    topics = {name: spec_of(topic) for name, topic in application.topics.items()}
    topics |= {name: TopicSpec(name) for name in application.undefined_topics}
    replies = [reply_topic(s.topic_name) for s in subscriptions if s.responds]
    own = (t for name, t in application.topics.items() if name not in engine.settings.resources)
    records = [encryption_record(topic.name) for topic in own if topic.encrypted]
    topics |= {topic.name: spec_of(topic) for topic in [*replies, *records]}
    owners: list[tuple[str | None, str | None, TopicSpec | GroupSpec | None]] = []
    for name, topic in topics.items():
        named = [group for on, group in application.named_groups if on == name]
        groups = engine.group_specs(topic, subscriptions, named)
        owners += [(name, None, topic), *((name, group.name, group) for group in groups)]
    if application.groups:
        owners.append((None, None, None))  # The namespace's own.
    return [
        {"topic": topic, "group": group, **vars(each), "settings": dict(each.settings)}
        for topic, group, spec in owners
        for each in engine.plan(spec)
    ]


def _provisioner(application: Application) -> Bus:
    """An application that may not provision relies on `declare` to do it."""
    operations(application.bus).check_support()
    return application.bare_bus(provision=True)
