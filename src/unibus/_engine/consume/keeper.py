"""Keeping a session open on one broker, whatever happens to it."""

import asyncio
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from unibus._engine.connection.connection import Connection
from unibus._engine.connection.topology import Topology
from unibus._engine.consume.dispatcher import Dispatcher
from unibus._engine.consume.job import Job
from unibus._engine.consume.session import ReceiverSession
from unibus._util.faults import Backoff
from unibus.driver import KEY_WINDOW, Receiver, cancel_and_wait, spawn, uninterrupted, wait_for
from unibus.errors import Disconnected, TopicMismatch, UnibusError

# A session that lasts this long has worked, and its failure starts the backoff afresh.
_SETTLED_AFTER = 5.0


class SessionKeeper:
    """Whenever its session fails, it declares the group again and opens another."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        connection: Connection,
        topology: Topology,
        origin: str | None = None,
        receiver: Receiver | None = None,
    ) -> None:
        """`receiver` stands in for the broker's, where messages come with an event."""
        self._given = receiver
        self.outdated = asyncio.Event()
        """The topic has been made anew, with other settings."""
        self.session: ReceiverSession[Job] | None = None
        label = dispatcher.subscription.label
        subject, where = (label, "") if origin is None else (connection.subject, f" on {origin}")
        self.fault = connection.conditions.fault(subject, f"The subscription {label}{where}")
        self._dispatcher = dispatcher
        self.group = dispatcher.group
        self._connection = connection
        self._topology = topology
        self._origin = origin
        self._supervisor: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Join the group. What is wrong at the start is raised; later faults are ridden out."""
        await self.first_join()
        self._supervisor = spawn(self._supervise())

    async def stop_fetching(self) -> None:
        await cancel_and_wait([self._supervisor], 10.0)
        if self.session is not None:
            await self.session.stop_fetching()

    async def close(self) -> None:
        await cancel_and_wait([self._supervisor], 10.0)
        self.fault.drop()
        if self.session is not None:
            await self.session.close()

    async def first_join(self) -> None:
        await self._connection.call(self.join)

    async def restore(self) -> None:
        async with self._dispatcher.consumer.runtime.provisional.unchanging(self.group.topic.name):
            try:
                await self._topology.restore(self.group)
            except TopicMismatch:
                self.outdated.set()
                raise

    async def join(self) -> None:
        group, window = self.group, self._dispatcher.window.size
        if group.topic.ordered:
            window = max(window, KEY_WINDOW)
        receiver = self._given or await self._connection.transport.receiver(group, window)
        self.session = ReceiverSession(
            self._dispatcher, self._connection, receiver, window, self._origin
        )
        self._dispatcher.sessions[self._origin] = self.session

    async def _supervise(self) -> None:
        backoff = Backoff()
        while True:
            if (session := self.session) is not None:
                if not await wait_for(session.failed, _SETTLED_AFTER):
                    await session.failed.wait()
                    backoff = Backoff()
                assert session.error is not None
                self.report(session.error)
                self.session = None
                await uninterrupted(session.close())
            await backoff.wait()
            await self._connection.up.wait()
            try:
                await self.restore()
                await self._connection.once(self.join)
            except UnibusError as error:
                self.report(error)
            else:
                self.fault.clear()

    def report(self, error: UnibusError) -> None:
        # The connection logs an outage once for all subscriptions.
        self.fault.report(error, quietly=isinstance(error, Disconnected))


@runtime_checkable
class SeveralBrokers(Protocol):
    """The transport of a bus with several URLs."""

    def keepers(self, dispatcher: Dispatcher) -> Sequence[SessionKeeper]:
        """One for each broker."""

    async def probe(self) -> None:
        """Bring each broker's faults up to date."""
