"""Sending a batch: its subjects, and what the streams' answers mean."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from unibus.driver import Config, Destination, Envelope, GroupSpec, SideQueue, TopicSpec, topic_of
from unibus.errors import AccessDenied, BrokerError, Busy, NotFound, PublishRefused, UnibusError
from unibus_nats import errors, topology, wire
from unibus_nats.client.connection import Answer, Connection, Request, no_responders
from unibus_nats.limits import Limits, Results
from unibus_nats.names import GroupNames, Names, TopicNames

# A message that meets an election is never answered. Sending it again is safe: see its token.
SEND_PATIENCE = 2.0


class Sender:
    def __init__(self, config: Config, names: Names, limits: Limits) -> None:
        self._limits = limits
        self._config = config
        self._names = names
        self._bound_subjects: dict[str, str] = {}

    async def send(
        self, connection: Connection, destination: Destination, batch: Sequence[Envelope]
    ) -> Results:
        stream, requests = await self._address(connection, destination, batch)
        results: Results = [None] * len(batch)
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
        topic = topic_of(destination)
        if isinstance(destination, GroupSpec) and not topic.ordered:
            store = partial(self._store, connection, stream)
            stored = await self._limits.park(connection, destination, sending, store)
        else:
            stored = await self._store(connection, stream, sending)
        for index, result in zip(fitting, stored, strict=True):
            results[index] = result
        full = any(stored) and any(isinstance(result, errors.Full) for result in stored)
        if not isinstance(destination, TopicSpec) and (full or not any(stored)):
            group = destination.group if isinstance(destination, SideQueue) else destination
            self._limits.note(group, full=full)
        if full and stream == self._names.topic(topic.name).stream:
            with suppress(UnibusError):  # The core sends them again, and says why.
                await self._limits.trim(connection, topic)
        return results

    async def _store(
        self, connection: Connection, stream: str, requests: Sequence[Request]
    ) -> Results:
        results: Results = []
        unheard = None
        answers = await connection.exchange(requests, SEND_PATIENCE)
        for (subject, _, _), answer in zip(requests, answers, strict=True):
            if answer is None or isinstance(answer, UnibusError) or not no_responders(answer):
                results.append(_result(answer, stream))
            else:
                unheard = unheard or await self._why_unheard(connection, stream, subject)
                results.append(unheard)
        return results

    async def _address(
        self, connection: Connection, destination: Destination, batch: Sequence[Envelope]
    ) -> tuple[str, list[Request]]:
        """The stream that should store a batch, and its messages."""
        if isinstance(destination, TopicSpec):
            topic = self._names.topic(destination.name)
            if topic.bound:
                subject = await self._bound_subject(connection, topic)
                return topic.stream, [_request(subject, envelope) for envelope in batch]
            return topic.stream, [_request(topic.routed(e.partition, e.route), e) for e in batch]
        if isinstance(destination, SideQueue):
            names = self._names.group(destination.group)
            subject = names.side_queue(destination.kind)
            return names.side_stream(destination.kind), [_request(subject, e) for e in batch]
        names = self._names.group(destination)
        if destination.topic.ordered:
            # The topic's stream would confirm these whether or not the group exists.
            stream, partitions = names.topic.stream, {e.partition or 0 for e in batch}
            consumers = [(stream, names.consumer(partition)) for partition in partitions]
            await topology.read_consumers(connection, consumers)
            return stream, [_request(names.redrive(e.partition or 0), e) for e in batch]
        now = self._config.clock.now()
        return names.retry_stream, [_parked(names, envelope, now) for envelope in batch]

    async def _bound_subject(self, connection: Connection, topic: TopicNames) -> str:
        if (subject := self._bound_subjects.get(topic.topic)) is None:
            subjects = [topic.subject]
            if topic.subject is None:
                config = (await topology.read_stream(connection, topic.stream))["config"]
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
    if wire.confirms(answer.data, stream):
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
