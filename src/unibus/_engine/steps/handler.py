"""Call the handler, with its dependencies and within its timeout."""

import asyncio
import contextvars
import dataclasses
import functools
import inspect
import time
from collections.abc import Awaitable, Callable
from typing import Any

from unibus._api.handlers import Handler
from unibus._api.message import seen_lost
from unibus._api.subscription import Subscription
from unibus._engine.steps.attempt import Call, CallStep
from unibus._engine.steps.django import check_connections
from unibus._engine.steps.injection import Injector, Scope, run_plain
from unibus.driver.tasks import DaemonExecutor
from unibus.errors import HandlerTimeout


def call_handler(
    subscription: Subscription, handler: Handler, threads: DaemonExecutor, *, scoped: bool = False
) -> CallStep:
    """With `scoped`, the thread is that of its dependencies, whose scope is the unit of work."""
    timeout = subscription.timeout
    function, wants_message = handler.function, handler.wants is not None
    plain = function if scoped else functools.partial(_as_unit_of_work, function)
    late = f"the handler ran past its timeout of {timeout or 0:g} s"

    async def with_timeout(call: Call, argument: Any) -> Any:
        return await within(timeout, late, function(argument))

    async def in_thread(call: Call, argument: Any) -> Any:
        started = time.monotonic()
        context, loop = contextvars.copy_context(), asyncio.get_running_loop()
        future = loop.run_in_executor(threads, context.run, run_plain, plain, argument)
        while not future.done():
            try:
                await asyncio.wait([future])
            except asyncio.CancelledError:
                # A thread cannot be stopped, so it keeps its slot and its key until it returns.
                if call.not_awaited:
                    raise
        result, error = future.result()
        if error is not None:
            raise error
        # A decorator or a lambda can hide that a handler is async.
        if inspect.isawaitable(result):
            if call.abandoned:
                getattr(result, "close", bool)()
                raise asyncio.CancelledError
            return await within(timeout, late, result, time.monotonic() - started)
        if timeout is not None and time.monotonic() - started > timeout:
            raise HandlerTimeout(late)
        call.completed = call.abandoned and not any(map(seen_lost, call.messages()))
        return result

    invoke: Callable[[Call, Any], Awaitable[Any]] | None
    invoke = in_thread if not handler.is_async else with_timeout if timeout else None

    async def step(call: Call) -> None:
        argument = call.argument(wants_message)
        try:
            call.result = await (function(argument) if invoke is None else invoke(call, argument))
        except asyncio.CancelledError:
            if not call.not_awaited:
                raise
        # A handler that was told to stop may return with its work half done.
        if call.abandoned and not call.completed:
            raise asyncio.CancelledError
        if call.not_awaited and not call.abandoned:
            raise HandlerTimeout(f"the handler ran past max_lease, {subscription.max_lease:g} s")
        call.completed = True

    return step


def with_dependencies(
    injector: Injector, subscription: Subscription, handler: Handler, threads: DaemonExecutor
) -> CallStep:
    """They are closed before the outcome is known, so a failed commit fails the attempt."""
    timeout = subscription.timeout
    late = f"the handler's dependencies ran past its timeout of {timeout or 0:g} s"

    async def step(call: Call) -> None:
        async with Scope(injector, lambda: call.messages()[0]) as scope:
            arguments = await within(timeout, late, scope.arguments(handler.needs))
            if call.abandoned:
                raise asyncio.CancelledError
            function = functools.partial(handler.function, **arguments)
            bound = dataclasses.replace(handler, function=function)
            scoped = scope.thread is not None
            await call_handler(subscription, bound, scope.thread or threads, scoped=scoped)(call)

    return step


async def within(timeout: float | None, late: str, work: Awaitable[Any], spent: float = 0) -> Any:
    try:
        async with asyncio.timeout(None if timeout is None else timeout - spent) as timer:
            result = await work
    except TimeoutError as error:
        if timer.expired():
            raise HandlerTimeout(late) from error
        raise
    if timer.expired():
        raise HandlerTimeout(late)
    return result


def _as_unit_of_work(function: Callable[[Any], Any], argument: Any) -> Any:
    check_connections(probe=True)
    try:
        return function(argument)
    finally:
        check_connections(probe=False)
