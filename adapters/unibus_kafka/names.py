"""Resource names and the layout of the retry topic: stored data, format version 1."""

import re
from bisect import bisect_right
from dataclasses import dataclass

from unibus.driver import Config, ConfigError, GroupSpec, digest

TIERS = (0.0, 0.5, 1.0, 4.0, 16.0, 64.0, 512.0, 4096.0)
"""The shortest wait, in seconds, in partitions 1 to 8 of a retry topic. Partition 0 has none."""

SLACK = 0.5
"""How much the waits within a tier may differ, and so how long one can hold up another."""

RETRY_PARTITIONS = 1 + len(TIERS)

_LEGAL_TOPIC = re.compile(r"[A-Za-z0-9._-]{1,249}")

_NAMED = re.compile(r"(.+?)-[0-9a-f]{12}(?:\.\.(.+)-[0-9a-f]{12}\.dead)?")


def park(not_before: float, now: float) -> tuple[int, float]:
    """The retry partition for a message, and when it comes out, which may be early."""
    partition = bisect_right(TIERS, not_before - now)
    if partition == 0:
        return 0, now
    return partition, min(not_before, now + TIERS[partition - 1] + SLACK)


@dataclass(frozen=True)
class GroupNames:
    """Everything on the broker that a group uses."""

    topic: str
    consumers: str
    """The consumer group's id."""
    stem: str
    ordered: bool
    bound: bool
    """Whether the topic is one that the user bound."""

    @property
    def retry_topic(self) -> str:
        """The topic for messages to this group alone."""
        return f"{self.stem}.redrive" if self.ordered else f"{self.stem}.retry"

    @property
    def own_topics(self) -> tuple[str, ...]:
        """The topics that exist for this group."""
        kinds = ("dead", "trial", "aside") if self.ordered else ("dead", "trial")
        return self.retry_topic, *map(self.side_queue, kinds)

    def side_queue(self, kind: str) -> str:
        return f"{self.stem}.{kind}"


class Names:
    """The names of one namespace.

    Each ends in a digest, because Kafka takes `a.b` and `a_b` for the same topic and allows 249
    characters. No unibus name has two dots in a row, so they mark where a topic's part ends.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._prefix = f"{config.namespace[:40].rstrip('.')}."
        self.state = f"{self._prefix}state-{digest(config.namespace, length=12)}"
        """The topic of the namespace's shared state."""
        for key, name in config.resources.items():
            if "/" not in key and not _LEGAL_TOPIC.fullmatch(name):
                raise ConfigError(
                    f'Topic "{key}" is bound to {name!r}, which is not a Kafka topic name: '
                    "up to 249 ASCII letters, digits, dots, underscores and hyphens."
                )

    def parse(self, name: str) -> tuple[str, str | None] | None:
        """The topic, and the group if it is one's dead letters, unless a name was cut short."""
        if match := _NAMED.fullmatch(name.removeprefix(self._prefix)):
            topic, group = match[1], match[2]
            if name == (f"{self.group_stem(topic, group)}.dead" if group else self._stem(topic)):
                return topic, group
        return None

    def topic(self, topic: str) -> str:
        return self._config.resource(topic) or self._stem(topic)

    def family(self, topic: str) -> str:
        """How the name of everything that belongs to a topic's groups begins."""
        return self._stem(topic) + ".."

    def begun(self, topic: str) -> str:
        """An empty topic that ends the keeping of early messages, where no setting may change."""
        return f"{self.family(topic)}begun"

    def group_stem(self, topic: str, group: str) -> str:
        mark = digest(self._config.namespace, topic, group, length=12)
        return f"{self.family(topic)}{group[:64]}-{mark}"

    def group(self, group: GroupSpec) -> GroupNames:
        topic = group.topic.name
        stem = self.group_stem(topic, group.name)
        consumers = self._config.resource(topic, group.name) or stem
        bound = self._config.resource(topic) is not None
        return GroupNames(self.topic(topic), consumers, stem, group.topic.ordered, bound)

    def _stem(self, topic: str) -> str:
        return f"{self._prefix}{topic[:96]}-{digest(self._config.namespace, topic, length=12)}"
