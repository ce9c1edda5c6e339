"""Order across brokers: a message waits until the older brokers hold nothing from before it.

The list of URLs runs from the newest broker to the oldest. A key's earlier message was confirmed
before the next was published, so if an older broker is seen empty after that moment, the earlier
message has been handled. Being empty once proves nothing about later messages: other publishers
may not have switched yet.
"""

from __future__ import annotations

import asyncio
import functools
import math
from collections.abc import Callable, Sequence

from unibus import wire
from unibus.driver import Delivery, Envelope, GroupSpec, Stats
from unibus.errors import UnibusError
from unibus.multi.member import Member
from unibus.multi.sender import CLOCK_SKEW
from unibus.runtime.tasks import together
from unibus.runtime.trouble import Trouble

_FENCE = "fence"
_POLL = 0.2


def is_fence(delivery: Delivery) -> bool:
    return delivery.headers.get(wire.REQUIRES) == _FENCE


def published_by(delivery: Delivery, fetched_at: float) -> float:
    """A time, on this host's clock, by which a message's publish had begun."""
    # Its own time lets a backlog through without a look at the older brokers for each fetch.
    stamp = wire.parse_time(delivery.headers.get(wire.TIME))
    if stamp is None or wire.REDRIVE in delivery.headers:
        return fetched_at
    return min(fetched_at, stamp.timestamp() + CLOCK_SKEW)


class Barrier:
    """Stands before one member's deliveries of one ordered group."""

    def __init__(self, group: GroupSpec, older: Sequence[Member], wake: Callable[[], None]) -> None:
        self._group = group
        self._older = older
        self._wake = wake
        self._clock = older[0].backend.config.clock
        self._clear_until = -math.inf
        """Whatever the older brokers had stored by this time has been handled."""
        self._asked = asyncio.Event()

    def admits(self, published: float) -> bool:
        """Whether a delivery may be handled now. If not, `wake` says when to ask again."""
        if published <= self._clear_until:
            return True
        self._asked.set()
        return False

    async def keep(self) -> None:
        """Look at the older brokers whenever a delivery waits, until cancelled."""
        while True:
            await self._asked.wait()
            self._clear_until = min(await together(map(self._wait_out, self._older)))
            self._asked.clear()
            self._wake()

    async def _wait_out(self, member: Member) -> float:
        """Wait until a member has finished all that it held at some time, and return that time."""
        trouble = Trouble(
            f"{self._group.topic.name}/{self._group.name} waits for an older broker to keep its "
            f"order, and counting on {member.label}"
        )
        member.troubles.add(trouble)
        try:
            while True:
                try:
                    member.require_up()
                    return await self._watch(member, trouble)
                except UnibusError as error:
                    trouble.report(error)
                await asyncio.sleep(_POLL)
        finally:
            member.troubles.discard(trouble)

    async def _watch(self, member: Member, trouble: Trouble) -> float:
        loop = asyncio.get_running_loop()
        poll = max(_POLL, member.lag / 10)
        empty_since: tuple[float, float] | None = None
        while True:
            began, when = loop.time(), self._clock.now()
            stats = await self._count(member)
            trouble.clear()
            if stats.ready != 0 or stats.in_flight:
                empty_since = None
            elif stats.in_flight is None:
                return await self._fence(member)
            else:
                empty_since = empty_since or (began, when)
                if began - empty_since[0] >= member.lag:
                    return empty_since[1]
            await asyncio.sleep(poll)

    async def _fence(self, member: Member) -> float:
        """Find out what a broker does not count: whether another worker still holds a message.

        RabbitMQ gives out one message of a partition at a time. So a marker that is put behind
        each stays ready until the messages before it have been acknowledged.
        """
        when = self._clock.now()
        headers = {wire.REQUIRES: _FENCE, wire.KEY: "unibus-fence"}
        fences = [
            Envelope(b"fence", headers, wire.new_id(), headers[wire.KEY], partition)
            for partition in range(self._group.topic.partitions)
        ]
        size = member.capabilities.max_batch
        for start in range(0, len(fences), size):
            send = functools.partial(member.transport.send, self._group, fences[start:][:size])
            for error in filter(None, await member.once(send)):
                raise member.translate(error)
        while True:
            await asyncio.sleep(_POLL)
            if (await self._count(member)).ready == 0:
                return when

    async def _count(self, member: Member) -> Stats:
        return await member.once(functools.partial(member.transport.stats, self._group))
