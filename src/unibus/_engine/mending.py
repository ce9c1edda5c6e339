"""Giving a dead letter another body."""

import dataclasses
import hashlib
import inspect
from collections.abc import Callable

from unibus._api.dead_letter import DeadLetter
from unibus._codec import Decoder, explain, wire
from unibus._codec.labels import GZIP, content_type_of
from unibus._engine.runtime import Runtime
from unibus.driver import Envelope, TopicSpec, digest
from unibus.driver.headers import Header
from unibus.errors import ConfigError, InvalidMessage, NotFound


@dataclasses.dataclass
class Mender:
    """Turns the copies of a redrive into mended messages."""

    _runtime: Runtime
    _topic: TopicSpec
    _decode: Decoder
    _dry_run: bool

    async def mend(
        self, entry: DeadLetter, copy: Envelope, transform: Callable[[DeadLetter], object]
    ) -> None:
        """A blob that is gone for good starts as empty, so it can be replaced."""
        old = self._runtime.keys.readable(self._topic.name, copy.headers, await self._stored(copy))
        if not isinstance(body := transform(dataclasses.replace(entry, body=old)), bytes):
            raise ConfigError(
                f"transform must return bytes, and for {entry.id!r} returned {type(body).__name__}."
            )
        # An export shows a blob that it could not fetch as empty, which is no edit.
        if body != old and (body or wire.BLOB not in copy.headers):
            await self._replace(copy, entry.entry_id, body)

    async def _stored(self, copy: Envelope) -> bytes:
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

    async def encrypt(self, copy: Envelope) -> None:
        """Encrypt a copy that is older than its topic's encryption, or workers would refuse it."""
        runtime, name = self._runtime, self._topic.name
        if wire.requires(copy.headers, wire.FEATURE_ENCRYPTION):
            return
        if await runtime.encryption.applies(name) and (
            (body := await self._stored(copy)) or wire.BLOB not in copy.headers
        ):
            headers = wire.without(copy.headers, wire.FEATURE_BLOB)
            headers.pop(wire.BLOB, None)
            copy.headers, copy.body = wire.unwrapped(headers, body, runtime.settings.max_body_bytes)
            runtime.keys.encrypt(name, copy)
            await runtime.publisher.fit(self._topic, copy, dry_run=self._dry_run)

    async def _replace(self, copy: Envelope, entry_id: str, body: bytes) -> None:
        """Put a body in, or raise `InvalidMessage` if a worker could not take it."""
        encrypted = wire.requires(copy.headers, wire.FEATURE_ENCRYPTION)
        for feature in (wire.FEATURE_BLOB, wire.FEATURE_ENCRYPTION):
            copy.headers = wire.without(copy.headers, feature)
        headers, original = copy.headers, copy.headers[wire.ID]
        # A worker without a model takes an empty body, so decoding would not notice.
        if not body and "json" in (content_type_of(headers) or "json"):
            raise InvalidMessage(
                f"The new body of {original!r} is empty, which is not JSON. To drop it, purge it."
            )
        stale: set[str] = {wire.BLOB, wire.TRUNCATED, Header.TOMBSTONE}
        if not body.startswith(GZIP):
            labels = (name for name in headers if name.lower() == "content-encoding")
            stale |= {name for name in labels if "gzip" in headers[name].lower()}
        for name in stale:
            headers.pop(name, None)
        headers.setdefault(wire.EDITED, original)
        # A new id, since dedup may know the old one as handled. The same edit gets the same id,
        # so dedup does drop the second copy of a redrive that was interrupted and repeated.
        # It is keyed for an encrypted body, or it would confirm a guess at that.
        secret = self._runtime.settings.encryption_keys.split(",")[:1] if encrypted else []
        headers[wire.ID] = digest(*secret, entry_id, hashlib.sha256(body).hexdigest(), length=32)
        copy.body = body
        limit = self._runtime.settings.max_body_bytes
        try:
            event_headers, data = wire.unwrapped(headers, body, limit)
            if inspect.isawaitable(payload := self._decode(data, event_headers)):
                await payload
        except Exception as error:
            raise InvalidMessage(
                f"The new body of {original!r} is invalid. {explain(error)}"
            ) from None
        if encrypted:
            self._runtime.keys.encrypt(self._topic.name, copy)
        else:
            await self.encrypt(copy)
        await self._runtime.publisher.fit(self._topic, copy, dry_run=self._dry_run)
