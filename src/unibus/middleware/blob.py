"""Fetch a body that was too large to travel with its message."""

from __future__ import annotations

from unibus import wire
from unibus.driver import Clock
from unibus.errors import NotFound, UnibusError
from unibus.middleware.outcome import Dead, Outcome, Park, Step
from unibus.runtime.blobs import Blobs
from unibus.runtime.job import Job

_STORE_WAIT = 2.0


def fetching(blobs: Blobs, clock: Clock, inner: Step) -> Step:
    async def step(job: Job) -> Outcome:
        if job.headers.get(wire.REQUIRES) == wire.FEATURE_BLOB:
            try:
                job.body = await blobs.fetch(job.headers)
            except NotFound as error:
                return Dead("invalid", f"MissingBody: {error}")
            except UnibusError:
                return Park(clock.now() + _STORE_WAIT, job.attempt)
            job.headers = {n: v for n, v in job.headers.items() if n != wire.REQUIRES}
        return await inner(job)

    return step
