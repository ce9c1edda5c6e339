"""Checks that hold under `python -O` too, and whose messages say what was expected."""

import asyncio
import contextlib
import traceback
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any, Generic, TypeVar

ErrorT = TypeVar("ErrorT", bound=BaseException)


class Broken(AssertionError):
    """A promise did not hold."""


def show(value: object, limit: int = 300) -> str:
    """A `repr` short enough for a message."""
    if isinstance(value, bytes) and len(value) > limit:
        return f"{value[:40]!r}... ({len(value)} bytes)"
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def check(condition: object, problem: str) -> None:
    if not condition:
        raise Broken(problem)


def equal(actual: object, expected: object, what: str) -> None:
    if actual == expected:
        return
    if isinstance(actual, dict) and isinstance(expected, dict):
        differ = [key for key in actual | expected if actual.get(key) != expected.get(key)]
        actual, expected = ({k: d[k] for k in differ if k in d} for d in (actual, expected))
    raise Broken(f"{what}: expected {show(expected)}, got {show(actual)}.")


def same_items(actual: Iterable[object], expected: Iterable[object], what: str) -> None:
    """The same items, each as often, in any order."""
    got, wanted = Counter(actual), Counter(expected)
    missing, extra = list((wanted - got).elements()), list((got - wanted).elements())
    check(got == wanted, f"{what}: missing {show(missing)}, unexpected or repeated {show(extra)}.")


def awaited(task: asyncio.Task[Any]) -> str:
    """The line of a case at which its task is waiting."""
    frames = []
    step: object = task.get_coro()
    while frame := getattr(step, "cr_frame", None):
        frames.append((frame, frame.f_lineno))
        step = getattr(step, "cr_await", None)
    return _case_line(frames)


def raised_by(error: BaseException) -> str:
    """The line of a case that an error came through."""
    return _case_line(traceback.walk_tb(error.__traceback__))


def _case_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    stack = traceback.StackSummary.extract(frames)
    cases = str(Path(__file__).with_name("promises"))
    for frame in [f for f in reversed(stack) if f.filename.startswith(cases)] or stack:
        return f"`{frame.line}` ({Path(frame.filename).name}:{frame.lineno})"
    return "an unknown call"


class Caught(Generic[ErrorT]):
    error: ErrorT


@contextlib.contextmanager
def raises(kind: type[ErrorT], what: str) -> Iterator[Caught[ErrorT]]:
    caught: Caught[ErrorT] = Caught()
    try:
        yield caught
    except kind as error:
        caught.error = error
    except Broken:
        raise
    except Exception as error:
        raise Broken(f"{what}: expected {kind.__name__}, got {show(error)}.") from error
    else:
        raise Broken(f"{what}: expected {kind.__name__}, but nothing was raised.")
