"""Calling a store with a deadline, and keeping its fault up to date."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

from unibus._stores.dedup.store import Store
from unibus._util.faults import Fault
from unibus._util.text import describe_error
from unibus.errors import UnibusError

T = TypeVar("T")

CALL_TIMEOUT = 5.0
_SWEEP_INTERVAL = 60.0


class WatchedStore:
    def __init__(self, store: Store, fault: Fault) -> None:
        self.store = store
        self.fault = fault

    async def call(self, call: Callable[[], Awaitable[T]], timeout: float = CALL_TIMEOUT) -> T:
        """Try once. Raises only `UnibusError`."""
        try:
            async with asyncio.timeout(timeout):
                result = await call()
        except Exception as error:
            if isinstance(error, UnibusError):
                failure = error
            elif isinstance(error, TimeoutError):
                failure = UnibusError(f"No answer within {timeout:g} s.")
            else:
                failure = UnibusError(describe_error(error))
            self.fault.report(failure)
            raise failure from None
        self.fault.clear()
        return result

    async def probe(self) -> None:
        """Bring `fault` up to date."""
        with contextlib.suppress(UnibusError):
            await self.call(self.store.check)

    async def keep_sweeping(self) -> None:
        """Remove old entries, until cancelled."""
        while True:
            with contextlib.suppress(UnibusError):
                await self.call(self.store.sweep, _SWEEP_INTERVAL)
            await asyncio.sleep(_SWEEP_INTERVAL)

    async def close(self) -> None:
        self.fault.drop()
        await self.store.close()
