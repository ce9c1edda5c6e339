"""Run one of the user's own middleware."""

from __future__ import annotations

from unibus.middleware.base import Middleware
from unibus.middleware.outcome import Outcome, Work, WorkStep


def wrapping(middleware: Middleware, inner: WorkStep) -> WorkStep:
    async def step(work: Work) -> Outcome:
        async def call_next() -> None:
            await inner(work)

        await middleware.handle(work.messages(), call_next)
        return None

    return step
