"""Promise 2, for groups that ask for only some messages, or for older ones."""

import asyncio
from datetime import UTC, datetime

from unibus import Message, Outgoing, Retry, Unsupported
from unibus.testing.contract.checks import equal, raises, same_items
from unibus.testing.contract.harness import GROUP, Harness, failing, numbered
from unibus.testing.contract.registry import case

_ROUTES = ["sports", "sports.football", "sports.football.cup", "news.cup"]


@case(2)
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


@case(2)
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


@case(2)
async def a_transient_topic_reaches_running_groups_and_still_retries(h: Harness) -> None:
    topic = h.topic(durable=False)
    _, history = await h.work(topic, failing(1), retry=Retry(delay=0.05))
    await h.handled(history, await h.send(topic, *numbered("m", 5)))
    equal(history.attempts("m0"), [1, 2], "The attempts")


def _keep_history(h: Harness) -> None:
    """RabbitMQ keeps a topic's past only in a stream, which is opt-in."""
    h.options["rabbitmq"] = {**h.options.get("rabbitmq", {}), "stream": True}


async def _publish_around_a_moment(h: Harness, name: str) -> datetime:
    async with h.bus() as bus:
        await bus.publish(name, b"", id="early")
        # Some brokers keep times to the second.
        await asyncio.sleep(1.1)
        moment = datetime.now(UTC)
        await asyncio.sleep(1.1)
        await bus.publish(name, b"", id="late")
    return moment


@case(2, "replay")
async def a_new_group_can_start_in_the_past_but_only_once(h: Harness) -> None:
    _keep_history(h)
    name = h.name()
    moment = await _publish_around_a_moment(h, name)
    first, everything = await h.work(name, start="earliest")
    _, recent = await h.work(name, group="recent", start=moment)
    await h.handled(everything, ["early", "late"])
    await h.handled(recent, ["late"])
    await h.drained(name)
    await first.stop()
    _, again = await h.work(name, start="earliest")
    await h.sentinel(name, again, recent)
    equal((again.ids, recent.ids), ([], ["late"]), "A restarted group, and one from a time on")


@case(2, "replay")
async def a_replay_reaches_one_group_from_a_time_on(h: Harness) -> None:
    _keep_history(h)
    name = h.name()
    worker, history = await h.work(name)
    _, other = await h.work(name, group="other")
    moment = await _publish_around_a_moment(h, name)
    await h.handled(history, ["early", "late"])
    await h.drained(name)
    await worker.stop()
    async with h.bus() as operator:
        await operator.replay(name, GROUP, moment)
    replayed = await h.consume(name, ["late"])
    await h.settle(name, replayed)
    await h.settle(name, other, "other")
    equal(replayed.ids, ["late"], "The replayed messages")
    same_items(other.ids, ["early", "late"], "The other group's messages")


@case(12, lacks="replay")
async def replay_is_unsupported_unless_declared(h: Harness) -> None:
    topic = h.topic()
    with raises(Unsupported, "Starting in the past"):
        await h.work(topic, start="earliest")
    with raises(Unsupported, "Replaying"):
        await h.client.replay(topic, GROUP, "earliest")
