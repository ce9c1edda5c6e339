"""Turn a handler's exception into a retry or a dead letter."""

from __future__ import annotations

from unibus.driver import Clock
from unibus.errors import Reject
from unibus.middleware.outcome import Dead, Outcome, Park, Step
from unibus.retry import Retry
from unibus.runtime.job import Job
from unibus.values import describe_error


def retrying(policy: Retry, clock: Clock, inner: Step) -> Step:
    async def step(job: Job) -> Outcome:
        try:
            return await inner(job)
        except (KeyboardInterrupt, GeneratorExit):
            raise
        # Also SystemExit, and a cancellation that did not come from the runtime: either would
        # otherwise end the worker's task and leave the message without an outcome.
        except BaseException as error:
            if job.abandoned:
                raise
            if _is_rejection(error):
                return Dead("rejected", _describe(error), error)
            if job.attempt >= policy.attempts:
                return Dead("exhausted", _describe(error), error)
            return Park(clock.now() + policy.backoff(job.attempt), job.attempt + 1, error)

    return step


def _is_rejection(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_rejection, error.exceptions))
    return isinstance(error, Reject)


def _describe(error: BaseException) -> str:
    # A task group's own message says only that something failed.
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return describe_error(error)
