"""asyncapi and schema check."""

import datetime
import decimal
import enum
import json
import subprocess
import uuid
from pathlib import Path
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field, create_model

from localbrokers.node import node, npm
from support.prerequisites import required
from unibus import Bus, Topic
from unibus._admin.schema.asyncapi import describe
from unibus._admin.schema.changes import breaking_changes

PARSER = "3.6.6"
PARSE = """
const {Parser} = require("@asyncapi/parser");
(async () => {
  for (const text of JSON.parse(require("fs").readFileSync(0, "utf8"))) {
    const {document, diagnostics} = await new Parser().parse(text);
    const errors = diagnostics.filter(d => d.severity === 0).map(d => `${d.path}: ${d.message}`);
    console.log(JSON.stringify([errors, document ? document.operations().length : null]));
  }
})();
"""
APP = """
    import datetime, decimal, enum
    from typing import Annotated, Generic, Literal, TypeVar
    from pydantic import BaseModel, Field
    from unibus import Batch, Bus, Message, Topic, event

    class Size(enum.Enum):
        small = "s"
        large = "l"

    class Card(BaseModel):
        kind: Literal["card"]

    class Cash(BaseModel):
        kind: Literal["cash"]

    class Line(BaseModel):
        price: decimal.Decimal
        parts: list["Line"] = []

    class Order(BaseModel):
        order_id: str = Field(alias="orderId", pattern="^o")
        size: Size = Size.small
        at: datetime.datetime | None = None
        place: tuple[float, float]
        lines: list[Line]
        payment: Card | Cash = Field(discriminator="kind")
        discriminator: dict[str, Annotated[int, Field(gt=0)]] = {}

    T = TypeVar("T")

    class Page(BaseModel, Generic[T]):
        items: list[T]

    class Brief(BaseModel):
        lines: list[Line]

    @event("shop/paid ~1")
    class Paid(BaseModel): ...

    payments = Topic("payments", Paid)

    class Opaque: ...

    class Codec:
        content_type = "application/x-protobuf"

    bus = Bus()
    orders = Topic("shop.orders", Order, key="order_id", ordered=True)
    pages = Topic("pages", Page[Order])

    @bus.subscribe(orders, group="billing")
    def bill(order):
        "Charge for an order."

    @bus.subscribe(orders, group="stock")
    def stock(orders: Batch[Brief]): ...

    @bus.subscribe(payments, group="billing")
    def paid(payment): ...

    @bus.subscribe("raw", group=None)
    def raw(message: Message[bytes]): ...

    @bus.subscribe(Topic("proto", Opaque, codec=Codec()), group="billing")
    def proto(message): ...
"""


@pytest.fixture(scope="module")
def parse():
    """The official parser, from npm. Gives each document's errors and number of operations."""
    with required():
        program, home = node(), npm("@asyncapi/parser", PARSER)

    def parse(*documents):
        given = json.dumps(documents)
        out = subprocess.check_output([program, "-e", PARSE], cwd=home, input=given, text=True)
        return [json.loads(line) for line in out.splitlines()]

    return parse


def test_the_official_parser_accepts_the_document(unibus, write, parse):
    write("app.py", APP)
    example = Path(__file__).parents[3] / "examples" / "video_platform" / "app.py"
    write("videos.py", example.read_text())
    rich = unibus("asyncapi", "app:bus", "--url", "amqp://me:secret@127.0.0.1/").out
    plain = unibus("asyncapi", "videos:bus").out
    *accepted, (errors, _) = parse(rich, plain, plain.replace('"receive"', '"take"'))
    assert accepted == [[[], 5], [[], 4]]
    assert errors, "The parser accepts anything."
    assert "secret" not in rich


def test_the_document_has_each_topic_group_and_model(unibus, write):
    write("app.py", APP)
    (document,) = unibus("asyncapi", "app:bus", "--json").records
    channels, operations = document["channels"], document["operations"]
    assert list(channels) == ["pages", "payments", "proto", "raw", "shop.orders"]
    assert [m["name"] for m in channels["shop.orders"]["messages"].values()] == ["Order", "Brief"]
    assert channels["proto"]["messages"]["message"]["contentType"] == "application/x-protobuf"
    assert operations["shop.orders.billing"]["description"] == "Charge for an order."
    assert "orderId" in document["components"]["schemas"]["Order"]["required"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_check_passes_until_a_model_breaks_and_then_names_the_field(
    unibus, write, folder, encoding
):
    write("app.py", APP)
    (folder / "old.json").write_text(unibus("asyncapi", "app:bus").out, encoding)
    assert unibus("schema", "check", "old.json", "app:bus").status == 0
    write("app.py", APP.replace("price: decimal.Decimal", "price: decimal.Decimal; tax: int"))
    result = unibus("schema", "check", "old.json", "app:bus")
    assert "breaking change" in result.error
    assert (
        "shop.orders, field lines[].tax: it was absent and is now required "
        "(breaks existing producers)"
    ) in result.out.splitlines()


@pytest.mark.parametrize("text", ["", "[]", '{"asyncapi": "3.0.0", "channels": {"a": 1}}'])
def test_an_old_document_that_is_none_is_a_short_error(unibus, write, text):
    write("app.py", APP)
    write("old.json", text)
    assert "unibus asyncapi" in unibus("schema", "check", "old.json", "app:bus").error


def model(name="M", extra=None, **fields):
    fields = {n: f if isinstance(f, tuple) else (f, ...) for n, f in fields.items()}
    return create_model(name, __config__=ConfigDict(extra=extra), **fields)


def document(topic, **handlers):
    bus = Bus("memory://")
    for group, annotation in handlers.items():

        def handle(message): ...

        handle.__annotations__["message"] = annotation
        bus.subscribe(topic, group=group)(handle)
    return describe(bus, {topic.name: topic}, title="", version="")


def broken(old, new):
    return sorted({f"{change.breaks}: {change.field}" for change in breaking_changes(old, new)})


def limited(kind, **limits):
    return Annotated[kind, Field(**limits)]


def tagged(*variants):
    union = variants[0]
    for variant in variants[1:]:
        union |= variant
    return limited(union, discriminator="kind")


CARD, CASH, GIFT = (model(n, kind=Literal[n], amount=int) for n in ("Card", "Cash", "Gift"))
AB, ABC = enum.Enum("E", {"a": "a", "b": "b"}), enum.Enum("E", {"a": "a", "b": "b", "c": "c"})


@pytest.mark.parametrize(
    ("wide", "narrow", "path"),
    [
        (float, int, "x"),
        (int | None, int, "x"),
        (int | str, str, "x"),
        (Any, int, "x"),
        (ABC, AB, "x"),
        (str, AB, "x"),
        (bool, Literal[True], "x"),
        (str, uuid.UUID, "x"),
        (str, datetime.datetime, "x"),
        (int, limited(int, ge=0), "x"),
        (limited(float, le=1), limited(float, lt=1), "x"),
        (limited(int, multiple_of=2), limited(int, multiple_of=4), "x"),
        (limited(str, max_length=9), limited(str, max_length=8), "x"),
        (limited(str, pattern="^[ab]$"), AB, "x"),
        (list[int], limited(list[int], min_length=1), "x"),
        (list[int], set[int], "x"),
        (list[int], tuple[int, int], "x"),
        (list[float], list[int], "x[]"),
        (tuple[str, float], tuple[str, int], "x[1]"),
        (dict[str, float], dict[str, int], "x.*"),
        (dict[str, int], dict[AB, int], "x.(keys)"),
        (dict[str, int], dict[limited(str, pattern="^a"), int], "x.(keys)"),
        (list[model(y=float)] | None, list[model(y=int)] | None, "x[].y"),
        (model(y=(int, 0)), model(y=int), "x.y"),
        (tagged(CARD, CASH, GIFT), tagged(CARD, CASH), "x"),
        (
            tagged(CARD, model("Cash", kind=Literal["Cash"], amount=float)),
            tagged(CARD, CASH),
            "x.amount",
        ),
    ],
)
def test_narrowing_breaks_producers_and_widening_breaks_consumers(wide, narrow, path):
    wide, narrow = (document(Topic("t", model("Outer", x=kind))) for kind in (wide, narrow))
    assert broken(wide, narrow) == [f"producers: {path}"]
    assert broken(narrow, wide) == [f"consumers: {path}"]
    assert broken(wide, wide) == broken(narrow, narrow) == []


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (model(a=int), model(a=int, b=(int, 0)), []),
        (model(a=int, b=(int, 0)), model(a=int), []),
        (model(a=int), model("Renamed", a=limited(int, description="new")), []),
        (model(a=limited(int, gt=0)), model(a=limited(int, ge=1)), []),
        (model(a=AB), model(a=Literal["b", "a"]), []),
        (model(a=decimal.Decimal), model(a=decimal.Decimal), []),
        (model(a=int), model(b=limited(int, alias="a")), []),
        (model(a=int, extra="allow"), model(a=int, b=(int, 0), extra="allow"), []),
        (model(a=int), model(a=int, b=int), ["producers: b"]),
        (model(a=int, b=int), model(a=int), ["consumers: b"]),
        (model(a=int), model(b=int), ["consumers: a", "producers: b"]),
        (model(a=int), model(a=str), ["consumers: a", "producers: a"]),
        (model(a=Literal[1]), model(a=Literal[True]), ["consumers: a", "producers: a"]),
        (model(a=int, extra="forbid"), model(a=int, b=(int, 0)), ["consumers: b"]),
        (model(a=int, b=(int, 0)), model(a=int, extra="forbid"), ["producers: b"]),
        (model(a=int), None, ["consumers: "]),
    ],
)
def test_fields_that_come_and_go(old, new, expected):
    assert broken(document(Topic("t", old)), document(Topic("t", new))) == expected


def test_a_model_that_contains_itself_is_compared_once():
    def tree(kind):
        class Node(BaseModel):
            children: list["Node"]
            value: kind

        return document(Topic("t", Node))

    assert broken(tree(int), tree(int)) == []
    assert broken(tree(float), tree(int)) == ["producers: value"]


def test_a_handlers_own_model_is_held_against_what_producers_send():
    typed, bare = Topic("t", model(a=int, b=int)), Topic("t")
    a, ab, ac = model(a=int), model(a=int, b=int), model(a=int, c=int)
    assert broken(document(typed, g=a), document(typed, g=ab)) == []
    assert broken(document(typed, g=a), document(typed, g=ac)) == ["producers: c"]
    assert broken(document(typed, g=ac), document(typed, g=ac)) == []
    assert broken(document(bare, g=a), document(bare, g=ab)) == ["producers: b"]
    assert broken(document(bare, g=ab), document(bare, g=a)) == []


@pytest.mark.parametrize("new", [Topic("renamed"), Topic("t", ordered=True)])
def test_a_topic_that_is_gone_or_has_another_shape_breaks_both(new):
    assert broken(document(Topic("t")), document(new)) == ["producers and consumers: "]


@pytest.mark.parametrize(
    ("url", "host", "protocol"),
    [
        ("amqp://broker:5672/", "broker:5672", "amqp"),
        ("amqps://broker/", "broker", "amqps"),
        ("sqs://eu-west-1?endpoint=http://127.0.0.1:1", "127.0.0.1", "sqs"),
    ],
)
def test_the_server_has_its_real_host_and_protocol(url, host, protocol):
    (server,) = describe(Bus(url), {}, title="t", version="1")["servers"].values()
    assert (server["host"], server["protocol"]) == (host, protocol)
