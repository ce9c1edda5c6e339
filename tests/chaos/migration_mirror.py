"""Two mirrored brokers. Each is killed in turn, and every process restarts while it is dead."""

import asyncio
import contextlib
import os
import time
from collections import Counter

import localbrokers
from chaos import checker, migration, sites, traffic
from chaos.processes import Fleet
from chaos.report import Result
from chaos.stage import Stage, Stuck
from unibus import Bus, Dedup, UnibusError

BACKENDS = sites.SERVERS

_SHARE = 0.1
_BETWEEN = 200


class _Unordered:
    """Stands for the bus in `traffic`. Adds dedup, and leaves out the ordered topic."""

    def __init__(self, bus, store):
        self._bus, self._store = bus, store

    def subscribe(self, topic, **options):
        if topic.ordered:
            return lambda handler: handler
        return self._bus.subscribe(topic, dedup=Dedup(self._store), **options)


def worker(seat):
    os.environ.update(seat.settings["environment"])
    bus = Bus()
    traffic.subscribe(_Unordered(bus, seat.settings["store"]), seat.settings["lease"], seat.history)
    bus.run()


def publisher(seat):
    os.environ.update(seat.settings["environment"])

    async def main():
        async with Bus() as bus, asyncio.TaskGroup() as tasks:
            stopped = tasks.create_task(traffic._until_sigterm(seat))
            tasks.create_task(traffic._publish(seat, bus, traffic.PLAIN, stopped))

    asyncio.run(main())


def run(site, folder, options):
    began, problems, while_dead = time.monotonic(), [], 0
    partner = "rabbitmq" if site.backend == "nats" else "nats"
    with contextlib.ExitStack() as stack:
        other = stack.enter_context(localbrokers.start(partner))
        urls = f"{site.url} {other.url}"
        environment = migration.COMMON | {"UNIBUS_URL": urls, "UNIBUS_PUBLISH_POLICY": "mirror"}
        store = f"sqlite:///{folder}/dedup.db"
        settings = vars(options) | {"environment": environment, "store": store}
        settings["rate"] *= _SHARE
        roles = {"publisher": publisher, "worker": worker}
        fleet = stack.enter_context(Fleet(folder, roles, settings, [__name__, *migration.PRELOAD]))
        stage = Stage(site, fleet, folder, options)
        try:
            asyncio.run(_declare(urls, store, options.lease))
            migration.roll(stage)
            for broker, key in ((site.broker, site.url), (other, other.url)):
                while_dead += _without(stage, broker, urls, f"broker {Bus(key).url}")
            _flow(stage)
            migration.finish(stage, environment, [traffic.PLAIN.name])
        except (Stuck, UnibusError) as error:
            stage.say(str(error))
            problems.append(f"stuck: {error}")
    verdict = migration.judge(stage, problems)
    runs = Counter(run.id for run in checker.Facts(stage.events).runs if run.outcome == "ok")
    twice = [id for id, count in runs.items() if count > 1]
    unconfirmed = verdict.outcomes["refused"] + verdict.outcomes["unknown"]
    problems += [f"{id} was handled twice" for id in twice]
    problems += [f"{unconfirmed} publishes were not confirmed"] * bool(unconfirmed)
    row = {
        "Backend": f"{site.label} + {partner}",
        "Confirmed": verdict.outcomes["confirmed"],
        "With one dead": while_dead,
        "Not confirmed": unconfirmed,
        "Lost": len(verdict.lost),
        "Handled twice": len(twice),
        "Run, s": round(time.monotonic() - began),
    }
    return Result(row, problems, vars(verdict))


async def _declare(urls, store, lease):
    bus = Bus(urls, namespace="chaos", connect_timeout=120)
    traffic.subscribe(_Unordered(bus, store), lease)
    async with bus:
        pass


def _without(stage, broker, urls, key):
    """Kill a broker, and start it again. Returns how many publishes were confirmed in between."""
    progress = stage.progress
    _flow(stage)
    stage.say(f"killing {broker.name}")
    broker.kill()
    before = progress.confirmed
    _flow(stage)
    migration.roll(stage)
    # Whatever was confirmed is on the other broker too, so none of it may wait for this one.
    owed = progress.unhandled - progress.given_up
    stage.wait(lambda: owed <= progress.handled | progress.given_up, "messages from the other")
    if (reasons := asyncio.run(_unwell(urls))) != [key]:
        raise Stuck(f"health names {reasons}, not {key}")
    confirmed = progress.confirmed - before
    broker.start()
    stage.wait(lambda: not asyncio.run(_unwell(urls)), "health to turn true")
    return confirmed


def _flow(stage):
    progress = stage.progress
    goal = progress.confirmed + _BETWEEN
    stage.wait(lambda: progress.confirmed >= goal, "publishes", advance=lambda: progress.confirmed)


async def _unwell(urls):
    async with Bus(urls, namespace="chaos", publish_policy="mirror", connect_timeout=30) as bus:
        return list((await bus.health()).reasons)
