"""Keeping the lifespan, and the dependencies that last as long, in a task of their own."""

import asyncio
import contextlib
import contextvars
import sys
from typing import Any, Generic, TypeVar

from unibus._util.logs import log
from unibus.driver import spawn

T = TypeVar("T")


class LifespanTask(Generic[T]):
    """Enters and leaves a context manager in one task, whichever tasks enter and leave this.

    A task group in it cancels that task when a background task fails. The block is then cancelled
    once, so handlers have their grace, and the manager is left after them.
    """

    def __init__(self, manager: contextlib.AbstractAsyncContextManager[T]) -> None:
        self.stopping = False
        """The block is being left, and a cancellation would end the handlers' grace."""
        self._manager = manager
        self._entered: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._leave = asyncio.Event()
        self._error: BaseException | None = None
        self._interrupted = False
        self._variables: dict[contextvars.ContextVar[Any], Any] = {}
        self._tokens: list[contextvars.Token[Any]] = []

    async def __aenter__(self) -> T:
        self._owner: Any = asyncio.current_task()
        self.task = spawn(self._run(), contextvars.copy_context())
        try:
            either: list[asyncio.Future[Any]] = [self.task, self._entered]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError as error:
            self.task.cancel()
            await self.__aexit__(None, error, None)
            raise
        if not self._entered.done():
            raise self.task.result() or asyncio.CancelledError
        self._tokens = self.share_variables()
        return self._entered.result()

    def share_variables(self) -> list[contextvars.Token[Any]]:
        """Set here the context variables that entering has set, for handlers to inherit."""
        return [variable.set(value) for variable, value in self._variables.items()]

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self.stopping, self._error, cancelled = True, error, None
        self._leave.set()
        while not self.task.done():
            try:
                await asyncio.wait([self.task])
            except asyncio.CancelledError as again:
                cancelled = again
                self.task.cancel()
        for token in self._tokens:
            with contextlib.suppress(ValueError):  # It is left in another context.
                token.var.reset(token)
        if self._interrupted:
            self._owner.uncancel()
        if (raised := self.task.result() or cancelled) not in (None, error):
            raise raised
        return raised is None

    async def _run(self) -> BaseException | None:
        before = contextvars.copy_context()
        try:
            async with self._manager as value:
                now = contextvars.copy_context().items()
                self._variables = {k: v for k, v in now if k not in before or before[k] is not v}
                self._entered.set_result(value)
                await self._stay()
        except BaseException as error:  # Returned, or SystemExit would stop the loop from here.
            return error
        return None

    async def _stay(self) -> None:
        try:
            await self._leave.wait()
        except asyncio.CancelledError:
            if self._owner.done():  # Nobody can be told, so waiting could be for ever.
                raise
            if not (self.stopping or self._owner.cancelling()):
                log.error("A task of the lifespan has failed or cancelled it. Stopping.")
                self._interrupted = self._owner.cancel()
            # anyio cancels again at every await.
            anyio = sys.modules.get("anyio")
            with anyio.CancelScope(shield=True) if anyio else contextlib.nullcontext():
                await self._leave.wait()
            raise
        if self._error is not None:
            raise self._error
