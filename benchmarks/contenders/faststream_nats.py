"""FastStream on NATS JetStream."""

from typing import Any

from faststream.nats import JStream, NatsBroker, PullSub

from benchmarks.contenders.plain_nats import Plain, nats_headers
from benchmarks.contenders.with_faststream import FastStream
from benchmarks.work import IN_FLIGHT, Order


class Default(FastStream):
    plain = Plain

    def connect(self, **options: Any) -> NatsBroker:
        return NatsBroker(self.url, **options)

    def telemetry(self) -> type:
        from faststream.nats.opentelemetry import NatsTelemetryMiddleware

        return NatsTelemetryMiddleware

    def subscriber(self, prompt: bool) -> Any:
        return self.broker.subscriber(
            self.name,
            durable=self.name,
            stream=JStream(self.name, declare=False),
            pull_sub=PullSub(batch_size=1 if prompt else IN_FLIGHT),
        )

    async def publish(self, order: Order) -> None:
        # It reads the content type under this name, and would add it as a second header.
        attributes = nats_headers("content-type")
        await self.broker.publish(
            self.payload(order),
            self.name,
            stream=self.name,
            headers=attributes,
            correlation_id=attributes["ce-id"],
            timeout=10,
        )


class _Pushing(Plain):
    def consumer_options(self) -> dict[str, object]:
        return {
            "deliver_subject": f"_INBOX.{self.name}",
            "deliver_group": self.name,
            "max_ack_pending": IN_FLIGHT,
        }


class Tuned(Default):
    """A push consumer spares the task that FastStream starts for each pulled message."""

    plain = _Pushing
    tuned = True

    def subscriber(self, prompt: bool) -> Any:
        stream = JStream(self.name, declare=False)
        return self.broker.subscriber(self.name, queue=self.name, stream=stream)
