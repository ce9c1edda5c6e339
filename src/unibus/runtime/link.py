"""The connection to the broker: opened within a deadline, then watched and mended for ever."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

from pydantic import SecretStr

from unibus.backends import Backend
from unibus.driver import Deadline
from unibus.errors import BrokerError, Busy, Disconnected, NotOpen, UnibusError
from unibus.runtime.tasks import end, spawn, wait_for
from unibus.runtime.trouble import Backoff, Trouble
from unibus.values import describe_error

T = TypeVar("T")

OPERATION_TIMEOUT = 60.0
"""For one declaration, deletion or page of dead letters, once the broker is reachable."""

_CHECK_INTERVAL = 2.0
_CHECK_TIMEOUT = 5.0
_SILENT_CHECKS = 2
_OPEN_TIMEOUT = 30.0
_CLOSE_TIMEOUT = 3.0


class Link:
    """Owns the transport."""

    def __init__(self, backend: Backend, connect_timeout: float) -> None:
        self.backend = backend
        self.capabilities = backend.adapter.capabilities
        self.transport = backend.transport()
        self.trouble = Trouble(f"The connection to {backend.config.url}")
        self.up = asyncio.Event()
        self.on_reset: set[Callable[[UnibusError], None]] = set()
        """Called when the transport is torn down, and every delivery with it."""
        self._loop = asyncio.get_running_loop()
        self._connect_timeout = connect_timeout
        self._suspect = asyncio.Event()
        self._watcher: asyncio.Task[None] | None = None

    async def open(self) -> None:
        """Connect, trying again until the connect timeout unless that cannot help."""
        backoff, reason = Backoff(), "no answer"
        try:
            async with asyncio.timeout(self._connect_timeout):
                while True:
                    try:
                        await self.once(self.transport.open, _OPEN_TIMEOUT)
                        break
                    except (Disconnected, Busy) as error:
                        reason = str(error).rstrip(".")
                    await backoff.wait()
        except BaseException as error:
            await self._close_transport()
            if not isinstance(error, TimeoutError):
                raise
            raise Disconnected(
                f"Cannot connect to {self.backend.config.url} within "
                f"{self._connect_timeout:g} s: {reason}."
            ) from None
        self._suspect.clear()
        self.up.set()
        self._watcher = spawn(self._watch())

    async def close(self) -> None:
        watcher, self._watcher = self._watcher, None
        await end([watcher])
        await self._close_transport()

    def translate(self, error: Exception) -> UnibusError:
        """Make an adapter's exception one of ours, and look into it if the connection is down."""
        if isinstance(error, Disconnected):
            self._suspect.set()
        if isinstance(error, UnibusError):
            return error
        config, text = self.backend.config, describe_error(error)
        secrets = [v.get_secret_value() for _, v in config.options if isinstance(v, SecretStr)]
        for secret in (*secrets, config.url.password or config.url.username):
            text = text.replace(secret, "***") if secret else text
        self._suspect.set()
        return BrokerError(text).with_traceback(error.__traceback__)

    async def once(
        self, call: Callable[[], Awaitable[T]], timeout: float | None = OPERATION_TIMEOUT
    ) -> T:
        """Call the adapter once. Raises only `UnibusError`."""
        deadline = Deadline(self._loop, timeout)
        try:
            with deadline:
                return await call()
        except Exception as error:
            if deadline.expired:
                raise _Silent(f"The broker did not answer within {timeout:g} s.") from None
            raise self.translate(error) from None

    async def call(self, call: Callable[[], Awaitable[T]]) -> T:
        """Make a call that is safe to repeat, riding out an outage up to the connect timeout."""
        loop, backoff = self._loop, Backoff()
        deadline = loop.time() + self._connect_timeout
        while True:
            if self._watcher is None:
                raise NotOpen("The bus has closed.")
            if not (self.up.is_set() or await wait_for(self.up, deadline - loop.time())):
                raise Disconnected(self.trouble.reason)
            try:
                return await self.once(call)
            except (Disconnected, Busy):
                if loop.time() >= deadline:
                    raise
            await backoff.wait()

    async def probe(self) -> str | None:
        """Why the connection is not healthy at this moment, if it is not."""
        if not self.up.is_set():
            return self.trouble.reason
        try:
            await self.once(self.transport.check, _CHECK_TIMEOUT)
        except UnibusError as error:
            self.trouble.report(error)
            return self.trouble.reason
        return None

    async def _watch(self) -> None:
        silent = 0
        while True:
            suspect = await wait_for(self._suspect, _CHECK_INTERVAL)
            try:
                if suspect:
                    # A transport may have several connections, and `check` proves only one.
                    await self.once(self.transport.open, _CHECK_TIMEOUT)
                    self._suspect.clear()
                await self.once(self.transport.check, _CHECK_TIMEOUT)
            except _Silent as error:
                # One miss may be this process's own fault, such as a blocked event loop.
                self.trouble.report(error)
                silent += 1
                if silent < _SILENT_CHECKS:
                    continue
                await self._reconnect(error, reset=True)
            except Busy as error:
                self.trouble.report(error)
                self._suspect.clear()
            except UnibusError as error:
                await self._reconnect(error, reset=False)
            else:
                self.trouble.clear()
            silent = 0

    async def _reconnect(self, error: UnibusError, *, reset: bool) -> None:
        self.up.clear()
        self.trouble.report(error)
        backoff = Backoff()
        while True:
            if reset:
                for callback in list(self.on_reset):
                    callback(error)
                await self._close_transport()
            await backoff.wait()
            try:
                await self.once(self.transport.open, _OPEN_TIMEOUT)
                with contextlib.suppress(Busy):
                    await self.once(self.transport.check, _CHECK_TIMEOUT)
                break
            except UnibusError as failure:
                error, reset = failure, isinstance(failure, _Silent)
                self.trouble.report(error)
        self._suspect.clear()
        self.trouble.clear()
        self.up.set()

    async def _close_transport(self) -> None:
        with contextlib.suppress(UnibusError):
            await self.once(self.transport.close, _CLOSE_TIMEOUT)


class _Silent(Disconnected):
    """A call outlasted its deadline."""
