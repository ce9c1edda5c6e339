"""Browsing a side queue, with deadlines and with errors translated."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence

from unibus._engine.connection.connection import Connection
from unibus.driver import Browser, Delivery, SideQueue
from unibus.errors import UnibusError


class SideQueues:
    """Passes over one queue run one at a time: on some brokers one hides entries from another."""

    def __init__(
        self,
        connection: Connection,
        naming: Callable[[str, str], contextlib.AbstractAsyncContextManager[None]],
    ) -> None:
        """`naming` rewords the error for a group that does not exist."""
        self._connection = connection
        self._naming = naming
        self._locks: defaultdict[tuple[str, str, str], asyncio.Lock] = defaultdict(asyncio.Lock)

    @contextlib.asynccontextmanager
    async def browse(self, queue: SideQueue) -> AsyncIterator[Browser]:
        connection, names = self._connection, (queue.group.topic.name, queue.group.name)
        async with self._locks[*names, queue.kind]:
            async with self._naming(*names) if queue.kind == "dead" else contextlib.nullcontext():
                browser = _Guarded(
                    connection, await connection.call(lambda: connection.transport.browse(queue))
                )
            try:
                yield browser
            finally:
                await browser.close()


class _Guarded(Browser):
    def __init__(self, connection: Connection, browser: Browser) -> None:
        self._connection = connection
        self._browser = browser

    async def next(self, limit: int) -> Sequence[Delivery]:
        return await self._connection.once(lambda: self._browser.next(limit))

    async def remove(self, deliveries: Sequence[Delivery]) -> None:
        await self._connection.once(lambda: self._browser.remove(deliveries))

    async def close(self) -> None:
        # If this fails, the broker shows the entries again by itself.
        with contextlib.suppress(UnibusError):
            await self._connection.once(self._browser.close)
