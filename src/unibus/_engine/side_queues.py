"""Browsing a side queue, with a lock, with deadlines and with errors translated."""

import asyncio
import contextlib
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence

from unibus._engine.connection.connection import Connection
from unibus._engine.state.lock import Lock, locked
from unibus._engine.state.store import StateStore
from unibus.driver import Browser, Delivery, SideQueue, UnibusError


class SideQueues:
    """Passes over one queue run one at a time: on some brokers one hides entries from another."""

    def __init__(self, connection: Connection, state: StateStore) -> None:
        self._connection = connection
        self._state = state
        self._locks: defaultdict[tuple[str, str, str], asyncio.Lock] = defaultdict(asyncio.Lock)
        self._ended: dict[tuple[str, str], float] = {}
        """When the latest pass that hid a group's dead letters ended. Infinite during one."""

    @contextlib.asynccontextmanager
    async def browse(self, queue: SideQueue, *, sending: bool = False) -> AsyncIterator[Browser]:
        """`sending` takes the lock on any broker, since two such passes would each send a copy."""
        connection, name = self._connection, (queue.group.topic.name, queue.group.name)
        dead = queue.kind == "dead"
        async with self._locks[*name, queue.kind], contextlib.AsyncExitStack() as stack:
            async with self._state.naming(*name) if dead else contextlib.nullcontext():
                if dead and (sending or connection.capabilities.browsing_hides):
                    await stack.enter_async_context(self._locking(queue, name))
                browser = await connection.call(lambda: connection.transport.browse(queue))
            guarded = _Guarded(connection, browser)
            stack.push_async_callback(guarded.close)
            yield guarded

    def being_read(self, since: float) -> set[tuple[str, str]]:
        """The groups whose count of dead letters, if taken after `since`, may be too low."""
        if not self._connection.capabilities.browsing_hides:
            return set()
        return locked(self._state) | {name for name, end in self._ended.items() if end >= since}

    @contextlib.asynccontextmanager
    async def _locking(self, queue: SideQueue, name: tuple[str, str]) -> AsyncIterator[None]:
        connection = self._connection
        if not self._state.snapshot.declared:
            # The lock would create the shared state, which a misspelt name must not.
            await connection.call(lambda: connection.transport.stats(queue.group))
        async with Lock(connection, self._state, name).held():
            self._ended[name] = math.inf
            try:
                yield
            finally:
                self._ended[name] = time.monotonic()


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
