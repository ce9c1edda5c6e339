"""Promise 10: what goes in comes out."""

import itertools
import random
from typing import Any

from unibus import InvalidMessage, MessageTooLarge, Outgoing, PublishRefused, Retry, Topic
from unibus.testing.contract.checks import check, equal, raises, show
from unibus.testing.contract.harness import GROUP, Harness, failing, failing_if
from unibus.testing.contract.registry import case

BODIES = [
    b"",
    b"\x00",
    b" padded \r\n",
    bytes(range(256)),
    "héllo 🌍 \ufffe\uffff".encode(),
    b"\xed\xa0\x80",
    b"aGVsbG8=",
    b"<a>&amp;\r</a>",
    b"null",
    b'{"Type": "Notification", "TopicArn": "arn:aws:sns:::t", "MessageId": "1", "Message": "x"}',
    b'{"specversion": "1.0", "id": "x", "source": "/s", "type": "t", "data": 1}',
]

HEADERS = [
    {"Status": "404", "Description": "No Messages", "CC": "a", "BCC": "b"},
    {"Nats-Msg-Id": "same"},
    {"Nats-Msg-Id": "same", "Nats-Expected-Stream": "other", "Nats-Rollup": "all"},
    {"x-death": "none", "x-delivery-count": "99", "x-first-death-queue": "q"},
    {"AWS.Trace": "a", "Amazon.x": "b", ".dot": "c", "two..dots": "d", "dot.": "e"},
    {"ce-id": "mine", "ce_id": "also mine", "ce_x": "1", "ce-x": "2", "ce-partitionkey": "p"},
    {"content-type": "application/cloudevents+json", "Content-Type": "text/plain"},
    {"a: b": "c", "a b": "d", " a ": "e", ":": "f", "\"'\\%": "g"},
    {"n" * 199 + "1": "one", "n" * 199 + "2": "two"},
    {"name": "lower", "Name": "title", "NAME": "upper"},
    {"empty": "", "blank": " ", "padded": "  x\t ", "beside": "plain"},
    {"lines": "a\r\nInjected: b\r\n\r\n", "nul": "a\x00b", "controls": "\x01\x1b\x7f\x85"},
    {"accent": "café", "emoji": "👩‍🚀", "odd": "\u2028\uffff", "percent": "%41%", "by": "plain"},
    {"number": "007", "boolean": "true", "json": '{"a": [1]}', "long": "v" * 8000},
    {f"header-{n}": f"value {n}" for n in range(60)},
    {f"h{n}": "é" for n in range(20)}
    | {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01", "tracestate": "vendor=1"},
]

TEXTS = ["plain", " padded ", "a\r\nb", "a\x00b", "é🔑", "%41", "a.*.>#", "x" * 1024, "🔑" * 256]


async def awkward_headers_bytes_keys_and_ids_survive_retry_and_redrive(h: Harness) -> None:
    items = [Outgoing(b"{}", id=f"h{n}", headers=dict(each)) for n, each in enumerate(HEADERS)]
    items += [Outgoing(body, id=f"b{n}") for n, body in enumerate(BODIES)]
    items += [Outgoing(b"", id=text, key=text) for text in TEXTS]
    await _full_journey(h, h.topic(), items)


@case("ordering")
async def an_ordered_topic_carries_the_same_bytes_headers_and_keys(h: Harness) -> None:
    parts = zip(HEADERS, itertools.cycle(BODIES), itertools.cycle(TEXTS))
    items = [
        Outgoing(
            body, id=f"m{n}", key=f"{n}{key[2:]}" if n >= len(TEXTS) else key, headers=dict(headers)
        )
        for n, (headers, body, key) in enumerate(parts)
    ]
    await _full_journey(h, h.topic(ordered=True), items, delay=0.02)


@case(alone=True)
async def the_largest_message_survives_retry_dead_letter_and_redrive(h: Harness) -> None:
    topic = h.topic(".a", partitions=1)
    # Text and binary, since a backend may have to encode one of them.
    items = []
    for id, pattern in ("text", b"0123456789"), ("binary", random.Random(0).randbytes(100_003)):
        fields: dict[str, Any] = {"id": id, "key": "k", "headers": HEADERS[-1]}
        items.append(Outgoing(await _largest_body(h, pattern, fields), **fields))
    await _full_journey(h, topic, items, error="💥\n" * 20_000)


@case(alone=True)
async def headers_that_are_too_large_or_cannot_be_carried_get_a_message_refused(h: Harness) -> None:
    topic = h.topic(".a", partitions=1)
    body = await _largest_body(h, b"x", {"id": "m"})
    _, history = await h.work(topic)
    with raises(MessageTooLarge, "A body at the limit, with more headers") as caught:
        await h.client.publish(topic, body, id="m", headers={"more": "x" * 2000})
    text, limit = str(caught.error), caught.error.limit
    check(str(limit) in text.replace(",", ""), f"The error does not give the limit: {text}")
    with raises(PublishRefused, "A megabyte of headers"):
        await h.client.publish(topic, b"", headers={f"h{n}": "x" * 10_000 for n in range(105)})
    refused: list[dict[Any, Any]] = [{"h": value} for value in (1, None, b"x", ["a"], "\ud800")]
    refused += [{name: "v"} for name in ("", "é", "a\nb", 1, "unibus-attempt", "Unibus-X")]
    for headers in refused:
        with raises(InvalidMessage, f"Publishing with the headers {headers!a}"):
            await h.client.publish(topic, b"", headers=headers)
    await h.ran_only(topic, history, [])


async def _largest_body(h: Harness, pattern: bytes, fields: dict[str, Any]) -> bytes:
    """Come down on the limit from above, on a topic that has no group."""
    topic = h.topic(".b", partitions=1)
    size, refused = h.capabilities.max_message_bytes, False
    while True:
        body = (pattern * (size // len(pattern) + 1))[:size]
        try:
            await h.client.publish(topic, body, **fields)
        except MessageTooLarge as error:
            # A byte of body counts for at most two, so this never steps past the largest.
            size -= max(1, (error.size - error.limit) // 2)
            refused = True
        else:
            if refused:
                return body
            check(size < 2**27, f"A body of {size} bytes was accepted: no limit is in force.")
            size *= 2


async def _full_journey(
    h: Harness, topic: Topic[Any], items: list[Any], *, error: str = "boom", delay: float = 0.3
) -> None:
    """Fail each message twice, redrive it, and compare it with the original at every stage."""
    sent = {item.id: (item.payload, item.key, dict(item.headers or {})) for item in items}
    mended = False
    fail_until_mended = failing_if(lambda _: not mended, error)

    def compare(stage: str, id: str, body: bytes, key: str | None, headers: Any) -> None:
        check(id in sent, f"The id {show(id)} {stage} is none that was published.")
        equal(body, sent[id][0], f"The body of {show(id)} {stage}")
        equal(key, sent[id][1], f"The key of {show(id)} {stage}")
        equal(dict(headers), sent[id][2], f"The headers of {show(id)} {stage}")

    _, history = await h.work(topic, fail_until_mended, retry=Retry(attempts=2, delay=delay))
    await h.client.publish_many(topic, items)
    await h.until(lambda: len(history.runs) >= 2 * len(sent), "every message to fail twice")
    for run in history.runs:
        compare(f"on attempt {run.attempt}", run.id, run.body, run.key, run.headers)
    for entry in await h.dead(topic, len(sent)):
        compare("as a dead letter", entry.id, entry.body, entry.key, entry.headers)
    mended = True
    equal(await h.client.dead_letters(topic, GROUP).redrive(), len(sent), "The number redriven")
    await h.handled(history, sent)
    for run in history.runs[2 * len(sent) :]:
        compare("after the redrive", run.id, run.body, run.key, run.headers)


async def a_body_over_the_limit_survives_fan_out_retry_and_redrive(h: Harness) -> None:
    topic, bus = h.topic(), h.bus(blob_store=h.folder.as_uri())
    body = random.Random(0).randbytes(h.capabilities.max_message_bytes + 1)
    healthy = h.subscribe(bus, topic, group="healthy")
    broken = h.subscribe(bus, topic, failing(), group="broken", retry=Retry(2, delay=0.05))
    await h.start(bus)
    await bus.publish(topic, body, id="large")
    await h.handled(healthy, ["large"])
    await h.dead(topic, 1, "broken")
    dead_letters = bus.dead_letters(topic, "broken")
    (entry,) = await dead_letters.list()
    equal(await dead_letters.redrive(), 1, "The count of the redrive")
    await h.until(lambda: len(broken.runs) == 4, "two more attempts")
    bodies = [entry.body, *(run.body for run in healthy.runs + broken.runs)]
    equal([copy == body for copy in bodies], [True] * 6, "Which copies of the body are whole")
