"""Leaving the last broker in a bus's list of URLs."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from unibus._admin import drain
from unibus._admin.application import Application, Group
from unibus._engine.multi.member import count_lag
from unibus._engine.multi.sender import cutover_time
from unibus.bus import Bus, engine_of


class Migration:
    """`old` and `new` are buses on the last and the first broker alone, for the caller to open."""

    def __init__(self, bus: Bus) -> None:
        self._engine = engine = engine_of(bus)
        urls = engine.settings.urls
        self.old, self.new = (Application(bus).bare_bus(url=urls[i]) for i in (-1, 0))
        self.brokers = len(urls)
        self.count_lag = count_lag(engine_of(self.old).backend, engine.settings)
        """Seconds by which the old broker's counts can be out of date."""

    def why_published_to(self) -> str | None:
        """Why the old broker still gets new messages, if it does."""
        settings, now = self._engine.settings, self._engine.backend.config.clock.now()
        if self.brokers > 1 and settings.publish_policy in ("spread", "mirror"):
            return f'publish_policy is "{settings.publish_policy}"'
        if self.brokers == 2 and cutover_time(settings) > now:
            return "the cutover has not come"
        return None

    async def examine(
        self, groups: Sequence[Group], watch: float, *, detached: bool
    ) -> list[drain.Finding]:
        """What the old broker still has of each group. See `drain.examine`."""
        old = engine_of(self.old).runtime()
        return await asyncio.gather(
            *(drain.examine(old, *group, watch, detached=detached) for group in groups)
        )

    async def move_dead_letters(self, topic: str, group: str) -> tuple[int, list[str]]:
        """Returns how many were moved, and why any others stayed."""
        old, new = engine_of(self.old).runtime(), engine_of(self.new).runtime()
        return await drain.move_dead_letters(old, new, topic, group)
