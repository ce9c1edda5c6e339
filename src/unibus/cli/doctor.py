"""`unibus doctor`: check the settings, the connection, the rights and a round trip."""

from __future__ import annotations

import dataclasses
from typing import Annotated

import typer

from unibus import UnibusError
from unibus._admin.doctor import Check, bad_settings, examine
from unibus._util.validators import seconds
from unibus.cli.application import Target
from unibus.cli.options import Json
from unibus.cli.output import CommandError, emit, out
from unibus.cli.signals import run_async


def doctor(
    target: Target,
    timeout: Annotated[
        str, typer.Option(metavar="TIME", help="How long any one check may take.")
    ] = "60s",
    as_json: Json = False,
) -> None:
    """Check the connection, the rights and a round trip, and say how to mend what fails."""
    limit, show = seconds(timeout, "--timeout"), _emit if as_json else _print
    try:
        application = target.application
    except UnibusError as error:
        checks = [bad_settings(error)]
        show(checks[0])
    else:
        checks = run_async(examine(application, limit, show))
    if failed := [each.check for each in checks if each.status == "failed"]:
        raise CommandError(f"Failed: {', '.join(failed)}.")


def _emit(check: Check) -> None:
    emit(dataclasses.asdict(check))


def _print(check: Check) -> None:
    out(f"{check.status:<8} {check.check:<13} {' '.join(check.detail.splitlines())}")
    if check.fix:
        out(f"{'':<8} {'to mend:':<13} {check.fix}")
