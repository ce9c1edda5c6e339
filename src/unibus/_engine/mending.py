"""Giving a dead letter another body."""

from __future__ import annotations

import hashlib
import inspect

from unibus._codec import Decoder, explain, wire
from unibus._codec.labels import GZIP, content_type_of
from unibus._engine.runtime import Runtime
from unibus.driver import Envelope, digest
from unibus.driver.headers import Header
from unibus.errors import ConfigError, InvalidMessage, NotFound


class Mender:
    """Turns the copies of a redrive into mended messages."""

    def __init__(self, runtime: Runtime, decode: Decoder) -> None:
        self._runtime = runtime
        self._decode = decode

    async def body(self, copy: Envelope) -> bytes:
        """The body to start from. A blob that is gone for good is empty, so it can be replaced."""
        if wire.BLOB not in copy.headers:
            return copy.body
        if self._runtime.blobs is None:
            raise ConfigError(
                f"The body of {copy.headers[wire.ID]!r} is in a blob store. Set blob_store."
            )
        try:
            return await self._runtime.blobs.fetch(copy.headers)
        except NotFound:
            return b""

    async def replace(self, copy: Envelope, entry_id: str, body: bytes) -> None:
        """Put a body in, or raise `InvalidMessage` if a worker could not take it."""
        headers, original = copy.headers, copy.headers[wire.ID]
        # A worker without a model takes an empty body, so decoding would not notice.
        if not body and "json" in (content_type_of(headers) or "json"):
            raise InvalidMessage(
                f"The new body of {original!r} is empty, which is not JSON. To drop it, purge it."
            )
        stale: set[str] = {wire.BLOB, Header.TOMBSTONE}
        if headers.get(wire.REQUIRES) == wire.FEATURE_BLOB:
            stale.add(wire.REQUIRES)
        if not body.startswith(GZIP):
            stale |= {name for name, value in headers.items() if _says_gzip(name, value)}
        for name in stale:
            headers.pop(name, None)
        headers.setdefault(wire.EDITED, original)
        # A new id, since dedup may know the old one as handled. The same edit gets the same id,
        # so dedup does drop the second copy of a redrive that was interrupted and repeated.
        headers[wire.ID] = digest(entry_id, hashlib.sha256(body).hexdigest(), length=32)
        copy.body = body
        try:
            event_headers, data = wire.unwrapped(
                headers, body, self._runtime.settings.max_body_bytes
            )
            if inspect.isawaitable(payload := self._decode(data, event_headers)):
                await payload
        except Exception as error:
            raise InvalidMessage(
                f"The new body of {original!r} is invalid. {explain(error)}"
            ) from None


def _says_gzip(name: str, value: str) -> bool:
    return name.lower() == "content-encoding" and "gzip" in value.lower()
