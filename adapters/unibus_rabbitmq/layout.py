"""Which queues a topic and a group have, and with what arguments."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from unibus.driver import Config, GroupSpec, Resource, TopicSpec, Unsupported
from unibus_rabbitmq.names import TIERS, GroupNames, TopicNames, partitions
from unibus_rabbitmq.settings import MAX_TTL, RabbitOptions, TopicOptions

# Under -1, which also means no limit, a returned message goes to the tail and order is lost.
DELIVERY_LIMIT = 2**31 - 1
# Zero and -1 do not switch the timeout off: they expire at the broker's next check.
CONSUMER_TIMEOUT_MS = 2**53
MAX_PRIORITY = 9
# A stream lets go of whole segments only, and the default one is 500 MB.
SEGMENT_BYTES = 16 * 1024 * 1024

_REPLICAS = "x-quorum-initial-group-size"
_TUNABLE = (_REPLICAS, "x-message-ttl")


@dataclass(frozen=True)
class Queue:
    name: str
    purpose: str
    arguments: dict[str, Any]
    tolerates: tuple[str, ...] = ()
    """Arguments in which an existing queue may differ without breaking a promise."""

    @property
    def resource(self) -> Resource:
        kind = self.arguments["x-queue-type"]
        return Resource(kind if kind == "stream" else f"{kind} queue", self.name, self.purpose)


def options_of(config: Config, topic: str) -> TopicOptions:
    return config.options_as(RabbitOptions).for_topic(topic)


def _milliseconds(seconds: float) -> int:
    return math.ceil(min(seconds, MAX_TTL) * 1000)


def _consumed(retention: float) -> dict[str, Any]:
    return {"x-consumer-timeout": CONSUMER_TIMEOUT_MS, "x-message-ttl": _milliseconds(retention)}


def classic_arguments(topic: TopicSpec) -> dict[str, Any]:
    priorities = {} if topic.ordered else {"x-max-priority": MAX_PRIORITY}
    return {"x-queue-type": "classic", **priorities, **_consumed(topic.retention)}


def _quorum(options: TopicOptions) -> dict[str, Any]:
    replicas = {_REPLICAS: options.replicas} if options.replicas else {}
    return {"x-queue-type": "quorum", "x-delivery-limit": DELIVERY_LIMIT, **replicas}


def main_queues(config: Config, group: GroupSpec) -> list[Queue]:
    """The queues that a group consumes, unless it is bound to the user's own."""
    topic, options = group.topic, options_of(config, group.topic.name)
    names = GroupNames.of(config, topic.name, group.name)
    if names.existing and not topic.ordered:
        return []
    arguments = _quorum(options) | _consumed(topic.retention)
    if options.queue_type == "classic":
        if topic.ordered:
            raise Unsupported(
                f'The ordered topic "{topic.name}" needs queue_type=quorum on rabbitmq: a classic '
                "queue counts no deliveries, so a message that kills workers would never leave."
            )
        arguments = classic_arguments(topic)
    if topic.ordered:
        arguments["x-single-active-consumer"] = True
    limits = {"x-max-length": options.max_length, "x-max-length-bytes": options.max_length_bytes}
    for name, limit in limits.items():
        if limit:
            arguments |= {name: limit, "x-overflow": "reject-publish"}
    return [
        Queue(names.queue(p), "messages" if p is None else f"partition {p}", arguments, _TUNABLE)
        for p in partitions(topic)
    ]


def side_queues(config: Config, group: GroupSpec) -> list[Queue]:
    """A group's shelves and wait queues."""
    names = GroupNames.of(config, group.topic.name, group.name)
    quorum = _quorum(options_of(config, group.topic.name))
    shelved = quorum | _consumed(group.dead_retention)
    queues = [
        Queue(names.shelf("dead"), "dead letters", shelved, _TUNABLE),
        Queue(names.shelf("trial"), "notes on messages that may kill workers", shelved, _TUNABLE),
    ]
    for tier in () if group.topic.ordered else TIERS:
        waiting = quorum | {
            "x-message-ttl": _milliseconds(tier),
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": names.queue(None),
            "x-dead-letter-strategy": "at-least-once",
            # Without this the broker silently falls back to at-most-once.
            "x-overflow": "reject-publish",
        }
        queues.append(Queue(names.tier(tier), "retries and delays", waiting, (_REPLICAS,)))
    return queues


def history_queue(config: Config, topic: TopicSpec) -> Queue | None:
    options = options_of(config, topic.name)
    if not options.stream:
        return None
    arguments: dict[str, Any] = {
        "x-queue-type": "stream",
        "x-max-age": f"{math.ceil(topic.retention)}s",
        "x-stream-max-segment-size-bytes": SEGMENT_BYTES,
    }
    if options.stream_max_bytes:
        arguments["x-max-length-bytes"] = options.stream_max_bytes
    name = TopicNames.of(config, topic.name).history
    return Queue(name, "messages kept for replay", arguments, ("x-max-age",))


def plan(config: Config, target: TopicSpec | GroupSpec) -> list[Resource]:
    if isinstance(target, GroupSpec):
        if target.temporary:
            return []
        return [q.resource for q in side_queues(config, target) + main_queues(config, target)]
    names = TopicNames.of(config, target.name)
    resources = [Resource("stream", names.catalog, "the topic's settings and its list of groups")]
    if not names.bound:
        resources.insert(0, Resource("topic exchange", names.exchange, "a copy for each group"))
        resources.append(Resource("fanout exchange", names.marker(target), "marks the settings"))
    if history := history_queue(config, target):
        resources.append(history.resource)
    for source in options_of(config, target.name).sources:
        resources.append(
            Resource("binding", source.exchange, f'feeds the topic, by "{source.key}"')
        )
    return resources
