"""Skip a message that a newer one of its slot has replaced, or that has been cancelled."""

import contextlib
from collections.abc import Awaitable

from unibus._codec import wire
from unibus._engine.runtime import Runtime
from unibus._engine.steps.attempt import Attempt, Outcome, Skip, Step, Wait
from unibus.driver import TopicSpec
from unibus.errors import UnibusError


def newest_of_slot(runtime: Runtime, topic: TopicSpec, inner: Step) -> Step:
    slots, clock = runtime.slots, runtime.clock

    async def checked(attempt: Attempt) -> Outcome:
        try:
            if await slots.is_superseded(topic, attempt.headers):
                return Skip("superseded")
        except UnibusError as error:
            warning = f"Messages with a slot wait, and spend no attempt, for the store. {error}"
            return Wait("store", warning=warning).timed(attempt, clock.now())
        outcome = await inner(attempt)
        if isinstance(outcome, Wait) and outcome.reason != "gate":
            with contextlib.suppress(UnibusError):  # At worst, an older message runs too.
                await slots.prolong(topic, attempt.headers, outcome.delay or 0.0)
        return outcome

    def step(attempt: Attempt) -> Awaitable[Outcome]:
        return checked(attempt) if wire.SLOT in attempt.headers else inner(attempt)

    return step
