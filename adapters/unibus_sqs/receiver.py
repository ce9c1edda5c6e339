"""A worker's polls and leases.

A poll cannot be called off: SQS may give it messages even after this process has exited. So there
are two kinds. While messages flow, polls wait one second and take a whole lease, and exit waits for
them. An idle poll waits long but hides what it takes only briefly, and the lease is taken
afterwards by a second request.
"""

from __future__ import annotations

import asyncio
import atexit
import math
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from unibus.driver import Delivery, GroupSpec, Receiver, UnibusError
from unibus_sqs import wire
from unibus_sqs.limits import BATCH, MAX_VISIBILITY
from unibus_sqs.queues import Queue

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
    receipt: str
    ceiling: float
    """When SQS stops hiding the message, however often it is asked."""
    settled: bool = False


class SqsReceiver(Receiver):
    """`audit` is run now and then between polls, and `leave` at the end."""

    lease: float

    def __init__(
        self,
        queue: Queue,
        group: GroupSpec,
        audit: Callable[[], Awaitable[None]] | None = None,
        leave: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self._queue, self._aws, self._topic = queue, queue.aws, group.topic
        self._audit, self._leave = audit, leave
        self._hide = min(math.ceil(group.lease) + MARGIN, MAX_VISIBILITY - 60)
        self.lease = self._hide - MARGIN
        self._polls: dict[asyncio.Future[tuple[int, float]], int] = {}
        self._flowing = self._backlog = False
        self._held_until = 0.0
        self._audited_at = time.monotonic()
        self._renewing = asyncio.Lock()
        # The polls' threads share these three.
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
            room = limit - sum(self._polls.values())
            if not self._polls:
                room -= self._start_poll(min(BATCH, limit))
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
        self._polls[self._aws.threads.run(partial(self._poll, count, finished))] = count
        return count

    def _poll(self, count: int, brief: threading.Event | None) -> tuple[int, float]:
        """Runs in a thread, and may outlive the receiver and the event loop."""
        wait, hide = BRIEF_WAIT, self._hide
        if brief is None:
            wait, hide = self._aws.options.poll_wait, min(IDLE_HIDE, hide)
        started = time.monotonic()
        try:
            messages = self._queue.poll(count, wait, hide)
            deliveries = [wire.decode(message, self._topic) for message in messages]
            for message, delivery in zip(messages, deliveries, strict=True):
                delivery.handle = Handle(message["ReceiptHandle"], started + MAX_VISIBILITY - 5)
            with self._lock:
                if not (stopped := self._stopped):
                    self._buffer.update(dict.fromkeys(deliveries, started + hide))
            if stopped and messages:
                self._queue.hand_back([message["ReceiptHandle"] for message in messages])
            return len(messages), time.monotonic() - started
        finally:
            if brief is not None:
                _brief_polls.discard(brief)
                brief.set()

    async def _take(self, limit: int) -> list[Delivery]:
        """Hand over messages that have a whole lease ahead of them."""
        async with self._renewing:
            with self._lock:
                first = list(self._buffer.items())[:limit]
            needed = time.monotonic() + self.lease
            if short := [delivery for delivery, hidden in first if hidden < needed]:
                await self._renew_buffered(short)
            with self._lock:
                taken = [delivery for delivery, _ in first if self._buffer.pop(delivery, None)]
        if taken:
            self._held_until = time.monotonic() + self.lease
        return taken

    async def _renew_buffered(self, deliveries: Sequence[Delivery]) -> None:
        hidden = time.monotonic() + self._hide
        await self._renew(deliveries)
        # A partition's later messages must not run without the one that was lost.
        broken = {delivery.partition for delivery in deliveries if delivery.lost} - {None}
        with self._lock:
            self._buffer.update(dict.fromkeys(deliveries, hidden))
            dropped = [d for d in self._buffer if d.lost or d.partition in broken]
            for delivery in dropped:
                del self._buffer[delivery]
        await self.release(dropped)

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        held = _settling(deliveries)
        for index in await self._queue.delete([d.handle.receipt for d in held], self.lease):
            held[index].lose()

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        await self._queue.hide([(d.handle.receipt, 0) for d in _settling(deliveries)], self.lease)

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        started = time.monotonic()
        await self._renew(deliveries)
        self._held_until = started + self.lease
        if self._buffer:
            async with self._renewing:
                with self._lock:
                    buffered = list(self._buffer)
                await self._renew_buffered(buffered)
        if self._leave is not None:
            # A full worker does not receive, and its temporary queue must not look abandoned.
            await self._audit_if_due()

    async def _renew(self, deliveries: Sequence[Delivery]) -> None:
        now = time.monotonic()
        for delivery in deliveries:
            if delivery.handle.ceiling < now + 1 and not delivery.lost:
                delivery.lose()
        held = [d for d in deliveries if not (d.lost or d.handle.settled)]
        times = [(d.handle.receipt, min(self._hide, int(d.handle.ceiling - now))) for d in held]
        for index in await self._queue.hide(times, self.lease):
            if not held[index].handle.settled:  # Its ack can overtake the renewal.
                held[index].lose()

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


def _settling(deliveries: Sequence[Delivery]) -> list[Delivery]:
    held = [delivery for delivery in deliveries if not delivery.lost]
    for delivery in held:
        delivery.handle.settled = True
    return held
