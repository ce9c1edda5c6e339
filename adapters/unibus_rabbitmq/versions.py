"""What differs between versions of RabbitMQ, and what an operator should do about it."""

import re
from typing import TypeAlias

from unibus.driver import Config, TopicSpec, Unsupported
from unibus_rabbitmq.client.connection import AmqpConnection
from unibus_rabbitmq.layout import options_of
from unibus_rabbitmq.settings import RabbitOptions

Version: TypeAlias = tuple[int, int]

OLDEST = (3, 13)
NEWEST = (4, 3)

NO_PRIORITIES = (
    "Quorum queues have priorities from RabbitMQ 4.0. Upgrade it, or set queue_type=classic."
)
ONE_ACTIVE_WORKER = (
    "Before RabbitMQ 4.0 one worker of an ordered group gets every partition, and the others only "
    "stand by. Upgrade the broker to share the partitions."
)
FORMAT_1 = (
    "The group's queues have format 1: a max-length policy drops their messages unseen, and dead "
    "letters expire (by default after 14 days). To change that, drain the group, delete it and "
    "declare it again."
)
_NEEDS_CONFIGURE = (
    "This release of RabbitMQ needs the configure permission even to look at a queue or an "
    "exchange. Grant it to every account, or upgrade to 4.2.7, 4.3.1 or later."
)
_LEAKS = " It also gives messages to queues that any topic exchange binds with an empty key."


def fault_of(connection: AmqpConnection) -> str | None:
    """What is wrong with the broker's release, if it is one to avoid."""
    release = str(connection.client.server_properties.get("version"))
    return {"4.2.6": _NEEDS_CONFIGURE, "4.3.0": _NEEDS_CONFIGURE + _LEAKS}.get(release)


def version_of(connection: AmqpConnection) -> Version:
    """Another product, whose numbers mean something else, is taken for the newest RabbitMQ."""
    properties = connection.client.server_properties
    match = re.match(r"(\d+)\.(\d+)", str(properties.get("version")))
    if match is None or properties.get("product") != "RabbitMQ":
        return NEWEST
    return int(match[1]), int(match[2])


def require_supported(connection: AmqpConnection) -> None:
    if (version := version_of(connection)) < OLDEST:
        raise Unsupported(
            f"{connection.peer} is version {version[0]}.{version[1]}, and unibus needs "
            f"{OLDEST[0]}.{OLDEST[1]} or later."
        )


def times_classic_queues(version: Version) -> bool:
    return version < (4, 3)


def ignores_priorities(config: Config, version: Version, topic: str) -> bool:
    """Whether a priority would do nothing. What the user's own queues do is the user's to know."""
    bound = any(name.partition("/")[0] == topic for name in config.resources)
    return version < (4, 0) and options_of(config, topic).queue_type == "quorum" and not bound


def has_one_active_worker(version: Version, topic: TopicSpec) -> bool:
    return version < (4, 0) and topic.ordered and topic.partitions > 1


def lacks(config: Config, version: Version) -> dict[str, str]:
    options, missing = config.options_as(RabbitOptions), {}
    # No topic has the empty name, so it stands for all that have no settings of their own.
    topics = ["", *options.topics, *(name.partition("/")[0] for name in config.resources)]
    if all(ignores_priorities(config, version, topic) for topic in topics):
        missing["priorities"] = NO_PRIORITIES
    if not options.streams:
        missing["replay"] = "A replay reads a stream, and the option streams is false."
    return missing
