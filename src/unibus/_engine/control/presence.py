"""A running bus's part in the shared state: saying that it lives, and hearing what to do."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import importlib.metadata
import math
import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence

from unibus._codec import wire
from unibus._engine.consume.subscriber import Subscriber
from unibus._engine.services import Services
from unibus._engine.state.entries import GROUP, WORKER, Worker
from unibus._engine.state.store import Changes, needs_state
from unibus._util.logs import log
from unibus.driver import cancel_and_wait, spawn, wait_for
from unibus.errors import UnibusError, Unsupported

_HEARTBEAT = 5.0
_MISSED_BEATS = 4
_FIRST_READ_PATIENCE = 5.0
_ANSWER_PATIENCE = 4.0
_GOODBYE_TIMEOUT = 1.5
# Brokers log every refusal, so an account without the rights asks rarely.
_WHEN_LACKING = 60.0
_TROUBLE_AFTER = 30.0
_MAX_TEXT = 500


class Presence:
    """One task for all of a bus's durable subscriptions. Its failures stop nothing.

    While the state cannot be read, what was read last stands.
    """

    def __init__(self, services: Services, subscribers: Callable[[], Sequence[Subscriber]]) -> None:
        self._services = services
        self._store = store = services.state
        self._all = subscribers
        self._key = WORKER + wire.new_id()
        self._interval = store.port.interval if store.port else math.inf
        self._write_interval = store.port.write_interval if store.port else math.inf
        self._heartbeat = max(_HEARTBEAT, self._write_interval)
        self._said: Worker | None = None
        self._said_at = self._write_after = -math.inf
        self._tried = asyncio.Event()
        self._news = asyncio.Event()
        self._heard = asyncio.Event()
        self._lacking: Unsupported | None = None
        self._task: asyncio.Task[None] | None = None

    @property
    def _subscribers(self) -> list[Subscriber]:
        return _durable(self._all())

    def begin(self, started: Sequence[Subscriber]) -> None:
        """Call it before these subscribers start, and `announce` afterwards."""
        if not (started := _durable(started)):
            return
        if self._store.port is None:
            self._lacking = self._store.no_port()
            self._refuse_rates(started)
            return
        self._store.on_read = self._apply
        if fresh := time.monotonic() - self._store.read_at < self._interval:
            self._apply()
        for subscriber in started:
            if not fresh or subscriber.controls.depends_on_others:
                subscriber.controls.hold()
        self._write_after, self._tried, self._lacking = -math.inf, asyncio.Event(), None
        self._news.set()
        self._task = self._task or spawn(self._keep())

    async def announce(self, started: Sequence[Subscriber]) -> None:
        """Return once the state has been tried, and other workers know of a new filter.

        Neither is waited for long. Raises `Unsupported` for a rate that cannot be shared.
        """
        if self._store.port is None or not (started := _durable(started)):
            return
        await wait_for(self._tried, _FIRST_READ_PATIENCE)
        self._refuse_rates(started)
        for subscriber in started:
            subscriber.controls.release()
        # By then a live worker has read the state, whether or not it has said so.
        deadline = time.monotonic() + self._interval + _ANSWER_PATIENCE
        while any(s.controls.awaited for s in started) and time.monotonic() < deadline:
            self._heard.clear()
            await wait_for(self._heard, deadline - time.monotonic())

    def _refuse_rates(self, started: Sequence[Subscriber]) -> None:
        for subscriber in started:
            if self._lacking and subscriber.subscription.rate is not None:
                raise needs_state(f"The rate of {subscriber.subscription.label}", self._lacking)

    async def refresh(self) -> None:
        """Hear of changes now, and not at the next exchange."""
        if self._task is not None and self._store.snapshot.declared:
            with contextlib.suppress(UnibusError):
                await self._store.exchange()

    async def leave(self) -> None:
        """Call it when subscribers have stopped. With the last of them, this worker is gone."""
        if self._task is None or self._subscribers:
            return
        task, said, self._task, self._said = self._task, self._said, None, None
        await cancel_and_wait([task])
        self._services.warnings.hide("connection", "state")
        if said and self._store.snapshot.declared and self._services.connection.up.is_set():
            with contextlib.suppress(UnibusError, TimeoutError):  # The entry expires as well.
                async with asyncio.timeout(_GOODBYE_TIMEOUT):
                    await self._store.exchange(lambda: {self._key: None})

    def _apply(self) -> None:
        # A broker that is starting may deny that the state exists, which must not end a pause.
        if not self._store.snapshot.declared:
            return
        for subscriber in self._subscribers:
            subscriber.controls.apply(self._store.snapshot, self._key)
        self._heard.set()

    async def _keep(self) -> None:
        while True:
            await self._services.connection.up.wait()
            began, wait, tried = time.monotonic(), self._interval, self._tried
            self._news.clear()
            try:
                await self._store.exchange(functools.partial(self._changes, began))
            except UnibusError as error:
                if isinstance(error, Unsupported):
                    self._lacking, wait = error, _WHEN_LACKING
                self._report(error)
                if self._said_at >= began:
                    # Reading may work where writing does not, and a pause needs no more.
                    self._said_at = -math.inf
                    self._write_after = time.monotonic() + max(wait, self._heartbeat)
                    if not tried.is_set():
                        continue
                    wait = self._interval
            else:
                self._services.warnings.hide("connection", "state")
            tried.set()
            for subscriber in self._subscribers if tried is self._tried else ():
                if not (self._lacking and subscriber.subscription.rate):
                    subscriber.controls.release()
            await wait_for(self._news, wait)

    def _report(self, error: UnibusError) -> None:
        store = self._store
        log.debug("Cannot use the shared state. %s", error)
        expected = store.snapshot.declared or any(s.subscription.rate for s in self._subscribers)
        if expected and time.monotonic() - store.read_at > _TROUBLE_AFTER and not self._lacking:
            text = f"Cannot read the shared state, so no pause or share of a rate changes. {error}"
            self._services.warnings.show("connection", "state", text)

    def _changes(self, now: float) -> Changes:
        """Nothing, unless there is news or a heartbeat is due."""
        snapshot, subscribers = self._store.snapshot, self._subscribers
        if now < self._write_after or not subscribers:
            return {}
        joined = [s.subscription.label for s in subscribers if any(k.session for k in s.keepers)]
        unlisted = {GROUP + n: "{}" for n in joined if GROUP + n not in snapshot.entries}
        own = self._describe(subscribers)
        due = now - self._said_at >= self._heartbeat or self._key not in snapshot.entries
        if not (due or unlisted or own != self._said):
            return {}
        self._said, self._said_at = own, time.monotonic()
        self._write_after = now + self._write_interval
        life = self._heartbeat * _MISSED_BEATS
        entry = own.model_copy(update={"until": round(time.time() + life, 1)})
        dead = [
            key for key, worker in snapshot.workers.items() if worker.until < time.time() - life
        ]
        return {
            **dict.fromkeys(dead),
            **(unlisted if self._store.read_at > -math.inf else {}),
            self._key: entry.model_dump_json(exclude_defaults=True),
        }

    def _describe(self, subscribers: Sequence[Subscriber]) -> Worker:
        # Only what is known already: asking would cost requests, and could hang.
        reasons = {s.subscription.label: s.known_problem() for s in subscribers}
        reasons["connection"] = self._services.connection.fault.reason
        return Worker(
            host=socket.gethostname(),
            pid=os.getpid(),
            version=_version(),
            roles={s.subscription.label: s.controls.role() for s in subscribers},
            reasons=_clipped(reasons),
            warnings=_clipped(self._services.warnings.current()),
        )


def _durable(subscribers: Sequence[Subscriber]) -> list[Subscriber]:
    return [subscriber for subscriber in subscribers if not subscriber.group.temporary]


def _clipped(texts: Mapping[str, str | None]) -> dict[str, str]:
    return {
        subject: text[:_MAX_TEXT].encode(errors="backslashreplace").decode()
        for subject, text in texts.items()
        if text
    }


@functools.cache
def _version() -> str:
    try:
        return importlib.metadata.version("unibus")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"
