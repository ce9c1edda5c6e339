"""Looking for a key or an id across groups. Viewers who ask the same share a search."""

import asyncio
import secrets
import time
from dataclasses import replace

from starlette.exceptions import HTTPException

from unibus import Bus, Busy, DeadLetter, Disconnected
from unibus._admin import KeyStatus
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
    def __init__(self, asked: tuple[str | None, str | None]) -> None:
        self.id, self.asked = secrets.token_hex(6), asked
        self.dead: list[DeadLetter] = []
        """With only the start of each body."""
        self.published: list[tuple[str, int | None, Seen]] = []
        """Each with its topic and its partition."""
        self.aside: list[KeyStatus] = []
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
        self._searches: dict[str, Search] = {}

    def search(self, key: str | None, id: str | None, as_of: str | None) -> Search:
        """The search that a viewer has open, or one that has only just ended, or a new one."""
        same = [each for each in self._searches.values() if each.asked == (key, id)]
        for search in same:
            is_fresh = not search.done.is_set() or time.time() - search.ended < _FRESH
            if search.id == as_of if as_of else is_fresh and not search.error:
                return search
        if as_of:
            raise HTTPException(410, "These results are no longer kept. Search again.")
        ended = [each.id for each in self._searches.values() if each.done.is_set()]
        if len(self._searches) - len(ended) >= _AT_ONCE:
            raise Busy(f"{_AT_ONCE} searches are running. Try again in a moment.")
        for old in ended[:-_KEPT]:
            del self._searches[old]
        search = Search((key, id))
        self._searches[search.id] = search
        self._tasks.start(self._run(search, key, id))
        return search

    def _require_broker(self) -> None:
        if self._sampler.outage:
            raise Disconnected(f"The broker cannot be read. {self._sampler.outage}")

    async def _run(self, search: Search, key: str | None, id: str | None) -> None:
        bus, hide, limit = self._bus, self._hide_payloads, _FROM_EACH_PLACE
        groups, topics = list(self._sampler.rows), self._sampler.topics
        try:
            self._require_broker()
            # In two steps, so that dead letters show while the histories are still being read.
            found = await find(bus, groups, key=key, id=id, limit=limit, history=False)
            search.places += found.places
            search.aside = found.aside
            search.dead = [brief(replace(e, body=b"") if hide else e) for e in found.dead]
            found = await find(bus, (), key=key, id=id, limit=limit, topics=topics)
            search.places += found.places
            search.published = [
                (each.message.topic, each.partition, Seen.of(number, each.message, hide))
                for number, each in enumerate(found.published)
            ]
            self._require_broker()  # A history that falls silent looks as if it had ended.
        except Exception as error:
            search.error = explained(error)
        finally:
            search.ended = time.time()
            search.done.set()
