"""The port: everything that an adapter implements or may import.

Policy lives in the core. An adapter moves bytes: it never calls a handler, counts an attempt,
decides a retry, reconnects by itself or decides when a publish has taken too long.
"""

from typing import TYPE_CHECKING

from unibus.driver.adapter import Adapter, Capabilities
from unibus.driver.blobs import BlobStore
from unibus.driver.clock import Clock
from unibus.driver.config import Config, Options, TlsOptions, Url
from unibus.driver.deadline import Deadline, until_done
from unibus.driver.headers import FOLDED, fold_headers, headers_size, unfold_headers
from unibus.driver.model import (
    Delivery,
    Destination,
    Envelope,
    GroupSpec,
    Resource,
    Shelf,
    Stats,
    TopicSpec,
)
from unibus.driver.naming import digest, partition_for
from unibus.driver.transport import Browser, Receiver, Rewindable, Transport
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
    "FOLDED",
    "AccessDenied",
    "Adapter",
    "BlobStore",
    "BrokerError",
    "Browser",
    "Busy",
    "Capabilities",
    "Clock",
    "Config",
    "ConfigError",
    "Deadline",
    "Delivery",
    "Destination",
    "Disconnected",
    "Envelope",
    "GroupSpec",
    "NotFound",
    "Options",
    "PublishRefused",
    "PublishUnknown",
    "Receiver",
    "Resource",
    "Rewindable",
    "Shelf",
    "SqliteFile",
    "SqliteSchema",
    "Stats",
    "TlsOptions",
    "TopicMismatch",
    "TopicSpec",
    "Transport",
    "UnibusError",
    "Unsupported",
    "Url",
    "digest",
    "fold_headers",
    "headers_size",
    "partition_for",
    "unfold_headers",
    "until_done",
]
