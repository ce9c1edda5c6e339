"""`unibus run --log-format json`: one object a line."""

import contextlib
import json
import logging
import re
import sys
from collections.abc import Iterator
from datetime import UTC, datetime

import typer
from opentelemetry import trace

from unibus.cli.output import err
from unibus.errors import UnibusError

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_SECRET = re.compile("password|secret|token$|authorization|api.?key", re.IGNORECASE)


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            "pid": record.process,
        }
        if record.exc_info and record.exc_info[1] is not None:
            line["traceback"] = record.exc_text or self.formatException(record.exc_info)
        if record.stack_info:
            line["stack"] = record.stack_info
        if (span := trace.get_current_span().get_span_context()).is_valid:
            line |= {"trace_id": f"{span.trace_id:032x}", "span_id": f"{span.span_id:016x}"}
        for name, value in vars(record).items():
            if name not in _STANDARD:
                line.setdefault(name, "**********" if _SECRET.search(name) else _jsonable(value))
        return json.dumps(line, default=str)


def _jsonable(value: object) -> object:
    try:
        json.dumps(value, default=str, allow_nan=False)
    except (TypeError, ValueError):
        return str(value)
    return value


def say(text: str, level: int = logging.INFO, error: BaseException | None = None) -> None:
    """Print what the command itself has to say, whatever the loggers' levels."""
    info = None if error is None else (type(error), error, error.__traceback__)
    err(JsonFormatter().format(logging.LogRecord("unibus", level, "", 0, text, None, info)))


def reformat() -> None:
    """Have every handler that writes to the terminal, the application's too, write JSON."""
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = [handler for logger in loggers for handler in getattr(logger, "handlers", ())]
    for handler in filter(None, [logging.lastResort, *handlers]):
        if getattr(handler, "stream", None) in (sys.stdout, sys.stderr):
            handler.setFormatter(JsonFormatter())


@contextlib.contextmanager
def everything_as_json() -> Iterator[None]:
    """Within the block, Python's warnings and the error that ends the command are JSON too."""
    reformat()
    logging.captureWarnings(True)
    try:
        yield
    except (typer.Exit, BrokenPipeError):
        raise
    except Exception as error:
        say(str(error), logging.ERROR, None if isinstance(error, UnibusError) else error)
        raise typer.Exit(1) from None
    finally:
        logging.captureWarnings(False)
