"""The faults. Each is a function of the `Stage`, and returns once it has undone its damage.

What it returns is added to its event in the history; checker.py names the fields it reads.
"""

import contextlib
import signal
import sqlite3
import time
from dataclasses import dataclass
from functools import partial

from chaos import inspection
from chaos.sites import SERVERS

# Longer than it takes unibus to give up a silent connection.
LONG_SILENCE = 16.0


def end_process(role, number, stage):
    victim = stage.pick(role)
    victim.end(number)
    stage.fleet.start(role)
    stage.wait(lambda: victim.gone, f"{victim.name} to exit")
    return {"victim": victim.name, "kills": victim.name if number == signal.SIGKILL else None}


def kill_everything(stage):
    victims = stage.fleet.serving("worker") + stage.fleet.serving("publisher")
    for victim in victims:
        victim.end(signal.SIGKILL)
    for victim in victims:
        stage.fleet.start(victim.role)


def trap_worker(trap, number, stage):
    """See sabotage.allow_traps."""
    victim = stage.pick("worker")
    victim.expect(number)
    victim.signal(trap)
    stage.wait(lambda: victim.gone, f"{victim.name} to store a copy and exit")
    stage.fleet.start("worker")
    stage.wait(lambda: victim.name in stage.progress.trapped, f"{victim.name}'s trap to be logged")
    return {"victim": victim.name}


def join_and_leave(stage):
    """One more worker for a moment. The one that leaves need not be the one that came."""
    newcomer = stage.fleet.start("worker")
    stage.wait(lambda: newcomer.name in stage.progress.working, f"{newcomer.name} to get work")
    leaver = stage.pick("worker")
    leaver.end(signal.SIGTERM)
    stage.wait(lambda: leaver.gone, f"{leaver.name} to exit")
    return {"victim": leaver.name}


def freeze_worker(stage):
    victim = stage.pick("worker")
    victim.signal(signal.SIGSTOP)
    time.sleep(stage.options.lease * stage.random.uniform(1.25, 1.75))
    victim.signal(signal.SIGCONT)
    return {"victim": victim.name, "severs": victim.name}


def cut_connections(stage):
    stage.site.cut()
    return {"severs": "*"}


def refuse_connections(stage):
    with stage.site.unreachable():
        time.sleep(stage.random.uniform(0.3, 1.5))
    return {"severs": "*"}


def stall_connections(stage):
    with stage.site.silent():
        time.sleep(stage.options.lease * stage.random.uniform(0.5, 1.5))
    return {"severs": "*"}


def freeze_broker(stage, seconds=None):
    broker = stage.site.broker
    node = stage.random.randrange(len(broker.nodes))
    broker.freeze(node)
    time.sleep(seconds or stage.options.lease * stage.random.uniform(0.5, 1.5))
    broker.thaw(node)
    return {"severs": "*", "node": node}


def restart_broker(stage):
    stage.site.broker.kill()
    # Long enough for workers to empty their buffers, which would pass for a recovery.
    time.sleep(1.5)
    stage.site.broker.start()
    return {"severs": "*", "ready": time.monotonic()}


def kill_leader(stage):
    """The node stays down until the other two have carried new messages on every topic."""
    broker, leads = stage.site.broker, []

    def replicated():
        leads[:] = inspection.leads(broker)
        return leads and all(lead.replicas == len(broker.nodes) for lead in leads)

    stage.wait(replicated, "every resource to have all its replicas", every=0.5)
    lead = leads[int(stage.random.random() * len(leads))]
    broker.kill(lead.node)
    killed = time.monotonic()
    stage.wait(lambda: stage.progress.carried_since(killed), "traffic without the leader")
    broker.start(lead.node)
    return {"severs": "*", "leader_lost": killed, "node": lead.node, "led": lead.resource}


def lock_database(stage):
    with contextlib.closing(sqlite3.connect(stage.site.file, timeout=60)) as database:
        database.execute("BEGIN IMMEDIATE")
        time.sleep(stage.options.lease * stage.random.uniform(0.5, 1.5))
    return {"severs": "*"}


def misbehave(name, chance, stage):
    """Have the proxy in front of moto misbehave, until it has done so a few times."""
    aws = stage.site.aws
    before = aws.injected[name]
    setattr(aws, name, chance)
    stage.wait(lambda: aws.injected[name] >= before + 5, f"five times {name}")
    setattr(aws, name, 0)
    severs = {} if name in ("duplicate", "reorder") else {"severs": "*"}
    return {"injected": aws.injected[name] - before, **severs}


@dataclass(frozen=True)
class Fault:
    inject: object
    weight: int
    """Its share of a run. With 0 it happens once, in runs of at least `LONG_RUN` faults."""
    applies: object = lambda site: True


def _networked(site):
    return bool(site.proxies)


def _real(site):
    return site.backend in SERVERS


def _sqs(site):
    return site.backend == "sqs"


LONG_RUN = 20
KILL, TERM = signal.SIGKILL, signal.SIGTERM
FAULTS = {
    "kill-worker": Fault(partial(end_process, "worker", KILL), 8),
    "term-worker": Fault(partial(end_process, "worker", TERM), 4),
    "kill-publisher": Fault(partial(end_process, "publisher", KILL), 2),
    "kill-everything": Fault(kill_everything, 0),
    "kill-before-copy": Fault(partial(trap_worker, signal.SIGHUP, KILL), 3),
    "kill-after-copy": Fault(partial(trap_worker, signal.SIGUSR1, KILL), 5),
    "term-after-copy": Fault(partial(trap_worker, signal.SIGUSR2, TERM), 3),
    "join-and-leave": Fault(join_and_leave, 4),
    "freeze-worker": Fault(freeze_worker, 4),
    "cut-connections": Fault(cut_connections, 5, _networked),
    "refuse-connections": Fault(refuse_connections, 2, _networked),
    "stall-connections": Fault(stall_connections, 2, _networked),
    "freeze-broker": Fault(freeze_broker, 2, _real),
    "freeze-broker-long": Fault(partial(freeze_broker, seconds=LONG_SILENCE), 0, _real),
    "restart-broker": Fault(restart_broker, 5, lambda site: _real(site) and site.nodes == 1),
    "kill-leader": Fault(kill_leader, 20, lambda site: site.nodes > 1),
    "lock-database": Fault(lock_database, 4, lambda site: site.backend == "sqlite"),
    "throttle": Fault(partial(misbehave, "throttle", 0.3), 2, _sqs),
    "fail-entries": Fault(partial(misbehave, "fail_entry", 0.2), 4, _sqs),
    "lose-answers": Fault(partial(misbehave, "lose_answer", 0.2), 3, _sqs),
    "duplicate": Fault(partial(misbehave, "duplicate", 0.3), 3, _sqs),
    "reorder": Fault(partial(misbehave, "reorder", 1.0), 3, _sqs),
}


def plan(site, count, random, only=None, kinds=FAULTS):
    """`count` faults in a seeded order: each kind once, and the rest in proportion to weight."""
    names = [name for name in only or kinds if kinds[name].applies(site)]
    if not names:
        raise ValueError(f"none of {', '.join(only)} applies to {site.label}")
    weights = {name: kinds[name].weight or bool(only) for name in names}
    chosen = [name for name in names if weights[name] or count >= LONG_RUN]
    random.shuffle(chosen)
    del chosen[count:]
    while len(chosen) < count:
        chosen.append(max(names, key=lambda name: weights[name] / (chosen.count(name) + 0.5)))
    random.shuffle(chosen)
    return chosen
