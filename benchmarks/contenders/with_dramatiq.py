"""A Dramatiq worker with its default middleware. aio-pika fills its queue."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import dramatiq
from dramatiq.brokers.rabbitmq import RabbitmqBroker

from benchmarks.contenders.base import Handler
from benchmarks.contenders.plain_rabbitmq import Plain
from benchmarks.work import Order


class _Broker(RabbitmqBroker):
    def declare_queue(self, queue_name: str, *, ensure: bool = False) -> None:
        """Use the quorum queue that is there, where Dramatiq would declare classic ones."""
        self.queues.add(queue_name)


class Dramatiq(Plain):
    async def open(self) -> None:
        await super().open()
        self._broker = _Broker(url=self.url)

        @dramatiq.actor(broker=self._broker, queue_name=self.name)
        def on_order(order: dict[str, Any]) -> None:
            self._handle(self.model.model_validate(order))

        self._actor = on_order

    async def publish(self, order: Order) -> None:
        await self.send(self._actor.message(order.model_dump()).encode())

    @contextlib.asynccontextmanager
    async def consuming(self, handle: Handler, *, prompt: bool) -> AsyncIterator[None]:
        self._handle = handle
        worker = dramatiq.Worker(self._broker, worker_threads=16, worker_timeout=100)
        worker.start()
        try:
            yield
        finally:
            worker.stop()
            self._broker.close()
