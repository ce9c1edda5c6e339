"""Dead letters and markers."""

from collections.abc import Sequence

from unibus.driver import Browser, Delivery, decode_headers
from unibus_postgres.database import Database
from unibus_postgres.wire import array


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
