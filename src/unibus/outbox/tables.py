"""The tables, format 1. They are stored data: docs/outbox.md specifies them."""

from __future__ import annotations

import functools
from typing import NamedTuple

import sqlalchemy as sa

FORMAT = 1

# The states of a row. The relay's queries rely on this order.
READY, FAILING, SET_ASIDE, HELD = range(4)

CHANNEL = "unibus_outbox"
"""On PostgreSQL, a writer notifies this channel, with its namespace as the payload."""


class Tables(NamedTuple):
    outbox: sa.Table
    relays: sa.Table
    inbox: sa.Table


def add_tables(metadata: sa.MetaData) -> None:
    """Add the outbox's and the inbox's tables to an application's metadata, for Alembic."""
    if not any(table.name == "unibus_outbox" for table in metadata.tables.values()):
        _define(metadata)


@functools.cache
def tables_in(schema: str | None) -> Tables:
    return _define(sa.MetaData(schema=schema))


def _define(metadata: sa.MetaData) -> Tables:
    stuck = sa.text("state > 0")
    outbox = sa.Table(
        "unibus_outbox",
        metadata,
        sa.Column("seq", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("format", sa.SmallInteger, nullable=False),
        sa.Column("namespace", sa.Text, nullable=False),
        sa.Column("topic", sa.Text, nullable=False),
        sa.Column("definition", sa.Text),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("lane", sa.Text),
        sa.Column("headers", sa.Text, nullable=False),
        sa.Column("body", sa.LargeBinary, nullable=False),
        sa.Column("added_at", sa.Double, nullable=False),
        sa.Column("state", sa.SmallInteger, nullable=False),
        sa.Column("due_at", sa.Double, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("error", sa.Text),
        sa.Index("unibus_outbox_next", "namespace", "state", "due_at", "seq"),
        sa.Index(
            "unibus_outbox_stuck",
            *("lane", "state", "seq"),
            postgresql_where=stuck,
            sqlite_where=stuck,
        ),
        # If SQLite reused a number, a relay that was frozen could delete somebody else's row.
        sqlite_autoincrement=True,
    )
    relays = sa.Table(
        "unibus_outbox_relays",
        metadata,
        sa.Column("namespace", sa.Text, primary_key=True),
        sa.Column("owner", sa.Text, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
    )
    inbox = sa.Table(
        "unibus_inbox",
        metadata,
        sa.Column("entry", sa.Text, primary_key=True),
        sa.Column("format", sa.SmallInteger, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
        sa.Index("unibus_inbox_expiry", "expires_at"),
    )
    return Tables(outbox, relays, inbox)
