"""Looking for a key or an id across groups. Viewers who ask the same share a search."""

from __future__ import annotations

import asyncio
import time
from dataclasses import replace

from unibus import Bus, Busy, DeadLetter
from unibus._admin.dead_letters import brief
from unibus._admin.find import Place, find
from unibus.console.sampler import Sampler
from unibus.console.tails import Seen
from unibus.console.tasks import Tasks, explained

_KEPT = 16
_AT_ONCE = 4
_FROM_EACH_PLACE = 20
_FRESH = 5.0


class Search:
    def __init__(self) -> None:
        self.dead: list[DeadLetter] = []
        """With only the start of each body."""
        self.published: list[tuple[str, int | None, Seen]] = []
        """Each with its topic and its partition."""
        self.places: list[Place] = []
        self.error: str | None = None
        self.done = asyncio.Event()
        self.ended = 0.0

    @property
    def problems(self) -> dict[str, list[str]]:
        """The places that were not searched to their end, by the reason."""
        found: dict[str, list[str]] = {}
        for place in self.places:
            if place.problem:
                found.setdefault(place.problem, []).append(place.label)
        return found


class Searches:
    def __init__(self, bus: Bus, tasks: Tasks, sampler: Sampler, hide_payloads: bool) -> None:
        self._bus, self._tasks, self._sampler = bus, tasks, sampler
        self._hide_payloads = hide_payloads
        self._searches: dict[tuple[str | None, str | None], Search] = {}

    def search(self, key: str | None, id: str | None, *, anew: bool) -> Search:
        """`anew` repeats a search unless it has only just ended."""
        search = self._searches.get((key, id))
        if search and not (anew and search.done.is_set() and time.time() - search.ended > _FRESH):
            return search
        ended = [asked for asked, each in self._searches.items() if each.done.is_set()]
        if len(self._searches) - len(ended) >= _AT_ONCE:
            raise Busy(f"{_AT_ONCE} searches are running. Try again in a moment.")
        for asked in ended[:-_KEPT]:
            del self._searches[asked]
        search = self._searches[key, id] = Search()
        self._tasks.start(self._run(search, key, id))
        return search

    async def _run(self, search: Search, key: str | None, id: str | None) -> None:
        bus, hide, limit = self._bus, self._hide_payloads, _FROM_EACH_PLACE
        groups, topics = list(self._sampler.rows), self._sampler.topics
        try:
            # In two steps, so that dead letters show while the histories are still being read.
            found = await find(bus, groups, key=key, id=id, limit=limit, history=False)
            search.places += found.places
            search.dead = [brief(replace(e, body=b"") if hide else e) for e in found.dead]
            found = await find(bus, (), key=key, id=id, limit=limit, topics=topics)
            search.places += found.places
            search.published = [
                (each.message.topic, each.partition, Seen.of(number, each.message, hide))
                for number, each in enumerate(found.published)
            ]
        except Exception as error:
            search.error = explained(error)
        finally:
            search.ended = time.time()
            search.done.set()
