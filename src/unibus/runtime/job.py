"""One delivery on its way through a worker."""

from __future__ import annotations

import asyncio
import enum
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

from unibus import wire
from unibus.driver import Delivery
from unibus.message import Message, received

if TYPE_CHECKING:
    from unibus.runtime.consumer import Consumer
    from unibus.runtime.session import Session


class Phase(enum.IntEnum):
    QUEUED = enum.auto()
    """Waiting for a slot, or behind its key. It has no task."""
    WAITING = enum.auto()
    """Its task waits for a time, or for its turn to run alone."""
    RUNNING = enum.auto()
    FORWARDING = enum.auto()
    """Its task is storing a copy: a retry or a dead letter."""
    SETTLING = enum.auto()
    """Being acknowledged or released, or gone."""


# Looking a member up on its enum is slow, and the consumer does so for every message.
QUEUED, WAITING, RUNNING, FORWARDING, SETTLING = Phase


class Job:
    """A delivery, with what the steps and the runtime know about it."""

    __slots__ = (
        "_id",
        "_message",
        "abandoned",
        "attempt",
        "body",
        "counted",
        "delivery",
        "detached",
        "dropped",
        "headers",
        "lane",
        "owner",
        "passes_before",
        "payload",
        "phase",
        "result",
        "session",
        "started_at",
        "task",
        "trace",
    )

    def __init__(self, owner: Consumer, session: Session, delivery: Delivery) -> None:
        self.owner = owner
        self.session = session
        self.delivery = delivery
        self.headers = headers = delivery.headers
        self.body = delivery.body
        self.phase: Phase = QUEUED
        self.task: asyncio.Task[Any] | None = None
        self.started_at: float | None = None
        """When its task began to run. A task must not be cancelled before that."""
        self.lane: Hashable = None
        self.counted = False
        """It takes up room in the window."""
        self.abandoned = False
        """This worker has given it up, and its outcome will be ignored."""
        self.detached = False
        """Its handler is not waited for any longer, even if it is a thread."""
        self.dropped: str | None = None
        """Why it is done without its handler: "duplicate" or "expired"."""
        self.passes_before = 0
        """For a suspect, how many passes over the trial notes had begun when it arrived."""
        self.payload: Any = None
        self.result: Any = None
        self.trace: dict[str, str] | None = None
        """The trace context for its copies, if it came without one."""
        self.attempt = wire.attempt(headers) if wire.ATTEMPT in headers else 1
        self._message: Message[Any] | None = None
        self._id: str | None = None
        if wire.SPEC_VERSION not in headers and len(self.body) <= owner.settings.max_body_bytes:
            self.headers, self.body = wire.unwrapped(headers, self.body)

    @property
    def id(self) -> str:
        if self._id is None:
            self._id = self.headers.get(wire.ID) or self.delivery.broker_id or wire.new_id()
        return self._id

    def message(self) -> Message[Any]:
        """The user's view of the current attempt."""
        if self._message is None:
            topic, group = self.owner.subscription.topic_name, self.owner.subscription.group
            self._message = message = received(
                self.payload, self.id, topic, self.headers, self.body
            )
            message.group, message.attempt, message.lost = group, self.attempt, self.abandoned
        return self._message

    def messages(self) -> Sequence[Message[Any]]:
        return (self.message(),)

    def argument(self, wants_message: bool) -> Any:
        """What the handler gets. Middleware may have replaced the message's payload."""
        if wants_message:
            return self.message()
        return self.payload if self._message is None else self._message.payload

    def restart(self, attempt: int) -> None:
        """Prepare to run again in this worker."""
        self.attempt, self.detached, self._message = attempt, False, None

    def interrupt(self) -> None:
        """Cancel the task, and tell a handler in a thread."""
        if self._message is not None:
            self._message.lost = True
        if self.task is not None and self.started_at is not None:
            self.task.cancel()

    def __call__(self) -> None:
        """The adapter has lost or recalled the delivery.

        A job is its delivery's watcher, since a bound method would be one more object to collect.
        """
        if self.delivery.lost or self.phase <= Phase.WAITING:
            self.owner.abandon(self)

    def log_fields(self) -> dict[str, Any]:
        subscription = self.owner.subscription
        fields = {
            "topic": subscription.topic_name,
            "group": subscription.group,
            "id": self.id,
            "attempt": self.attempt,
        }
        if self.owner.settings.log_payloads:
            fields["payload"] = self.body[:4096].decode(errors="backslashreplace")
        return fields
