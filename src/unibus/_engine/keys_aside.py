"""A group's keys that are set aside, as an operator sees and changes them."""

import asyncio
import dataclasses
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from unibus._codec import wire
from unibus._engine.connection.connection import Connection
from unibus._engine.keys.notes import DROPPED, REDRIVEN, Note, order
from unibus._engine.runtime import Runtime
from unibus._util.faults import Backoff
from unibus.driver import Delivery, Envelope, GroupSpec, KeyAside, gather_or_cancel
from unibus.errors import Busy

_PATIENCE = 60.0


class Found(NamedTuple):
    broker: Connection
    partition: int | None
    """None unless it is in a journal."""
    aside: KeyAside
    note: Note


class KeysAside:
    def __init__(self, runtime: Runtime, group: GroupSpec) -> None:
        self._runtime, self._group = runtime, group
        self._holding: dict[str, Found] = {}
        """By the entry id of the dead letter that holds each."""
        self._listing = asyncio.Lock()
        self._listed_at = 0.0

    async def all(self) -> list[Found]:
        lists = await gather_or_cancel(map(self._on, self._runtime.connection.brokers))
        return [found for each in lists for found in each]

    async def _on(self, broker: Connection) -> list[Found]:
        keys = await broker.call(lambda: broker.keys_aside(self._group))
        return [Found(broker, partition, key, Note.parse(key.note)) for partition, key in keys]

    async def decide(self, found: Found, decision: Callable[[Note], Note]) -> bool:
        """Give a key another note, which is due at once. False if it has gone on meanwhile."""
        broker, group, token = found.broker, self._group, found.note.token
        transport, backoff, deadline = broker.transport, Backoff(), time.monotonic() + _PATIENCE

        async def attempt() -> bool:
            note = dataclasses.replace(decision(found.note), due=0.0)
            if found.partition is None:
                return await transport.amend(group, found.aside, note.text(), 0.0)
            envelope = order(found.partition, found.aside.key, token, note)
            for error in filter(None, await transport.send(group, [envelope])):
                raise error
            return True

        while not await broker.call(attempt):
            if time.monotonic() > deadline:
                raise Busy(f"A worker has the first message of the key {found.aside.key[:100]!r}.")
            await backoff.wait()
            same = [f for f in await self._on(broker) if f.note.token == token]
            if not same:
                return False
            found = same[0]
        return True

    async def release(self, entry: Delivery, copy: Envelope | None) -> bool:
        """Have a dead letter's copy run in its place, or with None let its key go on.

        False if it holds no key. Otherwise its message is still there, and needs only a new body.
        """
        if wire.HOLDS not in entry.headers:
            return False
        token, began = entry.headers.get(wire.ENTRY, ""), time.monotonic()
        async with self._listing:
            if token not in self._holding and self._listed_at < began:
                self._listed_at = time.monotonic()
                self._holding = {f.note.token: f for f in await self.all() if f.note.holds}

        def decision(note: Note) -> Note:
            if copy is None:
                return dropped(note)
            if copy.body is entry.body and copy.headers.get(wire.BLOB) == entry.headers.get(
                wire.BLOB
            ):
                return redriven(note, copy.headers[wire.REDRIVE])
            return Note(REDRIVEN, note.since, 0.0, copy.headers, body=copy.body)

        if (found := self._holding.pop(token, None)) and await self.decide(found, decision):
            return True
        # A worker that died can have stored it twice, and a redrive can have been cut short. Its
        # message has then had its turn, and running it again would leave its key in an old state.
        return not self._may_be_last_copy(entry)

    def _may_be_last_copy(self, entry: Delivery) -> bool:
        """Whether its message can have gone with another broker, or by a ceiling on retention."""
        ceiling = self._runtime.connection.capabilities.max_retention or math.inf
        sent = wire.parse_time(entry.headers.get(wire.TIME))
        age = self._runtime.clock.now() - (sent.timestamp() if sent else 0)
        expired = ceiling < wire.MAX_DELAY and age > self._group.topic.retention / 2
        return expired or entry.headers[wire.HOLDS] == wire.MOVED


def dropped(note: Note) -> Note:
    return Note(DROPPED, note.since, 0.0, wire.for_copy(note.headers))


def redriven(note: Note, run: str) -> Note:
    return Note(REDRIVEN, note.since, 0.0, wire.for_redrive(note.headers, run), body=note.body)
