"""Arguments and options that several commands share."""

from typing import Annotated

import typer

App = Annotated[str, typer.Argument(metavar="APP", help="The application's bus, as MODULE:NAME.")]
TopicName = Annotated[str, typer.Argument(metavar="TOPIC", help="The topic's name.")]
GroupName = Annotated[str, typer.Argument(metavar="GROUP", help="The group's name.")]
AnyTopic = Annotated[str | None, typer.Argument(metavar="[TOPIC]", help="The topic's name.")]
AnyGroup = Annotated[str | None, typer.Argument(metavar="[GROUP]", help="The group's name.")]

Url = Annotated[
    str | None,
    typer.Option("--url", metavar="URL", help="The broker. Wins over every other setting."),
]
Namespace = Annotated[
    str | None,
    typer.Option("--namespace", metavar="NAME", help="The namespace. Wins likewise."),
]
FromApp = Annotated[
    str | None,
    typer.Option("--app", metavar="APP", help="Take the settings from this bus, as MODULE:NAME."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON Lines.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]
