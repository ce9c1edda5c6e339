"""The port, on one connection at a time."""

from __future__ import annotations

import asyncio
import json
import random
from collections.abc import Sequence

from unibus.driver import (
    AccessDenied,
    BrokerError,
    Browser,
    Busy,
    Config,
    ConfigError,
    Destination,
    Disconnected,
    Envelope,
    GroupSpec,
    NotFound,
    PublishRefused,
    Receiver,
    Resource,
    Shelf,
    Stats,
    TopicSpec,
    Transport,
    UnibusError,
)
from unibus_nats import errors, provision, wire
from unibus_nats.browser import NatsBrowser
from unibus_nats.connection import Answer, Connection, Request, no_responders
from unibus_nats.live import LiveReceiver
from unibus_nats.login import login
from unibus_nats.names import GroupNames, TopicNames
from unibus_nats.receiver import Memory, NatsReceiver
from unibus_nats.replay import rewind
from unibus_nats.settings import NatsOptions

# A message that meets an election is never answered. Sending it again is safe: see its token.
SEND_PATIENCE = 2.0


class NatsTransport(Transport):
    sends_in_caller = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.url.path.strip("/"):
            raise ConfigError("A NATS URL has no path. To keep applications apart, set namespace.")
        self._options = config.options_as(NatsOptions)
        self._addresses = [
            f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            for host, port in config.url.addresses(4222)
        ]
        random.shuffle(self._addresses)
        self._current: Connection | None = None
        self._memory = Memory()
        self._topics: dict[str, TopicNames] = {}
        self._groups: dict[tuple[str, str], GroupNames] = {}
        self._bound_subjects: dict[str, str] = {}

    async def open(self) -> None:
        if self._current is not None and self._current.failure is None:
            return
        await self.close()
        who, arguments = await asyncio.to_thread(login, self.config.url, self._options)
        failures = []
        for address in list(self._addresses):
            # The host that was tried last is the likeliest to be down next time.
            self._addresses.append(self._addresses.pop(0))
            connection = self._current = Connection(address, who, self._options)
            try:
                await connection.open(arguments)
            except BaseException as error:
                await connection.close()
                if not isinstance(error, Disconnected):
                    raise
                failures.append(str(error))
            else:
                self.max_message_bytes = connection.max_payload - wire.OVERHEAD
                return
        raise Disconnected("; ".join(sorted(failures)))

    async def close(self) -> None:
        if self._current is not None:
            await self._current.close()

    async def check(self) -> None:
        await self._connection.ping()

    async def describe(self, topic: str) -> TopicSpec | None:
        names = self._topic(topic)
        info = await provision.find_stream(self._connection, names.stream)
        return None if info is None else provision.read_topic(names, info)

    async def declare_topic(self, topic: TopicSpec) -> TopicSpec:
        names = self._topic(topic.name)
        return await provision.declare_topic(self._connection, names, topic, self._options)

    async def declare_group(self, group: GroupSpec) -> None:
        await provision.declare_group(
            self._connection, self._group(group), group, self._options.replicas, self._memory.floors
        )

    async def rewind(self, group: GroupSpec, since: float) -> None:
        await rewind(self._connection, self._group(group), group, since, self._memory.floors)

    async def delete_group(self, topic: str, group: str) -> None:
        names = GroupNames(self.config, self._topic(topic), group)
        await provision.delete_group(self._connection, names)

    async def delete_topic(self, topic: str) -> None:
        names = self._topic(topic)
        for group in await provision.list_groups(self._connection, names):
            await self.delete_group(topic, group)
        if not names.bound:
            await provision.delete_stream(self._connection, names.stream)

    def plan(self, target: TopicSpec | GroupSpec) -> Sequence[Resource]:
        if isinstance(target, TopicSpec):
            topic = self._topic(target.name)
            purpose = "messages" if target.durable else "the topic's settings, and no messages"
            purpose += " (must exist)" if topic.bound else ""
            return [Resource("stream", topic.stream, purpose)]
        names = self._group(target)
        resources = []
        for index, (stream, name) in enumerate(provision.consumers_of(names, target)):
            if stream == names.retry_stream:
                resources.append(Resource("stream", stream, "retries and redrives"))
                purpose = "retries that are due"
            elif target.topic.ordered:
                purpose = f"partition {index}"
            else:
                purpose = "the group's place (must exist)" if names.bound else "the group's place"
            resources.append(Resource("consumer", f"{stream}/{name}", purpose))
        if not target.temporary:
            resources.append(Resource("stream", names.shelf_stream, "dead letters"))
        return resources

    async def send(
        self, destination: Destination, batch: Sequence[Envelope]
    ) -> Sequence[UnibusError | None]:
        connection = self._connection
        stream, requests = await self._address(connection, destination, batch)
        results: list[UnibusError | None] = [None] * len(batch)
        fitting = []
        for index, (_, body, headers) in enumerate(requests):
            # The client counts only the body, and the server hangs up on a message that is over.
            size = wire.size(headers or {})
            if size + len(body) <= connection.max_payload and size <= wire.MAX_HEADER_BYTES:
                fitting.append(index)
            else:
                results[index] = PublishRefused(
                    f"The message has {size + len(body)} bytes, {size} of them headers. NATS takes "
                    f"{connection.max_payload} (max_payload), {wire.MAX_HEADER_BYTES} of headers."
                )
        sending = [requests[index] for index in fitting]
        if isinstance(destination, TopicSpec) and not destination.durable:
            await connection.emit(sending)
            return results
        answers = await connection.exchange(sending, SEND_PATIENCE)
        unheard = None
        for index, answer in zip(fitting, answers, strict=True):
            if answer is None or isinstance(answer, UnibusError) or not no_responders(answer):
                results[index] = _result(answer, stream)
            else:
                unheard = unheard or await self._why_unheard(connection, stream, requests[index][0])
                results[index] = unheard
        return results

    async def receiver(self, group: GroupSpec, window: int) -> Receiver:
        # A temporary group's name is used once, so it is not worth keeping.
        names = GroupNames(self.config, self._topic(group.topic.name), group.name)
        kind = NatsReceiver if group.topic.durable else LiveReceiver
        receiver = kind(self._connection, names, group, self._memory)
        try:
            await receiver.open()
        except BaseException:
            await receiver.close()
            raise
        return receiver

    async def browse(self, shelf: Shelf) -> Browser:
        connection, names = self._connection, self._group(shelf.group)
        stream = names.shelf_stream
        info = errors.checked(await connection.call(f"STREAM.INFO.{stream}"), f'stream "{stream}"')
        return NatsBrowser(connection, stream, names.shelf(shelf.kind), info["state"]["last_seq"])

    async def stats(self, group: GroupSpec) -> Stats:
        connection, names = self._connection, self._group(group)
        consumers = await provision.read_consumers(connection, provision.consumers_of(names, group))
        dead = await self._count(names.shelf_stream, names.shelf("dead"))
        delayed = 0
        if not group.topic.ordered:
            stream = names.retry_stream
            answer = await connection.call(f"STREAM.INFO.{stream}", {"subjects_filter": names.due})
            state = errors.checked(answer, f'stream "{stream}"')["state"]
            delayed = max(0, state["messages"] - state.get("subjects", {}).get(names.due, 0))
        in_flight = sum(info["num_ack_pending"] for info in consumers)
        return Stats(
            ready=sum(info["num_pending"] for info in consumers),
            in_flight=in_flight if group.topic.durable else None,
            delayed=delayed,
            dead=dead,
        )

    @property
    def _connection(self) -> Connection:
        if self._current is None or not self._current.max_payload:
            raise Disconnected(f"Not connected to NATS at {', '.join(sorted(self._addresses))}.")
        return self._current

    def _topic(self, name: str) -> TopicNames:
        if (names := self._topics.get(name)) is None:
            names = self._topics[name] = TopicNames(self.config, name)
        return names

    def _group(self, group: GroupSpec) -> GroupNames:
        key = (group.topic.name, group.name)
        if (names := self._groups.get(key)) is None:
            names = self._groups[key] = GroupNames(self.config, self._topic(key[0]), group.name)
        return names

    async def _count(self, stream: str, subject: str) -> int:
        answer = await self._connection.call(f"STREAM.INFO.{stream}", {"subjects_filter": subject})
        state = errors.checked(answer, f'stream "{stream}"')["state"]
        return int(state.get("subjects", {}).get(subject, 0))

    async def _address(
        self, connection: Connection, destination: Destination, batch: Sequence[Envelope]
    ) -> tuple[str, list[Request]]:
        """The stream that should store a batch, and its messages."""
        if isinstance(destination, TopicSpec):
            topic = self._topic(destination.name)
            if topic.bound:
                subject = await self._bound_subject(topic)
                return topic.stream, [_request(subject, envelope) for envelope in batch]
            return topic.stream, [_request(topic.routed(e.partition, e.route), e) for e in batch]
        if isinstance(destination, Shelf):
            names = self._group(destination.group)
            return names.shelf_stream, [_request(names.shelf(destination.kind), e) for e in batch]
        names = self._group(destination)
        if destination.topic.ordered:
            # The topic's stream would confirm these whether or not the group exists.
            stream, partitions = names.topic.stream, {e.partition or 0 for e in batch}
            consumers = [(stream, names.consumer(partition)) for partition in partitions]
            await provision.read_consumers(connection, consumers)
            return stream, [_request(names.redrive(e.partition or 0), e) for e in batch]
        now = self.config.clock.now()
        return names.retry_stream, [_parked(names, envelope, now) for envelope in batch]

    async def _bound_subject(self, topic: TopicNames) -> str:
        if (subject := self._bound_subjects.get(topic.topic)) is None:
            subjects = [topic.subject]
            if topic.subject is None:
                answer = await self._connection.call(f"STREAM.INFO.{topic.stream}")
                config = errors.checked(answer, f'stream "{topic.stream}"')["config"]
                subjects = config.get("subjects", [])
            if len(subjects) != 1 or {"*", ">"} & set(str(subjects[0]).split(".")):
                raise PublishRefused(
                    f'"{topic.topic}" is bound to the subjects {subjects} of "{topic.stream}". To '
                    f'publish, bind it to one, as "{topic.stream}/SUBJECT".'
                )
            subject = self._bound_subjects[topic.topic] = str(subjects[0])
        return subject

    async def _why_unheard(self, connection: Connection, stream: str, subject: str) -> UnibusError:
        """Nobody listens on a subject when its stream is gone, and when it has no leader."""
        text = f'No NATS stream took "{subject}"'
        request = (f"{connection.api}.STREAM.INFO.{stream}", b"", None)
        try:
            (answer,) = await connection.exchange([request], 0.5)
        except UnibusError:
            answer = None
        if isinstance(answer, AccessDenied):
            return NotFound(f'{text}: "{stream}" is missing, or has no leader.')
        if answer is not None and not isinstance(answer, UnibusError) and answer.data:
            info = json.loads(answer.data)
            if errors.code(info) in errors.MISSING:
                return NotFound(f'{text}: "{stream}" does not exist.')
            if "config" in info and "cluster" not in info:
                subjects = info["config"].get("subjects")
                return NotFound(f'{text}: "{stream}" has the subjects {subjects}.')
        return Busy(f'{text}: "{stream}" has no leader, or has other subjects.')


def _request(subject: str, envelope: Envelope) -> Request:
    return subject, envelope.body, wire.encode(envelope.headers, {"Nats-Msg-Id": envelope.token})


def _parked(names: GroupNames, envelope: Envelope, now: float) -> Request:
    if envelope.not_before is None or envelope.not_before <= now:
        return _request(names.due, envelope)
    control = {
        "Nats-Msg-Id": envelope.token,
        "Nats-Schedule": wire.schedule(envelope.not_before),
        "Nats-Schedule-Target": names.due,
    }
    return names.waiting(envelope.token), envelope.body, wire.encode(envelope.headers, control)


def _result(answer: Answer, stream: str) -> UnibusError | None:
    if answer is None:
        return BrokerError(f'The NATS stream "{stream}" did not confirm the message.')
    if isinstance(answer, UnibusError):
        return answer
    # Nearly every answer is a confirmation from the right stream, which needs no parsing.
    if answer.data.startswith(f'{{"stream":"{stream}","seq":'.encode()):
        return None
    try:
        ack = json.loads(answer.data)
        if "error" in ack:
            return errors.of_publish(ack, stream)
        if ack["stream"] == stream:
            return None
    except (ValueError, KeyError, TypeError):
        pass
    return BrokerError(f'Something other than the NATS stream "{stream}" answered for the message.')
