"""A message's body and headers, for reading and for editing."""

import base64
import codecs
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from unibus import InvalidMessage
from unibus._admin.matching import unescaped

SHOWN = 256 * 1024
"""Bytes of a body that a page shows, and lets people edit."""

_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"(?:\s*:)?|\{\s*\}|\[\s*\]|[{}\[\],]|[^\s{}\[\],]+')
_DEEPEST = 20
_SECRET_NAME = re.compile(r"authorization|cookie|passw|secret|token|credential|api.?key", re.I)
_LOGIN = re.compile(r"(://[^\s/:@]{0,200}:)[^\s/]{1,500}@")


@dataclass(frozen=True)
class Body:
    kind: str
    """JSON, text or binary."""
    pieces: list[tuple[str, str]]
    """Its text in order, each piece with the class that colours it."""
    size: int

    @property
    def text(self) -> str:
        return "".join(text for _, text in self.pieces)

    @property
    def clipped(self) -> bool:
        return self.size > SHOWN


def readable(body: bytes) -> Body:
    try:
        text = _decoded(body[:SHOWN])
    except UnicodeDecodeError:
        return Body("binary", [("", "\n".join(_dump(body[:SHOWN])))], len(body))
    if len(body) <= SHOWN and _is_json(text):
        return Body("JSON", list(_indented(text)), len(body))
    return Body("text", [("", text)], len(body))


def preview(body: bytes) -> str:
    return unescaped(_decoded(body[:300], "backslashreplace"))


def _decoded(body: bytes, errors: str = "strict") -> str:
    """Text that was cut inside a character is still text."""
    text, used = codecs.utf_8_decode(body, errors, False)
    return text + "…" * (used < len(body))


def editable(body: bytes) -> tuple[str, bool]:
    """The text for an editor, and whether it is Base64, since a form would change these bytes."""
    shown = readable(body)
    if shown.kind == "JSON":
        return shown.text, False
    text = shown.text.replace("\r\n", "\n")
    if re.search("[\r\0]", text) or _with_line_ends(text, body) != body:
        return base64.encodebytes(body).decode(), True
    return text, False


def _with_line_ends(text: str, original: bytes) -> bytes:
    return text.replace("\n", "\r\n" if b"\r\n" in original else "\n").encode()


def edited(original: bytes, typed: str) -> bytes:
    """The body that was meant by what came back from the editor."""
    offered, is_base64 = editable(original)
    typed = typed.replace("\r\n", "\n")  # A browser sends every line break so.
    if typed == offered:
        return original
    # Without the application's models nothing else would notice, and the old body would be gone.
    if offered.startswith(("{", "[")) and _is_json(offered):
        try:
            json.loads(typed, parse_int=str)
        except (ValueError, RecursionError) as error:
            raise InvalidMessage(f"The body was JSON, and the edit is not. {error}.") from None
    try:
        if is_base64:
            return base64.b64decode("".join(typed.split()), validate=True)
        return _with_line_ends(typed, original)
    except ValueError:
        kind = "Base64" if is_base64 else "text"
        raise InvalidMessage(f"The body is not valid {kind}.") from None


def without_logins(text: str) -> str:
    """An application's errors often quote the URL of its database."""
    return _LOGIN.sub(r"\1***@", text)


def without_secrets(headers: Mapping[str, str]) -> dict[str, str]:
    return {n: "***" if _SECRET_NAME.search(n) else without_logins(v) for n, v in headers.items()}


def _is_json(text: str) -> bool:
    try:
        json.loads(text, parse_int=str)
    except (ValueError, RecursionError):
        return False
    return True


def _indented(text: str) -> Iterator[tuple[str, str]]:
    """Only white space changes. `json.dumps` would round amounts, and drop a repeated key."""
    depth = 0
    for token in _TOKEN.findall(text):
        depth += (token in ("{", "[")) - (token in ("}", "]"))
        new_line = "\n" + "  " * min(depth, _DEEPEST)
        if token in ("{", "[", ","):
            yield "", token + new_line
        elif token in ("}", "]"):
            yield "", new_line + token
        elif token[0] in "{[":
            yield "", token[0] + token[-1]
        elif token[-1] == ":":
            yield "name", token[:-1].rstrip()
            yield "", ": "
        else:
            yield "string" if token[0] == '"' else "literal", token


def _dump(body: bytes) -> Iterator[str]:
    for start in range(0, len(body), 16):
        line = body[start : start + 16]
        text = "".join(chr(byte) if 32 <= byte < 127 else "." for byte in line)
        yield f"{start:06x}  {line.hex(' '):<47}  {text}"
