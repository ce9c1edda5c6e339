"""Waiting for the confirms of a batch of publishes."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeAlias

from unibus.driver import BrokerError, cancel_and_wait
from unibus_rabbitmq.client.calls import translating
from unibus_rabbitmq.client.connection import AmqpConnection

ALARM_POLL = 0.25

_Publish: TypeAlias = Coroutine[Any, Any, Any]


async def confirms(connection: AmqpConnection, calls: list[_Publish]) -> list[BaseException | None]:
    """Run the publishes, and return how each ended. Gives up if an alarm begins."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    # The client has no callback for an alarm, and a publish would just wait until it is over.
    def look_for_alarm() -> None:
        nonlocal timer
        if connection.blocked:
            alarm.reschedule(loop.time())
        else:
            timer = loop.call_later(ALARM_POLL, look_for_alarm)

    timer = loop.call_later(ALARM_POLL, look_for_alarm)
    try:
        async with asyncio.timeout(None) as alarm:
            with translating(connection.peer) as block:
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
        raise BrokerError(connection.peer.blocked()) from None
    finally:
        timer.cancel()


async def _in_tasks(
    loop: asyncio.AbstractEventLoop, calls: list[_Publish]
) -> list[BaseException | None]:
    # The client has no publish that returns before its confirm, so each needs a task.
    tasks = [asyncio.Task(call, loop=loop) for call in calls]
    try:
        # The last is usually confirmed last, so a batch shares one wait.
        for task in reversed(tasks):
            if not task.done():
                await asyncio.wait([task])
    except BaseException:
        await cancel_and_wait(tasks)
        for task in tasks:
            if task.done() and not task.cancelled():
                task.exception()  # Or asyncio would log that nobody looked at it.
        raise
    return [asyncio.CancelledError() if task.cancelled() else task.exception() for task in tasks]
