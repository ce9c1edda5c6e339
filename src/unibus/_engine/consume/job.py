"""One delivery on its way through a worker."""

from __future__ import annotations

import enum
import hashlib
from collections.abc import Hashable
from typing import TYPE_CHECKING

from unibus._api.subscription import Subscription
from unibus._codec import wire
from unibus._engine.steps.attempt import Attempt
from unibus.driver import Delivery, digest

if TYPE_CHECKING:
    from unibus._engine.consume.session import ReceiverSession


class Phase(enum.IntEnum):
    QUEUED = enum.auto()
    """Waiting for a slot, or behind its key. It has no task."""
    WAITING = enum.auto()
    """Its task waits for a time, for an older broker, or for its turn as a suspect."""
    RUNNING = enum.auto()
    FORWARDING = enum.auto()
    """Its task is storing a copy: a retry or a dead letter."""
    SETTLING = enum.auto()
    """Being acknowledged or released, or gone."""


QUEUED, WAITING, RUNNING, FORWARDING, SETTLING = Phase


class Job:
    """A delivery, with where it stands in this worker and its current attempt."""

    __slots__ = (
        "abandoned",
        "attempt",
        "delivery",
        "for_another",
        "in_window",
        "lane",
        "phase",
        "received_at",
        "session",
        "started_at",
    )

    def __init__(
        self,
        subscription: Subscription,
        session: ReceiverSession,
        delivery: Delivery,
        received_at: float,
        max_body_bytes: int,
    ) -> None:
        self.session = session
        self.delivery = delivery
        self.received_at = received_at
        self.phase: Phase = QUEUED
        self.started_at = 0.0
        """When its latest attempt began, by `time.monotonic`."""
        self.lane: Hashable = None
        self.in_window = False
        """It takes up room that another delivery could have."""
        self.for_another = False
        """This worker would skip it, and another of the group wants it."""
        self.abandoned = False
        """The dispatcher has given it up."""
        headers, body = delivery.headers, delivery.body
        number = wire.attempt(headers) if wire.ATTEMPT in headers else 1
        if wire.SPEC_VERSION not in headers and len(body) <= max_body_bytes:
            headers, body = wire.unwrapped(headers, body, max_body_bytes)
        id = headers.get(wire.ID) or delivery.broker_id or wire.new_id()
        self.attempt = Attempt(subscription, id, headers, body, number, delivery.partition)

    def on_change(self) -> None:
        """The adapter has lost or recalled the delivery."""
        if self.delivery.lost or self.phase <= WAITING:
            self.session.owner.abandon(self)

    def due(self) -> float | None:
        """When a parked or delayed message may run, in seconds since the epoch."""
        return self._time(wire.NOT_BEFORE)

    def waiting_since(self) -> float | None:
        return self._time(wire.WAITING_SINCE)

    def _time(self, header: str) -> float | None:
        when = wire.parse_time(self.delivery.headers.get(header))
        return when.timestamp() if when else None

    def fingerprint(self) -> str:
        """The same for every delivery of one copy, even if the message has no id."""
        headers = self.delivery.headers
        names = (wire.ID, wire.SOURCE, wire.TIME, wire.ATTEMPT, wire.REDRIVE)
        body = hashlib.sha256(self.delivery.body).hexdigest()
        return digest(body, *(headers.get(name, "") for name in names), length=32)

    def identity(self) -> Hashable:
        """Like the fingerprint, but never that of another message. None if that cannot be had."""
        headers, broker_id = self.delivery.headers, self.delivery.broker_id
        if broker_id is None and not (wire.ID in headers and wire.TIME in headers):
            return None
        return self.session.origin, broker_id, self.fingerprint()
