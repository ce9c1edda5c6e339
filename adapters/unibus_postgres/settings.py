"""The options of a `postgresql://` URL."""

from typing import Any

from pydantic import Field

from unibus.driver import TlsOptions, Url


class PostgresOptions(TlsOptions):
    schema_name: str = Field(default="unibus", alias="schema", pattern=r"^[a-z_][a-z0-9_]{0,55}$")
    """Where the tables are."""

    connections: int = Field(default=3, ge=1, le=100)
    """The most connections for statements. A worker has one more, which listens."""

    history_bytes: int | None = Field(default=None, ge=0, lt=2**62)
    """How much of each topic's newest messages is kept for replay. It is stored with the topic."""

    # As in libpq, so that the URL which a provider gives out works as it is.
    sslmode: str | None = None
    sslrootcert: str | None = None
    channel_binding: str | None = None
    host: str | None = None
    application_name: str = "unibus"

    def for_libpq(self, url: Url) -> dict[str, Any]:
        """The parameters of a connection. What is left out comes from libpq's own defaults."""
        tls = self.tls or self.tls_ca or self.tls_cert or self.tls_key
        parameters = {
            "host": self.host or ",".join(host for host, _ in url.hosts),
            "port": ",".join(str(port or "") for _, port in url.hosts),
            "dbname": url.path[1:],
            "user": url.username,
            "password": url.password,
            "sslmode": self.sslmode or (tls and "verify-full"),
            "sslrootcert": self.tls_ca or self.sslrootcert or (self.tls and "system"),
            "sslcert": self.tls_cert,
            "sslkey": self.tls_key,
            "sslpassword": self.tls_key_password and self.tls_key_password.get_secret_value(),
            "channel_binding": self.channel_binding,
            "application_name": self.application_name,
            "client_encoding": "UTF8",
            "target_session_attrs": "read-write",
            "connect_timeout": 4,
            # Without these, a connection that the network dropped would keep its place for hours.
            "keepalives_idle": 10,
            "keepalives_interval": 5,
            "tcp_user_timeout": 30_000,
        }
        return {name: str(value) for name, value in parameters.items() if value}
