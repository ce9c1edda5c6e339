"""A running subscription: its steps, its dispatcher, and a session on each broker."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any

from unibus._api.batch import Batch
from unibus._api.handlers import Handler
from unibus._api.middleware import overriding
from unibus._api.subscription import Subscription
from unibus._api.topic import Topic
from unibus._codec import wire
from unibus._engine.consume.backlog import watch_backlog
from unibus._engine.consume.dispatcher import Dispatcher
from unibus._engine.consume.isolation import IsolationLock
from unibus._engine.consume.keeper import SessionKeeper, SeveralBrokers
from unibus._engine.consume.stuck_keys import watch_keys
from unibus._engine.control.controls import Controls
from unibus._engine.services import Services
from unibus._engine.steps.attempt import Step
from unibus._engine.steps.batch import Batcher
from unibus._engine.steps.blob import load_blob
from unibus._engine.steps.breaker import BreakerState
from unibus._engine.steps.dedup import Deduplicator
from unibus._engine.steps.dependencies import with_dependencies
from unibus._engine.steps.django import own_connections
from unibus._engine.steps.handler import call_handler
from unibus._engine.steps.injection import Injector
from unibus._engine.steps.reply import reply
from unibus._engine.steps.retry import retry
from unibus._engine.steps.tracing import trace_attempt
from unibus._engine.steps.types import choose_handler, screen_types
from unibus._engine.steps.user import user_middleware
from unibus._engine.steps.validation import validate
from unibus._stores.dedup import store_of
from unibus.driver import (
    DaemonExecutor,
    GroupSpec,
    Receiver,
    TopicSpec,
    cancel_and_wait,
    gather_or_cancel,
    spawn,
    uninterrupted,
)
from unibus.errors import Disconnected
from unibus.settings import Settings


def group_spec(topic: TopicSpec, subscription: Subscription, settings: Settings) -> GroupSpec:
    """A subscription as the port knows it."""
    return GroupSpec(
        topic,
        subscription.group or f"tmp-{wire.new_id()}",
        subscription.lease,
        settings.dead_letter_retention,
        temporary=subscription.group is None,
        start=subscription.start,
        prefetch_bytes=subscription.prefetch_bytes,
    )


class Subscriber:
    """Starts and stops one subscription. Handlers get the context that it was made in."""

    def __init__(
        self,
        services: Services,
        subscription: Subscription,
        topic: Topic[Any],
        group: GroupSpec,
        isolation: IsolationLock,
        injector: Injector | None = None,
        receiver: Receiver | None = None,
    ) -> None:
        self.subscription = subscription
        self.group = group
        self._services = services
        self._injector = injector
        self._threads = DaemonExecutor(f"unibus {subscription.label}")
        self._batcher: Batcher | None = None
        self._breaker = None
        if subscription.breaker is not None:
            self._breaker = BreakerState(
                services, subscription, subscription.breaker, ordered=group.topic.ordered
            )
        self._dedup = None
        if (dedup := subscription.dedup) is not None:
            store, namespace = store_of(dedup), services.settings.namespace
            store.clock = services.clock
            self._dedup = Deduplicator(store, dedup.window, namespace, group, services.clock)
        self.dispatcher = Dispatcher(services, subscription, group, isolation, self._steps(topic))
        if self._batcher is not None:
            self.dispatcher.gates.flush_batch = self._batcher.flush
            self._batcher.end_batch = self.dispatcher.gates.end_batch
            self.dispatcher.hurry = self._batcher.hurry_with
        self.controls = Controls(services, self.dispatcher)
        if self._breaker is not None:
            self._breaker.gates = self.dispatcher.gates
        connection = services.connection
        self.keepers: Sequence[SessionKeeper] = (
            connection.transport.keepers(self.dispatcher)
            if isinstance(connection.transport, SeveralBrokers)
            else [SessionKeeper(self.dispatcher, connection, services.topics, receiver=receiver)]
        )
        self.dispatcher.window.brokers = len(self.keepers)
        self._tasks: list[asyncio.Task[None]] = []

    def _steps(self, topic: Topic[Any]) -> Step:
        """From the outside in: tracing, reply, retry, type, blob, validation, and the call."""
        subscription, services, clock = self.subscription, self._services, self._services.clock
        if (by_type := subscription.by_type) is None:
            step = self._calling(subscription.handler)
        else:
            steps = {cls: self._calling(handler) for cls, handler in by_type.handlers.items()}
            step = choose_handler(by_type, steps)
        decode = subscription.decoder(topic, services.settings.max_body_bytes)
        step = validate(decode, services, subscription.label, step)
        if services.blobs is not None:
            step = load_blob(services.blobs, clock, step)
        if by_type is not None:
            step = screen_types(by_type, clock, step)
        step = retry(subscription, self.group.topic.retention, clock, self._breaker, step)
        if subscription.responds:
            step = reply(step)
        return trace_attempt(services.telemetry, subscription, step)

    def _calling(self, handler: Handler) -> Step:
        """The steps of a valid message: dedup, batch, the user's, dependencies, the handler."""
        subscription = self.subscription
        if handler.needs:
            assert self._injector is not None
            call = with_dependencies(self._injector, subscription, handler, self._threads)
        else:
            call = call_handler(subscription, handler, self._threads)
        for middleware in reversed(overriding(subscription.middleware, "handle")):
            call = user_middleware(middleware, call)
        call = own_connections(call)
        step: Step = call
        if handler.wants is Batch:
            probing = self._breaker.is_open if self._breaker else lambda: False
            self._batcher = Batcher(subscription, self._services.telemetry, call, probing)
            step = self._batcher.step
        return step if self._dedup is None else self._dedup.wrap(step)

    async def start(self) -> None:
        """Join the group. Call `stop` also if this fails or is cancelled."""
        self._tasks.append(spawn(self._expire()))
        if self._dedup is not None:
            self._tasks.append(spawn(self._dedup.keep()))
            await self._dedup.start()
        await gather_or_cancel(keeper.start() for keeper in self.keepers)
        if not any(keeper.session for keeper in self.keepers):
            raise self.keepers[0].fault.error or Disconnected("No broker is up.")
        if not self.group.temporary:
            self._tasks.append(spawn(watch_backlog(self._services, self.dispatcher)))
        if (lanes := self.dispatcher.lanes) is not None:
            self._tasks.append(spawn(watch_keys(self._services.warnings, self.dispatcher, lanes)))

    async def stop(self, grace: float) -> None:
        """Stop fetching, finish what runs within `grace`, and hand back the rest.

        Cancelling this ends the grace.
        """
        try:
            self.dispatcher.stop_starting()
            if self._batcher is not None:
                self._batcher.hurry()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(grace):
                    await gather_or_cancel(keeper.stop_fetching() for keeper in self.keepers)
                    await self.dispatcher.drained()
        finally:
            await uninterrupted(self._close())

    async def _close(self) -> None:
        await gather_or_cancel(keeper.stop_fetching() for keeper in self.keepers)
        await self.dispatcher.abort()
        if self._batcher is not None:
            await self._batcher.close()
        await gather_or_cancel(keeper.close() for keeper in self.keepers)
        await self.dispatcher.crashes.close()
        if self._breaker is not None:
            self._breaker.close()
        self.controls.close()
        await cancel_and_wait(self._tasks)
        self._threads.shutdown(wait=not self._threads.busy)

    def flush_batch(self) -> None:
        self.dispatcher.gates.end_batch()

    async def problem(self) -> str | None:
        """Why messages are not being handled, if they are not."""
        if self._dedup is not None:
            await self._dedup.probe()
        return self.known_problem()

    def known_problem(self) -> str | None:
        """As `problem`, without asking the dedup store."""
        reasons = [keeper.problem() for keeper in self.keepers]
        reasons.append(self.dispatcher.copies.fault.reason)
        reasons.append(self._dedup.fault.reason if self._dedup else None)
        return next(filter(None, reasons), None)

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(min(self.subscription.max_lease / 10, 10.0))
            self.dispatcher.expire()
