"""A SQLite file that an event loop can use, shared with other processes and other tables."""

from __future__ import annotations

import asyncio
import os
import re
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from unibus.driver.config import Url
from unibus.driver.forks import ClosedAtFork
from unibus.driver.tasks import DaemonExecutor, uninterrupted
from unibus.errors import AccessDenied, BrokerError, Busy, ConfigError, Disconnected, UnibusError

T = TypeVar("T")

_FORMATS = (
    "CREATE TABLE IF NOT EXISTS unibus_formats (name TEXT PRIMARY KEY, version INTEGER NOT NULL)"
)
_SPARE_PAGES = 256
_VACUUM_PAGES = 1024
# SQLite's own wait for a lock cannot be cancelled, so it is kept short and repeated.
_LOCK_SLICE = 0.1
_LOCKED = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
_DENIED = (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM)
# Which process made each open connection. Only a fork from C hands one on to a child.
_openers: dict[_ThreadState, int] = {}
WAL_LIMIT = 8 * 2**20
_STEP = 256 * 2**10
_LITTLE = 64 * 2**10


@dataclass(frozen=True)
class SqliteSchema:
    """One user's tables in a file, versioned in the table `unibus_formats`."""

    name: str
    version: int
    statements: Sequence[str]

    def script(self) -> list[str]:
        """Statements that prepare a file as opening it would. They are safe to repeat."""
        return [
            "PRAGMA auto_vacuum = INCREMENTAL",
            "PRAGMA journal_mode = WAL",
            _FORMATS,
            *(
                re.sub("TABLE|INDEX", r"\g<0> IF NOT EXISTS", " ".join(text.split()), count=1)
                for text in self.statements
            ),
            f"INSERT OR IGNORE INTO unibus_formats VALUES ('{self.name}', {self.version})",
        ]


class SqliteFile:
    """One connection in WAL mode, on a thread of its own. Raises only `UnibusError`."""

    def __init__(
        self,
        url: Url,
        schema: SqliteSchema,
        *,
        synchronous: str = "full",
        busy_timeout: float = 5.0,
        create: bool = True,
    ) -> None:
        self.path = _path(url)
        self._space = DiskSpace(self.path)
        self._schema = schema
        self._synchronous = synchronous
        self._busy_timeout = busy_timeout
        self._create = create
        self._thread: DaemonExecutor | None = None
        self._state = _ThreadState()
        self._alarm: tuple[float, str] | None = None

    async def open(self) -> None:
        """Connect unless connected, creating the folders, the file and the tables as needed."""
        if self._thread is None:
            self._thread = DaemonExecutor("unibus-sqlite", limit=1)
            self._state = _ThreadState()
        await self._submit(self._connect)
        if self._thread is None:
            raise self._closed()

    async def close(self) -> None:
        """Fail the jobs that wait, let the running one end, and stop the thread."""
        thread, state, self._thread = self._thread, self._state, None
        if thread is None:
            return
        state.closed = True
        closing = asyncio.wrap_future(thread.submit(self._disconnect, state))
        thread.shutdown(wait=False)
        try:
            await uninterrupted(asyncio.wait([closing], timeout=1))
        finally:
            thread.shutdown(wait=closing.done())

    async def read(self, job: Callable[..., T], *args: Any) -> T:
        """Call `job(connection, *args)` on the thread, and again for as long as it meets a lock.

        A job that has begun runs to its end even if the caller is cancelled.
        """
        return await self._submit(lambda state: job(self._connection(state), *args))

    async def write(self, job: Callable[..., T], *args: Any, sync: bool = True) -> T:
        """Like `read`, within one `transaction`."""

        def atomically(db: sqlite3.Connection) -> T:
            with self.transaction(db, sync=sync):
                return job(db, *args)

        return await self.read(atomically)

    async def store(
        self, size: int, job: Callable[..., T], *args: Any, sync: bool = True, urgent: bool = False
    ) -> T:
        """Like `write`, for a job that adds about `size` bytes. Raises `Busy` on a full disk.

        It leaves the room that deleting needs. An `urgent` job finishes a message and gets more.
        """

        def guarded(db: sqlite3.Connection) -> T:
            try:
                if self._space.admits(db, size, urgent=urgent):
                    with self.transaction(db, sync=sync):
                        return job(db, *args)
            except sqlite3.Error as error:
                # Raised as it is, it would have the reserve spent.
                if urgent or not self._disk_is_full(error):
                    raise
            raise self._busy("the disk is full")

        return await self.read(guarded)

    @contextmanager
    def transaction(self, db: sqlite3.Connection, *, sync: bool = True) -> Iterator[None]:
        """Hold the write lock within a job. Without `sync`, a power cut may undo the commit."""
        db.execute(f"PRAGMA synchronous = {self._synchronous if sync else 'normal'}")
        db.execute("BEGIN IMMEDIATE")
        try:
            yield
            db.execute("COMMIT")
            self._alarm = None
        finally:
            if db.in_transaction:
                db.execute("ROLLBACK")

    async def check(self) -> None:
        """Prove that the file can be read, and raise `Busy` while writes are being turned away."""
        await self.read(self._has_schema)
        if (alarm := self._alarm) and time.monotonic() < alarm[0]:
            raise Busy(alarm[1])

    async def shrink(self) -> None:
        """Give free pages and an overgrown WAL back. Takes no lock if there are none.

        Also refills the reserve of disk space.
        """
        while await self.read(self._shrink):
            pass

    def _shrink(self, db: sqlite3.Connection) -> bool:
        free, total, page_size, vacuum = (
            db.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("freelist_count", "page_count", "page_size", "auto_vacuum")
        )
        spare = vacuum == 2 and free > max(_SPARE_PAGES, total // 4)
        if spare:
            # execute() would run one step of this pragma, which frees one page.
            db.executescript(f"PRAGMA incremental_vacuum({_VACUUM_PAGES})")
        with suppress(FileNotFoundError):
            # Only a whole checkpoint shortens the file, and a reader may have cut the last short.
            if spare or os.stat(self.path).st_size > total * page_size:
                db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            if os.stat(f"{self.path}-wal").st_size > WAL_LIMIT:
                # Readers that overlap keep the automatic checkpoint from ever starting afresh.
                db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
        self._space.refill()
        return bool(spare)

    async def _submit(self, job: Callable[[_ThreadState], T]) -> T:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._busy_timeout
        while self._thread is not None:
            try:
                return await loop.run_in_executor(self._thread, self._run, job, self._state)
            except (sqlite3.Error, OSError) as error:
                if _code(error) not in _LOCKED or loop.time() >= deadline:
                    raise self._translate(error) from error
            # Some locks are refused without a wait, such as the one that turns WAL on.
            await asyncio.sleep(0.002)
        raise self._closed()

    def _run(self, job: Callable[[_ThreadState], T], state: _ThreadState) -> T:
        with state.lock:
            if state.closed:
                raise self._closed()
            try:
                try:
                    return job(state)
                except sqlite3.Error as error:
                    if not self._disk_is_full(error):
                        raise
                self._space.spend(state.db)
                return job(state)
            except sqlite3.Error as error:
                if _code(error) not in _LOCKED and not self._disk_is_full(error):
                    state.drop()
                raise

    def _disk_is_full(self, error: Exception) -> bool:
        # When there is no room for its shared memory, SQLite reports an I/O error.
        if _code(error) in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN):
            return self._space.is_full()
        return _code(error) == sqlite3.SQLITE_FULL

    def _connection(self, state: _ThreadState) -> sqlite3.Connection:
        if state.suspended:
            state.suspended = False
            if _identity(self.path) == state.identity:
                try:
                    self._connect(state)
                except sqlite3.Error as error:
                    state.suspended = _code(error) in _LOCKED
                    raise
        if state.db is None:
            raise self._closed()
        # SQLite would go on committing to a file that nobody can open any more.
        if _identity(self.path) != state.identity:
            state.drop()
            raise Disconnected(f"The SQLite file {self.path} was deleted or replaced.")
        return state.db

    def _connect(self, state: _ThreadState) -> None:
        with suppress(Disconnected):
            self._connection(state)
            return
        if self.path.is_dir():
            raise ConfigError(f"{self.path} is a folder. The URL must name a file.")
        if self._create:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        elif not self.path.exists():
            raise self._undeclared()
        inherited = {each.identity for each, pid in _openers.copy().items() if pid != os.getpid()}
        if _identity(self.path) in inherited:
            raise ConfigError(
                f"The SQLite file {self.path} was open when this process was forked from C, so "
                "writes from here could be lost. Close the bus, and bus.sync, before the fork."
            )
        state.db = db = sqlite3.connect(
            self.path, timeout=_LOCK_SLICE, isolation_level=None, check_same_thread=False
        )
        _openers[state] = os.getpid()
        try:
            state.identity = _identity(self.path)
            self._prepare(db)
        except BaseException:
            state.drop()
            raise

    def _disconnect(self, state: _ThreadState) -> None:
        connected = state.db is not None
        state.drop()
        if connected and os.path.exists(self.path):
            # The last to close deletes the WAL, and on a full disk the next to open needs its room.
            self._space.refill(partly=True)

    def _prepare(self, db: sqlite3.Connection) -> None:
        # The version comes first, so that a file which is refused is also left as it was.
        ready = self._has_schema(db)
        if not ready and not self._create:
            raise self._undeclared()
        if db.execute("PRAGMA page_count").fetchone()[0] == 0:
            db.execute("PRAGMA auto_vacuum = INCREMENTAL")
        if db.execute("PRAGMA journal_mode = WAL").fetchone()[0] != "wal":
            raise ConfigError(f"SQLite cannot use WAL mode for {self.path}. Use a local disk.")
        db.execute(f"PRAGMA journal_size_limit = {WAL_LIMIT}").fetchall()
        db.execute("PRAGMA temp_store = MEMORY")
        # Some builds default to overwriting whatever is deleted, which doubles the writes.
        db.execute("PRAGMA secure_delete = FAST").fetchall()
        if ready:
            return
        with self.transaction(db):
            if self._has_schema(db):
                return
            try:
                db.execute(_FORMATS)
                for statement in self._schema.statements:
                    db.execute(statement)
            except sqlite3.OperationalError as error:
                if _code(error) != sqlite3.SQLITE_ERROR:
                    raise
                raise self._foreign(error) from None
            row = self._schema.name, self._schema.version
            db.execute("INSERT INTO unibus_formats VALUES (?, ?)", row)

    def _has_schema(self, db: sqlite3.Connection) -> bool:
        columns = {row[1] for row in db.execute("PRAGMA table_info(unibus_formats)")}
        if not columns:
            return False
        if not columns >= {"name", "version"}:
            raise self._foreign("unibus_formats has other columns")
        name, version = self._schema.name, self._schema.version
        row = db.execute("SELECT version FROM unibus_formats WHERE name = ?", (name,)).fetchone()
        if row is not None and row[0] != version:
            raise ConfigError(
                f"{self.path} holds unibus {name} tables of format {row[0]!r}, and this version "
                f"of unibus knows format {version}. Upgrade unibus, or use another file."
            )
        return row is not None

    def _closed(self) -> Disconnected:
        return Disconnected(f"The SQLite file {self.path} is not open.")

    def _foreign(self, cause: object) -> ConfigError:
        return ConfigError(
            f"{self.path} has tables named unibus_... that unibus did not make ({cause}). "
            "Rename them, or use another file."
        )

    def _undeclared(self) -> ConfigError:
        return ConfigError(
            f"There are no unibus tables at {self.path}, and provision is off. "
            "Check the path, or run `unibus declare` first."
        )

    def _busy(self, cause: str) -> Busy:
        text = f"Cannot write the SQLite file {self.path}: {cause}."
        self._alarm = (time.monotonic() + self._busy_timeout + 2, text)
        return Busy(text)

    def _translate(self, error: Exception) -> UnibusError:
        code, where = _code(error), f"the SQLite file {self.path}"
        if code in _LOCKED:
            seconds = self._busy_timeout
            return self._busy(f"another connection has held its lock for over {seconds:g} s")
        if self._disk_is_full(error):
            return self._busy("the disk is full")
        if code == sqlite3.SQLITE_NOTADB:
            return ConfigError(f"{self.path} is not a SQLite database. Use another file.")
        if isinstance(error, FileExistsError | NotADirectoryError):
            return ConfigError(f"Cannot create {where}: a part of its path is not a folder.")
        denied = isinstance(error, PermissionError) or code in _DENIED
        if denied or (code == sqlite3.SQLITE_CANTOPEN and not _writable(self.path)):
            text = f"Cannot write {where} ({error}). It and its folder must be writable."
            return AccessDenied(text)
        if code == sqlite3.SQLITE_CORRUPT:
            return BrokerError(f"{self.path} is damaged ({error}). Restore or recover it.")
        return Disconnected(f"Cannot use {where}: {error}")


class _ThreadState(ClosedAtFork):
    """What one thread owns. A thread that is slow to end cannot touch its successor's."""

    db: sqlite3.Connection | None = None
    identity: tuple[int, int] | None = None
    closed = False
    suspended = False

    def drop(self) -> None:
        with self.lock, suppress(sqlite3.Error):
            db, self.db = self.db, None
            if db is not None:
                try:
                    db.close()
                finally:
                    del _openers[self]

    def suspend(self) -> None:
        # SQLite keeps account of a file's locks in memory. A child with a copy of that account
        # would wait for ever on a lock that its parent has released, or write without one.
        self.suspended |= self.db is not None
        self.drop()


def _path(url: Url) -> Path:
    name = url.path[1:]
    if url.hosts or url.username is not None or not name or "\0" in name:
        raise ConfigError(
            "A SQLite URL names a file and no host: sqlite:///relative.db, "
            "or sqlite:////absolute/path.db with four slashes."
        )
    if name == ":memory:":
        raise ConfigError("A SQLite URL must name a file. To keep nothing on disk, use memory://.")
    # Settled now, so that a later change of directory does not mean another file.
    return Path(os.path.realpath(os.path.expanduser(name)))


def _identity(path: Path) -> tuple[int, int] | None:
    # Never open the file for this: closing any descriptor drops all of the process's locks on it.
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return status.st_dev, status.st_ino


def _writable(path: Path) -> bool:
    effective = os.access in os.supports_effective_ids
    existing = filter(os.path.exists, (path, path.parent))
    return all(os.access(p, os.R_OK | os.W_OK, effective_ids=effective) for p in existing)


def _code(error: Exception) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


class DiskSpace:
    """Deleting a row is a write too, so a full disk would stop that. A file beside the database
    holds a reserve, which is given up when a write finds the disk full. Runs on the one thread."""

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
