"""A partition's consumer, which gives its owner the messages in stream order.

The server takes pulls, NAKs and acknowledgements from anyone, so a previous owner's may arrive at
any time. None of them can change the order:

- The consumer numbers its deliveries. While the numbers follow on, this worker has had them all.
- At a takeover, and after a gap in the numbers, it *collects*: it asks how many messages are
  unfinished, and passes nothing on until that many have been delivered to it since the answer.
  A late acknowledgement can only keep it from getting there, and then it asks again.
- A message that it holds or has finished, and that a late NAK brings again, is not passed on.
"""

import time
from collections import deque
from collections.abc import Iterable

from unibus.driver import KEY_WINDOW, Delivery
from unibus_nats.errors import Json
from unibus_nats.pull_consumer import ACK, IN_PROGRESS, NAK, AckHandle, PullConsumer

_REMEMBERED = 4 * KEY_WINDOW


class OwnedPartition(PullConsumer):
    """`held` has what was passed on, until it is acknowledged or released."""

    def __post_init__(self, info: Json) -> None:
        super().__post_init__(info)
        self.owned = False
        self.draining = False
        """It passes nothing on, and stops once the core has settled what it has."""
        self._kept: dict[str, Delivery] = {}
        """Delivered, and not with the core."""
        self._bytes = 0
        """Of the bodies in `held` and `_kept`."""
        self._takeover = True
        """Nothing has been passed on since it last stopped, as it does after every release."""
        self._finished: dict[str, None] = {}
        self._subjects: deque[str] = deque(maxlen=_REMEMBERED)
        self._number: int | None = None
        """That of the latest delivery. None until the consumer has said where it stands."""
        self._through = self._missing = 0
        """The last sequence that was out when collecting began, and how many have yet to come."""
        self._collected: set[str] = set()

    @property
    def active(self) -> bool:
        return self.owned and not self.draining

    @property
    def blocked(self) -> bool:
        """The core cannot bound the bytes that wait behind their keys, so that is done here."""
        full = self._number is not None and not self._missing and self._spare <= 0
        return full or not self.active

    @property
    def room(self) -> int:
        return self.budget if self._missing else max(1, self._spare)

    @property
    def _spare(self) -> int:
        """An anchor is not counted, or a large one would fill the share for hours."""
        if 2 * self._bytes < self.budget:
            return self.budget - self._bytes
        return self.budget - self._bytes + sum(len(d.body) for d in self.held.values() if d.anchor)

    @property
    def drained(self) -> bool:
        """With a pull open, that pull would take back what is handed back."""
        pulling = self.remaining and time.monotonic() < self.overdue_at
        return self.draining and not (self.held or pulling)

    @property
    def busy_since(self) -> float:
        running = (d.handle.renewed for d in self.held.values() if not d.anchor)
        return min(running, default=float("inf"))

    async def pull(self, batch: int, now: float) -> None:
        if self._number is None:
            await self.unanswered(now)
            return
        if self._missing:
            batch = 1 if self._bytes >= self.budget else self._missing
            if not self.hot:
                self.stale, self.info_due = True, now
        await super().pull(batch, now)

    async def accept(self, delivery: Delivery) -> None:
        handle: AckHandle = delivery.handle
        sequence = handle.sequence
        self._subjects.append(handle.subject)
        if known := self.held.get(sequence) or self._kept.get(sequence):
            known.handle.subject = handle.subject
        elif not self.owned:
            await self.connection.publish([handle.subject], NAK)
        elif sequence in self._finished:
            await self.connection.publish([handle.subject], ACK)
        else:
            self._kept[sequence] = delivery
            self._bytes += len(delivery.body)
        if self._number is None or int(handle.subject.rsplit(".", 3)[1]) != self._number + 1:
            self._number = None
            return
        self._number += 1
        if self._missing and sequence not in self._collected:
            self._collected.add(sequence)
            if int(sequence) <= self._through:
                self._missing -= 1
            elif self._bytes >= self.budget:
                # The missing ones are not due yet, and each pull brings a newer one instead.
                self.resting_until = time.monotonic() + self.lease / 10
        if not (self._missing or self.draining):
            for sequence in sorted(self._kept, key=int):
                self.held[sequence] = passed = self._kept.pop(sequence)
                passed.takeover, self._takeover = self._takeover, False
                self.arrived.append(passed)

    async def on_info(self, info: Json) -> None:
        number, unfinished = info["delivered"]["consumer_seq"], info["num_ack_pending"]
        fewer = self._missing and unfinished < self._missing + len(self._collected)
        if not self.active or not (self._number is None or (fewer and number == self._number)):
            return
        self._number, self._missing = number, unfinished
        self._through, self._collected = info["delivered"]["stream_seq"], set()
        self.hot, self.resting_until = True, 0.0
        self.answered()
        # Only a delivery proves that a message is one of those counted, so these must come again.
        again, self._kept = [*self.held.values(), *self._kept.values()], {}
        self._bytes = sum(len(delivery.body) for delivery in self.held.values())
        await self._send(again, NAK)

    def finish(self, delivery: Delivery) -> None:
        """The server has confirmed a delivery's acknowledgement."""
        if self.held.get(sequence := delivery.handle.sequence) is delivery:
            if self.blocked:
                self.wake()
            del self.held[sequence]
            self._bytes -= len(delivery.body)
            self._finished[sequence] = None
            if len(self._finished) > _REMEMBERED:
                del self._finished[next(iter(self._finished))]

    def take_back(self, delivery: Delivery) -> None:
        if self.held.get(sequence := delivery.handle.sequence) is delivery:
            self._kept[sequence] = self.held.pop(sequence)
            self.drain()  # Later messages of its key must not run before it comes again.

    def drain(self) -> None:
        if self.draining:
            return
        self.draining = True
        self._withdraw()
        for delivery in reversed(list(self.held.values())):
            delivery.recall()

    def lose(self) -> None:
        self.drain()
        for delivery in reversed(list(self.held.values())):
            self.take_back(delivery)
            delivery.lose()

    def _withdraw(self) -> None:
        """Take back what the core has yet to see."""
        arrived = list(self.arrived)
        self.arrived.clear()
        for delivery in arrived:
            if delivery.handle.consumer is self:
                self.take_back(delivery)
            else:
                self.arrived.append(delivery)

    async def stop(self) -> None:
        """Hand everything back, for whoever owns the partition next."""
        unfinished = [*self.held.values(), *self._kept.values()]
        self.held, self._kept, self._finished, self._bytes = {}, {}, {}, 0
        self.owned = self.draining = False
        self._number, self.remaining, self._takeover = None, 0, True
        self.answered()
        await self._send(unfinished, NAK)

    async def renew(self, now: float) -> None:
        """Keep the server from delivering again, which would count against the messages."""
        if self._number is not None and (deliveries := [*self.held.values(), *self._kept.values()]):
            if self._missing:
                # If a NAK was lost, its message comes again by running out.
                deliveries = [d for d in deliveries if d.handle.sequence in self._collected]
            await self._send(deliveries, IN_PROGRESS)
            await self.inquire(now)

    async def reclaim(self, earlier: PullConsumer) -> None:
        if isinstance(earlier, OwnedPartition) and earlier.created == self.created:
            # The finished ones too: a killed server forgets a moment's acknowledgements.
            await self.connection.publish(list(earlier._subjects), NAK)
            await self._send([*earlier.held.values(), *earlier._kept.values()], NAK)

    async def _send(self, deliveries: Iterable[Delivery], word: bytes) -> None:
        await self.connection.publish([delivery.handle.subject for delivery in deliveries], word)
