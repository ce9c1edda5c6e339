"""Confirmed publishing."""

from collections.abc import Mapping, Sequence
from typing import Any

from aiormq import spec

from unibus.driver import Busy, Envelope, PublishRefused, UnibusError, headers_size
from unibus_rabbitmq.client.connection import AmqpConnection, confirms
from unibus_rabbitmq.client.errors import translate_publish
from unibus_rabbitmq.wire import PERSISTENT, TRANSIENT, encode

_PROPERTY_ROOM = 1536

Results = list[UnibusError | None]


async def publish(
    connection: AmqpConnection,
    exchange: str,
    keys: Sequence[str],
    batch: Sequence[Envelope],
    *,
    mode: int = PERSISTENT,
    added: Mapping[int, dict[str, Any]] | None = None,
) -> Results:
    """Publish each envelope with its routing key.

    On the default exchange, "", the key names a queue, and one that is missing gives NotFound.
    `added` has headers that are no part of a message, by its place in the batch.
    """
    results, fitting = _encode(connection, batch, mode, added or {})
    channel, sound = await connection.lend(confirms=True), False
    try:
        calls = [
            channel.basic_publish(
                batch[index].body,
                exchange=exchange,
                routing_key=keys[index],
                properties=properties,
                mandatory=not exchange,
                wait=False,
            )
            for index, properties in fitting.items()
        ]
        errors, sound = await confirms(connection, calls), True
    finally:
        connection.take_back(channel, sound=sound)
    for index, error in zip(fitting, errors, strict=True):
        if error is not None:
            results[index] = translate_publish(error, connection.peer, len(batch[index].body))
    return results


async def publish_unconfirmed(
    connection: AmqpConnection, exchange: str, keys: Sequence[str], batch: Sequence[Envelope]
) -> Results:
    """Write transient messages, and wait only for room in the socket's buffer."""
    results, fitting = _encode(connection, batch, TRANSIENT, {})
    last = max(fitting, default=0)
    async with connection.borrow() as channel:
        for index, properties in fitting.items():
            body, key = batch[index].body, keys[index]
            await channel.basic_publish(
                body, exchange=exchange, routing_key=key, properties=properties, wait=index == last
            )
    return results


def _encode(
    connection: AmqpConnection,
    batch: Sequence[Envelope],
    mode: int,
    added: Mapping[int, dict[str, Any]],
) -> tuple[Results, dict[int, spec.Basic.Properties]]:
    """A refusal for each envelope that cannot be sent, and the others' properties by place."""
    if connection.blocked:
        raise Busy(connection.peer.blocked())
    results: Results = [None] * len(batch)
    limit, fitting = connection.frame_max, {}
    for index, envelope in enumerate(batch):
        properties = encode(envelope, mode)
        if index in added:
            properties.headers = {**(properties.headers or {}), **added[index]}
        if _overflows(envelope, properties, limit):
            results[index] = PublishRefused(f"The headers exceed RabbitMQ's frame_max of {limit}.")
        else:
            fitting[index] = properties
    return results, fitting


def _overflows(envelope: Envelope, properties: spec.Basic.Properties, frame_max: int) -> bool:
    """Headers travel in one frame, and the broker answers a longer one by disconnecting."""
    headers = envelope.headers
    characters = sum(map(len, headers)) + sum(map(len, headers.values()))
    # Folded, a character takes at most twelve bytes.
    if 12 * (characters + len(headers)) + _PROPERTY_ROOM < frame_max:
        return False
    doubtful = headers_size(headers) + _PROPERTY_ROOM > frame_max
    return doubtful and len(properties.marshal()) + 20 > frame_max
