"""`unibus keys`: see the keys that an ordered group has set aside, and end their waits."""

from collections.abc import Sequence
from typing import Annotated

import typer

from unibus._admin import KeyStatus, operations
from unibus._util.text import counted
from unibus.cli.application import Target
from unibus.cli.options import Commands, GroupName, Json, Key, Limit, TopicName
from unibus.cli.output import CommandError, emit, err, moment, out, report, shortened, table

keys = Commands(help="List the keys that an ordered group has set aside, and end their waits.")

KeyName = Annotated[str, typer.Argument(metavar="KEY", help="The key.")]


@keys.command()
def ls(
    target: Target,
    topic: TopicName,
    group: GroupName,
    key: Key = None,
    limit: Limit = 100,
    as_json: Json = False,
) -> None:
    """List the keys that are aside: those that are held first, and then the oldest."""
    everything = target.run(lambda: operations(target.bus).keys_aside(topic, group))
    found = [each for each in everything if key in (None, each.key)]
    if as_json:
        for each in found[:limit]:
            emit(vars(each))
    elif found:
        print_keys(found[:limit])
    else:
        out(f"{topic}/{group} has no {'keys' if key is None else 'such key'} aside.")
    if len(found) > limit:
        err(f"There are {len(found):,} in all. Raise --limit.")


@keys.command()
def retry(
    target: Target, topic: TopicName, group: GroupName, key: KeyName, as_json: Json = False
) -> None:
    """Run a key's first message now. If a dead letter holds the key, this redrives it."""
    found = _end_wait(target, topic, group, key, "retry")
    text = f"A worker will now run {found.id!r}, the first message of {key!r}."
    report(as_json, vars(found), text)


@keys.command()
def give_up(
    target: Target, topic: TopicName, group: GroupName, key: KeyName, as_json: Json = False
) -> None:
    """Send a key's first message to the dead letters, and let the key go on without it."""
    found = _end_wait(target, topic, group, key, "give-up")
    text = f"A worker will now make {found.id!r} a dead letter, and go on with {key!r}."
    report(as_json, vars(found), text)


def _end_wait(target: Target, topic: str, group: str, key: str, verb: str) -> KeyStatus:
    async def work() -> KeyStatus:
        for each in await operations(target.bus).keys_aside(topic, group):
            if each.key == key:
                await operations(target.bus).end_wait(each, verb)
                return each
        raise CommandError(f'{topic}/{group} has no key {key!r} aside. See "unibus keys ls".')

    return target.run(work)


def print_keys(found: Sequence[KeyStatus]) -> None:
    rows = [
        (k.key, k.why, moment(k.since), moment(k.until), k.messages, shortened(k.error, 120))
        for k in found
    ]
    table(("KEY", "WHY", "SINCE", "UNTIL", "MESSAGES", "ERROR"), rows)


def print_first_keys(found: Sequence[KeyStatus], most: int = 5) -> None:
    """One group's, if it has any, for a command that is about something else."""
    if found:
        topic, group = found[0].topic, found[0].group
        more = f' "unibus keys ls {topic} {group}" lists the rest.' * (len(found) > most)
        out(f"\n{topic}/{group} has {counted(len(found), 'key')} aside.{more}")
        print_keys(found[:most])
