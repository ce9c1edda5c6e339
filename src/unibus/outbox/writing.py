"""Putting a message into the caller's transaction, without ever needing an `await`."""

import functools
import itertools
import operator
import os
import re
import sys
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy import event, orm
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session

from unibus._api.topic import Topic, encryption_record, spec_of
from unibus._codec import wire
from unibus._codec.cipher import keyring
from unibus._engine.engine import Engine
from unibus._engine.publish.encryption import conform
from unibus._engine.publish.envelopes import check_publishable
from unibus.driver import Envelope, Execute, TopicSpec, Transactional, partition_for
from unibus.errors import ConfigError, TopicMismatch
from unibus.outbox.database import Database, begin_writing
from unibus.outbox.tables import CHANNEL

_TO_NOTIFY = "unibus.outbox.notify"


def is_own_database(engine: Engine, database: sa.URL) -> bool:
    url = engine.backend.config.url
    if len(engine.settings.urls) > 1:
        return False
    if database.get_backend_name() == "sqlite":
        paths = database.database or "", os.path.expanduser(url.path[1:])
        return url.scheme == "sqlite" and len(set(map(os.path.realpath, paths))) == 1
    return (
        url.scheme in ("postgresql", "postgres")
        and url.addresses(5432) == [(database.host or "localhost", database.port or 5432)]
        and url.query.get("host") == database.query.get("host")
        and (url.path[1:] or url.username) == (database.database or database.username)
    )


@dataclass(frozen=True)
class Direct:
    """A message that may need no relay, since the application's database is the bus's own."""

    engine: Engine
    transport: Transactional
    topic: Topic[Any] | str
    envelope: Envelope
    row: dict[str, Any]

    def publish(self, execute: Execute, outbox: str, seq: int = 2**63 - 1) -> list[str] | None:
        """Returns the statements for after the commit, or None if it is left to the relay."""
        topic, envelope, settings = self.topic, self.envelope, self.engine.settings
        declare, named = self.transport.declare_within, isinstance(topic, str)
        wanted = TopicSpec(topic, keeps_early=True) if isinstance(topic, str) else spec_of(topic)
        if self._needs_open_bus() or not (found := declare(execute, wanted, settings.provision)):
            return None
        if not (named or wanted.fits(found)):
            raise TopicMismatch(
                f'Topic "{wanted.name}" has {wanted.shape()} here, but {found.shape()} on the bus.'
            )
        check_publishable(found, envelope, self.engine.backend)
        if found.ordered and envelope.key is not None:
            envelope.partition = partition_for(envelope.key, found.partitions)
            # It must not overtake a row of its key that waits for the relay.
            earlier = f"SELECT 1 FROM {outbox} WHERE namespace = ? AND lane = ? AND seq < ? LIMIT 1"
            if execute(earlier, (settings.namespace, self.row["lane"], seq)).fetchone():
                return None
        stated = bool(getattr(topic, "encrypted", False))
        record = spec_of(encryption_record(found.name))
        encrypted = bool(declare(execute, record, stated and settings.provision)) or stated
        conform(keyring(settings.encryption_keys), found.name, envelope, encrypted)
        return self.transport.send_within(execute, found, envelope)

    def _needs_open_bus(self) -> bool:
        """Only that declares groups, or reaches the store of slots or the blob store."""
        settings, size = self.engine.settings, len(self.envelope.body)
        limit = self.engine.backend.adapter.capabilities.max_message_bytes - wire.METADATA_ROOM
        limit -= len(self.row["headers"])
        if settings.blob_store and settings.blob_threshold is not None:
            limit = min(limit, settings.blob_threshold)
        groups = getattr(self.topic, "groups", None)
        return size > limit or wire.SLOT in self.envelope.headers or bool(groups)


def write(
    target: Any, database: Database, values: dict[str, Any], *, notify: bool, direct: Direct | None
) -> None:
    table = database.tables.outbox
    if isinstance(target, orm.scoped_session | async_scoped_session):
        target = target()
    if isinstance(target, orm.Session | AsyncSession):
        # As a pending object, the row shares the fate of the caller's own, savepoints included.
        _bind(target.sync_session if isinstance(target, AsyncSession) else target, database)
        if sa.inspect(_mapped(table), raiseerr=False) is None:  # After `clear_mappers()`.
            _mapped.cache_clear()
        target.add(_mapped(table)(direct=direct, **values))
        if notify:
            target.info.setdefault(_TO_NOTIFY, set()).add(values["namespace"])
    elif isinstance(target, sa.Connection):
        if direct and _publish(target, direct, table):
            return
        target.execute(table.insert(), values)
        if notify:
            _notify(target, values["namespace"])
    elif isinstance(target, AsyncConnection):
        raise ConfigError(
            "outbox.add cannot write to an AsyncConnection. Pass AsyncSession(connection), and "
            "commit that session before the connection."
        )
    elif "django.db" in sys.modules and hasattr(target, "in_atomic_block"):
        _write_in_django(target, table, values, notify=notify, direct=direct)
    else:
        raise ConfigError(
            "outbox.add takes a Session, an AsyncSession, a Connection or django.db.connection "
            f"first, not a {type(target).__name__}."
        )


def _bind(session: orm.Session, database: Database) -> None:
    """Of a session's several databases, have the row go to the one that the relay reads."""
    table, url = database.tables.outbox, database.engine.url
    binds = getattr(session, "binds", {})  # SQLAlchemy 2.0 does not show them.
    if not binds or table in binds or type(session).get_bind is not orm.Session.get_bind:
        return
    found = set(filter(None, [session.bind, *binds.values()]))
    if len(found) > 1:
        place = operator.attrgetter("host", "port", "database")
        found = {bind for bind in found if place(bind.engine.url) == place(url)}
    if session.bind in found:
        return
    if len(found) != 1:
        raise ConfigError(
            "outbox.add cannot tell which of the session's binds is the outbox's database. Pass "
            'session.connection(bind_arguments={"mapper": MODEL}) in its place.'
        )
    session.bind_table(table, found.pop())


@functools.cache
def _mapped(table: sa.Table) -> type:
    mapped = type("OutboxRow", (), {"direct": None})
    orm.registry().map_imperatively(mapped, table)
    event.listen(mapped, "after_insert", _after_insert)
    return mapped


def _publish(connection: sa.Connection, direct: Direct, table: sa.Table, *seq: int) -> bool:
    def execute(statement: str, values: Any) -> Any:
        if (style := connection.dialect.paramstyle) == "numeric_dollar":
            numbers = itertools.count(1)
            statement = re.sub(r"\?", lambda _: f"${next(numbers)}", statement)
        elif style != "qmark":
            statement = statement.replace("%", "%%").replace("?", "%s")
        # psycopg2 undoes the doubling only if it has values.
        statement = statement if values else statement.replace("%%", "%")
        return connection.exec_driver_sql(statement, values, {"no_parameters": not values})

    if connection.dialect.name == "sqlite":
        begin_writing(connection)
    name = connection.dialect.identifier_preparer.format_table(table)
    if (afterwards := direct.publish(execute, name, *seq)) is not None:
        connection.info.setdefault(_TO_NOTIFY, set()).update(afterwards)
    return afterwards is not None


def _after_insert(mapper: Any, connection: sa.Connection, row: Any) -> None:
    """Notify once for each flush, however many rows it has."""
    table = mapper.local_table
    if row.direct and _publish(connection, row.direct, table, row.seq):
        connection.execute(table.delete().where(table.c.seq == row.seq))
        return
    session = orm.object_session(row)
    assert session is not None
    for namespace in session.info.pop(_TO_NOTIFY, ()):
        _notify(connection, namespace)


def _notify(connection: sa.Connection, namespace: str) -> None:
    if connection.dialect.name == "postgresql":
        connection.info.setdefault(_TO_NOTIFY, set()).add(f"NOTIFY {CHANNEL}, '{namespace}'")


@event.listens_for(sa.Pool, "checkin")
def _after_transaction(connection: Any, record: Any) -> None:
    # Not sooner: a commit that notifies holds a lock of the whole cluster until it is on disk.
    if (statements := record.info.pop(_TO_NOTIFY, ())) and connection is not None:
        try:
            for statement in statements:
                connection.cursor().execute(statement)
            connection.commit()
        except Exception as error:
            record.invalidate(error)  # The caller's work is committed, and polling finds it.


def _write_in_django(
    connection: Any, table: sa.Table, values: dict[str, Any], *, notify: bool, direct: Direct | None
) -> None:
    if connection.get_autocommit():
        raise ConfigError(
            "Call outbox.add inside transaction.atomic(). Outside it, the message would be "
            "committed apart from the writes that it belongs to."
        )
    quote = connection.ops.quote_name
    name = ".".join(quote(part) for part in (table.schema, table.name) if part)
    columns, marks = ", ".join(map(quote, values)), ", ".join(["%s"] * len(values))
    is_postgres = connection.vendor == "postgresql"
    with connection.cursor() as cursor:

        def execute(statement: str, parameters: Any) -> Any:
            if not is_postgres:
                return connection.connection.execute(statement, parameters)
            cursor.execute(statement.replace("?", "%s"), parameters or None)
            return cursor

        if direct and not is_postgres:
            # Take the write lock, which a transaction that has read can no longer wait for.
            cursor.execute(f"DELETE FROM {name} WHERE 0")
        if (afterwards := direct.publish(execute, name) if direct else None) is None:
            cursor.execute(f"INSERT INTO {name} ({columns}) VALUES ({marks})", [*values.values()])
            afterwards = [f"NOTIFY {CHANNEL}, '{values['namespace']}'"] * (notify and is_postgres)
    for statement in afterwards if connection.in_atomic_block else ():
        connection.on_commit(lambda s=statement: connection.cursor().execute(s), robust=True)
