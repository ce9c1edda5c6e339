"""The names of exchanges and queues. They are stored data and never change.

`:`, `/` and `+` cannot occur in a user's name, so distinct names give distinct resources.
"""

from dataclasses import dataclass
from typing import Any, Self

from unibus.driver import Config, GroupSpec, TopicSpec, Unsupported, digest
from unibus_rabbitmq.settings import RabbitOptions

TIERS = (0.25, 1.0, 4.0, 32.0, 512.0)
"""The seconds that each of a group's wait queues holds a message."""

LONG_DELAY = 60.0
"""The seconds from which a delayed publish goes round a group's queue, and may stay away."""

LATER = ".".join(["/later"] * 12)
"""The second routing key of such a publish. Its length keeps it from matching others' patterns."""


def _fit(name: str, limit: int) -> str:
    return name if len(name) <= limit else f"{name[: limit - 17]}+{digest(name)}"


def namespace_prefix(namespace: str) -> str:
    return f"unibus:{_fit(namespace, 32)}:"


def _stem(namespace: str, topic: str) -> str:
    # With the longest suffix, this is within the client's 127 characters for an exchange.
    return namespace_prefix(namespace) + _fit(topic, 64)


class TopicNames:
    def __init__(self, config: Config, topic: str) -> None:
        self.stem = self.exchange = _stem(config.namespace, topic)
        self.history = f"{self.stem}/history"
        self.catalog = f"{self.stem}/catalog"
        self.lock = f"{self.stem}/lock"
        self.early = f"{self.stem}/early"
        """Exists until the topic's first groups have its early messages."""
        self.now = f"{self.stem}/now"
        self.later = f"{self.stem}/later"
        """The exchange that takes out what has the key `LATER`, and passes the rest to `now`."""
        self.routing_key: str | None = None
        """What every message is published with. Without it, a message's route is its key."""
        self.binding_keys: tuple[str, ...] = ("#",)
        self.binding_arguments: dict[str, Any] = {}
        resource = config.resource(topic)
        self.bound = resource is not None
        """The exchange is the user's own."""
        if resource is not None:
            self.exchange, bar, key = resource.partition("|")
            options = config.options_as(RabbitOptions).for_topic(topic)
            self.binding_arguments = options.binding_arguments
            if bar:
                self.routing_key, self.binding_keys = None if key == "#" else key, (key,)
            else:  # The exchange's type is unknown, and a direct one takes "#" literally.
                self.routing_key, self.binding_keys = topic, ("#", topic)

    def marker(self, spec: TopicSpec) -> str:
        settings = int(spec.ordered), spec.partitions, float(spec.retention), int(spec.durable)
        return f"{self.stem}/spec-{digest(*map(repr, settings))}"

    def group_marker(self, group: str, kind: str = "group") -> str:
        """Exists once a group has been made in format 2. No policy removes it.

        One of the kind "lean" exists until its `late_queues` are made, so that none is missed.
        """
        return f"{self.stem}/{kind}-{digest(group)}"

    def key(self, partition: int | None, route: str | None) -> str:
        """What a message is published with."""
        if self.routing_key is not None:
            return self.routing_key
        if partition is None:
            return route or ""
        return f"{partition}.{route}" if route else str(partition)

    def keys(self, partition: int | None) -> tuple[str, ...]:
        """What a group's queue is bound with."""
        return self.binding_keys if partition is None else (f"{partition}.#",)


@dataclass
class GroupNames:
    stem: str
    existing: str | None = None
    """The user's own queue, if the group is bound to one."""
    ordered: bool = False
    format_1: bool = False
    """The group exists in the first format. Arguments cannot change, so it stays in that."""

    def __post_init__(self) -> None:
        self.v2 = self.ordered and not self.format_1
        """Whether its partitions and dead letters have other names than in format 1."""
        self.delayed = f"{self.stem}/delayed"
        self.dropped = f"{self.stem}/dropped"
        self.late_queues = [*map(self.tier, TIERS), self.side_queue("dead")]
        """Those that an unordered group does without until a message fails or has to wait."""
        self.lock = f"{self.stem}/lock"
        self.starting = f"{self.stem}/starting"
        """Exists while a new group is being given its past."""

    @classmethod
    def of(cls, config: Config, group: GroupSpec, *, format_1: bool = False) -> Self:
        topic = group.topic
        stem = f"{_stem(config.namespace, topic.name)}:{_fit(group.name, 100)}"
        return cls(stem, config.resource(topic.name, group.name), topic.ordered, format_1)

    def queue(self, partition: int | None) -> str:
        if partition is None:
            return self.existing or self.stem
        if self.existing:
            raise Unsupported(
                f'A group of an ordered topic cannot be bound to the queue "{self.existing}": '
                "on rabbitmq it needs a queue for each partition."
            )
        return f"{self.stem}/v2/{partition}" if self.v2 else f"{self.stem}/{partition}"

    def side_queue(self, kind: str) -> str:
        return f"{self.stem}/v2/{kind}" if self.v2 and kind == "dead" else f"{self.stem}/{kind}"

    def tier(self, seconds: float) -> str:
        return f"{self.stem}/wait-{seconds:g}s"

    def temporary(self, nonce: str, partition: int | None) -> str:
        return f"{self.stem}/temp-{nonce}" + ("" if partition is None else f"-{partition}")


def partitions(topic: TopicSpec) -> list[int | None]:
    """One entry for each queue that a group of this topic is consumed from."""
    return list(range(topic.partitions)) if topic.ordered else [None]
