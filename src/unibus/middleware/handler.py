"""Call the handler, within its timeout."""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable
from typing import Any

from unibus.errors import HandlerTimeout
from unibus.middleware.outcome import Outcome, Step
from unibus.runtime.job import Job
from unibus.runtime.threads import Threads
from unibus.subscription import Subscription


def calling(subscription: Subscription, threads: Threads) -> Step:
    handler, timeout = subscription.handler, subscription.timeout
    function, wants_message = handler.function, handler.wants_message
    late = f"the handler ran past its timeout of {timeout or 0:g} s"

    async def with_timeout(job: Job, argument: Any) -> None:
        try:
            async with asyncio.timeout(timeout) as timer:
                await function(argument)
        except TimeoutError as error:
            if timer.expired():
                raise HandlerTimeout(late) from error
            raise
        if timer.expired():
            raise HandlerTimeout(late)

    async def in_thread(job: Job, argument: Any) -> None:
        started = time.monotonic()
        future = threads.submit(function, argument)
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError:
                # A thread cannot be stopped, so it keeps its slot and its key until it returns.
                if job.detached:
                    raise
        result, error = future.result()
        if error is not None:
            raise error
        # A decorator or a lambda can hide that a handler is async.
        if inspect.isawaitable(result):
            await result
        if timeout is not None and time.monotonic() - started > timeout:
            raise HandlerTimeout(late)

    call: Callable[[Job, Any], Awaitable[None]] | None
    call = in_thread if not handler.is_async else with_timeout if timeout else None

    async def step(job: Job) -> Outcome:
        argument = job.argument(wants_message)
        try:
            await (function(argument) if call is None else call(job, argument))
        except asyncio.CancelledError:
            if not job.detached:
                raise
        # A handler that was told to stop may return with its work half done.
        if job.abandoned:
            raise asyncio.CancelledError
        if job.detached:
            raise HandlerTimeout(f"the handler ran past max_lease, {subscription.max_lease:g} s")
        return None

    return step
