"""Promise 5: nothing is dropped, and a dead letter can be found and mended."""

import asyncio
from datetime import UTC, datetime, timedelta

from pydantic import BaseModel

from unibus import Dedup, Message, Outgoing, Reject, Retry, Topic
from unibus._admin.find import Search
from unibus.testing.contract.checks import check, equal, same_items, show
from unibus.testing.contract.harness import GROUP, Harness, failing, failing_if, numbered, rejecting
from unibus.testing.contract.registry import case


class Job(BaseModel):
    number: int


async def a_message_out_of_attempts_is_kept_with_its_error(h: Harness) -> None:
    topic, began = h.topic(), datetime.now(UTC) - timedelta(seconds=1)
    _, history = await h.work(topic, failing(), retry=Retry(attempts=3, delay=0.05))
    await h.client.publish(topic, b"\x00body", id="m", key="k", headers={"Tenant": "north"})
    [entry] = await h.dead(topic, 1)
    equal(
        (entry.id, entry.key, entry.body, dict(entry.headers), entry.error, entry.attempts),
        ("m", "k", b"\x00body", {"Tenant": "north"}, "ValueError: boom", 3),
        "The dead letter",
    )
    check("in behaviour" in (entry.traceback or ""), f"Traceback: {show(entry.traceback)}.")
    check(entry.failed_at and began <= entry.failed_at <= datetime.now(UTC), "failed_at is wrong.")
    await h.settle(topic, history)
    equal(history.attempts("m"), [1, 2, 3], "The attempts")


async def a_rejected_message_is_kept_without_a_retry(h: Harness) -> None:
    topic, history = await h.worked_topic(rejecting(), retry=Retry(delay=0.05))
    await h.send(topic, "m")
    [entry] = await h.dead(topic, 1)
    check("not wanted" in entry.error, f"The dead letter's error is {entry.error!r}.")
    await h.settle(topic, history)
    equal((history.attempts("m"), entry.attempts), ([1], 1), "The attempts")


async def a_malformed_body_is_kept_and_blocks_nothing(h: Harness) -> None:
    topic, bus, numbers = h.topic(model=Job, partitions=1), h.bus(), []

    @bus.subscribe(topic, group=GROUP, concurrency=1)
    async def handle(job: Job) -> None:
        numbers.append(job.number)

    await h.start(bus)
    bodies = [b"", b"null", b"{not json", b"\xff\xfe", b'{"number": "many"}', b"[" * 5000]
    await h.client.publish_many(topic.name, bodies)
    await h.client.publish(topic, Job(number=7))
    entries = await h.dead(topic, len(bodies))
    same_items([(e.body, e.attempts) for e in entries], [(b, 1) for b in bodies], "Dead letters")
    await h.until(lambda: numbers, "the well-formed message")
    equal(numbers, [7], "What the handler got")


async def of_200_messages_with_20_failing_and_20_malformed_none_is_lost(h: Harness) -> None:
    topic, bus = Topic(h.name(), Job), h.bus()
    done: set[int] = set()

    @bus.subscribe(topic, group=GROUP, retry=Retry(delay=0.02))
    async def handle(job: Job) -> None:
        if job.number % 10 == 3:
            raise ValueError("boom")
        done.add(job.number)

    await h.start(bus)
    # In waves, because an SQS emulator slows down with the depth of its queues.
    for end in range(50, 201, 50):
        items = [
            Outgoing(b"{malformed" if n % 10 == 7 else {"number": n}, id=str(n))
            for n in range(end - 50, end)
        ]
        await h.client.publish_many(topic.name, items)
        good = {n for n in range(end) if n % 10 not in (3, 7)}
        await h.until(lambda good=good: done == good, f"{len(good)} messages to be handled")  # type: ignore[misc]
    await h.drained(topic)
    entries = await h.dead(topic, 40)
    expected = [(str(n), 5 if n % 10 == 3 else 1) for n in range(200) if n % 10 in (3, 7)]
    same_items([(entry.id, entry.attempts) for entry in entries], expected, "The dead letters")


async def readers_of_dead_letters_take_none_away_and_hide_none_from_each_other(h: Harness) -> None:
    topic, _ = await h.worked_topic(rejecting())
    ids = await h.send(topic, *numbered("m", 25))
    entry_ids = [entry.entry_id for entry in await h.dead(topic, 25)]
    dead = h.client.dead_letters(topic, GROUP)
    # More often than RabbitMQ's default limit on deliveries.
    for _ in range(22):
        equal(len(await dead.list(limit=11)), 11, "The length of a list with a limit")
    same_items([entry.id async for entry in dead], ids, "The dead letters, iterated")
    same_items([entry.entry_id for entry in await dead.list()], entry_ids, "The entry ids")
    async with h.bus() as second, h.bus() as third:
        readers = [bus.dead_letters(topic, GROUP) for bus in (h.client, second, third)]
        for entries in await asyncio.gather(*(reader.list() for reader in readers)):
            same_items([entry.id for entry in entries], ids, "What one of three readers saw")


async def a_redrive_reaches_one_group_with_the_same_id_and_fresh_attempts(h: Harness) -> None:
    topic, bus, mended = h.topic(), h.bus(), False
    fail_until_mended = failing_if(lambda message: not mended or message.attempt == 1)
    flaky = h.subscribe(bus, topic, fail_until_mended, retry=Retry(attempts=2, delay=0.05))
    steady = h.subscribe(bus, topic, group="steady")
    await h.start(bus)
    await h.send(topic, "m")
    await h.dead(topic, 1)
    await h.none_dead(topic, "steady")
    mended = True
    equal(await h.client.dead_letters(topic, GROUP).redrive(), 1, "The number redriven")
    await h.handled(flaky, ["m"])
    equal(flaky.attempts("m"), [1, 2, 1, 2], "The attempts")
    await h.dead(topic, 0)
    await h.ran_only(topic, steady, ["m"], "steady")


async def redrive_and_purge_touch_only_the_entries_named(h: Harness) -> None:
    worker, _ = await h.work(topic := h.topic(), rejecting())
    await h.send(topic, "redriven", "purged", "kept", "twin", "twin")
    twins = [entry.entry_id for entry in await h.dead(topic, 5) if entry.id == "twin"]
    await worker.stop()
    dead = h.client.dead_letters(topic, GROUP)
    equal(await dead.purge([]), 0, "The number purged by an empty list")
    equal(await dead.purge(["purged", "no-such-id"]), 1, "The number purged")
    equal(await dead.redrive(["redriven", twins[0]]), 2, "The number redriven")
    left = {entry.id: entry.entry_id for entry in await h.dead(topic, 2)}
    equal((sorted(left), left.get("twin")), (["kept", "twin"], twins[1]), "The entries left")
    equal(await dead.purge(), 2, "The number purged at last")
    await h.dead(topic, 0)
    await h.consume_only(topic, ["redriven", "twin"])


async def a_redrive_ends_although_its_messages_die_again(h: Harness) -> None:
    topic, history = await h.worked_topic(rejecting())
    ids = await h.send(topic, *numbered("m", 25))
    await h.dead(topic, 25)
    equal(await h.client.dead_letters(topic, GROUP).redrive(), 25, "The number redriven")
    await h.until(lambda: len(history.runs) >= 50, "every message to run again")
    await h.settle(topic, history)
    same_items([entry.id for entry in await h.dead(topic, 25)], ids, "The dead letters")
    same_items(history.ids, ids * 2, "The runs")


@case("persistent")
async def dead_letters_stay_once_their_retention_is_no_longer_set(h: Harness) -> None:
    limited, _ = await h.work(topic := h.topic(), bus=h.bus(dead_letter_retention=1))
    await limited.stop()
    await h.work(topic, rejecting())
    await h.send(topic, "m")
    [entry] = await h.dead(topic, 1)
    await h.until(lambda: (datetime.now(UTC) - entry.failed_at).seconds >= 2, "it to be overdue")
    await h.dead(topic, 1)


@case("ordering")
async def a_mended_message_reaches_its_group_alone_and_passes_dedup(h: Harness) -> None:
    topic, bus, seen = h.topic(ordered=True), h.bus(), []

    async def note(message: Message[bytes]) -> None:
        if message.body == b"wrong":
            raise Reject("wrong")
        seen.append((message.body, message.key, dict(message.headers), message.edited_from))

    history = h.subscribe(bus, topic, note, dedup=Dedup(f"memory://{h.namespace}"))
    other = h.subscribe(bus, topic, group="other")
    await h.start(bus)
    await h.client.publish(topic, b"wrong", id="m", key="k", headers={"a": "b"})
    await h.dead(topic, 1)
    # From here on, dedup knows the id as handled.
    await h.client.publish(topic, b"twin", id="m", key="k")
    await h.handled(history, ["m"])
    letters = h.client.dead_letters(topic, GROUP)
    equal(await letters.redrive(transform=lambda entry: b"not " + entry.body), 1, "The count")
    await h.until(lambda: len(seen) == 2, "the mended message")
    equal(seen[1], (b"not wrong", "k", {"a": "b"}, "m"), "The mended message")
    await h.sentinel(topic, other)
    equal(set(other.done), {"m"}, "What the other group got")
    await h.dead(topic, 0)


async def a_search_finds_a_message_by_key_and_consumes_nothing(h: Harness) -> None:
    topic, _ = await h.worked_topic(rejecting())
    for key in ("k1", "k2"):
        await h.client.publish(topic, b"wrong", id=f"of-{key}", key=key)
    await h.dead(topic, 2)
    found = Search(h.client, key="k2", timeout=h.patience)
    await found.run([(topic.name, GROUP)], [topic.name])
    equal([(entry.group, entry.id) for entry in found.dead], [(GROUP, "of-k2")], "Dead letters")
    histories = [place for place in found.places if place.group is None]
    if any(place.problem is None for place in histories):
        equal({each.message.id for each in found.published}, {"of-k2"}, "The history")
    else:
        check(histories, "The search did not say that it could not read the history.")
    await h.dead(topic, 2)
