"""One subscription's steps, put together, with the parts that they share."""

import asyncio
from collections.abc import Awaitable, Callable
from inspect import iscoroutinefunction

from unibus._api.handlers import Handler
from unibus._api.message import Batch
from unibus._api.middleware import Middleware, overriding
from unibus._codec import wire
from unibus._engine.control.filters import Filters
from unibus._engine.control.gates import Gates
from unibus._engine.runtime import Consumer
from unibus._engine.steps.attempt import AT_GATE, Attempt, Begin, Call, CallStep, Outcome, Step
from unibus._engine.steps.batch import Batcher
from unibus._engine.steps.breaker import BreakerState
from unibus._engine.steps.decode import conceal, decided, decode, decrypt, load_blob
from unibus._engine.steps.dedup import Deduplicator
from unibus._engine.steps.handler import call_handler
from unibus._engine.steps.injection import Injector
from unibus._engine.steps.retry import reply, retry
from unibus._engine.steps.screen import choose_handler, newest_of_slot, screen
from unibus._engine.steps.tenants import Tenants
from unibus._engine.steps.threads import Threads, own_connections
from unibus._engine.steps.tracing import trace_attempt
from unibus.driver import cancel_and_wait, spawn


class Pipeline:
    """From the outside in: tracing, conceal, reply, slot, retry, screen, blob, decrypt, decode,
    dedup, batch, the last gate, and the call, which is the user's middleware, dependencies and
    handler."""

    def __init__(
        self,
        consumer: Consumer,
        injector: Injector | None,
        gates: Gates,
        filters: Filters,
        begin: Begin,
    ) -> None:
        runtime, subscription, topic, group = self._consumer = consumer
        self._injector, self._gates, self._begin = injector, gates, begin
        self._threads = Threads(f"unibus {subscription.label}")
        self.batcher: Batcher | None = None
        self.tenants = None if subscription.per is None else Tenants(consumer, gates, begin)
        self._breaker = self._dedup = None
        if subscription.breaker is not None and self.tenants is None:
            self._breaker = BreakerState(consumer, subscription.breaker, gates)
        if subscription.dedup is not None:
            self._dedup = Deduplicator(runtime, subscription.dedup, group)
        self._upkeep: asyncio.Task[None] | None = None
        if (by_type := subscription.by_type) is None:
            step = self._calling(subscription.handler)
        else:
            steps = {cls: self._calling(handler) for cls, handler in by_type.handlers.items()}
            step = choose_handler(filters, by_type, steps)
        decoder = subscription.decoder(topic, runtime.settings.max_body_bytes)
        step = decode(decoder, runtime, step)
        self.gathers = bool(self.batcher) and not (self._dedup or iscoroutinefunction(decoder))
        """Unless `may_wait` says so, an attempt waits for nothing but its batch."""
        if runtime.keys or runtime.observes or topic.encrypted:
            step = decrypt(runtime, topic, step)
        if runtime.blobs is not None:
            step = load_blob(runtime.blobs, step)
        if subscription.accepts or filters.types:
            step = screen(filters, by_type, step)
        step = retry(consumer, step)
        if self._breaker is not None:
            step = self._breaker.wrap(step)
        if not runtime.observes:
            step = newest_of_slot(runtime, group.topic, step)
        if subscription.responds:
            step = reply(step)
        if runtime.keys:
            step = conceal(step)
        self.run = trace_attempt(runtime.telemetry, subscription, step)
        self.died: Callable[[Attempt], Awaitable[None]] | None = None
        """Called between storing a dead letter and acknowledging its message."""

    def _calling(self, handler: Handler) -> Step:
        subscription, begin = self._consumer.subscription, self._begin
        call = call_handler(subscription, handler, self._threads, self._injector)
        for middleware in reversed(overriding(subscription.middleware, "handle")):
            call = _through(middleware, call)
        call = own_connections(call)

        def single(attempt: Attempt) -> Awaitable[Outcome]:
            return call(attempt) if begin((attempt,)) else decided(AT_GATE)

        tenants, per = self.tenants, subscription.per
        step: Step = tenants.gate(per, call) if tenants and per else single
        if handler.wants is Batch:
            self.batcher = Batcher(self._consumer, self._gates, begin, call)
            step = self.batcher.step
        return step if self._dedup is None else self._dedup.wrap(step)

    def may_wait(self, attempt: Attempt) -> bool:
        return wire.requires(attempt.headers, wire.FEATURE_BLOB) or wire.SLOT in attempt.headers

    async def start(self) -> None:
        """Call `close` also if this fails or is cancelled."""
        if self._dedup is not None:
            self._upkeep = spawn(self._dedup.keep())
            await self._dedup.start()

    async def probe(self) -> None:
        """Bring the faults of what the steps depend on up to date."""
        if self._dedup is not None:
            await self._dedup.watched.probe()

    def flush_batch(self) -> None:
        """Let the batch that is gathering go."""
        if self.batcher is not None:
            self.batcher.flush()

    async def close(self) -> None:
        if self.batcher is not None:
            await self.batcher.close()
        if limits := self._breaker or self.tenants:
            limits.close()
        await cancel_and_wait([self._upkeep])
        self._threads.shutdown(wait=not self._threads.busy)


def _through(middleware: Middleware, inner: CallStep) -> CallStep:
    async def step(call: Call) -> None:
        await middleware.handle(call.messages(), lambda: inner(call))

    return step
