"""Run one of the user's own middleware."""

from __future__ import annotations

from unibus.middleware.base import Middleware
from unibus.middleware.outcome import Outcome, Step
from unibus.runtime.job import Job


def wrapping(middleware: Middleware, inner: Step) -> Step:
    async def step(job: Job) -> Outcome:
        async def call_next() -> None:
            await inner(job)

        await middleware.handle((job.message(),), call_next)
        return None

    return step
