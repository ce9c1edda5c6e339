"""Promise 2: what is published before a group exists."""

import asyncio
import contextlib
from typing import Any

from unibus import Topic, Unsupported
from unibus._engine.operations import Operations
from unibus.bus import engine_of
from unibus.testing.contract.checks import check, equal, same_items
from unibus.testing.contract.harness import GROUP, Harness, numbered
from unibus.testing.contract.registry import case


async def _early(h: Harness, topic: Topic[Any]) -> int | None:
    return await Operations(engine_of(h.client)).count_early(topic.name)


@case(2, "early_messages")
async def the_first_groups_get_what_was_published_before_them(h: Harness) -> None:
    topic = h.topic()
    ids = await h.send(topic, *numbered("early", 12))
    check(topic.name in (await h.client.health()).warnings, "The publisher has no warning.")
    equal(await _early(h, topic), 12, "The count of early messages")
    await h.declare(topic, "a", "b")
    equal(await _early(h, topic), None, "The count of early messages after the hand-over")
    check(topic.name not in (await h.client.health()).warnings, "The warning has stayed.")
    await h.declare(topic, "later")
    late = await h.send(topic, "late")
    for group, owed in (("a", ids + late), ("b", ids + late), ("later", late)):
        _, history = await h.work(topic, group=group)
        await h.handled(history, owed)
        same_items(history.ids, owed, f"Group {group!r}")


@case(2, "early_messages", "ordering")
async def early_messages_come_first_and_outlast_a_race(h: Harness) -> None:
    topic = h.topic(ordered=True, partitions=2)
    ids = await h.send(topic, *numbered("early", 12), key="k")
    await asyncio.gather(h.declare(topic), h.declare(topic))
    ids += await h.send(topic, "late", key="k")
    _, history = await h.work(topic)
    await h.handled(history, ids)
    equal(history.ids, ids, "The order")


@case(2, "early_messages", "temporary_groups")
async def a_temporary_subscription_uses_up_no_early_message(h: Harness) -> None:
    topic = h.topic()
    _, passing = await h.work(topic, group=None)
    await h.handled(passing, ids := await h.send(topic, "early"))
    _, history = await h.work(topic)
    await h.handled(history, ids)


@case(2)
async def a_publisher_declares_the_groups_that_its_topic_names(h: Harness) -> None:
    await h.declare(h.topic(), "first")
    ids = await h.send(h.topic(groups=[GROUP]), "owed")
    _, history = await h.work(h.topic())
    await h.handled(history, ids)


@case(2)
async def a_topic_that_names_no_groups_keeps_no_early_message(h: Harness) -> None:
    await h.send(topic := h.topic(groups=[]), "owed-to-nobody")
    equal(await _early(h, topic), None, "The count of early messages")


@case(12)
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
    _, history = await h.work(h.name())
    await h.handled(history, ids)
