"""`unibus declare`: make an application's topics and groups, or list what that takes."""

from __future__ import annotations

from typing import Annotated

import typer

from unibus._admin import application as operations
from unibus.cli.application import load
from unibus.cli.options import App, Json, Namespace, Url
from unibus.cli.output import CommandError, counted, emit, err, out, table
from unibus.cli.signals import run_async


def declare(
    app: App,
    plan: Annotated[
        bool, typer.Option("--plan", help="List the broker's resources, and connect to nothing.")
    ] = False,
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
    declared = run_async(operations.declare(application))
    for name, groups in declared.items():
        if as_json:
            emit({"topic": name, "groups": groups})
        else:
            out(f"{name}: {', '.join(groups) or 'no groups here'}")
    if not as_json:
        out(
            f"Declared {counted(len(declared), 'topic')} and "
            f"{counted(len(application.groups), 'group')} on {bus.url}, namespace {bus.namespace}."
        )


def _print_plan(application: operations.Application, as_json: bool) -> None:
    planned = operations.plan(application)
    for name in application.undefined_topics:
        err(f'"{name}" has no Topic here. The plan takes it for a plain one.')
    rows = [
        (p.topic, p.group, p.resource.kind, p.resource.name, p.resource.purpose) for p in planned
    ]
    fields = "topic", "group", "kind", "name", "purpose"
    if as_json:
        for row, each in zip(rows, planned, strict=True):
            emit({**dict(zip(fields, row, strict=True)), "settings": dict(each.resource.settings)})
    else:
        table([field.upper() for field in fields], rows)
