"""The options of a `nats://` URL."""

from pathlib import Path
from typing import Literal

from pydantic import ByteSize, Field, SecretStr

from unibus.driver import TlsOptions


class NatsOptions(TlsOptions):
    """A user name and password go in the URL itself."""

    tls_first: bool = False
    """Begin with the TLS handshake, for a server that has `handshake_first`."""

    token: SecretStr | None = None
    nkey_seed: SecretStr | None = None
    credentials: Path | None = None
    """A `.creds` file. It is read again for each connection."""

    replicas: int | None = Field(default=None, ge=1, le=5)
    """For new streams. By default three, or as many as a smaller cluster has."""

    storage: Literal["file", "memory"] = "file"
    """For new topics. Retries and dead letters are always on disk."""

    max_bytes: ByteSize | None = Field(default=None, ge=64 * 1024, lt=2**63)
    """The size limit of each new stream, such as "1GiB". Some accounts require one."""

    group_max_bytes: ByteSize | None = Field(default=None, ge=64 * 1024, lt=2**63)
    """In place of `max_bytes`, for a group's streams of retries and of dead letters."""

    domain: str | None = Field(default=None, pattern=r"^[^\s.*>]+$")
    """The JetStream domain, when it is reached through a leaf node."""

    inbox_prefix: str = Field(default="_INBOX", pattern=r"^[^\s.*>]+(\.[^\s.*>]+)*$")

    max_payload: int | None = Field(default=None, ge=32 * 1024)
    """An account's limit, if lower than the server's. The client does not learn it by itself."""
