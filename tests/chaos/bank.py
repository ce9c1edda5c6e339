"""Bank transfers through the outbox and the inbox, while their processes are killed at random."""

import asyncio
import contextlib
import random
import signal
import time
from collections import Counter

import sqlalchemy as sa

import localbrokers
from chaos import bank_roles as roles
from chaos import sites
from chaos.history import Reader
from chaos.processes import Fleet
from chaos.report import Result
from chaos.stage import Stuck
from unibus import Bus
from unibus.outbox import Outbox

BACKENDS = (*sites.SERVERS, "sqs")

_FAULTS = ("kill publisher", "kill relay", "kill worker", "freeze relay")
_PRELOAD = ["chaos.bank_roles", "psycopg", "asyncpg"]


@contextlib.contextmanager
def database():
    """An engine for a PostgreSQL of its own, which has the outbox's tables."""
    with localbrokers.start("postgres") as server:
        engine = sa.create_engine(sa.make_url(server.url).set("postgresql+psycopg"))
        try:
            asyncio.run(Outbox(Bus("memory://"), engine).create_tables())
            yield engine
        finally:
            engine.dispose()


def audit(transfers, accounts):
    """What is wrong with the rows (id, balance, debits, credits, out_of_turn) after a plan."""
    expected = {id: [roles.OPENING_BALANCE, 0, 0, 0] for id in range(roles.ACCOUNTS)}
    for transfer in transfers:
        expected[transfer.payer][0] -= transfer.amount
        expected[transfer.payer][1] += 1
        expected[transfer.payee][0] += transfer.amount
        expected[transfer.payee][2] += 1
    found = {id: rest for id, *rest in accounts}
    return [
        f"account {id} has (balance, debits, credits, out of turn) {found.get(id)}, not {right}"
        for id, right in expected.items()
        if found.get(id) != right
    ]


def run(site, folder, options):
    count = options.transfers or (300 if site.backend == "sqs" else 10_000)
    with database() as engine:
        settings = {
            "url": site.url,
            "database": engine.url.render_as_string(hide_password=False),
            "seed": options.seed,
            "transfers": count,
            "lease": options.lease,
            "lead": max(10, count // (options.faults + 1)),
        }
        with Fleet(folder, roles.ROLES, settings, _PRELOAD) as fleet:
            bank, problems, began = Bank(site, engine, fleet, folder, options), [], time.monotonic()
            try:
                bank.trade(count)
            except Stuck as error:
                problems.append(str(error))
        accounts = bank.sql("SELECT id, balance, debits, credits, out_of_turn FROM accounts")
    wrong = audit(roles.plan(options.seed, count), accounts)
    if not bank.duplicates:
        problems.append("no duplicate reached the inbox, so the run proves nothing")
    row = {"Backend": site.label, "Transfers": count}
    row |= {fault.capitalize(): bank.faults[fault] for fault in _FAULTS}
    row["Duplicates dropped"] = bank.duplicates
    row["Wrong accounts"] = len(wrong)
    row["Run, s"] = round(time.monotonic() - began)
    return Result(row, problems + wrong)


class Bank:
    def __init__(self, site, engine, fleet, folder, options):
        self.site, self.engine, self.fleet, self.options = site, engine, fleet, options
        self.random, self.reader = random.Random(options.seed), Reader(folder)
        self.ready, self.owners, self.shares = set(), {}, {}
        self.duplicates, self.faults = 0, Counter()

    def sql(self, statement):
        with self.engine.begin() as connection:
            result = connection.execute(sa.text(statement))
            return result.all() if result.returns_rows else None

    def postings(self):
        return self.sql("SELECT sum(debits + credits) FROM accounts")[0][0]

    @property
    def leader(self):
        """By the database: a relay that wakes from a freeze may announce a lease it has lost."""
        leases = self.sql("SELECT owner FROM unibus_outbox_relays")
        return self.owners.get(leases[0].owner) if leases else None

    def wait(self, condition, what):
        mark, since = None, time.monotonic()
        while True:
            for event in self.reader.news():
                self.duplicates += event["e"] == "duplicate"
                if event["e"] == "ready":
                    self.ready.add(event["by"])
                elif event["e"] == "leading":
                    self.owners[event["owner"]] = event["by"]
            if surprises := self.fleet.surprises():
                raise Stuck("; ".join(surprises))
            if result := condition():
                return result
            if (now := self.postings()) != mark:
                mark, since = now, time.monotonic()
            if time.monotonic() - since > self.options.patience:
                raise Stuck(f"waited {self.options.patience:g} s for {what}")
            time.sleep(0.25)

    def start(self, role, share=None):
        self.shares[self.fleet.start(role, share=share)] = share

    def up(self, role):
        return [member for member in self.fleet.serving(role) if member.name in self.ready]

    def trade(self, count):
        for statement in roles.SCHEMA:
            self.sql(statement)
        for role in ("worker", "worker", "relay", "relay"):
            self.start(role)
        # A group is owed only what is published after it exists.
        self.wait(lambda: len(self.up("worker")) == 2, "the workers to start")
        for share in range(roles.PUBLISHERS):
            self.start("publisher", share)
        faults = [_FAULTS[number % len(_FAULTS)] for number in range(self.options.faults)]
        self.random.shuffle(faults)
        for number, fault in enumerate(faults, 1):
            # Some traffic after each fault, so that the next one meets work under way.
            due = max(2 * count * number // (len(faults) + 2), self.postings() + 1)
            self.wait(lambda due=due: self.postings() >= min(due, 2 * count), "transfers")
            self.inject(*fault.split())
            self.faults[fault] += 1
        self.wait(lambda: self.postings() >= 2 * count, "the last transfers")
        self.wait(lambda: not self.sql("SELECT 1 FROM unibus_outbox LIMIT 1"), "an empty outbox")
        self.wait(lambda: asyncio.run(self.drained()), "the last duplicates")
        staying = [member for member in self.fleet.members if member.expected_exit is None]
        self.wait(lambda: all(m.name in self.ready for m in staying), "every process to start")
        for member in staying:
            member.end(signal.SIGTERM)
        self.wait(lambda: all(member.gone for member in staying), "a clean stop")

    def inject(self, action, role):
        def candidates():
            return [m for m in self.up(role) if role != "relay" or m.name == self.leader]

        victim = self.random.choice(self.wait(candidates, f"a {role} at work"))
        time.sleep(self.random.uniform(0, 0.05))
        if action == "kill":
            victim.end(signal.SIGKILL)
            self.start(role, self.shares[victim])
            return
        victim.signal(signal.SIGSTOP)
        try:
            self.wait(lambda: self.leader != victim.name, "another relay to take over")
            time.sleep(self.random.uniform(0, 0.5))
        finally:
            victim.signal(signal.SIGCONT)

    async def drained(self):
        async with Bus(self.site.url) as bus:
            counts = [await bus.stats(topic, group) for topic, group in roles.GROUPS]
        if dead := sum(stats.dead or 0 for stats in counts):
            raise Stuck(f"{dead} messages are in the dead letters")
        return not any(stats.ready or stats.in_flight or stats.delayed for stats in counts)
