"""The shared state of several brokers: written to each that has it, and read from them all."""

from collections.abc import Mapping, Sequence

from unibus._engine.multi.member import Member, ask, named
from unibus.driver import Resource, SharedState
from unibus.errors import AccessDenied, ConfigError, NotFound, UnibusError, Unsupported

_LACKING = (NotFound, AccessDenied, ConfigError, Unsupported)
_PATIENCE = 1.0


class MultiState(SharedState):
    """A group is paused if any broker says so. Of one that is down, the last word stands."""

    def __init__(self, members: Sequence[Member]) -> None:
        self._ports = {m: port for m in members if (port := m.transport.shared_state)}
        self._last: dict[Member, Mapping[str, str]] = {}
        self.interval = max(port.interval for port in self._ports.values())
        self.write_interval = max(port.write_interval for port in self._ports.values())

    def plan(self) -> Sequence[Resource]:
        return [r for member, port in self._ports.items() for r in member.planned(port.plan())]

    async def declare(self) -> None:
        """`exchange` does it, since only some of the members may need it."""

    async def delete(self) -> None:
        having = list(self._last)
        answers = await ask(having, lambda member: self._ports[member].delete())
        self._last.clear()
        for member, answer in zip(having, answers, strict=True):
            if answer is not None:
                raise named(member, answer)

    async def exchange(self, changes: Mapping[str, str | None]) -> Mapping[str, str]:
        async def one(member: Member) -> Mapping[str, str]:
            port = self._ports[member]
            port.whole = self.whole
            try:
                return await port.exchange(changes)
            except NotFound:
                if not (member.backend.config.provision and any(changes.values())):
                    raise
            await port.declare()
            return await port.exchange(changes)

        lasting = [text for key, text in changes.items() if not key.startswith(self.HEARTBEAT)]
        members = list(self._ports)
        # A silent broker must not delay the news, but a first read and a pause wait for it.
        answers = await ask(members, one, _PATIENCE if self._last and not lasting else None)
        fresh: dict[Member, Mapping[str, str]] = {}
        outages, lacks = [], []
        for member, answer in zip(members, answers, strict=True):
            if isinstance(answer, _LACKING):
                self._last.pop(member, None)
                lacks.append(named(member, answer))
            elif isinstance(answer, UnibusError):
                outages.append(named(member, answer))
            else:
                fresh[member] = self._last[member] = answer
        # A pause that one broker has kept would come back with it.
        if outages and (not fresh or None in lasting):
            raise outages[0]
        if not fresh:
            raise lacks[0]
        sources = [*self._last.values(), *fresh.values()]
        return {key: text for entries in sources for key, text in entries.items()}

    async def topics(self) -> Mapping[str, Sequence[str]] | None:
        answers = await ask(list(self._ports), lambda member: self._ports[member].topics())
        lists = [answer for answer in answers if isinstance(answer, Mapping)]
        names = {topic for each in lists for topic in each}
        merged = {t: [group for each in lists for group in each.get(t, ())] for t in names}
        return merged if lists else None
