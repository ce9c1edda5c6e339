"""Slots: the store's record of which of a slot's messages is the newest.

A message is recorded only after the broker has confirmed it. The other way round, a crash between
the two would have the older message skipped for one that was never sent.
"""

import asyncio
import functools
import random
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple, Self, TypeVar

from unibus._codec import wire
from unibus._engine.conditions import Conditions
from unibus._stores.dedup import store_at, store_url
from unibus._stores.dedup.store import CALL_TIMEOUT, Record, WatchedStore
from unibus._util.faults import Backoff
from unibus.driver import Clock, Envelope, TopicSpec, cancel_and_wait, digest, spawn
from unibus.errors import REFUSED, BrokerError, UnibusError
from unibus.settings import Settings

T = TypeVar("T")
R = TypeVar("R")

_AT_ONCE = 1000


class _Newest(NamedTuple):
    """What a slot's record says. Times and versions are nanoseconds since the epoch."""

    version: int = 0
    row: int = 0
    """The number of the outbox row that it came from."""
    floor: int = 0
    """The version of the latest cancellation, or of the latest message without `max_wait`."""
    burst: int = 0
    """Counts the runs of messages with `max_wait`. Each ends when its newest falls due."""
    due: int = 0
    deadline: int = 0

    @classmethod
    def parse(cls, text: str | None) -> Self:
        return cls(*map(int, text.split(":"))) if text else cls()

    def text(self) -> str:
        # Of a fixed width, since a store compares records as text.
        return ":".join([f"{self.version:020}", *map(str, self[1:])])

    def after(self, headers: dict[str, str]) -> "_Newest":
        """The record once a message has taken the slot. Completes the message's headers."""
        now, row = _number(headers, wire.SLOT_VERSION), _number(headers, wire.OUTBOX_ROW)
        headers.pop(wire.OUTBOX_ROW, None)
        # A publisher whose clock is behind must still replace what came before it. An outbox row
        # is relayed late and may be relayed again, so it is known to follow only an earlier row.
        version = now
        if not row or 0 < self.row < row:
            version = max(now, self.version + random.randint(1, 1000))
        headers[wire.SLOT_VERSION] = str(version)
        if wire.MAX_WAIT not in headers:
            return _Newest(version, row, version, self.burst)
        burst, deadline = self.burst, self.deadline
        if now >= self.due:
            burst, deadline = burst + 1, now + _number(headers, wire.MAX_WAIT)
        asked = wire.parse_time(headers.get(wire.NOT_BEFORE))
        due = min(deadline, int(asked.timestamp() * 1e9)) if asked else now
        if asked and due == deadline:
            headers[wire.NOT_BEFORE] = wire.format_time(due / 1e9 + 1e-6)
        headers[wire.BURST] = str(burst)
        return _Newest(version, row, self.floor, burst, due, deadline)


class Slots:
    """One open bus's use of its store. It connects when it first meets a slot."""

    def __init__(self, settings: Settings, clock: Clock, conditions: Conditions) -> None:
        self._settings, self._clock, self._conditions = settings, clock, conditions
        self._watched: WatchedStore | None = None
        self._sweeper: asyncio.Task[None] | None = None
        self._checks = 0

    async def prepare(
        self, topic: TopicSpec, envelopes: Sequence[Envelope]
    ) -> list[Sequence[Record]]:
        """Before sending: for each envelope, what to `record` once the broker has confirmed it."""
        store, records = self._open().store, list[Sequence[Record]]()
        entries = list({self._entry(topic, e.headers) for e in envelopes if wire.SLOT in e.headers})
        texts = await self._in_parts(store.read, entries)
        newest = dict(zip(entries, (_Newest.parse(t) for part in texts for t in part), strict=True))
        for headers in (envelope.headers for envelope in envelopes):
            if wire.SLOT not in headers:
                records.append(())
                continue
            entry, due = self._entry(topic, headers), wire.parse_time(headers.get(wire.NOT_BEFORE))
            taken = newest[entry].after(headers)
            newest[entry] = max(newest[entry], taken)
            keep = topic.retention + max(0.0, due.timestamp() - self._clock.now() if due else 0.0)
            records.append([Record(e, taken.text(), keep) for e in self._entries(topic, headers)])
        return records

    async def record(self, records: Sequence[Record]) -> None:
        await self._in_parts(self._open().store.advance, records)

    async def cancel(self, topic: TopicSpec, cancellations: Sequence[Envelope]) -> None:
        """A cancellation takes its slot as a message would, and is never sent."""
        prepared = await self.prepare(topic, cancellations)
        await self.record([record for records in prepared for record in records])

    async def is_superseded(self, topic: TopicSpec, headers: Mapping[str, str]) -> bool:
        """Whether a message has been replaced or cancelled. Tries once."""
        watched, entries = self._open(), self._entries(topic, headers)
        # Waiting for a silent store would take up all the room of messages that have no slot.
        if watched.fault.error and self._checks:
            raise BrokerError(watched.fault.reason)
        self._checks += 1
        try:
            texts = await watched.call(lambda: watched.store.read(entries))
        finally:
            self._checks -= 1
        records = list(map(_Newest.parse, texts))
        return _number(headers, wire.SLOT_VERSION) < max(records[0].floor, records[-1].version)

    async def prolong(self, topic: TopicSpec, headers: Mapping[str, str], delay: float) -> None:
        """Have a slot's record outlast a further wait of its message. Tries once."""
        watched, keep = self._open(), delay + topic.retention
        records = [Record(entry, "", keep) for entry in self._entries(topic, headers)]
        if not watched.fault.error:
            await watched.call(lambda: watched.store.advance(records))

    async def probe(self) -> None:
        if self._watched is not None:
            await self._watched.probe()

    async def close(self) -> None:
        await cancel_and_wait([self._sweeper])
        if self._watched is not None:
            await self._watched.close()

    def _open(self) -> WatchedStore:
        if self._watched is None:
            store = store_at(store_url(self._settings, "A slot"))
            store.clock = self._clock
            fault = self._conditions.fault("store", f"The store {store.url}")
            self._watched = WatchedStore(store, fault)
            self._sweeper = spawn(self._watched.keep_sweeping())
        return self._watched

    def _entry(self, topic: TopicSpec, headers: Mapping[str, str], burst: str = "") -> str:
        scope = self._settings.namespace, topic.name
        return digest("/slot", *scope, burst, headers[wire.SLOT], length=64)

    def _entries(self, topic: TopicSpec, headers: Mapping[str, str]) -> list[str]:
        """A burst has its own record, or behind any backlog the next would always replace it."""
        bursts = ["", headers[wire.BURST]] if wire.BURST in headers else [""]
        return [self._entry(topic, headers, burst) for burst in bursts]

    async def _in_parts(
        self, method: Callable[[Sequence[T]], Awaitable[R]], items: Sequence[T]
    ) -> list[R]:
        """Call the store for a publisher, who rides out an outage up to `publish_timeout`."""
        loop, watched, answers = asyncio.get_running_loop(), self._open(), list[R]()
        deadline, backoff = loop.time() + self._settings.publish_timeout, Backoff()
        while part := items[len(answers) * _AT_ONCE : (len(answers) + 1) * _AT_ONCE]:
            try:
                timeout = min(CALL_TIMEOUT, self._settings.publish_timeout)
                answers.append(await watched.call(functools.partial(method, part), timeout))
                deadline = loop.time() + self._settings.publish_timeout
            except UnibusError as error:
                if isinstance(error, REFUSED):
                    raise
                if loop.time() >= deadline:
                    raise BrokerError(watched.fault.reason) from None
                await backoff.wait()
        return answers


def _number(headers: Mapping[str, str], name: str) -> int:
    """Zero for whatever else another producer may have written."""
    text = headers.get(name, "")
    return int(text) if text.isdecimal() and len(text) <= 20 else 0
