"""The library's logger."""

import functools
import logging
import os
import traceback
from types import TracebackType
from typing import Any

from unibus._util.text import printable
from unibus.errors import UnibusError

log = logging.getLogger("unibus")

_MAX_LINE = 500
_MAX_LINES = 200
_MAX_STACKS = 256
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


class _Stack(traceback.StackSummary):
    """Reading and marking source lines takes most of a dead letter's time, so it is done once."""

    def format(self, **_: object) -> list[str]:
        return self._lines

    @functools.cached_property
    def _lines(self) -> list[str]:
        return super().format()


_stacks: dict[object, _Stack] = {}


def _stack(last: TracebackType | None, says_all: bool) -> _Stack:
    places, each = [], last
    while each is not None:
        places.append((each.tb_frame.f_code.co_filename, each.tb_frame.f_code, each.tb_lasti))
        each = each.tb_next
    if (stack := _stacks.get(key := (says_all, *places))) is None:
        frames = traceback.extract_tb(last)
        theirs = [n for n, frame in enumerate(frames) if not frame.filename.startswith(_PACKAGE)]
        # With none, it is unibus's own: either it says all in its text, or it is a bug.
        if theirs or says_all:
            frames[:] = [frames[n] for n in theirs] + (frames[theirs[-1] + 1 :] if theirs else [])
        if len(_stacks) >= _MAX_STACKS:
            _stacks.clear()
        stack = _stacks[key] = _Stack(frames)
    return stack


def traceback_of(error: BaseException) -> str:
    """A traceback without the frames of unibus that only led to the application's code."""
    whole = traceback.TracebackException.from_exception(error, limit=0, compact=True)
    parts: list[tuple[Any, Any]] = [(whole, error)]
    for part, each in parts:
        linked = [(part.__cause__, each.__cause__), (part.__context__, each.__context__)]
        linked += zip(part.exceptions, each.exceptions, strict=True) if part.exceptions else ()
        parts += (pair for pair in linked if pair[0] is not None)
        part.stack = _stack(each.__traceback__, isinstance(error, UnibusError))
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
