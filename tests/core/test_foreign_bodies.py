"""Other producers' labels and bytes."""

import functools
import gzip
import tracemalloc
from decimal import Decimal
from typing import Any

import pytest
from pydantic import BaseModel

from support.waiting import until
from unibus import Retry
from unibus._codec import decoder_for, explain, wire
from unibus.bus import engine_of
from unibus.driver import Envelope, Header, TopicSpec

JSON = {"content-type": "application/json"}
GZIP = {"content-encoding": "gzip"}
LATIN = {"content-type": 'text/plain; Charset="ISO-8859-1"'}
TOMBSTONE = {Header.TOMBSTONE: "1"}
EVENT = b'{"specversion": "1.0", "id": "1", "source": "/s", "type": "x"%s}'
STRUCTURED = {"content-type": "application/cloudevents+json"}
LONG = "1.000000000000000001"

# The time in the header would give the cases other ids in each process.
compress = functools.partial(gzip.compress, mtime=0)


class Price(BaseModel):
    exact: Decimal
    rough: float = 0
    other: Any = None


def read(model, body, headers):
    headers, body = wire.unwrapped(headers, body, 2**20)
    return decoder_for(model, None, "t", 2**20)(body, headers)


@pytest.mark.parametrize(
    ("model", "body", "headers", "payload"),
    [
        (int, compress(b"1"), JSON | GZIP, 1),
        (None, compress(b"1") + compress(b"2"), JSON | GZIP, 12),
        (int, compress(b"1"), {"Content-Encoding": "GZIP"}, 1),
        (str, compress(b"\xe9"), LATIN | GZIP, "é"),
        (int, b"1", JSON | GZIP, 1),
        (bytes, packed := compress(b"1"), JSON | GZIP, packed),
        (None, packed, {"content-type": "application/octet-stream"} | GZIP, packed),
        (str, b"\xc3\xa9", LATIN, "Ã©"),
        (str | None, b"\xe9", LATIN, "é"),
        (str, '"é"'.encode("utf-16"), {"content-type": "application/json;charset=utf-16"}, "é"),
        (None, b'"\xe9"', {"Content-Type": "application/json; charset=latin1"}, "é"),
        (int, b"\xef\xbb\xbf1", JSON, 1),
        (Decimal, LONG.encode(), JSON, Decimal(LONG)),
        (list[Decimal | None], b"[1e-400,null,0.1]", {}, [Decimal("1e-400"), None, Decimal("0.1")]),
        (
            Price,
            f'{{"exact": {LONG}, "rough": {LONG}, "other": {LONG}}}'.encode(),
            JSON,
            Price(exact=Decimal(LONG), rough=1, other=1.0),
        ),
        (Price, EVENT % f', "data": {{"exact": {LONG}}}'.encode(), {}, Price(exact=LONG)),
        (None, EVENT % b"", STRUCTURED, b""),
        (Price | None, EVENT % b"", STRUCTURED, None),
        (Price | None, b"", {"ce-specversion": "1.0"}, None),
        (int, compress(EVENT % b', "data": 1'), STRUCTURED | GZIP, 1),
        (
            str,
            EVENT % ', "data": "é", "datacontenttype": "text/plain; charset=latin1"'.encode(),
            {},
            "é",
        ),
        (Price | None, b"", TOMBSTONE, None),
        (Price | None, b"", TOMBSTONE | JSON, None),
        (bytes, b"", TOMBSTONE, b""),
    ],
)
def test_a_body_is_read_as_it_is_labelled(model, body, headers, payload):
    assert read(model, body, headers) == payload


@pytest.mark.parametrize(
    ("model", "body", "headers", "cause"),
    [
        (int, compress(b"1")[:-3], JSON | GZIP, "damaged or cut short"),
        (int, compress(b"1"), JSON, "Invalid JSON"),
        (str, b"\xe9", {"content-type": "text/plain"}, "not utf-8 at byte 0"),
        (str, b"a", {"content-type": "text/plain; charset=klingon"}, "'klingon' is unknown"),
        (str, b"a", {"content-type": "text/plain; charset=punycode"}, "'punycode' is unknown"),
        (str, b"a", {"content-type": "text/plain; charset=zlib"}, "'zlib' is unknown"),
        (Price, b"", TOMBSTONE, "tombstone"),
        (Price | None, b"", {}, "Invalid JSON"),
    ],
)
def test_what_cannot_be_read_names_its_cause(model, body, headers, cause):
    with pytest.raises(ValueError) as caught:
        read(model, body, headers)
    assert cause in explain(caught.value)


def test_a_gzip_bomb_is_refused_before_it_is_unpacked():
    bomb = compress(b" " * 2**22) * 250
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="max_body_bytes"):
            read(int, bomb, JSON | GZIP)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


async def test_a_tombstone_is_still_one_after_a_retry_and_a_redrive(bus):
    got = []

    @bus.subscribe("t", group="g", retry=Retry(2, delay=0.01))
    async def apply(change: Price | None):
        got.append(change)
        assert len(got) > 2

    async with bus.running():
        send = engine_of(bus).runtime().publisher.send
        assert not any(await send(TopicSpec("t"), [Envelope(b"", dict(TOMBSTONE), "1")]))
        await until(lambda: bus.dead_letters("t", "g").list())
        await bus.dead_letters("t", "g").redrive()
        await until(lambda: len(got) == 3)
    assert got == [None] * 3
