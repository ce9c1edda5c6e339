"""The port for stores of large payloads.

A store registers its class by URL scheme under the entry point group `unibus.blob_stores`.
"""

import sys
from abc import ABC, abstractmethod

from unibus.driver.config import Url


class BlobStore(ABC):
    """Keeps bodies that are too large for the broker. The rules of `Transport` apply.

    A name is "NAMESPACE/" and 32 hex digits, which the core has checked. It is written once.
    """

    def __init__(self, url: Url) -> None:
        """Raise `ConfigError` if the URL makes no sense for this store. Open nothing."""
        self.url = url

    @abstractmethod
    async def put(self, name: str, body: bytes) -> None:
        """Return once the body is durable, and whole for every reader."""

    @abstractmethod
    async def get(self, name: str, limit: int) -> bytes:
        """Return at most the first `limit` bytes.

        Raises `NotFound` only if the store itself is there and this blob is not.
        """

    async def renew(self, name: str) -> None:
        """Make a blob new to whatever expires blobs by age. Raises `NotFound` like `get`.

        This writes the same body again. Override it if the store refuses that, or can do better.
        """
        await self.put(name, await self.get(name, sys.maxsize))

    async def close(self) -> None:  # noqa: B027
        """Drop connections and stop threads."""
