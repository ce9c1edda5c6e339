"""What a step is given, and what it can decide."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from unibus._api.message import Message, received
from unibus._api.subscription import Subscription
from unibus._codec import wire


@dataclass(frozen=True, slots=True)
class Park:
    """Run the message again at `until`, as attempt number `attempt`."""

    until: float
    attempt: int
    cause: BaseException | None = None
    """The failure, unless the message merely has to wait."""
    warning: str | None = None
    """Why it has to wait, if an operator should know."""
    since: float | None = None
    """When this wait began, for a step that limits it over several copies."""

    def noted_in(self, headers: dict[str, str]) -> dict[str, str]:
        if self.since is not None:
            headers[wire.WAITING_SINCE] = wire.format_time(self.since)
        return headers


@dataclass(frozen=True, slots=True)
class Dead:
    """Put the message in the dead letters."""

    reason: str
    """One of "exhausted", "rejected", "invalid", "crashed" and "expired"."""
    error: str
    cause: BaseException | None = None


@dataclass(frozen=True, slots=True)
class Skip:
    """Acknowledge the message without its handler."""

    reason: str
    """One of "duplicate", "expired", "filtered", "unwanted" and "unknown"."""
    warning: str | None = None


@dataclass(frozen=True, slots=True)
class Reply:
    """Answer a request with the handler's result or with an error, and acknowledge it."""

    token: str
    result: Any
    error: str | None = None


Outcome: TypeAlias = Park | Dead | Skip | Reply | None
"""None stands for "done"."""


@dataclass(eq=False, slots=True)
class Cohort:
    """Messages that share a call of a batch handler with no others."""

    size: int


class Attempt:
    """One run of one message. It knows nothing of deliveries, leases or other messages."""

    __slots__ = (
        "_message",
        "abandoned",
        "body",
        "cohort",
        "completed",
        "from_blob",
        "headers",
        "holds_back",
        "id",
        "not_awaited",
        "number",
        "partition",
        "payload",
        "result",
        "subscription",
        "task",
        "trace",
    )

    def __init__(
        self,
        subscription: Subscription,
        id: str,
        headers: dict[str, str],
        body: bytes,
        number: int,
        partition: int | None,
        trace: dict[str, str] | None = None,
    ) -> None:
        self.subscription = subscription
        self.id = id
        self.headers = headers
        self.body = body
        self.number = number
        self.partition = partition
        self.trace = trace
        """The trace context for the message's copies, if it came without one."""
        self.from_blob = False
        self.payload: Any = None
        self.result: Any = None
        self.cohort: Cohort | None = None
        self.holds_back = False
        """Order keeps other messages waiting for this one, or kept it waiting for another."""
        self.task: asyncio.Task[Any] | None = None
        """Set by the task itself, since one that is cancelled before it begins cleans nothing."""
        self.abandoned = False
        """This worker has given the message up, and the outcome will be ignored."""
        self.not_awaited = False
        """The handler is not waited for any longer, even if it is a thread."""
        self.completed = False
        """The handler has returned, and had not been told to stop."""
        self._message: Message[Any] | None = None

    def following(self, park: Park) -> Attempt:
        """The next run of this message in this worker."""
        headers = park.noted_in({n: v for n, v in self.headers.items() if n != wire.WAITING_SINCE})
        following = Attempt(
            self.subscription, self.id, headers, self.body, park.attempt, self.partition, self.trace
        )
        following.from_blob, following.holds_back = self.from_blob, self.holds_back
        return following

    def message(self) -> Message[Any]:
        """The user's view of this attempt."""
        if self._message is None:
            topic = self.subscription.topic_name
            self._message = message = received(
                self.payload, self.id, topic, self.headers, self.body
            )
            message.group, message.attempt = self.subscription.group, self.number
            message.lost = self.abandoned
        return self._message

    def forget_message(self) -> None:
        """Give the next call a message that nobody has marked as lost."""
        self._message = None

    def messages(self) -> Sequence[Message[Any]]:
        return (self.message(),)

    def argument(self, wants_message: bool) -> Any:
        """What the handler gets. Middleware may have replaced the message's payload."""
        if wants_message:
            return self.message()
        return self.payload if self._message is None else self._message.payload

    def abandon(self) -> None:
        """Stop the handler, and have the message handed back."""
        self.abandoned = True
        self.interrupt()

    def interrupt(self) -> None:
        """Cancel the task, and tell a handler in a thread."""
        if self._message is not None:
            self._message.lost = True
        if self.task is not None:
            self.task.cancel()

    def log_fields(self) -> dict[str, Any]:
        return {
            "topic": self.subscription.topic_name,
            "group": self.subscription.group,
            "id": self.id,
            "key": self.headers.get(wire.KEY),
            "attempt": self.number,
        }


Step: TypeAlias = Callable[[Attempt], Awaitable[Outcome]]


class Call(Protocol):
    """One call of a handler: an attempt, or a batch of them."""

    abandoned: bool
    not_awaited: bool
    completed: bool
    result: Any

    def argument(self, wants_message: bool) -> Any: ...

    def messages(self) -> Sequence[Message[Any]]: ...


CallStep: TypeAlias = Callable[[Call], Awaitable[None]]
