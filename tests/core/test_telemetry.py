import asyncio
import subprocess
import sys
import uuid
from datetime import UTC, datetime
from urllib.parse import urlsplit

import pytest
from opentelemetry import baggage, context, metrics, propagate, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from support.waiting import until
from unibus import Batch, Bus, Dedup, Message, Outgoing, Retry, Topic
from unibus.bus import engine_of
from unibus.driver import Envelope, GroupSpec, TopicSpec


@pytest.fixture
def spans():
    exporter = InMemorySpanExporter()
    exporter.provider = TracerProvider(shutdown_on_exit=False)
    exporter.provider.add_span_processor(SimpleSpanProcessor(exporter))
    exporter.named = lambda name: [s for s in exporter.get_finished_spans() if s.name == name]
    return exporter


@pytest.fixture
def bus(memory_url, spans):
    return Bus(memory_url, tracer_provider=spans.provider)


async def test_one_trace_runs_through_fan_out_retries_dead_letters_and_a_redrive(
    url, namespace, spans
):
    bus, mended = Bus(url, namespace=namespace, tracer_provider=spans.provider), False
    bus.subscribe("t", group="fine")(lambda value: None)

    @bus.subscribe("t", group="broken", retry=Retry(2, delay=0.05))
    async def broken(value):
        if not mended:
            raise ValueError("boom")

    async with bus.running():
        try:
            await bus.publish("t", 1, headers={f"h{n}": "v" for n in range(20)})
            await until(lambda: spans.named("dead-letter t"))
            (entry,) = await until(lambda: bus.dead_letters("t", "broken").list())
            mended = True
            await bus.dead_letters("t", "broken").redrive()
            await until(lambda: len(spans.named("process t")) == 4)
        finally:
            await bus.delete_topic("t")
    (send,) = spans.named("send t")
    others = [span for span in spans.get_finished_spans() if span is not send]
    assert {span.parent.span_id for span in others} == {send.context.span_id}
    assert entry.trace_id == f"{send.context.trace_id:032x}" and len(entry.headers) == 20
    story = [
        (span.name, span.attributes.get("unibus.outcome"), span.attributes.get("error.type"))
        for span in others
        if span.attributes["messaging.consumer.group.name"] == "broken"
    ]
    assert sorted(story, key=str) == [
        ("dead-letter t", None, None),
        ("process t", "dead", "ValueError"),
        ("process t", "done", None),
        ("process t", "retry", "ValueError"),
        ("redrive t", None, None),
    ]


async def test_spans_follow_the_conventions(bus, spans):
    bus.subscribe("t", group="g")(lambda value: None)
    async with bus.running():
        id = await bus.publish("t", 1)
        (process,) = await until(lambda: spans.named("process t"))
    (send,) = spans.named("send t")
    common = {
        "messaging.system": "memory",
        "messaging.destination.name": "t",
        "messaging.message.id": id,
        "unibus.namespace": "default",
    }
    for span, operation, kind in ((send, "send", "PRODUCER"), (process, "process", "CONSUMER")):
        names = {"messaging.operation.name": operation, "messaging.operation.type": operation}
        assert (common | names).items() <= span.attributes.items() and span.kind.name == kind
        assert span.instrumentation_scope.schema_url.endswith("/1.44.0")


@pytest.mark.parametrize("threaded", [False, True])
async def test_span_and_baggage_are_current_in_the_handler_and_never_leak(bus, spans, threaded):
    seen = {}

    def plain(name: str):
        seen[name] = baggage.get_baggage("user"), trace.get_current_span().get_span_context()

    async def coroutine(name: str):
        plain(name)

    bus.subscribe("t", group="g", concurrency=1)(plain if threaded else coroutine)
    async with bus.running():
        token = context.attach(baggage.set_baggage("user", "u1"))
        await bus.publish("t", "with")
        context.detach(token)
        await bus.publish("t", "without")
        await until(lambda: len(spans.named("process t")) == 2)
    first, second = (span.context for span in spans.named("process t"))
    assert seen == {"with": ("u1", first), "without": (None, second)}
    assert first.trace_id != second.trace_id


async def test_each_message_of_a_batch_has_its_own_spans_linked_to_the_batchs(bus, spans):
    @bus.subscribe("t", group="g", batch_size=2, batch_wait=60)
    async def handler(batch: Batch[int]): ...

    async with bus.running():
        await bus.publish_many("t", [1, 2])
        await until(lambda: len(spans.named("process t")) == 3)
    created = {span.context.span_id for span in spans.named("create t")}
    batch, *singles = spans.named("process t")
    assert {link.context.span_id for link in spans.named("send t")[0].links} == created
    assert {span.parent.span_id for span in singles} == created
    assert {link.context.span_id for link in batch.links} == {s.context.span_id for s in singles}


async def test_the_retries_of_a_message_without_a_trace_share_one(bus, spans):
    bus.subscribe("t", group="g", retry=Retry(3, delay=0.01))(lambda value: 1 / 0)
    async with bus.running():
        await engine_of(bus).runtime().publisher.send(TopicSpec("t"), [Envelope(b"1", {}, "t")])
        await until(lambda: spans.named("dead-letter t"))
    assert [span.context.trace_id for span in spans.get_finished_spans()] == [
        spans.get_finished_spans()[0].context.trace_id
    ] * 4


async def test_a_synchronous_publish_continues_the_callers_trace(bus, spans):
    def view():
        with spans.provider.get_tracer("app").start_as_current_span("request"):
            bus.sync.publish("t", 1)
        bus.sync.close()

    await asyncio.to_thread(view)
    assert spans.named("send t")[0].parent.span_id == spans.named("request")[0].context.span_id


async def test_metrics_count_each_fate_with_bounded_attributes(memory_url):
    reader = InMemoryMetricReader()
    bus = Bus(memory_url, meter_provider=MeterProvider([reader], shutdown_on_exit=False))
    dedup = Dedup(f"memory://{uuid.uuid4().hex}")

    @bus.subscribe("t", group="g", concurrency=1, retry=Retry(2, delay=0.01), dedup=dedup)
    async def handler(message: Message[str]):
        if message.payload == "fail":
            raise ValueError(message.id)

    def points():
        (resource,) = reader.get_metrics_data().resource_metrics
        return {m.name: m.data.data_points for s in resource.scope_metrics for m in s.metrics}

    async with bus:
        twins = [Outgoing("ok", id="twin")] * 2
        await bus.publish_many("t", [*twins, "fail", Outgoing("old", ttl=1e-6)])
    async with bus.running():
        await until(lambda: {"unibus.dead_letters", "unibus.backlog"} <= set(points()))
        found = points()
    totals = {
        name: sum(p.count if hasattr(p, "count") else p.value for p in series)
        for name, series in found.items()
        if not name.startswith("unibus.backlog")
    }
    assert totals == {
        "messaging.client.sent.messages": 4,
        "messaging.client.operation.duration": 1,
        "messaging.client.consumed.messages": 5,
        "messaging.process.duration": 5,
        "unibus.latency": 1,
        "unibus.retries": 1,
        "unibus.dead_letters": 1,
        "unibus.duplicates": 1,
        "unibus.expired": 1,
        "unibus.skipped": 2,
        "unibus.in_flight": 0,
    }
    assert {point.value for point in found["unibus.backlog.keys_aside"]} == {0}
    states = {point.attributes["unibus.state"] for point in found["unibus.backlog"]}
    assert states == {"ready", "in_flight", "delayed", "dead"}
    names = {name for series in found.values() for point in series for name in point.attributes}
    assert not names & {"messaging.message.id", "unibus.attempt"}


async def test_without_an_sdk_telemetry_is_skipped(memory_url):
    async with Bus(memory_url) as bus:
        assert not engine_of(bus).runtime().telemetry.on


def test_any_provider_but_the_apis_own_counts_as_an_sdk(memory_url):
    class Vendor(trace.NoOpTracerProvider): ...

    def found(**providers):
        telemetry = engine_of(Bus(memory_url, **providers)).telemetry()
        return telemetry.tracing, telemetry.metering

    assert found(tracer_provider=trace.NoOpTracerProvider()) == (False, False)
    assert found(tracer_provider=trace.ProxyTracerProvider()) == (False, False)
    assert found(meter_provider=metrics.NoOpMeterProvider()) == (False, False)
    assert found(tracer_provider=TracerProvider(shutdown_on_exit=False)) == (True, False)
    assert found(meter_provider=MeterProvider(shutdown_on_exit=False)) == (False, True)
    assert found(tracer_provider=Vendor()) == (True, False)


LATE_SDK = """
import asyncio
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, export
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from unibus import Bus

async def main():
    async with Bus("memory://") as bus:
        exporter, provider = InMemorySpanExporter(), TracerProvider()
        provider.add_span_processor(export.SimpleSpanProcessor(exporter))
        trace.set_tracer_provider(provider)
        while not exporter.get_finished_spans():
            await bus.publish("t", 1)
            await asyncio.sleep(0.1)
        print(exporter.get_finished_spans()[0].name)

asyncio.run(main())
"""


@pytest.mark.slow
def test_a_global_sdk_is_noticed_after_the_bus_has_opened():
    assert subprocess.check_output([sys.executable, "-c", LATE_SDK], timeout=60) == b"send t\n"


async def test_spans_name_the_service_and_its_address(backend, url, namespace, spans):
    bus = Bus(url, namespace=namespace, tracer_provider=spans.provider)
    bus.subscribe("t", group="g")(lambda value: None)
    async with bus.running():
        try:
            await bus.publish("t", 1)
            await until(lambda: spans.named("process t"))
        finally:
            await bus.delete_topic("t")
    server = urlsplit(url.partition("endpoint=")[2].partition("&")[0] or url)
    address = (server.hostname, server.port) if server.port else (None, None)
    systems = ("aws.sns", "aws_sqs") if backend == "sqs" else (backend, backend)
    for name, system in zip(("send t", "process t"), systems, strict=True):
        assert service_of(spans.named(name)[0].attributes) == (system, *address)


def service_of(attributes):
    return tuple(map(attributes.get, ("messaging.system", "server.address", "server.port")))


@pytest.mark.parametrize(
    ("url", "resource", "expected"),
    [
        ("amqp://user:secret@a,b", None, ("rabbitmq", "a", 5672)),
        ("amqps://a", None, ("rabbitmq", "a", 5671)),
        ("kafka://a", None, ("kafka", "a", 9092)),
        ("nats://", None, ("nats", "localhost", 4222)),
        ("sqs://eu-west-1", None, ("aws.sns", "sns.eu-west-1.amazonaws.com", 443)),
        (
            "sqs://eu-west-1",
            "arn:aws:sqs:us-east-2:123456789012:jobs",
            ("aws_sqs", "sqs.us-east-2.amazonaws.com", 443),
        ),
    ],
)
def test_a_sends_service_is_known_without_connecting(url, resource, expected, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL", raising=False)
    telemetry = engine_of(Bus(url, resources={"t": resource} if resource else {})).telemetry()
    assert service_of(telemetry.attributes("t", operation="send")) == expected


OWN = f"00-{'1' * 32}-{'2' * 16}-01"


@pytest.mark.parametrize("count", [1, 2])
async def test_a_callers_own_traceparent_is_kept_and_linked(bus, spans, count):
    bus.subscribe("t", group="g")(lambda value: None)
    async with bus.running():
        with spans.provider.get_tracer("app").start_as_current_span("request") as request:
            await bus.publish_many("t", [Outgoing(1, headers={"traceparent": OWN})] * count)
        await until(lambda: len(spans.named("process t")) == count)
    own, (send,) = int("2" * 16, 16), spans.named("send t")
    assert {span.parent.span_id for span in spans.named("process t")} == {own}
    assert [link.context.span_id for link in send.links] == [own] * count
    assert (send.kind.name, send.parent.span_id) == ("CLIENT", request.context.span_id)


async def test_a_malformed_traceparent_does_not_break_the_trace(bus, spans):
    bus.subscribe("t", group="g")(lambda value: None)
    async with bus.running():
        await bus.publish("t", 1, headers={"traceparent": "nonsense"})
        (process,) = await until(lambda: spans.named("process t"))
    assert process.parent.span_id == spans.named("send t")[0].context.span_id


@pytest.mark.parametrize("batched", [False, True])
async def test_a_failed_spans_description_is_the_errors_message(bus, spans, batched):
    async def single(value: int):
        raise ValueError("no such card")

    async def batch(values: Batch[int]):
        raise ValueError("no such card")

    options = {"batch_size": 1} if batched else {}
    bus.subscribe("t", group="g", retry=Retry(1), **options)(batch if batched else single)
    async with bus.running():
        await bus.publish("t", 1)
        await until(lambda: spans.named("dead-letter t"))
    found = [(s.attributes["error.type"], s.status.description) for s in spans.named("process t")]
    assert found == [("ValueError", "no such card")] * (1 + batched)


@pytest.fixture
def metered(memory_url):
    reader = InMemoryMetricReader()
    bus = Bus(memory_url, meter_provider=MeterProvider([reader], shutdown_on_exit=False))

    def points(name):
        resources = data.resource_metrics if (data := reader.get_metrics_data()) else ()
        found = (m for r in resources for scope in r.scope_metrics for m in scope.metrics)
        return [point for m in found if m.name == name for point in m.data.data_points]

    return bus, points


async def test_a_backlog_near_its_retention_shows_in_the_age_gauge_and_in_health(metered):
    (bus, points), free = metered, asyncio.Event()
    topic = Topic("t", retention=4)

    @bus.subscribe(topic, group="g", concurrency=1)
    async def slow(value):
        await free.wait()

    async def warning():
        return (await bus.health()).warnings.get("t/g")

    async with bus.running():
        await bus.publish_many(topic, range(10))
        assert "oldest waiting message" in await until(warning)
        (point,) = points("unibus.backlog.age")
        assert point.value > 3 and point.attributes["messaging.consumer.group.name"] == "g"
        assert (await bus.health()).ok
        free.set()
        await until(lambda: not any(point.value for point in points("unibus.backlog.age")))


async def test_keys_that_are_aside_show_in_a_gauge(metered):
    (bus, points), topic = metered, Topic("t", ordered=True, retention=4)

    @bus.subscribe(topic, group="g", retry=Retry(1))
    async def fail(value):
        raise ValueError

    async with bus.running():
        for key in "aab":
            await bus.publish(topic, 1, key=key)
        await until(lambda: [p.value for p in points("unibus.backlog.keys_aside")] == [2])


async def test_a_loss_that_an_adapter_reports_is_counted_and_warned_of(metered):
    bus, points = metered
    async with bus:
        notices = engine_of(bus).runtime().connection.transport.config.notices
        for count in (40, None):
            notices.lost(GroupSpec(TopicSpec("t"), "g"), count, "retention")
        assert "at least 41" in (await bus.health()).warnings["t/g"]
    (point,) = points("unibus.lost")
    assert (point.value, point.attributes["messaging.consumer.group.name"]) == (41, "g")


@pytest.mark.parametrize("reason", ["lost", "stopped"])
async def test_cancelled_handlers_are_counted_and_share_a_line_of_the_log(metered, caplog, reason):
    (bus, points), running = metered, []

    @bus.subscribe("t", group="g")
    async def endless(number: int):
        running.append(number)
        if len(running) <= 7:
            await asyncio.Event().wait()

    async with bus.running():
        await bus.publish_many("t", [Outgoing(n, id=f"m{n}") for n in range(7)])
        await until(lambda: len(running) == 7)
        (subscriber,) = engine_of(bus).worker().subscribers
        if reason == "lost":
            await subscriber.keepers[0].session.receiver.close()
            await until(lambda: len(running) == 14)
        else:
            await subscriber.stop(0)
    (point,) = points("unibus.cancelled")
    assert (point.value, point.attributes["unibus.reason"]) == (7, reason)
    (line,) = [line for line in caplog.messages if "cancelled the handler" in line]
    assert "t/g: cancelled the handler of 'm0', 'm1', 'm2', 'm3', 'm4' and 2 more, because" in line


async def test_an_intended_delay_is_no_latency_and_a_long_one_begins_a_trace(memory_url, spans):
    reader = InMemoryMetricReader()
    meters = MeterProvider([reader], shutdown_on_exit=False)
    bus = Bus(memory_url, tracer_provider=spans.provider, meter_provider=meters)
    bus.subscribe("t", group="g", retry=Retry(2, delay=0.01))(
        lambda _: 1 / len(spans.named("process t"))
    )
    async with bus.running():
        with spans.provider.get_tracer("t").start_as_current_span("earlier") as earlier:
            headers = {"ce-time": "2020-01-01T00:00:00Z", "ce-type": "x", "ce-partitionkey": "k"}
            propagate.inject(headers)
        headers["unibus-not-before"] = datetime.now(UTC).isoformat()
        await (
            engine_of(bus).runtime().publisher.send(TopicSpec("t"), [Envelope(b"1", headers, "1")])
        )
        await until(lambda: len(spans.named("process t")) == 2)
    for span in spans.named("process t"):
        assert span.parent is None and span.links[0].context.span_id == earlier.context.span_id
        assert (span.attributes["unibus.key"], span.attributes["cloudevents.event_type"]) == (
            "k",
            "x",
        )
    found = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    (latency,) = next(m for m in found if m.name == "unibus.latency").data.data_points
    assert latency.count == 1 and latency.sum < 86_400
