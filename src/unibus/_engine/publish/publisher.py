"""Publishing: from envelopes, past the checks that need the broker, to their send queues."""

import asyncio
import contextlib
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from unibus._api.topic import Topic, spec_of
from unibus._codec import wire
from unibus._engine.connection.connection import Connection
from unibus._engine.connection.topology import Topology
from unibus._engine.groups import Groups
from unibus._engine.publish.encryption import Encryption, conform
from unibus._engine.publish.envelopes import check_all, check_publishable
from unibus._engine.publish.send_queue import Errors, SendQueue
from unibus._engine.publish.slots import Slots
from unibus._stores.blobs import Blobs
from unibus._stores.dedup.store import Record
from unibus._telemetry import Telemetry
from unibus.driver import PublishUnknown, UnibusError
from unibus.driver.model import Destination, Envelope, TopicSpec, partition_for
from unibus.errors import BrokerError, MessageTooLarge, NotOpen, PublishManyError, PublishRefused

T = TypeVar("T")

_CLOSE_TIMEOUT = 3.0
# The user's headers, and the core's own however long the names, the key and the id are.
_MAX_HEADERS = wire.MAX_HEADER_BYTES + 16 * 1024
_UNOBSERVED = contextlib.nullcontext()


@dataclass(eq=False, repr=False)
class Publisher:
    """Everything that one open bus sends goes through here."""

    _connection: Connection
    _topology: Topology
    _groups: Groups
    _telemetry: Telemetry
    _blobs: Blobs | None
    _slots: Slots
    _encryption: Encryption
    _timeout: float
    _loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    _queues: dict[Destination, SendQueue] = field(default_factory=dict)
    _closed: bool = False

    async def publish(
        self,
        topic: Topic[Any] | str,
        envelopes: Sequence[Envelope],
        *,
        many: bool = False,
        as_is: bool = False,
    ) -> None:
        """Send envelopes to a topic, or to a bare name where nobody has defined it.

        Sends none unless all are acceptable. With `many`, raises `PublishManyError`.
        `as_is` leaves encryption to the caller.
        """
        name, telemetry = topic if isinstance(topic, str) else topic.name, self._telemetry
        with telemetry.publishing(name, envelopes) if telemetry.on else _UNOBSERVED:
            deadline = self._loop.time() + self._timeout
            try:
                spec = self._groups.destination(topic) or await self._find(
                    self._groups.prepare(topic), name, deadline
                )
                encrypted = None if as_is else self._encryption.known(topic)
                if encrypted is None and not as_is:
                    encrypted = await self._find(self._encryption.applies(topic), name, deadline)
                if many:
                    ids = _ids(envelopes)
                    large = check_all(lambda e: self._address(spec, e, encrypted), envelopes, ids)
                else:
                    large = [self._address(spec, envelopes[0], encrypted)]
                records = None
                if wire.SLOT in envelopes[0].headers or (
                    many and any(wire.SLOT in e.headers for e in envelopes)
                ):
                    records = await self._find(self._slots.prepare(spec, envelopes), name, None)
                    deadline = self._loop.time() + self._timeout if many else deadline
                if True in large:
                    for envelope, is_large in zip(envelopes, large, strict=True):
                        if is_large:
                            await self._offload(envelope, deadline)
                            # The deadline of several moves on whenever one makes progress.
                            deadline = self._loop.time() + self._timeout if many else deadline
            except PublishRefused as error:
                if not many:
                    raise
                raise PublishManyError(_ids(envelopes), [error] * len(envelopes)) from error
            errors = await self.send(spec, envelopes, deadline)
            if records is not None:
                errors = await self._record_slots(records, errors)
            for failure in errors:
                if failure is not None:
                    raise PublishManyError(_ids(envelopes), errors) if many else failure

    async def cancel(self, topic: Topic[Any] | str, cancellations: Sequence[Envelope]) -> None:
        """Needs no broker: a slot's record has the lifetime of its messages already."""
        spec = TopicSpec(topic) if isinstance(topic, str) else spec_of(topic)
        await self._slots.cancel(spec, cancellations)

    def send(
        self, destination: Destination, envelopes: Sequence[Envelope], deadline: float | None = None
    ) -> asyncio.Future[Errors]:
        """Send envelopes as they are. The future gives an error, or None, for each."""
        if self._closed:
            raise NotOpen("The bus has closed.")
        if (queue := self._queues.get(destination)) is None:
            queue = SendQueue(self._connection, self._topology, destination, self._timeout)
            self._queues[destination] = queue
        return queue.submit(envelopes, deadline)

    async def fit(self, topic: TopicSpec, envelope: Envelope, *, dry_run: bool = False) -> None:
        """Before `send`, move a large body to the blob store, or raise `MessageTooLarge`."""
        if self._is_large(topic, envelope) and not dry_run:
            await self._offload(envelope, self._loop.time() + self._timeout)

    async def close(self) -> None:
        self._closed = True
        await asyncio.gather(*(queue.close(_CLOSE_TIMEOUT) for queue in self._queues.values()))

    async def _find(self, lookup: Awaitable[T], name: str, deadline: float | None) -> T:
        try:
            async with asyncio.timeout_at(deadline):
                return await lookup
        except (TimeoutError, BrokerError) as error:
            reason = str(error) or self._connection.fault.reason or "The broker did not answer."
            text = f'Refused: a message for "{name}" was not sent. {reason}'
            raise PublishRefused(text) from error

    async def _record_slots(self, records: list[Sequence[Record]], errors: Errors) -> Errors:
        pairs = list(zip(records, errors, strict=True))
        try:
            await self._slots.record([r for own, error in pairs if error is None for r in own])
        except UnibusError as error:
            unknown = PublishUnknown(
                f"Unknown: the message is stored, but may not have replaced its slot's. {error}"
            )
            return [failure or (unknown if own else None) for own, failure in pairs]
        return errors

    def _address(self, topic: TopicSpec, envelope: Envelope, encrypted: bool | None) -> bool:
        """Check an envelope and give it a partition. Says whether its body needs the blob store."""
        check_publishable(topic, envelope, self._connection)
        if encrypted or (encrypted is False and wire.REQUIRES in envelope.headers):
            conform(self._encryption.keys, topic.name, envelope, encrypted)
        if topic.ordered and envelope.key is not None:
            envelope.partition = partition_for(envelope.key, topic.partitions)
        return self._is_large(topic, envelope)

    def _is_large(self, topic: TopicSpec, envelope: Envelope) -> bool:
        connection, blobs, size = self._connection, self._blobs, len(envelope.body)
        limit = connection.max_message_bytes() - wire.METADATA_ROOM
        over_threshold = blobs and blobs.threshold is not None and size > blobs.threshold
        # Measuring is slow, and most messages are far too small to need it.
        if not over_threshold and (
            2 * (size + _MAX_HEADERS) <= limit
            or (size := connection.transport.measure(envelope)) <= limit
        ):
            return False
        if blobs is None:
            raise MessageTooLarge(
                f'Cannot publish to "{topic.name}": the message takes {size} bytes with its '
                f"headers, and the limit on {connection.backend.adapter.name} is {limit}. "
                "The setting blob_store lifts it.",
                size,
                limit,
            )
        blobs.check_size(envelope)
        return True

    async def _offload(self, envelope: Envelope, deadline: float) -> None:
        assert self._blobs is not None
        try:
            await self._blobs.offload(envelope, deadline - self._loop.time())
        except BrokerError as error:
            raise PublishRefused(f"Refused: a large message was not sent. {error}") from error


def _ids(envelopes: Sequence[Envelope]) -> list[str]:
    return [envelope.headers[wire.ID] for envelope in envelopes]
