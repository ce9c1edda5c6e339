"""A running subscription: its dispatcher, and a session that is kept open on each broker."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from unibus._engine.connection.connection import Connection
from unibus._engine.connection.topology import Topology
from unibus._engine.consume.dispatcher import Dispatcher
from unibus._engine.consume.job import Job
from unibus._engine.consume.monitor import monitor
from unibus._engine.consume.session import ReceiverSession
from unibus._engine.control.presence import Controls
from unibus._util.faults import Backoff
from unibus.driver import KEY_WINDOW, Disconnected, Receiver, TopicMismatch, UnibusError
from unibus.driver.tasks import cancel_and_wait, gather_or_cancel, spawn, uninterrupted, wait_for

# A session that lasts this long has worked, and its failure starts the backoff afresh.
_SETTLED_AFTER = 5.0


@dataclass(eq=False, repr=False)
class SessionKeeper:
    """Whenever its session fails, it declares the group again and opens another."""

    _dispatcher: Dispatcher
    _connection: Connection
    _topology: Topology
    _given: Receiver | None = None
    """Stands in for the broker's receiver, where messages come with an event."""

    def __post_init__(self) -> None:
        connection, self.group = self._connection, self._dispatcher.group
        self.outdated = asyncio.Event()
        """The topic has been made anew, with other settings."""
        self.session: ReceiverSession[Job] | None = None
        label, origin = self._dispatcher.subscription.label, connection.label
        subject, where = (label, "") if origin is None else (connection.subject, f" on {origin}")
        self.fault = connection.conditions.fault(subject, f"The subscription {label}{where}")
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
        self.session = ReceiverSession(self._dispatcher, self._connection, receiver, window)
        self._dispatcher.sessions[self.session.origin] = self.session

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


class Subscriber:
    """Starts and stops one subscription. Handlers get the context that made its dispatcher."""

    def __init__(self, dispatcher: Dispatcher, receiver: Receiver | None = None) -> None:
        runtime, self.subscription, _, self.group = consumer = dispatcher.consumer
        self.dispatcher, connection = dispatcher, runtime.connection
        gates, filters = dispatcher.gates, dispatcher.filters
        self.controls = Controls(consumer, gates, filters, lambda: dispatcher.finished)
        self.keepers: Sequence[SessionKeeper] = (
            connection.transport.keepers(dispatcher)
            if isinstance(connection.transport, SeveralBrokers)
            else [SessionKeeper(dispatcher, connection, runtime.topology, receiver)]
        )
        dispatcher.window.brokers = len(self.keepers)
        self.tasks: list[asyncio.Task[None]] = []
        """Cancelled when it has stopped."""

    async def start(self) -> None:
        """Join the group. Call `stop` also if this fails or is cancelled."""
        await self.dispatcher.steps.start()
        await gather_or_cancel(keeper.start() for keeper in self.keepers)
        if not any(keeper.session for keeper in self.keepers):
            raise self.keepers[0].fault.error or Disconnected("No broker is up.")
        self.controls.joined = True
        self.tasks.append(spawn(monitor(self.dispatcher.consumer.runtime, self.dispatcher)))

    async def stop(self, grace: float) -> None:
        """Stop fetching, finish what runs within `grace`, and hand back the rest.

        Cancelling this ends the grace.
        """
        try:
            if batcher := self.dispatcher.steps.batcher:
                await batcher.stop_gathering()
            self.dispatcher.stop_starting()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(grace):
                    await gather_or_cancel(keeper.stop_fetching() for keeper in self.keepers)
                    await self.dispatcher.drained()
        finally:
            await uninterrupted(self._close())

    async def _close(self) -> None:
        self.dispatcher.stop_starting()
        await gather_or_cancel(keeper.stop_fetching() for keeper in self.keepers)
        await self.dispatcher.abort()
        await self.dispatcher.steps.close()
        await gather_or_cancel(keeper.close() for keeper in self.keepers)
        await self.dispatcher.crashes.close()
        self.controls.close()
        await cancel_and_wait(self.tasks)
