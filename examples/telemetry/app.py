"""Export unibus's spans and metrics over OTLP. Nothing but the SDK is configured.

pip install opentelemetry-sdk opentelemetry-exporter-otlp-proto-http
OTEL_EXPORTER_OTLP_ENDPOINT=http://localhost:4318 python app.py
"""

import asyncio

from opentelemetry import metrics, trace
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from unibus import Bus, Message, Retry

service = Resource.create({"service.name": "shop"})
tracer_provider = TracerProvider(resource=service)
tracer_provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
trace.set_tracer_provider(tracer_provider)
reader = PeriodicExportingMetricReader(OTLPMetricExporter())
metrics.set_meter_provider(MeterProvider([reader], service))

bus = Bus()
charged = asyncio.Event()


@bus.subscribe("order.placed", group="billing", retry=Retry(delay=0.1))
async def charge(message: Message[str]) -> None:
    with trace.get_tracer("shop").start_as_current_span("call the bank"):
        if message.attempt == 1:
            raise ConnectionError("the bank did not answer")
    charged.set()


async def main() -> None:
    async with bus.running():
        await bus.publish("order.placed", "order-1")
        await charged.wait()


if __name__ == "__main__":
    asyncio.run(main())
