"""Fetch a body that was too large to travel with its message."""

from __future__ import annotations

from unibus._codec import wire
from unibus._engine.steps.attempt import Attempt, Dead, Outcome, Park, Step
from unibus._stores.blobs import Blobs
from unibus.driver import Clock
from unibus.errors import NotFound, UnibusError

_STORE_WAIT = 2.0


def load_blob(blobs: Blobs, clock: Clock, inner: Step) -> Step:
    async def step(attempt: Attempt) -> Outcome:
        if attempt.headers.get(wire.REQUIRES) == wire.FEATURE_BLOB:
            try:
                attempt.body = await blobs.fetch(attempt.headers)
            except NotFound as error:
                return Dead("invalid", f"MissingBody: {error}")
            except UnibusError:
                return Park(clock.now() + _STORE_WAIT, attempt.number)
            attempt.headers = {n: v for n, v in attempt.headers.items() if n != wire.REQUIRES}
            attempt.from_blob = True
        return await inner(attempt)

    return step
