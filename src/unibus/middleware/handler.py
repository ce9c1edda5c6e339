"""Call the handler, within its timeout."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import time
from collections.abc import Awaitable, Callable
from typing import Any

from unibus.driver.executor import DaemonExecutor
from unibus.errors import HandlerTimeout
from unibus.middleware.outcome import Outcome, Work, WorkStep
from unibus.subscription import Subscription


def calling(subscription: Subscription, threads: DaemonExecutor) -> WorkStep:
    handler, timeout = subscription.handler, subscription.timeout
    function, wants_message = handler.function, handler.wants is not None
    late = f"the handler ran past its timeout of {timeout or 0:g} s"

    async def with_timeout(work: Work, argument: Any) -> Any:
        try:
            async with asyncio.timeout(timeout) as timer:
                result = await function(argument)
        except TimeoutError as error:
            if timer.expired():
                raise HandlerTimeout(late) from error
            raise
        if timer.expired():
            raise HandlerTimeout(late)
        return result

    async def in_thread(work: Work, argument: Any) -> Any:
        started = time.monotonic()
        context, loop = contextvars.copy_context(), asyncio.get_running_loop()
        future = loop.run_in_executor(threads, context.run, _attempt, function, argument)
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError:
                # A thread cannot be stopped, so it keeps its slot and its key until it returns.
                if work.detached:
                    raise
        result, error = future.result()
        if error is not None:
            raise error
        # A decorator or a lambda can hide that a handler is async.
        if inspect.isawaitable(result):
            result = await result
        if timeout is not None and time.monotonic() - started > timeout:
            raise HandlerTimeout(late)
        return result

    call: Callable[[Work, Any], Awaitable[Any]] | None
    call = in_thread if not handler.is_async else with_timeout if timeout else None

    async def step(work: Work) -> Outcome:
        argument = work.argument(wants_message)
        try:
            work.result = await (function(argument) if call is None else call(work, argument))
        except asyncio.CancelledError:
            if not work.detached:
                raise
        # A handler that was told to stop may return with its work half done.
        if work.abandoned:
            raise asyncio.CancelledError
        if work.detached:
            raise HandlerTimeout(f"the handler ran past max_lease, {subscription.max_lease:g} s")
        return None

    return step


def _attempt(function: Callable[[Any], Any], argument: Any) -> tuple[Any, BaseException | None]:
    # Returned, not raised: a future cannot carry StopIteration, and it converts some others.
    try:
        return function(argument), None
    except BaseException as error:
        return None, error
