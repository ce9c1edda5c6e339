"""`unibus replay`: give a group a topic's messages again."""

from __future__ import annotations

from typing import Annotated

import typer

from unibus._admin.topics import replay_start
from unibus.cli.application import operator_bus
from unibus.cli.options import FromApp, GroupName, Json, Namespace, TopicName, Url
from unibus.cli.output import emit, out
from unibus.cli.signals import run_open


def replay(
    topic: TopicName,
    group: GroupName,
    start: Annotated[
        str,
        typer.Option("--from", metavar="TIME", help="ISO 8601, an age such as 2h, or earliest."),
    ],
    app: FromApp = None,
    url: Url = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Give a group a topic's messages again, from a time on. Stop its workers first."""
    since = replay_start(start.strip(), "--from")
    bus = operator_bus(app, url, namespace)
    run_open(bus, lambda: bus.replay(topic, group, since))
    if as_json:
        emit({"topic": topic, "group": group, "from": since})
    else:
        point = "its earliest one" if since == "earliest" else since.isoformat(timespec="seconds")
        out(f"{topic}/{group} will get the topic's messages again, from {point} on.")
