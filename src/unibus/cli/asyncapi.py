"""`unibus asyncapi`: describe an application."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

import typer

from unibus._admin.schema.asyncapi import describe
from unibus.cli.application import load
from unibus.cli.options import App, Namespace, Url
from unibus.cli.output import CommandError


def asyncapi(
    app: App,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write to this file.")
    ] = None,
    title: Annotated[
        str | None, typer.Option(metavar="TEXT", help="By default, the module's name.")
    ] = None,
    version: Annotated[str, typer.Option(metavar="TEXT", help="The API's version.")] = "1.0.0",
    url: Url = None,
    namespace: Namespace = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print it on one line.")] = False,
) -> None:
    """Write an application's topics, groups and models as AsyncAPI 3."""
    application = load(app, url, namespace)
    name = title or application.name
    document = describe(application.bus, application.topics, title=name, version=version)
    text = json.dumps(document, indent=None if as_json else 2)
    if output is None or output == Path("-"):
        print(text)
        return
    try:
        output.write_text(f"{text}\n", encoding="ascii")
    except OSError as error:
        raise CommandError(f"Cannot write {output}: {error.strerror}.") from None
