"""Turn a responder's result, or its failure, into a reply for whoever asked."""

from __future__ import annotations

from unibus._codec import wire
from unibus._engine.steps.attempt import Attempt, Dead, Outcome, Reply, Step


def reply(inner: Step) -> Step:
    async def step(attempt: Attempt) -> Outcome:
        outcome = await inner(attempt)
        # Nobody waits for a message that was merely published, so it fails like any other.
        if (token := attempt.headers.get(wire.REQUEST)) is None:
            return outcome
        if isinstance(outcome, Dead):
            return Reply(token, b"", outcome.error)
        return outcome or Reply(token, attempt.result)

    return step
