"""Handle each id once: claim it, renew the claim while the handler runs, then complete it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TypeVar

from unibus._codec import wire
from unibus._engine.conditions import subject_of
from unibus._engine.runtime import Runtime
from unibus._engine.steps.attempt import Attempt, Outcome, Skip, Step, Wait
from unibus._stores.dedup import Dedup, store_at, store_url
from unibus._stores.dedup.store import Claim
from unibus._stores.dedup.watched import WatchedStore
from unibus._util.faults import Backoff
from unibus.driver import GroupSpec
from unibus.errors import AccessDenied, ConfigError, UnibusError

T = TypeVar("T")

_TWIN_WAIT = 1.0


class Deduplicator:
    """One subscription's use of a dedup store."""

    def __init__(self, runtime: Runtime, dedup: Dedup, group: GroupSpec) -> None:
        self._store = store = store_at(store_url(runtime.settings, "Dedup", dedup))
        store.clock = runtime.clock
        self._window = dedup.window
        self._scope = (runtime.settings.namespace, group.topic.name, group.name)
        self._lease = group.lease
        self._claims: dict[Attempt, tuple[str, str]] = {}
        fault = runtime.conditions.fault(subject_of(group), f"The dedup store {store.url}")
        self.watched = WatchedStore(store, fault)

    def wrap(self, inner: Step) -> Step:
        async def step(attempt: Attempt) -> Outcome:
            entry = wire.identity(*self._scope, attempt.headers.get(wire.SOURCE, ""), attempt.id)
            token = wire.new_id()
            store, handled = self._store, False
            try:
                claim = await self._persist(lambda: store.claim(entry, token, self._lease))
                if claim is Claim.COMPLETED:
                    return Skip("duplicate")
                if claim is Claim.HELD:
                    # The twin may yet fail, so this copy can be neither run nor acknowledged.
                    return Wait("twin", _TWIN_WAIT)
                self._claims[attempt] = entry, token
                try:
                    handled = (outcome := await inner(attempt)) is None
                finally:
                    del self._claims[attempt]
                if handled:
                    await self._persist(lambda: store.complete(entry, self._window))
                else:
                    await self._persist(lambda: store.release(entry, token))
            except BaseException:
                # If this fails, the claim runs out by itself.
                with contextlib.suppress(UnibusError):
                    if handled:
                        # The delivery was lost after the work was done. A twin must not repeat it.
                        await self.watched.call(lambda: store.complete(entry, self._window))
                    else:
                        await self.watched.call(lambda: store.release(entry, token), 1.0)
                raise
            return outcome

        return step

    async def start(self) -> None:
        """Raise if the store can never work. If it is merely down, messages wait for it."""
        try:
            await self.watched.call(self._store.check)
        except (AccessDenied, ConfigError):
            raise
        except UnibusError:
            pass

    async def keep(self) -> None:
        """Renew claims and remove old entries, until cancelled."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._renew_claims())
                await self.watched.keep_sweeping()
        finally:
            await self.watched.close()

    async def _renew_claims(self) -> None:
        while True:
            await asyncio.sleep(self._lease / 3)
            # While the store is down no twin can claim either, so the handlers go on.
            if self._claims:
                with contextlib.suppress(UnibusError):
                    await self.watched.call(self._renew)

    async def _renew(self) -> None:
        claims = dict(self._claims)
        held = await self._store.renew(list(claims.values()), self._lease)
        for (attempt, claim), kept in zip(claims.items(), held, strict=True):
            if kept or self._claims.get(attempt) is not claim:
                continue
            # The claim lapsed. Take it again, or stop the handler if a twin has it.
            answer = await self._store.claim(*claim, self._lease)
            if answer is not Claim.GRANTED and self._claims.get(attempt) is claim:
                attempt.abandon()

    async def _persist(self, call: Callable[[], Awaitable[T]]) -> T:
        backoff = Backoff()
        while True:
            try:
                return await self.watched.call(call)
            except UnibusError:
                await backoff.wait()
