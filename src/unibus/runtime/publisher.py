"""Publishing: from sealed envelopes, past the checks that need the broker, to their outlets."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from unibus import wire
from unibus.driver import Destination, Envelope, TopicSpec, partition_for
from unibus.errors import (
    BrokerError,
    InvalidMessage,
    MessageTooLarge,
    NotOpen,
    PublishError,
    PublishManyError,
    PublishRefused,
)
from unibus.message import Outgoing
from unibus.runtime.blobs import Blobs
from unibus.runtime.catalog import Catalog
from unibus.runtime.link import Link
from unibus.runtime.outlet import Errors, Outlet
from unibus.runtime.sealing import seal
from unibus.settings import Settings
from unibus.telemetry import Telemetry
from unibus.topic import Topic

T = TypeVar("T")
R = TypeVar("R")

_CLOSE_TIMEOUT = 3.0
# The user's headers, and the core's own however long the names, the key and the id are.
_MAX_HEADERS = wire.MAX_HEADER_BYTES + 16 * 1024


class Publisher:
    """Everything that one open bus sends goes through here.

    A `reference` is a topic, or its bare name where nobody has defined it.
    """

    def __init__(
        self,
        link: Link,
        catalog: Catalog,
        telemetry: Telemetry,
        blobs: Blobs | None,
        settings: Settings,
    ) -> None:
        self._link = link
        self._catalog = catalog
        self._telemetry = telemetry
        self._blobs = blobs
        self._clock = link.backend.config.clock
        self._source = settings.source
        self._timeout = settings.publish_timeout
        self._outlets: dict[Destination, Outlet] = {}
        self._latest: tuple[Destination, Outlet] | None = None
        self._closed = False

    async def publish(
        self, topic: Topic[Any], reference: Topic[Any] | str, item: Outgoing[Any]
    ) -> str:
        """Publish one message, and return its id."""
        envelope = seal(topic, self._source, item, self._clock)
        await self._publish_one(topic.name, reference, envelope)
        return envelope.headers[wire.ID]

    def publish_sealed(
        self, name: str, reference: Topic[Any] | str, envelope: Envelope
    ) -> Awaitable[Errors]:
        """The short way for one message. An error is raised, or else given as by `send`."""
        spec = None if self._telemetry.on else self._catalog.known(reference)
        if spec is None or self._address(spec, envelope):
            return self._publish_one(name, reference, envelope)
        return self._send_one(spec, envelope, None)

    async def _publish_one(
        self, name: str, reference: Topic[Any] | str, envelope: Envelope
    ) -> Errors:
        telemetry = self._telemetry
        with telemetry.publishing(name, (envelope,)) if telemetry.on else contextlib.nullcontext():
            spec, deadline = self._catalog.known(reference), None
            if spec is None:
                spec, deadline = await self._find(reference)
            if self._address(spec, envelope):
                deadline = await self._offload(envelope, deadline)
            (error,) = await self._send_one(spec, envelope, deadline)
            if error is not None:
                raise error
        return (None,)

    def _send_one(
        self, topic: TopicSpec, envelope: Envelope, deadline: float | None
    ) -> Awaitable[Errors]:
        outlet = self._outlet(topic)
        if outlet.quiet and deadline is None:
            return outlet.send_now(envelope)
        return outlet.submit((envelope,), deadline)

    async def publish_many(
        self, topic: Topic[Any], reference: Topic[Any] | str, items: Sequence[Outgoing[Any]]
    ) -> list[str]:
        """Publish messages that have their ids. Sends none unless all of them are acceptable."""
        ids = [str(item.id) for item in items]
        envelopes = _for_all(lambda item: seal(topic, self._source, item, self._clock), items, ids)
        await self.publish_many_sealed(topic.name, reference, envelopes)
        return ids

    async def publish_many_sealed(
        self, name: str, reference: Topic[Any] | str, envelopes: Sequence[Envelope]
    ) -> None:
        ids = [envelope.headers[wire.ID] for envelope in envelopes]
        observed = self._telemetry.publishing(name, envelopes)
        with observed if self._telemetry.on else contextlib.nullcontext():
            deadline: float | None
            try:
                spec, deadline = await self._find(reference)
                large = _for_all(functools.partial(self._address, spec), envelopes, ids)
                for envelope, is_large in zip(envelopes, large, strict=True):
                    if is_large:
                        await self._offload(envelope, deadline)
                        deadline = None
            except PublishRefused as error:
                raise PublishManyError(ids, [error] * len(ids)) from error
            errors = await self.send(spec, envelopes, deadline)
            if any(errors):
                raise PublishManyError(ids, errors)

    def send(
        self, destination: Destination, envelopes: Sequence[Envelope], deadline: float | None = None
    ) -> asyncio.Future[Errors]:
        """Send envelopes as they are. The future gives an error, or None, for each."""
        return self._outlet(destination).submit(envelopes, deadline)

    def _outlet(self, destination: Destination) -> Outlet:
        if self._closed:
            raise NotOpen("The bus has closed.")
        # Hashing a destination is slow, and the next one is usually the same object.
        if self._latest is None or self._latest[0] is not destination:
            if destination not in self._outlets:
                outlet = Outlet(self._link, self._catalog, destination, self._timeout)
                self._outlets[destination] = outlet
            self._latest = destination, self._outlets[destination]
        return self._latest[1]

    async def close(self) -> None:
        self._closed = True
        await asyncio.gather(*(outlet.close(_CLOSE_TIMEOUT) for outlet in self._outlets.values()))

    async def _find(self, topic: Topic[Any] | str) -> tuple[TopicSpec, float]:
        """Look a topic up for a publish. Returns it with the publish's deadline."""
        deadline = asyncio.get_running_loop().time() + self._timeout
        try:
            async with asyncio.timeout_at(deadline):
                return await self._catalog.topic(topic), deadline
        except (TimeoutError, BrokerError) as error:
            name = topic if isinstance(topic, str) else topic.name
            reason = str(error) or self._link.trouble.reason or "The broker did not answer."
            raise PublishRefused(
                f'Refused: a message for "{name}" was not sent. {reason}'
            ) from error

    def _address(self, topic: TopicSpec, envelope: Envelope) -> bool:
        """Check an envelope and give it a partition. Says whether its body needs the blob store."""
        headers = envelope.headers
        if wire.PRIORITY in headers or wire.NOT_BEFORE in headers:
            self._check_scheduling(topic, envelope)
        if topic.ordered:
            if envelope.key is None:
                raise InvalidMessage(
                    f'Cannot publish to "{topic.name}": it is ordered, so each message needs a '
                    "key. Pass one, or give the Topic a key and publish a payload that has it."
                )
            envelope.partition = partition_for(envelope.key, topic.partitions)
        transport, blobs, size = self._link.transport, self._blobs, len(envelope.body)
        limit = transport.max_message_bytes or self._link.capabilities.max_message_bytes
        limit -= wire.METADATA_ROOM
        over_threshold = blobs and blobs.threshold is not None and size > blobs.threshold
        # Measuring is slow, and most messages are far too small to need it.
        if not over_threshold and (
            2 * (size + _MAX_HEADERS) <= limit or (size := transport.measure(envelope)) <= limit
        ):
            return False
        if blobs is None:
            raise MessageTooLarge(
                f'Cannot publish to "{topic.name}": the message takes {size} bytes with its '
                f"headers, and the limit on {self._link.backend.adapter.name} is {limit}. "
                "The setting blob_store lifts it.",
                size,
                limit,
            )
        blobs.check_size(envelope)
        return True

    def _check_scheduling(self, topic: TopicSpec, envelope: Envelope) -> None:
        if topic.ordered:
            raise InvalidMessage(
                f'Cannot publish to "{topic.name}": it is ordered, and a delay or a priority '
                "would break the order."
            )
        if wire.PRIORITY in envelope.headers:
            request = f'A message for "{topic.name}" asks for a priority'
            self._link.backend.require(request, lambda has: has.priorities)
        due = wire.parse_time(envelope.headers.get(wire.NOT_BEFORE))
        if due is not None and due.timestamp() - self._clock.now() > topic.retention:
            raise InvalidMessage(
                f'Cannot publish to "{topic.name}": the delay is longer than its retention of '
                f"{topic.retention:g} s."
            )

    async def _offload(self, envelope: Envelope, deadline: float | None) -> float:
        assert self._blobs is not None
        now = asyncio.get_running_loop().time()
        deadline = deadline or now + self._timeout
        try:
            await self._blobs.offload(envelope, deadline - now)
        except BrokerError as error:
            raise PublishRefused(f"Refused: a large message was not sent. {error}") from error
        return deadline


def _for_all(action: Callable[[T], R], things: Sequence[T], ids: Sequence[str]) -> list[R]:
    """Apply a check to every item. If any is invalid, refuse them all."""
    results: list[R] = []
    faults: dict[int, PublishError] = {}
    for index, thing in enumerate(things):
        try:
            results.append(action(thing))
        except InvalidMessage as error:
            faults[index] = error
    if faults:
        others = PublishRefused(f"Not sent, because item {min(faults)} is invalid.")
        raise PublishManyError(ids, [faults.get(index, others) for index in range(len(ids))])
    return results
