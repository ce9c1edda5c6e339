"""Turn a handler's exception into a retry or a dead letter."""

from __future__ import annotations

from collections.abc import Iterator

from unibus._api.retry import RetryLater
from unibus._api.subscription import Subscription
from unibus._codec import wire
from unibus._engine.steps.attempt import Attempt, Dead, Outcome, Park, Step
from unibus._engine.steps.breaker import BreakerState
from unibus._util.text import describe_error
from unibus.driver import Clock
from unibus.errors import Reject

# A message that spends no attempt and does not wait either would never let go of the event loop.
_LEAST_WAIT = 0.01


def retry(
    subscription: Subscription,
    retention: float,
    clock: Clock,
    breaker: BreakerState | None,
    inner: Step,
) -> Step:
    policy = subscription.retry

    async def step(attempt: Attempt) -> Outcome:
        try:
            return await inner(attempt)
        except KeyboardInterrupt:
            raise
        # Also SystemExit, GeneratorExit and a cancellation that did not come from the engine: each
        # would otherwise end the task and leave the message without an outcome.
        except BaseException as error:
            if attempt.abandoned:
                raise
            return failed(attempt, error)

    def failed(attempt: Attempt, error: BaseException) -> Outcome:
        errors = list(_leaves(error))
        waits = [each.after for each in errors if isinstance(each, RetryLater)]
        if len(waits) == len(errors) and not subscription.at_most_once:
            return put_off(attempt, max(waits), error, failure=False)
        if all(isinstance(each, (Reject, *policy.give_up_on)) for each in errors):
            return Dead("rejected", _describe(error), error)
        if breaker is not None and (wait := breaker.failed(attempt, errors)) is not None:
            return put_off(attempt, wait, error, failure=True)
        if not any(isinstance(each, policy.on) for each in errors):
            return Dead("rejected", _describe(error), error)
        if attempt.number >= policy.attempts:
            return Dead("exhausted", _describe(error), error)
        return Park(clock.now() + policy.backoff(attempt.number), attempt.number + 1, error)

    def put_off(attempt: Attempt, wait: float, error: BaseException, *, failure: bool) -> Outcome:
        """Run the same attempt again, unless it would then have waited past the retention."""
        now, first = clock.now(), wire.parse_time(attempt.headers.get(wire.WAITING_SINCE))
        since, until = first.timestamp() if first else now, now + max(wait, _LEAST_WAIT)
        if until - since > retention:
            why = f"it would wait past the topic's retention of {retention:,.0f} s"
            return Dead("expired", f"{_describe(error)} ({why})", error)
        return Park(until, attempt.number, error if failure else None, since=since)

    return step if breaker is None else breaker.wrap(step)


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
