"""What a transport is built from (URL, options, clock, notices), and reaching a URL's hosts."""

import asyncio
import logging
import re
import ssl
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeVar
from urllib.parse import unquote

from pydantic import BaseModel, ConfigDict, SecretStr

from unibus.driver.model import GroupSpec, TopicSpec
from unibus.errors import AccessDenied, ConfigError, Disconnected

_URL = re.compile(
    r"(?P<scheme>[a-z][a-z0-9+.-]*)://(?P<authority>[^/?]*)(?P<path>[^?]*)(?:\?(?P<query>.*))?",
    re.IGNORECASE | re.DOTALL,
)
_HOST = re.compile(r"(?:\[(?P<v6>[0-9a-fA-F:.]+)\]|(?P<name>[\w.-]+))(?::(?P<port>[0-9]{1,5}))?")
_ENCODE_HINT = "Percent-encode any / ? @ or , in the user name and password."
H = TypeVar("H")
T = TypeVar("T")

_TLS_REJECTIONS = ("CERTIFICATE", "UNKNOWN_CA", "HANDSHAKE_FAILURE")


class Notices:
    """For what is no failure of a call, yet must not go unseen. Call it on the event loop.

    The core gives each transport one that logs, counts and shows in `health().warnings`. This
    base class ignores everything.
    """

    def warn(self, about: TopicSpec | GroupSpec | None, cause: str, text: str) -> None:
        """Say that something deserves a look, until `clear`. None is the connection.

        `cause` is a fixed word that tells this warning from others. Repeating it logs nothing.
        """

    def clear(self, about: TopicSpec | GroupSpec | None, cause: str) -> None:
        """End a warning, if there is one."""

    def lost(self, group: GroupSpec, count: int | None, reason: str) -> None:
        """Say, once, that the broker removed messages before the group had handled them."""


def filter_client_logs(package: str, keep: Callable[[logging.LogRecord], bool]) -> None:
    """Have every logger of an imported client library ask `keep`. Safe to repeat; call at open.

    `keep` must pass the records of the application's own use of that library.
    """
    # A logger's filter does not apply to the records of its children.
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if isinstance(logger, logging.Logger) and name.partition(".")[0] == package:
            logger.addFilter(keep)


class Clock:
    """The time that backoffs are measured in. Tests of applications replace it to skip them."""

    def now(self) -> float:
        """Seconds since the epoch."""
        return time.time()

    async def sleep_until(self, when: float) -> None:
        """Return once `now()` has reached `when`, and never sooner."""
        while (remaining := when - self.now()) > 0:
            await asyncio.sleep(remaining)

    def monotonic(self) -> float:
        """For lengths of time, which setting the wall clock must not change."""
        return time.monotonic()

    async def sleep(self, seconds: float) -> None:
        """Return once `monotonic()` has grown by so much, and never sooner."""
        end = self.monotonic() + seconds
        while (remaining := end - self.monotonic()) > 0:
            await asyncio.sleep(remaining)


@dataclass(frozen=True)
class Url:
    """A broker URL. Its `str` and `repr` leave out the credentials and the query."""

    scheme: str
    hosts: tuple[tuple[str, int | None], ...] = ()
    path: str = ""
    """Percent-decoded, with its leading slash."""
    username: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)
    query: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `scheme://[user[:password]@]host[:port][,host[:port]...][/path][?query]`."""
        # No error here quotes the text: when it is malformed, any part may be the password.
        match = _URL.fullmatch(text)
        if match is None:
            raise ConfigError(
                'The URL must start with a scheme, as in "amqp://localhost" or "sqlite:///bus.db".'
            )
        userinfo, at, hosts = match["authority"].rpartition("@")
        pairs = [pair.partition("=") for pair in (match["query"] or "").split("&") if pair]
        after_hosts = match["path"] + "".join(name for name, _, _ in pairs)
        if match["authority"] and "@" in after_hosts:
            raise ConfigError(f"The URL has an @ after its host. {_ENCODE_HINT}")
        username, colon, password = userinfo.partition(":")
        return cls(
            scheme=match["scheme"].lower(),
            hosts=tuple(_host(host.strip()) for host in hosts.split(",") if host.strip()),
            path=unquote(match["path"]),
            username=unquote(username) if at else None,
            password=unquote(password) if colon else None,
            query={unquote(name).strip(): unquote(value).strip() for name, _, value in pairs},
        )

    def addresses(self, default_port: int) -> list[tuple[str, int]]:
        """The hosts with their ports; localhost if the URL names none."""
        return [(host, port or default_port) for host, port in self.hosts or [("localhost", None)]]

    def __str__(self) -> str:
        hosts = ",".join(host_port(*host) for host in self.hosts)
        return f"{self.scheme}://{hosts}{self.path}"


def _host(text: str) -> tuple[str, int | None]:
    match = _HOST.fullmatch(text)
    port = int(match["port"]) if match and match["port"] else None
    if match is None or (port is not None and not 0 < port < 65536):
        raise ConfigError(
            f"The URL's hosts must be HOST or HOST:PORT, separated by commas. {_ENCODE_HINT}"
        )
    return match["v6"] or match["name"], port


class Options(BaseModel):
    """Base of an adapter's options. Give each secret the type `SecretStr`."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, hide_input_in_errors=True, coerce_numbers_to_str=True
    )


class TlsOptions(Options):
    """The TLS options, named alike on every broker. Any of the files turns TLS on."""

    tls: bool = False
    tls_ca: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_key_password: SecretStr | None = None

    def ssl_context(self, *, required: bool = False) -> ssl.SSLContext | None:
        """A context that verifies the server's certificate and name, or None without TLS."""
        if not (required or self.tls or self.tls_ca or self.tls_cert or self.tls_key):
            return None
        if self.tls_key and not self.tls_cert:
            raise ConfigError("The option tls_key needs tls_cert as well.")
        option = f"tls_ca ({self.tls_ca})"
        try:
            context = ssl.create_default_context(cafile=self.tls_ca)
            if self.tls_cert:
                option = f"tls_cert ({self.tls_cert}) with tls_key ({self.tls_key})"
                # With no password OpenSSL would prompt for one, and a worker would hang.
                secret = self.tls_key_password
                password = secret.get_secret_value() if secret else ""
                context.load_cert_chain(self.tls_cert, self.tls_key, password)
        except OSError as error:
            raise ConfigError(f"Cannot load {option}: {error}") from None
        return context


OptionsT = TypeVar("OptionsT", bound=Options)


@dataclass(frozen=True, kw_only=True)
class Config:
    """Everything that a transport is told."""

    url: Url
    namespace: str
    """Never empty. Part of every resource's name."""
    options: Options
    provision: bool = True
    """If false, create and change nothing, and need only the rights to send and receive."""
    resources: Mapping[str, str] = field(default_factory=dict)
    clock: Clock = field(default_factory=Clock)
    notices: Notices = field(default_factory=Notices)

    def options_as(self, model: type[OptionsT]) -> OptionsT:
        """The options, typed as the adapter's own model."""
        assert isinstance(self.options, model)
        return self.options

    def resource(self, topic: str, group: str | None = None) -> str | None:
        """The existing resource that the user bound a topic or a group to, if any.

        An adapter uses it as it is: it never creates, reconfigures or deletes it.
        """
        return self.resources.get(topic if group is None else f"{topic}/{group}")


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
