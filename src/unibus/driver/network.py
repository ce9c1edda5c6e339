"""Reaching a broker: choosing among its hosts, and explaining a failed TLS handshake."""

import ssl
from collections.abc import Awaitable, Callable
from typing import TypeVar

from unibus.errors import AccessDenied, Disconnected

H = TypeVar("H")
T = TypeVar("T")

_TLS_REJECTIONS = ("CERTIFICATE", "UNKNOWN_CA", "HANDSHAKE_FAILURE")


def host_port(host: str, port: int | None) -> str:
    """An address as URLs spell it, with an IPv6 host in brackets."""
    return (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "")


async def first_reachable(hosts: list[H], connect: Callable[[H], Awaitable[T]]) -> T:
    """Try each host once, until one does not raise `Disconnected`.

    Reorders `hosts` for the next call: the one that answered comes first, and those that failed,
    or were being tried when this was cancelled, come last.
    """
    failures = []
    for host in list(hosts):
        hosts.sort(key=lambda other: other == host)
        try:
            connection = await connect(host)
        except Disconnected as error:
            failures.append(str(error))
        else:
            hosts.sort(key=lambda other: other != host)
            return connection
    raise Disconnected("; ".join(sorted(failures)))


def tls_failure(error: BaseException | None, where: str) -> AccessDenied | None:
    """What to raise if certificates caused an error. `where` is like "Kafka at host:9092"."""
    while error is not None:
        if isinstance(error, ssl.SSLCertVerificationError):
            return AccessDenied(
                f"The certificate of {where} is not trusted: {error.verify_message} "
                "(give a private CA as tls_ca, and use a host name that the certificate lists)."
            )
        if isinstance(error, ssl.SSLError) and any(word in str(error) for word in _TLS_REJECTIONS):
            return AccessDenied(
                f"{where} refused the TLS handshake ({error.reason}). "
                "Check the client certificate in tls_cert and tls_key."
            )
        error = error.__cause__
    return None
