"""Requests that manage topics and groups.

aiokafka's admin client returns responses as nested tuples, with the error codes left in them. It
cannot delete a group or remove a member at all, so those go over a bare connection.
"""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from aiokafka import TopicPartition
from aiokafka import errors as kafka
from aiokafka.admin import NewPartitions, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.protocol.admin import DeleteGroupsRequest, DescribeGroupsRequest
from aiokafka.protocol.group import LeaveGroupRequest

from unibus.driver import AccessDenied, BrokerError, Busy, ConfigError
from unibus_kafka.client.cluster import Cluster
from unibus_kafka.client.identity import succeeds
from unibus_kafka.errors import raise_for
from unibus_kafka.progress import Progress

_SET_ON_TOPIC = 1


async def create_topics(
    cluster: Cluster, wanted: Mapping[str, Mapping[str, Any]]
) -> list[tuple[str, int, str | None]]:
    """Ask for topics as `Resource.settings` has them. Returns name, error code and its detail."""
    topics = [
        NewTopic(name, spec["num_partitions"], spec["replication_factor"], None, spec["configs"])
        for name, spec in wanted.items()
    ]
    async with cluster.admin(f'create the Kafka topic "{min(wanted)}"') as admin:
        answer = await admin.create_topics(topics)
    return [(name, code, detail) for name, code, detail in answer.topic_errors]


async def delete_topics(cluster: Cluster, topics: list[str]) -> None:
    async with cluster.admin(f'delete the Kafka topic "{min(topics)}"') as admin:
        for name, code in (await admin.delete_topics(topics)).topic_error_codes:
            if code != kafka.UnknownTopicOrPartitionError.errno:
                raise_for(code, f'delete the Kafka topic "{name}"')


async def named(cluster: Cluster, prefix: str) -> tuple[list[str], set[str]]:
    """The topics and the consumer groups whose names begin with `prefix`."""
    async with cluster.admin(f'list the topics and groups under "{prefix}"') as admin:
        topics = [name for name in await admin.list_topics() if name.startswith(prefix)]
        groups = await admin.list_consumer_groups()
    return topics, {name for name, *_ in groups if name.startswith(prefix)}


async def topic_settings(cluster: Cluster, topic: str, *keys: str) -> dict[str, str]:
    """Those of these settings that the broker shows."""
    resource = ConfigResource(ConfigResourceType.TOPIC, topic, dict.fromkeys(keys))
    return await _settings(cluster, resource, f'read the settings of the Kafka topic "{topic}"')


async def change_settings(cluster: Cluster, topic: str, changes: Mapping[str, str | None]) -> None:
    """None removes one. aiokafka can only replace all that are set, so those are read first."""
    doing = f'change the settings of the Kafka topic "{topic}"'
    async with cluster.admin(doing) as admin:
        (answer,) = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, topic)])
        ((code, detail, _, _, entries),) = answer.resources
        raise_for(code, doing, detail)
        own = {key: value for key, value, _, source, *_ in entries if source == _SET_ON_TOPIC}
        wanted = {key: value for key, value in {**own, **changes}.items() if value is not None}
        resource = ConfigResource(ConfigResourceType.TOPIC, topic, wanted)
        (answer,) = await admin.alter_configs([resource])
    ((code, detail, *_),) = answer.resources
    raise_for(code, doing, detail)


async def add_partitions(cluster: Cluster, topic: str, total: int, *, dry: bool = False) -> None:
    async with cluster.admin(f'add partitions to the Kafka topic "{topic}"') as admin:
        with suppress(kafka.InvalidPartitionsError):  # Another process has.
            await admin.create_partitions({topic: NewPartitions(total)}, validate_only=dry)


async def cluster_size(cluster: Cluster) -> int | None:
    """At least how many brokers there are, with those that are down. None if that is hidden."""
    key, brokers = "offsets.topic.replication.factor", (await cluster.metadata([])).brokers
    resource = ConfigResource(ConfigResourceType.BROKER, str(brokers[0][0]), {key: None})
    try:
        # No consumer group works until the cluster has once had this many brokers.
        found = await _settings(cluster, resource, "read the settings of a Kafka broker")
    except (AccessDenied, BrokerError, ConfigError):
        return None
    return max(len(brokers), int(found[key])) if key in found else None


async def _settings(cluster: Cluster, resource: ConfigResource, doing: str) -> dict[str, str]:
    async with cluster.admin(doing) as admin:
        (answer,) = await admin.describe_configs([resource])
    ((code, detail, _, _, entries),) = answer.resources
    raise_for(code, doing, detail)
    return {key: value for key, value, *_ in entries if value is not None}


async def committed(
    cluster: Cluster, group: str, partitions: Sequence[TopicPartition]
) -> dict[TopicPartition, Progress]:
    """What a consumer group has committed, for those partitions where it has.

    A commit names its topic, so one that was meant for a deleted topic can land on its successor.
    """
    stored = await _stored(cluster, group, partitions)
    topics = await cluster.look_up(*{tp.topic for tp in stored})
    return {
        tp: progress
        for tp, progress in stored.items()
        if tp.topic in topics and not succeeds(topics[tp.topic].identity, progress.topic)
    }


async def _stored(
    cluster: Cluster, group: str, partitions: Sequence[TopicPartition]
) -> dict[TopicPartition, Progress]:
    async with cluster.admin(f'read the offsets of the consumer group "{group}"') as admin:
        while True:
            try:
                found = await admin.list_consumer_group_offsets(group, partitions=partitions)
            except kafka.KafkaError as error:
                if not error.retriable or isinstance(error, kafka.KafkaConnectionError):
                    raise
                await cluster.metadata([])
            else:
                # aiokafka returns nothing, not an error, while the coordinator is loading.
                if len(found) == len(partitions):
                    return {tp: Progress.load(*at) for tp, at in found.items() if at.offset >= 0}
            await asyncio.sleep(0.1)


async def evict(cluster: Cluster, group: str, client: str | None = None) -> None:
    """Remove a consumer group's members, or one client's, without waiting for a timeout."""
    async with cluster.coordinator(group, f'remove members of "{group}"') as connection:
        await _evict(connection, group, client)


async def delete_group(cluster: Cluster, group: str) -> None:
    doing = f'delete the consumer group "{group}"'
    async with cluster.coordinator(group, doing) as connection:
        for _ in range(5):
            ((_, code),) = (await connection.send(DeleteGroupsRequest([group]))).results
            if code != kafka.NonEmptyGroup.errno:
                return raise_for(0 if code == kafka.GroupIdNotFound.errno else code, doing)
            await _evict(connection, group, None)
    raise Busy(f"Cannot {doing}: its workers keep joining it. Stop them first.")


async def has_successor(cluster: Cluster, group: str, instance: str, member: str) -> bool:
    """Whether another member has taken the place of this static one."""
    async with cluster.coordinator(group, f'list the members of "{group}"') as connection:
        # aiokafka cannot ask for instance ids. A member id is that and a UUID, of fixed length.
        return any(
            other != member and len(other) == len(member) and other.startswith(f"{instance}-")
            for other, *_ in await _members(connection, group)
        )


async def _members(connection: Any, group: str) -> list[Any]:
    answer = await connection.send(DescribeGroupsRequest([group]))
    ((code, _, _, _, _, members, *_),) = answer.groups
    raise_for(0 if code == kafka.GroupIdNotFound.errno else code, f'list the members of "{group}"')
    return list(members)


async def _evict(connection: Any, group: str, client: str | None) -> None:
    for member, client_id, *_ in await _members(connection, group):
        if client in (None, client_id):
            await connection.send(LeaveGroupRequest(group, member))
