"""A payload arrives as it was published, or is refused, or has been warned of."""

import dataclasses
import json
import math
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasGenerator,
    AliasPath,
    BaseModel,
    ConfigDict,
    Field,
    SecretStr,
    computed_field,
    create_model,
    field_serializer,
)
from pydantic.alias_generators import to_camel
from pydantic_core import PydanticCustomError

from support.payloads import arrived, sent
from unibus import InvalidMessage, Topic
from unibus._codec import decoder_for, explain
from unibus._codec.encoding import JsonWriter


def model(config=None, **fields):
    return create_model("Sample", __config__=ConfigDict(**config or {}), **fields)


class Opened(BaseModel):
    door: str


class Closed(BaseModel):
    door: str


class Slammed(Closed):
    force: int = 0


class Job(BaseModel):
    dry_run: bool = Field(False, serialization_alias="dryRun")


CAMEL = {"alias_generator": AliasGenerator(serialization_alias=to_camel), "extra": "forbid"}
EQUAL = [
    Job(dry_run=True),
    model(n=(int, Field(0, validation_alias="N")))(N=1),
    model(n=(int, Field(0, validation_alias=AliasPath("a", 0))))(a=[1]),
    model(n=(int, Field(0, validation_alias=AliasChoices("a", "b"))))(b=1),
    model(CAMEL, dry_run=(bool, False))(dry_run=True),
    model(CAMEL | {"strict": True}, due_at=datetime)(due_at=datetime(2020, 1, 1, tzinfo=UTC)),
    model({"alias_generator": to_camel}, dry_run=(bool, False))(dryRun=True),
    model(jobs=dict[str, list[Job | None]])(jobs={"a": [None, Job(dry_run=True)]}),
    model(either=Opened | Job)(either=Job(dry_run=True)),
    model({"ser_json_inf_nan": "strings"}, x=float | None)(x=math.inf),
    model({"ser_json_inf_nan": "constants"}, x=float, s=str)(x=-math.inf, s="NaN Infinity"),
    model({"ser_json_bytes": "base64", "val_json_bytes": "base64"}, b=bytes)(b=b"\xff"),
    model(price=Decimal)(price=Decimal("1.000000000000000001")),
]


@pytest.mark.parametrize("payload", EQUAL, ids=repr)
@pytest.mark.parametrize("typed", [True, False])
def test_it_arrives_equal_and_nothing_is_said(payload, typed, caplog):
    topic = Topic("t", type(payload) if typed else None)
    assert arrived(topic, payload, type(payload)) == payload
    json.loads(sent(topic, payload).body, parse_constant=pytest.fail)
    assert caplog.messages == []


def test_an_alias_keeps_its_bytes_and_a_computed_field_stays_unsent(caplog):
    class Square(Job):
        @computed_field
        def area(self) -> int:
            return 4

    assert sent(Topic("t", Square), Square(dry_run=True)).body == b'{"dryRun":true}'
    assert caplog.messages == []


@pytest.mark.parametrize("union", [Opened | Closed, Annotated[Opened | Closed | None, "doors"]])
def test_a_member_of_a_union_keeps_its_class(union, caplog):
    topic = Topic("t", union)
    for payload in (Opened(door="a"), Closed(door="a")):
        assert arrived(topic, payload) == payload
        envelope = sent(topic, payload)
        assert (envelope.body, envelope.headers["ce-type"]) == (b'{"door":"a"}', "t")
    assert caplog.messages == []


def test_bytes_in_a_union_stay_bytes():
    assert arrived(Topic("t", bytes | int), b"12") == b"12"


@dataclasses.dataclass
class Point:
    x: int


@dataclasses.dataclass
class Point3(Point):
    z: int


class Rounded(BaseModel):
    n: float

    @field_serializer("n")
    def whole(self, n):
        return round(n)


def own(payload):
    return type(payload), payload


CHANGED = [
    (Closed, Slammed(door="a", force=9), '"force" belongs to the subclass Slammed', "@event"),
    (Opened | Closed, Slammed(door="a"), '"force" belongs to the subclass', "@event"),
    (Point, Point3(1, 2), '"z" belongs to the subclass Point3', "@event"),
    (list[Closed], [Slammed(door="a")], '"[].force" belongs', "Name that class"),
    (*own(model(d=Closed)(d=Slammed(door="a"))), '"d.force" belongs', "Name that class"),
    (*own(model(d=Opened | Closed)(d=Closed(door="a"))), '"d" is a Closed', "Literal"),
    (*own(model(pin=SecretStr)(pin="hunter2")), '"pin" is a secret', "get_secret_value"),
    (None, model(pin=SecretStr)(pin="hunter2"), '"pin" is a secret', "get_secret_value"),
    (None, [model(pin=SecretStr)(pin="hunter2")], '"pin" is a secret', "get_secret_value"),
    (None, {"hunter2": SecretStr("hunter2")}, '"[]" is a secret', "get_secret_value"),
    (*own(model(s=(str, Field("", exclude=True)))(s="hunter2")), '"s" is excluded', "Remove"),
    (*own(model(s=(str, Field(exclude=True)))(s="hunter2")), '"s" cannot be read', "dead-letter"),
    (*own(model({"ser_json_bytes": "base64"}, b=bytes)(b=b"a")), '"b" arrives still', "val_json"),
    (*own(model(x=Any)(x=datetime(2020, 1, 1))), '"x" is a datetime', "Annotate"),
    (*own(model(n=(int, None))()), '"n" cannot be read back', "valid instance"),
    (*own(Rounded(n=1.25)), '"n" arrives with another value', "serializers"),
]


@pytest.mark.parametrize(("kind", "payload", "what", "mend"), CHANGED, ids=lambda x: str(x)[:20])
def test_a_change_is_warned_of_once_and_nothing_hidden_is_sent(kind, payload, what, mend, caplog):
    topic = Topic("t", kind)
    bodies = {sent(topic, payload).body for _ in range(3)}
    (warning,) = caplog.messages
    assert warning.startswith('Topic "t": the field ') and what in warning and mend in warning
    (body,) = bodies
    assert b':"hunter2' not in body and b"force" not in body and "hunter2" not in warning


def test_a_subclass_that_is_defined_after_the_first_message_is_noticed(caplog):
    inner = model(n=int)
    topic = Topic("t", outer := model(inner=inner))
    sent(topic, outer(inner=inner(n=1)))
    sent(topic, outer(inner=create_model("Later", __base__=inner, m=int)(n=1, m=2)))
    assert len(caplog.messages) == 1 and '"inner.m"' in caplog.text


def changed(payload, **values):
    return payload.model_copy(update=values)


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (model(x=float | None)(x=math.inf), '"x" is NaN or infinite'),
        (model(x=list[float])(x=[math.nan]), r'"x\[\]" is NaN or infinite'),
        (model(x=dict[str, Any])(x={"a": math.nan}), "is NaN or infinite"),
        (model(b=bytes)(b=b"\xff"), "base64"),
        (changed(Opened(door="a"), door=None), "door: Input should be a valid string"),
        (changed(Opened(door="a"), door=5), "door: Input should be a valid string"),
        (changed(model(n=(int, Field(ge=1)))(n=1), n=0), "n: Input should be greater"),
        (changed(model(n=Literal[1, 2])(n=1), n=3), "n: Input should be 1 or 2"),
        (Opened.model_construct(), "door: Field required"),
        (model(o=Opened).model_construct(o=Opened.model_construct()), "o.door: Field required"),
        (Point("one"), "x: Input should be a valid integer"),
    ],
)
def test_what_no_handler_could_read_is_refused(payload, cause):
    with pytest.raises(InvalidMessage, match=cause):
        sent(Topic("t", type(payload)), payload)


def test_plain_data_is_valid_json_too():
    topic = Topic("t")
    assert sent(topic, [math.inf, "NaN"]).body == b'[1e999,"NaN"]'
    assert arrived(topic, [-math.inf]) == [-math.inf]
    with pytest.raises(InvalidMessage, match="NaN"):
        sent(topic, {"x": math.nan})


def test_an_ordinary_model_is_not_read_back(monkeypatch):
    line = model(sku=str, price=float)
    order = model(
        id=(int, Field(gt=0)),
        at=datetime,
        lines=list[line],
        gift=line,
        note=str | None,
        state=(Literal["new", "paid"], "new"),
        place=(tuple[float, float], (1, 2.5)),
        totals=(dict[str, Decimal], {"net": Decimal(1)}),
        point=(Point, Point(1)),
    )
    monkeypatch.setattr(JsonWriter, "_checked", pytest.fail)
    one = line(sku="a", price=1.5)
    payload = order(id=1, at=datetime.now(UTC), lines=[one], gift=one, note=None)
    assert arrived(Topic("t", order), payload) == payload


def test_a_model_may_refer_to_a_class_that_is_defined_after_its_topic():
    class Early(BaseModel):
        late: "Late"

    topic = Topic("t", Early)

    class Late(Job):
        pass

    Early.model_rebuild()
    payload = Early(late=Late(dry_run=True))
    assert arrived(topic, payload) == payload


@pytest.mark.parametrize(
    ("result", "reply"),
    [(b"123", None), (Closed(door="a"), Opened | Closed), (Job(dry_run=True), Job)],
)
async def test_a_reply_arrives_equal(bus, result, reply):
    bus.respond("t")(lambda _: result)
    async with bus.running():
        assert await bus.request("t", 1, reply=reply) == result


# Errors


def raising(make):
    def validator(value):
        raise make(value)

    return Annotated[str, AfterValidator(validator)]


def positive(value):
    raise ValueError("must be positive")


TAGGED = Annotated[model(k=Literal["a"]) | model(k=Literal["b"]), Field(discriminator="k")]


@pytest.mark.parametrize(
    ("kind", "value", "said"),
    [
        (TAGGED, {"k": "hunter2"}, "'k' should be one of 'a', 'b'"),
        (model(m=dict[str, int]), {"m": {"hunter2": "x"}}, "m.*: Input should be a valid integer"),
        (dict[int, int], {4242: "x"}, "*: Input"),
        (model({"extra": "forbid"}), {"hunter2": 1}, "*: Extra inputs"),
        (model(xs=list[int]), {"xs": [1, "hunter2"]}, "xs.1: Input should be a valid integer"),
        (raising(lambda v: ValueError(f"bad {v}")), "hunter2", "ValueError in raising"),
        (raising(KeyError), "hunter2", "KeyError in raising"),
        (raising(lambda v: PydanticCustomError("card", f"bad {v}")), "hunter2", "(card)"),
        (raising(lambda v: PydanticCustomError("missing", v)), "hunter2", "Field required"),
        (Annotated[str, AfterValidator(int)], "hunter2", "ValueError"),
        (Annotated[str, AfterValidator(positive)], "hunter2", "must be positive"),
    ],
)
def test_an_error_has_none_of_the_payloads_values(kind, value, said):
    with pytest.raises(InvalidMessage) as refused:
        sent(Topic("t", kind), value)
    with pytest.raises(ValueError) as unread:
        decoder_for(kind, None)(json.dumps(value).encode(), {"content-type": "application/json"})
    for text in (str(refused.value), explain(unread.value)):
        assert said in text and "hunter2" not in text and "4242" not in text
