"""`unibus migrate`: the last steps of leaving a broker. docs/migrating.md has all of them."""

import asyncio
import dataclasses
from typing import Literal

import typer

from unibus import Bus, NotFound, Stats, UnibusError
from unibus._admin import operations
from unibus._admin.application import Group
from unibus._util.text import counted
from unibus._util.validators import seconds
from unibus.cli.application import Target, run_async
from unibus.cli.options import AnyGroup, AnyTopic, Commands, Json, flag, option
from unibus.cli.output import CommandError, emit, err, out, report, table

migrate = Commands(help="Leave a broker: the last one in the list of URLs.")

CANNOT_TELL = 3
_LEAST_WATCH = 2.0
_SHOWN = 10
_POLL = 0.25


@dataclasses.dataclass(frozen=True)
class Finding:
    """What a broker still has of one group."""

    state: Literal["drained", "not drained", "unknown"]
    stats: Stats = dataclasses.field(default_factory=Stats)
    reason: str | None = None


@migrate.command("check")
def check(
    target: Target,
    topic: AnyTopic = None,
    group: AnyGroup = None,
    watch: str | None = option("TIME", "For how long it must stay empty. Above the counts' lag."),
    detached: bool = flag("--detached", "No worker has this broker in its list any more."),
    as_json: Json = False,
) -> None:
    """Say whether the last broker is safe to remove. Exits 0 if so, 1 if not, 3 if unknown."""
    groups, old = target.groups(topic, group), _broker(target, -1)
    lag = operations(old).count_lag()
    period = max(_LEAST_WATCH, 2 * lag) if watch is None else seconds(watch, "--watch")
    if period <= lag:
        raise CommandError(f"--watch must be above {lag:g} s, the lag of {old.backend}'s counts.")
    if why := operations(target.bus).why_last_is_published_to():
        raise CommandError(f"{old.url} is not safe to remove: it is published to, because {why}.")

    async def look() -> list[Finding]:
        try:
            async with old:
                err(f"Watching {old.url}, namespace {old.namespace}, for {period:g} s.")
                looks = (_examine(old, name, period, detached=detached) for name in groups)
                return await asyncio.gather(*looks)
        except UnibusError as error:
            return [Finding("unknown", reason=str(error))] * len(groups)

    findings = run_async(look())
    rows = [
        {"topic": t, "group": g, **found.stats.counts(), "state": found.state}
        for (t, g), found in zip(groups, findings, strict=True)
    ]
    if as_json:
        for row, found in zip(rows, findings, strict=True):
            emit({"broker": old.url, **row, "reason": found.reason})
    else:
        head = "TOPIC", "GROUP", "READY", "IN FLIGHT", "DELAYED", "DEAD", "STATE"
        table(head, (list(row.values()) for row in rows))
        for name, found in zip(groups, findings, strict=True):
            if found.reason:
                out(f"{'/'.join(name)}: {found.reason}")
    states = {found.state for found in findings}
    if "not drained" in states:
        raise CommandError(f"{old.url} is not safe to remove.")
    if "unknown" in states:
        err(f"Cannot tell whether {old.url} is safe to remove.")
        raise typer.Exit(CANNOT_TELL)
    err(f"{old.url} is safe to remove for {counted(len(groups), 'group')}.")


@migrate.command("dead-letters")
def dead_letters(
    target: Target, topic: AnyTopic = None, group: AnyGroup = None, as_json: Json = False
) -> None:
    """Move dead letters from the last broker to the first, with their ids and errors."""
    groups = target.groups(topic, group)
    if len(operations(target.bus).settings.urls) < 2:
        raise CommandError("Name both brokers, the new one first: --url NEW --url OLD.")
    old, new = _broker(target, -1), _broker(target, 0)

    async def move() -> list[str]:
        faults: list[str] = []
        async with old, new:
            for name in groups:
                label = "/".join(name)
                try:
                    moved, stayed = await operations(old).move_dead_letters(*name, operations(new))
                    keys = await operations(old).keys_aside(*name)
                except UnibusError as error:
                    faults.append(f"{label}: {error}")
                    continue
                faults += [f"{label}: {reason}" for reason in stayed]
                record = {"topic": name[0], "group": name[1], "moved": moved, "left": len(stayed)}
                text = f"{label}: moved {counted(moved, 'dead letter')} to {new.url}."
                report(as_json, record, text)
                if keys:
                    err(
                        f"{label} still has {counted(len(keys), 'key')} aside on {old.url}. With "
                        'both brokers named, "unibus keys" lists them and ends their waits.'
                    )
        return faults

    if faults := run_async(move()):
        more = f"\n... and {len(faults) - _SHOWN:,} more" * (len(faults) > _SHOWN)
        details = "\n".join(faults[:_SHOWN]) + more
        raise CommandError(f"Not everything was moved. The rest is still on {old.url}.\n{details}")


def _broker(target: Target, index: int) -> Bus:
    return target.application.bare_bus(url=operations(target.bus).settings.urls[index])


async def _examine(bus: Bus, group: Group, watch: float, *, detached: bool) -> Finding:
    """Count a group until it has anything, or has had nothing for `watch` seconds.

    `detached` is the operator's word that no worker uses this broker, so that none holds anything.
    """
    loop = asyncio.get_running_loop()
    try:
        until = None
        while True:
            began = loop.time()
            stats = await operations(bus).count_left(*group, detached=detached)
            if left := [f"{n:,} {what}" for what, n in _counts(stats).items() if n]:
                aside = f' It has {counted(stats.keys_aside, "key")} aside: see "unibus keys ls".'
                reason = f"It has {', '.join(left)}.{aside * bool(stats.keys_aside)}"
                return Finding("not drained", stats, reason)
            until = until or loop.time() + watch
            if began >= until:
                break
            await asyncio.sleep(max(_POLL, watch / 20))
    except NotFound as error:
        return Finding("unknown", reason=f"{error} Check the name and the namespace.")
    except UnibusError as error:
        return Finding("unknown", reason=str(error))
    blind = [what for what, n in _counts(stats).items() if n is None]
    if blind and not (detached and blind == ["in flight"]):
        hint = " Take it out of every worker's list, then add --detached."
        reason = f"{bus.backend} cannot count what is {' or '.join(blind)}."
        return Finding("unknown", stats, reason + hint * (blind == ["in flight"]))
    return Finding("drained", stats)


def _counts(stats: Stats) -> dict[str, int | None]:
    return {name.replace("_", " "): number for name, number in stats.counts().items()}
