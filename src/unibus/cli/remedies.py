"""How to mend what `unibus doctor` finds."""

from __future__ import annotations

from unibus import (
    AccessDenied,
    Busy,
    ConfigError,
    Disconnected,
    NotFound,
    TopicMismatch,
    UnibusError,
    Unsupported,
)

_REACH = {
    "rabbitmq": "The usual ports are 5672, and 5671 with amqps://.",
    "kafka": "Every address in the brokers' advertised.listeners must be reachable from here too.",
    "nats": "The usual port is 4222, and the server needs JetStream (nats-server -js).",
    "sqs": "Check the region, and the endpoint if there is one.",
}
_LOGIN = {
    "rabbitmq": "Check the user, password and virtual host in the URL, and percent-encode them.",
    "kafka": "Check the user and password in the URL, and the SASL mechanism.",
    "nats": "Check the user and password, the token or the credentials file.",
    "sqs": "Check the AWS credentials: variables, profile or role.",
}
_RIGHTS = {
    "rabbitmq": "Give the user configure, write and read permissions (rabbitmqctl set_permissions)",
    "kafka": "Give the principal ACLs on the namespace's topics and groups (kafka-acls.sh)",
    "nats": "Let the user publish to the namespace's subjects and $JS.>, and subscribe to _INBOX.>",
    "sqs": "Allow the action that the error names in the IAM policy",
}


def remedy(check: str, error: UnibusError, backend: str) -> str:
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
    if backend == "sqlite" and check not in ("topic", "group"):
        return "Check the path, that the file and its folder can be written, and the free space."
    if isinstance(cause, AccessDenied):
        if "certificate" in str(cause).lower():
            return "Set tls_ca to the CA of the broker's certificate, and use a host name in it."
        if check == "connection":
            return _LOGIN.get(backend, "Check the credentials.")
        return (
            f"{_RIGHTS.get(backend, 'Grant the right that the error names')}. For an account that "
            "only sends and receives, set UNIBUS_PROVISION=false."
        )
    if isinstance(cause, Busy):
        return "The broker is declining work. Look for a disk or memory alarm, or a quota."
    if isinstance(cause, Disconnected) or check == "connection":
        reach = _REACH.get(backend, "")
        return f"Check that the broker runs, and the host, port and TLS in the URL. {reach}".strip()
    if isinstance(cause, NotFound):
        return 'Run "unibus declare" with an account that may provision, in this namespace.'
    return "Look in the broker's log for a limit or a missing node. If it is slow, raise --timeout."
