"""Create, read back and delete streams and consumers."""

import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeAlias

from unibus.driver import KEY_WINDOW, Config, GroupSpec, TopicSpec, Transport, gather_all, host_port
from unibus.errors import AccessDenied, Busy, ConfigError, Disconnected, NotFound, Unsupported
from unibus_nats import errors, resources, wire
from unibus_nats.client.connection import Connection
from unibus_nats.errors import Json, checked, code
from unibus_nats.names import FORMAT, GroupNames, Names, TopicNames
from unibus_nats.resources import EARLY, GROUP, START, STREAM_ID, metadata, partitions_of
from unibus_nats.settings import NatsOptions

Floors: TypeAlias = dict[tuple[str, str], int]
"""By a stream's identity and a consumer's name: a sequence up to which all is acknowledged."""
Consumers: TypeAlias = Sequence[tuple[str, str]]
"""Each by its stream's name and its own."""


class Topology(Transport):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._options = config.options_as(NatsOptions)
        self._addresses = [host_port(*address) for address in config.url.addresses(4222)]
        self._current: Connection | None = None
        self._names = Names(config)
        self._floors: Floors = {}

    @property
    def _connection(self) -> Connection:
        if self._current is None or not self._current.max_payload:
            raise Disconnected(f"Not connected to NATS at {', '.join(sorted(self._addresses))}.")
        return self._current

    async def describe(self, topic: str) -> TopicSpec | None:
        names = self._names.topic(topic)
        info = await find_stream(self._connection, names.stream)
        return None if info is None else read_topic(names, info)

    async def declare_topic(self, topic: TopicSpec) -> TopicSpec:
        connection, names = self._connection, self._names.topic(topic.name)
        info = await find_stream(connection, names.stream)
        if info is None:
            if names.bound:
                raise NotFound(f'"{topic.name}" is bound to the missing stream "{names.stream}".')
            config = resources.topic_stream(names, topic, self._options)
            config["metadata"][STREAM_ID] = uuid.uuid4().hex
            if topic.keeps_early:
                config["metadata"][EARLY] = "true"
            info = await create_stream(connection, config, self._options.replicas)
        return read_topic(names, info)

    async def update_topic(self, topic: TopicSpec) -> None:
        connection, names = self._connection, self._names.topic(topic.name)
        config = (await read_stream(connection, names.stream))["config"]
        wanted = resources.topic_stream(names, topic, self._options)
        config["metadata"] = config.get("metadata", {}) | wanted["metadata"]
        config["max_age"] = wanted["max_age"]
        config["duplicate_window"] = min(config["duplicate_window"], wanted["max_age"])
        await _update_stream(connection, config)

    async def count_early(self, topic: TopicSpec) -> int | None:
        connection, names = self._connection, self._names.topic(topic.name)
        info = None if names.bound else await find_stream(connection, names.stream)
        return int(info["state"]["messages"]) if info and EARLY in metadata(info) else None

    async def hand_over(self, topic: TopicSpec, groups: Sequence[GroupSpec]) -> None:
        await gather_all(self.declare_group(replace(g, start=g.start or 0)) for g in groups)
        connection, names = self._connection, self._names.topic(topic.name)
        config = (await read_stream(connection, names.stream))["config"]
        if config.get("metadata", {}).pop(EARLY, None):
            await _update_stream(connection, config)

    async def declare_group(self, group: GroupSpec) -> None:
        connection, names = self._connection, self._names.group(group)
        stream, options = names.topic.stream, self._options
        topic = await read_stream(connection, stream)
        stream_id = metadata(topic).get(STREAM_ID, topic["created"])
        replicas = options.replicas or topic["config"]["num_replicas"]
        wanted = resources.consumers_of(names, group)
        consumers = await find_consumers(connection, wanted)
        if names.bound and consumers[0] is None:
            raise NotFound(f'"{group.name}" is bound to the missing consumer "{wanted[0][1]}".')
        dead = await find_stream(connection, names.dead_stream)
        retry = None if group.topic.ordered else await find_stream(connection, names.retry_stream)

        record = resources.group_record(names, stream_id, topic["state"]["last_seq"] + 1)
        if group.start is not None and not any([dead, retry, *consumers]):
            record[START] = str(await sequence_at(connection, names, group, group.start))
        record = _recorded([dead, retry, *consumers], record)
        if group.topic.ordered:
            aside = resources.aside_stream(names, options) | {"metadata": record}
            for config in (resources.owners_stream(names, options, record), aside):
                if await find_stream(connection, str(config["name"])) is None:
                    await create_stream(connection, config, replicas)
        if dead is None:
            config = resources.dead_stream(names, group, options) | {"metadata": record}
            # Of several first declarations, the one that creates this stream decides.
            record = _recorded([await create_stream(connection, config, replicas)], record)
        if not group.topic.ordered:
            config = resources.retry_stream(names, options) | {"metadata": record}
            retry = retry or await create_stream(connection, config, replicas)
            if not retry["config"].get("allow_msg_schedules"):
                raise _differs(f'stream "{names.retry_stream}"', "allow_msg_schedules", False, True)
        if record[STREAM_ID] != stream_id:
            # The topic's stream was made anew, so all of it is younger than the group.
            record = {**record, STREAM_ID: stream_id, START: "1"}

        changes = []
        settings = {"ack_wait": resources.nanoseconds(group.lease)}
        if group.topic.ordered:
            # This also migrates a group of format 1, which had 1 here and no owners.
            settings["max_ack_pending"] = KEY_WINDOW
        for index, ((on, name), info) in enumerate(zip(wanted, consumers, strict=True)):
            if info is None and on == stream:
                start = max(int(record[START]), self._floors.get((stream_id, name), 0) + 1)
                partition = index if group.topic.ordered else None
                config = resources.topic_consumer(names, group, partition) | {"metadata": record}
                config = starting_at(config, start, topic["state"]["first_seq"])
                changes.append((on, "create", config))
            elif info is None:
                config = resources.retry_consumer(names, group) | {"metadata": record}
                changes.append((on, "create", config))
            elif names.bound and on == stream:
                verify_consumer(info)
            elif not (group.by_proxy or settings.items() <= info["config"].items()):
                verify_consumer(info)
                changes.append((on, "update", info["config"] | settings))
        await put_consumers(connection, changes)
        if dead and dead["config"]["max_age"] and group.lifts_dead_retention:
            with suppress(AccessDenied):  # `advise` names whatever is refused.
                lifted = dead["config"] | {"max_age": 0}
                await connection.call(f"STREAM.UPDATE.{names.dead_stream}", lifted)

    async def delete_group(self, topic: str, group: str) -> None:
        names = GroupNames(self.config, self._names.topic(topic), group)
        connection, stream = self._connection, names.topic.stream
        if (info := await find_stream(connection, stream)) is not None:
            spec = read_topic(names.topic, info)
            if not names.bound:
                consumers = [(stream, names.consumer(p)) for p in partitions_of(spec)]
                await delete_consumers(connection, consumers)
            if spec.ordered:
                await purge(connection, stream, {"filter": names.redrive("*")})
        # The streams go last: an interrupted `delete_topic` finds the group again by them.
        for own in (names.retry_stream, names.dead_stream, names.aside_stream, names.owners_stream):
            await delete_stream(connection, own)

    async def delete_topic(self, topic: str) -> None:
        names = self._names.topic(topic)
        for group in await list_groups(self._connection, names):
            await self.delete_group(topic, group)
        if not names.bound:
            await delete_stream(self._connection, names.stream)


def _found(answer: Json, what: str) -> Json | None:
    return None if code(answer) in errors.MISSING else checked(answer, what)


async def find_stream(connection: Connection, name: str) -> Json | None:
    return _found(await connection.call(f"STREAM.INFO.{name}"), f'stream "{name}"')


async def read_stream(connection: Connection, name: str, request: Json | None = None) -> Json:
    return checked(await connection.call(f"STREAM.INFO.{name}", request), f'stream "{name}"')


async def get_messages(connection: Connection, stream: str, *requests: Json) -> list[Json]:
    """The stored messages that these requests find."""
    # The leader answers these. A direct get is quicker, but a replica may be behind.
    answers = await connection.calls([(f"STREAM.MSG.GET.{stream}", body) for body in requests])
    found = [answer for answer in answers if code(answer) not in errors.NO_MESSAGE]
    return [checked(answer, f'stream "{stream}"')["message"] for answer in found]


async def purge(connection: Connection, stream: str, request: Json) -> None:
    _found(await connection.call(f"STREAM.PURGE.{stream}", request), f'stream "{stream}"')


async def find_consumers(connection: Connection, consumers: Consumers) -> list[Json | None]:
    calls = [(f"CONSUMER.INFO.{stream}.{name}", None) for stream, name in consumers]
    answers = zip(consumers, await connection.calls(calls), strict=True)
    return [_found(answer, f'consumer "{name}"') for (_, name), answer in answers]


async def read_consumers(connection: Connection, consumers: Consumers) -> list[Json]:
    infos = await find_consumers(connection, consumers)
    if None in infos:
        stream, name = consumers[infos.index(None)]
        raise NotFound(f'NATS has no consumer "{name}" on the stream "{stream}".')
    return [info for info in infos if info]


def require_format(info: Json, known: str) -> None:
    if (version := metadata(info).get("unibus.format", known)) != known:
        raise Unsupported(
            f'The stream "{info["config"]["name"]}" has format {version}, and this version of '
            f"unibus knows only {known}. Upgrade it."
        )


def read_topic(names: TopicNames, info: Json) -> TopicSpec:
    config, stored = info["config"], metadata(info)
    if names.bound:
        return TopicSpec(names.topic)
    require_format(info, FORMAT)
    retention = stored.get("unibus.retention", config["max_age"] / 1e9 or TopicSpec.retention)
    topic = TopicSpec(
        names.topic,
        ordered=stored.get("unibus.ordered") == "true",
        partitions=int(stored.get("unibus.partitions", TopicSpec.partitions)),
        retention=float(retention),
        durable=stored.get("unibus.durable") != "false",
    )
    wanted = resources.subjects_of(names, topic)[0]
    if wanted not in config.get("subjects", ()):
        raise _differs(f'stream "{names.stream}"', "subjects", config.get("subjects"), [wanted])
    return topic


async def _update_stream(connection: Connection, config: Json) -> None:
    name = config["name"]
    checked(await connection.call(f"STREAM.UPDATE.{name}", config), f'stream "{name}"')


def starting_at(config: Json, start: int, first: int) -> Json:
    """A consumer's settings, to begin at a sequence of a stream whose oldest is `first`."""
    before = max(start, first) - 1
    return {key: value for key, value in config.items() if key != "opt_start_time"} | {
        "deliver_policy": "by_start_sequence",
        "opt_start_seq": start,
        "metadata": config.get("metadata", {}) | resources.checkpoint(start, before, before),
    }


async def declare_temporary(connection: Connection, names: GroupNames, group: GroupSpec) -> None:
    place: Json = {"deliver_policy": "new"}
    if group.start is not None:
        start = await sequence_at(connection, names, group, group.start)
        place = {"deliver_policy": "by_start_sequence", "opt_start_seq": start}
    partitions = partitions_of(group.topic) if group.topic.durable else []
    configs = [resources.topic_consumer(names, group, p) | place for p in partitions]
    await put_consumers(connection, [(names.topic.stream, "create", c) for c in configs])


async def sequence_at(
    connection: Connection, names: GroupNames, group: GroupSpec, since: float
) -> int:
    """The sequence of the first message that was, or will be, stored at `since` or later."""
    if not group.topic.durable:
        raise Unsupported(f'"{group.topic.name}" keeps nothing to replay. That needs durable=True.')
    stream = names.topic.stream
    # In this order, a message that is stored between the two is not skipped.
    last = (await read_stream(connection, stream))["state"]["last_seq"]
    request = {"start_time": wire.timestamp(max(since, 0)), "next_by_subj": ">"}
    found = await get_messages(connection, stream, request)
    return int(found[0]["seq"] if found else last + 1)


def verify_consumer(info: Json, *, ordered: bool = False) -> None:
    """Refuse a consumer whose settings would break a promise."""
    needs: Json = {"deliver_subject": None, "ack_policy": "explicit", "headers_only": None}
    if ordered and info["config"].get("max_ack_pending") == 1:
        raise ConfigError(
            f'The NATS consumer "{info["name"]}" has format 1, with max_ack_pending=1. Stop its '
            "group's workers, and run `unibus declare` to migrate it. It keeps its messages."
        )
    for setting, wanted in needs.items():
        if (actual := info["config"].get(setting) or None) != wanted:
            raise _differs(f'consumer "{info["name"]}"', setting, actual, wanted)


async def delete_consumers(connection: Connection, consumers: Consumers) -> None:
    calls = [(f"CONSUMER.DELETE.{stream}.{name}", None) for stream, name in consumers]
    for (_, name), answer in zip(consumers, await connection.calls(calls), strict=True):
        _found(answer, f'consumer "{name}"')


async def delete_stream(connection: Connection, name: str) -> None:
    _found(await connection.call(f"STREAM.DELETE.{name}"), f'stream "{name}"')


async def list_groups(connection: Connection, names: TopicNames) -> set[str]:
    streams = await list_streams(connection, names.groups)
    return {metadata(info)[GROUP] for info in streams if GROUP in metadata(info)}


async def list_streams(connection: Connection, subjects: str) -> list[Json]:
    return await _list(connection, "STREAM.LIST", {"subject": subjects}, "streams")


async def list_consumers(connection: Connection, stream: str) -> list[Json]:
    return await _list(connection, f"CONSUMER.LIST.{stream}", {}, "consumers")


async def _list(connection: Connection, path: str, request: Json, kind: str) -> list[Json]:
    found: list[Json] = []
    while True:
        answer = await connection.call(path, request | {"offset": len(found)})
        page = checked(answer, f"the list of {kind}")
        if page.get("missing"):
            raise Busy(f"NATS cannot list these {kind} for now: {', '.join(page['missing'])}.")
        found += page.get(kind) or []
        if not page.get(kind) or len(found) >= page["total"]:
            return found


def _recorded(infos: Sequence[Json | None], default: dict[str, str]) -> dict[str, str]:
    for info in infos:
        if info is not None and default.keys() <= (stored := metadata(info)).keys():
            return {key: stored[key] for key in default}
    return default


async def put_consumers(connection: Connection, changes: Sequence[tuple[str, str, Json]]) -> None:
    calls = []
    for stream, action, config in changes:
        request = {"stream_name": stream, "action": action, "config": config}
        calls.append((f"CONSUMER.CREATE.{stream}.{config['durable_name']}", request))
    for (_, _, config), answer in zip(changes, await connection.calls(calls), strict=True):
        if code(answer) not in errors.EXISTS:
            checked(answer, f'consumer "{config["durable_name"]}"')


async def create_stream(connection: Connection, config: Json, replicas: int | None) -> Json:
    """Create a stream, or return the one that another process has just created."""
    name = config["name"]
    for count in [replicas] if replicas else [3, 2, 1]:
        request = config | {"num_replicas": count}
        answer = await connection.call(f"STREAM.CREATE.{name}", request)
        # Only a small cluster is a reason for fewer copies; a node that is down or full is not.
        too_few = code(answer) == errors.NO_PEERS and "," not in answer["error"]["description"]
        if not (too_few or code(answer) == errors.NOT_CLUSTERED):
            break
    if code(answer) in errors.EXISTS:
        answer = await connection.call(f"STREAM.INFO.{name}")
    elif code(answer) == errors.LIMIT_REQUIRED:
        raise ConfigError(
            "This NATS account requires a size limit on every stream. Set the option max_bytes, "
            "as in nats://HOST?max_bytes=1GiB&group_max_bytes=64MiB."
        )
    elif code(answer) == errors.NO_TIER:
        raise ConfigError(
            f"This NATS account may have no stream with {count} replicas. Set the option replicas "
            "to a number that its plan has, as in nats://HOST?replicas=1."
        )
    elif code(answer) == errors.NOT_CLUSTERED:
        raise ConfigError(f"The option replicas is {replicas}, but this NATS is not a cluster.")
    return checked(answer, f'stream "{name}"')


def _differs(what: str, setting: str, actual: object, wanted: object) -> ConfigError:
    return ConfigError(
        f"The NATS {what} has {setting}={actual!r}, and unibus needs {wanted!r}. It was left as "
        "it is: change it, or use another."
    )
