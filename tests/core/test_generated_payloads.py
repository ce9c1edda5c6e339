"""Whatever the model, a payload arrives equal or is refused."""

import collections
import dataclasses
import json
import math
import random
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated, Any, Generic, Literal, TypeVar

import pytest
from pydantic import AliasPath, BaseModel, ConfigDict, Field, RootModel, SecretStr, create_model
from pydantic.alias_generators import to_camel

from support.payloads import sent
from unibus import InvalidMessage, Topic
from unibus._codec import decoder_for

T = TypeVar("T")


class Box(BaseModel, Generic[T]):
    item: T


SCALARS = [
    (int, [0, -7, 2**70]),
    (Annotated[int, Field(ge=0)], [0, 5]),
    (str, ["", "null", "1", "é NaN"]),
    (bool, [True, False]),
    (float, [0.1, 1e300, 2.0, -3.5, math.inf, math.nan]),
    (Decimal, [Decimal("1.000000000000000001")]),
    (bytes, [b"abc", b"", b"\xff"]),
    (datetime, [datetime(2020, 1, 2, 3, 4, 5, 6, UTC)]),
    (Literal["a", "b"], ["a", "b"]),
    (SecretStr, [SecretStr("abc")]),
    (Any, [1, "a", [1, 2], None, -math.inf]),
]
FIELDS = [
    *[lambda name: {}] * 5,
    lambda name: {"alias": name.upper()},
    lambda name: {"serialization_alias": name.upper()},
    lambda name: {"validation_alias": name.upper()},
    lambda name: {"validation_alias": AliasPath(name.upper(), 0)},
    lambda name: {"exclude": True},
]
FORMS = ["list", "tuple", "dict", "box", "root", "record"]
CONFIGS = [
    *[{}] * 4,
    {"alias_generator": to_camel},
    {"extra": "forbid"},
    {"ser_json_inf_nan": "constants"},
    {"ser_json_inf_nan": "strings"},
    {"ser_json_bytes": "base64"},
]


def generate(chance, depth):
    """A type, and a function that makes a value of it."""
    form = chance.choice(["scalar"] * 5 + ["optional", "union", *FORMS])
    if depth == 0 or form == "scalar":
        kind, values = chance.choice(SCALARS)
        return kind, lambda: chance.choice(values)
    if form == "record":
        return record(chance, depth - 1)
    kind, make = generate(chance, depth - 1)
    if form == "optional":
        return kind | None, lambda: chance.choice([make, lambda: None])()
    if form == "union":
        other, make_other = generate(chance, depth - 1)
        if Any in (kind, other):  # It would be read as JSON has it.
            return kind, make
        return kind | other, lambda: chance.choice([make, make_other])()
    if form == "list":
        return list[kind], lambda: [make() for _ in range(chance.randrange(3))]
    if form == "tuple":
        return tuple[kind, int], lambda: (make(), 1)
    if form == "root":
        return RootModel[kind], lambda: RootModel[kind].model_construct(make())
    if form == "dict":
        return dict[str, kind], lambda: {"k": make()}
    return Box[kind], lambda: Box[kind].model_construct(item=make())


def record(chance, depth):
    name = f"R{chance.getrandbits(32)}"
    fields = {f"field_{n}": generate(chance, depth) for n in range(chance.randint(1, 3))}

    def values():
        return {field: make() for field, (_, make) in fields.items()}

    if chance.random() < 0.25:
        cls = dataclasses.make_dataclass(name, [(n, kind) for n, (kind, _) in fields.items()])
        return cls, lambda: cls(**values())
    declared = {}
    for field, (kind, make) in fields.items():
        default = {"default": make()} if chance.random() < 0.5 else {}
        declared[field] = kind, Field(**default, **chance.choice(FIELDS)(field))
    made = cls = create_model(name, __config__=ConfigDict(**chance.choice(CONFIGS)), **declared)
    if chance.random() < 0.1:
        made = create_model(f"Sub{name}", __base__=cls, more=(int, 1))
    return cls, lambda: made.model_construct(**values())


def plain(value):
    """A form in which equal means equal, NaN and classes included, and excluded fields not."""
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        declared = getattr(type(value), "model_fields", {})
        fields = {
            n: v for n, v in vars(value).items() if not (n in declared and declared[n].exclude)
        }
        return type(value).__name__.partition("[")[0], plain(fields)
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(plain, value))
    return "not a number" if value != value else value


def test_each_arrives_equal_or_is_refused(caplog):
    fates = collections.Counter()
    for seed in range(400):
        chance = random.Random(seed)
        kind, make = record(chance, 2)
        if chance.random() < 0.2:
            kind = record(chance, 1)[0] | kind
        payload = make()
        if chance.random() < 0.2:
            setattr(payload, "field_0", chance.choice([None, -1, "c", [], 1.5]))  # noqa: B010
        try:
            envelope = sent(Topic("t", kind), payload)
        except InvalidMessage:
            fates["refused"] += 1
            continue
        json.loads(envelope.body, parse_constant=pytest.fail)
        fates["equal"] += 1
        got = decoder_for(kind, None, "t")(envelope.body, envelope.headers)
        assert plain(got) == plain(payload), f"seed {seed}"
    assert fates["equal"] > 150 and fates["refused"] > 60, fates
    assert caplog.messages == []
