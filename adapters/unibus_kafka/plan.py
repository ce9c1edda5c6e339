"""The settings of the topics that unibus creates: stored data, format version 1. No I/O."""

import math
from collections.abc import Mapping
from typing import Any

from unibus.driver import Config, GroupSpec, Resource, TopicSpec
from unibus_kafka.names import RETRY_PARTITIONS, SLACK, TIERS, Names
from unibus_kafka.settings import KafkaOptions, TopicOptions

REPLICAS = 3

_KIND = "delete.retention.ms"
"""Says what kind of topic it is. Kafka has no labels, and this affects only compacted topics."""

_SIZE = "max.message.bytes"
"""Says it instead where that cannot be set, by how far it is past a multiple of `_STEP`."""

EARLY = "min.compaction.lag.ms"
"""Is 1 until the topic's first groups are declared. This too affects only compacted topics."""

DESCRIBED = ("retention.ms", _KIND, _SIZE)

_DAY_MS = 86_400_000
_STEP, _PAST = 2**16, 2000
_PLAIN, _ORDERED, _NOT_DURABLE = range(3)
_BATCH_OVERHEAD = 1024
_KEPT_SMALL = {"cleanup.policy": "compact", "segment.ms": "600000", _KIND: "3600000"}
"""Only a closed segment is compacted."""
_PURPOSES = {
    "retry": "retries and redrives",
    "redrive": "redrives",
    "dead": "dead letters",
    "trial": "notes on messages that may kill workers",
    "aside": "keys that are set aside",
}

Wanted = dict[str, tuple[int, dict[str, str]]]
"""Partitions and settings, by topic name."""


class Plan:
    """What a declaration asks the broker for, and `unibus declare --plan` prints."""

    def __init__(self, config: Config, names: Names) -> None:
        self._config = config
        self._options = config.options_as(KafkaOptions)
        self._names = names

    def replicas(self, topic: str) -> int | None:
        """How many the user asked for."""
        return self._options.topics.get(topic, TopicOptions()).replicas or self._options.replicas

    def topic(self, topic: TopicSpec) -> Wanted:
        kind = _ORDERED if topic.ordered else _PLAIN if topic.durable else _NOT_DURABLE
        size = self._options.max_message_bytes
        settings = _keeping("delete", topic.retention)
        if self._options.restricted:
            settings[_SIZE] = str(math.ceil(size / _STEP) * _STEP + _PAST + kind)
        else:
            settings |= {_SIZE: str(size + _BATCH_OVERHEAD), _KIND: str(_DAY_MS + kind)}
        own = self._options.topics.get(topic.name, TopicOptions())
        for key, value in (self._options.topic_settings | own.settings).items():
            settings[key] = str(value)
        return {self._names.topic(topic.name): (topic.partitions, settings)}

    def group(self, group: GroupSpec, partitions: int) -> Wanted:
        """`partitions` are those of its topic."""
        names = self._names.group(group)
        size = str(max(self._options.max_copy_bytes, self._options.max_message_bytes + 2**16))
        retries = _keeping("delete", retry_retention(group.topic)) | {_SIZE: size}
        side_queue = _keeping("compact,delete", group.dead_retention) | {_SIZE: size}
        if not self._options.restricted:
            # Only a closed segment is compacted.
            side_queue |= {"delete.retention.ms": str(_DAY_MS), "segment.ms": str(_DAY_MS)}
        wanted = dict.fromkeys(names.own_topics, (1, side_queue))
        wanted[names.retry_topic] = (partitions if names.ordered else RETRY_PARTITIONS, retries)
        if names.ordered:
            journal = {"cleanup.policy": "compact"} if self._options.restricted else _KEPT_SMALL
            wanted[names.side_queue("aside")] = (1, journal | {"retention.ms": "-1", _SIZE: size})
        return wanted

    def state(self) -> Wanted:
        """None if it could not be kept small."""
        return {} if self._options.restricted else {self._names.state: (2, _KEPT_SMALL)}

    def state_resources(self) -> list[Resource]:
        return self._topics(TopicSpec(""), self.state(), "groups, pauses and workers")

    def settings(self, partitions: int, configs: dict[str, str], replicas: int) -> dict[str, Any]:
        """One topic, under the names of Kafka's CreateTopics request."""
        in_sync = "2" if replicas >= REPLICAS else "1"
        safety = {"min.insync.replicas": in_sync, "unclean.leader.election.enable": "false"}
        configs = configs if self._options.restricted else safety | configs
        return {"num_partitions": partitions, "replication_factor": replicas, "configs": configs}

    def resources(self, target: TopicSpec | GroupSpec) -> list[Resource]:
        existing = "existing, used as it is"
        if isinstance(target, TopicSpec):
            if bound := self._config.resource(target.name):
                return [Resource("topic", bound, existing)]
            return self._topics(target, self.topic(target), f"{target.partitions} partitions")
        if target.temporary:
            return []
        names, topic = self._names.group(target), target.topic
        purpose = "the group's offsets" if names.consumers == names.stem else existing
        own = self._topics(topic, self.group(target, topic.partitions))
        return [Resource("consumer group", names.consumers, purpose), *own]

    def _topics(self, topic: TopicSpec, wanted: Wanted, purpose: str = "") -> list[Resource]:
        replicas = self.replicas(topic.name) or REPLICAS
        specs = {name: self.settings(*spec, replicas) for name, spec in wanted.items()}
        return [
            Resource("topic", name, purpose or _PURPOSES[name.rpartition(".")[2]], settings)
            for name, settings in specs.items()
        ]


def _keeping(policy: str, retention: float) -> dict[str, str]:
    return {"cleanup.policy": policy, "retention.ms": milliseconds(retention)}


def described(name: str, partitions: int, settings: Mapping[str, str]) -> TopicSpec:
    """The inverse of `Plan.topic`, from the settings in `DESCRIBED`."""
    kinds = {int(settings.get(_KIND, 0)) - _DAY_MS, int(settings.get(_SIZE, 0)) % _STEP - _PAST}
    retention = seconds(settings["retention.ms"])
    return TopicSpec(name, _ORDERED in kinds, partitions, retention, _NOT_DURABLE not in kinds)


def retry_retention(topic: TopicSpec) -> float:
    """A worker parks a long delay again at each pass. This leaves room for a time without one."""
    return topic.retention * (1 if topic.ordered else 2) + TIERS[-1] + SLACK


def milliseconds(seconds: float) -> str:
    return str(max(1, round(seconds * 1000))) if seconds < 2**53 / 1000 else "-1"


def seconds(milliseconds: str) -> float:
    return math.inf if int(milliseconds) < 0 else int(milliseconds) / 1000
