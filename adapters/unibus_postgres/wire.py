"""Envelopes as the arguments of `unibus_send`."""

import hashlib
from collections.abc import Iterable, Sequence

from unibus.driver import Envelope, due_time, encode_headers


def array(numbers: Iterable[object]) -> str:
    """An array's literal, which is several times cheaper to make than psycopg's from a list."""
    return "{" + ",".join(map(str, numbers)) + "}"


def to_columns(batch: Sequence[Envelope], now: float) -> tuple[object, ...]:
    """Delays, lanes, keys, headers and bodies. A delay is a length, since clocks differ."""
    return (
        array(max(0, (e.not_before or due_time(e.headers, now)) - now) for e in batch),
        array(e.priority if e.partition is None else e.partition for e in batch),
        "{" + ",".join(map(_key, batch)) + "}",
        [encode_headers(e.headers) for e in batch],
        [e.body for e in batch],
    )


def _key(envelope: Envelope) -> str:
    # A key can be too long for an index, and hold what `text` cannot.
    if envelope.partition is None or envelope.key is None:
        return "NULL"
    return hashlib.blake2b(envelope.key.encode(errors="surrogatepass"), digest_size=12).hexdigest()
