"""Confirmed publishing."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any

from aiormq import spec

from unibus.driver import BrokerError, Busy, Envelope, PublishRefused, UnibusError, headers_size
from unibus_rabbitmq.errors import translate_publish
from unibus_rabbitmq.link import Link
from unibus_rabbitmq.wire import EARLIER, PERSISTENT, TRANSIENT, encode

ALARM_POLL = 0.25


async def publish(
    link: Link,
    exchange: str,
    keys: Sequence[str],
    batch: Sequence[Envelope],
    *,
    mode: int = PERSISTENT,
    earlier: Sequence[int] = (),
) -> list[UnibusError | None]:
    """Publish each envelope with its routing key.

    On the default exchange, "", the key names a queue, and one that is missing gives NotFound.
    `earlier` has each message's number of deliveries so far, if it has had any.
    """
    if await link.blocked():
        raise Busy(link.peer.blocked())
    results: list[UnibusError | None] = [None] * len(batch)
    frame_max = link.connection.connection_tune.frame_max
    # The client has no publish that returns before its confirm, so each needs a task.
    tasks: dict[int, asyncio.Task[Any]] = {}
    async with link.borrow(confirms=True) as channel:
        try:
            for index, envelope in enumerate(batch):
                properties = encode(envelope, mode)
                if earlier:
                    properties.headers = {**(properties.headers or {}), EARLIER: earlier[index]}
                if _overflows(envelope, properties, frame_max):
                    results[index] = _oversize(frame_max)
                    continue
                tasks[index] = asyncio.create_task(
                    channel.basic_publish(
                        envelope.body,
                        exchange=exchange,
                        routing_key=keys[index],
                        properties=properties,
                        mandatory=not exchange,
                        wait=False,
                    )
                )
            await _confirms(link, list(tasks.values()))
        except BaseException:
            for task in tasks.values():
                task.cancel()
            await asyncio.gather(*tasks.values(), return_exceptions=True)
            raise
    for index, task in tasks.items():
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        if error is not None:
            results[index] = translate_publish(error, link.peer, len(batch[index].body))
    return results


async def publish_unconfirmed(
    link: Link, exchange: str, keys: Sequence[str], batch: Sequence[Envelope]
) -> list[UnibusError | None]:
    """Write transient messages, and wait only for room in the socket's buffer."""
    if await link.blocked():
        raise Busy(link.peer.blocked())
    results: list[UnibusError | None] = [None] * len(batch)
    frame_max = link.connection.connection_tune.frame_max
    async with link.borrow() as channel:
        for index, envelope in enumerate(batch):
            properties = encode(envelope, TRANSIENT)
            if _overflows(envelope, properties, frame_max):
                results[index] = _oversize(frame_max)
                continue
            await channel.basic_publish(
                envelope.body,
                exchange=exchange,
                routing_key=keys[index],
                properties=properties,
                wait=index == len(batch) - 1,
            )
    return results


def _oversize(frame_max: int) -> PublishRefused:
    return PublishRefused(f"The headers exceed RabbitMQ's frame_max of {frame_max} bytes.")


async def _confirms(link: Link, tasks: list[asyncio.Task[Any]]) -> None:
    # The last is usually confirmed last, so a batch shares one wait.
    for task in reversed(tasks):
        while not task.done():
            await asyncio.wait([task], timeout=ALARM_POLL)
            if not task.done() and await link.blocked():
                # Not Busy: the broker will read these messages when the alarm ends.
                raise BrokerError(link.peer.blocked())


def _overflows(envelope: Envelope, properties: spec.Basic.Properties, frame_max: int) -> bool:
    """Headers travel in one frame, and the broker answers a longer one by disconnecting."""
    headers = envelope.headers
    characters = sum(map(len, headers)) + sum(map(len, headers.values()))
    # Folded, a character takes at most twelve bytes.
    if 12 * (characters + len(headers)) + 512 < frame_max:
        return False
    return headers_size(headers) + 512 > frame_max and len(properties.marshal()) + 20 > frame_max
