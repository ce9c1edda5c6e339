"""`unibus asyncapi` and `schema check`: describe an application, and find breaking changes."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from unibus._admin.schema.asyncapi import describe
from unibus._admin.schema.changes import breaking_changes
from unibus._util.files import BadText, read_document
from unibus._util.text import counted, describe_error
from unibus.cli.application import load
from unibus.cli.options import App, Commands, Json, Namespace, Url, flag, option
from unibus.cli.output import CommandError, out, report


def asyncapi(
    app: App,
    output: Path | None = option("--output -o FILE", "Write to this file."),
    title: str | None = option("TEXT", "By default, the module's name."),
    version: str = option("TEXT", "The API's version.", "1.0.0"),
    url: Url = None,
    namespace: Namespace = None,
    as_json: bool = flag("--json", "Print it on one line."),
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


schema = Commands(help="Check an application's models against an earlier version.")

_HINT = 'Write one with "unibus asyncapi APP".'


@schema.command()
def check(
    old: Annotated[Path, typer.Argument(metavar="OLD.json", help="From unibus asyncapi.")],
    app: App,
    url: Url = None,
    namespace: Namespace = None,
    as_json: Json = False,
) -> None:
    """Fail if a model has changed in a way that breaks existing producers or consumers."""
    before = _read(old)
    application = load(app, url, namespace)
    now = describe(application.bus, application.topics, title="", version="")
    try:
        changes = breaking_changes(before, now)
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise CommandError(f"Cannot follow {old} ({describe_error(error)}). {_HINT}") from None
    for change in changes:
        where = f"{change.topic}, field {change.field}" if change.field else change.topic
        text = f"{where}: {change.reason} (breaks existing {change.breaks})"
        report(as_json, dataclasses.asdict(change), text)
    if changes:
        raise CommandError(f"{counted(len(changes), 'breaking change')} since {old}.")
    if not as_json:
        out(f"No breaking change in {counted(len(before['channels']), 'topic')} since {old}.")


def _read(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(read_document(path))
    except OSError as error:
        raise CommandError(f"Cannot read {path}: {error.strerror}. {_HINT}") from None
    except BadText as error:
        raise CommandError(f"{path} {error}") from None
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{path} is not JSON: {error}. {_HINT}") from None
    if not (
        isinstance(document, dict)
        and str(document.get("asyncapi")).startswith("3.")
        and isinstance(document.get("channels"), dict)
    ):
        raise CommandError(f"{path} is not an AsyncAPI 3 document with channels. {_HINT}")
    return document
