"""The backend and the transport that the core sees when a bus has several URLs."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from unibus._api.topic import is_encryption_record
from unibus._engine.conditions import Conditions
from unibus._engine.connection.backend import Backend
from unibus._engine.connection.topology import Declared
from unibus._engine.consume.dispatcher import Dispatcher
from unibus._engine.multi.member import Member, ask, named
from unibus._engine.multi.order import MemberKeeper
from unibus._engine.multi.sender import Results, Sender
from unibus._engine.multi.state import MultiState
from unibus.driver import Adapter, Capabilities, Stats, TopicSpec, Unsupported, topic_of
from unibus.driver.config import Clock, Options, Url
from unibus.driver.model import Delivery, Destination, Envelope, GroupSpec, Resource, SideQueue
from unibus.driver.tasks import gather_or_cancel
from unibus.driver.transport import Browser, Receiver, Rewindable, Transport
from unibus.errors import Busy, ConfigError, Disconnected, NotFound, TopicMismatch, UnibusError
from unibus.settings import Settings

T = TypeVar("T")

_CLOSE_TIMEOUT = 5.0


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
        whole = _Urls("multi", labels=labels)
        config = dataclasses.replace(members[0].config, url=whole, options=Options())
        return cls(adapter, config, tuple(members), labels, settings)

    def transport(self, conditions: Conditions | None = None) -> Transport:
        return MultiTransport(self, conditions or Conditions())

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
    names = [field.name for field in dataclasses.fields(Capabilities)]
    shared = {name: least(getattr(member, name) for member in members) for name in names}
    for name in ("min_batch", "linger", "browsing_hides", "count_lag"):
        shared[name] = max(getattr(member, name) for member in members)
    uncounted = frozenset(name for member in members for name in member.uncounted)
    # Each member has its own journal, so the whole has none.
    aside = "in place" if all(member.keys_aside for member in members) else None
    return Capabilities(**shared | {"uncounted": uncounted, "keys_aside": aside})  # type: ignore[arg-type]


class MultiTransport(Transport):
    """Up for as long as any member is. Each member watches and mends its own connection."""

    def __init__(self, backend: MultiBackend, conditions: Conditions) -> None:
        super().__init__(backend.config)
        self._settings = settings = backend.settings
        self._wanted: dict[str, Declared] = {}
        """What every member must have."""
        pairs = zip(backend.members, backend.labels, strict=True)
        self.members = [Member(b, label, settings, self._wanted, conditions) for b, label in pairs]
        self._sender = Sender(self.members, settings)
        self._opened = False
        if any(member.transport.shared_state for member in self.members):
            self.shared_state = MultiState(self.members)

    @property
    def max_message_bytes(self) -> int:  # type: ignore[override]
        return min(member.max_message_bytes() for member in self.members)

    @property
    def lacks(self) -> dict[str, str]:  # type: ignore[override]
        return {flag: why for m in self.members for flag, why in m.transport.lacks.items()}

    def measure(self, envelope: Envelope) -> int:
        return max(member.transport.measure(envelope) for member in self.members)

    async def open(self) -> None:
        if not self._opened:
            for member in self.members:
                member.start()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._settings.connect_timeout / 2):
                    for member in self.members:
                        await member.tried.wait()
            for member in self.members:
                error = member.fault.error
                # Wrong credentials or options are no outage, and would never mend.
                if isinstance(error, UnibusError) and not isinstance(error, Disconnected | Busy):
                    raise named(member, error)
            if (needed := self._needed()) is not None:
                needed.require_up()
        await self.check()
        self._opened = True

    async def close(self) -> None:
        self._opened = False
        await gather_or_cancel(member.close() for member in self.members)

    async def check(self) -> None:
        if not any(member.up.is_set() for member in self.members):
            raise Disconnected(" ".join(member.why_down() for member in self.members))

    # Topics and groups

    async def describe(self, topic: str) -> TopicSpec | None:
        if is_encryption_record(topic):
            # Every broker has it, so one that is being left must not stop publishes by being down.
            return await self._find(topic, certain=False, any_answer=True)
        # Only under "first" can a broker that is down have it as an ordered topic.
        return await self._find(topic, certain=self._needed() is not None)

    async def declare_topic(self, topic: TopicSpec) -> TopicSpec:
        found = await self._find(topic.name, certain=False)
        if found is not None and not found.fits(topic):
            return found  # The core objects. Creating it elsewhere would make brokers disagree.
        self._want(topic)
        for member in self.members:
            member.topology.forget(topic.name)
        await self._prepare(topic.name, self._sender.patience)
        return found or topic

    async def update_topic(self, topic: TopicSpec) -> None:
        await self._on_all(lambda member: member.transport.update_topic(topic))
        self._want(topic).topic = topic

    async def count_early(self, topic: TopicSpec) -> int | None:
        patience = self._sender.patience
        answers = await ask(self.members, lambda m: m.transport.count_early(topic), patience)
        counts = [answer for answer in answers if isinstance(answer, int)]
        return sum(counts) if counts else None

    async def declare_group(self, group: GroupSpec) -> None:
        await self.hand_over(group.topic, [group])

    async def hand_over(self, topic: TopicSpec, groups: Sequence[GroupSpec]) -> None:
        """Each member hands over its own early messages, now or when it is back."""
        require_policy(self._settings, topic)
        wanted = self._want(topic).groups
        if any(group.name in wanted for group in groups):
            for member in self.members:
                member.topology.forget(topic.name)
        wanted.update({group.name: group for group in groups})
        await self._prepare(topic.name, None)

    async def delete_group(self, topic: str, group: str) -> None:
        _require_up(self.members)
        if topic in self._wanted:
            self._wanted[topic].groups.pop(group, None)
        await gather_or_cancel(member.unwant(topic) for member in self.members)
        await self._on_all(lambda member: member.transport.delete_group(topic, group))

    async def delete_topic(self, topic: str) -> None:
        _require_up(self.members)
        self._wanted.pop(topic, None)
        await gather_or_cancel(member.unwant(topic) for member in self.members)
        await self._on_all(lambda member: member.transport.delete_topic(topic))

    def plan(self, target: TopicSpec | GroupSpec) -> Sequence[Resource]:
        return [r for member in self.members for r in member.planned(member.transport.plan(target))]

    # Messages

    async def send(self, destination: Destination, batch: Sequence[Envelope]) -> Results:
        topic = topic_of(destination)
        require_policy(self._settings, topic)
        self._want(topic)
        return await self._sender.send(destination, batch)

    def keepers(self, dispatcher: Dispatcher) -> list[MemberKeeper]:
        """A subscription has a session on each member, and one window for them all."""
        require_policy(self._settings, dispatcher.group.topic)
        self._want(dispatcher.group.topic)
        members = self.members
        return [MemberKeeper(dispatcher, m, members[n + 1 :]) for n, m in enumerate(members)]

    async def receiver(self, group: GroupSpec, window: int) -> Receiver:
        raise Unsupported("A group on several brokers has a receiver on each, and none on all.")

    async def browse(self, shelf: SideQueue) -> Browser:
        members = self.members
        if shelf.kind == "trial":
            # Suspects wait until these have been read, and a missed marker costs one more death.
            members = [member for member in members if member.well] or members
        chain = _Chain()

        async def begin(member: Member) -> None:
            chain.passes.append((member, await member.transport.browse(shelf)))

        try:
            await self._on_all(begin, members)
        except BaseException:
            await chain.close()
            raise
        return chain

    async def stats(self, group: GroupSpec) -> Stats:
        answers = await self._on_all(lambda member: member.stats(group))
        columns = zip(*(stats.counts().values() for stats in answers), strict=True)
        counts = (None if None in c else sum(filter(None, c)) for c in columns)
        ages = [stats.oldest_age for stats in answers if stats.oldest_age is not None]
        age, keys = max(ages, default=None), sum(stats.keys_aside for stats in answers)
        return dataclasses.replace(Stats(*counts), oldest_age=age, keys_aside=keys)

    async def advise(self, target: TopicSpec | GroupSpec) -> Sequence[str]:
        answers = await self._on_all(lambda member: member.transport.advise(target))
        return [advice for answer in answers for advice in answer]

    async def rewind(self, group: GroupSpec, since: float) -> None:
        async def rewind(member: Member) -> None:
            assert isinstance(member.transport, Rewindable)
            await member.transport.rewind(group, since)

        await self._on_all(rewind)

    def _needed(self) -> Member | None:
        """The member that nothing can be published without, if the policy has one."""
        return self._sender.targets()[0] if self._settings.publish_policy == "first" else None

    def _want(self, topic: TopicSpec) -> Declared:
        wanted = self._wanted.get(topic.name)
        if wanted is None or (wanted.topic is not topic and not wanted.topic.fits(topic)):
            wanted = self._wanted[topic.name] = Declared(topic)
            for member in self.members:
                member.topology.forget(topic.name)
        return wanted

    async def _find(
        self, topic: str, *, certain: bool, any_answer: bool = False
    ) -> TopicSpec | None:
        """The topic on the members that answer. With `certain`, None means that all have none."""
        answers = await ask(
            self.members,
            lambda member: member.transport.describe(topic),
            enough=lambda spec: spec is not None or any_answer or self._needed() is None,
            patience=self._sender.patience,
        )
        pairs = list(zip(self.members, answers, strict=True))
        found = [(member, spec) for member, spec in pairs if isinstance(spec, TopicSpec)]
        if not all(spec.fits(found[0][1]) for _, spec in found):
            shapes = ", but ".join(f"{spec.shape()} on {member.label}" for member, spec in found)
            raise TopicMismatch(f'Topic "{topic}" has {shapes}. Delete the one that is wrong.')
        errors = [named(member, a) for member, a in pairs if isinstance(a, UnibusError)]
        for error in errors:
            lasting = not isinstance(error, Disconnected | Busy)
            if lasting or len(errors) == len(pairs) or (certain and not found):
                raise error
        return found[0][1] if found else None

    async def _prepare(self, topic: str, patience: float | None) -> None:
        """Declare on the members that are up. The others do it before they are next sent to."""
        answers = await ask(self.members, lambda member: member.prepare(topic), patience)
        for member, answer in zip(self.members, answers, strict=True):
            if answer is None:
                continue
            member.catch_up()
            # A member that is busy but healthy, as in an election, is worth the core's next try.
            out = isinstance(answer, Disconnected) or (isinstance(answer, Busy) and not member.well)
            if not out or all(answers) or (patience is None and member is self._needed()):
                raise named(member, answer)

    async def _on_all(
        self, call: Callable[[Member], Awaitable[T]], members: Sequence[Member] | None = None
    ) -> list[T]:
        """The answers of the members that have the group. One that is down is never left out."""
        members = members or self.members
        _require_up(members)
        answers = await ask(members, call)
        good = [answer for answer in answers if not isinstance(answer, UnibusError)]
        for member, answer in zip(members, answers, strict=True):
            if isinstance(answer, UnibusError) and not isinstance(answer, NotFound):
                raise named(member, answer)
        if not good:
            raise next(answer for answer in answers if isinstance(answer, NotFound))
        return good


def _require_up(members: Sequence[Member]) -> None:
    for member in members:
        member.require_up()


def require_policy(settings: Settings, topic: TopicSpec) -> None:
    if topic.ordered and (policy := settings.publish_policy) != "first":
        raise Unsupported(
            f'Topic "{topic.name}" asks for order, which publish_policy="{policy}" cannot '
            'keep: it puts one key\'s messages on several brokers. Use "first".'
        )


class _Chain(Browser):
    """The members' passes, one after another."""

    def __init__(self) -> None:
        self.passes: list[tuple[Member, Browser]] = []
        self._at = 0

    async def next(self, limit: int) -> Sequence[Delivery]:
        while self._at < len(self.passes):
            if page := await self._current(lambda browser: browser.next(limit)):
                return page
            self._at += 1
        return []

    async def remove(self, deliveries: Sequence[Delivery]) -> None:
        await self._current(lambda browser: browser.remove(deliveries))

    async def close(self) -> None:
        async def close(member: Member, browser: Browser) -> None:
            # If this fails, the broker shows the entries again by itself.
            with contextlib.suppress(UnibusError):
                await member.once(browser.close, _CLOSE_TIMEOUT)

        await gather_or_cancel(close(*each) for each in self.passes)

    async def _current(self, call: Callable[[Browser], Awaitable[T]]) -> T:
        member, browser = self.passes[self._at]
        try:
            return await member.once(lambda: call(browser), None)
        except UnibusError as error:
            raise named(member, error) from None
