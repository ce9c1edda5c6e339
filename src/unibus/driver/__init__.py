"""The port: everything that an adapter implements or may import.

Policy lives in the core. An adapter moves bytes: it never calls a handler, counts an attempt,
decides a retry, reconnects by itself or decides when a publish has taken too long.
"""

from typing import TYPE_CHECKING

from unibus.driver import forks  # noqa: F401
from unibus.driver.adapter import Adapter, Capabilities, Hints, Service
from unibus.driver.blobs import BlobStore
from unibus.driver.clock import Clock
from unibus.driver.config import Config, Options, TlsOptions, Url
from unibus.driver.defaults import (
    BufferedReceiver,
    HoldingBrowser,
    PlannedTransport,
    SideQueueState,
)
from unibus.driver.executor import DaemonExecutor
from unibus.driver.headers import (
    FOLDED,
    Header,
    decode_headers,
    due_time,
    encode_headers,
    fold_headers,
    headers_size,
    is_route,
    unfold_headers,
)
from unibus.driver.model import (
    EARLY_BYTES,
    EARLY_LOSS,
    KEY_WINDOW,
    Delivery,
    Destination,
    Envelope,
    GroupSpec,
    KeyAside,
    Resource,
    SideQueue,
    Stats,
    TopicSpec,
    topic_of,
)
from unibus.driver.naming import digest, partition_for
from unibus.driver.network import first_reachable, host_port, tls_failure
from unibus.driver.reporting import Notices, filter_client_logs
from unibus.driver.tasks import (
    cancel_and_wait,
    gather_all,
    gather_or_cancel,
    spawn,
    uninterrupted,
    wait_for,
)
from unibus.driver.transport import (
    Browser,
    Execute,
    Receiver,
    Rewindable,
    SharedState,
    Transactional,
    Transport,
)
from unibus.errors import (
    AccessDenied,
    BrokerError,
    Busy,
    ConfigError,
    Disconnected,
    NotFound,
    PublishRefused,
    PublishUnknown,
    TopicMismatch,
    UnibusError,
    Unsupported,
)

if TYPE_CHECKING:
    from unibus.driver.sqlitefile import SqliteFile, SqliteSchema
else:

    def __getattr__(name):
        # Python can be built without sqlite3, and the other backends must work there.
        if name in ("SqliteFile", "SqliteSchema"):
            from unibus.driver import sqlitefile

            return getattr(sqlitefile, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "EARLY_BYTES",
    "EARLY_LOSS",
    "FOLDED",
    "KEY_WINDOW",
    "AccessDenied",
    "Adapter",
    "BlobStore",
    "BrokerError",
    "Browser",
    "BufferedReceiver",
    "Busy",
    "Capabilities",
    "Clock",
    "Config",
    "ConfigError",
    "DaemonExecutor",
    "Delivery",
    "Destination",
    "Disconnected",
    "Envelope",
    "Execute",
    "GroupSpec",
    "Header",
    "Hints",
    "HoldingBrowser",
    "KeyAside",
    "NotFound",
    "Notices",
    "Options",
    "PlannedTransport",
    "PublishRefused",
    "PublishUnknown",
    "Receiver",
    "Resource",
    "Rewindable",
    "Service",
    "SharedState",
    "SideQueue",
    "SideQueueState",
    "SqliteFile",
    "SqliteSchema",
    "Stats",
    "TlsOptions",
    "TopicMismatch",
    "TopicSpec",
    "Transactional",
    "Transport",
    "UnibusError",
    "Unsupported",
    "Url",
    "cancel_and_wait",
    "decode_headers",
    "digest",
    "due_time",
    "encode_headers",
    "filter_client_logs",
    "first_reachable",
    "fold_headers",
    "gather_all",
    "gather_or_cancel",
    "headers_size",
    "host_port",
    "is_route",
    "partition_for",
    "spawn",
    "tls_failure",
    "topic_of",
    "unfold_headers",
    "uninterrupted",
    "wait_for",
]
