"""One broker of several, with what is declared on it. Putting one question to several."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from unibus._engine.conditions import Conditions
from unibus._engine.connection.backend import Backend
from unibus._engine.connection.connection import Connection
from unibus._engine.connection.topology import Declared, Topology
from unibus._util.faults import Backoff
from unibus.driver import Busy, Disconnected, Resource, UnibusError, cancel_and_wait, spawn
from unibus.settings import Settings

# How long a broker that has just failed a send, or just come back, is the last choice.
REST = 5.0
T = TypeVar("T")


def count_lag(backend: Backend, settings: Settings) -> float:
    """Seconds by which a backend's `stats` can be out of date."""
    own = backend.adapter.capabilities.count_lag
    return own if settings.count_lag is None else settings.count_lag


class Member(Connection):
    """A connection that may be down from the start, and declares what it missed once it is up."""

    label: str

    def __init__(
        self,
        backend: Backend,
        label: str,
        settings: Settings,
        wanted: dict[str, Declared],
        conditions: Conditions,
    ) -> None:
        super().__init__(backend, settings.connect_timeout, conditions, f"broker {label}")
        self.label = label
        self.lag = count_lag(backend, settings)
        self.tried = asyncio.Event()
        """The first attempt to connect has ended."""
        self.sending = conditions.fault(self.subject, f"Sending to {label}")
        self._declaring = conditions.fault(self.subject, f"Declaring topics and groups on {label}")
        self.topology = Topology(self)
        self._wanted = wanted
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._behind = asyncio.Event()
        self._keeper: asyncio.Task[None] | None = None
        self._failed_at = self._returned_at = -REST

    def start(self) -> None:
        self._keeper = self._keeper or spawn(self._keep())

    async def close(self) -> None:
        keeper, self._keeper = self._keeper, None
        await cancel_and_wait([keeper])
        await super().close()
        self.up.clear()
        self.tried.clear()
        self.topology.declared.clear()

    @property
    def well(self) -> bool:
        """Up, with no alarm, no missed check and no recent failure to send."""
        rested = time.monotonic() - self._failed_at >= REST
        return self.up.is_set() and self.fault.error is None and rested

    @property
    def just_returned(self) -> bool:
        """Other processes may not have declared their groups here yet."""
        return time.monotonic() - self._returned_at < REST

    def failed_to_send(self, error: UnibusError) -> None:
        self._failed_at = time.monotonic()
        self.sending.report(error, quietly=isinstance(error, Disconnected))

    def planned(self, resources: Sequence[Resource]) -> list[Resource]:
        """Its resources, each of a kind that names its backend."""
        return [replace(r, kind=f"{self.backend.adapter.name} {r.kind}") for r in resources]

    def why_down(self) -> str:
        return self.fault.reason or f"{self.label} has not answered yet."

    def require_up(self) -> None:
        if not self.up.is_set():
            raise Disconnected(self.why_down())

    async def probe(self) -> bool:
        if not (self.up.is_set() or self.fault.error):
            self.fault.report(Disconnected("It has not answered yet."), quietly=True)
        if time.monotonic() - self._failed_at >= REST:
            self.sending.clear()
        return await super().probe()

    async def prepare(self, topic: str) -> None:
        """Return once a topic and every known group of it have been declared here."""
        wanted = self._wanted.get(topic)
        if wanted is None or not self.backend.config.provision or self._has(wanted):
            return
        try:
            async with self._locks[topic]:
                while self._wanted.get(topic) is wanted and not self._has(wanted):
                    await self._declare_next(wanted)
        except BaseException:
            self.catch_up()
            raise

    async def unwant(self, topic: str) -> None:
        """Wait out a declaration under way, which would bring back what is being deleted."""
        async with self._locks[topic]:
            self.topology.forget(topic)

    def catch_up(self) -> None:
        """Declare in the background whatever is still missing."""
        self._behind.set()

    def _has(self, wanted: Declared) -> bool:
        declared = self.topology.declared.get(wanted.topic.name)
        return declared is not None and wanted.groups.keys() <= declared.groups.keys()

    async def _declare_next(self, wanted: Declared) -> None:
        if (declared := self.topology.declared.get(wanted.topic.name)) is None:
            await self.topology.restore(wanted.topic)
            return
        group = next(spec for name, spec in wanted.groups.items() if name not in declared.groups)
        try:
            await self.topology.restore_groups(group, list(wanted.groups.values()))
        except UnibusError:
            self.topology.forget(wanted.topic.name)  # It may be the topic that is missing.
            raise

    async def _keep(self) -> None:
        await self._connect()
        backoff = Backoff()
        while True:
            await self._behind.wait()
            await self.up.wait()
            self._behind.clear()
            failure = None
            for topic in list(self._wanted):
                try:
                    await self.prepare(topic)
                except UnibusError as error:
                    failure = error
            if failure is None:
                self._declaring.clear()
                backoff = Backoff()
            else:
                self._declaring.report(failure, quietly=isinstance(failure, Disconnected))
                await backoff.wait()

    async def _connect(self) -> None:
        # `open` keeps trying until its timeout, and the bus should not wait for that.
        try:
            await self.once(self.transport.open, self.connect_timeout)
            await self.open()
        except UnibusError as error:
            self.fault.report(error, quietly=not isinstance(error, Disconnected | Busy))
            await self.close_transport()
        self.tried.set()
        while not self.up.is_set():
            await asyncio.sleep(0.1 if isinstance(self.fault.error, Disconnected) else 1.0)
            try:
                await self.open()
            except UnibusError as error:
                self.fault.report(error)
            else:
                self._came_back()
        self.fault.clear()
        self.catch_up()

    async def _reconnect(self, error: UnibusError, *, reset: bool) -> None:
        await super()._reconnect(error, reset=reset)
        self._came_back()

    def _came_back(self) -> None:
        # It may have come back empty.
        self.topology.declared.clear()
        self._returned_at = time.monotonic()
        self.catch_up()


async def ask(
    members: Sequence[Member],
    call: Callable[[Member], Awaitable[T]],
    patience: float | None = None,
    enough: Callable[[T], bool] = lambda _: True,
) -> list[T | UnibusError]:
    """Each member's answer or error. After one that is `enough`, the rest get `patience` if set."""

    async def one(member: Member) -> T | UnibusError:
        try:
            member.require_up()
            return await member.once(lambda: call(member), None)
        except UnibusError as error:
            return error

    tasks = [asyncio.create_task(one(member)) for member in members]
    try:
        pending = set(tasks)
        while pending:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            answers = [task.result() for task in done if not task.cancelled()]
            answered = any(not isinstance(a, UnibusError) and enough(a) for a in answers)
            if pending and answered and patience is not None:
                await asyncio.wait(pending, timeout=patience)
                break
        return [
            task.result()
            if task.done() and not task.cancelled()
            else Disconnected(f"{member.label} did not answer in time.")
            for member, task in zip(members, tasks, strict=True)
        ]
    finally:
        await cancel_and_wait(tasks)


def named(member: Member, error: UnibusError) -> UnibusError:
    """An error that says which broker it is about."""
    if member.label not in str(error) and len(error.args) == 1:
        return type(error)(f"On {member.label}: {error}")
    return error
