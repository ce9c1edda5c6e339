"""What a step can decide. None stands for "done"."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from unibus.message import Message
from unibus.runtime.job import Job


@dataclass(frozen=True, slots=True)
class Park:
    """Run the message again at `until`, as attempt number `attempt`."""

    until: float
    attempt: int
    cause: BaseException | None = None
    """The failure, unless the message merely has to wait."""


@dataclass(frozen=True, slots=True)
class Dead:
    """Put the message in the dead letters."""

    reason: str
    """One of "exhausted", "rejected", "invalid" and "crashed"."""
    error: str
    cause: BaseException | None = None


Outcome: TypeAlias = Park | Dead | None
Step: TypeAlias = Callable[[Job], Awaitable[Outcome]]


class Work(Protocol):
    """One call of a handler: a job, or a batch of them."""

    abandoned: bool
    detached: bool
    result: Any

    def argument(self, wants_message: bool) -> Any: ...

    def messages(self) -> Sequence[Message[Any]]: ...


WorkStep: TypeAlias = Callable[[Work], Awaitable[Outcome]]
