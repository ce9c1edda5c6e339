"""One pull consumer as one worker sees it: the pull in progress and the messages held.

The server takes an ACK or a NAK from anyone at any time, and applies it to whoever has the message
by then. So each message carries a lower bound on when its `ack_wait` last began, and is not handed
back after that ends.
"""

from __future__ import annotations

import json
import time
from collections import deque
from collections.abc import Callable
from dataclasses import InitVar, dataclass

from unibus.driver import BrokerError, Busy, Delivery, Header, NotFound, UnibusError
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


@dataclass(slots=True)
class AckHandle:
    """A delivery's handle."""

    consumer: PullConsumer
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
        self.lease = 0.0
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
        self.lease = config["ack_wait"] / 1e9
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

    async def reclaim(self, earlier: PullConsumer) -> None:
        """Hand back what this worker held over a connection that broke, where that is safe."""
        if earlier.created == self.created:
            since = time.monotonic() - min(self.lease, earlier.lease) * AFTER_OUTAGE
            handles = [delivery.handle for delivery in earlier.held.values()]
            await self.connection.publish([h.subject for h in handles if h.renewed > since], NAK)
