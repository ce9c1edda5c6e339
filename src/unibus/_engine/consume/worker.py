"""The subscriptions that one open bus is running."""

import asyncio
import contextvars
from collections.abc import Mapping, Sequence
from typing import Any

from unibus._api.subscription import Subscription
from unibus._api.topic import Topic
from unibus._engine.consume.crashes import Isolation
from unibus._engine.consume.dispatcher import Dispatcher
from unibus._engine.consume.subscriber import Subscriber
from unibus._engine.consume.ticker import Ticker
from unibus._engine.control.presence import Controls, Presence
from unibus._engine.runtime import Consumer, Runtime
from unibus._engine.steps.injection import Injector
from unibus.driver import UnibusError, cancel_and_wait, gather_or_cancel, spawn, uninterrupted

_STOP_TIMEOUT = 30.0


class Worker:
    def __init__(self, runtime: Runtime) -> None:
        self.subscribers: list[Subscriber] = []
        self.tickers: dict[Subscriber, Ticker] = {}
        self.keeps_time = True
        """False where a test says when a schedule's ticks are due."""
        self.presence = Presence(runtime)
        self._runtime = runtime
        self._isolation = Isolation()
        self._following: dict[int, asyncio.Task[None]] = {}

    async def start(
        self,
        subscriptions: Sequence[Subscription],
        topics: Mapping[str, Topic[Any]],
        injector: Injector | None = None,
    ) -> list[Subscriber]:
        """Start a subscriber for each subscription, or none. The caller stops them."""

        async def follow(n: int, subscription: Subscription) -> None:
            """A bare name takes its topic as it finds it, also when that changes."""
            fault = self._runtime.conditions.fault(subscription.label, "Joining the new topic")
            while await started[n].keepers[0].outdated.wait():
                await self._stop([started[n]], self._runtime.settings.grace)
                try:
                    (started[n],) = await self._start([subscription], topics, injector)
                    fault.clear()
                except UnibusError as error:
                    fault.report(error)
                    await asyncio.sleep(1)

        started = await self._start(subscriptions, topics, injector)
        for n, each in enumerate(subscriptions):
            if each.topic_name not in topics and isinstance(each.topic, str):
                self._following[id(each)] = spawn(follow(n, each), contextvars.copy_context())
        return started

    async def _start(
        self,
        subscriptions: Sequence[Subscription],
        topics: Mapping[str, Topic[Any]],
        injector: Injector | None,
    ) -> list[Subscriber]:
        runtime, started = self._runtime, list[Subscriber]()
        # Each join has a deadline, which hundreds at once would spend waiting for each other.
        some_at_once = asyncio.Semaphore(32)

        async def join(subscriber: Subscriber) -> None:
            async with some_at_once:
                if (schedule := subscriber.subscription.schedule) is not None:
                    self.tickers[subscriber] = Ticker(schedule, subscriber, self.presence)
                    await self.tickers[subscriber].start()
                await subscriber.start()
                if schedule is not None and self.keeps_time:
                    subscriber.tasks.append(spawn(self.tickers[subscriber].keep_time()))

        try:
            groups = await runtime.declare(subscriptions, topics)
            for each, group in zip(subscriptions, groups, strict=True):
                consumer = Consumer(runtime, each, each.definition(topics), group)
                started.append(Subscriber(Dispatcher(consumer, self._isolation, injector)))
            self.subscribers += started
            self.presence.begin(_controls(started))
            await gather_or_cancel(map(join, started))
            await self.presence.announce(_controls(started))
        except BaseException:
            await self._stop(started, runtime.settings.grace)
            raise
        return started

    async def stop(self, subscribers: Sequence[Subscriber], grace: float) -> None:
        """Stop those that are still running."""
        following = [self._following.pop(id(each.subscription), None) for each in subscribers]
        for task in filter(None, following):
            task.cancel()
        try:
            await self._stop(subscribers, grace)
        finally:
            await cancel_and_wait(following)

    async def _stop(self, subscribers: Sequence[Subscriber], grace: float) -> None:
        subscribers = [subscriber for subscriber in subscribers if subscriber in self.subscribers]
        self.subscribers = [other for other in self.subscribers if other not in subscribers]
        stops = [spawn(subscriber.stop(grace)) for subscriber in subscribers]
        try:
            for stop in stops:
                await asyncio.shield(stop)
        except BaseException:
            # This ends their grace. They still hand back what they hold.
            await uninterrupted(cancel_and_wait(stops, _STOP_TIMEOUT))
            raise
        finally:
            await uninterrupted(self._leave(subscribers))

    async def _leave(self, stopped: Sequence[Subscriber]) -> None:
        await gather_or_cancel(self.tickers.pop(s).save() for s in stopped if s in self.tickers)
        await self.presence.leave(_controls(stopped))

    async def probe(self) -> dict[str, str]:
        """Bring the subscriptions' faults up to date, and name those that have not started."""
        subscribers = list(self.subscribers)
        await gather_or_cancel(subscriber.dispatcher.steps.probe() for subscriber in subscribers)
        unstarted = [each.controls.label for each in subscribers if not each.controls.joined]
        return dict.fromkeys(unstarted, "It has not started.")


def _controls(subscribers: Sequence[Subscriber]) -> list[Controls]:
    return [subscriber.controls for subscriber in subscribers if not subscriber.group.temporary]
