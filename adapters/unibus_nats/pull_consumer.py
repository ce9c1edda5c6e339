"""One pull consumer as one worker sees it: the pull in progress and the messages held.

The server takes an ACK or a NAK from anyone at any time, and applies it to whoever has the message
by then. So each message carries a lower bound on when its `ack_wait` last began, and is not handed
back after that ends.
"""

import json
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import InitVar, dataclass

from unibus.driver import KEY_WINDOW, BrokerError, Busy, Delivery, Header, NotFound, UnibusError
from unibus_nats import wire
from unibus_nats.client.connection import Connection, Message
from unibus_nats.errors import MISSING, Json, code
from unibus_nats.resources import STREAM_ID, metadata, nanoseconds
from unibus_nats.topology import Floors

ACK, NAK, IN_PROGRESS = b"+ACK", b"-NAK", b"+WPI"

# A pull cannot be withdrawn, so closing waits for it to end. Its end is also the heartbeat.
PULL_SECONDS = 0.5
OVERDUE_SECONDS = 1.0
REST_SECONDS = 0.1
ELECTION_SECONDS = 15.0
INFO_SECONDS = 2.0
# The server drops a client that has 64 MiB waiting for it.
PULL_BYTES = 16 * 2**20
# The share of a lease that is sure even if a crashed server forgot the latest renewal.
AFTER_OUTAGE = 0.6

_REMEMBERED = 4 * KEY_WINDOW


@dataclass(slots=True)
class AckHandle:
    consumer: "PullConsumer"
    subject: str
    """Where to acknowledge. It ends in: count, stream sequence, delivery number, time, pending."""
    sequence: str
    renewed: float


@dataclass(eq=False, repr=False)
class PullConsumer:
    connection: Connection
    info: InitVar[Json]
    partition: int | None
    floors: Floors
    arrived: deque[Delivery]
    wake: Callable[[], None]
    budget: int
    """The bytes that one pull may bring, unless it is for a single message."""

    def __post_init__(self, info: Json) -> None:
        self.stream: str = info["stream_name"]
        self.name: str = info["name"]
        self.held: dict[str, Delivery] = {}
        self.failure: UnibusError | None = None
        self.unconfirmed: str | None = None
        """The latest acknowledgement, until the server is known to have it."""
        self.asked_at = 0.0
        self.remaining = 0
        """Messages that the pull in progress may still bring."""
        self.hot = True
        """The latest pull was filled, so the next is likely to be too."""
        self.resting_until = 0.0
        self.inbox = self.connection.new_inbox()
        self.pull_subject = f"{self.connection.api}.CONSUMER.MSG.NEXT.{self.stream}.{self.name}"
        self.info_subject = f"{self.connection.api}.CONSUMER.INFO.{self.stream}.{self.name}"
        self.created = info["created"]
        self._pulls = 0
        self._batch = 0
        self._next_is_large = False
        self._silent_since: float | None = None
        self.info_due = 0.0
        self.stale = False
        self._learn(info)
        self._first_lease = self.lease

    def _learn(self, info: Json) -> None:
        config = info["config"]
        self.lease: float = config["ack_wait"] / 1e9
        longest = config.get("max_expires", 0) / 2e9 or PULL_SECONDS
        self.expiry = min(PULL_SECONDS, self.lease / 5, longest)
        self.most: int = config.get("max_batch") or 2**31
        if self.partition is not None:
            self.most = min(self.most, max(1, config.get("max_ack_pending", 1)))
        self._most_bytes = config.get("max_bytes") or PULL_BYTES + self.connection.max_payload
        if stream_id := metadata(info).get(STREAM_ID):
            self.floors[stream_id, self.name] = info["ack_floor"]["stream_seq"]

    @property
    def overdue_at(self) -> float:
        return self.asked_at + self.expiry + OVERDUE_SECONDS

    @property
    def blocked(self) -> bool:
        return False

    @property
    def room(self) -> int:
        return self.budget

    async def pull(self, batch: int, now: float) -> None:
        connection = self.connection
        batch = 1 if self._next_is_large else min(batch, self.most)
        most_bytes = self._most_bytes if batch == 1 else min(self._most_bytes, self.room)
        request = f'{{"batch":{batch},"expires":{nanoseconds(self.expiry)}'
        if batch * connection.max_payload > most_bytes:
            request += f',"max_bytes":{most_bytes}'
        self._pulls += 1
        self.asked_at, self.remaining, self._batch, self._next_is_large = now, batch, batch, False
        reply = f"{self.inbox}{self._pulls}"
        await connection.publish([self.pull_subject], f"{request}}}".encode(), reply)
        if self.stale:
            await self.inquire(now)

    async def inquire(self, now: float) -> None:
        """Ask now and then whether the consumer exists, how far it is, and what its lease is."""
        if now >= self.info_due:
            self.info_due, self.stale = now + INFO_SECONDS, False
            await self.connection.publish([self.info_subject], b"", f"{self.inbox}info")

    async def unanswered(self, now: float) -> None:
        """The consumer is silent: deleted, or without a leader, which costs no ownership."""
        self.remaining, self.hot, self.resting_until = 0, False, now + REST_SECONDS
        if self._silent_since is None:
            self._silent_since, self.info_due = now, now
        elif now > self._silent_since + ELECTION_SECONDS:
            self.failure = Busy(f'The NATS consumer "{self.name}" has no leader.')
        await self.inquire(now)

    def answered(self) -> None:
        self._silent_since = None

    async def on_message(self, message: Message) -> None:
        subject = message.reply
        if not subject:
            await self._on_status(message)
            self.wake()
            return
        _, count, sequence, _, stored_at, _ = subject.rsplit(".", 5)
        self.stale, self._silent_since = True, None
        if self.remaining:
            self.remaining -= 1
            if not self.remaining:
                self.hot = True
        headers = wire.decode(message.headers)
        handle = AckHandle(self, subject, sequence, self.asked_at)
        id = None if Header.ID in headers else f"{self.stream}-{sequence}-{stored_at}"
        await self.accept(Delivery(message.data, headers, int(count), self.partition, id, handle))
        self.wake()

    async def accept(self, delivery: Delivery) -> None:
        handle: AckHandle = delivery.handle
        if (earlier := self.held.get(handle.sequence)) is not None:
            earlier.lose()
        self.held[handle.sequence] = delivery
        self.arrived.append(delivery)

    async def on_info(self, info: Json) -> None:
        """The consumer has said where it stands."""

    async def _on_status(self, message: Message) -> None:
        about = message.subject.removeprefix(self.inbox)
        gone = NotFound(f'NATS has no consumer "{self.name}" on the stream "{self.stream}".')
        if about == "info":
            if message.data:
                info = json.loads(message.data)
                if code(info) in MISSING or info.get("created", self.created) != self.created:
                    self.failure = gone
                elif code(info) is None and "ack_floor" in info:
                    self._learn(info)
                    await self.on_info(info)
                    if self.lease < self._first_lease * AFTER_OUTAGE:
                        self.failure = BrokerError(
                            f'The ack_wait of the NATS consumer "{self.name}" was cut to '
                            f"{self.lease:g} s. Give all workers of a group the same lease."
                        )
            return
        if about != str(self._pulls) or not self.remaining:
            return
        headers = message.headers or {}
        status, reason = headers.get("Status"), headers.get("Description", "")
        if reason == "Batch Completed":
            return  # In a cluster this overtakes the messages, which are replicated first.
        if status == "503" or reason in ("Leadership Change", "Server Shutdown"):
            await self.unanswered(time.monotonic())
            return
        empty = self.remaining == self._batch
        self.remaining, self.hot, self._silent_since = 0, False, None
        if reason == "Consumer Deleted":
            self.failure = gone
        elif reason == "Message Size Exceeds MaxBytes":
            self.hot, self._next_is_large = True, empty
        elif reason == "Exceeded MaxWaiting":
            self.resting_until = time.monotonic() + self.expiry
        elif status not in ("404", "408"):
            self.failure = BrokerError(f'The NATS consumer "{self.name}" refused a pull: {reason}')

    async def reclaim(self, earlier: "PullConsumer") -> None:
        """Hand back what this worker held over a connection that broke, where that is safe."""
        if earlier.created == self.created:
            since = time.monotonic() - min(self.lease, earlier.lease) * AFTER_OUTAGE
            handles = [delivery.handle for delivery in earlier.held.values()]
            await self.connection.publish([h.subject for h in handles if h.renewed > since], NAK)


class OwnedPartition(PullConsumer):
    """A partition's consumer, which gives its owner the messages in stream order.

    The server takes pulls, NAKs and acknowledgements from anyone, so a previous owner's may arrive
    at any time. None of them can change the order:

    - The consumer numbers its deliveries. While the numbers follow on, this worker had them all.
    - At a takeover, and after a gap in the numbers, it *collects*: it asks how many messages are
      unfinished, and passes nothing on until that many have been delivered to it since the
      answer. A late acknowledgement can only keep it from getting there, and then it asks again.
    - A message that it holds or has finished, and that a late NAK brings again, is not passed on.

    `held` has what was passed on, until it is acknowledged or released.
    """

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
        arrived = list(self.arrived)
        self.arrived.clear()
        for delivery in arrived:
            if delivery.handle.consumer is self:
                self.take_back(delivery)  # The core has yet to see it.
            else:
                self.arrived.append(delivery)
        for delivery in reversed(list(self.held.values())):
            delivery.recall()

    def lose(self) -> None:
        self.drain()
        for delivery in reversed(list(self.held.values())):
            self.take_back(delivery)
            delivery.lose()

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
