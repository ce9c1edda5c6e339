"""The shared state: one more table, which all namespaces share."""

from collections.abc import Mapping, Sequence
from sqlite3 import Connection

from unibus.driver import NotFound, Resource, SharedState, SqliteFile

_TABLE = (
    "CREATE TABLE IF NOT EXISTS unibus_state (namespace TEXT NOT NULL, key TEXT NOT NULL,"
    " value TEXT NOT NULL, PRIMARY KEY (namespace, key))"
)
_EXISTS = "SELECT 1 FROM sqlite_master WHERE name = 'unibus_state'"


class SqliteState(SharedState):
    def __init__(self, file: SqliteFile, namespace: str) -> None:
        self._file = file
        self._namespace = namespace

    def plan(self) -> Sequence[Resource]:
        settings = {"statements": [_TABLE], "parameters": {}}
        return [Resource("table", "unibus_state", "groups, pauses and workers", settings)]

    async def declare(self) -> None:
        await self._file.write(lambda db: db.execute(_TABLE).fetchall())

    async def delete(self) -> None:
        def delete(db: Connection) -> None:
            # Other namespaces share the table. Rows that were just added by others may stay.
            if db.execute(_EXISTS).fetchall():
                rows = "DELETE FROM unibus_state WHERE namespace = ? AND key LIKE ?"
                db.execute(rows, (self._namespace, f"{self.HEARTBEAT}%"))

        await self._file.write(delete)

    async def exchange(self, changes: Mapping[str, str | None]) -> Mapping[str, str]:
        if not changes:
            return await self._file.read(self._exchange, changes)
        lasting = not all(key.startswith(self.HEARTBEAT) for key in changes)
        return await self._file.write(self._exchange, changes, sync=lasting)

    def _exchange(self, db: Connection, changes: Mapping[str, str | None]) -> dict[str, str]:
        if not db.execute(_EXISTS).fetchall():
            raise NotFound(f"{self._file.path} has no table unibus_state.")
        for key, text in changes.items():
            row = self._namespace, key
            if text is None:
                db.execute("DELETE FROM unibus_state WHERE namespace = ? AND key = ?", row)
            else:
                db.execute("REPLACE INTO unibus_state VALUES (?, ?, ?)", (*row, text))
        query = "SELECT key, value FROM unibus_state WHERE namespace = :namespace"
        if not self.whole:  # Two ranges of the index, on either side of the heartbeats.
            query = f"{query} AND key < :beat UNION ALL {query} AND key > :beat || char(1114111)"
        values = {"namespace": self._namespace, "beat": self.HEARTBEAT}
        return dict(db.execute(query, values).fetchall())

    async def topics(self) -> Mapping[str, Sequence[str]]:
        query = (
            "SELECT t.name, g.name FROM unibus_topics AS t LEFT JOIN unibus_groups AS g"
            " ON g.topic = t.id AND g.expires IS NULL WHERE t.namespace = ?"
        )
        found: dict[str, list[str]] = {}
        rows = await self._file.read(lambda db: db.execute(query, (self._namespace,)).fetchall())
        for topic, group in rows:
            found.setdefault(topic, []).extend([group] if group else [])
        return found
