"""Promise 5: a message that kills its worker is dead-lettered, and no other is."""

from typing import Any

from unibus import Message
from unibus.testing.contract.checks import check, equal
from unibus.testing.contract.harness import GROUP, Harness, hang, numbered
from unibus.testing.contract.history import KILL
from unibus.testing.contract.registry import case


@case("persistent")
@case("persistent", "ordering", name="a_killer_on_an_ordered_topic_is_kept_alike", ordered=True)
@case("persistent", name="a_killer_in_a_batch_is_kept_and_the_rest_of_it_runs", batch=True)
async def a_message_that_kills_its_worker_is_kept_and_its_neighbours_run(
    h: Harness, ordered: bool = False, batch: bool = False
) -> None:
    topic, history = await h.declared_topic(ordered=ordered, partitions=1 + ordered), h.history()
    options: dict[str, Any] = {"batch_size": 10, "batch_wait": 0.2} if batch else {"concurrency": 3}
    options["on_dead"] = "continue"  # Or the killer would hold its key.
    deaths = 6 if batch else 5
    # The neighbours are slower than the killer, so they are running or buffered when it strikes.
    await h.send(topic, "a0", key="a")
    await h.send(topic, "killer", key="a", headers={"sleep": "0.1", "die": ""})
    innocent = ["a0", *await h.send(topic, "a1", key="a", headers={"sleep": "0.25"})]
    for key in "bc":
        innocent += await h.send(topic, f"{key}0", key=key, headers={"sleep": "0.25"})
    dead = h.client.dead_letters(topic, GROUP)

    async def died_or_finished() -> bool:
        if worker.exit_code is not None:
            return True
        return set(history.done) >= set(innocent) and bool(await dead.list())

    for _ in range(deaths + 1):
        worker = await h.spawn(topic, history, lease=h.short_lease(), max_crashes=1, **options)
        await h.until(died_or_finished, "the killer to strike or to be dead-lettered", pause=0.2)
        if worker.exit_code is None:
            break
        check(worker.exit_code in (-KILL, KILL), str(worker))
    check(worker.exit_code is None, f"The message killed {deaths + 1} workers, with max_crashes=1.")
    await h.drained(topic)
    entries = await dead.list()
    equal({entry.id for entry in entries}, {"killer"}, "The dead letters")
    check(entries[0].error.startswith("WorkerCrashed"), f"Its error is {entries[0].error!r}.")
    equal(entries[0].body, b"killer", "Its body")
    if ordered:
        first_runs = list(dict.fromkeys(run.id for run in history.in_order() if run.key == "a"))
        equal(first_runs, ["a0", "killer", "a1"], "The order of the killer's key")


@case("persistent")
async def five_kills_from_outside_blame_nothing_and_slow_nothing(h: Harness) -> None:
    topic, history, running = await h.declared_topic(partitions=1), h.history(), set[str]()
    ids = await h.send(topic, *numbered("m", 3), headers={"wait": ""})
    for _ in range(5):
        worker, runs = await h.spawn(topic, history, lease=h.short_lease()), len(history.runs)
        await h.until(lambda runs=runs: len(history.runs) >= runs + 3, "all three to begin")  # type: ignore[misc]
        await worker.kill()
    health = []

    async def meet(message: Message[bytes]) -> None:
        running.add(message.id)
        await h.until(lambda: len(running) == 3, "the three suspects to run side by side")
        health.append(await bus.health())

    bus = h.bus()
    await h.consume(topic, ids, behaviour=meet, bus=bus, lease=h.short_lease())
    await h.drained(topic)
    await h.none_dead(topic)
    check(health[0].ok, f"A search made the worker unhealthy: {health[0].reasons}")
    warning = health[0].warnings.get(f"{topic.name}/{GROUP}", "")
    check("search" in warning, f"During the search, the warnings were {health[0].warnings}.")


@case("ordering")
async def clean_stops_are_no_evidence_of_a_crash(h: Harness) -> None:
    topic = await h.declared_topic(ordered=True, partitions=1)
    await h.send(topic, "long", key="k")
    for _ in range(6):
        worker, history = await h.work(topic, hang, grace=0, max_crashes=1)
        await h.until(lambda history=history: history.runs, "the long job to begin")  # type: ignore[misc]
        equal((await worker.bus.health()).warnings.get(f"{topic.name}/{GROUP}"), None, "A warning")
        await worker.stop()
    history = await h.consume(topic, ["long"], max_crashes=1)
    await h.none_dead(topic)


@case("persistent")
async def a_handler_that_blocks_past_its_lease_ends_and_is_not_called_a_crash(h: Harness) -> None:
    topic, history = await h.declared_topic(partitions=1), h.history()
    lease = h.short_lease()
    await h.send(topic, "m", headers={"block": str(lease * 2 + 0.5)})
    await h.spawn(topic, history, lease=lease, max_crashes=1)
    await h.handled(history, ["m"])
    await h.handled(history, await h.send(topic, "later"))
    await h.drained(topic)
    await h.none_dead(topic)
    equal(history.attempts("m"), [1], "The runs")
