"""A publisher, a worker and an operator that write down all they do."""

import asyncio
import contextlib
import itertools
import json
import logging
import random
import signal
import time

from chaos import sabotage
from chaos.stage import BRAKE
from unibus import Bus, Message, Outgoing, PublishManyError, Reject, Retry, Topic, UnibusError
from unibus.driver import partition_for

PLAIN = Topic("plain")
ORDERED = Topic("ordered", ordered=True)
SHARES = {PLAIN.name: 0.7, ORDERED.name: 0.3}
GROUP = "checked"
PUBLISHERS, WORKERS = 2, 3

RELEASES = ("redrive", "mend", "purge")

_KEYS, _PARTITIONS = 16, 8
_TICK = 0.1
_RETRY = Retry(attempts=3, delay=0.3)
_ORDERED_RETRY = Retry(attempts=3, delay=0.02)


def new_bus(settings):
    return Bus(settings["url"], namespace="chaos", grace=5, publish_timeout=5, connect_timeout=120)


def _prepare(seat):
    transport = sabotage.transport_class(seat.settings["url"])
    if defect := seat.settings.get("defect"):
        sabotage.DEFECTS[defect](transport)
    sabotage.allow_traps(transport, seat.history)
    return new_bus(seat.settings)


async def _until_sigterm(seat):
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    seat.history.write("ready")
    await stop.wait()


def publisher(seat):
    async def main():
        async with _prepare(seat) as bus, asyncio.TaskGroup() as tasks:
            stopped = tasks.create_task(_until_sigterm(seat))
            for topic in (PLAIN, ORDERED):
                tasks.create_task(_publish(seat, bus, topic, stopped))

    asyncio.run(main())


async def _publish(seat, bus, topic, stopped):
    draw = random.Random(f"{seat.settings['seed']} {seat.name} {topic.name}")
    rate = seat.settings["rate"] * SHARES[topic.name] / PUBLISHERS
    numbers, owed, last = itertools.count(), 0.0, time.monotonic()
    while not stopped.done():
        await asyncio.sleep(_TICK)
        now = time.monotonic()
        pace = rate / 10 if (seat.folder / BRAKE).exists() else rate
        # What an outage held up is not made up for, beyond one second's worth.
        owed, last = min(owed + (now - last) * pace, pace + 1), now
        items = []
        while owed >= 1:
            owed -= 1
            key = f"{seat.name}.k{draw.randrange(_KEYS)}" if topic.ordered else None
            id = f"{key or seat.name}.{next(numbers)}"
            items.append(Outgoing(_script(draw, topic, seat.settings["rate"]), key=key, id=id))
        if items:
            await send(seat, bus, topic, items)


async def send(seat, bus, topic, items, **more):
    ids, keys = [item.id for item in items], [item.key for item in items] if topic.ordered else None
    seat.history.write("send", topic=topic.name, ids=ids, keys=keys, **more)
    try:
        outcomes = {"confirmed": await bus.publish_many(topic, items)}
    except PublishManyError as error:
        outcomes = {"confirmed": error.accepted, "refused": error.refused, "unknown": error.unknown}
    for outcome, which in outcomes.items():
        if which:
            seat.history.write(outcome, ids=which)


def _script(draw, topic, rate):
    """What the handler is to do. At a low rate more messages fail, so that faults meet some."""
    trouble = min(0.3, max(0.03, 10 / rate))
    failures = draw.choice((1, 1, 1, 1, 2, 2, 3, "reject")) if draw.random() < trouble else 0
    slow = 0.05 if topic.ordered else 0.5
    seconds = slow if draw.random() < trouble / 2 else 0.002
    return {"failures": failures, "seconds": seconds, "release": draw.choice(RELEASES)}


def subscribe(bus, lease, history=None, threads=False, topics=(PLAIN, ORDERED), waits=None):
    """`waits` are an ordered message's. Those of over 3 s have to outlast the worker."""
    runs, ordered_retry = itertools.count(), Retry(delays=waits) if waits else _ORDERED_RETRY

    @contextlib.contextmanager
    def recorded(message):
        run, outcome, failures = next(runs), "lost", message.payload["failures"]
        id, attempt, more = message.edited_from or message.id, message.attempt, {}
        partition = message.key and partition_for(message.key, _PARTITIONS)
        history.write("start", run=run, id=id, attempt=attempt, partition=partition)
        try:
            yield message.payload["seconds"]
            if message.lost:
                return
            if failures == "reject":
                outcome = "dead"
                raise Reject("as scripted")
            if attempt <= failures and not _repaired(history, id).exists():
                last = "held" if message.topic == ORDERED.name else "dead"
                outcome = last if attempt >= _RETRY.attempts else "retry"
                if waits and outcome == "retry" and waits[attempt - 1] > 3:
                    more["wait"] = waits[attempt - 1]
                raise RuntimeError("as scripted")
            outcome = "ok"
        finally:
            history.write("end", run=run, outcome=outcome, **more)

    async def in_loop(message: Message[dict]):
        with recorded(message) as seconds:
            await asyncio.sleep(seconds)

    def in_thread(message: Message[dict]):
        with recorded(message) as seconds:
            time.sleep(seconds)

    for topic in topics:
        retry = ordered_retry if topic.ordered else _RETRY
        register = bus.subscribe(topic, group=GROUP, retry=retry, lease=lease)
        register(in_thread if threads else in_loop)
    return bus


def worker(seat):
    threads = random.Random(f"{seat.settings['seed']} {seat.name}").random() < 1 / 3
    subscribe(_prepare(seat), seat.settings["lease"], seat.history, threads).run()


def _repaired(history, id):
    """While this file exists, a message's handler no longer fails."""
    return history.folder / f"{id}.repaired"


def holds(entry):
    return entry.topic == ORDERED.name and json.loads(entry.body)["failures"] != "reject"


def operator(seat, bus=None):
    """Leaves each dead letter that holds a key for a moment, and then does as its script says."""

    def mend(entry):
        return json.dumps(json.loads(entry.body) | {"failures": 0}).encode()

    async def release(letters, entries):
        chosen = {how: [] for how in RELEASES}
        for entry in entries:
            id, scripted = entry.edited_from or entry.id, "as scripted" in entry.error
            how = json.loads(entry.body)["release"] if scripted else "purge"
            chosen[how].append(entry.entry_id)
            seat.history.write("releasing", id=id, how=how)
            if how == "purge":
                seat.history.write("buried", id=id, error=entry.error)
            elif how == "redrive":
                _repaired(seat.history, id).touch()
        for how in filter(chosen.get, RELEASES):
            if how == "purge":
                await letters.purge(chosen[how])
            else:
                await letters.redrive(chosen[how], transform=mend if how == "mend" else None)

    async def main():
        async with bus or new_bus(seat.settings) as client:
            stopped = asyncio.create_task(_until_sigterm(seat))
            letters = client.dead_letters(ORDERED, GROUP)
            while not stopped.done():
                try:
                    entries = [e async for e in letters if holds(e)]
                    for entry in entries:
                        seat.history.write("holding", id=entry.edited_from or entry.id)
                    await asyncio.sleep(1)
                    await release(letters, entries)
                except UnibusError as error:
                    logging.warning("The operator tries again: %r", error)
                    await asyncio.sleep(1)

    asyncio.run(main())


def declare(settings):
    async def main():
        async with subscribe(new_bus(settings), settings["lease"]):
            pass

    asyncio.run(main())


def dead_letters(settings):
    async def main():
        async with new_bus(settings) as bus:
            return [e for topic in SHARES async for e in bus.dead_letters(topic, GROUP)]

    return asyncio.run(main())
