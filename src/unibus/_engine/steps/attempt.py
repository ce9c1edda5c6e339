"""What a step is given, and what it can decide."""

from __future__ import annotations

import asyncio
import math
import random
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator, Sequence
from contextvars import Context
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, TypeAlias

from unibus._api.message import Message, received
from unibus._api.subscription import Subscription
from unibus._codec import wire
from unibus.driver import spawn

_LEAST_DELAY, LONGEST_DELAY = 0.3, 30.0
_Reason: TypeAlias = Literal[
    "retry", "later", "breaker", "tenant", "worker", "twin", "blob", "codec", "key", "store",
    "due", "gate",
]  # fmt: skip


@dataclass(frozen=True, slots=True)
class Dead:
    """Put the message in the dead letters."""

    reason: str
    """One of "exhausted", "rejected", "invalid", "crashed" and "expired"."""
    error: str
    cause: BaseException | None = None
    whole: Dead | None = None
    """The same with nothing withheld, which may be stored only encrypted."""
    holds: bool = True
    """It may hold its key. Not so if the application or an operator has given it up."""


@dataclass(frozen=True, slots=True)
class Wait:
    """Run the message again later. Only a "retry" spends an attempt.

    Each reason has its own clock, so time spent waiting for one never counts against another.
    """

    reason: _Reason
    delay: float | None = None
    """Seconds. None is a delay that grows with the time waited so far."""
    limit: float = math.inf
    """For how many seconds the message may wait for this reason."""
    overdue: Dead | None = None
    """What becomes of it at the limit."""
    cause: BaseException | None = None
    """The failure, unless the message merely has to wait."""
    warning: str | None = None
    """Why it has to wait, if an operator should know."""

    def timed(self, attempt: Attempt, now: float) -> Wait | Dead:
        """This wait with a fixed delay, or what follows if that would pass the limit."""
        since = attempt.waiting_since(self.reason)
        waited, delay = 0.0 if since is None else max(0.0, now - since), self.delay
        if self.overdue and waited + (delay or 0) >= self.limit:
            return self.overdue
        if delay is not None:
            return self
        # Varied, since on some brokers the length of a wait decides which worker gets the copy.
        delay = random.uniform(_LEAST_DELAY, min(max(1.0, waited), LONGEST_DELAY))
        return replace(self, delay=min(delay, self.limit - waited))

    def headers(self, attempt: Attempt, now: float) -> dict[str, str]:
        """What the next run must know of this wait."""
        if self.reason == "retry":
            return {}
        # "due" and "gate" only finish a wait that has begun.
        if self.reason in ("due", "gate") or attempt.waiting_since(self.reason) is not None:
            return {name: attempt.headers[name] for name in wire.WAITING if name in attempt.headers}
        return {wire.WAITING_FOR: self.reason, wire.WAITING_SINCE: wire.format_time(now)}


@dataclass(frozen=True, slots=True)
class Skip:
    """Acknowledge the message without its handler."""

    reason: str
    """One of "duplicate", "expired", "filtered", "superseded", "unwanted" and "unknown"."""
    warning: str | None = None


@dataclass(frozen=True, slots=True)
class Reply:
    """Answer a request with the handler's result or with an error, and acknowledge it."""

    token: str
    result: Any
    error: str | None = None


Outcome: TypeAlias = Wait | Dead | Skip | Reply | None
"""None stands for "done"."""

AT_GATE = Wait("gate", 0.0)
"""The call may not start after all. The message goes back to the front of the worker's queue."""


@dataclass(slots=True, eq=False, repr=False)
class Attempt:
    """One run of one message. It knows nothing of deliveries, leases or other messages."""

    subscription: Subscription
    id: str
    headers: dict[str, str]
    body: bytes
    number: int
    partition: int | None
    trace: dict[str, str] | None = None
    """The trace context for the message's copies, if it came without one."""
    from_blob: bool = False
    confidential: bool = False
    """Its body has been decrypted, so nothing that may quote it can leave in clear text."""
    payload: Any = None
    result: Any = None
    refused: bool = False
    """This worker's `route` or `where` does not match."""
    isolated: int = 0
    """As a suspect, how many are isolated with it. They share a batch with no others."""
    holds_back: bool = False
    """Order keeps other messages waiting for this one, or kept it waiting for another."""
    task: asyncio.Task[Any] | None = None
    """Set by the task itself, since one that is cancelled before it begins cleans nothing."""
    context: Context | None = None
    """Set while it runs without a task, as a message does whose only wait is for its batch."""
    paused: Coroutine[Any, Any, None] | None = None
    """Its coroutine, during that wait."""
    abandoned: bool = False
    """This worker has given the message up, and the outcome will be ignored."""
    not_awaited: bool = False
    """The handler is not waited for any longer, even if it is a thread."""
    called: bool = False
    """It has passed the last gate."""
    completed: bool = False
    """The handler has returned, and had not been told to stop."""
    stopping: bool = False
    breaker: Any = None
    """The `BreakerState` that hears of its outcome: the subscription's, or its tenant's."""
    _message: Message[Any] | None = None

    def waiting_since(self, reason: str) -> float | None:
        """When the message began to wait for a reason, if that is what it last waited for."""
        if self.headers.get(wire.WAITING_FOR) != reason:
            return None
        since = wire.parse_time(self.headers.get(wire.WAITING_SINCE))
        return since.timestamp() if since else None

    def message(self) -> Message[Any]:
        """The user's view of this attempt."""
        if self._message is None:
            topic = self.subscription.topic_name
            self._message = message = received(
                self.payload, self.id, topic, self.headers, self.body
            )
            message.group, message.attempt = self.subscription.group, self.number
            message.lost, message.stopping = self.abandoned, self.stopping
        return self._message

    def messages(self) -> Sequence[Message[Any]]:
        return (self.message(),)

    def argument(self, wants_message: bool) -> Any:
        """What the handler gets. Middleware may have replaced the message's payload."""
        if wants_message:
            return self.message()
        return self.payload if self._message is None else self._message.payload

    def announce_stop(self) -> None:
        self.stopping = True
        if self._message is not None:
            self._message.stopping = True

    def advance(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """Run without a task, to the end or to a `pause`."""
        assert self.context is not None
        self.paused = None
        try:
            in_batch = self.context.run(coroutine.send, None)
        except StopIteration:
            return
        assert type(in_batch) is bool, "A step that waits needs a task."
        self.paused = coroutine
        if not in_batch:
            self._give_task()

    def _give_task(self) -> None:
        if self.paused is not None:
            self.task, self.paused, self.context = spawn(self.paused, self.context), None, None

    def abandon(self) -> None:
        """Stop the handler, and have the message handed back."""
        self.abandoned = True
        self.interrupt()

    def interrupt(self) -> None:
        """Cancel the task, and tell a handler in a thread."""
        if self._message is not None:
            self._message.lost = True
        self._give_task()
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


@types.coroutine
def pause(*, in_batch: bool) -> Generator[bool, None, None]:
    """Stop an attempt that has no task: until its batch ends, or else to go on in a task."""
    yield in_batch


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

Begin: TypeAlias = Callable[[Sequence[Attempt]], bool]
"""The last gate. If it says yes, the handler's call for these attempts must follow at once."""
