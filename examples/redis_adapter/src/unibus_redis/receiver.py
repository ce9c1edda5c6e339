"""Receiving from a group's queue, and browsing its side queues."""

from __future__ import annotations

import asyncio
import contextlib
import math
import uuid
from collections.abc import Sequence

from unibus.driver import (
    Browser,
    BufferedReceiver,
    Config,
    Delivery,
    Disconnected,
    GroupSpec,
    SideQueue,
    UnibusError,
    spawn,
)
from unibus_redis import scripts, wire
from unibus_redis.server import Server
from unibus_redis.settings import RedisOptions


class RedisReceiver(BufferedReceiver):
    idle = 10.0

    def __init__(self, server: Server, config: Config, group: GroupSpec) -> None:
        super().__init__(group)
        self.lease = group.lease
        self._server = server
        self._clock = config.clock
        self._poll_interval = config.options_as(RedisOptions).poll_interval
        self._group = group.topic.name, group.name
        self._worker = uuid.uuid4().hex
        self._lease_ms = math.ceil(group.lease * 1000)
        self._taking: asyncio.Task[None] | None = None

    async def request(self, count: int) -> None:
        # In a task, since Redis runs a script to its end even if `receive` is cancelled.
        if self._taking is None or self._taking.done():
            self._taking = spawn(self._take(count))

    async def _take(self, count: int) -> None:
        args = self._worker, self._lease_ms, count, self._clock.now()
        try:
            entries, newest = await self._server.run(scripts.TAKE, *self._group, *args)
            if not entries:
                await self._server.wait(*self._group, newest, self._poll_interval)
            self.put(*(wire.to_delivery(*entry) for entry in entries))
        except UnibusError as error:
            self.fail(error)

    async def probe(self) -> None:
        raise Disconnected(f"Redis did not answer within {self.idle:g} s.")

    async def stop(self) -> None:
        if self._taking is not None:
            await self._taking

    async def disconnect(self) -> None:
        with contextlib.suppress(UnibusError, TimeoutError):
            async with asyncio.timeout(1):
                await self._server.run(scripts.LEAVE, *self._group, self._worker)

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        await self._settle("ack", deliveries)

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        await self._settle("release", deliveries)

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        await self._settle("extend", deliveries)

    async def _settle(self, action: str, deliveries: Sequence[Delivery]) -> None:
        held = {delivery.handle: delivery for delivery in deliveries if not delivery.lost}
        args = self._worker, self._lease_ms, action
        for id in await self._server.run(scripts.SETTLE, *self._group, *args, *held):
            held[id].lose()


class RedisBrowser(Browser):
    """Reads up to the entry that was the newest when the pass began, and hides nothing."""

    def __init__(self, server: Server, side_queue: SideQueue, end: bytes) -> None:
        self._server = server
        self._side_queue = side_queue.group.topic.name, side_queue.group.name, side_queue.kind
        self._start = b"-"
        self._end = end

    async def next(self, limit: int) -> Sequence[Delivery]:
        page = self._start, self._end, limit
        entries = await self._server.run(scripts.SIDE_PAGE, *self._side_queue, *page)
        if entries:
            self._start = b"(" + entries[-1][0]  # The bracket leaves that entry out.
        return [wire.to_delivery(*entry) for entry in entries]

    async def remove(self, deliveries: Sequence[Delivery]) -> None:
        ids = [delivery.handle for delivery in deliveries]
        await self._server.run(scripts.SIDE_REMOVE, *self._side_queue, *ids)

    async def close(self) -> None:
        """Nothing is held."""
