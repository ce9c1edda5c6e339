"""A pass over a side queue. SQS cannot list a queue, so entries are received and kept hidden."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from unibus.driver import Browser, Delivery, Notices, SideQueue, cancel_and_wait
from unibus.errors import BrokerError, Busy, Disconnected, UnibusError
from unibus_sqs import wire
from unibus_sqs.client.aws import HIDDEN, READY, Queue
from unibus_sqs.limits import BATCH, IN_FLIGHT

# Entries are hidden for as long as the pass has lasted, within these bounds: a short pass that dies
# hides little, and a long one does not spend its time renewing.
MIN_HIDE = 15
MAX_HIDE = 3600

PATIENCE = 5
EMPTY_POLLS = 4
RENEWED_AT_ONCE = 20 * BATCH
_UNLISTED = (
    "The FIFO queue {} shows at most ten entries of one message group at a time, so some were "
    "left out. Redrive or purge those shown to reach the rest."
)


class SqsBrowser(Browser):
    """Of dead letters, it raises rather than end while another reader hides some."""

    def __init__(
        self, queue: Queue, side_queue: SideQueue, ready: int, hidden: int, notices: Notices
    ) -> None:
        self._whole = side_queue.kind == "dead"
        self._group, self._notices = side_queue.group, notices
        self._queue, self._aws = queue, queue.aws
        self._began = time.time()
        self._expected, self._at_start = ready, ready + hidden
        self._receipts: dict[str, str] = {}
        self._seen: set[str] = set()
        self._older = self._newer_in_a_row = 0
        self._ended = False
        # A worker often dies during a pass over markers, which the next pass must outwait.
        self._hide = MIN_HIDE if self._whole else EMPTY_POLLS - 1
        self._polling: asyncio.Task[list[Delivery] | None] | None = None
        self._renewing = asyncio.Lock()
        self._keeper = self._aws.spawn(self._keep_hidden())

    async def next(self, limit: int) -> Sequence[Delivery]:
        empty = 0
        while not self._ended:
            # A task of its own, so that `close` still learns of what a cancelled poll has hidden.
            self._polling = self._aws.spawn(self._poll(min(limit, BATCH)))
            await asyncio.wait([self._polling])
            if self._polling.cancelled():
                raise Disconnected("The connection to AWS was closed.")
            entries = self._polling.result()
            if entries:
                return entries
            if entries is None:
                empty += 1
                if len(self._receipts) >= IN_FLIGHT:
                    raise BrokerError(
                        f"SQS cannot hide more than about {IN_FLIGHT} entries of {self._queue.url} "
                        "in one pass. Redrive or purge some, and then go on."
                    )
                # Neither is proof alone: a poll can miss messages, and the count lags.
                counts = await self._queue.counts()
                # What a killed reader hid can stay hidden for longer than its lock lasts.
                # The count lags behind removals, which only a pass that has seen all allows for.
                own = len(self._receipts if len(self._seen) < self._at_start else self._seen)
                left, withheld = counts[READY], counts[HIDDEN] > own
                if withheld and self._whole and empty == EMPTY_POLLS:
                    raise Busy(
                        f"Another reader, perhaps one that was killed, hides entries of "
                        f"{self._queue.name}. They return by themselves: try again later."
                    )
                self._ended = empty == EMPTY_POLLS or not (left or withheld)
                if self._ended and self._queue.fifo and left and len(self._seen) < self._expected:
                    self._notices.warn(self._group, "unlisted", _UNLISTED.format(self._queue.name))
                elif self._ended and self._queue.fifo:
                    self._notices.clear(self._group, "unlisted")
        return []

    async def _poll(self, count: int) -> list[Delivery] | None:
        """The unseen entries of one poll, or None if it was empty."""
        # Only a poll that waits asks all of SQS's servers.
        poll = partial(self._queue.poll, count, 1, self._hide)
        until = time.monotonic() + PATIENCE
        messages = await self._aws.persist(partial(self._aws.run, poll), until)
        entries = []
        for message in messages:
            id = message["MessageId"]
            self._receipts[id] = message["ReceiptHandle"]
            if id not in self._seen:
                self._seen.add(id)
                entries.append(entry := wire.decode(message, fifo=self._queue.fifo))
                entry.handle = id
                self._count(int(message["Attributes"]["SentTimestamp"]) / 1000)
        return entries if messages else None

    def _count(self, sent: float) -> None:
        """End a pass that sees only new arrivals. SQS serves roughly the oldest first."""
        if sent <= self._began:
            self._older += 1
            self._newer_in_a_row = 0
        else:
            self._newer_in_a_row += 1
        # Adding `missing` keeps the pass whole even if this clock is behind that of AWS.
        missing = max(0, self._expected - self._older)
        self._ended = self._newer_in_a_row >= missing + 10 * BATCH

    async def remove(self, deliveries: Sequence[Delivery]) -> None:
        receipts = [self._receipts[delivery.handle] for delivery in deliveries]
        if await self._queue.delete(receipts, PATIENCE):
            raise BrokerError(f"Another reader has taken over entries of {self._queue.url}.")
        for delivery in deliveries:
            del self._receipts[delivery.handle]

    async def _keep_hidden(self) -> None:
        while True:
            await asyncio.sleep(self._hide / 3)
            self._hide = int(min(max(time.time() - self._began, self._hide), MAX_HIDE))
            async with self._renewing:
                # An entry whose renewal failed comes round again, and is recognised as seen.
                with suppress(UnibusError):
                    await self._set_hidden(self._hide)

    async def _set_hidden(self, seconds: int) -> None:
        receipts = [(receipt, seconds) for receipt in self._receipts.values()]
        for start in range(0, len(receipts), RENEWED_AT_ONCE):
            await self._queue.hide(receipts[start : start + RENEWED_AT_ONCE], PATIENCE)

    async def close(self) -> None:
        try:
            # A renewal on its way could land after the release, and hide its entries again.
            await self._renewing.acquire()
            self._renewing.release()
        finally:
            self._keeper.cancel()
        await cancel_and_wait([self._keeper])
        if self._polling is not None:
            await asyncio.wait([self._polling])
        await self._set_hidden(0)
        self._receipts.clear()
