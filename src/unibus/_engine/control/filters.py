"""A group's filters: its `route`, its `where` and the types that it has handlers for.

They differ between workers in a rolling deploy. Each is recorded in the shared state, in the order
in which they first appeared, so the newest counts whether or not one of its workers is alive.
"""

import math
import time
from collections.abc import Iterable, Mapping
from typing import Any

from unibus._api.handlers import UNKNOWN_WAIT
from unibus._api.routing import Filter, RouteFilter, filter_for
from unibus._api.subscription import Subscription
from unibus._api.topic import Topic
from unibus._codec import wire
from unibus._codec.events import CLASS, EventTypes, name_of
from unibus._engine.state.entries import FilterRecord, Interest, Snapshot
from unibus._util.logs import log
from unibus.errors import ConfigError


class Filters:
    """One subscription's own filter, and what it knows of its group's others."""

    def __init__(self, subscription: Subscription, topic: Topic[Any]) -> None:
        self.types = _types(subscription, topic)
        """The events that this worker knows, if it takes no others."""
        self.own = _interest(subscription, self.types)
        self.others: dict[str, tuple[Filter | None, Interest]] = {}
        """The newest filter and those of live workers, by digest, unless they equal this one."""
        self.sure_until = math.inf
        """By `time.monotonic`. After it a newer filter may have come, so nothing is skipped."""
        self._label, self._topic = subscription.label, topic.name
        by_type = subscription.by_type
        self._retire_after = by_type.unknown_wait if by_type else UNKNOWN_WAIT
        self._digest = self.own.digest()
        self._live: dict[str, Interest] = {}
        self._unused_at: dict[tuple[str, float], float] = {}

    def all_refuse(self, headers: Mapping[str, str]) -> bool:
        """Whether a message that this worker's `route` or `where` refuses may be skipped."""
        if time.monotonic() > self.sure_until:
            return False
        if not self.others:
            return True
        name = headers.get(wire.TYPE, self._topic)
        name = headers.get(CLASS, "") if name == self._topic else name
        return all(name in other.ignores for other in self._matching(headers))

    def another_handles(self, headers: Mapping[str, str], name: str) -> bool:
        """Whether another filter has a handler for a message of a type, or may have."""
        return time.monotonic() > self.sure_until or any(
            other.types is None or name in other.types for other in self._matching(headers)
        )

    def another_ignores(self, name: str) -> bool:
        """Whether another filter knows a type, and has no handler for it."""
        return any(name in other.ignores for _, other in self.others.values())

    def _matching(self, headers: Mapping[str, str]) -> list[Interest]:
        return [other for test, other in self.others.values() if test is None or test(headers)]

    def learn(self, snapshot: Snapshot, live: Iterable[Interest], sure_until: float) -> None:
        records = snapshot.filters.get(self._label, {})
        # Two that appeared at the same moment share a rank, and both count.
        rank = max((record.rank for record in records.values()), default=0)
        self._live = {interest.digest(): interest for interest in live}
        counted = self._live | {d: r.wants for d, r in records.items() if r.rank == rank}
        counted.pop(self._digest, None)
        self.others = {d: self.others.get(d) or (_test(each), each) for d, each in counted.items()}
        self.sure_until = sure_until

    def recorded(self, snapshot: Snapshot) -> bool:
        return self._digest in snapshot.filters.get(self._label, {})

    def changes(self, snapshot: Snapshot, *, sure_of_workers: bool) -> dict[str, str | None]:
        """Record this filter, and retire those that have had no worker for `unknown_wait`."""
        if not self.recorded(snapshot):
            return snapshot.newest_filter(self._label, self.own)
        changes: dict[str, str | None] = {}
        for digest, record in snapshot.filters[self._label].items():
            key, since = FilterRecord.key(self._label, digest), record.unused_since
            if digest == self._digest:
                if since is not None:
                    changes[key] = record.text(unused_since=None)
            elif digest in self._live or not sure_of_workers:
                continue
            elif since is None:
                changes[key] = record.text(unused_since=round(time.time(), 1))
            elif self._unused_for(digest, since) > self._retire_after:
                changes[key] = None
                if digest in self.others:
                    log.warning(
                        "%s: its newest filter, %s, has had no worker for %g s and is retired. "
                        "Messages that only it wanted wait no longer.",
                        *(self._label, record.wants.model_dump(exclude_defaults=True)),
                        self._retire_after,
                    )
        return changes

    def _unused_for(self, digest: str, since: float) -> float:
        # The wall clock is asked once, so that setting it later retires nothing.
        began = time.monotonic() - max(0.0, time.time() - since)
        return time.monotonic() - self._unused_at.setdefault((digest, since), began)


def type_name(cls: type) -> str:
    return name_of(cls) or cls.__name__


def _types(subscription: Subscription, topic: Topic[Any]) -> EventTypes | None:
    if subscription.by_type is not None:
        return subscription.by_type.types
    types = EventTypes(subscription.model(topic), topic.name)
    return types if types.only_events else None


def _interest(subscription: Subscription, types: EventTypes | None) -> Interest:
    accepts, by_type, interest = subscription.accepts, subscription.by_type, Interest()
    if isinstance(accepts, RouteFilter):
        interest.route, interest.where = accepts.route, accepts.where or None
    if types is not None:
        known = {*types.named().values(), *types.classes}
        handled = {type_name(cls) for cls in known if by_type is None or by_type.choose(cls)}
        interest.types = sorted(handled)
        interest.ignores = sorted(set(map(type_name, known)) - handled)
    return interest


def _test(interest: Interest) -> Filter | None:
    try:
        return filter_for(interest.route, interest.where)
    except ConfigError:
        return None  # A later version's pattern, which could match anything.
