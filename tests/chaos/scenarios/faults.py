"""Steady traffic with retries and dead letters, through one fault after another."""

import signal
import statistics
import time
from functools import partial

from chaos import checker, inspection, sabotage, sites, traffic
from chaos.faults import FAULTS
from chaos.processes import Fleet
from chaos.report import Result
from chaos.stage import Stage, Stuck
from unibus import UnibusError

BACKENDS = sites.BACKENDS

# RabbitMQ 4.2 loses a quorum queue that is killed right after it was declared.
_YOUNG_QUEUE = 2.0


def run(site, folder, options, actors=traffic, kinds=FAULTS):
    """`actors` is a module with a `publisher`, a `worker` and the number of `PUBLISHERS`."""
    began, problems = time.monotonic(), []
    settings = {"url": site.url} | vars(options)
    roles = {"publisher": actors.publisher, "worker": actors.worker, "operator": traffic.operator}
    preload = [actors.__name__, sabotage.transport_class(site.url).__module__]
    traffic.declare(settings)
    with Fleet(folder, roles, settings, preload) as fleet:
        stage = Stage(site, fleet, folder, options)
        for role in ["worker"] * traffic.WORKERS + ["publisher"] * actors.PUBLISHERS + ["operator"]:
            fleet.start(role)
        for step in (partial(_disturb, kinds), _drain, _collect):
            try:
                step(stage, settings)
            except (Stuck, UnibusError) as error:
                stage.say(str(error))
                problems.append(f"stuck: {error}")
    stage.read()
    stage.history.close()
    verdict = checker.check(stage.events)
    problems += [f"{kind}: {text}" for kind, found in verdict.violations.items() for text in found]
    if verdict.blamed:
        problems.append(f"{verdict.blamed} healthy messages were blamed for crashes")
    return Result(_row(site, verdict, time.monotonic() - began), problems, vars(verdict))


def _disturb(kinds, stage, settings):
    stage.wait(lambda: {"retry", "dead"} <= stage.progress.outcomes, "a retry and a dead letter")
    if stage.site.backend == "rabbitmq":
        time.sleep(_YOUNG_QUEUE)
    stage.inject_faults(kinds)


def _drain(stage, settings):
    """Stop publishing, and wait until nothing is owed and nothing can come back."""
    progress, publishers = stage.progress, stage.fleet.serving("publisher")
    stage.wait(lambda: all(p.name in progress.ready for p in publishers), "publishers to be up")
    _stop(stage, publishers)
    stage.say(f"draining {len(progress.unhandled - progress.given_up)} messages")
    quiet, buried, looked_at = stage.options.lease + 1, set(), 0.0

    def drained():
        nonlocal looked_at
        if time.monotonic() - max(progress.active_at, looked_at) < quiet:
            return False
        buried.update(e.id for e in traffic.dead_letters(settings) if not traffic.holds(e))
        looked_at = time.monotonic()
        return progress.unhandled <= buried | progress.purged and not stage.read()

    stage.wait(drained, "the last messages", advance=lambda: len(progress.handled))
    _stop(
        stage,
        stage.fleet.serving("operator")
        + [w for w in stage.fleet.serving("worker") if w.name in progress.working],
    )


def _stop(stage, members):
    for member in members:
        member.end(signal.SIGTERM)
    stage.wait(lambda: all(member.gone for member in members), "processes to exit on SIGTERM")


def _collect(stage, settings):
    if stage.site.backend == "kafka":
        for group, at in inspection.rebalances(stage.site.broker):
            topic = next((name for name in traffic.SHARES if f".{name}-" in group), None)
            stage.history.write("rebalanced", topic=topic, at=at)
    for entry in traffic.dead_letters(settings):
        stage.history.write("buried", id=entry.id, error=entry.error)


def _row(site, verdict, seconds):
    row = {
        "Backend": site.label,
        "Confirmed": verdict.outcomes["confirmed"],
        "Faults": verdict.faults.total(),
        "Lost": len(verdict.lost),
        "Out of order": len(verdict.out_of_order),
        "Overlaps": len(verdict.overlaps),
        "Duplicates": verdict.duplicates,
        "Retries": verdict.retries,
        "Dead letters": verdict.dead_letters,
        "Keys held": verdict.releases.total(),
        "Blamed": verdict.blamed,
        "Run, s": round(seconds),
    }
    for column, times in (
        ("Resume, s", verdict.resume),
        ("After rebalance, s", verdict.resume_after_rebalance),
        ("Failover, s", verdict.failover),
    ):
        if times:
            row[column] = f"{statistics.median(times):.2f} (max {max(times):.2f} of {len(times)})"
    return row
