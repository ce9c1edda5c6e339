"""FastStream on RabbitMQ."""

from typing import Any

from faststream.rabbit import Channel, RabbitBroker, RabbitExchange, RabbitQueue

from benchmarks.contenders.plain_rabbitmq import Plain
from benchmarks.contenders.with_faststream import FastStream
from benchmarks.work import IN_FLIGHT, Order, headers


class Default(FastStream):
    plain = Plain

    def connect(self, **options: Any) -> RabbitBroker:
        self._exchange = RabbitExchange(self.name, declare=False)
        return RabbitBroker(self.url, default_channel=Channel(prefetch_count=IN_FLIGHT), **options)

    def telemetry(self) -> type:
        from faststream.rabbit.opentelemetry import RabbitTelemetryMiddleware

        return RabbitTelemetryMiddleware

    def subscriber(self, prompt: bool) -> Any:
        return self.broker.subscriber(RabbitQueue(self.name, declare=False))

    async def publish(self, order: Order) -> None:
        attributes = headers()
        await self.broker.publish(
            self.payload(order),
            exchange=self._exchange,
            routing_key="orders",
            persist=True,
            headers=attributes,
            content_type="application/json",
            message_id=attributes["ce-id"],
            correlation_id=attributes["ce-id"],
        )


class Tuned(Default):
    tuned = True
