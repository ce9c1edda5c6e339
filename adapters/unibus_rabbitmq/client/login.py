"""Choosing a host and logging in."""

import asyncio
import ssl
from functools import partial
from urllib.parse import quote, urlencode

import aiormq

from unibus.driver import (
    AccessDenied,
    Config,
    ConfigError,
    Disconnected,
    UnibusError,
    first_reachable,
    gather_all,
    host_port,
    tls_failure,
)
from unibus_rabbitmq.client.calls import quiet_logs
from unibus_rabbitmq.client.connection import AmqpConnection, HandshakeFailed
from unibus_rabbitmq.client.sockets import Socket
from unibus_rabbitmq.errors import Peer
from unibus_rabbitmq.settings import RabbitOptions, addresses


class Dialer:
    """Opens connections to the first of the URL's hosts that answers, and owns them all."""

    def __init__(self, config: Config) -> None:
        url = config.url
        self._options = options = config.options_as(RabbitOptions)
        self._amqps = url.scheme == "amqps"
        self._addresses = addresses(config)
        self._tls: ssl.SSLContext | None = None
        self._repair = False
        self._connections: set[AmqpConnection] = set()
        if options.auth == "external" and not options.tls_cert:
            raise ConfigError("The option auth=external needs a client certificate: set tls_cert.")
        username = url.username or "guest"
        self._user = f'the user "{username}"'
        if options.auth == "external":
            self._user = f"the user named by {options.tls_cert}"
        login = f"{quote(username, safe='')}:{quote(url.password or 'guest', safe='')}"
        # The host here is never dialled: `Socket` has the real one.
        self._url = f"amqp://{login}@broker/{quote(url.path[1:], safe='')}"
        self._name = f"{options.connection_name} {config.namespace}"

    async def prepare(self) -> None:
        """Read the TLS files again, so that the next connection uses a renewed certificate."""
        quiet_logs()
        self._tls = await asyncio.to_thread(self._options.ssl_context, required=self._amqps)

    def demote(self, connection: AmqpConnection) -> None:
        """Try this connection's host last."""
        self._addresses.sort(key=lambda address: host_port(*address) == connection.peer.address)

    async def connect(self, purpose: str, heartbeat: int) -> AmqpConnection:
        name = f"{self._name} {purpose}"
        query = {"heartbeat": heartbeat, "auth": self._options.auth, "name": name}
        url = f"{self._url}?{urlencode(query)}"
        return await first_reachable(self._addresses, partial(self._connect, url))

    async def close(self) -> None:
        """Close every connection, also one that is being opened or closed."""
        await gather_all([connection.close() for connection in self._connections])

    async def _connect(self, url: str, address: tuple[str, int]) -> AmqpConnection:
        peer, socket = Peer(host_port(*address)), Socket(*address, self._tls, self._repair)
        connection = AmqpConnection(url, socket, peer, self._connections.discard)
        self._connections.add(connection)
        connection.client.closing.add_done_callback(self._on_closed)
        try:
            await connection.open()
        except HandshakeFailed as failure:
            error = self._explain(failure.cause, peer, socket.refusal())
        else:
            return connection
        raise error

    def _explain(self, error: BaseException, peer: Peer, reply: str) -> UnibusError:
        """`reply` is the text with which the broker ended the handshake, if it did."""
        if isinstance(error, aiormq.ProbableAuthenticationError):
            return AccessDenied(f"{peer} rejected the credentials of {self._user}.")
        if isinstance(error, aiormq.AuthenticationError):
            offered = error.args[0]
            return AccessDenied(f"{peer} only offers {offered} logins. Check the option auth.")
        if reply.startswith("NOT_ALLOWED") and "limit" not in reply.rpartition("'")[2]:
            return AccessDenied(f"{peer} does not admit {self._user}: {reply}")
        if isinstance(error, TimeoutError):
            return Disconnected(f"{peer} does not answer.")
        return tls_failure(error, str(peer)) or Disconnected(
            f"{peer}: {reply or str(error) or 'the connection was closed'}"
        )

    def _on_closed(self, closing: asyncio.Future[object]) -> None:
        error = None if closing.cancelled() else closing.exception()
        if isinstance(error, aiormq.InvalidFrameError | OverflowError | RecursionError):
            self._repair = True
