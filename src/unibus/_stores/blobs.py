"""Large payloads: the body goes to a store, and the message carries a reference to it."""

import asyncio
import contextlib
import hashlib
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeVar

from unibus._codec import wire
from unibus._util import plugins
from unibus._util.faults import Fault
from unibus._util.text import describe_error
from unibus.driver import BlobStore, Envelope, Url
from unibus.errors import BrokerError, MessageTooLarge, NotFound, UnibusError
from unibus.settings import Settings

T = TypeVar("T")

_REFERENCE = re.compile(r"(?P<name>[0-9a-f]{32});size=(?P<size>[0-9]{1,12});sha256=(?P<sum>\w{64})")
_GET_TIMEOUT = 120.0


class Blobs:
    def __init__(self, store_url: str, settings: Settings, fault: Callable[[str], Fault]) -> None:
        url = Url.parse(store_url)
        stores = plugins.registered("unibus.blob_stores")
        self._store: BlobStore = plugins.load(stores, url.scheme, "blob store")(url)
        self._namespace = settings.namespace
        self._limit = settings.max_blob_bytes
        self.threshold = settings.blob_threshold
        self.fault = fault(f"The blob store {url}")

    def check_size(self, envelope: Envelope) -> None:
        if (size := len(envelope.body)) > self._limit:
            allowed = f"the setting max_blob_bytes allows {self._limit}"
            raise MessageTooLarge(f"The body has {size} bytes, and {allowed}.", size, self._limit)

    async def offload(self, envelope: Envelope, timeout: float) -> None:
        """Store an envelope's body, and leave a reference in its place."""
        name, body = wire.new_id(), envelope.body
        checksum = await asyncio.to_thread(_sha256, body)
        await self._call(self._store.put(f"{self._namespace}/{name}", body), timeout)
        envelope.headers = wire.requiring(envelope.headers, wire.FEATURE_BLOB)
        envelope.headers[wire.BLOB] = f"{name};size={len(body)};sha256={checksum}"
        envelope.body = b""

    async def fetch(self, headers: Mapping[str, str]) -> bytes:
        """The body that a message refers to. Raises `NotFound` if it can never be had."""
        reference = _REFERENCE.fullmatch(headers.get(wire.BLOB, ""))
        if reference is None:
            raise NotFound("The message's reference to its body is malformed.")
        if (size := int(reference["size"])) > self._limit:
            raise NotFound(f"The body has {size} bytes; max_blob_bytes allows {self._limit}.")
        name = f"{self._namespace}/{reference['name']}"
        body = await self._call(self._store.get(name, size + 1), _GET_TIMEOUT)
        if await asyncio.to_thread(_sha256, body) != reference["sum"]:
            raise NotFound(f"The blob {name} does not match its checksum.")
        return body

    async def renew(self, headers: Mapping[str, str]) -> None:
        """Restart the age of a message's blob, if it has one. A failure is no fault of health."""
        if reference := _REFERENCE.fullmatch(headers.get(wire.BLOB, "")):
            with contextlib.suppress(NotFound):
                async with asyncio.timeout(2 * _GET_TIMEOUT):
                    await self._store.renew(f"{self._namespace}/{reference['name']}")

    async def close(self) -> None:
        await self._store.close()

    async def _call(self, call: Awaitable[T], timeout: float) -> T:
        try:
            async with asyncio.timeout(timeout):
                result = await call
        except NotFound:
            self.fault.clear()
            raise
        except Exception as error:
            known = isinstance(error, UnibusError)
            self.fault.report(BrokerError(str(error) if known else describe_error(error)))
            raise BrokerError(self.fault.reason) from None
        self.fault.clear()
        return result


def _sha256(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()
