"""What headers say about a body: its content type, its charset and its compression."""

import codecs
import gzip
import io
import zlib
from collections.abc import Mapping
from email.message import Message

from unibus._codec.explaining import InvalidPayload
from unibus.driver.headers import Header

JSON = "application/json"
BINARY = "application/octet-stream"
GZIP = b"\x1f\x8b"
"""How gzip data begins."""

# Python has these as well, but they are no charsets, and some take quadratic time.
_NO_CHARSETS = frozenset({"idna", "punycode", "raw-unicode-escape", "unicode-escape", "undefined"})


class JsonBytes(bytes):
    """A body that is JSON already. It goes out as it is, labelled as JSON."""


def label(headers: Mapping[str, str], name: str) -> str:
    """A header that HTTP defines, in lower case, however its producer capitalised it."""
    if name in headers:
        return headers[name].strip().lower()
    return next((v.strip().lower() for n, v in headers.items() if n.lower() == name), "")


def content_type_of(headers: Mapping[str, str]) -> str:
    # The bindings have no such attribute, but Spring writes it.
    return label(headers, Header.CONTENT_TYPE) or label(headers, "ce-datacontenttype")


def is_json(content_type: str) -> bool:
    """Whether it is one JSON value, which application/x-ndjson, for one, is not."""
    return content_type.partition(";")[0].strip().lower().endswith(("/json", "+json"))


def decompressed(body: bytes, headers: Mapping[str, str], limit: int) -> bytes:
    """A body without the gzip that it is labelled with. Reads no more than `limit` allows."""
    # The label outlives the compression when a handler passes its message's headers on.
    if body[:2] != GZIP or label(headers, "content-encoding") not in ("gzip", "x-gzip"):
        return body
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(body)) as file:
            plain = file.read(limit + 1)
    except (OSError, EOFError, zlib.error):
        raise InvalidPayload("BadGzipFile: the body is damaged or cut short.") from None
    if len(plain) > limit:
        raise InvalidPayload(
            f"MessageTooLarge: the body has more than {limit} bytes once it is decompressed, "
            "which is what the setting max_body_bytes allows."
        )
    return plain


def text_of(body: bytes, content_type: str) -> str:
    """A body in the charset that its content type declares, or else in UTF-8."""
    parsed = Message()
    # Parsing takes quadratic time, and the header is anybody's.
    # With "*", it would decode the parameter itself in a charset of the sender's choice.
    parsed["content-type"] = content_type[:1024].replace("*", "")
    charset = (parsed.get_content_charset() or "utf-8")[:40]
    try:
        if codecs.lookup(charset).name in _NO_CHARSETS:
            raise LookupError
        return body.decode(charset)
    except UnicodeDecodeError as error:
        raise InvalidPayload(
            f"UnicodeDecodeError: the body is not {charset} at byte {error.start}."
        ) from None
    except (LookupError, ValueError):
        raise InvalidPayload(f"LookupError: the charset {charset!r} is unknown.") from None


def json_of(body: bytes, content_type: str) -> bytes:
    """A JSON body as UTF-8, without the byte-order mark that producers on Windows put first."""
    if "charset" in content_type:
        body = text_of(body, content_type).encode(errors="surrogatepass")
    return body.removeprefix(codecs.BOM_UTF8)
