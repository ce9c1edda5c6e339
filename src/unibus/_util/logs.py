"""The library's logger."""

from __future__ import annotations

import logging
import traceback

from unibus._util.text import printable

log = logging.getLogger("unibus")

_MAX_LINE = 500
_MAX_LINES = 200


def _safe_traceback(record: logging.LogRecord) -> bool:
    """An exception can quote a message. Formatters print this text, and Sentry gets the object."""
    if record.exc_info and record.exc_info[1] is not None:
        lines = "".join(traceback.format_exception(record.exc_info[1])).rstrip().split("\n")
        record.exc_text = "\n".join(printable(line[:_MAX_LINE]) for line in lines[-_MAX_LINES:])
    return True


log.addFilter(_safe_traceback)


def enable_logs() -> None:
    """Undo what `dictConfig` and `fileConfig` do by default to every logger that they do not name.

    Its level and its handlers remain the application's to choose.
    """
    for name in list(log.manager.loggerDict):
        if name.partition(".")[0] == log.name:
            logging.getLogger(name).disabled = False
