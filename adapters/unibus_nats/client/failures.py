"""The client's exceptions, translated. It gives the server's refusals only as text."""

import re

import nats.errors

from unibus.driver import AccessDenied, Disconnected, UnibusError, tls_failure

CLIENT_ERRORS = (nats.errors.Error, OSError)

_VIOLATION = re.compile(r'permissions violation for (publish|subscription) to "(.*?)"', re.I)


def of_connecting(error: Exception, address: str, who: str) -> UnibusError:
    where = f"NATS at {address}"
    text = str(error).lower()
    if denied := tls_failure(error, where):
        return denied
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
