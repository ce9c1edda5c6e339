"""Decide by its headers whether a message is for this worker, for another, or for none."""

import contextlib
from collections.abc import Awaitable, Mapping

from unibus._api.handlers import HandlersByType
from unibus._codec import wire
from unibus._codec.events import NoClass
from unibus._engine.control.filters import Filters, type_name
from unibus._engine.runtime import Runtime
from unibus._engine.steps.attempt import Attempt, Dead, Outcome, Skip, Step, Wait
from unibus.driver import TopicSpec, UnibusError

FILTERED = Skip("filtered")
_FOR_ANOTHER = Wait(
    "worker",
    warning="Messages that this worker would skip are waiting for one with another filter, which "
    'the group has or may have. After a rollback, "unibus declare" ends that.',
)


def screen(filters: Filters, by_type: HandlersByType | None, inner: Step) -> Step:
    types = filters.types

    async def step(attempt: Attempt) -> Outcome:
        if attempt.refused:
            return FILTERED if filters.all_refuse(attempt.headers) else _FOR_ANOTHER
        cls = types.class_of(attempt.headers) if types else NoClass.UNNAMED
        if cls is NoClass.UNKNOWN:
            return unknown(attempt.headers) or await inner(attempt)
        if by_type and cls is not NoClass.UNNAMED and by_type.choose(cls) is None:
            return _unwanted(filters, attempt, cls)
        return await inner(attempt)

    def unknown(headers: Mapping[str, str]) -> Outcome:
        name = headers[wire.TYPE]
        what = f"the type {name[:255]!r}, which this worker's topic lacks"
        warning = f"Messages are waiting for a newer worker because they have {what}."
        if filters.another_handles(headers, name):
            return Wait("worker", warning=warning)
        if by_type is None:
            return None  # Decoding refuses it, and says what the handler takes.
        if filters.another_ignores(name):
            return Skip("unwanted")
        if by_type.unknown == "skip":
            return Skip("unknown", f"Messages are skipped because they have {what}.")
        error = f"UnknownType: the message has {what}. Upgrade the worker, then redrive it."
        limit = by_type.unknown_wait if by_type.unknown == "wait" else 0.0
        return Wait("worker", limit=limit, overdue=Dead("invalid", error), warning=warning)

    return step


def choose_handler(filters: Filters, by_type: HandlersByType, steps: Mapping[type, Step]) -> Step:
    """After decoding, which alone can tell the class of a message without a type."""

    async def step(attempt: Attempt) -> Outcome:
        if (cls := by_type.choose(type(attempt.payload))) is None:
            return _unwanted(filters, attempt, type(attempt.payload))
        return await steps[cls](attempt)

    return step


def _unwanted(filters: Filters, attempt: Attempt, cls: type) -> Outcome:
    elsewhere = filters.another_handles(attempt.headers, type_name(cls))
    return _FOR_ANOTHER if elsewhere else Skip("unwanted")


def newest_of_slot(runtime: Runtime, topic: TopicSpec, inner: Step) -> Step:
    """Skip a message that a newer one of its slot has replaced, or that has been cancelled."""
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
