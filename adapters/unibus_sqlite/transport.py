"""The port, over one connection to one file."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from sqlite3 import Connection
from types import SimpleNamespace
from typing import TypeVar, cast

from unibus.driver import (
    EARLY_LOSS,
    Browser,
    Busy,
    Config,
    Destination,
    Envelope,
    Execute,
    GroupSpec,
    KeyAside,
    Receiver,
    Resource,
    SideQueue,
    SqliteFile,
    Stats,
    TopicSpec,
    Transactional,
    Transport,
    UnibusError,
    cancel_and_wait,
    spawn,
    uninterrupted,
)
from unibus_sqlite import early, history, losses, notes, queue, topology, upkeep
from unibus_sqlite.browser import SqliteBrowser, shelve
from unibus_sqlite.receiver import SqliteReceiver
from unibus_sqlite.schema import SCHEMA
from unibus_sqlite.settings import SqliteOptions
from unibus_sqlite.state import SqliteState
from unibus_sqlite.wakeups import Poller, wake

T = TypeVar("T")

# Generous for headers and index entries, which are not worth measuring.
_ROW_BYTES = 1024
SWEEP_INTERVAL = 2.0
TEMPORARY_LIFE = 60.0
"""Seconds for which a temporary group outlives its process's last sign of life."""


def _borrowed(execute: Execute) -> Connection:
    """The application's connection, as far as storing a message needs one."""
    methods = SimpleNamespace(
        execute=lambda statement, values=(): execute(statement, values),
        executemany=lambda statement, rows: [execute(statement, row) for row in rows],
    )
    return cast(Connection, methods)


class SqliteTransport(Transport, Transactional):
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
        self._poller = Poller(self._file, config.clock, options.poll_interval)
        self._tasks: list[asyncio.Task[None]] = []
        self._temporary: set[int] = set()
        self._joined: dict[object, tuple[int, GroupSpec]] = {}
        """The group of each open receiver, and its id."""
        self._renewed = self._clock.now()
        self._sweep_error: UnibusError | None = None

    async def open(self) -> None:
        await self._file.open()
        self._sweep_error = None
        if not self._tasks:
            jobs = (self._poller.run(), self._keep_sweeping(), self._keep_temporary_groups())
            self._tasks = [spawn(job) for job in jobs]

    async def close(self) -> None:
        tasks, self._tasks = self._tasks, []
        self._poller.wake_all()
        try:
            await self._file.close()
        finally:
            await uninterrupted(cancel_and_wait(tasks))

    async def check(self) -> None:
        await self._file.check()
        if self._sweep_error is not None:
            raise self._sweep_error.with_traceback(None)

    async def _keep_sweeping(self) -> None:
        while True:
            try:
                await self._renew()  # After a jump of the clock, our own groups look dead.
                await upkeep.sweep(self._file, self._clock)
                await self._report_losses(dict(self._joined.values()))
                self._sweep_error = None
            except Busy:
                self._sweep_error = None  # The file's own check reports this, while it lasts.
            except UnibusError as error:
                self._sweep_error = error
            await asyncio.sleep(SWEEP_INTERVAL)

    async def _report_losses(self, groups: dict[int, GroupSpec]) -> None:
        async def claim() -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    counts = await self._file.write(losses.claim, groups, sync=False)
                for id, count in counts.items():
                    reason = f"they outlived the retention of {groups[id].topic.retention:g} s"
                    self.config.notices.lost(groups[id], count, reason)

        if await self._file.read(losses.unreported, groups):
            await uninterrupted(claim())  # Once claimed, a count is nowhere else.

    async def _keep_temporary_groups(self) -> None:
        # A task of its own, because a sweep of a huge backlog can take longer than a group lives.
        while True:
            await asyncio.sleep(SWEEP_INTERVAL)
            with suppress(UnibusError):  # If a group expires meanwhile, its receiver says so.
                await self._renew()

    async def _renew(self) -> None:
        now = self._clock.now()
        if self._temporary and abs(now - self._renewed) >= TEMPORARY_LIFE / 4:
            groups = list(self._temporary)
            await self._file.write(upkeep.renew, groups, now + TEMPORARY_LIFE, sync=False)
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
        return await self._file.read(early.count, self._namespace, topic.name)

    async def hand_over(self, topic: TopicSpec, groups: Sequence[GroupSpec]) -> None:
        lost = await self._file.write(early.hand_over, self._namespace, groups, self._clock.now())
        for group in groups:
            await self.declare_group(group)
            if lost:
                self.config.notices.lost(group, lost, EARLY_LOSS)

    def _add_topic(self, db: Connection, topic: TopicSpec) -> topology.Topic:
        is_new = topology.find_topic(db, self._namespace, topic.name) is None
        added = topology.add_topic(db, self._namespace, topic)
        if is_new and topic.keeps_early:
            early.begin(db, added, self._clock.now())
        return history.resize(db, added, self._history)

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
        if (found := await self._find_group(group.topic.name, group.name)) is None:
            await self._file.write(self._add_group, group)
        elif group.lifts_dead_retention:
            await upkeep.keep_dead_letters(self._file, found.id)

    def _add_group(self, db: Connection, spec: GroupSpec) -> topology.Group:
        now = self._clock.now()
        group = topology.find_group(db, self._namespace, spec.topic.name, spec.name)
        if group is None:
            topic = topology.get_topic(db, self._namespace, spec.topic.name)
            cursor = history.cursor_at(db, topic, spec.start, now)
            id = topology.add_group(db, topic, spec.name, cursor, None)
            group = topology.Group(id, spec.name, topic)
        if spec.temporary:
            upkeep.renew(db, [group.id], now + TEMPORARY_LIFE)
        return group

    async def rewind(self, group: GroupSpec, since: float) -> None:
        await self._change(group, lambda db, g: history.rewind(db, g, since, self._clock.now()))

    async def amend(self, group: GroupSpec, old: KeyAside, note: str, until: float) -> bool:
        now = self._clock.now
        return await self._change(group, lambda db, g: notes.amend(db, g, old, note, until, now()))

    async def _change(self, spec: GroupSpec, job: Callable[[Connection, topology.Group], T]) -> T:
        """Write to a group, and wake its receivers."""

        def change(db: Connection) -> tuple[int, T]:
            group = topology.get_group(db, self._namespace, spec)
            return group.id, job(db, group)

        id, result = await self._file.write(change)
        wake(id)
        return result

    async def _read(self, spec: GroupSpec, job: Callable[[Connection, topology.Group], T]) -> T:
        namespace = self._namespace
        return await self._file.read(lambda db: job(db, topology.get_group(db, namespace, spec)))

    async def _find_group(self, topic: str, group: str) -> topology.Group | None:
        return await self._file.read(topology.find_group, self._namespace, topic, group)

    async def delete_group(self, topic: str, group: str) -> None:
        if (found := await self._find_group(topic, group)) is not None:
            await self._file.write(topology.retire_group, found.id)
            wake(found.id)
            await upkeep.clear(self._file, [found.id])

    async def delete_topic(self, topic: str) -> None:
        found = await self._file.read(topology.find_topic, self._namespace, topic)
        if found is not None:
            groups = await self._file.write(topology.retire_topic, found)
            wake(found.id)
            await upkeep.clear(self._file, groups)

    def plan(self, target: TopicSpec | GroupSpec) -> Sequence[Resource]:
        if isinstance(target, TopicSpec):
            return topology.plan_topic(self._file.path, self._namespace, target, self._history)
        return topology.plan_group(self._namespace, target)

    async def send(
        self, destination: Destination, batch: Sequence[Envelope]
    ) -> Sequence[UnibusError | None]:
        copies = not isinstance(destination, TopicSpec)
        sync = not isinstance(destination, TopicSpec) or destination.durable
        size = sum(len(envelope.body) + _ROW_BYTES for envelope in batch)
        readers = await self._file.store(
            size, self._store, destination, batch, sync=sync, urgent=copies
        )
        if readers is not None:
            wake(readers)
        return [None] * len(batch)

    def _store(
        self, db: Connection, destination: Destination, batch: Sequence[Envelope]
    ) -> int | None:
        """Store a batch, and return the id of the topic or group that has news."""
        now = self._clock.now()
        if isinstance(destination, TopicSpec):
            topic = topology.get_topic(db, self._namespace, destination.name)
            topic = history.resize(db, topic, self._history)
            for e in batch:
                if e.to and (to := topology.find_group(db, self._namespace, topic.spec.name, e.to)):
                    queue.enqueue(db, to, [e], now)
            written = queue.publish(db, topic, [e for e in batch if not e.to], now)
            history.trim(db, topic, written, len(batch))
            early.trim(db, topic, written)
            return topic.id
        if isinstance(destination, GroupSpec):
            group = topology.get_group(db, self._namespace, destination)
            queue.enqueue(db, group, batch, now)
            return group.id
        group = topology.get_group(db, self._namespace, destination.group)
        shelve(db, group.id, destination, batch, now)
        return None

    async def receiver(self, group: GroupSpec, window: int) -> Receiver:
        if group.temporary:
            try:
                found = await self._file.write(self._add_group, group)
            except asyncio.CancelledError:
                await uninterrupted(self._abandon(group))
                raise
            self._temporary.add(found.id)
        else:
            found = await self._file.read(topology.get_group, self._namespace, group)
            with suppress(Busy):  # The next sweep will.
                await self._report_losses({found.id: group})
        self._joined[key := object()] = (found.id, group)

        def leave() -> None:
            self._temporary.discard(found.id)
            self._joined.pop(key, None)

        return SqliteReceiver(self._file, self._clock, self._poller, group, found, window, leave)

    async def _abandon(self, group: GroupSpec) -> None:
        """Delete a temporary group that may have been added. Failing that, it expires."""
        with suppress(UnibusError, TimeoutError):
            async with asyncio.timeout(1):
                await self.delete_group(group.topic.name, group.name)

    async def browse(self, side_queue: SideQueue) -> Browser:
        return await self._file.read(SqliteBrowser, self._file, self._namespace, side_queue)

    async def stats(self, group: GroupSpec) -> Stats:
        return await self._read(group, lambda db, found: queue.stats(db, found, self._clock.now()))

    async def keys_aside(self, group: GroupSpec) -> Sequence[KeyAside]:
        return await self._read(group, notes.listed)
