"""confluent-kafka's blocking producer and batch loop. aiokafka declares and counts for it."""

import asyncio
import threading
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager

from confluent_kafka import Consumer, KafkaException, Producer

from benchmarks.contenders.base import Handler, in_thread
from benchmarks.contenders.plain_kafka import Plain
from benchmarks.work import IN_FLIGHT, Order, headers


class Confluent(Plain):
    async def open(self) -> None:
        await super().open()
        self._settings = {"bootstrap.servers": self.servers}
        # Its default linger of 5 ms would idle between windows.
        self._writer = Producer(self._settings | {"enable.idempotence": True, "linger.ms": 1})

    async def publish(self, order: Order) -> None:
        await self.publish_all([order])

    async def publish_all(self, orders: Iterable[Order]) -> None:
        await asyncio.to_thread(self._publish_all, orders)

    def _publish_all(self, orders: Iterable[Order]) -> None:
        outcomes = []
        for sent, order in enumerate(orders):
            while sent - len(outcomes) >= IN_FLIGHT:
                self._writer.poll(1)
            self._writer.produce(
                self.name,
                order.model_dump_json(),
                headers=headers() | {"content-type": "application/json"},
                on_delivery=lambda error, _: outcomes.append(error),
            )
        self._writer.flush()
        for error in filter(None, outcomes):
            raise KafkaException(error)

    def consuming(self, handle: Handler, *, prompt: bool) -> AbstractAsyncContextManager[object]:
        group = {"group.id": self.name, "auto.offset.reset": "earliest"}

        def consume(stop: threading.Event) -> None:
            consumer = Consumer(self._settings | group | {"enable.auto.commit": False})
            try:
                consumer.subscribe([self.name])
                while not stop.is_set():
                    if records := consumer.consume(500, timeout=0.1):
                        for record in records:
                            handle(self.model.model_validate_json(record.value()))
                        consumer.commit(asynchronous=False)
            finally:
                consumer.close()

        return in_thread(consume)
