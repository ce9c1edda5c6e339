"""FastStream on Kafka, at least once. Its own default commits before the handler runs."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from faststream import AckPolicy
from faststream.kafka import KafkaBroker

from benchmarks.contenders.base import Handler
from benchmarks.contenders.plain_kafka import Plain
from benchmarks.contenders.with_faststream import FastStream
from benchmarks.work import IN_FLIGHT, Order, headers


class Default(FastStream):
    """Commits after each message."""

    plain = Plain

    def connect(self, **options: Any) -> KafkaBroker:
        return KafkaBroker(self.helper.servers, acks="all", enable_idempotence=True, **options)

    def telemetry(self) -> type:
        from faststream.kafka.opentelemetry import KafkaTelemetryMiddleware

        return KafkaTelemetryMiddleware

    def subscriber(self, prompt: bool) -> Any:
        policy = AckPolicy.MANUAL if self.tuned else AckPolicy.ACK
        return self.broker.subscriber(
            self.name, group_id=self.name, auto_offset_reset="earliest", ack_policy=policy
        )

    async def publish(self, order: Order) -> None:
        attributes = headers()
        attributes["content-type"] = "application/json"
        await self.broker.publish(
            self.payload(order), self.name, headers=attributes, correlation_id=attributes["ce-id"]
        )


class Tuned(Default):
    """Commits once in IN_FLIGHT messages, which is safe because it handles them in turn."""

    tuned = True

    @contextlib.asynccontextmanager
    async def consuming(self, handle: Handler, *, prompt: bool) -> AsyncIterator[None]:
        subscriber, handled = self.subscriber(prompt), 0

        @subscriber
        async def on_order(order: Order) -> None:
            nonlocal handled
            handle(order)
            handled += 1
            if not handled % IN_FLIGHT:
                await subscriber.consumer.commit()

        await subscriber.start()
        yield
        await subscriber.consumer.commit()
        await subscriber.stop()
