"""Looking for a key or an id across groups. Viewers who ask the same share a search."""

import time
from dataclasses import replace

from starlette.exceptions import HTTPException

from unibus import Bus, Busy, DeadLetter, Disconnected
from unibus._admin import find
from unibus._admin.dead_letters import brief
from unibus.console.sampler import Sampler
from unibus.console.tails import Seen
from unibus.console.tasks import Tasks, Work

_KEPT = 16
_AT_ONCE = 4
_FROM_EACH_PLACE = 20
_FRESH = 5.0


class Search(Work):
    def __init__(self, found: find.Search) -> None:
        super().__init__()
        self.asked, self.places, self.aside = (found.key, found.id), found.places, found.aside
        self.dead: list[DeadLetter] = []
        """With only the start of each body."""
        self.published: list[tuple[str, int | None, Seen]] = []
        """Each with its topic and its partition."""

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
        search = Search(found := find.Search(self._bus, key, id, _FROM_EACH_PLACE))
        self._searches[search.id] = search
        self._tasks.start(search.run(self._fill(search, found)))
        return search

    def _require_broker(self) -> None:
        if self._sampler.outage:
            raise Disconnected(f"The broker cannot be read. {self._sampler.outage}")

    async def _fill(self, search: Search, found: find.Search) -> None:
        hide = self._hide_payloads
        self._require_broker()
        # In two steps, so that dead letters show while the histories are still being read.
        await found.run(groups=self._sampler.rows)
        search.dead = [brief(replace(e, body=b"") if hide else e) for e in found.dead]
        await found.run(topics=self._sampler.topics)
        search.published = [
            (each.message.topic, each.partition, Seen.of(number, each.message, hide))
            for number, each in enumerate(found.published)
        ]
        self._require_broker()  # A history that falls silent looks as if it had ended.
