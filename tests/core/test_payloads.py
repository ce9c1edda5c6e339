"""A payload arrives as it was published, or is refused."""

import dataclasses
import json
import math
from collections import deque
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from http import HTTPStatus
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasGenerator,
    AliasPath,
    AnyUrl,
    BaseModel,
    ConfigDict,
    Field,
    Json,
    PlainSerializer,
    PrivateAttr,
    Secret,
    SecretBytes,
    SecretStr,
    computed_field,
    create_model,
    field_serializer,
    model_validator,
)
from pydantic.alias_generators import to_camel
from pydantic_core import PydanticCustomError
from typing_extensions import TypedDict

from support.payloads import arrived, sent
from unibus import Bus, InvalidMessage, ResponderError, Topic
from unibus._codec import decoder_for, explain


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


class Size(NamedTuple):
    width: int
    note: Any


class Tags(TypedDict):
    main: Job


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Path, "a/b"),
        (IPv4Address, "10.0.0.1"),
        (AnyUrl, "https://example.com/a"),
        (UUID, UUID(int=1)),
        (HTTPStatus, 200),
        (Size, (1, "a")),
        (Tags, {"main": {"dry_run": True}}),
        (deque[Job], [Job()]),
        (Sequence[Job], [Job()]),
        (frozenset[int], {1, 2}),
        (dict[int, timedelta], {1: 1.5}),
        (Json[list[int]], "[1]"),
    ],
)
def test_a_change_in_one_field_is_not_blamed_on_another(kind, value):
    payload = model(value=kind, other=Any)(value=value, other=(1,))
    assert arrived(Topic("t", type(payload)), payload).value == payload.value


def test_a_dataclass_with_unresolved_annotations_is_plain_data():
    cls = dataclasses.make_dataclass("Lazy", [("x", "Undefined")])
    assert arrived(Topic("t"), cls(1)) == {"x": 1}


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


class Checked(BaseModel):
    value: SecretStr | Opened | Closed | datetime | str | float | None

    @model_validator(mode="after")
    def check(self):
        return self


class Entity(BaseModel):
    pin: SecretStr

    def __eq__(self, other):
        return True


@dataclasses.dataclass
class Login:
    pin: SecretStr = dataclasses.field(compare=False)


PIN = SecretStr("hunter2")
CHANGED = [
    (Closed, Slammed(door="a", force=9), "payload is a Slammed", "@event"),
    (Opened | Closed, Slammed(door="a"), "would arrive as a Closed", "@event"),
    (Opened | Closed, {"door": "a"}, "could be Opened or Closed", "instance"),
    (Point, Point3(1, 2), "is a Point3", "@event"),
    (None, dataclasses.make_dataclass("Pin", [("at", Point)])(Point3(1, 2)), "Point3", "Name"),
    (list[Closed], [Slammed(door="a")], '"[]" is a Slammed', "Name its class"),
    (*own(model(d=Closed)(d=Slammed(door="a"))), '"d" is a Slammed', "Name its class"),
    (*own(model(d=Opened | Closed)(d=Closed(door="a"))), '"d" is a Closed', "Literal"),
    (Sequence[Opened | Closed], [Closed(door="a")], '"[]" is a Closed', "Literal"),
    (tuple[Any, Opened | Closed], ((), Closed(door="a")), '"[]" is a Closed', "Literal"),
    (*own(Checked(value=Closed(door="a"))), '"value" is a Closed', "Literal"),
    (*own(Checked(value=math.nan)), '"value" is NaN', "ser_json_inf_nan"),
    (*own(Checked(value=datetime(2020, 1, 1))), '"value" is a datetime', "Annotate"),
    (*own(model(s=(str, Field(exclude=True)))(s="hunter2")), "s: Field required", "a default"),
    (*own(model({"ser_json_bytes": "base64"}, b=bytes)(b=b"a")), '"b" would arrive', "val_json"),
    (*own(model(n=(int, None))()), "n: Input should be", "valid instance"),
    *[
        (kind, payload, "is a secret", "get_secret_value")
        for kind, payload in [
            own(model(pin=SecretStr)(pin=PIN)),
            own(model(pin=SecretBytes)(pin=b"hunter2")),
            own(model(pin=Secret[int])(pin=1)),
            own(model(pin=Any)(pin={"hunter2": PIN})),
            own(model({"extra": "allow"})(hunter2=PIN)),
            own(Checked(value=PIN)),
            own(Entity(pin=PIN)),
            own(Login(PIN)),
            (set[SecretStr], {PIN}),
            (dict[SecretStr, int], {PIN: 1}),
            (None, Entity(pin=PIN)),
            (None, [Entity(pin=PIN)]),
            (None, {"hunter2": Entity(pin=PIN)}),
            (None, {"hunter2": PIN}),
        ]
    ],
]


@pytest.mark.parametrize(("kind", "payload", "what", "mend"), CHANGED, ids=lambda x: str(x)[:20])
def test_what_would_change_is_refused_with_the_remedy(kind, payload, what, mend, caplog):
    with pytest.raises(InvalidMessage) as refused:
        sent(Topic("t", kind), payload)
    text = str(refused.value)
    assert what in text and mend in text and "hunter2" not in text
    assert caplog.messages == []


class Cached(BaseModel):
    value: int = 1
    _seen: object = PrivateAttr(default_factory=object)


REVEALED = Annotated[SecretStr, PlainSerializer(SecretStr.get_secret_value, when_used="json")]
REPEATED_HOUR = datetime(2020, 10, 25, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))


@pytest.mark.parametrize(
    ("payload", "expected"),
    [
        (model(value=REVEALED)(value=PIN), PIN),
        (model(value=Any)(value=model(pin=REVEALED)(pin=PIN)), {"pin": "hunter2"}),
        (model(value=(SecretStr | None, Field(None, exclude=True)))(value=PIN), None),
        (model(value=list[Rounded])(value=[Rounded(n=1.25)]), [Rounded(n=1)]),
        (model(value=Annotated[int, AfterValidator(lambda n: n + 1)])(value=1), 3),
        (model(value=Any)(value=datetime(2020, 1, 1)), "2020-01-01T00:00:00"),
        (model(value=dict)(value={1: (2, Point(3))}), {"1": [2, {"x": 3}]}),
        (model({"extra": "allow"})(value=(1,)), [1]),
        (model(value=datetime)(value=REPEATED_HOUR), REPEATED_HOUR.astimezone(UTC)),
        (Cached(), 1),
    ],
)
def test_what_the_model_asks_for_arrives_without_a_word(payload, expected, caplog):
    assert arrived(Topic("t", type(payload)), payload).value == expected
    assert caplog.messages == []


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


async def test_a_reply_that_would_change_is_an_error(bus):
    bus.respond("t")(lambda _: Entity(pin=PIN))
    async with bus.running():
        with pytest.raises(ResponderError, match="is a secret"):
            await bus.request("t", 1, reply=Entity)


def test_the_rule_holds_for_synchronous_code(memory_url):
    bus = Bus(memory_url)
    with pytest.raises(InvalidMessage, match="is a secret"):
        bus.sync.publish("t", Entity(pin=PIN))
    bus.sync.close()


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
