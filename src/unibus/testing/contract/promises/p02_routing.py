"""Promise 2, for early messages and for groups that ask for only some, or for older ones."""

import asyncio
from datetime import UTC, datetime
from typing import Any

from unibus import Message, Outgoing, Retry, Topic
from unibus._engine.operations import Operations
from unibus.bus import engine_of
from unibus.testing.contract.checks import check, equal, same_items
from unibus.testing.contract.harness import GROUP, Harness, failing, numbered
from unibus.testing.contract.registry import case

_ROUTES = ["sports", "sports.football", "sports.football.cup", "news.cup"]


async def _early(h: Harness, topic: Topic[Any]) -> int | None:
    return await Operations(engine_of(h.client)).count_early(topic.name)


@case("early_messages")
async def the_first_groups_get_what_was_published_before_them(h: Harness) -> None:
    ids = await h.send(topic := h.topic(), *numbered("early", 12))
    check(topic.name in (await h.client.health()).warnings, "The publisher has no warning.")
    equal(await _early(h, topic), 12, "The count of early messages")
    await h.declare(topic, "a", "b")
    equal(await _early(h, topic), None, "The count of early messages after the hand-over")
    check(topic.name not in (await h.client.health()).warnings, "The warning has stayed.")
    await h.declare(topic, "later")
    late = await h.send(topic, "late")
    for group, owed in (("a", ids + late), ("b", ids + late), ("later", late)):
        same_items((await h.consume(topic, owed, group=group)).ids, owed, f"Group {group!r}")


@case("early_messages", "ordering")
async def early_messages_come_first_and_outlast_a_race(h: Harness) -> None:
    topic = h.topic(ordered=True, partitions=2)
    ids = await h.send(topic, *numbered("early", 12), key="k")
    await asyncio.gather(h.declare(topic), h.declare(topic))
    ids += await h.send(topic, "late", key="k")
    equal((await h.consume(topic, ids)).ids, ids, "The order")


@case("early_messages", "temporary_groups")
async def a_temporary_subscription_uses_up_no_early_message(h: Harness) -> None:
    topic, passing = await h.worked_topic(group=None)
    await h.handled(passing, ids := await h.send(topic, "early"))
    await h.consume(topic, ids)


async def a_topic_keeps_messages_for_the_groups_that_it_names_and_no_other(h: Harness) -> None:
    await h.declare(h.topic(), "first")
    await h.consume(h.topic(), await h.send(h.topic(groups=[GROUP]), "owed"))
    await h.send(topic := h.topic(".none", groups=[]), "owed-to-nobody")
    equal(await _early(h, topic), None, "The count of early messages")


async def a_group_gets_the_routes_and_headers_it_asks_for(h: Harness) -> None:
    topic, bus = h.topic(), h.bus()
    wanted = {
        h.subscribe(bus, topic, group="many", route="sports.#"): _ROUTES[:3],
        h.subscribe(bus, topic, group="one", route=["sports.*", "*.cup"]): _ROUTES[1::2],
        h.subscribe(bus, topic, group="header", where={"region": "eu"}): ["unrouted"],
    }
    await h.start(bus)
    items = [Outgoing(b"", id=route, route=route, headers={"region": "us"}) for route in _ROUTES]
    await h.client.publish_many(topic, items)
    await h.client.publish(topic, b"", id="unrouted", headers={"region": "eu"})
    for group, (history, ids) in zip(("many", "one", "header"), wanted.items(), strict=True):
        await h.handled(history, ids)
        await h.drained(topic, group)
        same_items(history.ids, ids, f"The messages of group {group!r}")


async def a_changed_filter_takes_effect_and_keeps_pending_retries(h: Harness) -> None:
    topic, routes = h.topic(), {}

    async def note_route(message: Message[bytes]) -> None:
        routes[message.id] = message.route

    retry = Retry(attempts=1000, delay=1.0, factor=1)
    before, history = await h.work(topic, failing(), route="old", retry=retry)
    await h.client.publish(topic, b"", id="owed", route="old")
    await h.until(lambda: history.attempts("owed") and not history.running, "a first attempt")
    await before.stop()
    _, history = await h.work(topic, note_route, route="new")
    await h.client.publish(topic, b"", id="unwanted", route="old")
    await h.client.publish(topic, b"", id="wanted", route="new")
    await h.handled(history, ["owed", "wanted"])
    await h.drained(topic)
    equal(routes, {"owed": "old", "wanted": "new"}, "The messages under the new filter")


async def a_transient_topic_reaches_running_groups_and_still_retries(h: Harness) -> None:
    _, history = await h.work(topic := h.topic(durable=False), failing(1), retry=Retry(delay=0.05))
    await h.handled(history, await h.send(topic, *numbered("m", 5)))
    equal(history.attempts("m0"), [1, 2], "The attempts")


def _with_history(h: Harness) -> str:
    """A topic's name. RabbitMQ keeps its past only in a stream, which is opt-in."""
    h.options["rabbitmq"] = {**h.options.get("rabbitmq", {}), "stream": True}
    return h.name()


async def _publish_around_a_moment(h: Harness, name: str) -> datetime:
    async with h.bus() as bus:
        await bus.publish(name, b"", id="early")
        # Some brokers keep times to the second.
        await asyncio.sleep(1.1)
        moment = datetime.now(UTC)
        await asyncio.sleep(1.1)
        await bus.publish(name, b"", id="late")
    return moment


@case("replay")
async def a_new_group_can_start_in_the_past_but_only_once(h: Harness) -> None:
    moment = await _publish_around_a_moment(h, name := _with_history(h))
    first, everything = await h.work(name, start="earliest")
    _, recent = await h.work(name, group="recent", start=moment)
    await h.handled(everything, ["early", "late"])
    await h.handled(recent, ["late"])
    await h.drained(name)
    await first.stop()
    _, again = await h.work(name, start="earliest")
    await h.sentinel(name, again, recent)
    equal((again.ids, recent.ids), ([], ["late"]), "A restarted group, and one from a time on")


@case("replay")
async def a_replay_reaches_one_group_from_a_time_on(h: Harness) -> None:
    worker, history = await h.work(name := _with_history(h))
    _, other = await h.work(name, group="other")
    moment = await _publish_around_a_moment(h, name)
    await h.handled(history, ["early", "late"])
    await h.drained(name)
    await worker.stop()
    async with h.bus() as operator:
        await operator.replay(name, GROUP, moment)
    await h.consume_only(name, ["late"])
    await h.ran_only(name, other, ["early", "late"], "other")


@case("priorities")
async def a_high_priority_overtakes_a_backlog(h: Harness) -> None:
    topic = await h.declared_topic()
    backlog = await h.send(topic, *numbered("m", 30))
    await h.send(topic, "urgent", priority=9)
    history = await h.consume(topic, [*backlog, "urgent"], concurrency=1, prefetch=0)
    place = history.ids.index("urgent")
    check(place < 3, f"The urgent message ran after {place} others.")
