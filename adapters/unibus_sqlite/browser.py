"""Dead letters and trial notes."""

from collections.abc import Sequence
from sqlite3 import Connection

from unibus.driver import Browser, Delivery, Envelope, SideQueue, SqliteFile, decode_headers
from unibus_sqlite import topology
from unibus_sqlite.schema import encode


def shelve(
    db: Connection, group: int, side_queue: SideQueue, batch: Sequence[Envelope], now: float
) -> None:
    expires = now + side_queue.group.dead_retention
    db.executemany(
        "INSERT INTO unibus_shelved (grp, kind, expires, headers, body) VALUES (?, ?, ?, ?, ?)",
        [(group, side_queue.kind, expires, encode(e.headers), e.body) for e in batch],
    )


class SqliteBrowser(Browser):
    """Pages through the ids that existed when the pass began. It hides nothing from others."""

    def __init__(
        self, db: Connection, file: SqliteFile, namespace: str, side_queue: SideQueue
    ) -> None:
        self._file = file
        self._kind = side_queue.kind
        self._group = topology.get_group(db, namespace, side_queue.group).id
        self._after = 0
        (self._last,) = db.execute("SELECT coalesce(max(id), 0) FROM unibus_shelved").fetchone()

    async def next(self, limit: int) -> Sequence[Delivery]:
        page = await self._file.read(self._page, limit)
        if page:
            self._after = page[-1].handle
        return page

    def _page(self, db: Connection, limit: int) -> list[Delivery]:
        rows = db.execute(
            "SELECT id, headers, CAST(body AS BLOB) FROM unibus_shelved"
            " WHERE grp = ? AND kind = ? AND id > ? AND id <= ? ORDER BY id LIMIT ?",
            (self._group, self._kind, self._after, self._last, limit),
        )
        return [
            Delivery(body, decode_headers(headers), broker_id=f"{self._group:x}-{id}", handle=id)
            for id, headers, body in rows
        ]

    async def remove(self, deliveries: Sequence[Delivery]) -> None:
        delete = "DELETE FROM unibus_shelved WHERE id = ? AND grp = ?"
        rows = [(delivery.handle, self._group) for delivery in deliveries]
        await self._file.write(lambda db: db.executemany(delete, rows).close())

    async def close(self) -> None:
        """A pass holds nothing."""
