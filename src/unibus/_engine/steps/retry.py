"""Turn an exception into a wait or a dead letter, and a responder's result into a reply."""

from collections.abc import Iterator
from typing import Literal

from unibus._api.retry import RetryLater
from unibus._codec import wire
from unibus._engine.runtime import Consumer
from unibus._engine.steps.attempt import Attempt, Dead, Outcome, Reply, Step, Wait
from unibus._util.text import describe_error
from unibus.errors import Reject

# A message that spends no attempt and does not wait either would never let go of the event loop.
_LEAST_WAIT = 0.01


def retry(consumer: Consumer, inner: Step) -> Step:
    runtime, subscription, _, group = consumer
    policy, clock = subscription.retry, runtime.clock
    # Retention spares a parked copy and a key that is aside, but not what waits in the worker.
    parks = not group.temporary and (
        runtime.connection.capabilities.keys_aside or not group.topic.ordered
    )
    longest_wait = max(group.topic.retention, wire.MAX_DELAY if parks else 0)

    async def step(attempt: Attempt) -> Outcome:
        try:
            outcome = await inner(attempt)
        except KeyboardInterrupt:
            raise
        # Also SystemExit, GeneratorExit and a cancellation that did not come from the engine: each
        # would otherwise end the task and leave the message without an outcome.
        except BaseException as error:
            if attempt.abandoned:
                raise
            outcome = failed(attempt, error)
        if attempt.breaker is not None:
            attempt.breaker.ended(attempt, outcome)
        return outcome.timed(attempt, clock.now()) if type(outcome) is Wait else outcome

    def failed(attempt: Attempt, error: BaseException) -> Outcome:
        errors = list(_leaves(error))
        waits = [each.wait(clock.now()) for each in errors if isinstance(each, RetryLater)]
        if len(waits) == len(errors) and not subscription.at_most_once:
            return put_off("later", max(waits), error)
        if all(isinstance(each, (Reject, *policy.give_up_on)) for each in errors):
            return Dead("rejected", _describe(error), error, holds=False)
        if attempt.breaker and (wait := attempt.breaker.failed(attempt, errors)) is not None:
            return put_off("breaker", wait, error)
        if not any(isinstance(each, policy.on) for each in errors):
            return Dead("rejected", _describe(error), error)
        if attempt.number >= policy.attempts:
            return Dead("exhausted", _describe(error), error)
        return Wait("retry", policy.backoff(attempt.number), cause=error)

    def put_off(reason: Literal["later", "breaker"], delay: float, error: BaseException) -> Wait:
        why = f"it would wait for more than {longest_wait:,.0f} s in all"
        overdue = Dead("expired", f"{_describe(error)} ({why})", error)
        cause = error if reason == "breaker" else None
        return Wait(reason, max(delay, _LEAST_WAIT), longest_wait, overdue, cause)

    return step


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


def _leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for each in error.exceptions:
            yield from _leaves(each)
    else:
        yield error


def _describe(error: BaseException) -> str:
    # A task group's own message says only that something failed.
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return describe_error(error)
