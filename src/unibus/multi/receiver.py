"""One group on every member, as one receiver that outlasts the failure of any of them."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
from collections.abc import Callable, Sequence

from unibus.driver import Delivery, GroupSpec, Receiver
from unibus.errors import Busy, Disconnected, UnibusError
from unibus.multi.asking import named
from unibus.multi.hold import Demand, Hold
from unibus.multi.member import Member
from unibus.multi.order import Barrier
from unibus.runtime.tasks import end, spawn, together, wait_for
from unibus.runtime.trouble import Backoff, Trouble

# The core settles one batch at a time, so a member that is slower than this finishes on its own.
_SETTLE_WAIT = 1.0
_SETTLED_AFTER = 5.0
_LOOK_AGAIN = 0.2


class Feed:
    """Keeps a hold on one member, whatever happens to it."""

    def __init__(
        self, member: Member, group: GroupSpec, demand: Demand, older: Sequence[Member]
    ) -> None:
        self.member = member
        self.hold: Hold | None = None
        self.tried = asyncio.Event()
        self.trouble = Trouble(
            f"The subscription {group.topic.name}/{group.name} on {member.label}"
        )
        self._group = group
        self._demand = demand
        self._barrier = Barrier(group, older, demand.news.set) if older else None
        self._stopped = False
        self._tasks = [spawn(self._run())]
        if self._barrier is not None:
            self._tasks.append(spawn(self._barrier.keep()))
        member.troubles.add(self.trouble)

    def stop_fetching(self) -> None:
        self._stopped = True
        for task in self._tasks[1:]:
            task.cancel()
        if self.hold is not None:
            self.hold.stop_fetching()

    async def close(self) -> None:
        self.member.troubles.discard(self.trouble)
        await end(self._tasks)
        if self.hold is not None:
            await self.hold.close()

    async def _run(self) -> None:
        member, backoff = self.member, Backoff()
        while not self._stopped:
            if not member.up.is_set():
                self.tried.set()
                await member.up.wait()
            try:
                await member.prepare(self._group.topic.name)
                join = functools.partial(
                    member.transport.receiver, self._group, self._demand.window
                )
                receiver = await member.once(join)
            except UnibusError as error:
                self._report(error)
            else:
                self.hold = hold = Hold(member, self._group, receiver, self._demand, self._barrier)
                self.trouble.clear()
                self.tried.set()
                if self._stopped:
                    hold.stop_fetching()
                if not await wait_for(hold.failed, _SETTLED_AFTER):
                    await hold.failed.wait()
                    backoff = Backoff()
                assert hold.error is not None
                self._report(hold.error)
                await hold.close()
                self.hold = None
            member.forget(self._group.topic.name)
            await backoff.wait()

    def _report(self, error: UnibusError) -> None:
        # The member logs an outage once for all subscriptions.
        self.trouble.report(error, quietly=isinstance(error, Disconnected))
        self.tried.set()


class MultiReceiver(Receiver):
    """The core holds one window. Beyond it, each member buffers at most one share of a fetch."""

    def __init__(
        self,
        members: Sequence[Member],
        group: GroupSpec,
        window: int,
        on_close: Callable[[MultiReceiver], None],
    ) -> None:
        self._ordered = group.topic.ordered
        self._demand = Demand(window)
        self._on_close = on_close
        self._unflushed: set[Hold] = set()
        self._closed = False
        # A temporary group cannot be counted, so it has each broker's order and no more.
        waits = self._ordered and not group.temporary
        self._feeds = [
            Feed(member, group, self._demand, members[index + 1 :] if waits else ())
            for index, member in enumerate(members)
        ]

    async def start(self, patience: float, *, strict: bool) -> None:
        """Join on every member that is up. With `strict`, raise what waiting cannot mend."""
        while not all(feed.tried.is_set() for feed in self._feeds):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(patience):
                    for feed in self._feeds:
                        await feed.tried.wait()
            if self._holds():
                break
        for feed in self._feeds:
            error = feed.trouble.error
            if isinstance(error, UnibusError) and feed.hold is None:
                lasting = strict and not isinstance(error, Disconnected | Busy)
                if lasting or not self._holds():
                    raise named(feed.member, error)
        if not self._holds():
            raise Disconnected(self._feeds[0].member.why_down())
        # Each hold renews its own leases. With this the core still notices a paused process.
        self.lease = min((hold.lease for hold in self._holds() if hold.lease), default=None)

    async def receive(self, limit: int) -> Sequence[Delivery]:
        demand = self._demand
        try:
            while not self._closed:
                self._feeds.append(self._feeds.pop(0))
                holds, taken = self._holds(), list[Delivery]()
                for hold in holds:
                    taken += hold.take(limit - len(taken), holds)
                if taken:
                    return taken
                demand.share = math.ceil(limit / max(1, len(holds)))
                demand.news.clear()
                demand.wanted.set()
                if any(hold.waiting for hold in holds):
                    await wait_for(demand.news, _LOOK_AGAIN)
                else:
                    await demand.news.wait()
        except asyncio.CancelledError:
            for feed in self._feeds:
                feed.stop_fetching()
            raise
        finally:
            demand.wanted.clear()
        raise Disconnected("The receiver has closed.")

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        await self._settle(deliveries, ack=True)

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        await self._settle(deliveries, ack=False)

    async def flush(self) -> None:
        holds, self._unflushed = self._unflushed, set()
        await together(hold.flush() for hold in holds)

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        for hold in self._holds():
            hold.check_lease()

    async def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._demand.news.set()
            try:
                await together(feed.close() for feed in self._feeds)
            finally:
                self._on_close(self)

    def _holds(self) -> list[Hold]:
        return [feed.hold for feed in self._feeds if feed.hold is not None]

    async def _settle(self, deliveries: Sequence[Delivery], *, ack: bool) -> None:
        # A delivery that no hold has is lost already.
        busy = []
        for hold in self._holds():
            if own := [delivery for delivery in deliveries if delivery in hold.held]:
                hold.settle(own, ack=ack)
                busy.append(hold)
        if ack:
            self._unflushed = {hold for hold in self._unflushed if hold.error is None} | set(busy)
        with contextlib.suppress(TimeoutError):
            # The next message of a key starts when this returns.
            async with asyncio.timeout(None if self._ordered else _SETTLE_WAIT):
                for hold in busy:
                    await hold.settled.wait()
