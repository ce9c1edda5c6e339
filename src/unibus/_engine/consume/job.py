"""One delivery on its way through a worker."""

import enum
import hashlib
from collections.abc import Hashable
from dataclasses import dataclass, field

from unibus._codec import wire
from unibus._engine.consume.session import ReceiverSession
from unibus._engine.keys.notes import Note
from unibus._engine.runtime import Consumer
from unibus._engine.steps.attempt import Attempt, Outcome, Wait
from unibus._util.text import describe_error
from unibus.driver import Delivery, digest


class State(enum.IntEnum):
    """Where a job stands. docs/architecture.md draws the moves, which `Window.move` makes."""

    WAITING = 0
    """Behind its key, or in a hold that can last. It takes no room in the window."""
    QUEUED = 1
    """In a short hold, or waiting for a slot and for the gates."""
    STARTING = 2
    """It has a slot, and is being decoded, claimed or gathered into a batch."""
    RUNNING = 3
    """Its handler has been called."""
    STORING = 4
    """Its copy is being stored: a retry, a dead letter or a reply."""
    PASSING = 5
    """It came before its time, and is going back to the broker. Fresh jobs may pass it."""
    SETTLING = 6
    """Being acknowledged or released."""
    GONE = 7


WAITING, QUEUED, STARTING, RUNNING, STORING, PASSING, SETTLING, GONE = State


@dataclass(slots=True, weakref_slot=True, eq=False, repr=False)
class Job:
    """A delivery, with where it stands in this worker and its current attempt."""

    consumer: Consumer
    session: "ReceiverSession[Job]"
    delivery: Delivery
    attempt: Attempt = field(init=False)
    received_at: float = field(init=False)
    size: int = field(init=False)
    state: State = GONE
    started_at: float = 0.0
    """When its latest attempt got its slot, by `time.monotonic`."""
    lane: Hashable = None
    abandoned: bool = False
    """The dispatcher has given it up."""
    stays: bool = False
    """It has begun a wait in this worker, and not on the broker."""
    due: float = 0.0
    """When it may run, by `Clock.monotonic`. Zero for at once."""
    note: Note | None = None
    """On an ordered topic, why it waits or has waited."""
    unsaved_since: float | None = None
    """When its note began to differ from the broker's, by `Clock.monotonic`."""
    packed: bool = False
    """Its body is larger once unwrapped, which waits for `unpack` so that memory is bounded."""

    def __post_init__(self) -> None:
        subscription, clock = self.consumer.subscription, self.consumer.runtime.clock
        delivery, self.received_at = self.delivery, clock.now()
        if delivery.note:
            note = self.note = Note.parse(delivery.note)
            self.due = note.due - self.received_at + clock.monotonic()
            delivery.headers = note.headers
            delivery.body = delivery.body if note.body is None else note.body
        headers, self.size = delivery.headers, len(delivery.body)
        if wire.NOT_BEFORE in headers and (due := wire.parse_time(headers[wire.NOT_BEFORE])):
            self.due = due.timestamp() - self.received_at + clock.monotonic()
        number = wire.attempt(headers) if wire.ATTEMPT in headers else 1
        headers, body = self._read()
        id = headers.get(wire.ID) or delivery.broker_id or wire.new_id()
        self.attempt = Attempt(subscription, id, headers, body, number, delivery.partition)

    def _read(self) -> tuple[dict[str, str], bytes]:
        headers, body = self.delivery.headers, self.delivery.body
        limit = self.consumer.runtime.settings.max_body_bytes
        if len(body) > limit:
            return headers, body
        headers, data = wire.unwrapped(headers, body, limit)
        self.packed = len(data) > len(body)
        return headers, body if self.packed else data

    def unpack(self) -> None:
        delivery, limit = self.delivery, self.consumer.runtime.settings.max_body_bytes
        _, self.attempt.body = wire.unwrapped(delivery.headers, delivery.body, limit)

    @staticmethod
    def state_for(outcome: Outcome) -> State:
        return PASSING if isinstance(outcome, Wait) and outcome.reason == "due" else STORING

    def copy_headers(self, wait: Wait | None = None) -> dict[str, str]:
        """The headers of a copy that is to come back after a wait, or of a dead letter."""
        attempt = self.attempt
        # Another producer's message gets an id here, so that all its copies share one.
        headers = wire.for_copy(self.delivery.headers) | {wire.ID: attempt.id}
        headers |= attempt.trace or {}
        if wait is not None:
            headers |= wait.headers(attempt, self.consumer.runtime.clock.now())
            # A copy with an attempt passes every filter, so one that none has accepted has none.
            if not attempt.refused:
                headers[wire.ATTEMPT] = str(attempt.number + (wait.reason == "retry"))
        return headers

    def annotate(self, reason: str, delay: float, headers: dict[str, str], error: str) -> Note:
        old, clock = self.note, self.consumer.runtime.clock
        body = None if old is None else old.body
        since = old.since if old and old.reason == reason else clock.now()
        self.note = Note(reason, since, clock.now() + delay, headers, error[:200], body)
        self.unsaved_since = self.unsaved_since or clock.monotonic()
        return self.note

    def stay(self, wait: Wait) -> None:
        """Get ready for the next run in this worker, letting go of what the last one decoded."""
        last, clock = self.attempt, self.consumer.runtime.clock
        if self.lane and wait.reason != "gate" and not (wait.reason == "due" and self.note):
            error = describe_error(wait.cause) if wait.cause else wait.warning or ""
            self.annotate(wait.reason, wait.delay or 0, self.copy_headers(wait), error)
        headers, body = self._read()
        headers = {name: value for name, value in headers.items() if name not in wire.WAITING}
        headers |= wait.headers(last, clock.now())
        number = last.number + (wait.reason == "retry")
        new = Attempt(last.subscription, last.id, headers, body, number, last.partition, last.trace)
        new.refused, new.holds_back = last.refused, last.holds_back
        self.attempt = new
        self.due, self.stays = clock.monotonic() + (wait.delay or 0), True

    def __call__(self) -> None:
        """It is its delivery's watcher: the adapter has lost or recalled that."""
        if self.delivery.lost or self.state < RUNNING:
            self.session.owner.abandon(self)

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
