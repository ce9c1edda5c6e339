"""Receiving from a group's queue, and browsing its shelves."""

from __future__ import annotations

import asyncio
import contextlib
import math
import uuid
from collections.abc import Sequence
from typing import Any

from unibus.driver import (
    Browser,
    Config,
    Delivery,
    Disconnected,
    GroupSpec,
    Receiver,
    SideQueue,
    UnibusError,
)
from unibus_redis import scripts, wire
from unibus_redis.server import Server
from unibus_redis.settings import RedisOptions

_SILENCE = 10.0
_CLOSE_TIMEOUT = 3.0


class RedisReceiver(Receiver):
    def __init__(self, server: Server, config: Config, group: GroupSpec) -> None:
        self.lease = group.lease
        self._server = server
        self._clock = config.clock
        self._poll_interval = config.options_as(RedisOptions).poll_interval
        self._group = group.topic.name, group.name
        self._worker = uuid.uuid4().hex
        self._lease_ms = math.ceil(group.lease * 1000)
        self._taking: asyncio.Task[Any] | None = None

    async def receive(self, limit: int) -> Sequence[Delivery]:
        args = self._worker, self._lease_ms, limit, self._clock.now()
        self._taking = asyncio.create_task(self._server.run(scripts.TAKE, *self._group, *args))
        try:
            # The core sets no deadline here, and its checks may use another connection.
            async with asyncio.timeout(_SILENCE):
                # Redis runs a cancelled script all the same, so `close` has to know when it ends.
                entries, newest = await asyncio.shield(self._taking)
                if not entries:
                    # This wait takes nothing, so cancelling it strands nothing.
                    await self._server.wait(*self._group, newest, self._poll_interval)
        except TimeoutError:
            raise Disconnected(f"Redis did not answer within {_SILENCE:g} s.") from None
        return [wire.to_delivery(*entry) for entry in entries]

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        await self._settle("ack", deliveries)

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        await self._settle("release", deliveries)

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        await self._settle("extend", deliveries)

    async def close(self) -> None:
        # If Redis is out of reach, the lease runs out by itself.
        with contextlib.suppress(UnibusError, TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT):
                if self._taking is not None:
                    await asyncio.gather(self._taking, return_exceptions=True)
                await self._server.run(scripts.LEAVE, *self._group, self._worker)

    async def _settle(self, action: str, deliveries: Sequence[Delivery]) -> None:
        held = {delivery.handle: delivery for delivery in deliveries if not delivery.lost}
        args = self._worker, self._lease_ms, action
        for id in await self._server.run(scripts.SETTLE, *self._group, *args, *held):
            held[id].lose()


class RedisBrowser(Browser):
    """Reads up to the entry that was the newest when the pass began, and hides nothing."""

    def __init__(self, server: Server, shelf: SideQueue, end: bytes) -> None:
        self._server = server
        self._shelf = shelf.group.topic.name, shelf.group.name, shelf.kind
        self._start = b"-"
        self._end = end

    async def next(self, limit: int) -> Sequence[Delivery]:
        page = self._start, self._end, limit
        entries = await self._server.run(scripts.SHELF_PAGE, *self._shelf, *page)
        if entries:
            self._start = b"(" + entries[-1][0]  # The bracket leaves that entry out.
        return [wire.to_delivery(*entry) for entry in entries]

    async def remove(self, deliveries: Sequence[Delivery]) -> None:
        ids = [delivery.handle for delivery in deliveries]
        await self._server.run(scripts.SHELF_REMOVE, *self._shelf, *ids)

    async def close(self) -> None:
        """Nothing is held."""
