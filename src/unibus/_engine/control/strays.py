"""Noticing what a renamed group or a mistyped topic leaves behind."""

import asyncio
import contextlib
import difflib
from collections.abc import Collection, Sequence

from unibus._api.subscription import Subscription
from unibus._engine.runtime import Runtime
from unibus._util.logs import log
from unibus._util.text import counted
from unibus.errors import UnibusError

_OTHERS_START_WITHIN = 15.0


async def strays(runtime: Runtime, own: Sequence[Subscription], new: Collection[str]) -> list[str]:
    """Warnings about an application's topics. Those that the broker lacks count as `new` too."""
    own = [each for each in own if each.group is not None and each.schedule is None]
    topics, labels, found = {s.topic_name for s in own}, {s.label for s in own}, []
    # An account need not be allowed to list or to count.
    with contextlib.suppress(UnibusError):
        directory = await runtime.state.directory() if own else {}
        for topic in sorted(topics):
            if topic in new or topic not in directory:
                for near in difflib.get_close_matches(topic, directory.keys() - topics, 1, 0.85):
                    found.append(f'The topic "{topic}" is new. Did you mean "{near}"?')
            for info in directory.get(topic, ()):
                if info.workers == () and (label := f"{topic}/{info.group}") not in labels:
                    stats = await runtime.stats(await runtime.group(topic, info.group))
                    if stats.ready:
                        found.append(
                            f"{label} has {counted(stats.ready, 'message')} and no worker. If it "
                            "was renamed, run a worker with that name until it is empty."
                        )
    return found


async def log_strays(runtime: Runtime, own: Sequence[Subscription]) -> None:
    await asyncio.sleep(_OTHERS_START_WITHIN)
    for text in await strays(runtime, own, runtime.state.new_topics):
        log.warning("%s", text)
