"""A running subscription: its dispatcher, and a session on each broker."""

import asyncio
import contextlib
from collections.abc import Sequence

from unibus._engine.consume.dispatcher import Dispatcher
from unibus._engine.consume.keeper import SessionKeeper, SeveralBrokers
from unibus._engine.consume.monitor import monitor
from unibus._engine.control.controls import Controls
from unibus.driver import Receiver, cancel_and_wait, gather_or_cancel, spawn, uninterrupted
from unibus.errors import Disconnected


class Subscriber:
    """Starts and stops one subscription. Handlers get the context that made its dispatcher."""

    def __init__(self, dispatcher: Dispatcher, receiver: Receiver | None = None) -> None:
        runtime, self.subscription, _, self.group = consumer = dispatcher.consumer
        self.dispatcher, connection = dispatcher, runtime.connection
        self.controls = Controls(
            consumer, dispatcher.gates, dispatcher.filters, lambda: dispatcher.finished
        )
        self.keepers: Sequence[SessionKeeper] = (
            connection.transport.keepers(dispatcher)
            if isinstance(connection.transport, SeveralBrokers)
            else [SessionKeeper(dispatcher, connection, runtime.topology, receiver=receiver)]
        )
        dispatcher.window.brokers = len(self.keepers)
        self._runtime = runtime
        self.tasks: list[asyncio.Task[None]] = []
        """Cancelled when it has stopped."""

    async def start(self) -> None:
        """Join the group. Call `stop` also if this fails or is cancelled."""
        await self.dispatcher.steps.start()
        await gather_or_cancel(keeper.start() for keeper in self.keepers)
        if not any(keeper.session for keeper in self.keepers):
            raise self.keepers[0].fault.error or Disconnected("No broker is up.")
        self.controls.joined = True
        self.tasks.append(spawn(monitor(self._runtime, self.dispatcher)))

    async def stop(self, grace: float) -> None:
        """Stop fetching, finish what runs within `grace`, and hand back the rest.

        Cancelling this ends the grace.
        """
        try:
            await self.dispatcher.steps.stop_gathering()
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
