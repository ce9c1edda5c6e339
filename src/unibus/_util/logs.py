"""The library's logger."""

import logging
import os
import traceback

from unibus._util.text import printable
from unibus.errors import UnibusError

log = logging.getLogger("unibus")

_MAX_LINE = 500
_MAX_LINES = 200
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def traceback_of(error: BaseException) -> str:
    """A traceback without the frames of unibus that only led to the application's code."""
    parts = [whole := traceback.TracebackException.from_exception(error, compact=True)]
    for part in parts:
        parts += filter(None, (part.__cause__, part.__context__, *(part.exceptions or ())))
        theirs = [n for n, f in enumerate(part.stack) if not f.filename.startswith(_PACKAGE)]
        # With none, it is unibus's own: either it says all in its text, or it is a bug.
        if theirs or isinstance(error, UnibusError):
            after = part.stack[theirs[-1] + 1 :] if theirs else []
            part.stack[:] = [*(part.stack[n] for n in theirs), *after]
    return "".join(whole.format())


def _safe_traceback(record: logging.LogRecord) -> bool:
    """An exception can quote a message. Formatters print this text, and Sentry gets the object."""
    if record.exc_info and record.exc_info[1] is not None:
        lines = traceback_of(record.exc_info[1]).rstrip().split("\n")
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
