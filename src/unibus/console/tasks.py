"""Work that outlasts a request."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

from unibus import UnibusError
from unibus.driver import cancel_and_wait, spawn

log = logging.getLogger("unibus.console")


class Tasks:
    """Owns the console's background tasks."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._running.add(task := spawn(work))
        task.add_done_callback(self._running.discard)
        return task

    async def close(self) -> None:
        # A pass that is cancelled has to show its dead letters again, which can take a while.
        await cancel_and_wait(list(self._running), timeout=30)


def explained(error: Exception) -> str:
    """A failure, for a page. Only unibus's own errors are known to hold no credential."""
    if isinstance(error, UnibusError):
        return " ".join([str(error), *getattr(error, "__notes__", ())])
    log.error("The console failed.", exc_info=error)
    return f"The console failed with {type(error).__name__}. Its log has the details."
