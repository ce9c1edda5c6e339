"""Run one of the user's own middleware."""

from __future__ import annotations

from unibus._api.middleware import Middleware
from unibus._engine.steps.attempt import Call, CallStep


def user_middleware(middleware: Middleware, inner: CallStep) -> CallStep:
    async def step(call: Call) -> None:
        async def call_next() -> None:
            await inner(call)

        await middleware.handle(call.messages(), call_next)

    return step
