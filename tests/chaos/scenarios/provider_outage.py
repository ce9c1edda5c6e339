"""A payment provider is down for minutes, and workers are killed meanwhile.

Half of the messages are on an ordered topic. Both groups have default retries and a default
breaker. A dead letter, a tenth more calls than messages, and a slow recovery are violations.
"""

import asyncio
import signal
import time

from chaos import sites
from chaos.processes import Fleet
from chaos.report import Result
from chaos.stage import Stuck
from unibus import Breaker, Bus, Message, Outgoing, Topic

BACKENDS = ("sqlite", *sites.SERVERS)
MESSAGES = 10_000

TOPICS = Topic("plain", partitions=4), Topic("ordered", ordered=True, partitions=4)
GROUP = "billing"

_KEYS = 200
_WORKERS = 2
_SECONDS_PER_KILL = 60
# Beyond one probe, for the broker and for a busy machine.
_SLACK = 1.0
_FLOWING = 20


class ProviderDown(Exception):
    pass


class Provider:
    """Takes an id on a line, and answers 200 or 503. It goes down after so many payments."""

    def __init__(self, fails_after):
        self.calls, self.paid = 0, {}
        self.down_at = self.up_at = None
        self._fails_after = fails_after

    async def serve(self, reader, writer):
        try:
            if id := (await reader.readline()).decode().strip():
                self.calls += 1
                if self.down_at is None and len(self.paid) >= self._fails_after:
                    self.down_at = time.monotonic()
                if self.down_at is not None and self.up_at is None:
                    writer.write(b"503\n")
                else:
                    self.paid.setdefault(int(id), time.monotonic())
                    writer.write(b"200\n")
        except ConnectionError:
            pass  # Its worker was killed.
        finally:
            writer.close()


def _bus(settings):
    bus = Bus(settings["url"], namespace="chaos", publish_timeout=60)

    async def charge(message: Message[bytes]):
        reader, writer = await asyncio.open_connection("127.0.0.1", settings["port"])
        try:
            writer.write(f"{message.id}\n".encode())
            if (status := await reader.readline()) != b"200\n":
                raise ProviderDown(status.decode().strip())
        finally:
            writer.close()

    for topic in TOPICS:
        breaker = Breaker(on=ProviderDown)
        bus.subscribe(topic, group=GROUP, lease=settings["lease"], breaker=breaker)(charge)
    return bus


def worker(seat):
    _bus(seat.settings).run()


async def _incident(bus, fleet, provider, options):
    """Returns how many workers it killed."""

    async def wait(condition, what, patience=options.patience):
        progress, since = len(provider.paid), time.monotonic()
        while not condition():
            if surprises := fleet.surprises():
                raise Stuck("; ".join(surprises))
            if len(provider.paid) > progress:
                progress, since = len(provider.paid), time.monotonic()
            if time.monotonic() - since > patience:
                raise Stuck(f"waited {patience:g} s for {what}")
            await asyncio.sleep(0.05)

    async def until_outage_is(share):
        when = provider.down_at + options.outage * share
        await wait(lambda: time.monotonic() > when, "time to pass", options.outage + 1)

    for first, topic in enumerate(TOPICS):
        numbers = range(first, options.messages, 2)
        await bus.publish_many(topic, [Outgoing(b"", id=str(n), key=_key(n)) for n in numbers])
    for _ in range(_WORKERS):
        fleet.start("worker")
    await wait(lambda: provider.down_at, "the first payments")
    kills = max(1, round(options.outage / _SECONDS_PER_KILL))
    for number in range(1, kills + 1):
        await until_outage_is(number / (kills + 2))
        fleet.serving("worker")[0].end(signal.SIGKILL)
        fleet.start("worker")
    await until_outage_is(1)
    provider.up_at = time.monotonic()
    dead = [entry for topic in TOPICS async for entry in bus.dead_letters(topic, GROUP)]
    await wait(lambda: len(provider.paid) + len(dead) >= options.messages, "the backlog to drain")
    for member in fleet.serving("worker"):
        member.end(signal.SIGTERM)
    await wait(lambda: all(member.gone for member in fleet.members), "the workers to stop")
    return kills


def _key(number):
    return f"k{number // 2 % _KEYS}"


def _judge(provider, dead, options):
    problems = [f"message {entry.id} is a dead letter: {entry.error}" for entry in dead]
    # Finding an outage out costs the same few calls, however small the run.
    if provider.calls >= options.messages + max(1000, options.messages // 10):
        problems.append(f"{options.messages} messages took {provider.calls} calls")
    recovery, latest = 0.0, {}
    for first, topic in enumerate(TOPICS):
        times = [t for n, t in provider.paid.items() if n % 2 == first and t > provider.up_at]
        took = max(times[:_FLOWING], default=float("inf")) - provider.up_at
        recovery = max(recovery, took)
        if took > Breaker().probe + _SLACK:
            problems.append(f"{topic.name} took {took:.1f} s to flow again")
    for number in provider.paid:
        if number % 2:
            if number < latest.get(_key(number), 0):
                problems.append(f"message {number} was paid out of order")
            latest[_key(number)] = number
    row = {"Paid": len(provider.paid), "Calls": provider.calls, "Dead letters": len(dead)}
    return row | {"Flowing after": recovery}, problems


async def _run(site, folder, options):
    provider, row = Provider(options.messages // 20), {"Backend": site.label}
    async with await asyncio.start_server(provider.serve, "127.0.0.1", 0, backlog=1024) as server:
        port = server.sockets[0].getsockname()[1]
        settings = {"url": site.url, "lease": options.lease, "port": port}
        with Fleet(folder, {"worker": worker}, settings, preload=[__name__]) as fleet:
            async with _bus(settings) as bus:
                try:
                    row["Kills"] = await _incident(bus, fleet, provider, options)
                except Stuck as stuck:
                    return Result(row, [str(stuck)])
                dead = [e for topic in TOPICS async for e in bus.dead_letters(topic, GROUP)]
    figures, problems = _judge(provider, dead, options)
    return Result(row | figures, problems)


def run(site, folder, options):
    return asyncio.run(_run(site, folder, options))
