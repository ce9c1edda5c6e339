"""The tables, and a message as a row of the outbox."""

import functools
import json
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from unibus import InvalidMessage, Topic
from unibus._codec import wire
from unibus._util.text import describe_error, printable
from unibus.driver import Envelope, digest
from unibus.driver.headers import encode_headers, from_json

FORMAT = 1
WITH_SLOT = 2
"""The format of a row that has a slot, which an older relay would send without recording it."""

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
    only_stuck: dict[str, Any] = {"postgresql_where": stuck, "sqlite_where": stuck}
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
        sa.Index("unibus_outbox_stuck", "lane", "state", "seq", **only_stuck),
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


def to_row(namespace: str, reference: Topic[Any] | str, envelope: Envelope) -> dict[str, Any]:
    """The values to insert."""
    name, definition = reference, None
    if isinstance(reference, Topic):
        name = reference.name
        fields = {n: getattr(reference, n) for n in ("ordered", "partitions", "retention")}
        if reference.encrypted is not None:
            fields["encrypted"] = reference.encrypted
        if reference.groups is not None:
            fields["groups"] = reference.groups
        definition = json.dumps(fields, separators=(",", ":"))
    key = envelope.key
    return {
        "format": WITH_SLOT if wire.SLOT in envelope.headers else FORMAT,
        "namespace": namespace,
        "topic": name,
        "definition": definition,
        # An id or a key can hold a NUL, which PostgreSQL's text cannot. The headers have both.
        "id": printable(envelope.headers[wire.ID]),
        "lane": None if key is None else digest(namespace, str(name), key, length=32),
        "headers": encode_headers(envelope.headers),
        "body": envelope.body,
        "added_at": time.time(),
        "state": READY,
        "due_at": 0.0,
        "attempts": 0,
    }


@dataclass(frozen=True, slots=True)
class Row:
    """What the relay reads. The fields are named after the columns."""

    seq: int
    format: int
    topic: str
    definition: str | None
    id: str
    lane: str | None
    headers: str
    body: bytes
    attempts: int

    def wire_headers(self) -> dict[str, str]:
        if self.format not in (FORMAT, WITH_SLOT):
            raise InvalidMessage(
                f"The row has format {self.format}, which this relay does not know. Upgrade it."
            )
        headers = from_json(self.headers)
        if headers is None or wire.ID not in headers:
            raise InvalidMessage("The row's headers are damaged.")
        if wire.SLOT in headers:
            headers[wire.OUTBOX_ROW] = str(self.seq)
        return headers

    def reference(self) -> Topic[Any] | str:
        """The topic as the writer defined it, or its name if the writer had only that."""
        try:
            topic: Topic[Any] = Topic(self.topic, **json.loads(self.definition or "{}"))
        except (ValueError, TypeError) as error:
            raise InvalidMessage(f"The row's topic is damaged: {describe_error(error)}") from None
        return self.topic if self.definition is None else topic
