"""Leaving the last broker in a bus's list of URLs."""

import asyncio
import dataclasses
from typing import Literal

from unibus import Bus, NotFound, Stats, UnibusError
from unibus._admin import operations
from unibus._admin.application import Application, Group
from unibus._util.text import counted

_POLL = 0.25


@dataclasses.dataclass(frozen=True)
class Finding:
    """What a broker still has of one group."""

    state: Literal["drained", "not drained", "unknown"]
    stats: Stats = dataclasses.field(default_factory=Stats)
    reason: str | None = None


class Migration:
    """`old` and `new` are buses on the last and the first broker alone, for the caller to open."""

    def __init__(self, bus: Bus) -> None:
        self._both = operations(bus)
        urls = self._both.settings.urls
        self.old, self.new = (Application(bus).bare_bus(url=urls[i]) for i in (-1, 0))
        self.brokers = len(urls)

    def why_published_to(self) -> str | None:
        """Why publishers with these settings use the old broker, if they do."""
        policy = self._both.settings.publish_policy
        if self.brokers > 1 and policy in ("spread", "mirror"):
            return f'publish_policy is "{policy}"'
        if self.brokers == 2 and not self._both.cutover_has_come():
            return "the cutover has not come"
        return None


async def examine(bus: Bus, group: Group, watch: float, *, detached: bool) -> Finding:
    """Count a group until it has anything, or has had nothing for `watch` seconds.

    `detached` is the operator's word that no worker uses this broker, so that none holds anything.
    """
    loop = asyncio.get_running_loop()
    try:
        until = None
        while True:
            began = loop.time()
            stats = await operations(bus).count_left(*group, detached=detached)
            if left := [f"{n:,} {what}" for what, n in _counts(stats).items() if n]:
                aside = f' It has {counted(stats.keys_aside, "key")} aside: see "unibus keys ls".'
                reason = f"It has {', '.join(left)}.{aside * bool(stats.keys_aside)}"
                return Finding("not drained", stats, reason)
            until = until or loop.time() + watch
            if began >= until:
                break
            await asyncio.sleep(max(_POLL, watch / 20))
    except NotFound as error:
        return Finding("unknown", reason=f"{error} Check the name and the namespace.")
    except UnibusError as error:
        return Finding("unknown", reason=str(error))
    blind = [what for what, n in _counts(stats).items() if n is None]
    if blind and not (detached and blind == ["in flight"]):
        hint = " Take it out of every worker's list, then add --detached."
        reason = f"{bus.backend} cannot count what is {' or '.join(blind)}."
        return Finding("unknown", stats, reason + hint * (blind == ["in flight"]))
    return Finding("drained", stats)


def _counts(stats: Stats) -> dict[str, int | None]:
    return {name.replace("_", " "): number for name, number in stats.counts().items()}
