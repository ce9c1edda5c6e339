"""Reading JSON Lines from a file or a pipe, in bounded memory and without waiting for more."""

from __future__ import annotations

import asyncio
import contextlib
import io
import itertools
import re
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import pydantic_core

from unibus._util.files import BadText, read_text
from unibus.cli.output import CommandError
from unibus.driver.executor import DaemonExecutor

# Not the loop's executor, whose threads are joined at exit: a silent pipe would outlast Ctrl-C.
_READER = DaemonExecutor("unibus-read", idle=1.0)
# A byte-order mark can also begin a later line, where files were joined.
_PADDING = re.compile(r"[\s\ufeff]*")
_ONE_A_LINE = " A message is one whole value, and in a file one line (jq -c writes that)."


class BadLine(Exception):
    """Why some text cannot be sent, as the rest of a sentence that begins with "Line N"."""

    def __init__(self, reason: str, number: int = 0) -> None:
        super().__init__(reason)
        self.number = number


def trimmed(text: str) -> str:
    padding = _PADDING.match(text)
    return text[padding.end() if padding else 0 :].rstrip()


def parsed(text: str) -> tuple[bytes, Any]:
    """The bytes to send and their value, by the parser that workers use."""
    try:
        body = text.encode()
    except UnicodeEncodeError as error:
        raise BadLine(
            f"is not valid UTF-8 at character {error.start + 1}. Save the text as UTF-8."
        ) from None
    try:
        return body, pydantic_core.from_json(body, allow_inf_nan=False)
    except ValueError as error:
        reason = str(error).replace("at line 1 column", "at column")
    try:
        pydantic_core.from_json(body)
    except ValueError:
        if reason.startswith("recursion limit"):
            raise BadLine("is nested too deeply for a worker to parse.") from None
        hint = _ONE_A_LINE if reason.startswith(("EOF", "trailing characters")) else ""
        raise BadLine(f"is not JSON: {reason}.{hint}") from None
    raise BadLine("has NaN or Infinity, which JSON does not allow. Write null or a string.")


async def read_lines(
    descriptor: int, longest: int, advance: Callable[[int], object]
) -> AsyncIterator[list[tuple[int, str]]]:
    """Yield the numbered lines that each read completes, trimmed, and without the blank ones."""
    # Not strict, so that bad bytes fail on their own line and not on the first of their read.
    pieces = itertools.chain(read_text(descriptor, strict=False, advance=advance), ["\n"])
    number, unfinished = 1, io.StringIO()
    try:
        while (text := await asyncio.wrap_future(_READER.submit(next, pieces, None))) is not None:
            if number == 1 and text.startswith("\x1f\udc8b"):
                raise BadLine("is gzip data. Unpack the file, or pipe it through zcat.", 1)
            *whole, rest = text.split("\n")
            if whole:
                whole[0], unfinished = unfinished.getvalue() + whole[0], io.StringIO()
            unfinished.write(rest)
            yield [(n, line) for n, line in enumerate(map(trimmed, whole), number) if line]
            number += len(whole)
            if unfinished.tell() > longest:
                raise BadLine(f"is too large: it is over the limit of {longest} bytes.", number)
    except BadText as error:
        raise BadLine(f"or a later one {error}", number) from None


@contextlib.contextmanager
def opened(file: str) -> Iterator[int]:
    with contextlib.ExitStack() as stack:
        try:
            source = sys.stdin if file == "-" else stack.enter_context(open(file, "rb"))
        except OSError as error:
            raise CommandError(f"Cannot read {file}: {error.strerror}.") from None
        yield source.fileno()
