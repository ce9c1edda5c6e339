"""A publisher and a worker that write down all they do, on a plain and an ordered topic."""

import asyncio
import contextlib
import itertools
import random
import signal
import time

from chaos import sabotage
from chaos.stage import BRAKE
from unibus import Bus, Message, Outgoing, PublishManyError, Reject, Retry, Topic

PLAIN = Topic("plain")
ORDERED = Topic("ordered", ordered=True)
SHARES = {PLAIN.name: 0.7, ORDERED.name: 0.3}
GROUP = "checked"
PUBLISHERS, WORKERS = 2, 3

_KEYS = 16
_TICK = 0.1
_RETRY = Retry(attempts=3, delay=0.3)
# An ordered retry holds back its partition.
_RETRY_IN_PLACE = Retry(attempts=3, delay=0.02)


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
        if not items:
            continue
        ids, keys = [item.id for item in items], [item.key for item in items]
        seat.history.write("send", topic=topic.name, ids=ids, keys=keys if topic.ordered else None)
        try:
            outcomes = {"confirmed": await bus.publish_many(topic, items)}
        except PublishManyError as error:
            outcomes = {
                "confirmed": error.accepted,
                "refused": error.refused,
                "unknown": error.unknown,
            }
        for outcome, which in outcomes.items():
            if which:
                seat.history.write(outcome, ids=which)


def _script(draw, topic, rate):
    """What the handler is to do. At a low rate more messages fail, so that faults meet some."""
    trouble = min(0.3, max(0.03, 10 / rate))
    failures = draw.choice((1, 1, 1, 1, 2, 2, 3, "reject")) if draw.random() < trouble else 0
    slow = 0.05 if topic.ordered else 0.5
    return {"failures": failures, "seconds": slow if draw.random() < trouble / 2 else 0.002}


def subscribe(bus, lease, history=None, threads=False):
    runs = itertools.count()

    @contextlib.contextmanager
    def recorded(message):
        run, outcome, failures = next(runs), "lost", message.payload["failures"]
        history.write("start", run=run, id=message.id, attempt=message.attempt)
        try:
            yield message.payload["seconds"]
            if message.lost:
                return
            if failures == "reject":
                outcome = "dead"
                raise Reject("as scripted")
            if message.attempt <= failures:
                outcome = "dead" if message.attempt >= _RETRY.attempts else "retry"
                raise RuntimeError("as scripted")
            outcome = "ok"
        finally:
            history.write("end", run=run, outcome=outcome)

    async def in_loop(message: Message[dict]):
        with recorded(message) as seconds:
            await asyncio.sleep(seconds)

    def in_thread(message: Message[dict]):
        with recorded(message) as seconds:
            time.sleep(seconds)

    for topic, retry in ((PLAIN, _RETRY), (ORDERED, _RETRY_IN_PLACE)):
        register = bus.subscribe(topic, group=GROUP, retry=retry, lease=lease)
        register(in_thread if threads else in_loop)
    return bus


def worker(seat):
    threads = random.Random(f"{seat.settings['seed']} {seat.name}").random() < 1 / 3
    subscribe(_prepare(seat), seat.settings["lease"], seat.history, threads).run()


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
