"""The `unibus` command. docs/cli.md describes it."""

import importlib
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated

import typer

from unibus.cli.options import Commands
from unibus.cli.output import err, logging_to_stderr
from unibus.errors import UnibusError

# Each command's module, which has a function or a group of commands of the same name.
COMMANDS = {
    "run": "worker.run",
    "declare": "groups.changes",
    "publish": "messages.publish",
    "cancel": "groups.changes",
    "tail": "messages.reading",
    "ls": "groups.counts",
    "stats": "groups.counts",
    "top": "groups.counts",
    "console": "console",
    "pause": "groups.changes",
    "resume": "groups.changes",
    "trigger": "groups.changes",
    "dlq": "dlq",
    "keys": "groups.keys",
    "find": "messages.reading",
    "replay": "groups.changes",
    "outbox": "outbox",
    "migrate": "groups.migrate",
    "delete": "groups.changes",
    "keygen": "keygen",
    "doctor": "doctor",
    "asyncapi": "schema",
    "schema": "schema",
    "contract": "contract",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments in ([], ["dlq"], ["keys"], ["outbox"], ["migrate"], ["schema"]):
        arguments.append("--help")
    # Only the command that is asked for is imported, to keep start-up short.
    program = _program(arguments[:1] if arguments[0] in COMMANDS else COMMANDS)
    status = 0
    try:
        with logging_to_stderr():
            try:
                program(arguments, prog_name="unibus")
            except SystemExit as end:  # How Typer always ends.
                if not isinstance(end.code, int):
                    raise
                status = end.code
        sys.stdout.flush()
    except UnibusError as error:
        err(f"Error: {error}")
        return 1
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return status


def _program(names: Iterable[str]) -> typer.Typer:
    program = Commands(
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
    )
    program.callback()(_root)
    for name in names:
        command = getattr(importlib.import_module(f"unibus.cli.{COMMANDS[name]}"), name)
        if isinstance(command, typer.Typer):
            program.add_typer(command, name=name)
        else:
            program.command(name)(command)
    return program


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"unibus {version('unibus')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Run and operate unibus applications, alike on every backend."""
