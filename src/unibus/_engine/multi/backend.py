"""From a list of URLs to one backend, which can do what all of its members can."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from unibus._engine.conditions import Conditions
from unibus._engine.connection.backend import Backend
from unibus._engine.multi.transport import MultiTransport, require_policy
from unibus.driver import Adapter, Capabilities, Clock, Options, TopicSpec, Transport, Url
from unibus.errors import ConfigError
from unibus.settings import Settings


@dataclass(frozen=True)
class _Urls(Url):
    labels: tuple[str, ...] = ()

    def __str__(self) -> str:
        return " ".join(self.labels)


@dataclass(frozen=True)
class MultiBackend(Backend):
    members: tuple[Backend, ...]
    labels: tuple[str, ...]
    """Each member's URL without secrets. They differ, even where only a query does."""
    settings: Settings

    @classmethod
    def compose(cls, settings: Settings, clock: Clock) -> MultiBackend:
        members: list[Backend] = []
        for number, url in enumerate(settings.urls, 1):
            try:
                member = Backend.choose(settings.model_copy(update={"url": url}), clock)
            except ConfigError as error:
                raise ConfigError(f"URL {number} of {len(settings.urls)}: {error}") from None
            if any(member.config.url == other.config.url for other in members):
                raise ConfigError(f"The list of URLs has {member.config.url} twice.")
            members.append(member)
        urls = [str(member.config.url) for member in members]
        labels = tuple(u if urls.count(u) == 1 else f"{u}#{n}" for n, u in enumerate(urls, 1))
        shared = _intersection([member.adapter.capabilities for member in members])
        if settings.publish_policy != "first":
            shared = dataclasses.replace(shared, ordering=False)
        adapter = Adapter(
            name="+".join(member.adapter.name for member in members),
            transport="unibus._engine.multi.transport:MultiTransport",
            capabilities=shared,
        )
        config = dataclasses.replace(
            members[0].config, url=_Urls("multi", labels=labels), options=Options()
        )
        return cls(adapter, config, tuple(members), labels, settings)

    def transport(self, conditions: Conditions | None = None) -> Transport:
        backends = dict(zip(self.labels, self.members, strict=True))
        return MultiTransport(self.config, backends, self.settings, conditions or Conditions())

    def require(self, request: str, has: Callable[[Capabilities], bool]) -> None:
        for member in self.members:
            member.require(request, has)

    def require_topic(self, topic: TopicSpec) -> None:
        super().require_topic(topic)
        require_policy(self.settings, topic)


def _intersection(members: Sequence[Capabilities]) -> Capabilities:
    def least(limits: Iterable[float | None]) -> float | None:
        return min((limit for limit in limits if limit is not None), default=None)

    # By value and not by name, so that a capability which is added later is not forgotten.
    shared = {}
    for field in dataclasses.fields(Capabilities):
        shared[field.name] = least(getattr(member, field.name) for member in members)
    for name in ("min_batch", "linger", "browsing_hides", "count_lag"):
        shared[name] = max(getattr(member, name) for member in members)
    uncounted = frozenset(name for member in members for name in member.uncounted)
    # Each member has its own journal, so the whole has none.
    aside = "in place" if all(member.keys_aside for member in members) else None
    return Capabilities(**shared | {"uncounted": uncounted, "keys_aside": aside})  # type: ignore[arg-type]
