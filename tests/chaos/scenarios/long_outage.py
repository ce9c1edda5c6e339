"""The broker is gone for longer than a client library keeps trying, while a bus runs on."""

import asyncio
import time

from chaos import sites
from chaos.observer import Observer, captured_log
from chaos.report import Result
from support.waiting import until

BACKENDS = sites.SERVERS

# A handful, and one more for each reminder that the outage goes on.
_HANDFUL, _REMINDER = 6, 30


def run(site, folder, options):
    row, problems, logs = {"Backend": site.label}, [], {}

    async def main():
        async with Observer(site.url, "chaos", options.lease, options.patience) as observer:
            await observer.round_trip()
            await observer.outgrow_declaration(site)
            for seconds in options.outages:
                with captured_log() as lines:
                    await outage(observer, seconds)
                row[f"{seconds:g} s: log lines"], logs[seconds] = len(lines), lines
                if len(lines) > _HANDFUL + seconds // _REMINDER:
                    problems.append(f"an outage of {seconds:g} s wrote {len(lines)} log lines")

    async def outage(observer, seconds):
        await asyncio.to_thread(site.broker.kill)
        back_at = time.monotonic() + seconds
        await until(observer.unhealthy, "health to turn false", timeout=options.patience)
        while time.monotonic() < back_at:
            if not await observer.unhealthy():
                problems.append("health was true while the broker was down")
            await asyncio.sleep(1)
        await asyncio.to_thread(site.broker.start)
        ready = time.monotonic()
        await until(observer.healthy, "health to turn true", timeout=options.patience)
        await observer.round_trip()
        row[f"{seconds:g} s: round trip after, s"] = time.monotonic() - ready

    try:
        asyncio.run(main())
    except AssertionError as error:
        problems.append(str(error))
    return Result(row, problems, {"logs": logs})
