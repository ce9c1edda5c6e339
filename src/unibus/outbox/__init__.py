"""The transactional outbox and inbox, in the application's own database. See docs/outbox.md."""

import importlib.util

from unibus.errors import ConfigError

if importlib.util.find_spec("sqlalchemy") is None:
    raise ConfigError('The outbox needs SQLAlchemy. Install the extra "unibus[sqlalchemy]".')

from unibus.outbox.database import DatabaseError
from unibus.outbox.inbox import Inbox
from unibus.outbox.outbox import MessageId, Outbox
from unibus.outbox.store import FailedRow, OutboxStats
from unibus.outbox.tables import add_tables

__all__ = [
    "DatabaseError",
    "FailedRow",
    "Inbox",
    "MessageId",
    "Outbox",
    "OutboxStats",
    "add_tables",
]
