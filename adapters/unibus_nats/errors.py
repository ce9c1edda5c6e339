"""The JetStream API's error codes, translated."""

from typing import Any, TypeAlias

from unibus.driver import UnibusError
from unibus.errors import AccessDenied, BrokerError, Busy, ConfigError, NotFound, PublishRefused

Json: TypeAlias = dict[str, Any]

MISSING = (10014, 10059, 10149)
"""No such consumer or stream."""
EXISTS = (10013, 10058, 10148)
"""A consumer or a stream has this name and other settings."""
NO_MESSAGE = (10037, 10043)
WRONG_SEQUENCE = (10071, 10164)
"""A conditional publish met a newer message."""
ACCOUNT_FULL = 10002
NO_PEERS = 10005
LIMIT_REQUIRED = 10113
NO_TIER = 10120
NOT_CLUSTERED = 10074
DUPLICATE_IN_PROGRESS = 10158


class Full(Busy):
    """A stream or its account has no room."""


def denied(who: str, action: str, subject: str) -> AccessDenied:
    return AccessDenied(f'NATS does not let {who} {action} to "{subject}". Grant that permission.')


def code(answer: Json) -> int | None:
    """The error code in an answer of the JetStream API, if it is an error."""
    return int(answer["error"].get("err_code", 0)) if "error" in answer else None


def checked(answer: Json, what: str) -> Json:
    """Return an answer of the JetStream API, or raise its error. `what` names the resource."""
    if "error" not in answer:
        return answer
    error = answer["error"]
    text = f"NATS, {what}: {error.get('description')} (error {code(answer)})."
    if code(answer) in MISSING:
        raise NotFound(text)
    if error.get("code") in (429, 503) or code(answer) == NO_PEERS:
        raise Busy(text)
    raise ConfigError(text) if error.get("code") == 400 else BrokerError(text)


def of_publish(answer: Json, stream: str) -> UnibusError:
    error = answer["error"]
    text = f'NATS, stream "{stream}": {error.get("description")} (error {code(answer)}).'
    if code(answer) == ACCOUNT_FULL:
        return Full(f"{text} Delete a topic, purge dead letters, or raise the account's limit.")
    if "maximum bytes" in error.get("description", ""):
        return Full(f"{text} It is full: handle or purge its messages, or raise its max_bytes.")
    if code(answer) == DUPLICATE_IN_PROGRESS:
        return BrokerError(text)
    if error.get("code") in (429, 503):
        return Busy(text)
    return PublishRefused(text) if error.get("code") == 400 else BrokerError(text)
