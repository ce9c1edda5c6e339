"""The streams and consumers of a topic and a group, as the JetStream API spells them.

Their metadata is stored data. Nothing here does any I/O.
"""

import math
from collections.abc import Mapping, Sequence

from unibus.driver import KEY_WINDOW, ConfigError, GroupSpec, Resource, TopicSpec
from unibus_nats import wire
from unibus_nats.errors import Json
from unibus_nats.names import FORMAT, OWNERS_FORMAT, GroupNames, TopicNames
from unibus_nats.settings import NatsOptions

STREAM_ID = "unibus.stream-id"
START = "unibus.start"
GROUP = "unibus.group"
EARLY = "unibus.early"
"""On a topic's stream, until its first groups are declared."""
CHECKED = "unibus.checked"
"""On a group's first consumer: how far its losses have been reported. See losses.py."""

# An account reserves a stream's whole limit, also for a stream that stores nothing.
_UNUSED_BYTES = 1024
_OWNERS_BYTES = 128 * 1024


def nanoseconds(seconds: float) -> int:
    return min(round(seconds * 1e9), 2**62)


def partitions_of(topic: TopicSpec) -> Sequence[int | None]:
    return range(topic.partitions) if topic.ordered else [None]


def metadata(info: Json) -> Mapping[str, str]:
    return info["config"].get("metadata") or {}


def filters_of(info: Json) -> list[str]:
    """The subjects that an existing consumer reads."""
    config = info["config"]
    return config.get("filter_subjects") or [config.get("filter_subject") or ">"]


def consumers_of(names: GroupNames, group: GroupSpec) -> list[tuple[str, str]]:
    """A group's consumers: those of the topic's partitions in order, then that of the retries."""
    partitions = partitions_of(group.topic) if group.topic.durable else []
    consumers = [(names.topic.stream, names.consumer(partition)) for partition in partitions]
    if names.bound and (group.topic.ordered or not group.topic.durable):
        raise ConfigError(
            f'The group "{group.name}" cannot be bound to a consumer: "{group.topic.name}" must be '
            "unordered and durable for that."
        )
    if not (group.topic.ordered or group.temporary):
        consumers.append((names.retry_stream, names.retry_consumer))
    return consumers


def subjects_of(names: TopicNames, topic: TopicSpec) -> list[str]:
    if not topic.durable:
        return [names.unused]
    subjects = [subject for p in partitions_of(topic) for subject in names.subjects(p)]
    return [*subjects, names.redrives] if topic.ordered else subjects


def _stream(name: str, subjects: list[str], limit: int | None, **keeps: int) -> Json:
    """A stream on disk, which refuses messages once it has `limit` bytes."""
    config = {"name": name, "subjects": subjects, "retention": "limits", "storage": "file"}
    return {**config, **keeps, "max_bytes": limit or -1, "discard": "new"}


def latest_stream(name: str, subjects: list[str], options: NatsOptions, most: int) -> Json:
    """A stream that keeps the last message of each subject."""
    # An account reserves a stream's whole limit, so there is one only where it is asked for.
    limit = options.group_max_bytes or options.max_bytes
    return _stream(name, subjects, limit and min(limit, most), max_msgs_per_subject=1)


def topic_stream(names: TopicNames, topic: TopicSpec, options: NatsOptions) -> Json:
    limit = options.max_bytes and (options.max_bytes if topic.durable else _UNUSED_BYTES)
    config = _stream(names.stream, subjects_of(names, topic), limit, max_age=_age(topic.retention))
    labels = {
        "unibus.ordered": "true" if topic.ordered else "false",
        "unibus.durable": "true" if topic.durable else "false",
        "unibus.partitions": str(topic.partitions),
        "unibus.retention": repr(float(topic.retention)),
    }
    return config | {"storage": options.storage, "metadata": _owner(names) | labels}


def group_record(names: GroupNames, stream_id: str, start: int) -> dict[str, str]:
    """The metadata of each of a group's resources, so that any survivor can restore the others."""
    return {**_owner(names.topic), GROUP: names.group, STREAM_ID: stream_id, START: str(start)}


def checkpoint(start: int, sequence: int, surplus: int) -> dict[str, str]:
    return {CHECKED: f"{start} {sequence} {surplus}"}


def dead_stream(names: GroupNames, group: GroupSpec, options: NatsOptions) -> Json:
    subjects = [names.side_queue("dead"), names.side_queue("trial")]
    limit = options.group_max_bytes or options.max_bytes
    return _stream(names.dead_stream, subjects, limit, max_age=_age(group.dead_retention))


def aside_stream(names: GroupNames, options: NatsOptions) -> Json:
    limit = options.group_max_bytes or options.max_bytes
    return _stream(names.aside_stream, [names.side_queue("aside")], limit, max_age=0)


def retry_stream(names: GroupNames, options: NatsOptions) -> Json:
    limit = options.group_max_bytes or options.max_bytes
    config = _stream(names.retry_stream, [names.due, names.waiting("*")], limit, max_age=0)
    # With schedules the server allows no other discard, so limits.py keeps the stream from filling.
    return config | {"retention": "workqueue", "discard": "old", "allow_msg_schedules": True}


def owners_stream(names: GroupNames, options: NatsOptions, record: Mapping[str, str]) -> Json:
    config = latest_stream(names.owners_stream, [names.owners], options, _OWNERS_BYTES)
    return config | {"metadata": {**record, "unibus.format": OWNERS_FORMAT}}


def topic_consumer(names: GroupNames, group: GroupSpec, partition: int | None) -> Json:
    """A consumer of the topic's stream, but for where it starts."""
    config = _consumer(names.consumer(partition), group)
    if partition is not None:
        config["filter_subjects"] = [*names.topic.subjects(partition), names.redrive(partition)]
        config["max_ack_pending"] = KEY_WINDOW
    elif names.topic.subject:
        config["filter_subject"] = names.topic.subject
    if group.temporary:
        # Its worker keeps it alive with pulls and renewals, and deletes it. This is for a crash.
        config["inactive_threshold"] = nanoseconds(max(2 * group.lease, 10))
    return config


def retry_consumer(names: GroupNames, group: GroupSpec) -> Json:
    config = _consumer(names.retry_consumer, group)
    return config | {"deliver_policy": "all", "filter_subject": names.due}


def plan_topic(names: TopicNames, topic: TopicSpec, options: NatsOptions, copies: int) -> Resource:
    purpose = "messages" if topic.durable else "the topic's settings, and no messages"
    if names.bound:
        return Resource("stream", names.stream, f"{purpose} (must exist)")
    config = topic_stream(names, topic, options) | {"num_replicas": copies}
    return Resource("stream", names.stream, purpose, config)


def plan_group(
    names: GroupNames, group: GroupSpec, options: NatsOptions, copies: int
) -> list[Resource]:
    # Where the group will begin is not known here, so a lost consumer is restored from the start.
    record = {"metadata": group_record(names, "unknown", 1)}
    start: Json = {"deliver_policy": "new" if group.start is None else "all"}
    if group.start:
        start = {"deliver_policy": "by_start_time", "opt_start_time": wire.timestamp(group.start)}

    def stream(purpose: str, config: Json) -> Resource:
        settings = record | config | {"num_replicas": copies}
        return Resource("stream", config["name"], purpose, settings)

    def consumer(on: str, purpose: str, config: Json) -> Resource:
        request = {"stream_name": on, "config": config | record}
        return Resource("consumer", f"{on}/{config['durable_name']}", purpose, request)

    plan = []
    if group.topic.ordered and not group.temporary:
        config = owners_stream(names, options, record["metadata"])
        plan.append(stream("which worker owns which partition", config))
        plan.append(stream("keys that are set aside", aside_stream(names, options)))
    for index, (on, name) in enumerate(consumers_of(names, group)):
        if on == names.retry_stream:
            plan.append(stream("retries and redrives", retry_stream(names, options)))
            plan.append(consumer(on, "retries that are due", retry_consumer(names, group)))
        elif names.bound:
            plan.append(Resource("consumer", f"{on}/{name}", "the group's place (must exist)"))
        else:
            partition = index if group.topic.ordered else None
            purpose = "the group's place" if partition is None else f"partition {index}"
            config = topic_consumer(names, group, partition)
            plan.append(consumer(on, purpose, config | start))
    if not group.temporary:
        plan.append(stream("dead letters", dead_stream(names, group, options)))
    return plan


def _owner(names: TopicNames) -> dict[str, str]:
    where = {"unibus.namespace": names.namespace, "unibus.topic": names.topic}
    return {"unibus.format": FORMAT, **where}


def _age(seconds: float) -> int:
    # The server takes no less, and zero is no limit.
    return 0 if seconds == math.inf else nanoseconds(max(seconds, 0.1))


def _consumer(name: str, group: GroupSpec) -> Json:
    return {
        "durable_name": name,
        "ack_policy": "explicit",
        "ack_wait": nanoseconds(group.lease),
        "max_deliver": -1,
        # Workers bound what they hold; a limit here would cap the size of the group.
        "max_ack_pending": -1,
        "max_waiting": 10_000,
    }
