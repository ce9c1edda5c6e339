"""Promise 2: every group, one worker."""

import asyncio
import itertools
from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic import BaseModel

from unibus import Message, NotFound, Reject, Retry, Topic
from unibus.testing.contract.checks import check, equal, raises, same_items
from unibus.testing.contract.harness import GROUP, Harness, failing, numbered, rejecting
from unibus.testing.contract.registry import case


class Order(BaseModel):
    customer: str
    cents: int


async def a_typed_message_makes_the_round_trip(h: Harness) -> None:
    topic, bus = h.topic(model=Order, key="customer"), h.bus()
    received: list[Message[Order]] = []

    @bus.subscribe(topic, group=GROUP)
    async def handle(message: Message[Order]) -> None:
        received.append(message)

    await h.start(bus)
    order, before = Order(customer="Zoë", cents=1999), datetime.now(UTC) - timedelta(seconds=1)
    id = await bus.publish(topic, order, headers={"Tenant": "north"})
    await h.until(lambda: received, "the message")
    message = received[0]
    equal(
        (message.id, message.topic, message.key, message.payload, message.attempt, message.lost),
        (id, topic.name, "Zoë", order, 1, False),
        "The message",
    )
    equal(dict(message.headers), {"Tenant": "north"}, "The headers")
    equal(Order.model_validate_json(message.body), order, "The body")
    check(message.time and before <= message.time <= datetime.now(UTC), f"Time: {message.time}.")


async def every_group_gets_every_message_once_also_by_the_name_of_its_topic(h: Harness) -> None:
    topic, bus = h.topic(), h.bus()
    await h.declare(topic, "a", "b", "c")
    async with h.bus() as stranger:
        ids = [await stranger.publish(topic.name, {"any": "JSON"})]
    groups = {group: h.subscribe(bus, topic.name, group=group) for group in ("a", "b", "c")}
    await h.start(bus)
    ids += await h.send(topic, *numbered("m", 15))
    for group, history in groups.items():
        await h.ran_only(topic, history, ids, group)


async def the_workers_of_a_group_share_its_messages(h: Harness) -> None:
    topic, history, rounds = h.topic(), h.history(), itertools.count()

    async def take_a_moment(message: Message[bytes]) -> None:
        await asyncio.sleep(0.03)

    async def both_take_part() -> bool:
        await h.handled(history, await h.send(topic, *numbered(f"r{next(rounds)}-", 8)))
        return len(history.workers) == 2

    for _ in range(2):
        await h.work(topic, take_a_moment, history=history, concurrency=1, prefetch=0)
    await h.until(both_take_part, "both workers to get messages")
    # Joining may repeat a message. From here on the membership is settled.
    ids = await h.send(topic, *numbered("m", 20))
    await h.settle(topic, history, after=ids)
    same_items([id for id in history.ids if id in ids], ids, "The two workers together")


async def a_new_group_gets_nothing_from_before_it_was_declared(h: Harness) -> None:
    topic, first = await h.worked_topic(group="first")
    await h.handled(first, await h.send(topic, "between"))
    _, second = await h.work(topic, group="second")
    await h.send(topic, "after")
    await h.ran_only(topic, first, ["between", "after"], "first")
    await h.ran_only(topic, second, ["after"], "second")


async def a_group_gets_everything_since_it_was_first_declared_even_in_a_race(h: Harness) -> None:
    topic = h.topic()

    async def declare_and_publish(id: str) -> None:
        await h.declare(topic)
        await h.send(topic, id)

    async with asyncio.TaskGroup() as group:
        for id in (ids := numbered("m", 4)):
            group.create_task(declare_and_publish(id))
    ids += await h.send(topic, *numbered("a", 8))
    await h.declare(topic)
    await h.consume(topic, ids + await h.send(topic, *numbered("b", 8)))


async def a_bus_declares_every_group_but_runs_only_those_asked_for(h: Harness) -> None:
    topic, bus = h.topic(), h.bus()
    chosen, other = (h.subscribe(bus, topic, group=group) for group in ("chosen", "other"))
    async with bus:
        id = await bus.publish(topic, b"")
        await h.counted(topic, "chosen", ready=1)
        equal(chosen.ids + other.ids, [], "Messages handled by a bus that is only open")
    worker = await h.start(bus, ["chosen"])
    await h.handled(chosen, [id])
    await worker.stop()
    equal(other.ids, [], "Messages handled by a group that was not asked for")
    await h.start(bus, ["other"])
    await h.handled(other, [id])


async def topics_with_similar_names_stay_apart(h: Harness) -> None:
    names = [h.name(suffix) for suffix in (".a", ".a.b", ".a_b", ".a-b", ".A.b")]
    names += [h.name(last, length=200) for last in "12"]
    bus = h.bus()
    histories = {name: h.subscribe(bus, Topic(name, partitions=1)) for name in names}
    await h.start(bus)
    for name in names:
        await h.send(name, name)
    for name, history in histories.items():
        await h.ran_only(name, history, [name])


async def groups_with_similar_names_stay_apart(h: Harness) -> None:
    short, long, bus = h.topic(partitions=1), h.topic(".b", partitions=1), h.bus()
    groups = ["c", "b.c", "b_c", "b-c", "B.c", "c.dead", "g" * 199 + "1", "g" * 199 + "2"]
    pairs = [(short, group) for group in groups] + [(long, "c")]
    histories = [h.subscribe(bus, topic, rejecting(b"bad"), group=group) for topic, group in pairs]
    await h.start(bus)
    for topic in short, long:
        await h.send(topic, f"{topic.name}-good", f"{topic.name}-bad")
    for (topic, group), history in zip(pairs, histories, strict=True):
        await h.handled(history, [f"{topic.name}-good"])
        [entry] = await h.dead(topic, 1, group)
        equal(entry.id, f"{topic.name}-bad", f"The dead letter of group {group}")
    for (topic, group), history in zip(pairs, histories, strict=True):
        same_items(history.ids, [f"{topic.name}-good", f"{topic.name}-bad"], f"Group {group}")


async def namespaces_never_see_each_other(h: Harness) -> None:
    members = []
    for number, suffix in enumerate((".a", "_a", ".A", ".a".ljust(200 - len(h.namespace), "n"))):
        bus = h.bus(namespace=h.namespace + suffix)
        topic: Topic[Any] = Topic(h.name(namespace=bus.namespace), partitions=1)
        members.append((f"m{number}", bus, h.subscribe(bus, topic)))
        await h.start(bus)
    for ending in "", "-last":
        for id, bus, _ in members:
            await bus.publish(topic, b"", id=id + ending)
        for id, _, history in members:
            await h.handled(history, [id + ending])
    for id, bus, history in members:
        same_items(history.ids, [id, f"{id}-last"], f"Namespace {bus.namespace}")


@case("temporary_groups")
async def each_temporary_group_gets_what_is_published_while_it_runs(h: Harness) -> None:
    topic = await h.declared_topic()
    await h.send(topic, "before")
    worker, first = await h.work(topic, group=None)
    _, second = await h.work(topic, failing(1), group=None, retry=Retry(delay=0.05))
    during = await h.send(topic, *numbered("during", 3))
    await h.handled(first, during)
    await worker.stop()
    await h.send(topic, "while-away")
    await h.start(worker.bus)
    await h.handled(first, await h.send(topic, "after"))
    await h.handled(second, [*during, "while-away", "after"])
    await h.sentinel(topic, first, second)
    same_items(first.ids, [*during, "after"], "The temporary group that restarted")
    same_items(second.done, [*during, "while-away", "after"], "The other temporary group")
    await h.counted(topic, ready=7)


async def stats_follow_messages_through_every_state(h: Harness) -> None:
    topic, gate = await h.declared_topic(), asyncio.Event()

    async def sort(message: Message[bytes]) -> None:
        await gate.wait()
        if message.id == "fails":
            raise ValueError("boom")
        if message.id.endswith("bad"):
            raise Reject("bad")

    await h.counted(topic, ready=0, in_flight=0, delayed=0, dead=0)
    await h.send(topic, "good", "fails", "bad", "too-bad")
    await h.counted(topic, ready=4, in_flight=0, delayed=0, dead=0)
    _, history = await h.work(topic, sort, retry=Retry(delay=h.for_ever, max_delay=h.for_ever))
    await h.until(lambda: len(history.running) == 4, "four handlers to start")
    await h.counted(topic, in_flight=4, delayed=0, dead=0)
    gate.set()
    await h.counted(topic, ready=0, in_flight=0, delayed=1, dead=2)


async def deleting_a_group_spares_the_others(h: Harness) -> None:
    await h.declare(topic := h.topic(), GROUP, f"{GROUP}.kept")
    await h.send(topic, "before")
    for _ in range(2):
        await h.client.delete_group(topic, GROUP)
    await _gone(h, topic, GROUP)
    await h.send(topic, "after")
    await h.consume(topic, ["before", "after"], group=f"{GROUP}.kept")


async def deleting_a_topic_removes_its_groups_messages_and_dead_letters(h: Harness) -> None:
    topic, kept = h.topic(), h.topic(".kept")
    worker, _ = await h.work(topic, rejecting(b"bad"))
    await h.declare(kept)
    await h.send(topic, "bad")
    await h.dead(topic, 1)
    await worker.stop()
    await h.send(topic, "old")
    await h.send(kept, "kept")
    async with h.bus() as stranger:
        for _ in range(2):
            await stranger.delete_topic(topic.name)
    await _gone(h, topic, GROUP)
    await h.counted(kept, ready=1)
    _, history = await h.work(topic)
    await h.ran_only(topic, history, await h.send(topic, "new"))
    await h.none_dead(topic)


async def _gone(h: Harness, topic: Topic[Any], group: str) -> None:
    async def not_found() -> bool:
        try:
            await h.client.stats(topic, group)
        except NotFound:
            return True
        return False

    await h.until(not_found, f"the stats of deleted group {group!r} to raise NotFound", pause=0.2)
    with raises(NotFound, "Listing the dead letters of a deleted group"):
        await h.client.dead_letters(topic, group).list()
