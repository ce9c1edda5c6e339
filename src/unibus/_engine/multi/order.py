"""Order across brokers: a message waits until the older brokers hold nothing from before it.

The list of URLs runs from the newest broker to the oldest. A key's earlier message was confirmed
before the next was published, so if an older broker is seen empty after that moment, the earlier
message has been handled. Being empty once proves nothing about later messages: other publishers
may not have switched yet.
"""

import asyncio
import functools
import math
import random
from collections.abc import Sequence

from unibus._codec import wire
from unibus._engine.consume.dispatcher import Dispatcher
from unibus._engine.consume.holds import Hold, fence
from unibus._engine.consume.job import WAITING, Job, State
from unibus._engine.consume.subscriber import SessionKeeper
from unibus._engine.multi.member import Member, named
from unibus._engine.multi.sender import CLOCK_SKEW
from unibus._util.faults import Fault
from unibus.driver import GroupSpec, SideQueue, Stats, cancel_and_wait, gather_or_cancel, spawn
from unibus.errors import Busy, Disconnected, UnibusError

_POLL, _MAX_POLL, _RESEND = 0.2, 5.0, 30.0


def _published_by(job: Job) -> float:
    """A time, on this host's clock, by which a message's publish had begun."""
    # Its own time lets a backlog through without a look at the older brokers for each fetch.
    stamp = wire.parse_time(job.delivery.headers.get(wire.TIME))
    if stamp is None or wire.REDRIVE in job.delivery.headers:
        return job.received_at
    return min(job.received_at, stamp.timestamp() + CLOCK_SKEW)


class Barrier:
    """Stands before one member's deliveries of one ordered group."""

    def __init__(self, group: GroupSpec, member: Member, older: Sequence[Member]) -> None:
        self.hold = Hold(self._applies, self._wait)
        self._origin = member.label
        self._group = group
        self._older = older
        self._clear_until = -math.inf
        """Whatever the older brokers had stored by this time has been handled."""
        self._look: asyncio.Task[None] | None = None

    def _applies(self, job: Job) -> State | None:
        early = job.session.origin == self._origin and _published_by(job) > self._clear_until
        return WAITING if early else None

    async def _wait(self, job: Job) -> None:
        while self._applies(job) is not None:
            # One look at the older brokers serves all that wait.
            if self._look is None or self._look.done():
                self._look = spawn(self._look_at_older())
            await asyncio.shield(self._look)

    async def close(self) -> None:
        await cancel_and_wait([self._look])

    async def _look_at_older(self) -> None:
        self._clear_until = min(await gather_or_cancel(map(self._wait_out, self._older)))

    async def _wait_out(self, member: Member) -> float:
        """Wait until a member has finished all that it held at some time, and return that time."""
        who = f"{self._group.topic.name}/{self._group.name}"
        what = f"{who} waits for an older broker to keep its order, and counting on {member.label}"
        fault = member.conditions.fault(member.subject, what)
        try:
            while True:
                try:
                    member.require_up()
                    return await self._watch(member, fault)
                except UnibusError as error:
                    fault.report(error)
                await asyncio.sleep(_POLL)
        finally:
            fault.drop()

    async def _watch(self, member: Member, fault: Fault) -> float:
        loop = asyncio.get_running_loop()
        poll = max(_POLL, member.lag / 10)
        empty_since: tuple[float, float] | None = None
        while True:
            began, when = loop.time(), member.backend.config.clock.now()
            stats = await self._count(member)
            fault.clear()
            if stats.ready != 0 or stats.in_flight or stats.keys_aside:
                empty_since = None
            elif stats.in_flight is None:
                if (clear_until := await self._fence(member)) is not None:
                    return clear_until
            else:
                empty_since = empty_since or (began, when)
                if began - empty_since[0] >= member.lag:
                    return empty_since[1]
            # A count reads the journal, which on RabbitMQ keeps a partition's new owner out.
            await asyncio.sleep(max(poll, min(3 * (loop.time() - began), _MAX_POLL)))

    async def _fence(self, member: Member) -> float | None:
        """Find out what a broker does not count: whether another worker still holds a message."""
        now, group = member.backend.config.clock.now, self._group
        when, resend_at, size = now(), 0.0, member.capabilities.max_batch
        owed = {wire.new_id(): partition for partition in range(group.topic.partitions)}

        async def collect() -> None:
            browser = await member.transport.browse(SideQueue(group, "trial"))
            try:
                while page := await browser.next(size):
                    receipts = [d for d in page if owed.pop(d.headers.get(wire.ENTRY, ""), -1) >= 0]
                    if receipts:
                        await browser.remove(receipts)
            finally:
                await browser.close()

        while owed:
            if now() > resend_at:  # A purge may have taken them.
                resend_at, fences = now() + _RESEND, [fence(*each) for each in owed.items()]
                for batch in (fences[at : at + size] for at in range(0, len(fences), size)):
                    send = functools.partial(member.transport.send, group, batch)
                    for error in filter(None, await member.once(send)):
                        raise member.translate(error)
            await asyncio.sleep(_POLL * random.random())
            await member.call(collect)
        # What was ahead of a fence may have gone aside rather than be finished.
        stats = await self._count(member)
        return None if stats.ready != 0 or stats.keys_aside else when

    async def _count(self, member: Member) -> Stats:
        count = functools.partial(member.stats, self._group)
        try:
            return await member.once(count)
        except Busy:  # Another worker is reading the journal, which is no fault.
            return await member.call(count)


class MemberKeeper(SessionKeeper):
    """Its broker may be down at the start, and its faults count as that broker's."""

    def __init__(self, dispatcher: Dispatcher, member: Member, older: Sequence[Member]) -> None:
        group = dispatcher.group
        # A temporary group cannot be counted, so it has each broker's order and no more.
        ordered = group.topic.ordered and not group.temporary
        self._barrier = Barrier(group, member, older) if ordered and older else None
        if self._barrier is not None:
            dispatcher.holds.insert(0, self._barrier.hold)
        self._member = member
        super().__init__(dispatcher, member, member.topology)

    async def close(self) -> None:
        if self._barrier is not None:
            await self._barrier.close()
        await super().close()

    async def first_join(self) -> None:
        member = self._member
        try:
            member.require_up()
            await member.prepare(self.group.topic.name)
            await member.once(self.join)
        except (Disconnected, Busy) as error:
            self.report(named(member, error))
        except UnibusError as error:
            raise named(member, error) from None

    async def restore(self) -> None:
        self._member.topology.forget(self.group.topic.name)
        await self._member.prepare(self.group.topic.name)
