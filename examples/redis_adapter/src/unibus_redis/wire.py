"""A stream entry has the field `body`, and a field for each header."""

from __future__ import annotations

from unibus.driver import Delivery, Envelope, fold_headers, unfold_headers

_BODY = "body"
_MAX_HEADERS = 100  # Lua can pass only some thousands of arguments to a command.


def to_fields(envelope: Envelope) -> list[str | bytes]:
    """Names and values in turn, as XADD takes them."""
    headers = fold_headers(envelope.headers, _carries, _MAX_HEADERS)
    return [_BODY, envelope.body, *(part for header in headers.items() for part in header)]


def to_delivery(id: bytes, fields: list[bytes], count: int = 1) -> Delivery:
    """Takes any entry, because other producers may write to the stream too."""
    values = dict(zip(fields[::2], fields[1::2], strict=True))
    body = values.pop(_BODY.encode(), b"")
    headers = {n.decode(errors="replace"): v.decode(errors="replace") for n, v in values.items()}
    return Delivery(body, unfold_headers(headers), count, broker_id=id.decode(), handle=id)


def _carries(name: str, value: str) -> bool:
    # This also rules out lone surrogates, which have no UTF-8.
    return name != _BODY and value.isprintable()
