"""Handle each id once: claim it, renew the claim while the handler runs, then complete it."""

import asyncio
import itertools

from unibus._codec import wire
from unibus._engine.conditions import subject_of
from unibus._engine.runtime import Runtime
from unibus._engine.steps.attempt import Attempt, Outcome, Skip, Step, Wait
from unibus._stores.dedup import Dedup, store_at, store_url
from unibus._stores.dedup.store import CALL_TIMEOUT, Change, WatchedStore
from unibus._util.faults import Backoff
from unibus.driver import AccessDenied, ConfigError, GroupSpec, UnibusError, gather_or_cancel

_TWIN_WAIT = 1.0


class Deduplicator:
    """One subscription's use of a dedup store."""

    def __init__(self, runtime: Runtime, dedup: Dedup, group: GroupSpec) -> None:
        store = store_at(store_url(runtime.settings, "Dedup", dedup))
        store.clock = runtime.clock
        self._window = dedup.window
        self._scope = (runtime.settings.namespace, group.topic.name, group.name)
        self._lease = group.lease
        self._claims: dict[Attempt, Change] = {}
        self._tokens = map(f"{wire.new_id()}{{}}".format, itertools.count())
        fault = runtime.conditions.fault(subject_of(group), f"The dedup store {store.url}")
        self.watched = WatchedStore(store, fault)

    def wrap(self, inner: Step) -> Step:
        async def step(attempt: Attempt) -> Outcome:
            entry = wire.identity(*self._scope, attempt.headers.get(wire.SOURCE, ""), attempt.id)
            token = next(self._tokens)
            claim, last = Change(entry, token, self._lease), Change(entry, token, 0)
            try:
                if (holder := await self._persist(claim)) != token:
                    # A twin may yet fail, so this copy can be neither run nor acknowledged.
                    return Skip("duplicate") if holder is None else Wait("twin", _TWIN_WAIT)
                self._claims[attempt] = claim
                try:
                    if (outcome := await inner(attempt)) is None:
                        last = Change(entry, None, self._window)
                finally:
                    del self._claims[attempt]
                await self._persist(last)
            except BaseException:
                # A twin must not repeat work that was done before its delivery was lost. A claim
                # that cannot be released runs out by itself.
                patience = CALL_TIMEOUT if last.token is None else 1.0
                await asyncio.wait([self.watched.write(last)], timeout=patience)
                raise
            return outcome

        return step

    async def start(self) -> None:
        """Raise if the store can never work. If it is merely down, messages wait for it."""
        await self.watched.probe()
        if isinstance(error := self.watched.fault.error, AccessDenied | ConfigError):
            raise error

    async def keep(self) -> None:
        """Renew claims and remove old entries, until cancelled."""
        try:
            await gather_or_cancel([self._renew_claims(), self.watched.keep_sweeping()])
        finally:
            await self.watched.close()

    async def _renew_claims(self) -> None:
        while True:
            await asyncio.sleep(self._lease / 3)
            renewals = [(a, claim, self.watched.write(claim)) for a, claim in self._claims.items()]
            for attempt, claim, answer in renewals:
                # While the store is down no twin can claim either, so the handlers go on.
                lost = (holder := await answer) != claim.token and not isinstance(holder, Exception)
                if lost and self._claims.get(attempt) is claim:
                    attempt.abandon()  # The claim lapsed, and a twin has taken it.

    async def _persist(self, change: Change) -> str | None:
        backoff = None
        while isinstance(holder := await self.watched.write(change), UnibusError):
            await (backoff := backoff or Backoff()).wait()
        return holder
