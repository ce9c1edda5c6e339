"""Promise 2, for what a group's workers share: the list of groups, pauses, rates and filters."""

import asyncio
import os
import time
from datetime import datetime
from typing import Any

from unibus import Message, NotFound, Outgoing, Topic, Unsupported
from unibus._api.status import GroupInfo
from unibus.bus import engine_of
from unibus.testing.contract.checks import check, equal, raises, same_items
from unibus.testing.contract.harness import GROUP, Harness, held_by, numbered
from unibus.testing.contract.registry import case


async def _has_state(h: Harness, topic: Topic[bytes]) -> bool:
    """Declare the group. Without shared state, a pause must say so, and there is no more to ask."""
    await h.declare(topic)
    try:
        await h.client.pause(topic, GROUP)
    except Unsupported as error:
        check("shared state" in str(error), f"The refusal does not say what is missing: {error}")
        return False
    await h.client.resume(topic, GROUP)
    return True


async def _info(h: Harness, group: str = GROUP) -> GroupInfo | None:
    return next((info for info in await h.client.groups() if info.group == group), None)


async def groups_are_listed_with_their_workers_until_they_are_deleted(h: Harness) -> None:
    if not await _has_state(h, topic := h.topic()):
        return
    worker, _ = await h.work(topic, group="billing")

    async def workers_are(*pids: int) -> bool:
        info = await _info(h, "billing")
        return info is not None and [worker.pid for worker in info.workers or ()] == list(pids)

    await h.until(lambda: workers_are(os.getpid()), "the worker to be listed", pause=0.2)
    await worker.stop()
    await h.until(workers_are, "the worker to be gone", pause=0.2)
    with raises(NotFound, "Pausing a mistyped group") as caught:
        await h.client.pause(topic, "biling")
    check('Did you mean "billing"?' in str(caught.error), f"No nearest name in: {caught.error}")
    await h.client.pause(topic, "billing")
    await h.client.delete_group(topic, "billing")

    async def only_the_other() -> bool:
        return [info.group for info in await h.client.groups()] == [GROUP]

    await h.until(only_the_other, "the deleted group to leave the list", pause=0.2)
    await h.client.delete_topic(topic)
    left = await engine_of(h.client).runtime().state.exchange()
    equal(left.groups(), set(), "The entries after the topic was deleted")


async def a_pause_lets_handlers_finish_and_outlasts_every_worker(h: Harness) -> None:
    topic, finish = h.topic(), asyncio.Event()
    if not await _has_state(h, topic):
        return
    first, history = await h.work(topic, held_by(finish))
    await h.send(topic, "running")
    await h.until(lambda: history.running, "the handler to start")
    await h.client.pause(topic, GROUP)
    await h.warned(first.bus, "paused", "the worker to hear of the pause")
    check((await first.bus.health()).ok, "A paused worker is unhealthy.")
    await h.send(topic, "held")
    finish.set()
    await h.handled(history, ["running"])
    await first.stop()
    second, _ = await h.work(topic, history=history)
    await h.warned(second.bus, "paused", "a new worker to be paused")
    info = await _info(h)
    check(info and info.paused, f"The group is listed as {info}.")
    equal(history.ids, ["running"], "What was handled during the pause")
    await h.client.resume(topic, GROUP)
    await h.handled(history, ["held"])
    await h.none_dead(topic)


async def a_rate_is_shared_by_the_workers_of_a_group(h: Harness) -> None:
    if not await _has_state(h, topic := h.topic()):
        with raises(Unsupported, "Starting a group with a rate"):
            await h.work(topic, rate="4/s")
        return
    starts: list[float] = []

    async def note(message: Message[bytes]) -> None:
        starts.append(time.monotonic())

    def within_the_rate() -> bool:
        # Load can only make it slower. Two workers at the whole rate each would take 2 s.
        return len(starts) > 16 and starts[-1] - starts[-17] > 3

    first, history = await h.work(topic, note, rate="4/s", concurrency=1)
    await h.work(topic, note, rate="4/s", concurrency=1, history=history)
    await engine_of(first.bus).worker().presence.refresh()
    await h.send(topic, *numbered("m", 200))
    await h.until(within_the_rate, "two workers to start 4 handlers a second between them")


@case("ordering", name="an_old_worker_skips_nothing_on_an_ordered_topic_either", ordered=True)
async def an_old_worker_skips_nothing_that_a_newer_filter_wants(h: Harness, **shape: Any) -> None:
    if not await _has_state(h, topic := h.topic(**shape)):
        return
    old, before = await h.work(topic, route="paid")
    new, after = await h.work(topic, route=["paid", "refunded"])
    await new.stop()  # As in a restart. Its filter counts all the same.
    await engine_of(old.bus).worker().presence.refresh()
    ids = numbered("m", 24)
    items = [Outgoing(b"", id=id, key=id, route="refunded") for id in ids]
    await h.client.publish_many(topic, [*items, Outgoing(b"", key="k", route="neither")])
    what = "the old worker to get a message that only the new one wants"
    await h.warned(old.bus, "another filter", what)
    await old.stop()
    await h.consume(topic, ids, route=["paid", "refunded"], history=after)
    same_items(set(after.ids), ids, "What the new worker handled")
    equal(before.ids, [], "What the old worker handled")


@case("ordering")
async def a_schedules_tick_runs_once_while_workers_come_and_go(h: Harness) -> None:
    if not await _has_state(h, h.topic()):
        return
    name, ticks, workers = h.name(prefix="every.").removeprefix("every."), list[datetime](), []
    for _ in range(3):
        bus = h.bus()
        bus.every(0.3, name=name)(lambda tick: ticks.append(tick))
        workers.append(await h.start(bus))
        for older in workers[:-1]:
            await older.stop()
        seen = len(ticks)
        await h.until(lambda: len(ticks) > seen + 1, "two more ticks")  # noqa: B023
    equal(ticks, sorted(set(ticks)), "The ticks that ran")
