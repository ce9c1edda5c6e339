"""Call the handler, with its dependencies and within its timeout."""

import asyncio
import inspect
import time
from collections.abc import Awaitable
from typing import Any

from unibus._api.handlers import Handler
from unibus._api.message import seen_lost
from unibus._api.subscription import Subscription
from unibus._engine.steps.attempt import Call, CallStep
from unibus._engine.steps.injection import Injector, Scope
from unibus._engine.steps.threads import Threads
from unibus.errors import HandlerTimeout


def call_handler(
    subscription: Subscription, handler: Handler, threads: Threads, injector: Injector | None
) -> CallStep:
    timeout, needs = subscription.timeout, handler.needs
    function, wants_message = handler.function, handler.wants is not None
    late = f"the handler ran past its timeout of {timeout or 0:g} s"
    made_late = late.replace("handler", "handler's dependencies")

    async def step(call: Call, scope: Scope | None = None) -> None:
        try:
            if scope and not handler.is_async:
                call.result = await in_thread(call, scope)
            else:
                work = invoke(call, scope) if scope else function(call.argument(wants_message))
                call.result = await (within(timeout, late, work) if timeout else work)
        except asyncio.CancelledError:
            if not call.not_awaited:
                raise
        conclude(call)

    async def scoped(call: Call) -> None:
        """Dependencies are closed before the outcome is known, so a failed commit fails it."""
        assert injector is not None
        async with Scope(injector, threads, call) as scope:
            if needs and (handler.is_async or timeout):  # Or they share the handler's hop.
                await within(timeout, made_late, scope.make(needs))
                if call.abandoned:
                    raise asyncio.CancelledError
            await step(call, scope)

    def invoke(call: Call, scope: Scope) -> Any:
        return function(call.argument(wants_message), **scope.arguments(needs))

    def conclude(call: Call) -> None:
        # A handler that was told to stop may return with its work half done.
        if call.abandoned and not call.completed:
            raise asyncio.CancelledError
        if call.not_awaited and not call.abandoned:
            raise HandlerTimeout(f"the handler ran past max_lease, {subscription.max_lease:g} s")
        call.completed = True

    async def in_thread(call: Call, scope: Scope) -> Any:
        returned = None
        while returned is None:
            await scope.make(needs, until_plain=True)
            result = scope.start(on_thread, call, scope)
            while not result.is_set():
                try:
                    await result.wait()
                except asyncio.CancelledError:
                    # A thread cannot be stopped, so it keeps its slot and its key until it returns.
                    if call.not_awaited:
                        raise
            scope.adopt_context()
            returned = await result.get()
            if call.abandoned and not call.completed:
                getattr(returned and returned[0], "close", bool)()
                raise asyncio.CancelledError
        value, spent = returned
        return value if spent is None else await within(timeout, late, value, spent)

    def on_thread(call: Call, scope: Scope) -> tuple[Any, float | None] | None:
        """None if a provider needs the loop first. An awaitable comes with the time spent."""
        try:
            if not scope.make_plain(needs) and not call.not_awaited:
                return None
            if call.abandoned or call.not_awaited:
                raise asyncio.CancelledError
            started = time.monotonic()
            value, spent = invoke(call, scope), time.monotonic() - started
            # A decorator or a lambda can hide that a handler is async.
            if inspect.isawaitable(value):
                return value, spent
            # Here and not on the loop, since it decides whether a dependency commits.
            if timeout is not None and spent > timeout:
                raise HandlerTimeout(late)
            if call.abandoned and not call.not_awaited:
                call.completed = not any(map(seen_lost, call.messages()))
            conclude(call)
        except BaseException as error:
            scope.close_plain(error)
            raise
        scope.close_plain(None)
        return value, None

    return scoped if needs or not handler.is_async else step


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
