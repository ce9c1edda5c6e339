"""Promise 12: no silent downgrade."""

import contextlib
from datetime import timedelta

from unibus import ConfigError, Topic, TopicMismatch, UnibusError, Unsupported
from unibus._engine.operations import Operations
from unibus.bus import engine_of
from unibus.testing.contract.checks import check, equal, raises
from unibus.testing.contract.harness import GROUP, PARTITIONS, Harness
from unibus.testing.contract.registry import case


@case("ordering")
@case("ordering", name="a_plain_topic_cannot_be_taken_for_an_ordered_one", was=False)
@case("ordering", name="an_ordered_topic_cannot_be_taken_for_a_plain_one", now=False)
async def a_topic_with_other_partitions_is_a_mismatch(
    h: Harness, was: bool = True, now: bool = True
) -> None:
    contradicting = h.topic(ordered=now, partitions=2 if was == now else PARTITIONS)
    declared = await h.declared_topic(ordered=was)
    await h.send(declared, "kept", key="k")
    with raises(TopicMismatch, "Subscribing with a contradicting Topic") as caught:
        await h.declare(contradicting)
    check(declared.name in str(caught.error), f"The error names no topic: {caught.error}")
    async with h.bus() as publisher:
        with raises(TopicMismatch, "Publishing with a contradicting Topic"):
            await publisher.publish(contradicting, b"", key="k")
    await h.consume_only(declared, ["kept"])


async def an_unordered_topic_takes_the_partitions_that_it_finds(h: Harness) -> None:
    await h.declare(h.topic(partitions=2))
    other, history = await h.worked_topic(partitions=5)
    await h.handled(history, await h.send(other, *"abcdefgh"))


@case("ordering")
async def a_string_that_names_no_topic_creates_a_plain_one(h: Harness) -> None:
    await h.client.publish(h.name(), b"")
    with raises(TopicMismatch, "Declaring it as ordered"):
        await h.declare(Topic(h.name(), ordered=True))
    await h.declare(Topic(h.name()))


@case("ordering")
async def a_subscribers_string_does_not_lock_out_the_topic_of_its_owner(h: Harness) -> None:
    _, history = await h.work(h.name())
    async with h.bus(connect_timeout=2 * h.patience, publish_timeout=2 * h.patience) as owner:
        topic = Topic(h.name(), ordered=True, partitions=2, retention="1d")
        await owner.publish(topic, b"", key="k", id="first")
    await h.handled(history, await h.send(topic, "second", key="k"))
    history.check_order("k", ["first", "second"])


async def an_unknown_option_is_an_error(h: Harness) -> None:
    with raises(ConfigError, "An option that the backend does not have") as caught:
        h.bus(options=h.options | {"no_such_option": "1"})
    check("no_such_option" in str(caught.error), f"The error names no option: {caught.error}")


@case(lacks="ordering")
async def an_ordered_topic_is_unsupported_unless_declared(h: Harness) -> None:
    with raises(Unsupported, "Subscribing to an ordered topic"):
        await h.declare(h.topic(ordered=True))
    with raises(Unsupported, "Publishing to an ordered topic"):
        await h.client.publish(h.topic(ordered=True), b"", key="k")


@case(lacks="temporary_groups")
async def a_temporary_group_is_unsupported_unless_declared(h: Harness) -> None:
    with raises(Unsupported, "Subscribing without a group"):
        await h.work(h.topic(), group=None)
    with raises(Unsupported, "A request, whose reply comes to a temporary group"):
        await h.client.request(h.topic(), b"", timeout=1)


@case(lacks="existing_resources")
async def binding_to_a_resource_is_unsupported_unless_declared(h: Harness) -> None:
    with raises(Unsupported, "Binding a group to an existing resource"):
        await _open_bound(h)


@case("existing_resources")
async def a_bound_resource_that_is_missing_is_reported_not_replaced(h: Harness) -> None:
    with raises(UnibusError, "Binding a group to a resource that does not exist") as caught:
        await _open_bound(h)
    check(not isinstance(caught.error, Unsupported), f"Declared, and yet: {caught.error}")


async def bound_dead_letters_that_cannot_be_used_stop_the_start(h: Harness) -> None:
    topic = h.topic()
    with raises(UnibusError, "Binding dead letters to a resource that does not exist"):
        bus = h.bus(resources={f"{topic.name}/{GROUP}/dead": f"{h.namespace}-missing"})
        await h.work(topic, bus=bus)


async def _open_bound(h: Harness) -> None:
    topic, missing = h.topic(), f"{h.namespace}-missing"
    resources = {topic.name: missing, f"{topic.name}/{GROUP}": missing}
    bus = h.bus(resources=resources, connect_timeout=3)
    h.subscribe(bus, topic)
    async with bus:
        await bus.stats(topic, GROUP)


@case("max_retention")
async def retention_beyond_the_declared_ceiling_is_unsupported(h: Harness) -> None:
    ceiling = h.capabilities.max_retention or 0
    await h.declare(h.topic(".at", retention=ceiling))
    with raises(Unsupported, "Retention beyond the ceiling"):
        await h.declare(h.topic(".over", retention=ceiling + 60))
    with raises(Unsupported, "Dead-letter retention beyond the ceiling"):
        await h.work(h.topic(), bus=h.bus(dead_letter_retention=ceiling + 60))


@case(lacks="max_retention")
async def without_a_declared_ceiling_a_year_of_retention_works(h: Harness) -> None:
    topic = h.topic(retention=timedelta(days=365))
    _, history = await h.work(topic, bus=h.bus(dead_letter_retention=timedelta(days=365)))
    await h.handled(history, await h.send(topic, "m"))


@case("max_lease")
async def a_lease_beyond_the_declared_ceiling_is_unsupported(h: Harness) -> None:
    with raises(Unsupported, "max_lease beyond the ceiling"):
        await h.work(h.topic(), max_lease=(h.capabilities.max_lease or 0) + 60)


async def a_longer_retention_takes_effect_or_is_refused_by_name(h: Harness) -> None:
    operations = Operations(engine_of(h.client))

    async def settings() -> tuple[float, int]:
        found = await operations.topic(h.name())
        return found.retention, found.partitions

    await h.declare(h.topic(retention=3600, partitions=2))
    ids = await h.send(h.name(), "before")
    await h.declare(h.topic(retention=7200, partitions=3))
    grown = await settings()
    await h.declare(shorter := h.topic(retention=1800, partitions=3))
    equal(await settings(), grown, "The settings after a shorter retention was declared")
    with contextlib.suppress(Unsupported):
        await operations.apply(shorter)
        equal([grown, await settings()], [(7200, 3), (1800, 3)], "The settings")
    async with h.bus() as publisher:
        ids += [await publisher.publish(h.name(), b"") for _ in range(3)]
    await h.consume(h.name(), ids)


@case(lacks="replay")
async def replay_is_unsupported_unless_declared(h: Harness) -> None:
    topic = h.topic()
    with raises(Unsupported, "Starting in the past"):
        await h.work(topic, start="earliest")
    with raises(Unsupported, "Replaying"):
        await h.client.replay(topic, GROUP, "earliest")


@case(lacks="priorities")
async def a_priority_is_unsupported_unless_declared(h: Harness) -> None:
    with raises(Unsupported, "Publishing with a priority"):
        await h.client.publish(h.topic(), b"", priority=9)
