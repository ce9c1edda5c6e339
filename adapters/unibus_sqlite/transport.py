"""The port, over one connection to one file."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from sqlite3 import Connection
from types import SimpleNamespace
from typing import Any, cast

from unibus.driver import Config, SideQueue, SqliteFile, Stats, TopicSpec, uninterrupted
from unibus.driver.model import EARLY_LOSS, Destination, Envelope, GroupSpec, KeyAside, Resource
from unibus.driver.tables import PagedBrowser, TableTransport
from unibus.driver.transport import Browser, Execute, SharedState
from unibus.errors import Busy, NotFound, UnibusError
from unibus_sqlite import queue, retention, topology
from unibus_sqlite.receiver import Poller, SqliteReceiver, wake
from unibus_sqlite.settings import SqliteOptions
from unibus_sqlite.topology import SCHEMA

# Generous for headers and index entries, which are not worth measuring.
_ROW_BYTES = 1024


def _rows(db: Connection, statement: str, *values: object) -> list[Any]:
    return db.execute(statement, values).fetchall()


def _borrowed(execute: Execute) -> Connection:
    """The application's connection, as far as storing a message needs one."""
    methods = SimpleNamespace(
        execute=lambda statement, values=(): execute(statement, values),
        executemany=lambda statement, rows: [execute(statement, row) for row in rows],
    )
    return cast(Connection, methods)


class SqliteTransport(TableTransport):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        options = config.options_as(SqliteOptions)
        self._file = SqliteFile(
            config.url,
            SCHEMA,
            synchronous=options.synchronous,
            busy_timeout=options.busy_timeout,
            create=config.provision,
        )
        self.shared_state = SqliteState(self._file, config.namespace)
        self._namespace = config.namespace
        self._clock = config.clock
        self._history = options.history_bytes if config.provision else None
        self._poller = Poller(self._file, options.poll_interval)
        self._renewed = self._clock.now()
        self._sweep_error: UnibusError | None = None

    async def open(self) -> None:
        await self._file.open()
        self._sweep_error = None
        self.start(self._poller.run, self._keep_sweeping)

    async def close(self) -> None:
        await self.stop(self._file.close())

    async def check(self) -> None:
        await self._file.check()
        if self._sweep_error is not None:
            raise self._sweep_error.with_traceback(None)

    async def _keep_sweeping(self) -> None:
        while True:
            try:
                await self._renew()  # After a jump of the clock, our own groups look dead.
                await retention.sweep(self._file, self._clock)
                self._sweep_error = None
            except Busy:
                self._sweep_error = None  # The file's own check reports this, while it lasts.
            except UnibusError as error:
                self._sweep_error = error
            await asyncio.sleep(self.sweep_interval)

    async def tend(self, groups: dict[int, GroupSpec]) -> None:
        async def claim() -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    counts = await self._file.write(retention.claim_lost, groups, sync=False)
                for id, count in counts.items():
                    self.report_expired(groups[id], count)

        await self._renew()
        if await self._file.read(retention.unreported, groups):
            await uninterrupted(claim())  # Once claimed, a count is nowhere else.

    async def _renew(self) -> None:
        now, groups = self._clock.now(), [each.id for each in self.joined if each.group.temporary]
        if groups and abs(now - self._renewed) >= self.temporary_life / 4:
            await self._file.write(retention.renew, groups, now + self.temporary_life, sync=False)
            self._renewed = now

    async def describe(self, topic: str) -> TopicSpec | None:
        found = await self._file.read(topology.find_topic, self._namespace, topic)
        return None if found is None else found.spec

    async def declare_topic(self, topic: TopicSpec) -> TopicSpec:
        found = await self._file.read(topology.find_topic, self._namespace, topic.name)
        if found is None or self._history not in (None, found.history):
            found = await self._file.write(self._add_topic, topic)
        return found.spec

    async def update_topic(self, topic: TopicSpec) -> None:
        await self._file.write(topology.update_topic, self._namespace, topic)

    async def count_early(self, topic: TopicSpec) -> int | None:
        return await self._file.read(retention.count_early, self._namespace, topic.name)

    async def hand_over(self, topic: TopicSpec, groups: Sequence[GroupSpec]) -> None:
        now = self._clock.now()
        lost = await self._file.write(retention.hand_over, self._namespace, groups, now)
        for group in groups:
            await self.declare_group(group)
            if lost:
                self.config.notices.lost(group, lost, EARLY_LOSS)

    def _add_topic(self, db: Connection, topic: TopicSpec) -> topology.Topic:
        is_new = topology.find_topic(db, self._namespace, topic.name) is None
        row = topology.plan_topic(self._namespace, topic, self._history).settings
        for statement in row["statements"]:
            db.execute(statement, row["parameters"])
        added = topology.get_topic(db, self._namespace, topic.name)
        if is_new and topic.keeps_early:
            topology.add_group(db, added, "", retention.cursor_at(db, added, None, 0))
        return added

    def declare_within(self, execute: Execute, topic: TopicSpec, create: bool) -> TopicSpec | None:
        db = _borrowed(execute)
        if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'unibus_topics'").fetchall():
            if not create:
                return None
            for statement in SCHEMA.script():
                if not statement.startswith("PRAGMA"):  # Those wait until a bus opens the file.
                    db.execute(statement)
        found = topology.find_topic(db, self._namespace, topic.name)
        if found is None and create:
            found = self._add_topic(db, topic)
        return None if found is None else found.spec

    def send_within(self, execute: Execute, topic: TopicSpec, envelope: Envelope) -> list[str]:
        self._store(_borrowed(execute), topic, [envelope])
        return []

    async def declare_group(self, group: GroupSpec) -> None:
        found = await self._find_group(group.topic.name, group.name)
        if found is None or group.temporary:
            await self._file.write(self._add_group, group)
        elif group.lifts_dead_retention:
            await retention.keep_dead_letters(self._file, found.id)

    def _add_group(self, db: Connection, spec: GroupSpec) -> None:
        now, topic = self._clock.now(), topology.get_topic(db, self._namespace, spec.topic.name)
        if topology.find_group(db, self._namespace, spec.topic.name, spec.name) is None:
            cursor = retention.cursor_at(db, topic, spec.start, now)
            topology.add_group(db, topic, spec.name, cursor)
        if spec.temporary:
            group = topology.get_group(db, self._namespace, spec)
            retention.renew(db, [group.id], now + self.temporary_life)

    async def rewind(self, group: GroupSpec, since: float) -> None:
        now = self._clock.now()
        wake(await self._file.write(retention.rewind, self._namespace, group, since, now))

    async def amend(self, group: GroupSpec, old: KeyAside, note: str, until: float) -> bool:
        row = await self._group(group)
        changed = await self._file.write(queue.amend, row, old, note, until, self._clock.now())
        wake(row.id)
        return changed

    async def _group(self, group: GroupSpec) -> topology.Group:
        return await self._file.read(topology.get_group, self._namespace, group)

    async def _find_group(self, topic: str, group: str) -> topology.Group | None:
        return await self._file.read(topology.find_group, self._namespace, topic, group)

    async def delete_group(self, topic: str, group: str) -> None:
        if (found := await self._find_group(topic, group)) is not None:
            await self._file.write(topology.retire_group, found.id)
            wake(found.id)
            await retention.clear(self._file, [found.id])

    async def delete_topic(self, topic: str) -> None:
        found = await self._file.read(topology.find_topic, self._namespace, topic)
        if found is not None:
            groups = await self._file.write(topology.retire_topic, found)
            wake(found.id)
            await retention.clear(self._file, groups)

    def plan(self, target: TopicSpec | GroupSpec) -> Sequence[Resource]:
        if isinstance(target, GroupSpec):
            return [topology.plan_group(self._namespace, target)]
        tables = {"statements": SCHEMA.script(), "parameters": {}}
        file = Resource("file", str(self._file.path), "the tables, which all topics share", tables)
        return [file, topology.plan_topic(self._namespace, target, self._history)]

    async def send(self, destination: Destination, batch: Sequence[Envelope]) -> Sequence[None]:
        copies = not isinstance(destination, TopicSpec)
        sync = not isinstance(destination, TopicSpec) or destination.durable
        size = sum(len(envelope.body) + _ROW_BYTES for envelope in batch)
        id = await self._file.store(size, self._store, destination, batch, sync=sync, urgent=copies)
        wake(id)
        return [None] * len(batch)

    def _store(self, db: Connection, destination: Destination, batch: Sequence[Envelope]) -> int:
        """Store a batch, and return the id of the topic or group that has news, or else 0."""
        now = self._clock.now()
        if isinstance(destination, TopicSpec):
            topic = topology.get_topic(db, self._namespace, destination.name)
            topic = retention.resize_history(db, topic, self._history)
            for e in batch:
                if e.to and (to := topology.find_group(db, self._namespace, topic.spec.name, e.to)):
                    queue.enqueue(db, to, [e], now)
            written = queue.publish(db, topic, [e for e in batch if not e.to], now)
            retention.trim_history(db, topic, written, len(batch))
            retention.trim_early(db, topic, written)
            return topic.id
        if isinstance(destination, GroupSpec):
            group = topology.get_group(db, self._namespace, destination)
            queue.enqueue(db, group, batch, now)
            return group.id
        group = topology.get_group(db, self._namespace, destination.group)
        queue.shelve(db, group.id, destination.kind, batch, now + destination.group.dead_retention)
        return 0

    async def join(self, group: GroupSpec, window: int) -> SqliteReceiver:
        return SqliteReceiver(self, self._poller, group, await self._group(group), window)

    async def browse(self, side_queue: SideQueue) -> Browser:
        file, group = self._file, await self._group(side_queue.group)
        ((last,),) = await file.read(_rows, "SELECT coalesce(max(id), 0) FROM unibus_shelved")
        page = (
            "SELECT id, headers, CAST(body AS BLOB) FROM unibus_shelved"
            " WHERE grp = ? AND kind = ? AND id <= ? AND id > ? ORDER BY id LIMIT ?"
        )
        own = "+grp = ? AND id IN (SELECT value FROM json_each(?))"
        delete = f"DELETE FROM unibus_shelved WHERE {own}"
        return PagedBrowser(
            f"{group.id:x}",
            partial(file.read, _rows, page, group.id, side_queue.kind, last),
            lambda ids: file.write(_rows, delete, group.id, topology.encode(ids)),
        )

    async def stats(self, group: GroupSpec) -> Stats:
        return await self._file.read(queue.stats, await self._group(group), self._clock.now())

    async def keys_aside(self, group: GroupSpec) -> Sequence[KeyAside]:
        return await self._file.read(queue.keys_aside, await self._group(group))


_STATE = (
    "CREATE TABLE IF NOT EXISTS unibus_state (namespace TEXT NOT NULL, key TEXT NOT NULL,"
    " value TEXT NOT NULL, PRIMARY KEY (namespace, key))"
)
_HAS_STATE = "SELECT 1 FROM sqlite_master WHERE name = 'unibus_state'"


@dataclass
class SqliteState(SharedState):
    """One more table, which all namespaces share."""

    _file: SqliteFile
    _namespace: str

    def plan(self) -> Sequence[Resource]:
        settings = {"statements": [_STATE], "parameters": {}}
        return [Resource("table", "unibus_state", "groups, pauses and workers", settings)]

    async def declare(self) -> None:
        await self._file.write(_rows, _STATE)

    async def delete(self) -> None:
        # Other namespaces share the table. Rows that were just added by others may stay.
        if await self._file.read(_rows, _HAS_STATE):
            heartbeats = "DELETE FROM unibus_state WHERE namespace = ? AND key LIKE ?"
            await self._file.write(_rows, heartbeats, self._namespace, f"{self.HEARTBEAT}%")

    async def exchange(self, changes: Mapping[str, str | None]) -> Mapping[str, str]:
        if not changes:
            return await self._file.read(self._exchange, changes)
        lasting = not all(key.startswith(self.HEARTBEAT) for key in changes)
        return await self._file.write(self._exchange, changes, sync=lasting)

    def _exchange(self, db: Connection, changes: Mapping[str, str | None]) -> dict[str, str]:
        if not db.execute(_HAS_STATE).fetchall():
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
        for topic, group in await self._file.read(_rows, query, self._namespace):
            found.setdefault(topic, []).extend([group] if group else [])
        return found
