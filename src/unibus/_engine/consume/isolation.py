"""Keeping suspects apart, over all of a bus's subscriptions. Other messages never wait here."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from unibus._codec import wire


class IsolationLock:
    """Suspects run side by side, or in a turn during which no other suspect runs."""

    def __init__(self) -> None:
        self.worker = wire.new_id()
        """This process's name in markers."""
        self.latest_death = (0.0, "")
        """The time and the worker of the newest marker that a suspect here has."""
        self._sharing = 0
        self._taken = False
        self._ranks: list[Callable[[], int]] = []
        self._changed = asyncio.Event()

    @property
    def contended(self) -> bool:
        """Whether any subscription is waiting for a turn."""
        return bool(self._ranks)

    async def share(self) -> None:
        """Wait until no turn is under way, and keep one from beginning until `unshare`."""
        while self._taken:
            await self._changed.wait()
        self._sharing += 1

    def unshare(self) -> None:
        self._sharing -= 1
        self._announce()

    @contextlib.asynccontextmanager
    async def turn(self, rank: Callable[[], int]) -> AsyncIterator[None]:
        """Wait until no other suspect runs. Of those that wait, the lowest rank goes first."""
        self._ranks.append(rank)
        try:
            while self._taken or self._sharing or rank() > min(other() for other in self._ranks):
                await self._changed.wait()
            self._taken = True
        finally:
            self._ranks.remove(rank)
            self._announce()
        try:
            yield
        finally:
            self._taken = False
            self._announce()

    def _announce(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
