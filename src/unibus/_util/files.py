"""Reading text files, however an editor or a shell saved them."""

import codecs
import io
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path

_CHUNK = 2**19
_LONGEST_DOCUMENT = 2**25


class BadText(ValueError):
    """Why a file cannot be read, as the rest of a sentence that begins with its name."""


def read_text(
    descriptor: int, *, strict: bool = True, advance: Callable[[int], object] = int
) -> Iterator[str]:
    """Yield UTF-8, UTF-16 or UTF-32 as it arrives, with no byte-order mark and LF for CR and CRLF.

    Unless `strict`, bad bytes become lone surrogates if they can. `advance` gets each read's size.
    """
    chunk = os.read(descriptor, _CHUNK)
    # A byte-order mark may arrive in pieces. A whole short line cannot be part of one.
    while 0 < len(chunk) < 4 and b"\n" not in chunk and (more := os.read(descriptor, _CHUNK)):
        chunk += more
    encoding, size = json.detect_encoding(chunk), 0
    name = encoding.removesuffix("-sig").upper()
    errors = "strict" if strict else "surrogateescape" if name == "UTF-8" else "surrogatepass"
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), True)
    while True:
        advance(len(chunk))
        size += len(chunk)
        try:
            yield decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            place = size - len(error.object) + error.start
            raise BadText(f"is not valid {name} at byte {place}. Save it as UTF-8.") from None
        if not chunk:
            return
        chunk = os.read(descriptor, _CHUNK)


def read_document(path: Path, *, strict: bool = True) -> str:
    """The whole text of a file that must be parsed at once."""
    text = io.StringIO()
    with path.open("rb") as file:
        for piece in read_text(file.fileno(), strict=strict):
            if text.tell() + len(piece) > _LONGEST_DOCUMENT:
                raise BadText(f"is over the limit of {_LONGEST_DOCUMENT:,} characters.")
            text.write(piece)
    return text.getvalue()
