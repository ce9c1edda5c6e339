"""A running pipeline moves from broker to broker, by the steps in docs/migrating.md.

Publishers feed two topics, workers relay each to a second topic and handle it there. So the workers
publish too, and a key passes through several processes. Only their environment ever changes.
"""

import asyncio
import contextlib
import io
import os
import signal
import time
from datetime import UTC, datetime
from unittest import mock

import localbrokers
from chaos import checker, traffic
from chaos.processes import Fleet
from chaos.report import Result
from chaos.stage import Stage, Stuck
from unibus import Bus, Message, Retry, Topic, UnibusError, cli

BACKENDS = ("rabbitmq",)
ROUTE = ("kafka", "nats", "sqs")

INTAKE = {t: Topic(f"intake.{t.name}", ordered=t.ordered) for t in (traffic.PLAIN, traffic.ORDERED)}
COMMON = localbrokers.AWS_ENV | {
    "UNIBUS_NAMESPACE": "chaos",
    "UNIBUS_GRACE": "5",
    "UNIBUS_CONNECT_TIMEOUT": "120",
}
PRELOAD = [__name__, *(f"unibus_{name}.transport" for name in (*BACKENDS, *ROUTE))]
CANNOT_TELL = 3

# A worker and a publisher restart together.
_PAIRS = traffic.PUBLISHERS

# Shares of --rate. Each message here is two, and moto manages some tens of them a second.
_SHARE, _SQS_SHARE = 0.1, 0.02
# The seconds before a cutover in which ordered messages are slow, so that a backlog crosses it.
_SLOW = 4.0


def application(lease=2, history=None):
    bus = traffic.subscribe(Bus(), lease, history)
    for onward, intake in INTAKE.items():
        bus.subscribe(intake, group="relay", lease=lease, retry=Retry(attempts=100, max_delay=1))(
            _relay(bus, onward)
        )
    return bus


def _relay(bus, onward):
    async def relay(message: Message[dict]):
        await bus.publish(onward, message.payload, key=message.key, id=message.id)

    return relay


def __getattr__(name):
    """`chaos.migration:bus` is the application, for the command line."""
    if name != "bus":
        raise AttributeError(name)
    return application()


def worker(seat):
    os.environ.update(seat.settings["environment"])
    application(seat.settings["lease"], seat.history).run()


def operator(seat):
    os.environ.update(seat.settings["environment"])
    traffic.operator(seat, Bus())


class _Intake:
    """Stands for the bus in `traffic`, and sends its messages to the start of the pipeline."""

    def __init__(self, bus, cutover, rate):
        self._bus, self._cutover, self._seconds = bus, cutover, min(3.0, 25 / rate)

    async def publish_many(self, topic, items):
        if topic.ordered and self._cutover and 0 < self._cutover - time.time() < _SLOW:
            for item in items:
                item.payload["seconds"] = self._seconds
        return await self._bus.publish_many(INTAKE[topic], items)


def publisher(seat):
    os.environ.update(seat.settings["environment"])

    async def main():
        async with Bus() as bus, asyncio.TaskGroup() as tasks:
            stopped = tasks.create_task(traffic._until_sigterm(seat))
            intake = _Intake(bus, seat.settings.get("cutover"), seat.settings["rate"])
            for topic in INTAKE:
                tasks.create_task(traffic._publish(seat, intake, topic, stopped))

    asyncio.run(main())


def run(site, folder, options):
    began, problems, hops = time.monotonic(), [], []
    os.environ.update(localbrokers.AWS_ENV)
    roles = {"publisher": publisher, "worker": worker, "operator": operator}
    with contextlib.ExitStack() as stack:
        fleet = stack.enter_context(Fleet(folder, roles, vars(options), PRELOAD))
        stage, old = Stage(site, fleet, folder, options), site.broker
        try:
            environment = COMMON | {"UNIBUS_URL": old.url}
            command(environment, "declare", "chaos.migration:bus", expect=0)
            roll(stage, environment=environment, rate=options.rate * _SHARE)
            for name in ROUTE:
                new = stack.enter_context(localbrokers.start(name))
                hops.append(_move(stage, old, new))
                old.kill()
                old = new
            finish(stage, COMMON | {"UNIBUS_URL": old.url})
        except (Stuck, UnibusError) as error:
            stage.say(str(error))
            problems.append(f"stuck: {error}")
    verdict = judge(stage, problems)
    problems += [f"no backlog crossed the cutover of {h['hop']}" for h in hops if not h["backlog"]]
    row = {
        "Backend": " > ".join([site.label, *ROUTE]),
        "Confirmed": verdict.outcomes["confirmed"],
        "Not confirmed": verdict.outcomes["refused"] + verdict.outcomes["unknown"],
        "Restarts": sum(m.role != "operator" for m in fleet.members) - 2 * _PAIRS,
        "Lost": len(verdict.lost),
        "Out of order": len(verdict.out_of_order),
        "Overlaps": len(verdict.overlaps),
        "Duplicates": verdict.duplicates,
        "Retries": verdict.retries,
        "Dead letters": verdict.dead_letters,
        "Keys held": verdict.releases.total(),
        "Ordered backlog at cutovers": ", ".join(str(hop["backlog"]) for hop in hops),
        "Run, s": round(time.monotonic() - began),
    }
    return Result(row, problems, vars(verdict) | {"hops": hops})


def _move(stage, old, new):
    hop = f"{old.name} > {new.name}"
    rate = stage.options.rate * (_SQS_SHARE if new.name == "sqs" else _SHARE)
    both = COMMON | {"UNIBUS_URL": f"{new.url} {old.url}"}
    app = "--app", "chaos.migration:bus"

    stage.say(f"{hop}: listening on both")
    took = roll(stage, environment=both | {"UNIBUS_CUTOVER": "pending"}, rate=rate)

    cutover = time.time() + 20 + 2 * took
    both["UNIBUS_CUTOVER"] = datetime.fromtimestamp(cutover, UTC).isoformat()
    stage.say(f"{hop}: cutover at {both['UNIBUS_CUTOVER']}")
    left = cutover - time.time()
    if roll(stage, environment=both, rate=rate, cutover=cutover) > left - 1:
        raise Stuck("the restarts took until after the cutover")
    stage.wait(lambda: time.time() >= cutover, "the cutover", advance=time.time)
    waiting = stage.progress.unhandled - stage.progress.given_up
    backlog = sum(".k" in id for id in waiting)

    def drained():
        command(both, "migrate", "dead-letters", *app, expect=0)
        try:
            command(both, "migrate", "check", *app, expect=(old.name == "rabbitmq") * CANNOT_TELL)
        except Stuck as not_yet:
            stage.history.write("checked", output=str(not_yet))
            return False
        return True

    stage.say(f"{hop}: draining {len(waiting)} messages, {backlog} of them ordered")
    progress = stage.progress
    stage.wait(
        lambda: all(id in progress.handled or id in progress.given_up for id in waiting),
        "the backlog",
        advance=lambda: len(progress.handled),
    )
    stage.wait(drained, f"{old.name} to drain", every=2)
    drained_after = time.time() - cutover

    stage.say(f"{hop}: removing {old.name}")
    roll(stage, environment=COMMON | {"UNIBUS_URL": new.url}, rate=rate)
    command(both, "migrate", "check", "--detached", *app, expect=0)
    return {"hop": hop, "backlog": backlog, "drained_after": drained_after}


def roll(stage, **settings):
    """Replace the processes in turn, and let traffic flow. Returns the seconds that it took."""
    began, progress = time.monotonic(), stage.progress
    before = [stage.fleet.serving(role) for role in ("worker", "publisher")]
    operators = stage.fleet.serving("operator")
    if "operator" in stage.fleet.roles:
        stage.fleet.start("operator", **settings)
    for index in range(_PAIRS):
        worker, publisher = (stage.fleet.start(r, **settings) for r in ("worker", "publisher"))
        if before[0]:
            stage.wait(
                lambda: worker.name in progress.working and publisher.name in progress.ready,  # noqa: B023
                f"{worker.name} and {publisher.name} to be at work",
            )
            stop(stage, [members[index] for members in before])
    stop(stage, operators)
    done = time.monotonic()
    stage.wait(lambda: progress.confirmed and progress.carried_since(done), "traffic to flow")
    return done - began


def stop(stage, members):
    operators = {member.name for member in members if member.role == "operator"}
    stage.wait(lambda: operators <= stage.progress.ready, "the operator to be up")
    for member in members:
        member.end(signal.SIGTERM)
    stage.wait(lambda: all(member.gone for member in members), "processes to exit on SIGTERM")


def finish(stage, environment, topics=tuple(traffic.SHARES)):
    """Stop publishing, wait for the last messages, and write down the dead letters."""
    progress = stage.progress
    stop(stage, stage.fleet.serving("publisher"))

    async def dead_letters():
        async with Bus(environment["UNIBUS_URL"], namespace="chaos") as bus:
            return [e for topic in topics async for e in bus.dead_letters(topic, traffic.GROUP)]

    try:
        stage.wait(
            lambda: progress.unhandled <= progress.given_up,
            "the last messages",
            advance=lambda: len(progress.handled),
        )
        stop(stage, stage.fleet.serving("operator"))
        stop(stage, [w for w in stage.fleet.serving("worker") if w.name in progress.working])
    finally:
        for entry in asyncio.run(dead_letters()):
            stage.history.write("buried", id=entry.id, error=entry.error)


def judge(stage, problems):
    stage.read()
    stage.history.close()
    verdict = checker.check(stage.events)
    problems += [f"{kind}: {text}" for kind, found in verdict.violations.items() for text in found]
    return verdict


def command(environment, *arguments, expect=None):
    """Run `unibus` as an operator would, and return its exit status."""
    output = io.StringIO()
    with (
        mock.patch.dict(os.environ, environment),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        status = cli.main(arguments)
    if expect not in (None, status):
        raise Stuck(f"unibus {' '.join(arguments)} failed:\n{output.getvalue()}")
    return status
