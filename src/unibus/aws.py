"""Running a bus's handlers in AWS Lambda. docs/lambda.md shows how."""

import asyncio
import concurrent.futures
import contextlib
import pkgutil
import time
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from opentelemetry import metrics, trace

from unibus._codec import wire
from unibus._engine.consume.crashes import Isolation
from unibus._engine.consume.dispatcher import Dispatcher
from unibus._engine.consume.subscriber import Subscriber
from unibus._engine.runtime import Consumer
from unibus._engine.steps.injection import Injector
from unibus._util.logs import log
from unibus.bus import Bus, engine_of
from unibus.driver import BufferedReceiver, DaemonExecutor, Tasks, gather_or_cancel
from unibus.driver.invocation import Invocable, Record
from unibus.driver.model import Delivery, GroupSpec
from unibus.errors import ConfigError, UnibusError, Unsupported

__all__ = ["LambdaHandler", "lambda_handler"]

# The end of an invocation is for stopping: a quarter of it, and at most this many seconds.
_MAX_RESERVE = 6.0
_TICK = 0.02
_ANY_WINDOW = 10


class _Context(Protocol):
    def get_remaining_time_in_millis(self) -> int: ...


def lambda_handler(bus: Bus, *, partial_batches: bool = False) -> "LambdaHandler":
    """A Lambda handler that gives the messages of SQS events to the bus's subscriptions.

    If messages are left unfinished, it deletes the others and raises. With `partial_batches` it
    lists them in its answer instead, which loses them unless ReportBatchItemFailures is on.
    """
    # A function starts with a whole core. In the first event, this could use up its timeout.
    with contextlib.suppress(ImportError):  # That event's error names the extra.
        pkgutil.resolve_name(engine_of(bus).backend.adapter.transport)
    return LambdaHandler(bus, partial_batches=partial_batches)


class LambdaHandler:
    """From `lambda_handler`. It opens the bus for the first event, and keeps it for the next."""

    def __init__(self, bus: Bus, *, partial_batches: bool = False) -> None:
        self._bus = bus
        self._partial_batches = partial_batches
        self._loop: asyncio.AbstractEventLoop | None = None
        self._application = contextlib.AsyncExitStack()
        self._injector: Injector | None = None
        self._groups: list[GroupSpec] = []
        self._stopping = Tasks()

    def __call__(self, event: Mapping[str, Any], context: _Context) -> dict[str, Any]:
        """Handle an event, and answer or raise before the time is up."""
        remaining = context.get_remaining_time_in_millis() / 1000
        end, reserve = time.monotonic() + remaining, min(remaining / 4, _MAX_RESERVE)
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            self._loop.set_default_executor(DaemonExecutor("asyncio", limit=32))
        try:
            return self._loop.run_until_complete(self._invoke(event, end, reserve))
        finally:
            self._export(end - reserve / 6)

    def close(self) -> None:
        """Close the bus, as in a test. Lambda itself ends the process without a call."""
        loop, self._loop = self._loop, None
        if loop is not None:
            try:
                loop.run_until_complete(self._close())
            finally:
                loop.close()

    async def _close(self) -> None:
        await asyncio.gather(*self._stopping)
        self._injector, self._groups = None, []
        await self._application.aclose()

    async def _invoke(self, event: Mapping[str, Any], end: float, reserve: float) -> dict[str, Any]:
        transport, groups = await self._prepare()
        records = transport.records(event, groups)
        receivers = self._subscribers(transport, groups, records)
        began = time.monotonic()
        try:
            async with asyncio.timeout(end - reserve - began) as timer:
                await gather_or_cancel(fed.admit() for fed in receivers.values())
                await gather_or_cancel(subscriber.start() for subscriber in receivers)
                while any(fed.busy or each.dispatcher.jobs for each, fed in receivers.items()):
                    await asyncio.sleep(_TICK)
                    for subscriber in receivers:
                        subscriber.dispatcher.steps.flush_batch()  # Nothing more will come.
        except TimeoutError:
            if not timer.expired():
                raise
            # A handler that had most of the time has failed. Handed back, it would never end.
            for subscriber in receivers:
                subscriber.dispatcher.stop_starting()
                subscriber.dispatcher.expire((time.monotonic() - began) / 2)
        finally:
            stops = [self._stopping.spawn(each.stop(reserve / 3)) for each in receivers]
            # A stop that takes longer goes on in the next invocation.
            if stops:
                await asyncio.wait(stops, timeout=end - reserve / 3 - time.monotonic())
        left = {delivery for receiver in receivers.values() for delivery in receiver.unfinished}
        if left:
            text = (
                f"The invocation ends with {len(left)} of its {len(records)} messages unfinished. "
                "They come again after the queue's visibility timeout."
            )
            if not self._partial_batches:
                # By default Lambda ignores the answer, and deletes all unless the function fails.
                with contextlib.suppress(UnibusError, TimeoutError):  # Then these run again too.
                    async with asyncio.timeout(end - reserve / 6 - time.monotonic()):
                        await gather_or_cancel(fed.flush() for fed in receivers.values())
                raise UnibusError(text)
            log.warning("%s", text)
        return transport.response([record for record in records if record.delivery in left])

    async def _prepare(self) -> tuple[Invocable, list[GroupSpec]]:
        engine = engine_of(self._bus)
        subscriptions = engine.registry.subscriptions
        if not subscriptions or any(subscription.group is None for subscription in subscriptions):
            raise ConfigError("In Lambda a bus needs subscriptions, and each needs a group.")
        if limited := next((s for s in subscriptions if s.rate is not None), None):
            raise Unsupported(
                f"{limited.label} has a rate, which invocations cannot share. Limit the event "
                "source mapping's concurrency instead."
            )
        if scheduled := next((s for s in subscriptions if s.schedule is not None), None):
            raise Unsupported(f'The schedule "{scheduled.group}" needs a worker, not a function.')
        if self._injector is not None and engine.current().lifespan.task.done():
            await self._close()  # Raises what has ended it. The next event begins anew.
        if self._injector is None:
            engine.lists_groups = False
            application = engine.application(self._bus, subscriptions)
            self._injector = await self._application.enter_async_context(application)
        engine.current().lifespan.share_variables()
        runtime = engine.runtime()
        if not isinstance(transport := runtime.connection.transport, Invocable):
            raise Unsupported(
                f"Lambda's events need a bus with one sqs:// URL, not {engine.backend.config.url}."
            )
        if not self._groups:
            groups = await runtime.declare(subscriptions, engine.registry.topics)
            for group in groups:
                # Joining finds what is missing now, and not when a message first needs it.
                join = partial(runtime.connection.transport.receiver, group, _ANY_WINDOW)
                await (await runtime.connection.call(join)).close()
            self._groups = groups
        return transport, self._groups

    def _subscribers(
        self, transport: Invocable, groups: Sequence[GroupSpec], records: Sequence[Record]
    ) -> "dict[Subscriber, EventReceiver]":
        """One for each subscription that the event has records for."""
        runtime, registry = engine_of(self._bus).runtime(), engine_of(self._bus).registry
        isolation, found = Isolation(), {}
        for subscription, group in zip(registry.subscriptions, groups, strict=True):
            if own := [record for record in records if record.group == group]:
                topic = subscription.definition(registry.topics)
                receiver = EventReceiver(transport, own, subscription.retry.attempts)
                consumer = Consumer(runtime, subscription, topic, group)
                dispatcher = Dispatcher(consumer, isolation, self._injector)
                found[Subscriber(dispatcher, receiver)] = receiver
        return found

    def _export(self, until: float) -> None:
        """Lambda freezes the process once it has answered, and with it the exporters' threads."""
        tracing, metering = engine_of(self._bus).providers
        providers = tracing or trace.get_tracer_provider(), metering or metrics.get_meter_provider()
        for provider in providers:
            millis = int((until - time.monotonic()) * 1000)
            if millis > 0 and (flush := getattr(provider, "force_flush", None)):
                # In a thread, as not every exporter keeps to the timeout.
                threads = DaemonExecutor("unibus export", idle=0)
                concurrent.futures.wait([threads.submit(flush, millis)], millis / 1000)


class EventReceiver(BufferedReceiver):
    """Gives out one record of a sequence at a time, and none after one that was handed back."""

    def __init__(self, transport: Invocable, records: Sequence[Record], attempts: int) -> None:
        super().__init__(records[0].group)
        self.unfinished = {record.delivery: record for record in records}
        self._transport = transport
        self._behind: dict[str, deque[Delivery]] = {}
        self._open: set[Delivery] = set()
        self._acked: list[Record] = []
        self._flushing = asyncio.Lock()
        self._attempts = attempts

    async def admit(self) -> None:
        """Call this first. Records of keys that still have to wait stay unfinished."""
        for record in await self._transport.admit(list(self.unfinished.values())):
            delivery = record.delivery
            if record.sequence in self._behind:
                self._behind[record.sequence].append(delivery)
                continue
            self._offer(delivery)
            if record.sequence is not None:
                self._behind[record.sequence] = deque()
                # With no note, the count of its retries ends with the invocation. If they do
                # not fit into one, only this keeps them from going on for ever.
                if record.shared and delivery.count > 1:
                    delivery.headers[wire.ATTEMPT] = str(min(delivery.count, self._attempts))

    def _offer(self, delivery: Delivery) -> None:
        self._open.add(delivery)
        self.put(delivery)

    @property
    def busy(self) -> bool:
        """Whether any record can still be finished."""
        return bool(self._open or self._flushing.locked())

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        for delivery in deliveries:
            self._open.discard(delivery)
            self._acked.append(record := self.unfinished.pop(delivery))
            if record.sequence is not None and (behind := self._behind[record.sequence]):
                self._offer(behind.popleft())
        if any(delivery.note for delivery in deliveries):
            await self.flush()  # The platform would remove the message, and leave its note.

    async def set_aside(self, deliveries: Sequence[Delivery], note: str, until: float) -> None:
        await self.flush()  # The note has to be on the sequence's first message.
        rest = [deliveries[0], *self._behind[self.unfinished[deliveries[0]].sequence or ""]]
        await self._transport.set_aside([self.unfinished[each] for each in rest], note, until)
        self._open.difference_update(deliveries)

    async def flush(self) -> None:
        async with self._flushing:
            removing, self._acked = self._acked, []
            try:
                if removing:
                    await self._transport.remove(removing)
            except BaseException:
                # At-most-once messages are acknowledged first, so these may not have run.
                self.unfinished.update({record.delivery: record for record in removing})
                raise

    async def release(self, deliveries: Sequence[Delivery]) -> None:
        self._open.difference_update(deliveries)

    async def extend(self, deliveries: Sequence[Delivery]) -> None:
        """The platform hides the messages for as long as the invocation can last."""

    async def disconnect(self) -> None:
        self._open.clear()
