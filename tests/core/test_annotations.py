"""Annotations and providers, in the ways that Python allows them to be written."""

import contextlib
import functools
import sys
from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar

import pytest
from pydantic import BaseModel
from typing_extensions import TypeAliasType

from unibus import Batch, Bus, ConfigError, Depends, Message, Retry
from unibus.testing import BusTest

T = TypeVar("T")


class Order(BaseModel):
    n: int


def seven():
    return 7


Seven = Annotated[int, Depends(seven)]
Db = TypeAliasType("Db", Seven)
Given = TypeAliasType("Given", Annotated[T, Depends(seven)], type_params=(T,))
Received = TypeAliasType("Received", Message[T], type_params=(T,))
Same = TypeAliasType("Same", T, type_params=(T,))


async def run(bus, handler):
    """The errors of one message."""
    bus.subscribe("t", group="g", retry=Retry(1))(handler)
    async with BusTest(bus) as test:
        await bus.publish("t", {"n": 1})
        await test.idle()
        return [entry.error for entry in await test.dead()]


@pytest.mark.parametrize(
    "annotation",
    [
        Db,
        Db | None,
        Seven | None,
        Given[int],
        Same[Db],
        Annotated[Db, "a note"],
        TypeAliasType("Again", Db | None),
        TypeAliasType("Text", "Seven"),
        "Db | None",
    ],
)
async def test_a_provider_runs_however_its_annotation_is_spelled(bus, annotation):
    got = []

    def handler(order: Order, required: annotation, optional: annotation = None):
        got.append((required, optional))

    assert (await run(bus, handler), got) == ([], [(7, 7)])


@pytest.mark.parametrize(
    ("annotation", "kind", "payload"),
    [
        (TypeAliasType("A", Message[Order]), Message, Order(n=1)),
        (TypeAliasType("A", Message["Order"]), Message, Order(n=1)),
        (Received[Order], Message, Order(n=1)),
        (Received, Message, {"n": 1}),
        (Annotated[Message[Order], "a note"], Message, Order(n=1)),
        (Message[Order] | None, Message, Order(n=1)),
        (Message[Order] | Message[int], Message, Order(n=1)),
        (TypeAliasType("A", Batch[Order]), Batch, Order(n=1)),
        (Same[Order], Order, Order(n=1)),
        (TypeAliasType("A", bytes), bytes, b'{"n":1}'),
        (TypeAliasType("A", Any), dict, {"n": 1}),
    ],
    ids=str,
)
async def test_a_handler_gets_what_its_annotation_stands_for(bus, annotation, kind, payload):
    got = []

    async def handler(argument: annotation, own: TypeAliasType("B", Bus | None)):
        got.append(argument if own is bus else None)

    assert await run(bus, handler) == [] and type(got[0]) is kind
    first = got[0][0] if kind is Batch else got[0]
    assert getattr(first, "payload", first) == payload


@pytest.mark.parametrize(("first", "said"), [(Db, "message first"), (Message[int] | int, "whole")])
def test_a_first_parameter_that_cannot_work_is_refused(bus, first, said):
    def handler(argument: first): ...

    with pytest.raises(ConfigError, match=said):
        bus.subscribe("t", group="g")(handler)


@dataclass
class Plain:
    func: int

    def __call__(self, given: "Db"):
        return self.func + given


@dataclass
class Yields:
    async def __call__(self, n=8):
        yield n


@dataclass
class Manages:
    @contextlib.contextmanager
    def __call__(self):
        yield 8


class Sum(int, Generic[T]):
    def __new__(cls, given: Db):
        return super().__new__(cls, given + 1)


def add(a: Db, b: Db):
    return a + b


@pytest.mark.parametrize(
    "provider",
    [
        Plain(1),
        Plain(1).__call__,
        Yields(),
        Manages(),
        functools.partial(Yields(), 8),
        functools.partial(add, b=1),
        Sum,
        Sum[int],
    ],
)
async def test_any_callable_provides_what_calling_it_would(bus, provider):
    got = []

    def handler(
        _, a: Annotated[int, Depends(provider)] | None, b: Annotated[int, Depends(Plain(2))]
    ):
        got.append((a, b))

    assert (await run(bus, handler), got) == ([], [(8, 9)])


def never():
    yield from ()


async def never_async():
    for each in ():
        yield each


def twice():
    yield from (1, 2)


@pytest.mark.parametrize("provider", [never, never_async, twice, contextlib.contextmanager(never)])
async def test_a_generator_that_does_not_yield_once_is_named(bus, provider):
    def handler(_, given: Annotated[int, Depends(provider)]): ...

    (error,) = await run(bus, handler)
    assert f"The dependency {provider.__name__} must yield once" in error


@pytest.mark.skipif(sys.version_info < (3, 12), reason="The type statement needs Python 3.12.")
async def test_the_type_statement(bus):
    names = dict(globals(), got=[])
    # From 3.14, a function may also be annotated with a name that is not there.
    returns = "Missing" if sys.version_info >= (3, 14) else "None"
    exec(
        "type Late[T] = Annotated[T, Depends(later)] | None\n"
        "type In[T] = Message[T]\n"
        "type Tree = dict[str, Tree] | int\n"
        "type Broken = Annotated[Missing, Depends(seven)]\n"
        f"def later() -> {returns}: return 8\n"
        "def handler(message: In[Tree], n: Late[int] = None): got.append((message.payload, n))\n"
        "def broken(message, n: Broken = None): ...\n",
        names,
    )
    assert (await run(bus, names["handler"]), names["got"]) == ([], [({"n": 1}, 8)])
    with pytest.raises(ConfigError, match="Missing"):
        bus.subscribe("t", group="h")(names["broken"])
