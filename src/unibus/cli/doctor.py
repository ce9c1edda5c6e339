"""`unibus doctor`: check the settings, the connection, the rights and a round trip."""

import dataclasses
import functools

from unibus import UnibusError
from unibus._admin.doctor import Check, bad_settings, examine
from unibus._util.validators import seconds
from unibus.cli.application import Target
from unibus.cli.options import Json, option
from unibus.cli.output import CommandError, out, report
from unibus.cli.signals import run_async


def doctor(
    target: Target,
    timeout: str = option("TIME", "How long any one check may take.", "60s"),
    as_json: Json = False,
) -> None:
    """Check the connection, the rights and a round trip, and say how to mend what fails."""
    limit, show = seconds(timeout, "--timeout"), functools.partial(_print, as_json=as_json)
    try:
        application = target.application
    except UnibusError as error:
        checks = [bad_settings(error)]
        show(checks[0])
    else:
        checks = run_async(examine(application, limit, show))
    if failed := [each.check for each in checks if each.status == "failed"]:
        raise CommandError(f"Failed: {', '.join(failed)}.")


def _print(check: Check, as_json: bool) -> None:
    text = f"{check.status:<8} {check.check:<13} {' '.join(check.detail.splitlines())}"
    report(as_json, dataclasses.asdict(check), text)
    if check.fix and not as_json:
        out(f"{'':<8} {'to mend:':<13} {check.fix}")
