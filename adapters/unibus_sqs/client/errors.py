"""Turns AWS's error codes and boto3's exceptions into the port's errors."""

import re
from collections.abc import Mapping
from typing import Any

from botocore import exceptions as boto

from unibus.driver import UnibusError
from unibus.errors import AccessDenied, BrokerError, Busy, ConfigError, Disconnected, NotFound


class BadCredentials(AccessDenied):
    """AWS does not accept the credentials at all, as opposed to lacking a permission."""


class Invalid(BrokerError):
    """AWS understood the request and refused it. Sending it again cannot help."""


class DeletedRecently(Busy):
    """A queue's name is not free yet."""


class Exists(Invalid):
    """The resource is there already, with other settings."""


class ServerFault(Disconnected):
    """AWS failed, perhaps after doing the work. It is an outage, for the core to ride out."""


_CREDENTIALS = (
    "AuthFailure",
    "ExpiredToken",
    "IncompleteSignature",
    "InvalidAccessKeyId",
    "InvalidClientTokenId",
    "InvalidSecurity",
    "InvalidSignature",
    "InvalidToken",
    "MissingAuthenticationToken",
    "RequestExpired",
    "SignatureDoesNotMatch",
    "UnrecognizedClient",
)
_MISSING = ("NoSuchKey", "NonExistentQueue", "QueueDoesNotExist", "NotFound", "ResourceNotFound")
_DENIED = ("AccessDenied", "AuthorizationError", "NotAuthorized", "OptInRequired")
_BUSY = ("SlowDown", "OverLimit", "ConcurrentAccess", "RequestLimitExceeded", "TooManyRequests")
_EXISTS = ("QueueAlreadyExists", "QueueNameExists")


def from_code(code: str, text: str, sender_fault: bool, what: str, key: str = "") -> BrokerError:
    """The error for an answer to a request, or to one entry of a batch."""
    name = code.removeprefix("AWS.SimpleQueueService.").removesuffix("Exception")
    if name in _CREDENTIALS:
        # AWS's own text can quote the signed request, and with it the session token.
        return BadCredentials(
            f"AWS rejected the access key {key} ({code}). Check the credentials and the clock."
        )
    if name == "QueueDeletedRecently":
        return DeletedRecently(
            f"{what}: a queue of this name was deleted less than 60 seconds ago, and SQS does not "
            "allow the name to be used again until then."
        )
    # What answers for AWS, such as a proxy, may send a whole page.
    detail = f"{what}: {code}: {' '.join(text.split())[:600]}"
    if name in _MISSING:
        return NotFound(detail)
    if "Throttl" in name or name in _BUSY:
        return Busy(detail)
    if name in _DENIED or name.upper().startswith("KMS"):
        return AccessDenied(detail)
    if name in _EXISTS or "already exists" in text:
        return Exists(detail)
    return Invalid(detail) if sender_fault else ServerFault(detail)


def entry_error(entry: Mapping[str, Any], what: str) -> BrokerError:
    """The error for one of a batch response's `Failed` entries."""
    return from_code(entry["Code"], entry.get("Message") or "", entry["SenderFault"], what)


# botocore gives a connection that broke during the handshake the same class as a bad certificate.
_UNTRUSTED = re.compile("CERTIFICATE|UNKNOWN_CA|doesn't match")
_UNREACHABLE = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError, OSError)
_NO_CREDENTIALS = (
    boto.NoCredentialsError,
    boto.PartialCredentialsError,
    boto.CredentialRetrievalError,
    boto.SSOError,
    boto.TokenRetrievalError,
)


def translate(error: Exception, what: str, key: str) -> UnibusError:
    """The error for an exception of boto3. `key` is the access key's id, which is no secret."""
    if isinstance(error, UnibusError):
        return error
    if isinstance(error, boto.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        fields = error.response.get("Error", {})
        code = {408: "RequestTimeout", 429: "TooManyRequests"}.get(status, str(status))
        if not (fields.get("Code") or "0").isdigit():
            code = fields["Code"]
        elif status in (401, 403):
            code = "AccessDenied"
        # An answer with no code is that of something in between, which may answer better later.
        from_aws = not code.isdigit() or status == 413
        refused = from_aws and status < 500 and not code.startswith("RequestTimeout")
        return from_code(code, fields.get("Message") or "", refused, what, key)
    if isinstance(error, _NO_CREDENTIALS):
        # The text is left out: it can hold whatever a credential process printed.
        return BadCredentials(
            f"The AWS credential chain gave no credentials ({type(error).__name__}). Set "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or check the profile or the role."
        )
    if isinstance(error, boto.ProfileNotFound | boto.ConfigParseError):
        return ConfigError(f"The AWS configuration is not usable: {error}")
    if isinstance(error, boto.SSLError) and _UNTRUSTED.search(str(error)):
        return BadCredentials(f"{what}: {error}. The option tls_ca names a private CA.")
    if isinstance(error, boto.ProxyConnectionError):
        return Disconnected(f"{what}: cannot connect to the HTTP proxy.")
    if isinstance(error, _UNREACHABLE):
        return Disconnected(f"{what}: {error}")
    return BrokerError(f"{what}: {type(error).__name__}: {error}")
