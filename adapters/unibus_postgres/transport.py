"""The port, as calls of the functions in schema.sql."""

import asyncio
import hashlib
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from psycopg import sql

from unibus.driver import Busy, Config, NotFound, SideQueue, Stats, TopicSpec, UnibusError, topic_of
from unibus.driver.headers import due_time, encode_headers
from unibus.driver.model import EARLY_LOSS, Destination, Envelope, GroupSpec, KeyAside, Resource
from unibus.driver.tables import PagedBrowser, TableTransport
from unibus.driver.tasks import uninterrupted
from unibus.driver.transport import Browser, Execute, SharedState
from unibus_postgres.database import Database, array
from unibus_postgres.receiver import PostgresReceiver, Wakeups
from unibus_postgres.settings import PostgresOptions

OLD_SNAPSHOT = 60.0
"""Seconds after which a transaction that holds back vacuum is worth naming."""

_SEND = "SELECT unibus_send(%s, %s, %s, %s, %s, %s, string_to_array(%s, chr(10)), %b)"
_NAMED = "namespace = %s AND name = %s"
_TOPIC = f"SELECT name, ordered, partitions, retention, durable FROM unibus_topics WHERE {_NAMED}"
_EARLY = f"""SELECT (SELECT count(*) FROM unibus_messages WHERE topic = t.id)
    FROM unibus_topics t WHERE {_NAMED} AND early IS NOT NULL"""
_SEND_WITHIN = """SELECT unibus_send(
    ?, ?, NULL, ?::text::float8[], ?::text::integer[], ?::text::text[],
    string_to_array(?, chr(10)), ?::bytea[])"""
# Tables that another role had made would be closed to the bus's own.
_ACCESS = """
    SELECT count(*) > 0, coalesce(bool_and(has_schema_privilege(n.oid, 'USAGE')
        AND has_table_privilege(c.oid, 'INSERT')), current_user = coalesce(?::text, current_user))
    FROM pg_namespace n JOIN pg_class c ON relnamespace = n.oid
    WHERE nspname = ? AND relname = 'unibus_messages'
"""
# It raises for a missing group only if it is read, which a search of an empty table would not do.
_GROUP = "WITH g AS MATERIALIZED (SELECT unibus_group(%s, %s, %s) AS id) "
_UNTIDY = """
    SELECT id FROM unibus_topics t, date_part('epoch', now()) now
    WHERE expires <= now OR namespace = %s AND (
        (SELECT min(id) FROM unibus_finished WHERE topic = t.id) IS NOT NULL
        OR (SELECT min(message) FROM unibus_incoming WHERE topic = t.id) IS NOT NULL
        OR (SELECT min(due) FROM unibus_messages WHERE topic = t.id) <= now - retention
        OR (SELECT max(position) - min(position) FROM unibus_history WHERE topic = t.id) >= history
        OR EXISTS (SELECT FROM unibus_groups g WHERE topic = t.id AND (expires <= now OR
            (SELECT min(expires) FROM unibus_side_queues WHERE grp = g.id) <= now)))
"""
_INCOMING = """unibus_incoming i JOIN unibus_messages m ON unibus_is(m.id, i.message)
    WHERE i.topic = (SELECT topic FROM unibus_groups WHERE id = (TABLE g))"""
_STATS = f"""{_GROUP}, clock (now) AS MATERIALIZED (SELECT unibus_now()),
    aside AS (SELECT key FROM unibus_entries WHERE grp = (TABLE g) AND note IS NOT NULL
        AND token IS NULL AND due > (TABLE clock))
    SELECT count(*) FILTER (WHERE (due IS NULL OR due <= now) AND held IS NOT TRUE),
        count(*) FILTER (WHERE due > now AND token IS NOT NULL),
        count(*) FILTER (WHERE due > now AND token IS NULL OR held),
        (SELECT count(*) FROM unibus_side_queues WHERE grp = (TABLE g) AND kind = 'dead'),
        greatest(0, max(now - since) FILTER (WHERE due IS NOT NULL AND held IS NOT TRUE)),
        (SELECT count(*) FROM aside)
    FROM clock, (SELECT *, key IN (TABLE aside) AS held FROM (
        SELECT since, due, token, key FROM unibus_entries WHERE grp = (TABLE g)
        UNION ALL SELECT due, CASE WHEN key IS NULL THEN due ELSE 0 END, NULL, key
        FROM {_INCOMING}) owed) marked WHERE (TABLE g) > 0
"""
_KEYS_ASIDE = f"""{_GROUP} SELECT key, max(note), count(*) FROM (
        SELECT key, note FROM unibus_entries WHERE grp = (TABLE g)
        UNION ALL SELECT key, NULL FROM {_INCOMING}) owed
    WHERE (TABLE g) > 0 GROUP BY key HAVING count(note) > 0
"""
_AMEND = f"""{_GROUP} UPDATE unibus_entries SET note = %s, token = NULL, due = later, since = later
    FROM (SELECT unibus_now() + %s) time (later) WHERE grp = (TABLE g) AND key IN (%s, %s)
    AND note = %s AND (token IS NULL OR due <= unibus_now()) AND (TABLE g) > 0
    RETURNING (SELECT topic FROM unibus_groups WHERE id = grp)
"""
# Only a privileged role sees when another's transaction began, so its age in writes counts too.
_HOLDERS = """
    SELECT format('The session with pid %%s (user %%s, application "%%s")',
        pid, usename, application_name)
    FROM pg_stat_activity WHERE pid <> pg_backend_pid() AND usename IS NOT NULL
    AND (datname IS NULL OR datname = current_database())
    AND coalesce(backend_xmin, backend_xid) IS NOT NULL
    AND (date_part('epoch', now() - xact_start) > %s
        OR greatest(age(backend_xmin), age(backend_xid)) > 10000)
    UNION ALL SELECT format('The replication slot "%%s"', slot_name) FROM pg_replication_slots
    WHERE age(xmin) > 10000
"""


class PostgresTransport(TableTransport):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self._database = Database(config)
        self._namespace = config.namespace
        self._history = config.options_as(PostgresOptions).history_bytes
        self._wakeups = Wakeups(self._database, self.joined)
        self.shared_state = PostgresState(self._database, config.namespace)

    async def open(self) -> None:
        await self._database.open()
        self.start(self._wakeups.keep_announcing, self._wakeups.keep_listening, self._keep_sweeping)

    async def close(self) -> None:
        await self.stop(uninterrupted(self._database.close()))

    async def check(self) -> None:
        await self._database.rows("SELECT 1")

    async def _keep_sweeping(self) -> None:
        pause = self.sweep_interval
        while True:
            await asyncio.sleep(pause)
            try:
                began = time.monotonic()
                topics = await self._database.rows(_UNTIDY, self._namespace)
                # Under a held snapshot the search grows slow, and sweeping frees nothing.
                pause = min(max(self.sweep_interval, 50 * (time.monotonic() - began)), 30)
                for (topic,) in topics:
                    await self._sweep(topic)
                self.config.notices.clear(None, "sweep")
            except (NotFound, Busy):
                pass
            except UnibusError as error:
                self.config.notices.warn(None, "sweep", f"Cannot delete old messages: {error}")

    async def _sweep(self, topic: int) -> None:
        while await self._database.value("SELECT unibus_sweep(%s)", topic):
            pass

    async def tend(self, groups: dict[int, GroupSpec]) -> None:
        rows = await self._database.rows(
            "UPDATE unibus_groups g SET lost = 0, expires = g.expires * 0 + unibus_now() + %s"
            " FROM (SELECT id, lost FROM unibus_groups WHERE id = ANY (%s) AND name IS NOT NULL"
            "  AND (lost > 0 OR expires < unibus_now() + %s) FOR NO KEY UPDATE SKIP LOCKED) was"
            " WHERE g.id = was.id RETURNING g.id, was.lost",
            *(self.temporary_life, array(groups), self.temporary_life * 0.75),
        )
        for id, count in rows:
            self.report_expired(groups[id], count)

    async def describe(self, topic: str) -> TopicSpec | None:
        rows = await self._database.found(_TOPIC, self._namespace, topic)
        return TopicSpec(*rows[0]) if rows else None

    def _names(self, group: GroupSpec) -> tuple[str, str, str]:
        return self._namespace, group.topic.name, group.name

    def _declaration(self, target: TopicSpec | GroupSpec, *others: GroupSpec) -> tuple[Any, ...]:
        """A statement and its values."""
        if isinstance(target, TopicSpec):
            statement = "SELECT unibus_declare_topic(%s, %s, %s, %s, %s, %s, %s, %s)"
            shape = target.ordered, target.partitions, target.retention, target.durable
            kept = self._history, target.keeps_early
            return statement, self._namespace, target.name, *shape, *kept
        names = [group.name for group in (target, *others)]
        starts = array("NULL" if g.start is None else g.start for g in (target, *others))
        life = self.temporary_life if target.temporary else None
        statement = "SELECT unibus_declare_groups(%s, %s, %s, %s, %s)"
        return statement, self._namespace, target.topic.name, names, starts, life

    async def declare_topic(self, topic: TopicSpec) -> TopicSpec:
        await self._database.create_tables()
        await self._database.rows(*self._declaration(topic))
        if (found := await self.describe(topic.name)) is None:
            raise Busy(f'The topic "{topic.name}" was deleted while it was being declared.')
        return found

    async def declare_group(self, group: GroupSpec) -> None:
        await self._database.rows(*self._declaration(group))

    async def update_topic(self, topic: TopicSpec) -> None:
        await self._database.rows(
            f"UPDATE unibus_topics SET retention = %s, partitions = %s WHERE {_NAMED}",
            *(topic.retention, topic.partitions, self._namespace, topic.name),
        )

    async def count_early(self, topic: TopicSpec) -> int | None:
        rows = await self._database.found(_EARLY, self._namespace, topic.name)
        return rows[0][0] if rows else None

    async def hand_over(self, topic: TopicSpec, groups: Sequence[GroupSpec]) -> None:
        lost = await self._database.value(*self._declaration(*groups))
        for group in groups if lost else ():
            self.config.notices.lost(group, lost, EARLY_LOSS)

    def plan(self, target: TopicSpec | GroupSpec) -> Sequence[Resource]:
        statement, *values = self._declaration(target)
        row = {"statements": [self._database.qualify(statement) % tuple(map(sql.quote, values))]}
        if isinstance(target, GroupSpec):
            name = "unibus_groups: " + "/".join(self._names(target))
            return [Resource("row", name, "the group, its retries and its dead letters", row)]
        tables = {"statements": [self._database.script()]}
        return [
            Resource("schema", self._database.schema, "the tables, which all topics share", tables),
            Resource("row", f"unibus_topics: {self._namespace}/{target.name}", "the topic", row),
        ]

    async def rewind(self, group: GroupSpec, since: float) -> None:
        rewind = "SELECT unibus_rewind(%s, %s, %s, %s)"
        await self._database.rows(rewind, *self._names(group), since)
        self._wakeups.wake()

    async def delete_group(self, topic: str, group: str | None) -> None:
        with suppress(NotFound):
            retire = "SELECT unibus_retire(%s, %s, %s)"
            id = await self._database.value(retire, self._namespace, topic, group)
            self._wakeups.announce(id)
            await self._sweep(id)  # If this is cut short, any process's sweep finishes it.

    async def delete_topic(self, topic: str) -> None:
        await self.delete_group(topic, None)

    async def send(self, destination: Destination, batch: Sequence[Envelope]) -> Sequence[None]:
        if isinstance(destination, SideQueue):
            await self._database.rows(
                f"{_GROUP} INSERT INTO unibus_side_queues (grp, kind, expires, headers, body)"
                " SELECT id, %s, unibus_now() + %s, u.* FROM g, unnest(%b::text[], %b::bytea[]) u",
                *self._names(destination.group),
                *(destination.kind, destination.group.dead_retention),
                *([encode_headers(e.headers) for e in batch], [e.body for e in batch]),
            )
            return [None] * len(batch)
        topic = topic_of(destination)
        group = destination.name if isinstance(destination, GroupSpec) else None
        hurry = "" if group or topic.durable else ", set_config('synchronous_commit', 'off', true)"
        for to in {envelope.to for envelope in batch}:
            columns = _columns([e for e in batch if e.to == to], self.config.clock.now())
            with suppress(NotFound) if to else nullcontext():
                names = self._namespace, topic.name, to or group
                id = await self._database.value(_SEND + hurry, *names, *columns)
                self._wakeups.announce(to or id)
        return [None] * len(batch)

    def declare_within(self, execute: Execute, topic: TopicSpec, create: bool) -> TopicSpec | None:
        # An error would abort the application's transaction, so ask first.
        names = self.config.url.username, self._database.schema
        exists, allowed = execute(_ACCESS, names).fetchone()
        if not (allowed and (exists or create)):
            return None
        if not exists:
            execute(self._database.script(), ())
        describe = self._database.qualify(_TOPIC).replace("%s", "?")
        row = execute(describe, (self._namespace, topic.name)).fetchone()
        if row is None and create:
            execute(self.plan(topic)[-1].settings["statements"][0], ())
            row = execute(describe, (self._namespace, topic.name)).fetchone()
        return None if row is None else TopicSpec(*row)

    def send_within(self, execute: Execute, topic: TopicSpec, envelope: Envelope) -> list[str]:
        columns = _columns([envelope], self.config.clock.now())
        values = self._namespace, topic.name, *columns
        (id,) = execute(self._database.qualify(_SEND_WITHIN), values).fetchone()
        return [f"NOTIFY \"{self._wakeups.channel}\", '{id}'"]

    async def join(self, group: GroupSpec, window: int) -> PostgresReceiver:
        (ids,) = await self._database.rows(
            "SELECT unibus_group(namespace, name, %s), id FROM unibus_topic(%s, %s)",
            *(group.name, self._namespace, group.topic.name),
        )
        return PostgresReceiver(self, self._wakeups, group, window, ids)

    async def browse(self, side_queue: SideQueue) -> Browser:
        ((id, last),) = await self._database.rows(
            f"{_GROUP} SELECT id, (SELECT coalesce(max(id), 0) FROM unibus_side_queues"
            " WHERE grp = g.id AND kind = %s) FROM g",
            *(*self._names(side_queue.group), side_queue.kind),
        )
        rows, own = self._database.rows, "FROM unibus_side_queues WHERE grp = %s AND kind = %s"
        page = f"SELECT id, headers, body {own} AND id <= %s AND id > %s ORDER BY id LIMIT %s"
        return PagedBrowser(
            "side",
            partial(rows, page, id, side_queue.kind, last),
            lambda ids: rows(f"DELETE {own} AND id = ANY (%s)", id, side_queue.kind, array(ids)),
        )

    async def stats(self, group: GroupSpec) -> Stats:
        ((*counts, aside),) = await self._database.rows(_STATS, *self._names(group))
        return Stats(*counts, keys_aside=aside)

    async def keys_aside(self, group: GroupSpec) -> Sequence[KeyAside]:
        rows = await self._database.rows(_KEYS_ASIDE, *self._names(group))
        return [KeyAside(*row) for row in rows]

    async def amend(self, group: GroupSpec, old: KeyAside, note: str, until: float) -> bool:
        keys = _stored(old.key), old.key if old.key.isalnum() else ""  # Itself, or as listed.
        values = note, max(0.0, until - self.config.clock.now()), *keys, old.note
        changed = await self._database.rows(_AMEND, *self._names(group), *values)
        for (topic,) in changed:
            self._wakeups.announce(topic)
        return bool(changed)

    async def advise(self, target: TopicSpec | GroupSpec) -> Sequence[str]:
        return [
            f"{holder} holds an old snapshot. Until it lets go, vacuum cannot free the space of "
            "finished messages, and the tables grow."
            for (holder,) in await self._database.rows(_HOLDERS, OLD_SNAPSHOT)
            if isinstance(target, TopicSpec)
        ]


def _columns(batch: Sequence[Envelope], now: float) -> tuple[object, ...]:
    """Delays, lanes, keys, headers and bodies. A delay is a length, since clocks differ."""
    return (
        array(max(0, (e.not_before or due_time(e.headers, now)) - now) for e in batch),
        array(e.priority if e.partition is None else e.partition for e in batch),
        array("NULL" if e.partition is None or e.key is None else _stored(e.key) for e in batch),
        "\n".join([encode_headers(e.headers) for e in batch]),
        [e.body for e in batch],
    )


def _stored(key: str) -> str:
    # A key can be too long for an index, and hold what `text` cannot.
    return hashlib.blake2b(key.encode(errors="surrogatepass"), digest_size=12).hexdigest()


_WRITE_STATE = """
    WITH changes AS (SELECT * FROM unnest(%s::text[], %s::text[]) c (key, value)), removed AS (
        DELETE FROM unibus_state s USING changes c
        WHERE namespace = %s AND s.key = c.key AND c.value IS NULL)
    INSERT INTO unibus_state SELECT %s, key, value FROM changes WHERE value IS NOT NULL
    ORDER BY key ON CONFLICT (namespace, key) DO UPDATE SET value = excluded.value"""


@dataclass
class PostgresState(SharedState):
    _database: Database
    _namespace: str

    def plan(self) -> Sequence[Resource]:
        return []

    async def declare(self) -> None:
        await self._database.create_tables()

    async def delete(self) -> None:
        heartbeats = "DELETE FROM unibus_state WHERE namespace = %s AND starts_with(key, %s)"
        await self._database.found(heartbeats, self._namespace, self.HEARTBEAT)

    async def exchange(self, changes: Mapping[str, str | None]) -> Mapping[str, str]:
        namespace, rows = self._namespace, self._database.rows
        if changes:
            await rows(_WRITE_STATE, list(changes), list(changes.values()), namespace, namespace)
        found = await rows("SELECT key, value FROM unibus_state WHERE namespace = %s", namespace)
        return dict(found)

    async def topics(self) -> Mapping[str, Sequence[str]]:
        query = (
            "SELECT name, ARRAY(SELECT name FROM unibus_groups"
            " WHERE topic = t.id AND expires IS NULL AND name IS NOT NULL)"
            " FROM unibus_topics t WHERE namespace = %s AND name IS NOT NULL"
        )
        return dict(await self._database.found(query, self._namespace))
