"""One receiver's life: fetching, settling in batches and renewing leases, until any of it fails."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING

from unibus.driver import Delivery, Receiver
from unibus.errors import BrokerError, UnibusError
from unibus.runtime.job import Job
from unibus.runtime.link import Link
from unibus.runtime.tasks import end, spawn, wait_for

if TYPE_CHECKING:
    from unibus.runtime.consumer import Consumer

_FLUSH_TIMEOUT = 2.0
_CLOSE_TIMEOUT = 5.0
# Where requests are billed, acknowledgements wait this long for others that are about to come.
_BILLED_LINGER = 0.05


class Session:
    """Moves deliveries between a receiver and its consumer."""

    def __init__(self, consumer: Consumer, link: Link, receiver: Receiver) -> None:
        self._consumer = consumer
        self._link = link
        self._receiver = receiver
        self._max_batch = link.capabilities.max_batch
        self.jobs: dict[Job, None] = {}
        """Every job whose delivery the broker still counts as ours."""
        self.error: UnibusError | None = None
        self.failed = asyncio.Event()
        self.valid_until = time.monotonic() + (receiver.lease or math.inf)
        """Until when every delivery is surely still ours."""
        self._acks: list[Job] = []
        self._releases: list[Job] = []
        self._unsettled = asyncio.Event()
        self._flushed = asyncio.Event()
        self._flushed.set()
        self._batch_full = asyncio.Event()
        self._settling = asyncio.Lock()
        self._fetcher = spawn(self._guard(self._fetch))
        self._tasks = [self._fetcher, *(spawn(self._guard(w)) for w in (self._settle, self._renew))]
        link.on_reset.add(self.fail)

    def settle(self, job: Job, ack: bool) -> None:
        """Acknowledge or release a job's delivery, and then retire the job."""
        if self.error is not None or job.delivery.lost or job not in self.jobs:
            self._consumer.retire([job])
            return
        pending = self._acks if ack else self._releases
        pending.append(job)
        if (count := len(pending)) == 1:
            self._unsettled.set()
            self._flushed.clear()
        elif count == self._max_batch:
            self._batch_full.set()

    async def ack_for_good(self, job: Job) -> bool:
        """Acknowledge now, and say whether that would outlast this process. Retires nothing."""
        async with self._settling:
            if self.error is not None or job.delivery.lost:
                return False
            # From here on it is neither renewed nor handed back.
            self.jobs.pop(job, None)
            job.delivery.watcher = None
            try:
                await self._link.once(functools.partial(self._receiver.ack, [job.delivery]))
            except UnibusError as error:
                self.fail(error)
                return False
            try:
                await self._link.once(self._receiver.flush, _FLUSH_TIMEOUT)
            except UnibusError:
                return False
        return not job.delivery.lost

    def fail(self, error: UnibusError) -> None:
        """Give up every delivery."""
        if self.error is not None:
            return
        self.error = error
        self.failed.set()
        self._fetcher.cancel()
        for job in list(self.jobs):
            self._consumer.abandon(job)

    def lapse(self) -> None:
        """The lease ran out unrenewed, so other workers may have these deliveries by now."""
        self.fail(
            BrokerError(
                f"Its lease of {self._receiver.lease:g} s ran out. The process was paused, a "
                "handler blocked the event loop, or the broker did not answer."
            )
        )

    async def stop_fetching(self) -> None:
        await end([self._fetcher])

    async def close(self) -> None:
        """Settle what can still be settled, and close the receiver."""
        self._link.on_reset.discard(self.fail)
        try:
            await self.stop_fetching()
            # After a lapse, a late acknowledgement still spares a repeat. On an ordered topic it
            # would let the next message start beside the repeat of this one.
            if self.error is None or not self._consumer.group.topic.ordered:
                await wait_for(self._flushed, _FLUSH_TIMEOUT)
        finally:
            self.error = self.error or BrokerError("The receiver has closed.")
            await end(self._tasks)
            self._consumer.retire(self._acks + self._releases)
            with contextlib.suppress(UnibusError):
                await self._link.once(self._receiver.close, _CLOSE_TIMEOUT)

    async def _guard(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except Exception as error:
            self.fail(self._link.translate(error))
        except asyncio.CancelledError:
            # A client library may cancel its own futures when its connection closes.
            if not asyncio.current_task().cancelling():  # type: ignore[union-attr]
                self.fail(BrokerError("The client library cancelled a call."))
            raise

    async def _fetch(self) -> None:
        consumer = self._consumer
        while True:
            deliveries = await self._receiver.receive(await consumer.room())
            if not deliveries:
                await asyncio.sleep(0)
                continue
            if consumer.subscription.at_most_once:
                await self._link.once(functools.partial(self._ack_first, deliveries))
            consumer.admit(self, deliveries)
            if len(deliveries) > 1:
                # Woken now, it runs right behind the sprint and not a turn of the loop later.
                self._unsettled.set()
            # The handlers start before the next receive is prepared.
            await asyncio.sleep(0)

    async def _ack_first(self, deliveries: Sequence[Delivery]) -> None:
        size = self._max_batch
        for start in range(0, len(deliveries), size):
            await self._receiver.ack(deliveries[start : start + size])
        await self._receiver.flush()

    async def _settle(self) -> None:
        capabilities, ordered = self._link.capabilities, self._consumer.group.topic.ordered
        try:
            while True:
                await self._unsettled.wait()
                if capabilities.billed_requests and not ordered and self._expects_more():
                    self._batch_full.clear()
                    await wait_for(self._batch_full, _BILLED_LINGER)
                if ordered and self.error is not None:
                    return
                pending = self._acks or self._releases
                settle = self._receiver.ack if pending is self._acks else self._receiver.release
                batch = pending[: self._max_batch]
                if deliveries := [job.delivery for job in batch if not job.delivery.lost]:
                    async with self._settling:
                        await self._link.once(functools.partial(settle, deliveries))
                del pending[: len(batch)]
                if not (self._acks or self._releases):
                    self._unsettled.clear()
                    self._flushed.set()
                self._consumer.retire(batch)
        finally:
            self._flushed.set()

    def _expects_more(self) -> bool:
        waiting = len(self._acks)
        return 0 < waiting < min(self._max_batch, len(self.jobs))

    async def _renew(self) -> None:
        lease, size = self._receiver.lease, self._max_batch
        if lease is None:
            return
        while self.error is None:
            await asyncio.sleep(self.valid_until - lease * 2 / 3 - time.monotonic())
            started = time.monotonic()
            held: list[Delivery] = [job.delivery for job in self.jobs if not job.delivery.lost]
            try:
                # With nothing held, a lapse still matters: a delivery may be on its way in.
                if started >= self.valid_until:
                    raise TimeoutError
                async with asyncio.timeout(self.valid_until - started):
                    for start in range(0, len(held), size):
                        await self._receiver.extend(held[start : start + size])
            except TimeoutError:
                self.lapse()
            self.valid_until = started + lease
