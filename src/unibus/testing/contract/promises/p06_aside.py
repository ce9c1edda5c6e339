"""Promise 6: a key that has to wait keeps its place, and no other key waits with it."""

import asyncio
import time
from typing import Any

from pydantic import BaseModel

from unibus import Bus, Message, Retry, Topic, event
from unibus.driver import KEY_WINDOW
from unibus.testing.contract.checks import check, equal
from unibus.testing.contract.harness import GROUP, Harness, failing_if, numbered, rejecting
from unibus.testing.contract.registry import case

ONCE = Retry(attempts=1)


@case("ordering", "keys_aside")
async def a_dead_letter_holds_its_key_until_it_is_redriven_mended_or_purged(h: Harness) -> None:
    topic, keys = h.topic(ordered=True, partitions=1), ("redrive", "mend", "purge")
    fail = failing_if(lambda message: message.body.endswith(b"-1"))
    worker, history = await h.work(topic, fail, retry=ONCE)
    for key in keys:
        await h.send(topic, *numbered(f"{key}-", 3), key=key)
    await h.dead(topic, 3)
    await worker.stop()
    await h.work(topic, history=history, bus=(bus := h.bus()))
    for key in keys:
        await h.send(topic, f"{key}-3", key=key)
    await h.sentinel(topic, history)
    await h.counted(topic, keys_aside=3, dead=3)
    await h.warned(bus, "'mend'", "health() to name the keys")
    equal(sorted(history.done), sorted(f"{key}-0" for key in keys), "What has run")
    letters = h.client.dead_letters(topic, GROUP)
    await letters.redrive("redrive-1")
    await letters.redrive("mend-1", transform=lambda _: b"mended")
    await letters.purge()
    await h.settle(topic, history, after=[f"{key}-3" for key in keys])
    for key, second in zip(keys, (["redrive-1"], ["mended"], []), strict=True):
        bodies = [r.body.decode() for r in history.runs if r.key == key and r.outcome == "done"]
        equal(bodies, [f"{key}-0", *second, f"{key}-2", f"{key}-3"], f"The messages of {key}")
    await h.counted(topic, keys_aside=0, dead=0)


@case("ordering")
async def a_rejected_message_lets_its_key_go_on(h: Harness) -> None:
    topic, history = await h.worked_topic(rejecting(b"bad"), ordered=True)
    await h.send(topic, "bad", "next", key="k")
    await h.handled(history, ["next"])
    await h.dead(topic, 1)


@case("ordering", "keys_aside", "persistent")
async def an_ordered_retry_keeps_its_wait_and_attempt_through_a_stop_and_a_kill(h: Harness) -> None:
    topic, history = await h.declared_topic(ordered=True, partitions=1), h.history()
    fail, delays = failing_if(lambda message: message.id == "m0"), [2.5, 4.0]
    worker, _ = await h.work(topic, fail, history=history, retry=Retry(delays=delays))
    await h.send(topic, "m0", key="k", headers={"fail": "2"})
    await h.send(topic, "m1", key="k")
    await h.until(lambda: history.runs, "the first attempt")
    await worker.stop()
    victim = await h.spawn(topic, history, retry={"delays": delays}, lease=h.short_lease())
    await h.until(lambda: len(history.runs) > 1, "the second attempt")
    await h.counted(topic, keys_aside=1)
    await victim.kill()
    await h.consume(topic, ["m1"], history=history, lease=h.short_lease())
    equal(history.attempts("m0"), [1, 2, 3], "The attempts")
    history.check_backoff("m0", *delays)
    history.check_order("k", ["m0", "m1"])


@case("ordering", "keys_aside")
async def a_delayed_message_keeps_its_place_and_only_its_key_waits(h: Harness) -> None:
    _, history = await h.work(topic := h.topic(ordered=True, partitions=1))
    due = time.time() + 4
    await h.client.publish(topic, b"", key="k", id="late", delay=4)
    await h.client.publish(topic, b"", key="never", delay="1d")
    await h.send(topic, "behind", key="k")
    await h.sentinel(topic, history)
    await h.handled(history, ["behind"])
    history.check_order("k", ["late", "behind"])
    check(history.of("late")[0].started >= due, "A delayed message ran early.")


@case("ordering", "keys_aside")
async def keys_that_wait_or_hang_with_a_backlog_stall_no_other(h: Harness) -> None:
    topic, gate = h.topic(ordered=True, partitions=1), asyncio.Event()

    async def behave(message: Message[bytes]) -> None:
        if message.key == "hung":
            await gate.wait()
        elif message.key == "dead" and not gate.is_set():
            raise ValueError("boom")

    _, history = await h.work(topic, behave, retry=ONCE)
    sent = {key: numbered(key, KEY_WINDOW + 10) for key in ("dead", "hung")}
    for key, ids in sent.items():
        await h.send(topic, *ids, key=key)
    await h.sentinel(topic, history)
    await h.dead(topic, 1)
    gate.set()
    await h.client.dead_letters(topic, GROUP).redrive()
    await h.settle(topic, history, after=sent["dead"] + sent["hung"])
    for key, ids in sent.items():
        history.check_order(key, ids)


@event("unibus.contract.opened")
class Opened(BaseModel):
    number: int


@event("unibus.contract.closed")
class Closed(BaseModel):
    number: int


@case("ordering")
async def an_unknown_type_and_its_key_wait_for_a_newer_worker(h: Harness) -> None:
    old = h.topic(model=Opened, ordered=True, partitions=1)
    new = h.topic(model=Opened | Closed, ordered=True, partitions=1)
    seen: list[Opened | Closed] = []

    def version(topic: Topic[Any]) -> Bus:
        bus = h.bus()
        group = bus.group(topic, GROUP)

        @group.on
        async def opened(event: Opened) -> None:
            seen.append(event)

        if topic is new:

            @group.on
            async def closed(event: Closed) -> None:
                seen.append(event)

        return bus

    worker = await h.start(version(old))
    sent: list[Opened | Closed] = [Opened(number=1), Closed(number=2), Opened(number=3)]
    for payload in sent:
        await h.client.publish(new, payload, key="k")
    await h.warned(worker.bus, "newer worker", "the old worker to say that it waits")
    equal(seen, sent[:1], "What the old worker handled")
    await worker.stop()
    await h.start(version(new))
    await h.until(lambda: len(seen) >= 3, "the newer worker to go on")
    equal(seen, sent, "The events")
    await h.none_dead(new)
