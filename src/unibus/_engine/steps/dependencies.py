"""Give a handler its dependencies, and close them before the outcome is known."""

from __future__ import annotations

import asyncio
import dataclasses
import functools

from unibus._api.handlers import Handler
from unibus._api.subscription import Subscription
from unibus._engine.steps.attempt import Call, CallStep
from unibus._engine.steps.handler import call_handler, within
from unibus._engine.steps.injection import Injector, Scope
from unibus.driver import DaemonExecutor


def with_dependencies(
    injector: Injector, subscription: Subscription, handler: Handler, threads: DaemonExecutor
) -> CallStep:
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
