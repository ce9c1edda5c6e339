"""A worker's peak memory under a small and a large backlog, and a second worker's share of it."""

import asyncio
import itertools
import re
import signal
import time
from collections import Counter
from pathlib import Path

from chaos import sites
from chaos.history import Reader
from chaos.processes import Fleet
from chaos.report import Result
from unibus import Bus

BACKENDS = sites.BACKENDS

_BODY = b"x" * 1024
_CHUNK = 1000
# Holding the default large backlog would add some 200 MiB.
_TOLERANCE = 1.10
_RESUME = "resume"


def _bus(settings, handler):
    bus = Bus(settings["url"], namespace="chaos", publish_timeout=60)
    bus.subscribe(settings["topic"], group="measured")(handler)
    return bus


def worker(seat):
    calls, slow_after = itertools.count(1), seat.settings.get("slow_after")

    async def handle(body: bytes):
        # At full speed it could empty the backlog while the second worker is still starting. It
        # must not wait for that worker, because Kafka leaves a partition with its running handlers.
        if slow_after and next(calls) > slow_after and not (seat.folder / _RESUME).exists():
            await asyncio.sleep(1)
        seat.history.write("handled")
        # Slower than the broker, so that a client which reads ahead without limit shows it.
        await asyncio.sleep(0.02)

    _bus(seat.settings, handle).run()


async def _fill(settings, backlog):
    async with _bus(settings, lambda _: None) as bus:
        for start in range(0, backlog, _CHUNK):
            await bus.publish_many(settings["topic"], [_BODY] * min(_CHUNK, backlog - start))


def peak_mib(member):
    status = Path(f"/proc/{member.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) / 1024


def _measure(site, folder, options, backlog):
    """The first worker's peak, and how many messages the second handled beside it."""
    settings = {"url": site.url, "topic": f"backlog{backlog}"}
    asyncio.run(_fill(settings, backlog))
    folder.mkdir()
    reader, handled = Reader(folder), Counter()

    def work(member, count):
        deadline = time.monotonic() + options.patience
        while handled[member.name] < count and time.monotonic() < deadline:
            time.sleep(0.1)
            handled.update(event["by"] for event in reader.news())
        return handled[member.name] >= count

    # The same work under either backlog, and most of the smaller one is left for the second.
    share = min(options.backlogs) // 4
    with Fleet(folder, {"worker": worker}, settings) as fleet:
        first = fleet.start("worker", slow_after=share)
        if not work(first, share):
            return None, 0
        peak = peak_mib(first)
        second = fleet.start("worker")
        joined = work(second, 1)
        (folder / _RESUME).touch()
        if joined:
            work(second, share // 5)
        for member in (first, second):
            member.end(signal.SIGTERM)
            member.process.join(options.patience)
    return peak, handled[second.name]


def run(site, folder, options):
    row, problems, peaks = {"Backend": site.label}, [], []
    for size, backlog in zip(("Small", "Large"), sorted(options.backlogs), strict=True):
        peak, second = _measure(site, folder / size.lower(), options, backlog)
        row |= {f"{size} backlog": backlog, f"{size}: peak MiB": peak}
        row[f"{size}: second worker handled"] = second
        peaks.append(peak)
        if not second:
            who = "second" if peak else "first"
            problems.append(f"the {who} worker got no share of a backlog of {backlog}")
    if all(peaks) and peaks[1] > peaks[0] * _TOLERANCE:
        problems.append(f"memory grew with the backlog, from {peaks[0]:.1f} to {peaks[1]:.1f} MiB")
    return Result(row, problems)
