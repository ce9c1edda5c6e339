"""Promise 1: accepted means stored."""

import asyncio
import contextlib

from unibus import NotOpen, PublishError, PublishManyError
from unibus.testing.contract.checks import check, equal, raises
from unibus.testing.contract.harness import Harness, numbered
from unibus.testing.contract.registry import case


async def a_bus_publishes_only_while_it_is_open_and_its_message_outlives_it(h: Harness) -> None:
    topic, bus = await h.declared_topic(), h.bus()
    with raises(NotOpen, "Publishing before open"):
        await bus.publish(topic, b"")
    async with bus:
        id = await bus.publish(topic, b"hello")
    with raises(NotOpen, "Publishing after close"):
        await bus.publish(topic, b"")
    await h.consume(topic, [id])


@case("persistent")
async def a_message_outlives_a_publisher_killed_as_publish_returns(h: Harness) -> None:
    topic = await h.declared_topic()
    publisher = await h.spawn(topic, h.history(), "publish")
    await h.until(lambda: publisher.exit_code is not None, "the publisher to end")
    check("accepted" in publisher.reports, f"Nothing was published. {publisher}")
    await h.consume(topic, publisher.reports["accepted"])


async def simultaneous_publishes_all_succeed_and_a_cancelled_one_harms_no_other(h: Harness) -> None:
    topic, history = await h.worked_topic()
    async with h.bus() as publisher:
        ids = await asyncio.gather(*(publisher.publish(topic, b"same") for _ in range(50)))
    equal(len(set(ids)), 50, "The number of distinct ids")
    ids += await h.send(topic, "first")
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(h.client.publish(topic, b"")) for _ in range(20)]
        for task in tasks[::2]:
            await asyncio.sleep(0)
            task.cancel()
    ids += [task.result() for task in tasks[1::2]] + await h.send(topic, "last")
    await h.handled(history, ids)


async def a_batch_stores_every_item_under_the_id_returned_for_it(h: Harness) -> None:
    topic, history = await h.worked_topic()
    equal(list(await h.client.publish_many(topic, [])), [], "The ids of an empty batch")
    # Together these exceed what Kafka, NATS and SNS take in one request.
    size = min(30_000, h.capabilities.max_message_bytes // 4)
    bodies = [f"{number}".encode().ljust(size, b".") for number in range(45)]
    ids = await h.client.publish_many(topic, iter(bodies))
    await h.handled(history, ids)
    received = {run.id: run.body for run in history.runs}
    equal(received, dict(zip(ids, bodies, strict=True)), "The bodies by id")


async def a_batch_with_an_invalid_item_is_refused_whole(h: Harness) -> None:
    _, history = await h.work(topic := h.topic(model=int))
    with raises(PublishManyError, "A batch with an invalid item") as caught:
        await h.client.publish_many(topic, [1, "two", 3])
    error = caught.error
    equal((len(error.refused), error.accepted, error.unknown), (3, [], []), "The outcomes")
    await h.ran_only(topic.name, history, [])


async def a_missed_deadline_tells_refused_from_unknown(h: Harness) -> None:
    topic, history = await h.worked_topic()
    outcomes: dict[str, str] = {}
    for deadline in (0.0005, 0.02):
        async with h.bus(publish_timeout=deadline) as hasty:
            for id in numbered(f"within-{deadline}-", 6):
                try:
                    await hasty.publish(topic, b"", id=id)
                    outcomes[id] = "accepted"
                except PublishError as error:
                    outcomes[id] = error.outcome
    await h.settle(topic, history, after=[id for id in outcomes if outcomes[id] == "accepted"])
    equal([id for id in history.ids if outcomes[id] == "refused"], [], "Refused but delivered")


async def a_publish_under_way_at_close_is_stored_or_raises(h: Harness) -> None:
    topic, history = await h.worked_topic()
    publisher, accepted = h.bus(), []

    async def publish() -> None:
        with contextlib.suppress(PublishError, NotOpen):
            accepted.append(await publisher.publish(topic, b""))

    async with asyncio.TaskGroup() as group, publisher:
        await publish()
        for _ in range(20):
            group.create_task(publish())
        await asyncio.sleep(0)
    await h.handled(history, accepted)


@case("persistent", posix=True)
async def a_new_bus_opens_nothing_and_a_forked_one_stores_or_raises(h: Harness) -> None:
    topic, history = await h.worked_topic()
    process = await h.spawn(topic, h.history(), "fork")
    await h.until(lambda: process.exit_code is not None, "the forking process to end")
    check(process.exit_code == 0, str(process))
    equal(process.reports["opened"], [], "What building a bus opened")
    outcome = process.reports.get("forked", "a hang")
    check(outcome in ("accepted", "refused"), f"Publishing after a fork ended in {outcome}.")
    await h.handled(history, ["before", "after"] + ["forked"] * (outcome == "accepted"))
