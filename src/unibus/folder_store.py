"""Large payloads in a folder that every publisher and worker can reach: `file:///path`."""

from __future__ import annotations

import asyncio
import errno
import os
from pathlib import Path
from urllib.request import url2pathname

from unibus.driver import BlobStore, BrokerError, ConfigError, NotFound, Url


class FolderStore(BlobStore):
    def __init__(self, url: Url) -> None:
        super().__init__(url)
        if url.hosts or url.query or not url.path:
            raise ConfigError('A folder as blob_store is written "file:///absolute/path".')
        self._root = Path(url2pathname(url.path.replace("%", "%25")))

    async def put(self, name: str, body: bytes) -> None:
        try:
            await asyncio.to_thread(self._write, self._root / name, body)
        except OSError as error:
            raise BrokerError(f"Cannot write to {self._root}: {error.strerror}.") from None

    async def get(self, name: str, limit: int) -> bytes:
        return await asyncio.to_thread(self._read, self._root / name, limit)

    def _write(self, path: Path, body: bytes) -> None:
        # The root is never created: if it is missing, a shared volume is not mounted.
        path.parent.mkdir(exist_ok=True)
        with path.open("xb") as file:
            file.write(body)
            file.flush()
            os.fsync(file.fileno())
        if os.name == "posix":
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def _read(self, path: Path, limit: int) -> bytes:
        no_links = getattr(os, "O_NOFOLLOW", 0)
        try:
            with open(path, "rb", opener=lambda p, flags: os.open(p, flags | no_links)) as file:
                return file.read(limit)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ELOOP) and self._root.is_dir():
                raise NotFound(f"There is no file {path}.") from None
            raise BrokerError(f"Cannot read from {self._root}: {error.strerror}.") from None
