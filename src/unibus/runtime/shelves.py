"""Browsing a shelf, with deadlines and with errors translated."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence

from unibus.driver import Browser, Delivery, Shelf
from unibus.errors import UnibusError
from unibus.runtime.link import Link


class Shelves:
    """Passes over one shelf take turns, because on some brokers one hides entries from another."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._turns: defaultdict[tuple[str, str, str], asyncio.Lock] = defaultdict(asyncio.Lock)

    @contextlib.asynccontextmanager
    async def browse(self, shelf: Shelf) -> AsyncIterator[Browser]:
        link = self._link
        async with self._turns[shelf.group.topic.name, shelf.group.name, shelf.kind]:
            browser = _Guarded(link, await link.call(lambda: link.transport.browse(shelf)))
            try:
                yield browser
            finally:
                await browser.close()


class _Guarded(Browser):
    def __init__(self, link: Link, browser: Browser) -> None:
        self._link = link
        self._browser = browser

    async def next(self, limit: int) -> Sequence[Delivery]:
        return await self._link.once(lambda: self._browser.next(limit))

    async def remove(self, deliveries: Sequence[Delivery]) -> None:
        await self._link.once(lambda: self._browser.remove(deliveries))

    async def close(self) -> None:
        # If this fails, the broker shows the entries again by itself.
        with contextlib.suppress(UnibusError):
            await self._link.once(self._browser.close)
