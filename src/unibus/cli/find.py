"""`unibus find`: what became of a message, by its key or its id."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated

import typer

from unibus._admin import find as finding
from unibus._admin.dead_letters import body_fields, export_record
from unibus._admin.topics import replay_start
from unibus._util.validators import seconds
from unibus.cli.application import load, operator_bus
from unibus.cli.options import AnyGroup, AnyTopic, FromApp, Json, Key, Namespace, Url
from unibus.cli.output import CommandError, body_text, counted, emit, err, out, shortened, table
from unibus.cli.signals import run_open


def find(
    topic: AnyTopic = None,
    group: AnyGroup = None,
    key: Key = None,
    id: Annotated[str | None, typer.Option("--id", metavar="ID", help="Only this id.")] = None,
    since: Annotated[
        str, typer.Option(metavar="WHEN", help="Read histories from this time or age, such as 2h.")
    ] = "earliest",
    history: Annotated[bool, typer.Option(help="Read the topics' histories too.")] = True,
    limit: Annotated[
        int, typer.Option("--limit", "-n", min=1, metavar="N", help="At most N from each place.")
    ] = 100,
    timeout: Annotated[str, typer.Option(metavar="T", help="Stop looking after this.")] = "20s",
    app: FromApp = None,
    url: Url = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Look for a key or an id in dead letters and in topics' histories. Consumes nothing."""
    if not (key or id) or "" in (key, id):
        raise CommandError("Say what to look for, with --key or --id.")
    patience, start = seconds(timeout, "--timeout"), replay_start(since, "--since")
    application = None if app is None else load(app, url, namespace)
    bus = application.bare_bus() if application else operator_bus(None, url, namespace)

    async def search() -> finding.Findings:
        known = application.groups if application else ()
        groups, topics = await finding.scope(bus, topic, group, known)
        return await finding.find(
            bus,
            groups,
            key=key,
            id=id,
            topics=topics,
            history=history,
            since=0.0 if start == "earliest" else start.timestamp(),
            limit=limit,
            timeout=patience,
        )

    found = run_open(bus, search)
    if as_json:
        _emit(found)
    else:
        _print(found)
    for place in found.places:
        if place.problem is not None:
            err(f"Not {'fully ' * bool(place.read)}searched: {place.label}. {place.problem}")


def _emit(found: finding.Findings) -> None:
    for each in found.published:
        fields = {
            name: getattr(each.message, name) for name in ("topic", "id", "type", "key", "time")
        }
        place = {"partition": each.partition, "broker": each.broker}
        content = {"headers": dict(each.message.headers)} | body_fields(each.message.body)
        emit({"kind": "published"} | fields | place | content)
    for entry in found.dead:
        emit({"kind": "dead"} | export_record(entry))
    for searched in found.places:
        emit({"kind": "searched"} | vars(searched))


def _print(found: finding.Findings) -> None:
    if found.published:
        rows = [
            (
                _time(m.time),
                f"{m.topic} on {each.broker}" if each.broker else m.topic,
                *(each.partition, m.id, m.key, shortened(body_text(m.body[:400]), 80)),
            )
            for each in found.published
            for m in [each.message]
        ]
        table(("PUBLISHED", "TOPIC", "PARTITION", "ID", "KEY", "BODY"), rows)
        out()
    if found.dead:
        letters = [
            (_time(e.failed_at), e.topic, e.group, e.id, e.key, shortened(e.error, 120))
            for e in found.dead
        ]
        table(("DEAD SINCE", "TOPIC", "GROUP", "ID", "KEY", "ERROR"), letters)
        out()
    groups = [place for place in found.places if place.group and not place.problem]
    out(f"Found {counted(len(found.dead), 'dead letter')} in {counted(len(groups), 'group')}.")
    for place in found.places:
        if place.group is None and (place.read or not place.problem):
            reach = f", back to {_time(place.oldest)}" if place.oldest else ""
            out(f"Read {counted(place.read, 'message')} in {place.label}{reach}.")


def _time(when: datetime | None) -> str:
    return "-" if when is None else when.isoformat(timespec="seconds").replace("+00:00", "Z")
