"""One member's receiver: fetching, settling and renewing leases, until any of it fails."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field

from unibus import wire
from unibus.driver import Delivery, GroupSpec, Receiver
from unibus.errors import BrokerError, UnibusError
from unibus.multi.member import Member
from unibus.multi.order import Barrier, is_fence, published_by
from unibus.multi.sender import ORIGIN
from unibus.runtime.tasks import end, spawn, wait_for

_FLUSH_TIMEOUT = 1.0
_CLOSE_TIMEOUT = 3.5


@dataclass
class Demand:
    """What the worker asks of all its members."""

    window: int
    share: int = 1
    """How many deliveries one member may fetch."""
    wanted: asyncio.Event = field(default_factory=asyncio.Event)
    """Set while the worker waits for deliveries."""
    news: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when there may be some for it."""


class Hold:
    """Its failure loses its own deliveries, and touches no other member's."""

    def __init__(
        self,
        member: Member,
        group: GroupSpec,
        receiver: Receiver,
        demand: Demand,
        barrier: Barrier | None,
    ) -> None:
        self.lease = receiver.lease
        self.held: dict[Delivery, None] = {}
        """Everything that the broker counts as ours: buffered, with the core, or being settled."""
        self.error: UnibusError | None = None
        self.failed = asyncio.Event()
        self.settled = asyncio.Event()
        self.settled.set()
        self._member = member
        self._ordered = group.topic.ordered
        self._receiver = receiver
        self._demand = demand
        self._barrier = barrier
        self._loop = asyncio.get_running_loop()
        self._valid_until = self._loop.time() + (self.lease or math.inf)
        self._buffer: dict[Delivery, float] = {}
        """What the core has not seen, and by when each had been published."""
        self._hungry = asyncio.Event()
        self._hungry.set()
        self._acks: list[Delivery] = []
        self._releases: list[Delivery] = []
        self._unsettled = asyncio.Event()
        self._fetcher = spawn(self._guard(self._fetch))
        self._tasks = [self._fetcher, *(spawn(self._guard(w)) for w in (self._settle, self._renew))]
        member.on_reset.add(self.fail)

    @property
    def waiting(self) -> bool:
        """It has deliveries that the core has not seen."""
        return bool(self._buffer)

    def take(self, limit: int, holds: Sequence[Hold]) -> list[Delivery]:
        """Hand buffered deliveries to the core. `holds` are those of every member."""
        if not self._buffer:
            return []
        self.check_lease()
        self._sweep()
        taken: list[Delivery] = []
        # Behind another member's delivery, one of these would be released when that is lost, and
        # an adapter takes a release that it has given no cause for as the beginning of a stop.
        others = [hold for hold in holds if hold is not self and self._ordered]
        busy = {_lane(d) for h in others for d in h.held.keys() - h._buffer if not d.lost}
        for delivery, published in self._buffer.items():
            if len(taken) == limit:
                break
            held_back = self._barrier is not None and not self._barrier.admits(published)
            if held_back or (busy and _lane(delivery) in busy):
                busy.add(_lane(delivery))
            else:
                taken.append(delivery)
        else:
            # What is left must wait, and other partitions need not. The adapter bounds each.
            self._hungry.set()
        for delivery in taken:
            del self._buffer[delivery]
            delivery.watcher = None
        return taken

    def settle(self, deliveries: Sequence[Delivery], *, ack: bool) -> None:
        """Begin to acknowledge or release. `settled` is set when that has ended, in any way."""
        if self.error is None and deliveries:
            (self._acks if ack else self._releases).extend(deliveries)
            self.settled.clear()
            self._unsettled.set()
            if not ack:
                self._cut(deliveries)

    async def flush(self) -> None:
        await self.settled.wait()
        if self.error is None:
            await self._guard(functools.partial(self._member.once, self._receiver.flush))
        if self.error is not None:
            raise BrokerError(f"On {self._member.label}: {self.error}")

    def check_lease(self) -> None:
        if self._loop.time() >= self._valid_until:
            self._lapse()

    def fail(self, error: UnibusError) -> None:
        if self.error is not None:
            return
        self.error = error
        self._fetcher.cancel()
        self._buffer.clear()
        held, self.held = self.held, {}
        for delivery in held:
            delivery.lose()
        self.failed.set()
        self.settled.set()

    def stop_fetching(self) -> None:
        """Hand back what the core has not seen."""
        self._fetcher.cancel()
        self._release_buffered(list(self._buffer))

    async def close(self) -> None:
        self._member.on_reset.discard(self.fail)
        try:
            self.stop_fetching()
            await wait_for(self.settled, _FLUSH_TIMEOUT)
        finally:
            await end(self._tasks)
            self.settled.set()
            with contextlib.suppress(UnibusError):
                await self._member.once(self._receiver.close, _CLOSE_TIMEOUT)

    async def _guard(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except Exception as error:
            self.fail(self._member.translate(error))
        except asyncio.CancelledError:
            # A client library may cancel its own futures when its connection closes.
            if not asyncio.current_task().cancelling():  # type: ignore[union-attr]
                self.fail(BrokerError("The client library cancelled a call."))
            raise

    async def _fetch(self) -> None:
        demand = self._demand
        while True:
            await self._hungry.wait()
            if self._releases or len(self._acks) >= demand.window:
                await self.settled.wait()
            await demand.wanted.wait()
            deliveries = await self._receiver.receive(demand.share)
            if not deliveries:
                await asyncio.sleep(0)
                continue
            self._sweep()
            now = self._member.backend.config.clock.now()
            self._hungry.clear()
            self.held.update(dict.fromkeys(deliveries))
            for delivery in deliveries:
                if self._ordered and is_fence(delivery):
                    self.settle([delivery], ack=True)
                    continue
                delivery.headers = {**delivery.headers, ORIGIN: self._member.label}
                delivery.watcher = self._sweep
                self._buffer[delivery] = published_by(delivery, now) if self._barrier else now
            self._sweep()
            demand.news.set()

    def _sweep(self) -> None:
        """Forget what is lost, and hand back what is recalled before the core has seen it."""
        if self.error is not None:
            return
        lost = [delivery for delivery in self.held if delivery.lost]
        for delivery in lost:
            del self.held[delivery]
        self._release_buffered([d for d in self._buffer if d.lost or d.recalled])
        self._cut(lost)

    def _cut(self, gone: Iterable[Delivery]) -> None:
        """What waits here must not overtake an earlier message of its key that has gone back."""
        if self._ordered and self._buffer and (lanes := set(map(_lane, gone))):
            self._release_buffered([d for d in self._buffer if _lane(d) in lanes])

    def _release_buffered(self, deliveries: Sequence[Delivery]) -> None:
        for delivery in deliveries:
            del self._buffer[delivery]
            delivery.watcher = None
        self.settle(deliveries, ack=False)
        if not self._buffer:
            self._hungry.set()

    async def _settle(self) -> None:
        size = self._member.capabilities.max_batch
        while self.error is None:
            await self._unsettled.wait()
            pending = self._acks or self._releases
            settle = self._receiver.ack if pending is self._acks else self._receiver.release
            batch = pending[:size]
            if deliveries := [delivery for delivery in batch if not delivery.lost]:
                await self._member.once(functools.partial(settle, deliveries))
            del pending[: len(batch)]
            for delivery in batch:
                self.held.pop(delivery, None)
            self._cut(delivery for delivery in batch if delivery.lost)
            if not (self._acks or self._releases):
                self._unsettled.clear()
                self.settled.set()

    async def _renew(self) -> None:
        lease, size = self.lease, self._member.capabilities.max_batch
        while lease is not None and self.error is None:
            await asyncio.sleep(self._valid_until - lease * 2 / 3 - self._loop.time())
            started = self._loop.time()
            self.check_lease()
            held = [delivery for delivery in self.held if not delivery.lost]
            try:
                async with asyncio.timeout_at(self._valid_until):
                    for start in range(0, len(held), size):
                        await self._receiver.extend(held[start : start + size])
            except TimeoutError:
                self._lapse()
            self._valid_until = started + lease

    def _lapse(self) -> None:
        self.fail(
            BrokerError(
                f"Its lease of {self.lease:g} s ran out. The process was paused, a handler "
                "blocked the event loop, or the broker did not answer."
            )
        )


def _lane(delivery: Delivery) -> str | int | None:
    return delivery.headers.get(wire.KEY) or delivery.partition
