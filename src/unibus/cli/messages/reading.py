"""`unibus tail` and `unibus find`: read messages, and consume none."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import AsyncIterator
from typing import Annotated

import typer

from unibus import Message
from unibus._admin.dead_letters import body_fields, export_record
from unibus._admin.find import Search, scope, tailing
from unibus._engine.process import run_until_signalled
from unibus._util.text import counted, printable
from unibus._util.validators import checked_name, seconds
from unibus.cli.application import Target
from unibus.cli.groups.keys import print_keys
from unibus.cli.options import AnyGroup, AnyTopic, Json, Key, TopicName, option, replay_start
from unibus.cli.output import CommandError, body_text, emit, err, moment, out, shortened, table


def tail(
    target: Target,
    topic: TopicName,
    count: int | None = option("--count -n N", "Stop after N messages.", min=1),
    key: Key = None,
    as_json: Json = False,
) -> None:
    """Print a topic's new messages. Takes none from any group, and leaves nothing behind."""
    checked_name(topic, "topic")
    if key == "":
        raise CommandError("--key is empty. Give it a key, or leave it out.")
    bus = target.application.bare_bus(grace=1)
    finished, printed = asyncio.Event(), 0
    broken: list[OSError] = []

    async def show(message: Message[bytes]) -> None:
        nonlocal printed
        if finished.is_set() or key not in (None, message.key):
            return
        try:
            # In a thread, so that a pager which has stopped reading does not stall the connection.
            await asyncio.to_thread(_print_message, message, as_json)
        except OSError as error:
            broken.append(error)
        printed += 1
        if broken or printed == count:
            finished.set()

    @contextlib.asynccontextmanager
    async def listening() -> AsyncIterator[None]:
        async with tailing(bus, topic, show):
            if sys.platform != "win32":
                # A closed terminal is the usual end of a forgotten tail.
                with contextlib.suppress(RuntimeError, ValueError):
                    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, finished.set)
            err(f"Listening to {topic} on {bus.url}, namespace {bus.namespace}.")
            yield

    run_until_signalled(listening, finished.wait)
    if broken:
        raise broken[0]


def _print_message(message: Message[bytes], as_json: bool) -> None:
    if as_json:
        fields = {name: getattr(message, name) for name in ("id", "topic", "type", "key", "time")}
        emit(fields | {"headers": dict(message.headers)} | body_fields(message.body))
        return
    parts = ["-" if message.time is None else f"{message.time:%H:%M:%S.%f}"[:-3], message.id]
    parts += [] if message.type == message.topic else [f"type={message.type}"]
    parts += [] if message.key is None else [f"key={message.key}"]
    parts += [f"{name}={value}" for name, value in message.headers.items()]
    out(printable("  ".join([*parts, body_text(message.body)])))


def find(
    target: Target,
    topic: AnyTopic = None,
    group: AnyGroup = None,
    key: Key = None,
    id: str | None = option("--id ID", "Only this id."),
    since: str = option("WHEN", "Read histories from this time or age, such as 2h.", "earliest"),
    history: Annotated[bool, typer.Option(help="Read the topics' histories too.")] = True,
    limit: int = option("--limit -n N", "At most N from each place.", 100, min=1),
    timeout: str = option("T", "Stop looking after this.", "20s"),
    as_json: Json = False,
) -> None:
    """Look for a key or an id in dead letters, keys aside and histories. Consumes nothing."""
    found = Search(target.bus, key, id, limit, seconds(timeout, "--timeout"))
    start = replay_start(since, "--since")

    async def search() -> None:
        groups, topics = await scope(target.bus, topic, group, target.application.groups)
        first = 0.0 if start == "earliest" else start.timestamp()
        await found.run(groups, topics if history else (), first)

    target.run(search)
    if as_json:
        _emit(found)
    else:
        _print(found)
    for place in found.places:
        if place.problem is not None:
            err(f"Not {'fully ' * bool(place.read)}searched: {place.label}. {place.problem}")


def _emit(found: Search) -> None:
    for each in found.published:
        fields = {n: getattr(each.message, n) for n in ("topic", "id", "type", "key", "time")}
        place = {"partition": each.partition, "broker": each.broker}
        content = {"headers": dict(each.message.headers)} | body_fields(each.message.body)
        emit({"kind": "published"} | fields | place | content)
    for entry in found.dead:
        emit({"kind": "dead"} | export_record(entry))
    for key in found.aside:
        emit({"kind": "aside"} | vars(key))
    for searched in found.places:
        emit({"kind": "searched"} | vars(searched))


def _print(found: Search) -> None:
    if found.published:
        rows = []
        for each in found.published:
            m, broker = each.message, f" on {each.broker}" if each.broker else ""
            body = shortened(body_text(m.body[:400]), 80)
            rows.append((moment(m.time), m.topic + broker, each.partition, m.id, m.key, body))
        table(("PUBLISHED", "TOPIC", "PARTITION", "ID", "KEY", "BODY"), rows)
        out()
    if found.dead:
        letters = [
            (moment(e.failed_at), e.topic, e.group, e.id, e.key, shortened(e.error, 120))
            for e in found.dead
        ]
        table(("DEAD SINCE", "TOPIC", "GROUP", "ID", "KEY", "ERROR"), letters)
        out()
    groups = [place for place in found.places if place.group and not place.problem]
    out(f"Found {counted(len(found.dead), 'dead letter')} in {counted(len(groups), 'group')}.")
    for place in found.places:
        if place.group is None and (place.read or not place.problem):
            reach = f", back to {moment(place.oldest)}" if place.oldest else ""
            out(f"Read {counted(place.read, 'message')} in {place.label}{reach}.")
    for key in found.aside:
        out(f"\n{key.topic}/{key.group} has the key {key.key!r} aside.")
        print_keys([key])
