"""Everything that the commands print.

Any text may come from a message, so all of it passes through `printable` here, and none is ever
parsed as markup.
"""

import contextlib
import json
import logging
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import TextIO

import typer

from unibus import Bus, UnibusError
from unibus._util.text import printable


class CommandError(UnibusError):
    """A command cannot do what it was asked to."""


def out(text: str = "", *, indent: str = "") -> None:
    """Print lines on standard output."""
    _write(sys.stdout, text, indent)


def err(text: str) -> None:
    """Print lines on standard error."""
    _write(sys.stderr, text)


def _write(stream: TextIO, text: str, indent: str = "") -> None:
    safe = "".join(f"{indent}{printable(line)}\n" for line in text.split("\n"))
    encoding = stream.encoding or "utf-8"
    stream.write(safe.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()


def emit(record: Mapping[str, object], stream: TextIO | None = None) -> None:
    """Print one line of JSON. It is all printable ASCII, whatever the record holds."""
    line = json.dumps(record, default=datetime.isoformat)
    print(line, file=stream or sys.stdout, flush=stream is None)


def report(as_json: bool, record: Mapping[str, object], text: str) -> None:
    """Print a result in the form that was asked for."""
    if as_json:
        emit(record)
    else:
        out(text)


def place(bus: Bus) -> str:
    return f"{bus.url}, namespace {bus.namespace}"


def body_text(body: bytes) -> str:
    return body.decode(errors="backslashreplace")


def shortened(text: str, width: int) -> str:
    text = printable(text[: width + 1])
    return text if len(text) <= width else f"{text[: width - 3]}..."


def table(head: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """Print aligned columns. No cell is cut or wrapped, so an id can be copied or piped."""
    values = [list(row) for row in rows]
    numeric = [all(isinstance(row[i], int | None) for row in values) for i in range(len(head))]
    lines = [list(head), *([cell(value) for value in row] for row in values)]
    widths = [max(len(line[i]) for line in lines) for i in range(len(head))]
    if title:
        out(title)
    for line in lines:
        columns = zip(line, widths, numeric, strict=True)
        out("  ".join(t.rjust(w) if right else t.ljust(w) for t, w, right in columns).rstrip())


def cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else printable(str(value))


def span(seconds: float) -> str:
    """A rough duration, such as "45s" or "3h"."""
    for unit, size in (("d", 86_400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit}"
    return f"{max(0, seconds):.0f}s"


def moment(when: datetime | None) -> str:
    return "-" if when is None else when.isoformat(timespec="seconds").replace("+00:00", "Z")


def require_terminal(action: str) -> None:
    if sys.stdin is None or not sys.stdin.isatty():
        raise CommandError(
            f"{action} cannot be undone, and there is no terminal to ask on. Add --yes to go ahead."
        )


def confirm(question: str) -> None:
    with contextlib.suppress(typer.Abort):
        if typer.confirm(question, err=True):
            return
    err("Stopped. Nothing was changed.")
    raise typer.Exit(1)


class _Log(logging.Handler):
    """Without a level of the user's choice, this shows only unibus's own warnings."""

    loggers: Collection[str] | None = ("unibus",)

    @property
    def stream(self) -> TextIO:
        return sys.stderr

    def emit(self, record: logging.LogRecord) -> None:
        if self.loggers is None or record.name.partition(".")[0] in self.loggers:
            try:
                # Indented, so that a line break in a message cannot pass for another record.
                err(self.format(record).replace("\n", "\n    "))
            except Exception:
                self.handleError(record)


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
    """Stand in for Python's fallback handler, which yields to any that an application sets up."""
    before, logging.lastResort = logging.lastResort, _Log(logging.WARNING)
    try:
        yield
    finally:
        logging.lastResort = before


def log_like_a_service(level: str, packages: Iterable[str]) -> None:
    """Show every library's warnings, and these packages from `level` up, with the time.

    An application that has set up logging keeps it as it is.
    """
    root = logging.getLogger()
    # OpenTelemetry's handler exports records, and shows none.
    if any(not type(handler).__module__.startswith("opentelemetry") for handler in root.handlers):
        return
    handler = _Log(level)
    handler.loggers = None
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    root.addHandler(handler)
    for logger in map(logging.getLogger, packages):
        if logger.level == logging.NOTSET:
            logger.setLevel(level)
