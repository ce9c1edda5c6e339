"""Confirmed publishing."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Sequence
from typing import Any, TypeAlias

from aiormq import spec

from unibus.driver import (
    BrokerError,
    Busy,
    Deadline,
    Envelope,
    PublishRefused,
    UnibusError,
    headers_size,
    until_done,
)
from unibus_rabbitmq.errors import translate_publish, translating
from unibus_rabbitmq.link import Link
from unibus_rabbitmq.wire import EARLIER, PERSISTENT, TRANSIENT, encode

ALARM_POLL = 0.25

_Publish: TypeAlias = Coroutine[Any, Any, Any]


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
    if link.blocked:
        raise Busy(link.peer.blocked())
    results: list[UnibusError | None] = [None] * len(batch)
    frame_max = link.connection.connection_tune.frame_max
    fitting: dict[int, spec.Basic.Properties] = {}
    for index, envelope in enumerate(batch):
        properties = encode(envelope, mode)
        if earlier:
            properties.headers = {**(properties.headers or {}), EARLIER: earlier[index]}
        if _overflows(envelope, properties, frame_max):
            results[index] = _oversize(frame_max)
        else:
            fitting[index] = properties
    channel, sound = await link.lend(confirms=True), False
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
        errors, sound = await _confirms(link, calls), True
    finally:
        link.take_back(channel, sound=sound)
    for index, error in zip(fitting, errors, strict=True):
        if error is not None:
            results[index] = translate_publish(error, link.peer, len(batch[index].body))
    return results


async def publish_unconfirmed(
    link: Link, exchange: str, keys: Sequence[str], batch: Sequence[Envelope]
) -> list[UnibusError | None]:
    """Write transient messages, and wait only for room in the socket's buffer."""
    if link.blocked:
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


async def _confirms(link: Link, calls: list[_Publish]) -> list[BaseException | None]:
    """Run the publishes, and return how each ended. Gives up if an alarm begins."""
    loop = link.connection.loop
    timer: asyncio.TimerHandle

    def look_for_alarm() -> None:
        nonlocal timer
        if link.blocked:
            deadline.expire()
        else:
            timer = loop.call_later(ALARM_POLL, look_for_alarm)

    timer = loop.call_later(ALARM_POLL, look_for_alarm)
    try:
        with Deadline(loop, None) as deadline, translating(link.peer) as block:
            if len(calls) != 1:
                return await _in_tasks(loop, calls)
            try:
                await calls[0]
            except (Exception, asyncio.CancelledError) as error:
                if block.cancelled:
                    raise
                return [error]
            return [None]
    except TimeoutError:
        # Not Busy: the broker will read these messages when the alarm ends.
        raise BrokerError(link.peer.blocked()) from None
    finally:
        timer.cancel()


async def _in_tasks(
    loop: asyncio.AbstractEventLoop, calls: list[_Publish]
) -> list[BaseException | None]:
    # The client has no publish that returns before its confirm, so each needs a task.
    tasks = list(map(loop.create_task, calls))
    try:
        # The last is usually confirmed last, so a batch shares one wait.
        for task in reversed(tasks):
            if not task.done():
                await until_done(task)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise
    return [asyncio.CancelledError() if task.cancelled() else task.exception() for task in tasks]


def _overflows(envelope: Envelope, properties: spec.Basic.Properties, frame_max: int) -> bool:
    """Headers travel in one frame, and the broker answers a longer one by disconnecting."""
    headers = envelope.headers
    characters = sum(map(len, headers)) + sum(map(len, headers.values()))
    # Folded, a character takes at most twelve bytes.
    if 12 * (characters + len(headers)) + 512 < frame_max:
        return False
    return headers_size(headers) + 512 > frame_max and len(properties.marshal()) + 20 > frame_max
