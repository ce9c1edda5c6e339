"""`unibus tail`: print a topic's messages as they are published."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import sys
from collections.abc import AsyncIterator
from typing import Annotated

import typer

from unibus import Message
from unibus._admin.dead_letters import body_fields
from unibus._admin.process import run_until_signalled
from unibus._admin.topics import tailing
from unibus._util.text import printable
from unibus._util.validators import checked_name
from unibus.cli.application import operator_bus
from unibus.cli.options import FromApp, Json, Key, Namespace, TopicName, Url
from unibus.cli.output import CommandError, body_text, emit, err, out


def tail(
    topic: TopicName,
    count: Annotated[
        int | None, typer.Option("--count", "-n", min=1, metavar="N", help="Stop after N messages.")
    ] = None,
    key: Key = None,
    app: FromApp = None,
    url: Url = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Print a topic's new messages. Takes none from any group, and leaves nothing behind."""
    checked_name(topic, "topic")
    if key == "":
        raise CommandError("--key is empty. Give it a key, or leave it out.")
    bus = operator_bus(app, url, namespace, grace=1)
    finished, printed = asyncio.Event(), 0
    broken: list[OSError] = []

    async def show(message: Message[bytes]) -> None:
        nonlocal printed
        if finished.is_set() or key not in (None, message.key):
            return
        try:
            # In a thread, so that a pager which has stopped reading does not stall the connection.
            await asyncio.to_thread(_print, message, as_json)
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


def _print(message: Message[bytes], as_json: bool) -> None:
    if as_json:
        fields = {name: getattr(message, name) for name in ("id", "topic", "type", "key", "time")}
        emit(fields | {"headers": dict(message.headers)} | body_fields(message.body))
        return
    parts = ["-" if message.time is None else f"{message.time:%H:%M:%S.%f}"[:-3], message.id]
    parts += [] if message.type == message.topic else [f"type={message.type}"]
    parts += [] if message.key is None else [f"key={message.key}"]
    parts += [f"{name}={value}" for name, value in message.headers.items()]
    out(printable("  ".join([*parts, body_text(message.body)])))
