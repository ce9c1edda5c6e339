"""Keys go aside for every reason, while their owners are killed, frozen and replaced.

Messages wait for long retries and for delays, dead letters hold their keys until an operator
redrives, mends or purges them, and one key comes in bursts that fill its partition's window.
"""

import asyncio
import copy
import itertools
import random
import signal
import sys
import time

from chaos import sites, traffic
from chaos.faults import FAULTS, Fault
from chaos.scenarios import faults
from unibus import Outgoing

BACKENDS = sites.BACKENDS
PUBLISHERS = 1

_MESSAGES, _FAULTS = 44, 7
"""The first is in seconds of the steady rate. With the bursts they take some 25 s."""
_SHARE = 0.12
"""Of --rate. There are keys for two seconds of messages, and a burst has those of seven."""
_WAITS = [0.2, 5.0]
_DELAY = 4.0
_BURST_EVERY = 10.0


def publisher(seat):
    draw, rate = random.Random(seat.settings["seed"]), seat.settings["rate"] * _SHARE
    numbers, trouble = itertools.count(), min(0.5, 5 / rate)

    def item(key, *, failing=False, delay=None):
        failures = draw.choice((1, 1, 2, 2, 3, 3, "reject")) if failing else 0
        script = {"failures": failures, "seconds": 0.005, "release": draw.choice(traffic.RELEASES)}
        return Outgoing(script, key=key, id=f"{key}.{next(numbers)}", delay=delay)

    def key():
        return f"k{draw.randrange(max(20, int(2 * rate)))}"

    async def main():
        async with traffic.new_bus(seat.settings) as bus:
            stopped = asyncio.create_task(traffic._until_sigterm(seat))
            for tick in itertools.takewhile(lambda _: not stopped.done(), itertools.count()):
                items = [item(key(), failing=draw.random() < trouble) for _ in range(int(rate / 2))]
                if tick % (2 * _BURST_EVERY) == 5:
                    items += [item("hot", failing=not n) for n in range(int(7 * rate))]
                await traffic.send(seat, bus, traffic.ORDERED, items)
                if draw.random() < trouble * rate / 10:
                    late = [item(key(), delay=_DELAY)]
                    await traffic.send(seat, bus, traffic.ORDERED, late, delay=_DELAY)
                await asyncio.sleep(0.5)

    asyncio.run(main())


def worker(seat):
    bus, lease = traffic.new_bus(seat.settings), seat.settings["lease"]
    traffic.subscribe(bus, lease, seat.history, topics=[traffic.ORDERED], waits=_WAITS).run()


def depose(stage):
    """Freeze a worker, and wake it once a partition of its has moved."""
    victim, owners = stage.pick("worker"), stage.progress.owners
    victim.signal(signal.SIGSTOP)
    stage.read()
    had = [partition for partition in owners if owners[partition] == victim.name]
    time.sleep(stage.options.lease * 1.5)
    stage.wait(lambda: not had or any(owners[p] != victim.name for p in had), "a partition to move")
    victim.signal(signal.SIGCONT)
    return {"victim": victim.name, "severs": victim.name}


def deploy(stage):
    for old in stage.fleet.serving("worker"):
        stage.wait(lambda: old.name in stage.progress.working, f"{old.name} to work")  # noqa: B023
        stage.fleet.start("worker")
        old.end(signal.SIGTERM)
        stage.wait(lambda: old.gone, f"{old.name} to exit")  # noqa: B023


_KINDS = {
    "kill-worker": Fault(FAULTS["kill-worker"].inject, 3),
    "depose-worker": Fault(depose, 2),
    "deploy": Fault(deploy, 2),
}


def run(site, folder, options):
    options = copy.copy(options)
    options.messages, options.faults = int(options.rate * _SHARE * _MESSAGES), _FAULTS
    result = faults.run(site, folder, options, sys.modules[__name__], _KINDS)
    result.row["Long retries"] = result.details["long_retries"]
    if not (result.row["Long retries"] and result.row["Keys held"]):
        result.problems.append("no key waited for a long retry, or none for a dead letter")
    return result
