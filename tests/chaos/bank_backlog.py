"""A relay drains a backlog of transfers, and then a larger one. Time and memory are compared."""

import asyncio
import re
import time
from pathlib import Path

import sqlalchemy as sa
from sqlalchemy import orm

from chaos import bank
from chaos import bank_roles as roles
from chaos.history import Reader
from chaos.processes import Fleet
from chaos.report import Result
from unibus import Bus
from unibus.outbox import Outbox

BACKENDS = bank.BACKENDS

_MEMORY_GROWTH, _TIME_PER_ROW_GROWTH = 1.25, 2.0


def run(site, folder, options):
    runs = []
    with bank.database() as engine:
        url = engine.url.render_as_string(hide_password=False)
        with Fleet(folder, {"relay": drain}, {"url": site.url, "database": url}) as fleet:
            reader = Reader(folder)
            for size in options.backlogs:
                fill(site.url, engine, size)
                relay = fleet.start("relay")
                relay.process.join(options.patience + size / 10)
                runs += reader.news()
    if len(runs) != 2:
        return Result({"Backend": site.label}, ["a relay did not finish; see its log"])
    row, (few, many) = {"Backend": site.label}, options.backlogs
    ratios = {name: runs[1][name] / runs[0][name] for name in ("s", "CPU s", "MiB")}
    for name, ratio in ratios.items():
        row |= {f"{few:,}: {name}": runs[0][name], f"{many:,}: {name}": runs[1][name]}
        row[f"Ratio of {name}"] = ratio
    problems = []
    if ratios["MiB"] > _MEMORY_GROWTH:
        problems.append(f"the relay's memory grew {ratios['MiB']:.2f} times")
    if ratios["s"] > _TIME_PER_ROW_GROWTH * many / few:
        problems.append(f"{many / few:g} times the rows took {ratios['s']:.1f} times as long")
    return Result(row, problems)


def fill(url, engine, size):
    outbox = Outbox(Bus(url), engine)
    with engine.begin() as connection:
        connection.execute(sa.text("TRUNCATE unibus_outbox"))
    transfers = roles.plan(1, size)
    for start in range(0, size, 1000):
        with orm.Session(engine) as session, session.begin():
            for transfer in transfers[start : start + 1000]:
                outbox.add(session, roles.debited, transfer, key=str(transfer.payer))


def drain(seat):
    engine, bus = sa.create_engine(seat.settings["database"]), Bus(seat.settings["url"])
    # A group that never runs, so that the broker has to keep what it is sent.
    bus.subscribe(roles.debited, group="idle")(lambda transfer: None)

    def rows_left():
        with engine.connect() as connection:
            return connection.scalar(sa.text("SELECT max(seq) FROM unibus_outbox"))

    async def main():
        async with bus:
            began, cpu = time.monotonic(), time.process_time()
            async with Outbox(bus, engine).relaying():
                while await asyncio.to_thread(rows_left):
                    await asyncio.sleep(0.1)
                return {"s": time.monotonic() - began, "CPU s": time.process_time() - cpu}

    times = asyncio.run(main())
    peak = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    seat.history.write("drained", **times, MiB=int(peak[1]) / 1024)
