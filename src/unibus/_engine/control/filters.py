"""Leaving a message to another worker of the group, whose filter wants it when this one's does not.

That is so in a rolling deploy which changes `route`, `where` or the types that have handlers.
"""

from __future__ import annotations

import asyncio
import random
from collections.abc import Iterable, Mapping

from unibus._api.routing import Filter, RouteFilter, filter_for
from unibus._api.subscription import Subscription
from unibus._codec import wire
from unibus._engine.consume.copies import CopyWriter
from unibus._engine.consume.job import Job
from unibus._engine.services import Services
from unibus._engine.state.entries import Interest
from unibus.errors import ConfigError

_LEAST_WAIT, _LONGEST_WAIT = 0.3, 30.0
_HURRIED_FOR = 5.0
_LOOK_INTERVAL = 0.25


class Filters:
    def __init__(self, services: Services, subscription: Subscription, copies: CopyWriter) -> None:
        self.own = _interest(subscription)
        self.others: dict[str, tuple[Filter | None, list[str] | None]] = {}
        """The filters and types of live workers that differ from this one's, by digest."""
        self._services = services
        self._subscription = subscription
        self._copies = copies

    def learn(self, interests: Iterable[Interest]) -> None:
        differing = [each for each in interests if each != self.own] if self.own.selective else []
        self.others = {each.digest(): (_filter(each), each.types) for each in differing}
        if not self.others:
            self._services.warnings.hide(self._subscription.label, "filters")

    def belongs_elsewhere(self, headers: Mapping[str, str]) -> bool:
        """Whether this worker would skip a message that another wants."""
        return self._unwanted(headers) and any(
            (accepts is None or accepts(headers))
            and (types is None or headers.get(wire.TYPE) in types)
            for accepts, types in self.others.values()
        )

    def _unwanted(self, headers: Mapping[str, str]) -> bool:
        accepts, by_type = self._subscription.accepts, self._subscription.by_type
        if accepts is not None and not accepts(headers):
            return True
        if by_type is None:
            return False
        cls = by_type.types.class_of(headers)
        return isinstance(cls, type) and by_type.choose(cls) is None

    async def pass_on(self, job: Job) -> bool:
        """Send a message round again. False if the broker will not take the copy."""
        self._warn("go back to the broker until it gets them")
        now, sent = self._services.clock.now(), wire.parse_time(job.attempt.headers.get(wire.TIME))
        # Varied, since on some brokers the length of a wait decides which worker gets the copy.
        age = now - sent.timestamp() if sent else _LONGEST_WAIT
        longest = 1.5 * _LEAST_WAIT if age < _HURRIED_FOR else min(2 * age, _LONGEST_WAIT)
        until = max(now + random.uniform(_LEAST_WAIT, longest), job.due() or 0)
        return await self._copies.pass_on(job, until)

    async def outwait(self, job: Job) -> None:
        """Return once no live worker wants a message that cannot be passed on."""
        self._warn("wait here with their keys until one of the two stops")
        while self.belongs_elsewhere(job.attempt.headers):
            await asyncio.sleep(_LOOK_INTERVAL)

    def _warn(self, fate: str) -> None:
        text = f"A worker of this group has another filter. Messages that only it wants {fate}."
        self._services.warnings.show(self._subscription.label, "filters", text)


def _interest(subscription: Subscription) -> Interest:
    accepts, by_type, types = subscription.accepts, subscription.by_type, None
    if by_type is not None:
        types = [name for name, cls in by_type.types.named().items() if by_type.choose(cls)]
    if not isinstance(accepts, RouteFilter):
        return Interest(types=types)
    return Interest(route=accepts.route, where=accepts.where or None, types=types)


def _filter(interest: Interest) -> Filter | None:
    try:
        return filter_for(interest.route, interest.where)
    except ConfigError:
        return None  # A later version's pattern, which could match anything.
