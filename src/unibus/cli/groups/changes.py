"""`unibus declare`, `cancel`, `pause`, `resume`, `trigger`, `replay` and `delete`."""

from typing import Annotated

import typer

from unibus import Bus, NotFound, Stats
from unibus._admin import application as declaring
from unibus._admin import operations
from unibus._admin.groups import run_now
from unibus._util.text import counted
from unibus._util.validators import checked_name
from unibus.cli import options, output
from unibus.cli.application import Target, load, run_async
from unibus.cli.options import AnyGroup, App, GroupName, Json, Namespace, TopicName, Url, Yes
from unibus.cli.output import CommandError, cell, emit, err, out, report, table


def declare(
    app: App,
    plan: bool = options.flag("--plan", "List the broker's resources, and connect to nothing."),
    apply: bool = options.flag(
        "--apply", "Also make changes that can lose messages, as a shorter retention."
    ),
    url: Url = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Create an application's topics and groups, without running a handler."""
    application = load(app, url, namespace)
    bus = application.bus
    if not (application.topics or application.groups):
        raise CommandError(f"{app} has no topics and no groups, so there is nothing to declare.")
    if plan:
        _print_plan(application, as_json)
        return
    declared = run_async(declaring.declare(application, apply=apply))
    for name, groups in declared.items():
        text = f"{name}: {', '.join(groups) or 'no groups here'}"
        report(as_json, {"topic": name, "groups": groups}, text)
    if not as_json:
        count = counted(sum(map(len, declared.values())), "group")
        out(f"Declared {counted(len(declared), 'topic')} and {count} on {output.place(bus)}.")


def _print_plan(application: declaring.Application, as_json: bool) -> None:
    planned = declaring.plan(application)
    for name in application.undefined_topics:
        err(f'"{name}" has no Topic here. The plan takes it for a plain one.')
    if as_json:
        for each in planned:
            emit(each)
    else:
        fields = "topic", "group", "kind", "name", "purpose"
        table([field.upper() for field in fields], ([p[f] for f in fields] for p in planned))


def cancel(
    target: Target,
    topic: TopicName,
    slot: Annotated[str, typer.Argument(metavar="SLOT", help="The slot's name.")],
) -> None:
    """Have no group start the messages that a slot has so far."""

    async def work() -> None:
        await operations(target.bus).topic(topic)  # A wrong name must not pass for a success.
        await target.bus.cancel(topic, slot)

    target.run(work)
    out(f"Cancelled the slot {slot!r} of {topic}.")


def pause(target: Target, topic: TopicName, group: GroupName) -> None:
    """Have every worker of a group start no more handlers, until it is resumed."""
    target.run(lambda: target.bus.pause(topic, group))
    out(f"Paused {topic}/{group}. Running handlers finish, and publishing goes on.")


def resume(target: Target, topic: TopicName, group: GroupName) -> None:
    """Let a paused group's workers go on."""
    target.run(lambda: target.bus.resume(topic, group))
    out(f"Resumed {topic}/{group}.")


def trigger(target: Target, name: Annotated[str, typer.Argument(metavar="SCHEDULE")]) -> None:
    """Run a schedule once, now. Its own ticks stay as they are."""
    info = target.run(lambda: run_now(target.bus, name))
    waits = " It is paused." if info.paused else "" if info.workers else " It has no worker."
    out(f"Triggered {name}.{waits}")


def replay(
    target: Target,
    topic: TopicName,
    group: GroupName,
    start: str = options.option("--from TIME", "ISO 8601, an age such as 2h, or earliest.", ...),
    as_json: Json = False,
) -> None:
    """Give a group a topic's messages again, from a time on. Stop its workers first."""
    since = options.replay_start(start.strip(), "--from")
    target.run(lambda: target.bus.replay(topic, group, since))
    point = "its earliest one" if since == "earliest" else since.isoformat(timespec="seconds")
    text = f"{topic}/{group} will get the topic's messages again, from {point} on."
    report(as_json, {"topic": topic, "group": group, "from": since}, text)


def delete(target: Target, topic: TopicName, group: AnyGroup = None, yes: Yes = False) -> None:
    """Remove a group, or a topic with all of its groups. Stop their workers first."""
    checked_name(topic, "topic")
    bus = target.bus
    what = f"the topic {topic}" if group is None else f"the group {topic}/{group}"
    if not yes:
        output.require_terminal("Deleting")
        stats = target.run(lambda: _contents(bus, topic, group))
        contents = "all of its groups, messages and dead letters"
        if stats is not None:
            ready, dead = cell(stats.ready), cell(stats.dead)
            contents = f"its messages ({ready} ready) and dead letters ({dead})"
        output.confirm(f"Delete {what} on {output.place(bus)}, with {contents}?")
    target.run(lambda: _delete(bus, topic, group))
    out(f"Deleted {what}.")


async def _contents(bus: Bus, topic: str, group: str | None) -> Stats | None:
    """What deleting a group would lose; None for a topic. Raises `NotFound` for a wrong name."""
    if group is not None:
        return await bus.stats(topic, group)
    await operations(bus).topic(topic)
    return None


async def _delete(bus: Bus, topic: str, group: str | None) -> None:
    """Remove a group, or a topic with all of its groups. Raises `NotFound` if there was none."""
    missing = None
    try:
        await _contents(bus, topic, group)
    except NotFound as error:
        missing = error
    # Even so, because a deletion that was cut short leaves parts that no look-up finds.
    await (bus.delete_topic(topic) if group is None else bus.delete_group(topic, group))
    if missing is not None:
        raise missing
