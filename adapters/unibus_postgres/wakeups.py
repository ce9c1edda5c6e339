"""Telling idle workers that a topic has news. They poll too, so a lost word only costs time."""

import asyncio
from contextlib import suppress

import psycopg

from unibus.driver import UnibusError
from unibus_postgres.database import Database


class Wakeups:
    def __init__(self, database: Database) -> None:
        self.waiters: dict[asyncio.Event, tuple[str, str]] = {}
        """Each receiver's event, with the id of its topic and the name of its group."""
        self.wanted = asyncio.Event()
        self.listening = False
        self._database = database
        self.channel = f"unibus:{database.schema}"
        self._news: set[int | str] = set()
        self._has_news = asyncio.Event()

    def wake(self, topic: int | str | None = None) -> None:
        """Wake this transport's receivers of a topic or of one named group, or all of them."""
        for event, own in self.waiters.items():
            if topic is None or str(topic) in own:
                event.set()

    def announce(self, topic: int | str) -> None:
        self.wake(topic)
        self._news.add(topic)
        self._has_news.set()

    async def keep_announcing(self) -> None:
        # Apart from the publish: a commit that notifies holds a lock of the whole cluster until it
        # is on disk. One that does nothing else does not wait for the disk.
        while await self._has_news.wait():
            self._has_news.clear()
            topics, self._news = list(map(str, self._news)), set()
            with suppress(UnibusError):
                notify = "SELECT count(pg_notify(%s, topic)) FROM unnest(%s::text[]) topic"
                await self._database.rows(notify, self.channel, topics)
            await asyncio.sleep(0.005)

    async def keep_listening(self) -> None:
        # Through a pooler, LISTEN would stay on a connection that goes to other clients.
        while await self.wanted.wait() and not self._database.pooled:
            with suppress(UnibusError, psycopg.Error):
                connection = await self._database.connect()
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
