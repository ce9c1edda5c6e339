"""Arguments and options that several commands share."""

import contextlib
import inspect
import json
import sys
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from typing import Annotated, Any

import typer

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
    if not urls:
        return None
    return urls[0] if len(urls) == 1 else json.dumps(urls)


class Commands(typer.Typer):
    """A command's parameter that is a dataclass stands for its fields, which commands can share."""

    def command(self, *names: Any, **settings: Any) -> Callable[[Any], Any]:
        register = super().command(*names, **settings)
        return lambda function: register(_expanded(function))


def _expanded(function: Callable[..., None]) -> Callable[..., None]:
    own = inspect.signature(function, eval_str=True).parameters
    shared = {
        name: p.annotation
        for name, p in own.items()
        if inspect.isclass(p.annotation) and is_dataclass(p.annotation)
    }
    fields = {n: inspect.signature(cls, eval_str=True).parameters for n, cls in shared.items()}

    def command(**given: Any) -> None:
        made = {n: cls(*map(given.pop, fields[n])) for n, cls in shared.items()}
        function(**given, **made)

    # In the help, where the broker is and --json come last.
    order = sorted(own, key=lambda name: (name == "as_json", "url" in fields.get(name, ())))
    flat = [p for name in order for p in fields.get(name, {name: own[name]}).values()]
    vars(command)["__signature__"] = inspect.Signature(
        [p.replace(kind=p.KEYWORD_ONLY) for p in flat]
    )
    command.__annotations__ = {p.name: p.annotation for p in flat}
    command.__name__, command.__doc__ = function.__name__, function.__doc__
    return command


@contextlib.contextmanager
def opened(file: str) -> Iterator[int]:
    with contextlib.ExitStack() as stack:
        try:
            source = sys.stdin if file == "-" else stack.enter_context(open(file, "rb"))
        except OSError as error:
            raise CommandError(f"Cannot read {file}: {error.strerror}.") from None
        yield source.fileno()
