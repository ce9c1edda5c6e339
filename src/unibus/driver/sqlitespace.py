"""Disk space for a SQLite file. Deleting a row is a write too, so a full disk would stop that.

A file beside the database holds a reserve, which is given up when a write finds the disk full.
Everything here runs on the connection's thread.
"""

import os
import shutil
import sqlite3
from contextlib import suppress
from pathlib import Path

WAL_LIMIT = 8 * 2**20
_STEP = 256 * 2**10
_LITTLE = 64 * 2**10


class DiskSpace:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._wal = Path(f"{path}-wal")
        self._reserve = Path(f"{path}-reserve")

    def is_full(self) -> bool:
        """Whether an I/O error is likely to mean a full disk."""
        with suppress(OSError):
            return self._free() < _LITTLE
        return False

    def admits(self, db: sqlite3.Connection, size: int, *, urgent: bool) -> bool:
        """Whether this many bytes can be stored, and still leave room to delete others.

        What is `urgent` is needed to finish a message, and may use the reserve.
        """
        # A row is written twice: to the WAL, and by a checkpoint to the file.
        need = 2 * size + _LITTLE
        if self._free() >= need + _size(self._wal) + (0 if urgent else self._shortfall(size)):
            if not urgent:
                self.refill(size)
            return True
        if urgent:
            self.spend(None)
        _, frames, copied = db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchone()
        (page,) = db.execute("PRAGMA page_size").fetchone()
        (unused,) = db.execute("PRAGMA freelist_count").fetchone()
        need += int((frames - copied - unused) * page)
        if not urgent:
            self.refill()
            need += self._shortfall(size)
        return self._free() >= need

    def refill(self, coming: int = 0, *, partly: bool = False) -> None:
        """Bring the reserve up to its size if the disk can spare that, or else `partly`."""
        with suppress(OSError):
            shortfall, free = self._shortfall(coming), self._free()
            if (size := min(shortfall, free)) and (partly or free >= shortfall + _STEP):
                new = not self._reserve.exists()
                with self._reserve.open("ab") as file:
                    if new:
                        shutil.copymode(self._path, self._reserve)
                    file.write(os.urandom(size))  # Zeros take no room if they are compressed.

    def spend(self, db: sqlite3.Connection | None) -> None:
        """Give the reserve up, and let the WAL start again in the space that it has."""
        with suppress(OSError):
            os.truncate(self._reserve, 0)
        if db is not None:
            with suppress(sqlite3.Error):
                db.execute("PRAGMA wal_checkpoint(RESTART)").fetchall()

    def _shortfall(self, coming: int) -> int:
        """The reserve must hold a checkpoint of the WAL, or a new WAL, and a little more."""
        stored = min(_size(self._path) + _size(self._wal) + coming, WAL_LIMIT)
        return max(0, (stored // _STEP + 1) * _STEP - _size(self._reserve))

    def _free(self) -> int:
        return shutil.disk_usage(self._path.parent).free


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
