"""Putting a row into the caller's transaction, without ever needing an `await`."""

from __future__ import annotations

import functools
import sys
from typing import Any

import sqlalchemy as sa
from sqlalchemy import event, orm
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session

from unibus.errors import ConfigError
from unibus.outbox.tables import CHANNEL

_TO_NOTIFY = "unibus.outbox.notify"


def write(target: Any, table: sa.Table, values: dict[str, Any], *, notify: bool) -> None:
    if isinstance(target, orm.scoped_session | async_scoped_session):
        target = target()
    if isinstance(target, orm.Session | AsyncSession):
        # As a pending object, the row shares the fate of the caller's own, savepoints included.
        row = _mapped(table)()
        for column, value in values.items():
            setattr(row, column, value)
        target.add(row)
        if notify:
            target.info.setdefault(_TO_NOTIFY, set()).add(values["namespace"])
    elif isinstance(target, sa.Connection):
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

        write_row(target, table, values, notify=notify)
    else:
        raise ConfigError(
            "outbox.add takes a Session, an AsyncSession, a Connection or django.db.connection "
            f"first, not a {type(target).__name__}."
        )


@functools.cache
def _mapped(table: sa.Table) -> type:
    mapped = type("OutboxRow", (), {})
    orm.registry().map_imperatively(mapped, table)
    event.listen(mapped, "after_insert", _after_insert)
    return mapped


def _after_insert(mapper: object, connection: sa.Connection, row: object) -> None:
    """Notify once for each flush, however many rows it has."""
    session = orm.object_session(row)
    assert session is not None
    for namespace in session.info.pop(_TO_NOTIFY, ()):
        _notify(connection, namespace)


def _notify(connection: sa.Connection, namespace: str) -> None:
    # PostgreSQL delivers this at the commit, and not at all after a rollback.
    if connection.dialect.name == "postgresql":
        connection.execute(sa.select(sa.func.pg_notify(CHANNEL, namespace)))
