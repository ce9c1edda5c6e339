"""From users' messages to envelopes, and on to their outlets."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from unibus import wire
from unibus.driver import Destination, Envelope, TopicSpec, headers_size, partition_for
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
from unibus.runtime.catalog import Catalog
from unibus.runtime.link import Link
from unibus.runtime.outlet import Outlet
from unibus.settings import Settings
from unibus.telemetry import Telemetry
from unibus.topic import Topic

_CLOSE_TIMEOUT = 3.0
# A bound on the core's own headers, however long the names, the key and the id are.
_MAX_PLAIN_HEADERS = 16 * 1024


def seal(
    topic: Topic[Any],
    source: str,
    payload: Any,
    key: str | None,
    id: str | None,
    user_headers: Mapping[str, str] | None,
) -> Envelope:
    """Validate a message and put it in the wire format. Needs no broker."""
    body, content_type, key = topic._encode(payload, key)
    token = wire.new_id()
    headers = {
        wire.SPEC_VERSION: "1.0",
        wire.ID: token if id is None else wire.checked_text(id, "The id"),
        wire.SOURCE: source,
        wire.TYPE: topic.name,
        wire.TIME: wire.timestamp(),
        wire.CONTENT_TYPE: content_type,
    }
    if key is not None:
        headers[wire.KEY] = key = wire.checked_text(key, "The key")
    if user_headers is not None:
        wire.add_user_headers(headers, user_headers)
        if (size := headers_size(headers)) > wire.MAX_HEADER_BYTES:
            raise MessageTooLarge(
                f'Cannot publish to "{topic.name}": the headers take {size} bytes, and the limit '
                f"is {wire.MAX_HEADER_BYTES}.",
                size,
                wire.MAX_HEADER_BYTES,
            )
    return Envelope(body, headers, token, key)


class Publisher:
    """Everything that one open bus sends goes through here."""

    def __init__(
        self, link: Link, catalog: Catalog, telemetry: Telemetry, settings: Settings
    ) -> None:
        self._telemetry = telemetry
        self._source = settings.source
        self._link = link
        self._catalog = catalog
        self._timeout = settings.publish_timeout
        self._outlets: dict[Destination, Outlet] = {}
        self._closed = False

    async def publish(
        self,
        topic: Topic[Any],
        reference: Topic[Any] | str,
        payload: Any,
        key: str | None,
        id: str | None,
        headers: Mapping[str, str] | None,
    ) -> str:
        """Publish one message. `reference` is the topic, or its bare name if nobody defined it."""
        envelope = seal(topic, self._source, payload, key, id, headers)
        if self._telemetry.on:
            with self._telemetry.publishing(topic.name, (envelope,)):
                await self._publish_one(reference, envelope)
        else:
            await self._publish_one(reference, envelope)
        return envelope.headers[wire.ID]

    async def _publish_one(self, topic: Topic[Any] | str, envelope: Envelope) -> None:
        spec, deadline = self._catalog.known(topic), None
        if spec is None:
            spec, deadline = await self.find(topic)
        self.address(spec, envelope)
        (error,) = await self.send(spec, (envelope,), deadline)
        if error is not None:
            raise error

    async def publish_many(
        self, topic: Topic[Any], reference: Topic[Any] | str, items: Sequence[Outgoing[Any]]
    ) -> list[str]:
        """Publish messages that have their ids. Sends none unless all of them are acceptable."""
        ids = [str(item.id) for item in items]
        envelopes: list[Envelope] = []

        def each(action: Callable[[Any], object], things: Sequence[object]) -> None:
            faults: dict[int, PublishError] = {}
            for index, thing in enumerate(things):
                try:
                    action(thing)
                except InvalidMessage as error:
                    faults[index] = error
            if faults:
                others = PublishRefused(f"Not sent, because item {min(faults)} is invalid.")
                raise PublishManyError(ids, [faults.get(i, others) for i in range(len(ids))])

        def add(item: Outgoing[Any]) -> None:
            headers = None if item.headers == {} else item.headers
            envelopes.append(seal(topic, self._source, item.payload, item.key, item.id, headers))

        each(add, items)
        observed = self._telemetry.publishing(topic.name, envelopes)
        with observed if self._telemetry.on else contextlib.nullcontext():
            try:
                spec, deadline = await self.find(reference)
            except PublishRefused as error:
                raise PublishManyError(ids, [error] * len(ids)) from error
            each(functools.partial(self.address, spec), envelopes)
            errors = await self.send(spec, envelopes, deadline)
            if any(errors):
                raise PublishManyError(ids, errors)
        return ids

    async def find(self, topic: Topic[Any] | str) -> tuple[TopicSpec, float]:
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

    def address(self, topic: TopicSpec, envelope: Envelope) -> None:
        """Check an envelope against the topic and the backend's limit, and give it a partition."""
        if topic.ordered:
            if envelope.key is None:
                raise InvalidMessage(
                    f'Cannot publish to "{topic.name}": it is ordered, so each message needs a '
                    "key. Pass one, or give the Topic a key and publish a payload that has it."
                )
            envelope.partition = partition_for(envelope.key, topic.partitions)
        transport = self._link.transport
        limit = transport.max_message_bytes or self._link.capabilities.max_message_bytes
        limit -= wire.METADATA_ROOM
        # Measuring is slow, and most messages are far too small to need it.
        if 2 * (len(envelope.body) + wire.MAX_HEADER_BYTES + _MAX_PLAIN_HEADERS) <= limit:
            return
        if (size := transport.measure(envelope)) > limit:
            raise MessageTooLarge(
                f'Cannot publish to "{topic.name}": the message takes {size} bytes with its '
                f"headers, and the limit on {self._link.backend.adapter.name} is {limit}.",
                size,
                limit,
            )

    def send(
        self, destination: Destination, envelopes: Sequence[Envelope], deadline: float | None = None
    ) -> asyncio.Future[list[PublishError | None]]:
        """Send envelopes as they are. The future gives an error, or None, for each."""
        if self._closed:
            raise NotOpen("The bus has closed.")
        outlet = self._outlets.get(destination)
        if outlet is None:
            outlet = Outlet(self._link, self._catalog, destination, self._timeout)
            self._outlets[destination] = outlet
        return outlet.submit(envelopes, deadline)

    async def close(self) -> None:
        self._closed = True
        await asyncio.gather(*(outlet.close(_CLOSE_TIMEOUT) for outlet in self._outlets.values()))
