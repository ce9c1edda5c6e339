"""What a topic and a group need on the broker, in the order of creation.

Settings are spelled as in the broker's definitions file, and a catalog entry's as in its HTTP API.

A full queue refuses a publish, and whatever the broker takes out of a queue passes through the
group's `dropped` queue, where a worker sees it. That is format 2. In format 1, which is never
created, messages and dead letters pass nowhere, and there is no `delayed` queue.
"""

import math
from collections.abc import Mapping
from typing import Any

from unibus.driver import EARLY_BYTES, Config, GroupSpec, Resource, TopicSpec, Unsupported
from unibus_rabbitmq import catalog
from unibus_rabbitmq.names import (
    LATER,
    LONG_DELAY,
    TIERS,
    GroupNames,
    TopicNames,
    namespace_prefix,
    partitions,
)
from unibus_rabbitmq.settings import MAX_TTL, RabbitOptions, TopicOptions
from unibus_rabbitmq.streams import CONTENT_TYPE
from unibus_rabbitmq.wire import PERSISTENT

# Under -1, which also means no limit, a returned message goes to the tail and order is lost.
DELIVERY_LIMIT = 2**31 - 1
# Zero expires at the next check, and RabbitMQ 4.3 crashes a queue whose timer is 2**44 or more.
CONSUMER_TIMEOUT_MS = 2**40
CONSUMER_TIMEOUT = "x-consumer-timeout"
NO_TIMEOUT: dict[str, Any] = {CONSUMER_TIMEOUT: CONSUMER_TIMEOUT_MS}
"""For a queue, and for a consumer: from RabbitMQ 4.3 the consumer's value beats the queue's."""
MAX_PRIORITY = 9
PARTITION_WINDOW = 256
"""The prefetch of every consumer of a partition. It is part of the format.

The broker puts returned messages behind those that were returned before. They stay in order only
if each owner takes all that the last one returned, and returns its own all together.
"""
# A stream lets go of whole segments only, and the default one is 500 MB.
SEGMENT_BYTES = 16 * 1024 * 1024

# Finite, or a group that has no worker would fill the disk in spite of its retention.
_DROPPED_SECONDS = 14 * 86_400

_REPLICAS = "x-quorum-initial-group-size"


def plan(config: Config, target: TopicSpec | GroupSpec) -> list[Resource]:
    if isinstance(target, TopicSpec):
        return _plan_topic(config, target)
    if target.temporary:
        return []
    topic, names = TopicNames(config, target.topic.name), GroupNames.of(config, target)
    diverted = diverts_delays(config, target.topic)
    return [
        *side_queues(config, target, names),
        *main_queues(config, target, names),
        *bindings(topic, target, names, diverted=diverted),
        _entry(topic, catalog.group_record(target), f'lists the group "{target.name}"'),
        marker(topic.group_marker(target.name), "the group as complete"),
    ]


def _plan_topic(config: Config, topic: TopicSpec) -> list[Resource]:
    names = TopicNames(config, topic.name)
    resources = [catalog_queue(config, topic.name)]
    if not names.bound:
        entry = _entry(names, catalog.topic_record(topic), "the topic's settings")
        marked = marker(names.marker(topic), "the settings")
        resources = [topic_exchange(names), *resources, marked, entry]
    if diverts_delays(config, topic):
        resources += diversion(names)
    return resources + extras(config, topic)


def tolerated(resource: Resource) -> tuple[str, ...]:
    """The arguments in which an existing resource may differ without breaking a promise."""
    arguments = resource.settings["arguments"]
    if resource.name.endswith("/catalog"):
        # It is read alike whether it is a stream or a queue, so one of either type will do.
        return "x-queue-type", "x-single-active-consumer", _REPLICAS
    if "x-max-age" in arguments:
        return ("x-max-age",)
    if "x-dead-letter-strategy" in arguments:  # A wait queue's TTL is its wait.
        return (_REPLICAS,)
    # The last, because an existing group can have queues of both formats.
    return _REPLICAS, "x-message-ttl", CONSUMER_TIMEOUT, "x-dead-letter-exchange"


def options_of(config: Config, topic: str) -> TopicOptions:
    return config.options_as(RabbitOptions).for_topic(topic)


def _milliseconds(seconds: float) -> int:
    return math.ceil(min(seconds, MAX_TTL) * 1000)


def _ttl(seconds: float) -> dict[str, Any]:
    return {} if seconds == math.inf else {"x-message-ttl": _milliseconds(seconds)}


def _passing_to(queue: str) -> dict[str, Any]:
    """What leaves the queue unacknowledged goes to another, and a full queue drops nothing."""
    route = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}
    return route | {"x-overflow": "reject-publish"}


def classic_arguments(topic: TopicSpec, *, timed: bool) -> dict[str, Any]:
    """`timed`: the broker times a classic queue's consumers. One that does not refuses the word."""
    priorities = {} if topic.ordered else {"x-max-priority": MAX_PRIORITY}
    timeout = NO_TIMEOUT if timed else {}
    return {"x-queue-type": "classic", **priorities, **timeout, **_ttl(topic.retention)}


def _quorum(options: TopicOptions) -> dict[str, Any]:
    replicas = {_REPLICAS: options.replicas} if options.replicas else {}
    return {"x-queue-type": "quorum", "x-delivery-limit": DELIVERY_LIMIT, **replicas}


def main_queues(
    config: Config, group: GroupSpec, names: GroupNames, *, timed: bool = False
) -> list[Resource]:
    """The queues that a group consumes, unless it is bound to the user's own."""
    topic, options = group.topic, options_of(config, group.topic.name)
    if names.existing and not topic.ordered:
        return []
    arguments = _quorum(options) | NO_TIMEOUT | _ttl(topic.retention)
    if options.queue_type == "classic":
        if topic.ordered:
            raise Unsupported(
                f'The ordered topic "{topic.name}" needs queue_type=quorum on rabbitmq: a classic '
                "queue counts no deliveries, so a message that kills workers would never leave."
            )
        arguments = classic_arguments(topic, timed=timed)
    if topic.ordered:
        arguments["x-single-active-consumer"] = True
    if not names.format_1:
        arguments |= _passing_to(names.dropped)
    limits = {"x-max-length": options.max_length, "x-max-length-bytes": options.max_length_bytes}
    for name, limit in limits.items():
        if limit:
            arguments |= {name: limit, "x-overflow": "reject-publish"}
    return [
        _queue(names.queue(p), "messages" if p is None else f"partition {p}", arguments)
        for p in partitions(topic)
    ]


def side_queues(config: Config, group: GroupSpec, names: GroupNames) -> list[Resource]:
    """A group's other queues, `dropped` first."""
    quorum = _quorum(options_of(config, group.topic.name))
    dead = trial = quorum | NO_TIMEOUT | _ttl(group.dead_retention)
    queues = []
    if names.ordered or not names.format_1:
        # At least the retention, for which a delayed message that expired too soon is still owed.
        dropped = dead | _ttl(max(group.topic.retention, _DROPPED_SECONDS))
        purpose = "what the broker removed, until a worker reports it"
        queues.append(_queue(names.dropped, purpose, dropped))
    if not names.format_1:
        dead = dead | _passing_to(names.dropped)
    if names.v2:
        trial = trial | {"x-expires": _milliseconds(MAX_TTL)}  # Existing queues have it.
    queues += [
        _queue(names.side_queue("dead"), "dead letters", dead),
        _queue(names.side_queue("trial"), "crash markers", trial),
    ]
    if names.ordered:
        journal = quorum | NO_TIMEOUT | _passing_to(names.dropped)
        queues.append(_queue(names.side_queue("aside"), "keys that are set aside", journal))
    waits = {} if group.topic.ordered else {names.tier(tier): tier for tier in TIERS}
    if diverts_delays(config, group.topic) and not (names.format_1 or names.existing):
        # Nothing here is due before it expires, so a worker that ignores the queue is not late.
        waits[names.delayed] = LONG_DELAY
    for name, seconds in waits.items():
        # The broker needs reject-publish for this, and without it silently goes at-most-once.
        strategy = {"x-dead-letter-strategy": "at-least-once"}
        waiting = quorum | _ttl(seconds) | _passing_to(names.queue(None)) | strategy
        queues.append(_queue(name, "retries and delays", waiting))
    return queues


def diverts_delays(config: Config, topic: TopicSpec) -> bool:
    """Whether long delays go round the queues of the topic's groups, if those have format 2."""
    return topic.durable and not topic.ordered and config.resource(topic.name) is None


def diversion(topic: TopicNames) -> list[Resource]:
    """The exchanges between a topic and those groups. No binding can leave a key out."""
    otherwise = {"alternate-exchange": topic.now}
    return [
        _exchange(topic.now, "topic", "what has no long delay", {}),
        _exchange(topic.later, "direct", "what has a long delay", otherwise),
        _binding(topic.exchange, topic.later, "#", {}, kind="exchange"),
    ]


def bindings(
    topic: TopicNames, group: GroupSpec, names: GroupNames, *, diverted: bool
) -> list[Resource]:
    if names.existing:
        return []
    if diverted:  # The first decides where a delay goes.
        return [
            _binding(topic.later, names.delayed, LATER, {}),
            _binding(topic.now, names.queue(None), "#", {}),
        ]
    return [b for p in partitions(group.topic) for b in topic_bindings(topic, names.queue(p), p)]


def topic_bindings(
    topic: TopicNames, queue: str, partition: int | None, *only: str
) -> list[Resource]:
    keys = topic.keys(partition) if topic.bound or not only else only
    return [_binding(topic.exchange, queue, key, topic.binding_arguments) for key in keys]


def topic_exchange(topic: TopicNames) -> Resource:
    return _exchange(topic.exchange, "topic", "a copy for each group", {}, internal=False)


def marker(name: str, what: str = "") -> Resource:
    return _exchange(name, "fanout", f"marks {what}", {})


def catalog_queue(config: Config, topic: str) -> Resource:
    arguments: dict[str, Any] = {"x-queue-type": "stream"}
    if not config.options_as(RabbitOptions).streams:
        # A reader hides what it holds, so readers have to take turns.
        arguments = _quorum(options_of(config, topic)) | {"x-single-active-consumer": True}
    name = TopicNames(config, topic).catalog
    return _queue(name, "the topic's settings and its list of groups", arguments)


def state_streams(config: Config) -> list[Resource]:
    """The shared state's: the one that lasts, and the one for heartbeats."""
    if not config.options_as(RabbitOptions).streams:
        return []
    prefix, stream = namespace_prefix(config.namespace), {"x-queue-type": "stream"}
    bounded = {"x-max-length-bytes": 4 * 2**20, "x-stream-max-segment-size-bytes": 2**20}
    return [
        _queue(f"{prefix}/state", "groups and pauses", stream),
        _queue(f"{prefix}/workers", "the workers' heartbeats", stream | bounded),
    ]


def extras(config: Config, topic: TopicSpec) -> list[Resource]:
    """What the options add to a topic, also to one that exists."""
    options, names = options_of(config, topic.name), TopicNames(config, topic.name)
    resources = []
    if options.stream:
        arguments: dict[str, Any] = {
            "x-queue-type": "stream",
            "x-max-age": f"{math.ceil(topic.retention)}s",
            "x-stream-max-segment-size-bytes": SEGMENT_BYTES,
        }
        if options.stream_max_bytes:
            arguments["x-max-length-bytes"] = options.stream_max_bytes
        resources.append(_queue(names.history, "messages kept for replay", arguments))
        resources += topic_bindings(names, names.history, None)
    return resources + [
        _binding(source.exchange, names.exchange, source.key, source.arguments, kind="exchange")
        for source in options.sources
    ]


def early_queue(config: Config, topic: TopicSpec) -> Resource:
    options = options_of(config, topic.name)
    kind = {"x-queue-type": "classic"} if options.queue_type == "classic" else _quorum(options)
    arguments = kind | _ttl(topic.retention) | {"x-max-length-bytes": EARLY_BYTES}
    return _queue(TopicNames(config, topic.name).early, "early messages", arguments)


def starting_flag(names: GroupNames) -> Resource:
    return _queue(names.starting, "the group is being given its past", {"x-queue-type": "classic"})


def _lasting(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {"name": name, "durable": True, "auto_delete": False, "arguments": dict(arguments)}


def _queue(name: str, purpose: str, arguments: Mapping[str, Any]) -> Resource:
    kind = arguments["x-queue-type"]
    kind = kind if kind == "stream" else f"{kind} queue"
    return Resource(kind, name, purpose, _lasting(name, arguments))


def _exchange(
    name: str, kind: str, purpose: str, arguments: Mapping[str, Any], *, internal: bool = True
) -> Resource:
    settings = _lasting(name, arguments) | {"type": kind, "internal": internal}
    return Resource(f"{kind} exchange", name, purpose, settings)


def _binding(
    source: str, destination: str, key: str, arguments: Mapping[str, Any], *, kind: str = "queue"
) -> Resource:
    ends = {"source": source, "destination": destination, "destination_type": kind}
    settings = {**ends, "routing_key": key, "arguments": dict(arguments)}
    return Resource("binding", destination, f'fed by "{source}", with the key "{key}"', settings)


def _entry(topic: TopicNames, record: str, purpose: str) -> Resource:
    settings = {
        "exchange": "",
        "routing_key": topic.catalog,
        "properties": {"content_type": CONTENT_TYPE, "delivery_mode": PERSISTENT},
        "payload": record,
        "payload_encoding": "string",
    }
    return Resource("catalog entry", topic.catalog, purpose, settings)
