"""Taking turns at a group's dead letters, on brokers where one pass hides them from another.

A process that wants a turn writes a claim into the shared state, and has the turn if it then sees
no other claim. Otherwise it withdraws, and tries again. A claim lapses soon after its process dies.
Where the state cannot be used, the pass goes ahead without one.
"""

from __future__ import annotations

import asyncio
import contextlib
import random
import time
import weakref
from collections.abc import AsyncIterator, Mapping

from pydantic import BaseModel, ValidationError

from unibus._admin.application import Group
from unibus._codec import wire
from unibus._engine.runtime import Runtime
from unibus._engine.state.entries import Snapshot
from unibus._engine.state.store import Changes
from unibus._util.logs import log
from unibus.bus import Bus, engine_of
from unibus.driver import SharedState, cancel_and_wait, spawn, uninterrupted
from unibus.errors import UnibusError, Unsupported

_PREFIX = f"{SharedState.HEARTBEAT}reader-"
_LIFE = 45.0
_RENEW = 15.0
_TELL_AFTER = 5.0
_RELEASE_TIMEOUT = 10.0

_ended: weakref.WeakKeyDictionary[Bus, dict[Group, float]] = weakref.WeakKeyDictionary()
"""When each bus's latest pass over a group ended, by `time.monotonic`. Infinite during one."""


class _Claim(BaseModel):
    topic: str
    group: str
    until: float


@contextlib.asynccontextmanager
async def turn(
    bus: Bus, topic: str, group: str, *, in_passing: bool = False
) -> AsyncIterator[None]:
    """Wait until no other command or console reads these dead letters, and keep them waiting.

    `in_passing` is for a look at many groups: one that seems to have none then costs no claim.
    """
    runtime = engine_of(bus).runtime()
    if not runtime.connection.capabilities.browsing_hides:
        yield
        return
    claimant, renewing = _Claimant(runtime, (topic, group)), None
    try:
        with contextlib.suppress(Unsupported):
            if await claimant.acquire(in_passing):
                renewing = spawn(claimant.renew())
        _ended.setdefault(bus, {})[topic, group] = float("inf")
        yield
    finally:
        _ended.setdefault(bus, {})[topic, group] = time.monotonic()
        await uninterrupted(claimant.release(renewing))


def being_read(bus: Bus, since: float) -> set[Group]:
    """The groups whose count of dead letters, if it was taken after `since`, may be too low."""
    claims = _claims(engine_of(bus).runtime().state.snapshot.entries).values()
    own = {name for name, ended in _ended.get(bus, {}).items() if ended >= since}
    return own | {(claim.topic, claim.group) for claim in claims if claim.until > time.time()}


class _Claimant:
    def __init__(self, runtime: Runtime, name: Group) -> None:
        self._runtime, self._name = runtime, name
        self._key = _PREFIX + wire.new_id()
        self._written = False

    async def acquire(self, in_passing: bool) -> bool:
        """Wait for the turn, and say whether there is a claim to renew."""
        began, told = time.monotonic(), False
        while (snapshot := await self._exchange({})).declared:
            if not self._has_rival(snapshot.entries):
                if in_passing and await self._is_empty():
                    return False
                if not self._has_rival(await self._claim()):
                    return True
                await self._withdraw()
            waited = time.monotonic() - began
            if waited > _TELL_AFTER and not told:
                told = True
                log.warning("Waiting for another reader of the dead letters of %s/%s.", *self._name)
            await asyncio.sleep(random.uniform(0.5, 1) * min(5, 0.2 + waited / 4))
        return False

    async def renew(self) -> None:
        while True:
            await asyncio.sleep(_RENEW)
            with contextlib.suppress(UnibusError):
                await self._claim()

    async def release(self, renewing: asyncio.Task[None] | None) -> None:
        await cancel_and_wait([renewing])
        if self._written:
            with contextlib.suppress(UnibusError, TimeoutError):  # The claim lapses as well.
                async with asyncio.timeout(_RELEASE_TIMEOUT):
                    await self._withdraw()

    async def _is_empty(self) -> bool:
        return not (await self._runtime.stats(await self._runtime.group(*self._name))).dead

    async def _exchange(self, changes: Changes) -> Snapshot:
        state = self._runtime.state
        return await self._runtime.connection.call(lambda: state.exchange(lambda: changes))

    async def _claim(self) -> Mapping[str, str]:
        now, self._written = time.time(), True
        claim = _Claim(topic=self._name[0], group=self._name[1], until=round(now + _LIFE))
        known = _claims(self._runtime.state.snapshot.entries)
        lapsed = [key for key, other in known.items() if other.until < now]
        changes = {**dict.fromkeys(lapsed), self._key: claim.model_dump_json()}
        return (await self._exchange(changes)).entries

    async def _withdraw(self) -> None:
        await self._exchange({self._key: None})
        self._written = False

    def _has_rival(self, entries: Mapping[str, str]) -> bool:
        return any(
            key != self._key and (c.topic, c.group) == self._name and c.until > time.time()
            for key, c in _claims(entries).items()
        )


def _claims(entries: Mapping[str, str]) -> dict[str, _Claim]:
    found = {}
    for key, text in entries.items():
        if key.startswith(_PREFIX):
            with contextlib.suppress(ValidationError):
                found[key] = _Claim.model_validate_json(text)
    return found
