"""Publishers, relays and two services start in random order on new topics, and are killed.

Two topics belong to one service, which has two groups on each. The third names both services'
groups. A message that a group never gets, or first gets after a later one of its key, is a
violation.
"""

import asyncio
import itertools
import random
import signal
import time
from collections import defaultdict

from sqlalchemy import create_engine
from sqlalchemy.orm import Session

from chaos import sites
from chaos.history import Reader
from chaos.processes import Fleet
from chaos.report import Result
from unibus import Bus, Topic
from unibus.outbox import Outbox

BACKENDS = sites.BACKENDS
PLAIN = Topic("plain", int, partitions=2)
ORDERED = Topic("ordered", int, ordered=True, partitions=2)
SHARED = Topic("shared", int, partitions=2, groups=["billing", "mail"])
TOPICS = PLAIN, ORDERED, SHARED
SERVICES = {
    "billing": [*itertools.product([PLAIN, ORDERED], ["billing", "audit"]), (SHARED, "billing")],
    "mail": [(SHARED, "mail")],
}


def _bus(url):
    return Bus(url, namespace="chaos", connect_timeout=120, publish_timeout=120)


def _database(folder):
    return create_engine(f"sqlite:///{folder}/outbox.db")


def service(seat):
    bus = _bus(seat.settings["url"])

    def subscribe(topic, group):
        @bus.subscribe(topic, group=group, lease=seat.settings["lease"])
        async def handle(number: int):
            seat.history.write("handled", topic=topic.name, group=group, number=number)

    for each in SERVICES[seat.settings["service"]]:
        subscribe(*each)

    async def main():
        async with bus.running():
            await asyncio.Event().wait()

    asyncio.run(main())


def publisher(seat):
    async def publish(bus, topic):
        for number in range(first := seat.settings["first"], first + 60):
            await bus.publish(topic, number, key=seat.name)
            seat.history.write("confirmed", topic=topic.name, number=number)
            await asyncio.sleep(0.05)

    async def main():
        async with _bus(seat.settings["url"]) as bus:
            await asyncio.gather(*(publish(bus, topic) for topic in TOPICS))
        seat.history.write("finished")
        await asyncio.Event().wait()

    asyncio.run(main())


def relay(seat):
    async def main():
        bus = _bus(seat.settings["url"])
        async with bus, Outbox(bus, _database(seat.folder)).relaying():
            await asyncio.Event().wait()

    asyncio.run(main())


def _commit_rows(url, folder):
    outbox = Outbox(_bus(url), database := _database(folder))
    asyncio.run(outbox.create_tables())
    rows = list(itertools.product(TOPICS, range(10)))
    with Session(database) as session, session.begin():
        for topic, number in rows:
            outbox.add(session, topic, number, key="outbox")
    database.dispose()
    return {(topic.name, number) for topic, number in rows}


def run(site, folder, options):
    dice, firsts = random.Random(options.seed), itertools.count(100, 100)
    confirmed, handled = _commit_rows(site.url, folder), defaultdict(dict)
    reader, finished, since = Reader(folder), False, time.monotonic()
    groups = [(topic.name, group) for each in SERVICES.values() for topic, group in each]

    def missing():
        owed = ((t, g, n) for t, g in groups for topic, n in confirmed if topic == t)
        return sorted(each for each in owed if each[2] not in handled[each[:2]])

    roles = {"publisher": publisher, "relay": relay, "billing": service, "mail": service}
    settings = {"url": site.url, "lease": options.lease}
    with Fleet(folder, roles, settings, preload=[__name__]) as fleet:
        starts = dice.sample([*roles] * 2, k=2 * len(roles))
        for role in starts:
            for member in fleet.serving(role):
                member.end(signal.SIGKILL)
            fleet.start(role, service=role, first=next(firsts))
            time.sleep(dice.uniform(0, 1))
        (last,) = fleet.serving("publisher")
        while (not finished or missing()) and time.monotonic() - since < options.patience:
            time.sleep(0.1)
            for news in sorted(reader.news(), key=lambda news: news["t"]):
                since = time.monotonic()
                if news["e"] == "handled":
                    handled[news["topic"], news["group"]].setdefault(news["number"])
                elif news["e"] == "confirmed":
                    confirmed.add((news["topic"], news["number"]))
                else:
                    finished |= news["by"] == last.name
        problems = fleet.surprises() + ["the publisher did not finish"] * (not finished)
    problems += [f"{topic}/{group} never got {number}" for topic, group, number in missing()]
    for group in ("billing", "audit"):
        # A hundred numbers are one key's.
        runs = sorted(handled[ORDERED.name, group], key=lambda number: number // 100)
        problems += [f"{group} ran {a} before {b}" for a, b in itertools.pairwise(runs) if a > b]
    row = {"Backend": site.label, "Starts": " ".join(starts), "Confirmed": len(confirmed)}
    return Result(row | {"Lost": len(missing())}, problems)
