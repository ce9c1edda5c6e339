"""Accounting for what the broker took out of a group's queues, by retention or by a policy."""

import asyncio
import math
import time
import uuid
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import NoReturn

from aiormq.abc import DeliveredMessage

from unibus.driver import Envelope, GroupSpec, Header, NotFound, UnibusError
from unibus_rabbitmq.client.connection import AmqpConnection
from unibus_rabbitmq.client.errors import translating
from unibus_rabbitmq.layout import NO_TIMEOUT
from unibus_rabbitmq.names import GroupNames
from unibus_rabbitmq.sender import publish
from unibus_rabbitmq.topology import Topology
from unibus_rabbitmq.wire import decode, last_death

PREFETCH = 256
LINGER = 0.5
"""Seconds over which losses add up to one report."""
MAX_BACKOFF = 30.0

_CAUSES = {
    "expired": "outlasted their retention, or a policy's message-ttl",
    "maxlen": "were pushed out by a policy's max-length or max-length-bytes with drop-head",
}


@dataclass(eq=False, repr=False)
class DroppedMessages:
    """Consumes a group's `dropped` queue. It keeps what is still owed, and reports the rest."""

    topology: Topology
    connection: AmqpConnection
    group: GroupSpec
    names: GroupNames

    def __post_init__(self) -> None:
        self.config = self.topology.config
        self._inbox: asyncio.Queue[DeliveredMessage | None] = asyncio.Queue()
        self._lost: Counter[str] = Counter()

    async def run(self) -> NoReturn:
        """Raises NotFound if the queue is deleted."""
        channel, inbox = await self.connection.channel(), self._inbox
        channel.on_consumer_cancel_callbacks.add(lambda _: inbox.put_nowait(None))
        try:
            with translating(self.connection.peer):
                await channel.basic_qos(prefetch_count=PREFETCH)
                await channel.basic_consume(self.names.dropped, inbox.put, arguments=NO_TIMEOUT)
            while True:
                message = await inbox.get()
                due = time.monotonic() + LINGER
                while message is not None:
                    await self._account_for(message)
                    with translating(self.connection.peer):
                        await channel.basic_ack(message.delivery_tag or 0, wait=False)
                    try:
                        async with asyncio.timeout(due - time.monotonic()):
                            message = await inbox.get()
                    except TimeoutError:
                        break
                else:
                    raise NotFound(f'The queue "{self.names.dropped}" has been deleted.')
                self._report()
        finally:
            self._report()
            for cause in ("delivery-limit", "dropped"):
                self.config.notices.clear(self.group, cause)

    async def _account_for(self, message: DeliveredMessage) -> None:
        delivery, (queue, reason) = decode(message), last_death(message)
        dead = self.names.side_queue("dead")
        if queue == self.names.side_queue("aside") and reason != "maxlen":
            target = queue
        elif reason == "delivery_limit":
            target = dead
            self.config.notices.warn(
                self.group,
                "delivery-limit",
                f'A policy\'s delivery-limit removes messages from "{queue}". They are kept as '
                "dead letters. Take the group's queues out of that policy.",
            )
        elif reason == "expired" and queue == self.names.stem and self._is_owed(delivery.headers):
            target = queue
        elif reason == "expired" and queue == dead and self.group.dead_retention == math.inf:
            target = dead  # The TTL that a queue was declared with cannot be lifted.
        else:
            cause = _CAUSES.get(reason, f'were removed as "{reason}"')
            self._lost[f"{'dead letters' if queue == dead else 'messages'} {cause}"] += 1
            return
        copy = Envelope(delivery.body, delivery.headers, delivery.broker_id or uuid.uuid4().hex)
        copy.priority = message.header.properties.priority or 0
        await self._store(target, copy)

    def _is_owed(self, headers: dict[str, str]) -> bool:
        """A queue counts a message's time from its arrival, and retention from when it is due."""
        with suppress(KeyError, ValueError, OverflowError):
            due = datetime.fromisoformat(headers[Header.NOT_BEFORE]).timestamp()
            return self.config.clock.now() < due + self.group.topic.retention
        return False

    async def _store(self, queue: str, copy: Envelope) -> None:
        backoff = LINGER
        while True:
            try:
                if queue == self.names.side_queue("dead"):
                    await self.topology.grow(self.group)
                (error,) = await publish(self.topology.publishing, "", [queue], [copy])
            except UnibusError as raised:
                error = raised
            if error is None:
                self.config.notices.clear(self.group, "dropped")
                return
            if isinstance(error, NotFound):
                raise error
            self._report()
            text = f'A message waits in "{self.names.dropped}" to go back to "{queue}": {error}'
            self.config.notices.warn(self.group, "dropped", text)
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, MAX_BACKOFF)

    def _report(self) -> None:
        lost, self._lost = self._lost, Counter()
        for reason, count in lost.items():
            self.config.notices.lost(self.group, count, reason)
