"""Virtual time, and watching a backend from the port to know what is sent and still owed."""

import asyncio
import dataclasses
import math
import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any, cast

from unibus._engine.conditions import Conditions
from unibus._engine.connection.backend import Backend
from unibus.driver import Clock, Header, Tasks, UnibusError, cancel_and_wait, wait_for
from unibus.driver.model import Delivery, Destination, Envelope, GroupSpec, KeyAside, TopicSpec
from unibus.driver.transport import Receiver, Rewindable, Transport

_VIRTUAL_DUE = "unibus-virtual-due"


class VirtualClock(Clock):
    """Runs with the real clock, and can also jump ahead."""

    def __init__(self) -> None:
        self.skipped = 0.0
        self._sleepers: dict[asyncio.Event, tuple[float, asyncio.AbstractEventLoop]] = {}

    def now(self) -> float:
        return time.time() + self.skipped

    def monotonic(self) -> float:
        return time.monotonic() + self.skipped

    async def sleep(self, seconds: float) -> None:
        await self.sleep_until(self.now() + seconds)

    async def sleep_until(self, when: float) -> None:
        alarm = asyncio.Event()
        self._sleepers[alarm] = when, asyncio.get_running_loop()
        try:
            while (remaining := when - self.now()) > 0:
                alarm.clear()
                await wait_for(alarm, remaining)
        finally:
            del self._sleepers[alarm]

    def next_alarm(self) -> float | None:
        """When the first sleeper is due. It is in the past if that one is about to wake."""
        return min((due for due, _ in list(self._sleepers.values())), default=None)

    def jump_to(self, when: float) -> None:
        self.skipped += max(0.0, when - self.now())
        for alarm, (due, loop) in list(self._sleepers.items()):
            if due <= when:
                loop.call_soon_threadsafe(alarm.set)


class Traffic:
    """A broker's own counts lag and its clock cannot jump, so both are kept here instead."""

    def __init__(self, clock: VirtualClock) -> None:
        self.published: list[tuple[str, Envelope]] = []
        self.topics: set[str] = set()
        self.owed: Counter[tuple[str, str]] = Counter()
        """Copies that are on their way to each running group."""
        self.by_key: Counter[tuple[tuple[str, str], str | None]] = Counter()
        self.aside: dict[tuple[tuple[str, str], str | None], tuple[str, float]] = {}
        """The note of each group's key that has one, and its virtual time."""
        self.early: dict[tuple[str, str], int] = {}
        """How many early messages each group has that is not running yet."""
        self.changes = 0
        """Grows whenever something is sent or acknowledged."""
        self._counting = threading.Lock()
        self.error: UnibusError | None = None
        self._clock = clock
        self.running: set[tuple[str, str]] = set()
        self._parked = Tasks()
        self._alarms: dict[object, asyncio.Task[None]] = {}

    async def send(
        self, transport: Transport, destination: Destination, batch: Sequence[Envelope]
    ) -> Sequence[UnibusError | None]:
        """Send now, or hold what is delayed until the virtual clock says that it is due."""
        if not any(envelope.not_before for envelope in batch):
            return await self._send_now(transport, destination, batch)
        for envelope in batch:
            self._parked.spawn(self._send_when_due(transport, destination, envelope))
        await asyncio.sleep(0)  # So that the clock knows of them before the originals go.
        return [None] * len(batch)

    async def noted(
        self, transport: Transport, group: GroupSpec, key: str | None, note: str, until: float
    ) -> None:
        """Follow a note. The broker waits for ever, and is told when the virtual time has come."""

        async def wake() -> None:
            await self._clock.sleep_until(until)
            try:
                for each in await transport.keys_aside(group):
                    if each.note == note:
                        await transport.amend(group, each, note, 0)
            except UnibusError as error:
                self.error = self.error or error

        self.aside[place := ((group.topic.name, group.name), key)] = note, until
        if alarm := self._alarms.pop(place, None):  # Or `idle` would skip to a time that is void.
            alarm.get_loop().call_soon_threadsafe(alarm.cancel)
        if 0 < until < math.inf:
            self._alarms[place] = self._parked.spawn(wake())
            await asyncio.sleep(0)

    def due(self, group: tuple[str, str]) -> int:
        """What is owed to a group, but for the keys that are aside."""
        aside = [key for key, (_, until) in list(self.aside.items()) if until > self._clock.now()]
        return max(0, self.owed[group] - sum(self.by_key[p] for p in aside if p[0] == group))

    async def _send_now(
        self, transport: Transport, destination: Destination, batch: Sequence[Envelope]
    ) -> Sequence[UnibusError | None]:
        # Counted first, because a delivery can arrive before its confirmation.
        groups = self._recipients(destination)
        self.owe(groups, len(batch))
        stored: list[Envelope] = []
        try:
            results = await transport.send(destination, list(map(_undelayed, batch)))
            stored = [e for e, error in zip(batch, results, strict=True) if error is None]
        finally:
            self.owe(groups, len(stored) - len(batch))
        self.by_key.update((group, envelope.key) for group in groups for envelope in stored)
        if isinstance(destination, TopicSpec):
            self.published += [(destination.name, envelope) for envelope in stored]
        return results

    async def _send_when_due(
        self, transport: Transport, destination: Destination, envelope: Envelope
    ) -> None:
        await self._clock.sleep_until(envelope.not_before or 0)
        try:
            due = dataclasses.replace(envelope, not_before=None)
            (error,) = await self._send_now(transport, destination, [due])
        except UnibusError as failure:
            error = failure
        self.error = self.error or error

    async def close(self) -> None:
        await cancel_and_wait(self._parked)

    def _recipients(self, destination: Destination) -> list[tuple[str, str]]:
        if isinstance(destination, TopicSpec):
            return [group for group in list(self.running) if group[0] == destination.name]
        if isinstance(destination, GroupSpec):
            return list({(destination.topic.name, destination.name)} & self.running)
        return []

    def owe(self, groups: Sequence[tuple[str, str]], change: int) -> None:
        with self._counting:
            self.changes += 1
            for group in groups:
                self.owed[group] = max(0, self.owed[group] + change)


def _undelayed(envelope: Envelope) -> Envelope:
    """Hide a due time from the broker, which might wait for it in real time."""
    headers = _renamed(envelope.headers, Header.NOT_BEFORE, _VIRTUAL_DUE)
    return dataclasses.replace(envelope, headers=headers, to=None)  # Each group is owed it.


def _renamed(headers: dict[str, str], old: str, new: str) -> dict[str, str]:
    return {new if name == old else name: value for name, value in headers.items()}


class _Watched:
    """Stands for a part of the port, and passes on whatever it does not watch."""

    def __init__(self, inner: object) -> None:
        self._watched = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._watched, name)


class WatchedReceiver(_Watched):
    def __init__(self, inner: Receiver, group: GroupSpec, owner: "WatchedTransport") -> None:
        super().__init__(inner)
        self._inner, self._spec, self._transport = inner, group, owner._inner
        self._group, self._traffic = (group.topic.name, group.name), owner._traffic

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        await self._inner.ack(deliveries)
        done = [(self._group, d.headers.get(Header.KEY)) for d in deliveries if not d.lost]
        self._traffic.by_key.subtract(done)
        self._traffic.owe([self._group], -len(done))

    async def set_aside(self, deliveries: Sequence[Delivery], note: str, until: float) -> None:
        await self._inner.set_aside(deliveries, note, until and math.inf)
        key = deliveries[0].headers.get(Header.KEY)
        await self._traffic.noted(self._transport, self._spec, key, note, until)

    async def receive(self, limit: int) -> Sequence[Delivery]:
        deliveries = await self._inner.receive(limit)
        for delivery in deliveries:
            delivery.headers = _renamed(delivery.headers, _VIRTUAL_DUE, Header.NOT_BEFORE)
        return deliveries


class WatchedTransport(_Watched):
    def __init__(self, inner: Transport, traffic: Traffic) -> None:
        super().__init__(inner)
        self._inner, self._traffic = inner, traffic

    async def declare_topic(self, topic: TopicSpec) -> TopicSpec:
        self._traffic.topics.add(topic.name)
        return await self._inner.declare_topic(topic)

    async def hand_over(self, topic: TopicSpec, groups: Sequence[GroupSpec]) -> None:
        count = await self._inner.count_early(topic) or 0
        await self._inner.hand_over(topic, groups)
        self._traffic.early |= {(topic.name, group.name): count for group in groups}
        keys = [envelope.key for name, envelope in self._traffic.published if name == topic.name]
        self._traffic.by_key.update(((topic.name, g.name), key) for g in groups for key in keys)

    async def amend(self, group: GroupSpec, old: KeyAside, note: str, until: float) -> bool:
        if amended := await self._inner.amend(group, old, note, until and math.inf):
            # The broker may have its own spelling of the key.
            for (name, key), (text, _) in list(self._traffic.aside.items()):
                if (name, text) == ((group.topic.name, group.name), old.note):
                    await self._traffic.noted(self._inner, group, key, note, until)
        return amended

    async def send(
        self, destination: Destination, batch: Sequence[Envelope]
    ) -> Sequence[UnibusError | None]:
        return await self._traffic.send(self._inner, destination, batch)

    async def receiver(self, group: GroupSpec, window: int) -> WatchedReceiver:
        opened, name = await self._inner.receiver(group, window), (group.topic.name, group.name)
        self._traffic.running.add(name)
        self._traffic.owe([name], self._traffic.early.pop(name, 0))
        return WatchedReceiver(opened, group, self)

    async def rewind(self, group: GroupSpec, since: float) -> None:
        """Spelled out, since a check for `Rewindable` does not consult `__getattr__`."""
        await cast(Rewindable, self._inner).rewind(group, since)


@dataclasses.dataclass(frozen=True)
class WatchedBackend(Backend):
    traffic: Traffic

    def transport(self, conditions: Conditions | None = None) -> Transport:
        # Only the core lives in virtual time. In the broker, a jump would run leases out.
        real = dataclasses.replace(self.config, clock=Clock())
        inner = Backend(self.adapter, real).transport(conditions)
        return cast(Transport, WatchedTransport(inner, self.traffic))
