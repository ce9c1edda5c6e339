"""The one place where the client's exceptions and the server's error codes are translated."""

from __future__ import annotations

import re
import ssl
from typing import Any, TypeAlias

import nats.errors

from unibus.driver import (
    AccessDenied,
    BrokerError,
    Busy,
    ConfigError,
    Disconnected,
    NotFound,
    PublishRefused,
    UnibusError,
)

Json: TypeAlias = dict[str, Any]

CLIENT_ERRORS = (nats.errors.Error, OSError)

MISSING = (10014, 10059, 10149)
"""No such consumer or stream."""
EXISTS = (10013, 10058, 10148)
"""A consumer or a stream has this name and other settings."""
NO_MESSAGE = (10037, 10043)
NO_PEERS = 10005
NOT_CLUSTERED = 10074
DUPLICATE_IN_PROGRESS = 10158

_VIOLATION = re.compile(r'permissions violation for (publish|subscription) to "(.*?)"', re.I)


def of_connecting(error: Exception, address: str, who: str) -> UnibusError:
    where = f"NATS at {address}"
    text = str(error).lower()
    if isinstance(error, ssl.SSLCertVerificationError):
        return AccessDenied(
            f"The certificate of {where} is not trusted: {error.verify_message} "
            "Check the host name, or give its CA as the option tls_ca."
        )
    if isinstance(error, ssl.SSLError) and "alert" in text:
        return AccessDenied(
            f"{where} refused the TLS handshake ({error.reason}). Check tls_cert and tls_key."
        )
    if isinstance(error, nats.errors.SecureConnWantedError):
        return AccessDenied(f"{where} does not offer TLS, which the options ask for.")
    if "authorization violation" in text or re.search("authentication (expired|revoked)", text):
        return AccessDenied(f"{where} rejected {who}. Check the credentials.")
    return Disconnected(f"Cannot connect to {where}: {str(error) or 'no answer'}")


def of_connection(error: BaseException | None, address: str) -> Disconnected:
    reason = f": {error}" if error and str(error) else "."
    return Disconnected(f"The connection to NATS at {address} is closed{reason}")


def violation(error: Exception) -> tuple[str, str] | None:
    """The action and the subject that the server forbade, both in lower case."""
    match = _VIOLATION.search(str(error))
    return (match[1].lower(), match[2].lower()) if match else None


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
    if code(answer) == DUPLICATE_IN_PROGRESS:
        return BrokerError(text)
    if error.get("code") in (429, 503):
        return Busy(text)
    return PublishRefused(text) if error.get("code") == 400 else BrokerError(text)
