"""Large payloads in a folder that every publisher and worker can reach: `file:///path`."""

import asyncio
import errno
import os
from pathlib import Path
from urllib.request import url2pathname

from unibus.driver import BlobStore, BrokerError, ConfigError, NotFound, Url

FSTAB = Path("/etc/fstab")


class FolderStore(BlobStore):
    def __init__(self, url: Url) -> None:
        super().__init__(url)
        if url.hosts or url.query or not url.path:
            raise ConfigError('A folder as blob_store is written "file:///absolute/path".')
        self._root = Path(url2pathname(url.path.replace("%", "%25")))
        self._seen: tuple[int, int] | None = None
        """The device and the inode that the root had when it last held this store's files."""

    async def put(self, name: str, body: bytes) -> None:
        try:
            await asyncio.to_thread(self._write, self._root / name, body)
        except OSError as error:
            raise BrokerError(f"Cannot write to {self._root}: {error.strerror}.") from None

    async def get(self, name: str, limit: int) -> bytes:
        return await asyncio.to_thread(self._read, self._root / name, limit)

    async def renew(self, name: str) -> None:
        await self.get(name, 0)  # Tells a missing blob, or a link, from a missing volume.
        await asyncio.to_thread(os.utime, self._root / name)

    def _write(self, path: Path, body: bytes) -> None:
        # The root is never created: if it is missing, a shared volume is not mounted.
        if not path.parent.is_dir():
            if self._seen not in (None, self._identity()) or _awaits_mount(self._root):
                raise self._unmounted(path.parent)
            path.parent.mkdir(exist_ok=True)
        self._seen = self._identity()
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
                self._seen = self._identity()
                return file.read(limit)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ELOOP) and self._root.is_dir():
                # The publisher made the namespace's folder, and a bare mount point has none.
                if not path.parent.is_dir():
                    raise self._unmounted(path.parent) from None
                raise NotFound(f"There is no file {path}.") from None
            raise BrokerError(f"Cannot read from {self._root}: {error.strerror}.") from None

    def _identity(self) -> tuple[int, int]:
        status = self._root.stat()
        return status.st_dev, status.st_ino

    def _unmounted(self, folder: Path) -> BrokerError:
        return BrokerError(
            f"{self._root} looks like a volume that is not mounted. Mount it, or if it is the "
            f"right place, create the folder {folder}."
        )


def _awaits_mount(folder: Path) -> bool:
    """Whether the system's table has a volume for this folder, which is not mounted."""
    try:
        lines = FSTAB.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return False
    entries = (line.split() for line in lines if not line.lstrip().startswith("#"))
    points = (Path(entry[1].replace(r"\040", " ")) for entry in entries if len(entry) > 1)
    folder = folder.resolve()
    return any(folder.is_relative_to(point) and not os.path.ismount(point) for point in points)
