"""The transactional outbox and inbox, in the application's own database. See docs/outbox.md."""

import importlib.util

from unibus.errors import ConfigError

if importlib.util.find_spec("sqlalchemy") is None:
    raise ConfigError('The outbox needs SQLAlchemy. Install the extra "unibus[sqlalchemy]".')

from unibus.outbox.database import DatabaseError as DatabaseError
from unibus.outbox.inbox import Inbox as Inbox
from unibus.outbox.outbox import MessageId as MessageId
from unibus.outbox.outbox import Outbox as Outbox
from unibus.outbox.store import FailedRow as FailedRow
from unibus.outbox.store import OutboxStats as OutboxStats
from unibus.outbox.tables import add_tables as add_tables
