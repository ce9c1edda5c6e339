"""A group with a handler for each type."""

import pytest
from pydantic import BaseModel

from unibus import Batch, Bus, ConfigError, Message, Topic, event
from unibus.testing import BusTest


@event("groups.placed")
class Placed(BaseModel):
    id: str


@event("groups.placed.gift")
class Gift(Placed):
    note: str


@event("groups.paid")
class Paid(BaseModel):
    id: str


@event("groups.refunded")
class Refunded(BaseModel):
    id: str


class Unnamed(Placed): ...


def topics(ordered):
    """The topic of an old version, and of a new one."""
    models = Placed | Paid, Placed | Paid | Refunded
    return [Topic("t", model, key="id", ordered=ordered) for model in models]


def worker(topic, seen, **options):
    bus = Bus("memory://")

    @bus.group(topic, "g", **options).on
    async def placed(message: Message[Placed]):
        seen.append(message.payload)

    return bus


async def test_each_type_goes_to_its_handler_or_its_bases_and_the_rest_is_skipped():
    topic, seen = topics(True)[1], []
    bus = Bus("memory://")
    group = bus.group(topic, "g")

    @group.on
    def placed(order: Placed):
        seen.append(("placed", order))

    @group.on
    async def paid(message: Message[Paid], bus: Bus):
        seen.append((message.type, message.payload))

    sent = [Placed(id="a"), Refunded(id="a"), Paid(id="a"), Gift(id="a", note="hi")]
    async with BusTest(bus) as test:
        await bus.publish_many(topic, sent)
        await test.idle()
        assert await test.dead() == []
    assert seen == [("placed", sent[0]), ("groups.paid", sent[2]), ("placed", sent[3])]


@pytest.mark.parametrize("ordered", [False, True])
async def test_an_unknown_type_waits_at_no_cost_and_then_is_a_dead_letter(ordered):
    (old, new), seen = topics(ordered), []
    bus = worker(old, seen, unknown_wait=600)
    async with BusTest(bus) as test:
        await bus.publish_many(new, [Refunded(id="a"), Placed(id="a"), Placed(id="b")])
        await test.advance(590)
        assert {order.id for order in seen} == ({"b"} if ordered else {"a", "b"})
        assert await test.dead() == []
        assert "'groups.refunded'" in (await bus.health()).warnings["t/g"]
        await test.advance(20)
        (entry,) = await test.dead()
    assert (entry.error.partition(":")[0], entry.attempts, len(seen)) == (
        "UnknownType",
        1,
        2 - ordered,
    )


@pytest.mark.parametrize(("unknown", "dead"), [("skip", 0), ("dead", 1)])
async def test_an_unknown_type_can_be_dealt_with_at_once(unknown, dead):
    (old, new), seen = topics(True), []
    bus = worker(old, seen, unknown=unknown)
    async with BusTest(bus) as test:
        await bus.publish_many(new, [Refunded(id="a"), Placed(id="a")])
        await test.advance(0)
        assert (len(await test.dead()), len(seen)) == (dead, 1 - dead)
        assert ("t/g" in (await bus.health()).warnings) == (unknown == "skip")


def lacking(order: Refunded): ...
def nameless(order: Unnamed): ...
def bare(order): ...
def again(order: Paid | Placed): ...
def many(orders: Batch[Paid]): ...


@pytest.mark.parametrize(
    ("handler", "words"),
    [
        (lacking, 'takes Refunded, and "t" carries Placed, Paid'),
        (nameless, "takes Unnamed"),
        (bare, "has no type"),
        (again, "both take Placed"),
        (many, "takes a Batch"),
    ],
)
def test_a_handler_that_the_group_cannot_serve_is_refused(bus, handler, words):
    group = bus.group(topics(False)[0], "g")

    @group.on
    def placed(order: Placed): ...

    with pytest.raises(ConfigError, match=words):
        group.on(handler)


@pytest.mark.parametrize(
    ("topic", "options", "words"),
    [
        ("t", {}, "takes a Topic"),
        (topics(False)[0], {"unknown": "drop"}, "Unknown choice"),
        (topics(False)[0], {"concurency": 1}, 'Did you mean "concurrency"'),
    ],
)
def test_wrong_options_are_refused(bus, topic, options, words):
    with pytest.raises(ConfigError, match=words):
        bus.group(topic, "g", **options)
