"""Arguments and options that several commands share."""

import contextlib
import inspect
import json
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, Literal

import typer

from unibus._util.validators import seconds
from unibus.cli.output import CommandError

App = Annotated[
    str,
    typer.Argument(metavar="APP", help="The application's bus, or its factory, as MODULE:NAME."),
]
TopicName = Annotated[str, typer.Argument(metavar="TOPIC", help="The topic's name.")]
GroupName = Annotated[str, typer.Argument(metavar="GROUP", help="The group's name.")]
AnyTopic = Annotated[str | None, typer.Argument(metavar="[TOPIC]", help="The topic's name.")]
AnyGroup = Annotated[str | None, typer.Argument(metavar="[GROUP]", help="The group's name.")]

Url = Annotated[
    list[str] | None,
    typer.Option("--url", metavar="URL", help="The broker. Repeatable. Wins over other settings."),
]
Namespace = Annotated[
    str | None, typer.Option("--namespace", metavar="NAME", help="The namespace. Wins likewise.")
]
Key = Annotated[str | None, typer.Option("--key", metavar="KEY", help="Only this key.")]
Limit = Annotated[int, typer.Option("--limit", "-n", min=1, metavar="N", help="At most this many.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON Lines.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")]

# An age needs its unit, because 20260301 is a date as well as a number.
_AGE = re.compile(r"[0-9.]+ *(ms|s|m|h|d)", re.IGNORECASE)


def option(usage: str, help: str, default: object = None, **more: Any) -> Any:
    """A parameter's default that makes it an option, with a usage such as "--count -n N".

    The names can be left out, unless the value is called as the parameter is, as in "--key KEY".
    """
    names = [word for word in usage.split() if word.startswith("-")]
    metavar = next((word for word in usage.split() if word not in names), None)
    return typer.Option(default, *names, metavar=metavar, help=help, **more)


def flag(name: str, help: str) -> Any:
    return option(name, help, False)


def joined(urls: Url) -> str | None:
    """The values of --url as one text, as the setting and its variable take it."""
    return (urls[0] if len(urls) == 1 else json.dumps(urls)) if urls else None


def replay_start(text: str, name: str) -> datetime | Literal["earliest"]:
    """What `Bus.replay` takes, from what an operator typed into the field called `name`."""
    now = datetime.now(UTC)
    if text.lower() == "earliest":
        return "earliest"
    if _AGE.fullmatch(text):
        return now - timedelta(seconds=min(seconds(text, name), now.timestamp()))
    try:
        when = datetime.fromisoformat(text.upper())
    except ValueError:
        raise CommandError(
            f"{name} takes a time such as 2026-03-01T09:30Z, an age such as 2h, or earliest, "
            f"not {text!r}."
        ) from None
    if when.tzinfo is None:
        raise CommandError(f"{name} {text} has no time zone. For UTC, write {when.isoformat()}Z.")
    if when > now:
        raise CommandError(f"{name} {text} is in the future, and a replay only goes back.")
    return when


class Commands(typer.Typer):
    """A command's parameter that is a dataclass stands for its fields, which commands can share."""

    def command(self, *names: Any, **settings: Any) -> Callable[[Any], Any]:
        register = super().command(*names, **settings)
        return lambda function: register(_expanded(function))


def _expanded(function: Callable[..., None]) -> Callable[..., None]:
    def command(**given: Any) -> None:
        _called(function, given)

    # In the help, where the broker is and --json come last.
    last = {"app": 1, "url": 1, "namespace": 1, "as_json": 2}
    flat = sorted(_parameters(function), key=lambda p: last.get(p.name, 0))
    by_name = [p.replace(kind=p.KEYWORD_ONLY) for p in flat]
    vars(command)["__signature__"] = inspect.Signature(by_name)
    command.__annotations__ = {p.name: p.annotation for p in flat}
    command.__name__, command.__doc__ = function.__name__, function.__doc__
    return command


def _parameters(function: Any) -> Iterator[inspect.Parameter]:
    for p in inspect.signature(function, eval_str=True).parameters.values():
        yield from _parameters(p.annotation) if is_dataclass(p.annotation) else [p]


def _called(function: Any, given: dict[str, Any]) -> Any:
    own = inspect.signature(function, eval_str=True).parameters.values()
    values = (
        _called(p.annotation, given) if is_dataclass(p.annotation) else given[p.name] for p in own
    )
    return function(*values)


@contextlib.contextmanager
def opened(file: str) -> Iterator[int]:
    with contextlib.ExitStack() as stack:
        try:
            source = sys.stdin if file == "-" else stack.enter_context(open(file, "rb"))
        except OSError as error:
            raise CommandError(f"Cannot read {file}: {error.strerror}.") from None
        yield source.fileno()
