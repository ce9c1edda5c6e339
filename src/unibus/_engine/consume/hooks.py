"""Calling `Middleware.dead_letter`, beside the flow of messages."""

import asyncio
import contextvars
import inspect
from collections.abc import Callable

from unibus._api.dead_letter import DeadLetter
from unibus._api.middleware import Middleware, overriding
from unibus._api.subscription import Subscription
from unibus._engine.conditions import RECENT
from unibus._engine.runtime import Runtime
from unibus._util.text import describe_error, withheld
from unibus.driver import cancel_and_wait, spawn

_TIMEOUT = 30.0


class DeadLetterHooks:
    """Each call has a task, so a slow one holds up neither an acknowledgement nor a key."""

    def __init__(self, runtime: Runtime, subscription: Subscription) -> None:
        self.running: set[asyncio.Task[None]] = set()
        self._conditions = runtime.conditions
        self._label = subscription.label
        self._middleware = overriding(subscription.middleware, "dead_letter")

    def call(self, entry: Callable[[], DeadLetter], confidential: bool) -> None:
        for middleware in self._middleware:
            task = spawn(self._call(middleware, entry(), confidential), contextvars.copy_context())
            self.running.add(task)
            task.add_done_callback(self.running.discard)

    async def drained(self) -> None:
        if self.running:
            await asyncio.wait(self.running)

    async def close(self) -> None:
        await cancel_and_wait(list(self.running), 0.1)

    async def _call(self, middleware: Middleware, entry: DeadLetter, confidential: bool) -> None:
        try:
            async with asyncio.timeout(_TIMEOUT):
                if inspect.isawaitable(result := middleware.dead_letter(entry)):
                    await result
        except (Exception, SystemExit, asyncio.CancelledError) as raised:
            error = withheld(raised) if confidential else raised
            text = (
                f"{type(middleware).__name__}.dead_letter did not finish for message "
                f"{entry.id!r}, which is stored all the same. {describe_error(error)[:500]}"
            )
            self._conditions.show(self._label, "dead_letter", text, RECENT, error)
