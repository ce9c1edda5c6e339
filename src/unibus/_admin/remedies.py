"""How to mend what the doctor finds."""

from __future__ import annotations

from unibus.driver import Hints
from unibus.errors import (
    AccessDenied,
    Busy,
    ConfigError,
    Disconnected,
    NotFound,
    TopicMismatch,
    UnibusError,
    Unsupported,
)


def remedy(check: str, error: UnibusError, hints: Hints) -> str:
    """What to do about a failed check."""
    # A publish error wraps the broker's own.
    cause = error.__cause__ if isinstance(error.__cause__, UnibusError) else error
    if isinstance(cause, Unsupported):
        return "Drop that option, or use a backend that has it."
    if isinstance(cause, TopicMismatch):
        return "Give the Topic the broker's ordered, partitions and durable, or a new name."
    if check == "settings" or isinstance(cause, ConfigError):
        return (
            "Correct it where it is set: an option, the code, a UNIBUS_* variable or unibus.toml."
        )
    if hints.storage and check not in ("topic", "group"):
        return hints.storage
    if isinstance(cause, AccessDenied):
        if "certificate" in str(cause).lower():
            return "Set tls_ca to the CA of the broker's certificate, and use a host name in it."
        if check == "connection":
            return hints.login
        return (
            f"{hints.rights.rstrip('.')}. For an account that "
            "only sends and receives, set UNIBUS_PROVISION=false."
        )
    if isinstance(cause, Busy):
        return "The broker is declining work. Look for a disk or memory alarm, or a quota."
    if isinstance(cause, Disconnected) or check == "connection":
        general = "Check that the broker runs, and the host, port and TLS in the URL."
        return f"{general} {hints.reach}".strip()
    if isinstance(cause, NotFound):
        return 'Run "unibus declare" with an account that may provision, in this namespace.'
    return "Look in the broker's log for a limit or a missing node. If it is slow, raise --timeout."
