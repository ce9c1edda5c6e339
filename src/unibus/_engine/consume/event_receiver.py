"""A receiver that is fed the records of one event, and notes which of them were finished."""

import asyncio
from collections import deque
from collections.abc import Sequence

from unibus._codec import wire
from unibus.driver import Delivery, Receiver
from unibus.driver.invocation import Invocable, Record


class EventReceiver(Receiver):
    """Gives out one record of a sequence at a time, and none after one that was handed back."""

    def __init__(self, transport: Invocable, records: Sequence[Record], attempts: int) -> None:
        self.unfinished = {record.delivery: record for record in records}
        self._transport = transport
        self._ready: deque[Delivery] = deque()
        self._behind: dict[str, deque[Delivery]] = {}
        self._out: set[Delivery] = set()
        self._acked: list[Record] = []
        self._flushing = asyncio.Lock()
        self._fed = asyncio.Event()
        self._attempts = attempts

    async def admit(self) -> None:
        """Call this first. Records of keys that still have to wait stay unfinished."""
        for record in await self._transport.admit(list(self.unfinished.values())):
            delivery = record.delivery
            if record.sequence in self._behind:
                self._behind[record.sequence].append(delivery)
                continue
            self._ready.append(delivery)
            if record.sequence is not None:
                self._behind[record.sequence] = deque()
                # With no note, the count of its retries ends with the invocation. If they do
                # not fit into one, only this keeps them from going on for ever.
                if record.shared and delivery.count > 1:
                    delivery.headers[wire.ATTEMPT] = str(min(delivery.count, self._attempts))

    @property
    def busy(self) -> bool:
        """Whether any record can still be finished."""
        return bool(self._ready or self._out or self._flushing.locked())

    async def receive(self, limit: int) -> Sequence[Delivery]:
        while not self._ready:
            self._fed.clear()
            await self._fed.wait()
        deliveries = [self._ready.popleft() for _ in range(min(limit, len(self._ready)))]
        self._out.update(deliveries)
        return deliveries

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        for delivery in deliveries:
            self._out.discard(delivery)
            self._acked.append(record := self.unfinished.pop(delivery))
            if record.sequence is not None and (behind := self._behind[record.sequence]):
                self._ready.append(behind.popleft())
                self._fed.set()
        if any(delivery.note for delivery in deliveries):
            await self.flush()  # The platform would remove the message, and leave its note.

    async def set_aside(self, deliveries: Sequence[Delivery], note: str, until: float) -> None:
        await self.flush()  # The note has to be on the sequence's first message.
        rest = [deliveries[0], *self._behind[self.unfinished[deliveries[0]].sequence or ""]]
        await self._transport.set_aside([self.unfinished[each] for each in rest], note, until)
        self._out.difference_update(deliveries)

    async def flush(self) -> None:
        async with self._flushing:
            removing, self._acked = self._acked, []
            try:
                if removing:
                    await self._transport.remove(removing)
            except BaseException:
                # At-most-once messages are acknowledged first, so these may not have run.
                self.unfinished.update({record.delivery: record for record in removing})
                raise

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        self._out.difference_update(deliveries)

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        """The platform hides the messages for as long as the invocation can last."""

    async def close(self) -> None:
        self._ready.clear()
        self._out.clear()
