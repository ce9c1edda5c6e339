"""Choose among a group's handlers by a message's type."""

from __future__ import annotations

from collections.abc import Mapping

from unibus._api.handlers import HandlersByType
from unibus._codec import wire
from unibus._codec.events import NoClass
from unibus._engine.steps.attempt import Attempt, Dead, Outcome, Park, Skip, Step
from unibus.driver import Clock

_LEAST_WAIT = 1.0
_LONGEST_WAIT = 30.0


def screen_types(by_type: HandlersByType, clock: Clock, inner: Step) -> Step:
    """Before decoding, deal with the types that are unknown or that no handler wants."""

    async def step(attempt: Attempt) -> Outcome:
        cls = by_type.types.class_of(attempt.headers)
        if cls is NoClass.UNKNOWN:
            return unknown(attempt)
        if cls is not NoClass.UNNAMED and by_type.choose(cls) is None:
            return Skip("unwanted")
        return await inner(attempt)

    def unknown(attempt: Attempt) -> Outcome:
        what = f"the type {attempt.headers[wire.TYPE][:255]!r}, which this worker's topic lacks"
        if by_type.unknown == "skip":
            return Skip("unknown", f"Messages are skipped because they have {what}.")
        now, first = clock.now(), wire.parse_time(attempt.headers.get(wire.WAITING_SINCE))
        since = first.timestamp() if first else now
        left = since + by_type.unknown_wait - now
        if by_type.unknown == "dead" or left <= 0:
            error = f"UnknownType: the message has {what}. Upgrade the worker, then redrive it."
            return Dead("invalid", error)
        wait = min(max(_LEAST_WAIT, (now - since) / 4), _LONGEST_WAIT, left)
        warning = f"Messages are waiting for a newer worker because they have {what}."
        return Park(now + wait, attempt.number, warning=warning, since=since)

    return step


def choose_handler(by_type: HandlersByType, handlers: Mapping[type, Step]) -> Step:
    """After decoding, which alone can tell the class of a message without a type."""

    async def step(attempt: Attempt) -> Outcome:
        cls = by_type.choose(type(attempt.payload))
        return Skip("unwanted") if cls is None else await handlers[cls](attempt)

    return step
