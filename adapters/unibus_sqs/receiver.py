"""A worker's polls and leases.

A poll cannot be called off: SQS may give it messages even after this process has exited. So there
are two kinds. While messages flow, polls wait one second and take a whole lease, and exit waits for
them. An idle poll waits long but hides what it takes only briefly, and the lease is taken
afterwards by a second request.

Two habits of SQS shape the rest. It honours a receipt even after another worker has received the
message, so only the clock can tell that a message is no longer ours. And a FIFO group opens as
soon as one of its messages is visible again, so a group's messages are handed back together.
"""

import asyncio
import atexit
import itertools
import math
import random
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from unibus.driver import Delivery, GroupSpec, PublishRefused, Receiver, UnibusError, Unsupported
from unibus_sqs import wire
from unibus_sqs.client.aws import Queue
from unibus_sqs.limits import BATCH, IN_FLIGHT, MAX_VISIBILITY
from unibus_sqs.notes import Notes
from unibus_sqs.wire import Json

T = TypeVar("T")

BRIEF_WAIT = 1
IDLE_HIDE = 3
MAX_POLLS = 8
CLOSE_SECONDS = 2

# Asked for on top of the lease, to cover the time between SQS's answer and the hand-over.
MARGIN = 1

_brief_polls: set[threading.Event] = set()


@atexit.register
def _finish_brief_polls() -> None:
    end = time.monotonic() + BRIEF_WAIT + 0.5
    for finished in _brief_polls.copy():
        finished.wait(max(0, end - time.monotonic()))


@dataclass(slots=True)
class Handle:
    message: Json
    """As it was received, without its content."""
    receipt: str
    group: str | None
    """Its message group, in a FIFO queue."""
    order: int
    expires: float
    """When it is visible again, unless it is renewed."""
    ceiling: float
    """When SQS stops hiding the message, however often it is asked."""
    settled: bool = False
    admitted: bool = False


class SqsReceiver(Receiver):
    """`audit` is run now and then between polls, and `leave` at the end."""

    lease: float

    def __init__(
        self,
        queue: Queue,
        group: GroupSpec,
        by_key: bool,
        notes: Notes | None,
        audit: Callable[[], Awaitable[None]] | None = None,
        leave: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self._queue, self._aws, self._topic = queue, queue.aws, group.topic
        self._notes, self._audit, self._leave = notes, audit, leave
        self._hide = min(math.ceil(group.lease) + MARGIN, MAX_VISIBILITY - 60)
        self.lease = self._hide - MARGIN
        if queue.fifo:
            # SQS gives out one poll's worth of a message group, and no more until that is settled.
            self.partition_window = IN_FLIGHT if by_key else BATCH
        self._prefetch_bytes = group.prefetch_bytes
        self._largest = 1
        """The largest body of the latest poll that had any, as a guess at those to come."""
        self._polls: dict[asyncio.Future[tuple[int, float]], int] = {}
        self._flowing = self._backlog = False
        self._held_until = 0.0
        # Spread out, so that a fleet that started together does not ask together.
        head_start = random.uniform(0, self._aws.options.audit_interval / 2)
        self._audited_at = time.monotonic() - head_start
        # A renewal that landed after a release would hide the message again.
        self._changing_visibility = asyncio.Lock()
        self._arrivals = itertools.count()
        self._out: set[Delivery] = set()
        """What the core holds of a FIFO queue."""
        self._returning: list[Delivery] = []
        """What is released, and still hidden."""
        # The polls' threads share these three. Change the buffer under the lock, and read a copy.
        self._lock = threading.Lock()
        self._stopped = False
        self._buffer: dict[Delivery, float] = {}
        """What the core has not seen yet, and until when each is surely hidden."""

    async def receive(self, limit: int) -> Sequence[Delivery]:
        try:
            await self._audit_if_due()
            if not self._buffer:
                # Raising makes the core give up what it holds, so wait as long as leases last.
                until = max(self._held_until, time.monotonic() + 1)
                await self._aws.persist(partial(self._fill, limit), until)
            return await self._take(limit)
        except asyncio.CancelledError:
            self._stopped = True
            raise

    async def _fill(self, limit: int) -> None:
        while not self._buffer:
            wanted = min(limit, max(1, self._prefetch_bytes // self._largest))
            room = wanted - sum(self._polls.values())
            if not self._polls:
                room -= self._start_poll(min(BATCH, wanted))
            while self._backlog and room >= BATCH and len(self._polls) < MAX_POLLS:
                room -= self._start_poll(BATCH)
            await asyncio.wait(self._polls, return_when=asyncio.FIRST_COMPLETED)
            self._collect()
            if not self._polls:
                return

    def _collect(self) -> None:
        """Learn from the finished polls what kind to start next."""
        for poll in [poll for poll in self._polls if poll.done()]:
            asked = self._polls.pop(poll)
            self._flowing = self._backlog = False
            count, seconds = poll.result()
            self._flowing = count > 0 and seconds < BRIEF_WAIT
            self._backlog = self._flowing and count == asked

    def _start_poll(self, count: int) -> int:
        finished = None
        if self._flowing:
            _brief_polls.add(finished := threading.Event())
        self._polls[self._aws.run(partial(self._poll, count, finished), is_poll=True)] = count
        return count

    def _poll(self, count: int, brief: threading.Event | None) -> tuple[int, float]:
        """Runs in a thread, and may outlive the receiver and the event loop."""
        wait, hide = BRIEF_WAIT, self._hide
        if brief is None:
            wait, hide = self._aws.options.poll_wait, min(IDLE_HIDE, hide)
        started = time.monotonic()
        try:
            polled = self._queue.poll(count, wait, hide)
            expires = min(time.monotonic(), started + wait) + hide
            messages = [message for message in polled if not wire.is_probe(message)]
            deliveries = [wire.decode(message, self._topic) for message in messages]
            if deliveries:
                self._largest = max(1, *(len(delivery.body) for delivery in deliveries))
            ceiling = started + MAX_VISIBILITY - 5
            for message, delivery in zip(messages, deliveries, strict=True):
                group = message["Attributes"]["MessageGroupId"] if self._queue.fifo else None
                receipt, order = message["ReceiptHandle"], next(self._arrivals)
                message.update(Body="", MessageAttributes={})
                delivery.handle = Handle(message, receipt, group, order, expires, ceiling)
                # A full poll may have left some of the group behind.
                delivery.holds_back = self._queue.fifo and len(polled) == count
            with self._lock:
                if not (stopped := self._stopped):
                    self._buffer.update(dict.fromkeys(deliveries, started + hide))
            if stopped:
                self._queue.hand_back(messages)
            self._queue.discard([message for message in polled if wire.is_probe(message)])
            return len(messages), time.monotonic() - started
        finally:
            if brief is not None:
                _brief_polls.discard(brief)
                brief.set()

    async def _take(self, limit: int) -> list[Delivery]:
        """Hand over messages that have a whole lease ahead of them."""
        buffered = self._buffer.copy()
        await self._renew_short()
        if self._notes and self._queue.fifo:
            new = [d for d in buffered if d in self._buffer and not d.handle.admitted]
            arrivals = [(delivery, delivery.handle.message) for delivery in new]
            self._drop(await _while_held(new, self._notes.admit(arrivals), set(new)))
            for delivery in new:
                delivery.handle.admitted = True
            await self._renew_short()
        with self._lock:
            taken = [d for d in list(buffered)[:limit] if self._buffer.pop(d, None)]
        if taken:
            self._held_until = time.monotonic() + self.lease
        if self._queue.fifo:
            self._out.update(taken)
        return taken

    async def _renew_short(self) -> None:
        needed = time.monotonic() + self.lease
        # Also those past the limit: one that came back into view would open its FIFO group.
        if short := [d for d, hidden in self._buffer.copy().items() if hidden < needed]:
            await self._renew(short)

    def _drop(self, deliveries: Iterable[Delivery]) -> None:
        with self._lock:
            for delivery in deliveries:
                delivery.handle.settled = True
                self._buffer.pop(delivery, None)

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        if self._queue.fifo:
            # Deleting what another worker now runs would let its key's next message start.
            _lose_expired(deliveries)
        held = _settling(deliveries)
        patience = _time_left(held) if self._queue.fifo else self.lease
        for index in await self._queue.delete([d.handle.receipt for d in held], patience):
            held[index].lose()
        self._out.difference_update(deliveries)
        if self._notes:
            await self._notes.forget([d.handle.message for d in held if d.note and not d.lost])
        await self._hand_back()

    async def set_aside(self, deliveries: Sequence[Delivery], note: str, until: float) -> None:
        if self._notes is None:
            raise Unsupported("A temporary subscription cannot set a key aside.")
        first = deliveries[0]
        async with self._changing_visibility:
            _lose_expired([first])
            if first.lost:
                return
            here = {*self._out, *self._returning, *self._buffer.copy()}
            key = _settling(_in_order(d for d in here if d.handle.group == first.handle.group))
        try:
            writing = self._notes.set_aside([d.handle.message for d in key], note, until)
            ours = await _while_held(key, writing, False)
        except (Unsupported, PublishRefused):
            for delivery in key:
                delivery.handle.settled = False
            raise
        self._drop(key)
        self._returning = [delivery for delivery in self._returning if delivery not in key]
        for delivery in self._out.intersection(key):
            self._out.remove(delivery)
            if not ours or delivery not in deliveries:
                delivery.lose()

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        self._out.difference_update(deliveries)
        self._returning += deliveries
        await self._hand_back()

    async def _hand_back(self) -> None:
        """Show released messages again, but none of a FIFO group of which others are still here."""
        if not self._returning:
            return
        async with self._changing_visibility:
            self._out = {delivery for delivery in self._out if not delivery.lost}
            busy = {d.handle.group for d in (*self._out, *self._buffer.copy())} - {None}
            free = [d for d in self._returning if d.handle.group not in busy]
            self._returning = [d for d in self._returning if d.handle.group in busy]
            now = time.monotonic()
            free = _in_order(d for d in _settling(free) if d.handle.expires > now)
            sizes = Counter(delivery.handle.group for delivery in free)
            delay = self._queue.release_delay
            times = [(d.handle.receipt, delay(sizes[d.handle.group])) for d in free]
            await self._queue.hide(times, _time_left(free))

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        started = time.monotonic()
        await self._renew([*deliveries, *self._returning, *self._buffer.copy()])
        self._held_until = started + self.lease
        if self._leave is not None:
            # A full worker does not receive, and its temporary queue must not look abandoned.
            await self._audit_if_due()

    async def _renew(self, deliveries: Sequence[Delivery]) -> None:
        async with self._changing_visibility:
            now, held = time.monotonic(), [d for d in deliveries if not d.handle.settled]
            _lose_expired(held)
            for delivery in held:
                if delivery.handle.ceiling < now + 1 and not delivery.lost:
                    delivery.lose()
            held = _in_order(delivery for delivery in held if not delivery.lost)
            times = [(d.handle.receipt, min(self._hide, int(d.handle.ceiling - now))) for d in held]
            for index in await self._queue.hide(times, max(_time_left(held), MARGIN)):
                if not held[index].handle.settled:  # Its ack can overtake the renewal.
                    held[index].lose()
            if self._queue.fifo:
                # It may have come too late, and order must not rest on a guess.
                _lose_expired([delivery for delivery in held if not delivery.handle.settled])
            for delivery, (_, seconds) in zip(held, times, strict=True):
                delivery.handle.expires = now + seconds
            # A group's later messages must not run without the one that was lost.
            broken = {delivery.handle.group for delivery in deliveries if delivery.lost} - {None}
            with self._lock:
                self._buffer.update({d: d.handle.expires for d in held if d in self._buffer})
                dropped = [d for d in self._buffer if d.lost or d.handle.group in broken]
                for delivery in dropped:
                    del self._buffer[delivery]
        await self.release(dropped)

    async def _audit_if_due(self) -> None:
        if self._audit and time.monotonic() - self._audited_at > self._aws.options.audit_interval:
            self._audited_at = time.monotonic()
            await self._audit()

    async def close(self) -> None:
        with self._lock:
            self._stopped = True
            unseen = list(self._buffer)
            self._buffer.clear()
        while self._polls:
            poll, _ = self._polls.popitem()
            if not poll.cancel():
                poll.exception()
        leave, self._leave = self._leave, None
        with suppress(UnibusError, TimeoutError):
            async with asyncio.timeout(CLOSE_SECONDS):
                await (leave() if leave else self.release(unseen))


async def _while_held(deliveries: Sequence[Delivery], call: Awaitable[T], otherwise: T) -> T:
    """A worker that is past its lease must not write over the next one's note."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_time_left(deliveries) if deliveries else None):
            return await call
    return otherwise


def _settling(deliveries: Sequence[Delivery]) -> list[Delivery]:
    held = [delivery for delivery in deliveries if not delivery.lost]
    for delivery in held:
        delivery.handle.settled = True
    return held


def _lose_expired(deliveries: Sequence[Delivery]) -> None:
    now = time.monotonic()
    for delivery in deliveries:
        if delivery.handle.expires <= now and not delivery.lost:
            delivery.lose()


def _time_left(deliveries: Sequence[Delivery]) -> float:
    return min((float(d.handle.expires) for d in deliveries), default=0.0) - time.monotonic()


def _in_order(deliveries: Iterable[Delivery]) -> list[Delivery]:
    return sorted(deliveries, key=lambda delivery: delivery.handle.order)
