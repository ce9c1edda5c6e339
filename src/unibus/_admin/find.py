"""Looking a message up by its key or its id, in dead letters and in topics' histories."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime

from unibus._admin.groups import directory
from unibus._api.dead_letter import DeadLetter
from unibus._api.message import Message, received
from unibus._codec import wire
from unibus._engine.connection.connection import Connection
from unibus._engine.multi.transport import MultiTransport
from unibus.bus import Bus, engine_of
from unibus.driver import Delivery, GroupSpec, gather_or_cancel, uninterrupted
from unibus.errors import ConfigError, UnibusError, Unsupported

_AT_ONCE = 8
_WINDOW = 500
# No broker marks the end of its history, so it has ended when nothing old comes for this long.
_QUIET = 2.0


@dataclass(frozen=True)
class FoundPublished:
    message: Message[bytes]
    """Its `time` and `partition` are its place in the topic."""
    partition: int | None
    broker: str | None
    """On a bus with several brokers, the one that has it."""


@dataclass
class Place:
    """A group's dead letters or, without a group, a topic's history."""

    topic: str
    group: str | None
    broker: str | None = None
    read: int = 0
    oldest: datetime | None = None
    """In a history, when the oldest message that was read had been published."""
    problem: str | None = None
    """Why it was not searched, or not to its end."""

    @property
    def label(self) -> str:
        if self.group is not None:
            return f"the dead letters of {self.topic}/{self.group}"
        return f"the history of {self.topic}{f' on {self.broker}' if self.broker else ''}"


@dataclass
class Findings:
    dead: list[DeadLetter] = field(default_factory=list)
    published: list[FoundPublished] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    """Everywhere that it looked or could not look."""


async def scope(
    bus: Bus, topic: str | None, group: str | None, known: Iterable[tuple[str, str]] = ()
) -> tuple[list[tuple[str, str]], list[str]]:
    """The groups and the topics to search: one group, one topic, or the whole namespace.

    `known` are groups from an application's code, which serve where the broker cannot list any.
    """
    if topic is not None and group is not None:
        await bus.stats(topic, group)
        return [(topic, group)], [topic]
    if topic is not None:
        await engine_of(bus).runtime().topic(topic)
    groups = set(known)
    try:
        listed = await directory(bus)
    except Unsupported:
        if not groups:
            raise
        listed = {}
    groups |= {(info.topic, info.group) for infos in listed.values() for info in infos}
    return [g for g in groups if topic in (None, g[0])], [topic] if topic else list(listed)


async def find(
    bus: Bus,
    groups: Iterable[tuple[str, str]],
    *,
    key: str | None = None,
    id: str | None = None,
    topics: Iterable[str] = (),
    history: bool = True,
    since: float = 0.0,
    limit: int = 100,
    timeout: float = 20.0,
) -> Findings:
    """Search some groups' dead letters, and the histories of their topics and of `topics`.

    With both a key and an id, a message must have both. A mended message is also found by the id
    that it had before. `since` is where histories begin, in seconds since the epoch, and `limit`
    bounds what is kept from each place. It consumes nothing. A place that fails, or that
    `timeout` cuts short, has a `problem`.
    """
    if not (key or id) or "" in (key, id):
        raise ConfigError("Give a key or an id to look for, and no empty one.")
    search, groups = _Search(bus, key, id, limit, timeout), sorted(set(groups))
    work = [search.bounded(Place(topic, group), search.dead_letters) for topic, group in groups]
    connection = engine_of(bus).runtime().connection
    brokers: dict[str | None, Connection] = {None: connection}
    if isinstance(connection.transport, MultiTransport):
        brokers = {member.label: member for member in connection.transport.members}
    for topic in sorted({*topics, *(topic for topic, _ in groups)}) if history else ():
        for label, broker in brokers.items():
            read = functools.partial(search.history, broker, since)
            work.append(search.bounded(Place(topic, None, label), read))
    await gather_or_cancel(work)
    found = search.found
    found.dead.sort(key=lambda entry: entry.failed_at)
    found.published.sort(key=lambda each: each.message.time.timestamp() if each.message.time else 0)
    return found


class _Search:
    def __init__(
        self, bus: Bus, key: str | None, id: str | None, limit: int, timeout: float
    ) -> None:
        self.found = Findings()
        self._bus, self._runtime = bus, engine_of(bus).runtime()
        self._key, self._id, self._limit, self._timeout = key, id, limit, timeout
        self._deadline = self._runtime.loop.time() + timeout
        self._began = self._runtime.clock.now()
        self._few_at_once = asyncio.Semaphore(_AT_ONCE)

    async def bounded(self, place: Place, search: Callable[[Place], Awaitable[None]]) -> None:
        self.found.places.append(place)
        try:
            async with asyncio.timeout_at(self._deadline), self._few_at_once:
                await search(place)
        except TimeoutError:
            place.problem = f"The {self._timeout:g} s ran out after {place.read:,} of its messages."
        except UnibusError as error:
            place.problem = str(error)

    async def dead_letters(self, place: Place) -> None:
        assert place.group is not None

        # Noted as they come, so that what was found outlasts the deadline.
        def note(entry: DeadLetter) -> bool:
            place.read += 1
            if wanted := self._wants(entry.key, entry.id, entry.edited_from):
                self.found.dead.append(entry)
            return wanted

        letters = self._bus.dead_letters(place.topic, place.group)
        entries = await letters.list(self._limit, where=note)
        if len(entries) == self._limit:
            place.problem = f"It stopped at {self._limit} matches."

    async def history(self, broker: Connection, since: float, place: Place) -> None:
        if not broker.capabilities.replay:
            raise Unsupported(f"{broker.backend.adapter.name} keeps no history.")
        broker.require("A search asks for the topic's history", lambda has: has.replay)
        topic = await self._runtime.topology.existing(place.topic)
        group = GroupSpec(topic, f"tmp-{wire.new_id()}", temporary=True, start=since)
        receiver = await broker.once(lambda: broker.transport.receiver(group, _WINDOW))
        matches, size = 0, broker.capabilities.max_batch
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_QUIET) as quiet:
                    while matches < self._limit:
                        page = await broker.once(lambda: receiver.receive(_WINDOW), None)
                        until, read = quiet.when(), place.read
                        quiet.reschedule(None)
                        for delivery in page:
                            matches += matches < self._limit and self._note(place, delivery)
                        for start in range(0, len(page), size):
                            await broker.once(
                                functools.partial(receiver.ack, page[start : start + size])
                            )
                        later = self._runtime.loop.time() + _QUIET
                        quiet.reschedule(later if place.read > read else until)
                        await asyncio.sleep(0)
                    place.problem = f"It stopped at {self._limit} matches."
        finally:
            with contextlib.suppress(UnibusError):
                await uninterrupted(broker.once(receiver.close, 5.0))

    def _note(self, place: Place, delivery: Delivery) -> bool:
        """Count a message of a history, and keep it if it is wanted."""
        limit = self._runtime.settings.max_body_bytes
        headers, body = wire.unwrapped(delivery.headers, delivery.body, limit)
        when = wire.parse_time(headers.get(wire.TIME))
        if when is None or when.timestamp() <= self._began:
            place.read += 1
            place.oldest = min(filter(None, (place.oldest, when)), default=None)
        id = headers.get(wire.ID) or delivery.broker_id or ""
        if wanted := self._wants(headers.get(wire.KEY), id):
            message = received(body, id, place.topic, headers, body)
            self.found.published.append(FoundPublished(message, delivery.partition, place.broker))
        return wanted

    def _wants(self, key: str | None, *ids: str | None) -> bool:
        return self._key in (None, key) and (self._id is None or self._id in ids)
