"""The lock on a group's dead letters, for a redrive, and where one pass hides them from another.

The shared state has no compare-and-set. So a reader writes an entry of its own, and has the lock if
it then sees no other. Otherwise it withdraws, and tries again. An entry lapses soon after its
process dies.
"""

import asyncio
import contextlib
import random
import time
from collections.abc import AsyncIterator

from pydantic import BaseModel, ValidationError

from unibus._codec import wire
from unibus._engine.connection.connection import Connection
from unibus._engine.state.store import Changes, StateStore
from unibus._util.logs import log
from unibus.driver import SharedState, cancel_and_wait, spawn, uninterrupted
from unibus.errors import UnibusError, Unsupported

_PREFIX = f"{SharedState.HEARTBEAT}reader-"
_LIFE = 45.0
_TELL_AFTER = 5.0
_RELEASE_TIMEOUT = 10.0


class _Entry(BaseModel):
    topic: str
    group: str
    until: float


class Lock:
    """For one pass over a group, or with no group for the replacement of a topic."""

    def __init__(self, connection: Connection, state: StateStore, name: tuple[str, str]) -> None:
        self._connection, self._state, self._name = connection, state, name
        self._key = _PREFIX + wire.new_id()
        self._written = False

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        renewing = None
        try:
            # An account that may not use the shared state must still reach its dead letters.
            with contextlib.suppress(Unsupported):
                await self._acquire()
                renewing = spawn(self._renew())
            yield
        finally:
            await uninterrupted(self._release(renewing))

    async def _acquire(self) -> None:
        began, told = time.monotonic(), False
        while True:
            if not self._has_rival():
                await self._write()
                if not self._has_rival():
                    return
                await self._withdraw()
            waited = time.monotonic() - began
            if waited > _TELL_AFTER and not told:
                told = True
                log.warning("Waiting for another reader of the dead letters of %s/%s.", *self._name)
            await asyncio.sleep(random.uniform(0.5, 1) * min(5, 0.2 + waited / 4))
            await self._exchange({})

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(_LIFE / 3)
            with contextlib.suppress(UnibusError):
                await self._write()

    async def _release(self, renewing: asyncio.Task[None] | None) -> None:
        await cancel_and_wait([renewing])
        if self._written:
            with contextlib.suppress(UnibusError, TimeoutError):  # The entry lapses as well.
                async with asyncio.timeout(_RELEASE_TIMEOUT):
                    await self._withdraw()

    async def _exchange(self, changes: Changes) -> None:
        await self._connection.call(lambda: self._state.exchange(lambda: changes))

    async def _write(self) -> None:
        now, self._written = time.time(), True
        own = _Entry(topic=self._name[0], group=self._name[1], until=round(now + _LIFE))
        lapsed = [key for key, other in _entries(self._state).items() if other.until < now]
        await self._exchange({**dict.fromkeys(lapsed), self._key: own.model_dump_json()})

    async def _withdraw(self) -> None:
        await self._exchange({self._key: None})
        self._written = False

    def _has_rival(self) -> bool:
        return self._name in locked(self._state, ignoring=self._key)


def locked(state: StateStore, ignoring: str = "") -> set[tuple[str, str]]:
    """The groups whose dead letters somebody had locked when the state was last read."""
    others = (entry for key, entry in _entries(state).items() if key != ignoring)
    return {(entry.topic, entry.group) for entry in others if entry.until > time.time()}


def _entries(state: StateStore) -> dict[str, _Entry]:
    found = {}
    for key, text in state.whole.entries.items():
        if key.startswith(_PREFIX):
            with contextlib.suppress(ValidationError):
                found[key] = _Entry.model_validate_json(text)
    return found
