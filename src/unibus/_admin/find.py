"""Looking a message up by its key or its id, in dead letters and in topics' histories."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime

from unibus import Bus, ConfigError, DeadLetter, UnibusError, Unsupported
from unibus._admin import KeyStatus, operations
from unibus._admin.groups import directory
from unibus._api.message import Message, received
from unibus._codec import wire
from unibus.driver import Delivery, gather_or_cancel

_AT_ONCE = 8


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
    aside: list[KeyStatus] = field(default_factory=list)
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
        await operations(bus).topic(topic)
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
    """Search some groups' dead letters and keys aside, and their topics' and `topics`' histories.

    With both a key and an id, a message must have both. A mended message is also found by the id
    that it had before. `since` is where histories begin, in seconds since the epoch, and `limit`
    bounds what is kept from each place. It consumes nothing. A place that fails, or that
    `timeout` cuts short, has a `problem`.
    """
    if not (key or id) or "" in (key, id):
        raise ConfigError("Give a key or an id to look for, and no empty one.")
    search, groups = _Search(bus, key, id, limit, timeout), sorted(set(groups))
    work = [search.bounded(Place(topic, group), search.dead_letters) for topic, group in groups]
    for topic in sorted({*topics, *(topic for topic, _ in groups)}) if history else ():
        read = functools.partial(search.history, since)
        work += [search.bounded(Place(topic, None, b), read) for b in operations(bus).brokers()]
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
        self._bus, self._engine = bus, operations(bus)
        self._key, self._id, self._limit, self._timeout = key, id, limit, timeout
        self._deadline = asyncio.get_running_loop().time() + timeout
        self._began = self._engine.now()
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

        keys = await self._engine.keys_aside(place.topic, place.group)
        self.found.aside += [each for each in keys if self._wants(each.key, each.id)]
        letters = self._bus.dead_letters(place.topic, place.group)
        entries = await letters.list(self._limit, where=note)
        if len(entries) == self._limit:
            place.problem = f"It stopped at {self._limit} matches."

    async def history(self, since: float, place: Place) -> None:
        matches, limit = 0, self._engine.settings.max_body_bytes

        def note(delivery: Delivery) -> bool:
            nonlocal matches
            headers, body = wire.unwrapped(delivery.headers, delivery.body, limit)
            when = wire.parse_time(headers.get(wire.TIME))
            if old := when is None or when.timestamp() <= self._began:
                place.read += 1
                place.oldest = min(filter(None, (place.oldest, when)), default=None)
            id = headers.get(wire.ID) or delivery.broker_id or ""
            if self._wants(headers.get(wire.KEY), id):
                message = received(body, id, place.topic, headers, body)
                found = FoundPublished(message, delivery.partition, place.broker)
                self.found.published.append(found)
                if (matches := matches + 1) == self._limit:
                    raise UnibusError(f"It stopped at {self._limit} matches.")
            return old

        await self._engine.read_history(place.broker, place.topic, since, note)

    def _wants(self, key: str | None, *ids: str | None) -> bool:
        return self._key in (None, key) and (self._id is None or self._id in ids)
