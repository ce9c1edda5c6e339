"""Turns AWS's error codes into the port's errors."""

from collections.abc import Awaitable, Callable, Coroutine, Mapping
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from unibus.driver import AccessDenied, BrokerError, Busy, Disconnected, NotFound

P = ParamSpec("P")
T = TypeVar("T")


class BadCredentials(AccessDenied):
    """AWS does not accept the credentials at all, as opposed to lacking a permission."""


class Invalid(BrokerError):
    """AWS understood the request and refused it. Sending it again cannot help."""


class DeletedRecently(Busy):
    """A queue's name is not free yet."""


class Exists(Invalid):
    """The resource is there already, with other settings."""


class ServerFault(BrokerError):
    """AWS failed, perhaps after doing the work."""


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


def repeatable(call: Callable[P, Awaitable[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """For a port method that is safe to repeat: a fault of AWS is an outage, to be ridden out."""

    @wraps(call)
    async def method(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return await call(*args, **kwargs)
        except ServerFault as fault:
            raise Disconnected(str(fault)) from None

    return method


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
