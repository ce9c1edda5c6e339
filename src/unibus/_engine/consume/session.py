"""One receiver's life: fetching, settling in batches and renewing leases, until any of it fails."""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import InitVar, dataclass
from typing import Any, Generic, Protocol, TypeVar

from unibus._api.subscription import Subscription
from unibus._engine.connection.connection import Connection
from unibus._engine.consume.journaling import JournalingReceiver
from unibus.driver import Delivery, GroupSpec, KeyAside, Receiver, cancel_and_wait, spawn, wait_for
from unibus.errors import BrokerError, UnibusError

_FLUSH_TIMEOUT = 2.0
_CLOSE_TIMEOUT = 5.0


class _Job(Protocol):
    delivery: Delivery


Job = TypeVar("Job", bound=_Job)


class Owner(Protocol[Job]):
    """What a session needs of the dispatcher, which describes each."""

    subscription: Subscription
    group: GroupSpec
    room: Callable[[int], Coroutine[Any, Any, int]]

    def admit(self, session: "ReceiverSession[Job]", deliveries: Sequence[Delivery]) -> None: ...

    def abandon(self, job: Job) -> None: ...

    def retire(self, jobs: Sequence[Job]) -> None: ...

    def lapsed(self, session: "ReceiverSession[Job]", lease: float) -> None: ...


@dataclass(eq=False, repr=False)
class ReceiverSession(Generic[Job]):
    """Moves deliveries between one receiver, on one broker, and the dispatcher."""

    owner: Owner[Job]
    connection: Connection
    receiver: Receiver
    window: InitVar[int]

    def __post_init__(self, window: int) -> None:
        connection, receiver, group = self.connection, self.receiver, self.owner.group
        self.origin = connection.label
        self.partition_window = receiver.partition_window or window
        self.jobs: dict[Job, None] = {}
        """Every job whose delivery the broker still counts as ours."""
        self.error: UnibusError | None = None
        self.failed = asyncio.Event()
        self.valid_until = time.monotonic() + (receiver.lease or math.inf)
        """Until when every delivery is surely still ours."""
        way = connection.capabilities.keys_aside if group.topic.ordered else None
        self.sets_aside = way is not None and not group.temporary
        self.journal: JournalingReceiver | None = None
        if self.sets_aside and way == "journal":
            self.receiver = self.journal = JournalingReceiver(receiver, self, connection, group)
        self._max_batch = connection.capabilities.max_batch
        self._acks: list[Job] = []
        self._releases: list[Job] = []
        self._unsettled = asyncio.Event()
        self._flushed = asyncio.Event()
        self._flushed.set()
        self._batch_full = asyncio.Event()
        self._settling = asyncio.Lock()
        self._fetchers = [spawn(self.guard(work)) for work in (self._fetch, self._fetch_due)]
        self._tasks = [spawn(self.guard(work)) for work in (self._settle, self._renew)]
        connection.on_reset.add(self.fail)

    def admit(self, deliveries: Sequence[Delivery]) -> None:
        self.owner.admit(self, deliveries)

    async def keys_aside(self) -> list[KeyAside]:
        """Those that this worker answers for: its partitions', or where there are none, all."""
        if self.journal is not None:
            return [key for each in self.journal.tenures.values() for key in each.spool.listed()]
        ask = functools.partial(self.connection.keys_aside, self.owner.group)
        return [key for _, key in await self.connection.once(ask)] if self.sets_aside else []

    def require_lease(self) -> None:
        if time.monotonic() > self.valid_until:
            self.lapse()
        if self.error is not None:
            raise self.error

    def settle(self, job: Job, ack: bool) -> None:
        """Acknowledge or release a job's delivery, and then retire the job."""
        if self.error is not None or job.delivery.lost or job not in self.jobs:
            self.owner.retire([job])
            return
        pending = self._acks if ack else self._releases
        pending.append(job)
        if (count := len(pending)) == 1:
            self._unsettled.set()
            self._flushed.clear()
        elif count == self._max_batch:
            self._batch_full.set()

    async def flush(self) -> bool:
        """Make the acknowledgements of retired jobs outlast this process, and say if they do."""
        async with self._settling:
            if self.error is None:
                with contextlib.suppress(UnibusError):
                    await self.connection.once(self.receiver.flush, _FLUSH_TIMEOUT)
                    return True
        return False

    def fail(self, error: UnibusError) -> None:
        """Give up every delivery."""
        if self.error is not None:
            return
        self.error = error
        self.failed.set()
        for fetcher in self._fetchers:
            fetcher.cancel()
        if self.receiver.lease is not None and time.monotonic() >= self.valid_until:
            self.owner.lapsed(self, self.receiver.lease)
        for job in list(self.jobs):
            self.owner.abandon(job)

    def lapse(self) -> None:
        """The lease ran out unrenewed, so other workers may have these deliveries by now."""
        text = (
            f"Its lease of {self.receiver.lease:g} s ran out. The process was paused, a "
            "handler blocked the event loop, or the broker did not answer."
        )
        self.fail(BrokerError(text))

    async def stop_fetching(self) -> None:
        await cancel_and_wait(self._fetchers)

    async def close(self) -> None:
        """Settle what can still be settled, and close the receiver."""
        self.connection.on_reset.discard(self.fail)
        try:
            await self.stop_fetching()
            # After a lapse, a late acknowledgement still spares a repeat. On an ordered topic it
            # would let the next message start beside the repeat of this one.
            if self.error is None or not self.owner.group.topic.ordered:
                await wait_for(self._flushed, _FLUSH_TIMEOUT)
            if self.error is None and self.journal is not None:
                await self.journal.leave()
        finally:
            self.error = self.error or BrokerError("The receiver has closed.")
            await cancel_and_wait(self._fetchers + self._tasks)
            self.owner.retire(self._acks + self._releases)
            with contextlib.suppress(UnibusError):
                await self.connection.once(self.receiver.close, _CLOSE_TIMEOUT)

    async def guard(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except Exception as error:
            self.fail(self.connection.translate(error))
        except asyncio.CancelledError:
            # A client library may cancel its own futures when its connection closes.
            if not asyncio.current_task().cancelling():  # type: ignore[union-attr]
                self.fail(BrokerError("The client library cancelled a call."))
            raise

    async def _fetch(self) -> None:
        owner = self.owner
        least = max(1, min(self.connection.capabilities.min_batch, owner.subscription.prefetch))
        while True:
            if deliveries := await self.receiver.receive(await owner.room(least)):
                if owner.subscription.at_most_once:
                    await self.connection.once(functools.partial(self._ack_first, deliveries))
                owner.admit(self, deliveries)
            # A receiver that has messages in its buffer never waits.
            await asyncio.sleep(0)

    async def _fetch_due(self) -> None:
        while self.journal is not None:
            await self.journal.until_due()
            if deliveries := self.journal.take_due(await self.owner.room(1)):
                self.admit(deliveries)
            await asyncio.sleep(0)

    async def _ack_first(self, deliveries: Sequence[Delivery]) -> None:
        size = self._max_batch
        for start in range(0, len(deliveries), size):
            await self.receiver.ack(deliveries[start : start + size])
        await self.receiver.flush()

    async def _settle(self) -> None:
        ordered = self.owner.group.topic.ordered
        linger = 0.0 if ordered else self.connection.capabilities.linger
        try:
            while True:
                await self._unsettled.wait()
                if linger and 0 < len(self._acks) < min(self._max_batch, len(self.jobs)):
                    self._batch_full.clear()
                    await wait_for(self._batch_full, linger)
                if ordered and self.error is not None:
                    return
                pending = self._acks or self._releases
                settle = self.receiver.ack if pending is self._acks else self.receiver.release
                batch = pending[: self._max_batch]
                if deliveries := [job.delivery for job in batch if not job.delivery.lost]:
                    async with self._settling:
                        await self.connection.once(functools.partial(settle, deliveries))
                del pending[: len(batch)]
                if not (self._acks or self._releases):
                    self._unsettled.clear()
                    self._flushed.set()
                self.owner.retire(batch)
        finally:
            self._flushed.set()

    async def _renew(self) -> None:
        lease, size = self.receiver.lease, self._max_batch
        while lease is not None and self.error is None:
            await asyncio.sleep(self.valid_until - lease * 2 / 3 - time.monotonic())
            # Not the loop's time: uvloop's stands still while a handler blocks.
            started = time.monotonic()
            held: list[Delivery] = [job.delivery for job in self.jobs if not job.delivery.lost]
            held = held if self.journal is None else self.journal.leased(held)
            try:
                # With nothing held, a lapse still matters: a delivery may be on its way in.
                if started >= self.valid_until:
                    raise TimeoutError
                async with asyncio.timeout(self.valid_until - started):
                    for start in range(0, len(held), size):
                        await self.receiver.extend(held[start : start + size])
            except TimeoutError:
                self.lapse()
            else:
                self.valid_until = started + lease
