"""Leasing, and waking idle receivers: directly within a process, and by polling across them."""

import asyncio
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from sqlite3 import Connection
from weakref import WeakValueDictionary

from unibus.driver import Busy, Delivery, GroupSpec, NotFound, SqliteFile, UnibusError
from unibus.driver.tables import LeasingReceiver, TableTransport
from unibus_sqlite import queue
from unibus_sqlite.topology import PRIORITIES, Group, encode

# Waking the loop and the thread is the whole cost of idling, so a quiet file is polled less.
_QUIET_POLLS = 100
_QUIET_FACTOR = 5

# By the id of a topic and of a group. Buses on other threads' event loops are in here too.
_waiting: WeakValueDictionary[int, set["SqliteReceiver"]] = WeakValueDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_waiting.clear)


def wake(id: int) -> None:
    """Wake this process's receivers of a topic or a group."""
    loop = asyncio.get_running_loop()
    for receiver in _waiting.get(id, set()).copy():
        if receiver.loop is loop:
            receiver.news.set()
        else:
            with suppress(RuntimeError):  # Its loop has closed.
                receiver.loop.call_soon_threadsafe(receiver.news.set)


class Poller:
    """Watches a file for all the waiting receivers of one transport."""

    def __init__(self, file: SqliteFile, interval: float) -> None:
        self.file, self._interval = file, interval
        self.waiting: set[SqliteReceiver] = set()
        self.needed = asyncio.Event()
        self._seen: object = None
        self._unchanged = 0

    async def run(self) -> None:
        while True:
            if not self.waiting:
                self.needed = asyncio.Event()
                await self.needed.wait()
            quiet = self._unchanged >= _QUIET_POLLS
            await asyncio.sleep(self._interval * (_QUIET_FACTOR if quiet else 1))
            try:
                changes = await self.file.read(self._look)
            except UnibusError:
                changes = dict.fromkeys(self.waiting, 0)  # Each meets the error itself.
            for each in self.waiting:
                # The second test is for a clock that has jumped past the receiver's timer.
                if changes.get(each, math.inf) < each.due or each.due <= each.clock.now():
                    each.news.set()

    def _look(self, db: Connection) -> "dict[SqliteReceiver, float]":
        # data_version is read from shared memory, and tells of other connections' commits only.
        version = (db, db.execute("PRAGMA data_version").fetchone()[0], db.total_changes)
        if version == self._seen:
            self._unchanged += 1
            return {}
        changes = dict.fromkeys(self.waiting.copy(), 0.0)
        for receiver in changes:
            with suppress(NotFound):
                changes[receiver] = queue.next_due(db, receiver.row, receiver.lanes)
        self._seen, self._unchanged = version, 0
        return changes


class SqliteReceiver(LeasingReceiver):
    close_timeout = 1.0

    def __init__(
        self, transport: TableTransport, poller: Poller, group: GroupSpec, row: Group, window: int
    ) -> None:
        super().__init__(transport, group, row.id, window)
        self.row, self.loop = row, asyncio.get_running_loop()
        self.lanes, self.due = "[]", math.inf
        """Where it has room, and when it expects work there."""
        self._poller, self._file = poller, poller.file
        self._peers = [_waiting.setdefault(id, set()) for id in (row.id, row.topic.id)]
        self._urgent: int | None = None

    async def receive(self, limit: int) -> Sequence[Delivery]:
        # Before looking for work, so that no change falls between the two.
        for waiting in (places := (self._poller.waiting, *self._peers)):
            waiting.add(self)
        self._poller.needed.set()
        try:
            return await super().receive(limit)
        finally:
            for waiting in places:
                waiting.discard(self)

    async def claim(self, limit: int) -> tuple[list[Delivery], float | None]:
        topic, taken = self.row.topic.spec, list[Delivery]()
        room = dict.fromkeys(range(PRIORITIES), limit)
        if topic.ordered:
            room = self.room(range(topic.partitions))
        self.lanes, self.due = encode(list(room)), math.inf
        try:
            taken, self.due = await self._file.read(self._take, room, limit)
        except Busy:
            self.due = self.clock.now() + 0.1
        return taken, self.due - self.clock.now() if self.due < math.inf else None

    def _take(
        self, db: Connection, room: dict[int, int], limit: int
    ) -> tuple[list[Delivery], float]:
        if (due := queue.next_due(db, self.row, self.lanes)) > self.clock.now():
            return [], due
        # A lease need not outlive a power cut, since its holder does not.
        with self._file.transaction(db, sync=False):
            now = self.clock.now()
            if not self.row.topic.spec.ordered:
                # The aim stays put between steps, or busy publishers could keep it out of reach.
                self._urgent = self._urgent or queue.newest_urgent(db, self.row)
                if self._urgent is None:
                    room = {0: limit}
                elif not queue.catch_up(db, self.row, self._urgent, now):
                    return [], due
                self._urgent = None
            return queue.lease(db, self.row, room, limit, now, now + self.lease), due

    async def apply(
        self, action: str, deliveries: Sequence[Delivery], wait: float, note: str | None
    ) -> list[int]:
        topic, handles = self.row.topic, encode(dict(delivery.handle for delivery in deliveries))
        kept = await self._file.write(
            lambda db: queue.settle(db, topic.id, action, handles, self.clock.now() + wait, note),
            sync=action in ("ack", "aside"),
        )
        if action != "extend" and (action != "ack" or topic.spec.ordered):
            wake(self.id)
        return kept
