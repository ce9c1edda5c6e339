"""Leasing, and waking idle workers. They poll too, so a lost notification only costs time."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import psycopg

from unibus.driver import Busy, Delivery, GroupSpec, LeasingReceiver, TableTransport, UnibusError
from unibus.driver.headers import decode_headers
from unibus_postgres.database import Database, Row, array

_PRIORITIES = range(9, -1, -1)
_FIRST_PAUSE = 0.02


class Wakeups:
    def __init__(self, database: Database, receivers: set["PostgresReceiver"]) -> None:
        self.database, self._receivers = database, receivers
        self.channel = f"unibus:{database.schema}"
        self.wanted = asyncio.Event()
        self.listening = False
        self._news: set[str] = set()
        self._has_news = asyncio.Event()

    def wake(self, topic: int | str | None = None) -> None:
        """Wake this transport's receivers of a topic or of one named group, or all of them."""
        for receiver in self._receivers:
            if topic is None or str(topic) in (str(receiver.topic), receiver.group.name):
                receiver.news.set()

    def announce(self, topic: int | str) -> None:
        self.wake(topic)
        self._news.add(str(topic))
        self._has_news.set()

    async def keep_announcing(self) -> None:
        # Apart from the publish: a commit that notifies holds a lock of the whole cluster until it
        # is on disk. One that does nothing else does not wait for the disk.
        while await self._has_news.wait():
            self._has_news.clear()
            topics, self._news = list(self._news), set()
            with suppress(UnibusError):
                notify = "SELECT count(pg_notify(%s, topic)) FROM unnest(%s::text[]) topic"
                await self.database.rows(notify, self.channel, topics)
            await asyncio.sleep(0.005)

    async def keep_listening(self) -> None:
        # Through a pooler, LISTEN would stay on a connection that goes to other clients.
        while await self.wanted.wait() and not self.database.pooled:
            with suppress(UnibusError, psycopg.Error):
                connection = await self.database.connect()
                try:
                    await connection.execute(f'LISTEN "{self.channel}"')
                    self.listening = True
                    self.wake()
                    async for notification in connection.notifies():
                        self.wake(notification.payload)
                finally:
                    self.listening = False
                    await connection.close()
            await asyncio.sleep(1)


class PostgresReceiver(LeasingReceiver):
    def __init__(
        self, owner: TableTransport, wakeups: Wakeups, group: GroupSpec, window: int, ids: Row
    ) -> None:
        id, self.topic = ids
        super().__init__(owner, group, id, window)
        self._wakeups, self._database = wakeups, wakeups.database
        self._partitions = deque(range(group.topic.partitions))
        self._seen: str | None = None
        self._floors: str | None = None
        self._floors_until, self._pause = 0.0, _FIRST_PAUSE
        wakeups.wanted.set()

    async def claim(self, limit: int) -> tuple[list[Delivery], float | None]:
        ordered, token, began = self.group.topic.ordered, secrets.randbits(62), time.monotonic()
        self._partitions.rotate()
        room = self.room(self._partitions) if ordered else dict.fromkeys(_PRIORITIES, limit)
        # An entry that was slow to commit can lie below the floors, so look there now and then.
        floors = self._floors if began < self._floors_until else None
        try:
            first, *rows = await self._database.rows(
                "SELECT * FROM unibus_claim(%s, %s, %s, %s, %s, %s, %s, %s)",
                *(self.id, limit, self.lease, token, array(room), array(room.values())),
                *(self._seen, floors),
            )
        except Busy:
            return [], self._pause
        self._seen, self._floors, wait = first[-3:]
        pause, longest = self._pause, 0.5 if self._wakeups.listening else 0.1
        self._pause = _FIRST_PAUSE if rows else min(pause * 2, longest)
        if floors is None:
            self._floors_until = began + min(max(1, 20 * (time.monotonic() - began)), 10)
        return [
            # A message that was deleted by hand comes empty, and so ends as a dead letter.
            Delivery(
                body or b"",
                decode_headers(headers or ""),
                count,
                lane if ordered else None,
                f"{self.topic}-{message}",
                (id, message, token),
                holds_back=followed,
                note=note or "",
            )
            for message, id, count, lane, headers, body, followed, note, _, _, _ in rows
        ], pause if wait is None else min(pause, max(wait, 0.002))

    async def apply(
        self, action: str, deliveries: Sequence[Delivery], wait: float, note: str | None
    ) -> list[int]:
        ids, messages, tokens = map(array, zip(*(d.handle for d in deliveries), strict=True))
        kept: list[int] = await self._database.value(
            "SELECT unibus_settle(%s, %s, %s, %s, %s, %s, %s, %s, %s)",
            *(self.topic, self.id, self.group.topic.ordered, action, float(wait), note),
            *(messages, ids, tokens),
        )
        if action in ("release", "abandon"):
            self._wakeups.announce(self.topic)
        return kept
