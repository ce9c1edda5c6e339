"""The port: everything that an adapter implements or may import.

Policy lives in the core. An adapter moves bytes: it never calls a handler, counts an attempt,
decides a retry, reconnects by itself or decides when a publish has taken too long.
"""

from typing import TYPE_CHECKING

from unibus.driver import forks  # noqa: F401
from unibus.driver.adapter import Adapter as Adapter
from unibus.driver.adapter import Capabilities as Capabilities
from unibus.driver.adapter import Hints as Hints
from unibus.driver.adapter import Service as Service
from unibus.driver.config import Clock as Clock
from unibus.driver.config import Config as Config
from unibus.driver.config import Notices as Notices
from unibus.driver.config import Options as Options
from unibus.driver.config import TlsOptions as TlsOptions
from unibus.driver.config import Url as Url
from unibus.driver.config import filter_client_logs as filter_client_logs
from unibus.driver.config import first_reachable as first_reachable
from unibus.driver.config import host_port as host_port
from unibus.driver.config import tls_failure as tls_failure
from unibus.driver.defaults import BufferedReceiver as BufferedReceiver
from unibus.driver.defaults import HoldingBrowser as HoldingBrowser
from unibus.driver.defaults import PlannedTransport as PlannedTransport
from unibus.driver.defaults import SideQueueState as SideQueueState
from unibus.driver.headers import FOLDED as FOLDED
from unibus.driver.headers import Header as Header
from unibus.driver.headers import decode_headers as decode_headers
from unibus.driver.headers import due_time as due_time
from unibus.driver.headers import encode_headers as encode_headers
from unibus.driver.headers import fold_headers as fold_headers
from unibus.driver.headers import headers_size as headers_size
from unibus.driver.headers import is_route as is_route
from unibus.driver.headers import unfold_headers as unfold_headers
from unibus.driver.model import EARLY_BYTES as EARLY_BYTES
from unibus.driver.model import EARLY_LOSS as EARLY_LOSS
from unibus.driver.model import KEY_WINDOW as KEY_WINDOW
from unibus.driver.model import Delivery as Delivery
from unibus.driver.model import Destination as Destination
from unibus.driver.model import Envelope as Envelope
from unibus.driver.model import GroupSpec as GroupSpec
from unibus.driver.model import KeyAside as KeyAside
from unibus.driver.model import Resource as Resource
from unibus.driver.model import SideQueue as SideQueue
from unibus.driver.model import Stats as Stats
from unibus.driver.model import TopicSpec as TopicSpec
from unibus.driver.model import digest as digest
from unibus.driver.model import partition_for as partition_for
from unibus.driver.model import topic_of as topic_of
from unibus.driver.tables import LeasingReceiver as LeasingReceiver
from unibus.driver.tables import PagedBrowser as PagedBrowser
from unibus.driver.tables import TableTransport as TableTransport
from unibus.driver.tasks import DaemonExecutor as DaemonExecutor
from unibus.driver.tasks import Tasks as Tasks
from unibus.driver.tasks import cancel_and_wait as cancel_and_wait
from unibus.driver.tasks import gather_all as gather_all
from unibus.driver.tasks import gather_or_cancel as gather_or_cancel
from unibus.driver.tasks import spawn as spawn
from unibus.driver.tasks import uninterrupted as uninterrupted
from unibus.driver.tasks import wait_for as wait_for
from unibus.driver.transport import BlobStore as BlobStore
from unibus.driver.transport import Browser as Browser
from unibus.driver.transport import Execute as Execute
from unibus.driver.transport import Receiver as Receiver
from unibus.driver.transport import Rewindable as Rewindable
from unibus.driver.transport import SharedState as SharedState
from unibus.driver.transport import Transactional as Transactional
from unibus.driver.transport import Transport as Transport
from unibus.errors import AccessDenied as AccessDenied
from unibus.errors import BrokerError as BrokerError
from unibus.errors import Busy as Busy
from unibus.errors import ConfigError as ConfigError
from unibus.errors import Disconnected as Disconnected
from unibus.errors import NotFound as NotFound
from unibus.errors import PublishRefused as PublishRefused
from unibus.errors import PublishUnknown as PublishUnknown
from unibus.errors import TopicMismatch as TopicMismatch
from unibus.errors import UnibusError as UnibusError
from unibus.errors import Unsupported as Unsupported

if TYPE_CHECKING:
    from unibus.driver.sqlitefile import SqliteFile as SqliteFile
    from unibus.driver.sqlitefile import SqliteSchema as SqliteSchema
else:

    def __getattr__(name):
        # Python can be built without sqlite3, and the other backends must work there.
        if name in ("SqliteFile", "SqliteSchema"):
            from unibus.driver import sqlitefile

            return getattr(sqlitefile, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
