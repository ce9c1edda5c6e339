"""Putting a row into the caller's transaction, without ever needing an `await`."""

import functools
import itertools
import operator
import re
import sys
from typing import Any

import sqlalchemy as sa
from sqlalchemy import event, orm
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session

from unibus.errors import ConfigError
from unibus.outbox.database import Database, begin_writing
from unibus.outbox.direct import Direct
from unibus.outbox.tables import CHANNEL

_TO_NOTIFY = "unibus.outbox.notify"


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
        row = _mapped(table)()
        for column, value in values.items():
            setattr(row, column, value)
        row.direct = direct
        target.add(row)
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
        from unibus.outbox.django import write_row

        write_row(target, table, values, notify=notify, direct=direct)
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
    mapped = type("OutboxRow", (), {})
    orm.registry().map_imperatively(mapped, table)
    event.listen(mapped, "after_insert", _after_insert)
    return mapped


def _publish(connection: sa.Connection, direct: Direct, table: sa.Table, *seq: int) -> bool:
    def execute(statement: str, values: Any) -> Any:
        if (style := connection.dialect.paramstyle) != "qmark":
            numbers, numbered = itertools.count(1), style == "numeric_dollar"
            statement = statement if numbered else statement.replace("%", "%%")
            statement = re.sub(
                r"\?", lambda _: f"${next(numbers)}" if numbered else "%s", statement
            )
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
