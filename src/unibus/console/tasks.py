"""Work that outlasts a request."""

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Coroutine
from typing import Any

from unibus import UnibusError
from unibus.driver import cancel_and_wait, spawn

log = logging.getLogger("unibus.console")


class Work:
    """A reading, a search or an action, which pages follow until it is done."""

    def __init__(self, id: str = "") -> None:
        self.id = id or secrets.token_hex(6)
        self.began = self.ended = time.time()
        self.done = asyncio.Event()
        self.error: str | None = None

    async def run(self, work: Awaitable[None]) -> None:
        try:
            await work
        except Exception as error:
            self.error = explained(error)
        finally:
            self.ended = time.time()
            self.done.set()


class Tasks:
    """Owns the console's background tasks."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        self._running.add(task := spawn(work))
        task.add_done_callback(self._running.discard)

    async def close(self) -> None:
        # A pass that is cancelled has to show its dead letters again, which can take a while.
        await cancel_and_wait(list(self._running), timeout=30)


def explained(error: Exception) -> str:
    """A failure, for a page. Only unibus's own errors are known to hold no credential."""
    if isinstance(error, UnibusError):
        return " ".join([str(error), *getattr(error, "__notes__", ())])
    log.error("The console failed.", exc_info=error)
    return f"The console failed with {type(error).__name__}. Its log has the details."
