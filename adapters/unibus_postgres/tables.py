"""The tables that need no function: the shared state, and the side queues."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from unibus.driver import Browser, Delivery, NotFound, Resource, SharedState, decode_headers
from unibus_postgres.database import Database
from unibus_postgres.wire import array

_WRITE = """
    WITH changes AS (SELECT * FROM unnest(%s::text[], %s::text[]) c (key, value)), removed AS (
        DELETE FROM unibus_state s USING changes c
        WHERE namespace = %s AND s.key = c.key AND c.value IS NULL)
    INSERT INTO unibus_state SELECT %s, key, value FROM changes WHERE value IS NOT NULL
    ORDER BY key ON CONFLICT (namespace, key) DO UPDATE SET value = excluded.value"""


class PostgresState(SharedState):
    def __init__(self, database: Database, namespace: str) -> None:
        self._database = database
        self._namespace = namespace

    def plan(self) -> Sequence[Resource]:
        return []

    async def declare(self) -> None:
        await self._database.create_tables()

    async def delete(self) -> None:
        with suppress(NotFound):
            heartbeats = "DELETE FROM unibus_state WHERE namespace = %s AND starts_with(key, %s)"
            await self._database.rows(heartbeats, self._namespace, self.HEARTBEAT)

    async def exchange(self, changes: Mapping[str, str | None]) -> Mapping[str, str]:
        namespace, rows = self._namespace, self._database.rows
        if changes:
            await rows(_WRITE, list(changes), list(changes.values()), namespace, namespace)
        found = await rows("SELECT key, value FROM unibus_state WHERE namespace = %s", namespace)
        return dict(found)

    async def topics(self) -> Mapping[str, Sequence[str]]:
        with suppress(NotFound):
            found = await self._database.rows(
                "SELECT name, ARRAY(SELECT name FROM unibus_groups"
                " WHERE topic = t.id AND expires IS NULL AND name IS NOT NULL)"
                " FROM unibus_topics t WHERE namespace = %s AND name IS NOT NULL",
                self._namespace,
            )
            return dict(found)
        return {}


class PostgresBrowser(Browser):
    """Pages through the ids that existed when the pass began. It hides nothing from others."""

    def __init__(self, database: Database, group: int, kind: str, last: int) -> None:
        self._database = database
        self._queue = group, kind
        self._after, self._last = 0, last

    async def next(self, limit: int) -> Sequence[Delivery]:
        rows = await self._database.rows(
            "SELECT id, headers, body FROM unibus_side_queues"
            " WHERE grp = %s AND kind = %s AND id > %s AND id <= %s ORDER BY id LIMIT %s",
            *(*self._queue, self._after, self._last, limit),
        )
        self._after = rows[-1][0] if rows else self._last
        return [
            Delivery(body, decode_headers(headers), broker_id=f"side-{id}", handle=id)
            for id, headers, body in rows
        ]

    async def remove(self, deliveries: Sequence[Delivery]) -> None:
        await self._database.rows(
            "DELETE FROM unibus_side_queues WHERE grp = %s AND kind = %s AND id = ANY (%s)",
            *(*self._queue, array(delivery.handle for delivery in deliveries)),
        )

    async def close(self) -> None:
        """A pass holds nothing."""
