"""Connections that never reconnect by themselves, and their channels."""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import asynccontextmanager, suppress
from typing import TypeVar
from urllib.parse import quote, urlencode

import aiormq

from unibus.driver import (
    BrokerError,
    Config,
    ConfigError,
    Disconnected,
    NotFound,
    UnibusError,
)
from unibus_rabbitmq.errors import Peer, translate_connect, translating
from unibus_rabbitmq.names import TopicNames
from unibus_rabbitmq.settings import RabbitOptions
from unibus_rabbitmq.sockets import Socket

T = TypeVar("T")

CONNECT_TIMEOUT = 4.0
CLOSE_TIMEOUT = 0.7
POOL_SIZE = 64


async def together(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Run the calls at once, let all of them end, and raise the first failure."""
    results = []
    for result in await asyncio.gather(*calls, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results


class _Connection(aiormq.Connection):
    # With a full write queue the client skips its answer to a channel error, and later writes
    # publishes on the closed channel, which costs the connection. The core bounds what is queued.
    FRAME_BUFFER_SIZE = 0


class Link:
    """One connection."""

    def __init__(self, connection: aiormq.Connection, socket: Socket, peer: Peer) -> None:
        self.connection = connection
        self.peer = peer
        self._socket = socket
        self._idle: dict[bool, list[aiormq.Channel]] = {False: [], True: []}
        self._slots = asyncio.Semaphore(POOL_SIZE)
        self._closers: set[asyncio.Task[None]] = set()
        self._number = 0
        self._closed = False

    @property
    def alive(self) -> bool:
        return not self._closed and self.connection.is_opened

    @property
    def blocked(self) -> bool:
        """Whether the broker has stopped reading from this connection because of an alarm."""
        # The client says so only by making this wait.
        ready = self.connection.ready()
        try:
            ready.send(None)
        except StopIteration:
            return False
        ready.close()
        return self.alive

    @property
    def unread(self) -> bool:
        """Whether more has arrived than the client has read."""
        return self._socket.unread

    async def channel(self, *, confirms: bool = False) -> aiormq.Channel:
        """Open a channel, which the caller must `discard`."""
        if not self.alive:
            raise Disconnected(f"RabbitMQ at {self.peer.address}: the connection is closed")
        # The client's own numbering can pass the broker's limit, and can reuse a number before the
        # broker has heard that it is free.
        limit = self.connection.connection_tune.channel_max or 65535
        if len(self.connection.channels) >= limit:
            raise BrokerError(
                f"RabbitMQ at {self.peer.address} allows {limit} channels on a connection, and "
                "each partition needs one. Raise its channel_max."
            )
        self._number = self._number % limit + 1
        while self._number in self.connection.channels:
            self._number = self._number % limit + 1
        with translating(self.peer):
            channel = await self.connection.channel(
                self._number, publisher_confirms=confirms, frame_buffer_size=0
            )
        assert isinstance(channel, aiormq.Channel)
        return channel

    def discard(self, channel: aiormq.Channel) -> None:
        """Close a channel without waiting for a broker that may be silent."""
        if self.alive and not channel.is_closed:
            task = asyncio.create_task(self.close_channel(channel))
            self._closers.add(task)
            task.add_done_callback(self._closers.discard)

    async def close_channel(self, channel: aiormq.Channel) -> None:
        with suppress(UnibusError), translating(self.peer):
            await channel.close(aiormq.ChannelClosed(None, None))

    async def lend(self, *, confirms: bool) -> aiormq.Channel:
        """A channel for the caller alone, since any error or cancellation closes it."""
        idle = self._idle[confirms]
        await self._slots.acquire()
        try:
            while idle and not self._is_open(idle[-1]):
                idle.pop()
            return idle.pop() if idle else await self.channel(confirms=confirms)
        except BaseException:
            self._slots.release()
            raise

    def _is_open(self, channel: aiormq.Channel) -> bool:
        # The client frees the number when the broker's close arrives, but sets `is_closed` some
        # turns of the loop after it has answered. A publish in between would cost the connection.
        return not channel.is_closed and self.connection.channels.get(channel.number) is channel

    def take_back(self, channel: aiormq.Channel, *, sound: bool) -> None:
        self._slots.release()
        if sound:
            self._idle[channel.publisher_confirms].append(channel)
        else:
            self.discard(channel)

    @asynccontextmanager
    async def borrow(self) -> AsyncIterator[aiormq.Channel]:
        """`lend` and `take_back` a channel without confirms, translating the client's errors."""
        channel, sound = await self.lend(confirms=False), False
        try:
            with translating(self.peer):
                yield channel
            sound = True
        finally:
            self.take_back(channel, sound=sound)

    async def ping(self) -> None:
        """A round trip that needs no permission."""
        async with self.borrow() as channel:
            await channel.basic_qos(prefetch_count=1)

    async def count(self, queue: str) -> int:
        """The messages that are ready in a queue. Raises NotFound."""
        async with self.borrow() as channel:
            return (await channel.queue_declare(queue, passive=True)).message_count or 0

    async def bind(self, topic: TopicNames, queue: str, partition: int | None) -> None:
        async with self.borrow() as channel:
            for key in topic.keys(partition):
                await channel.queue_bind(
                    queue, topic.exchange, key, arguments=topic.binding_arguments
                )

    async def has_queue(self, queue: str) -> bool:
        try:
            await self.count(queue)
        except NotFound:
            return False
        return True

    async def has_exchange(self, exchange: str) -> bool:
        try:
            async with self.borrow() as channel:
                await channel.exchange_declare(exchange, passive=True)
        except NotFound:
            return False
        return True

    async def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        timer = asyncio.get_running_loop().call_later(CLOSE_TIMEOUT, self._socket.abort)
        try:
            with suppress(UnibusError), translating(self.peer):
                await self.connection.close(aiormq.AMQPConnectionError("the connection is closed"))
        finally:
            timer.cancel()
            self._socket.abort()
            for task in self._closers:
                task.cancel()
            await asyncio.gather(*self._closers, return_exceptions=True)


class Dialer:
    """Opens connections to the first of the URL's hosts that answers."""

    def __init__(self, config: Config) -> None:
        url = config.url
        self._options = options = config.options_as(RabbitOptions)
        self._amqps = url.scheme == "amqps"
        secure = self._amqps or options.tls or options.tls_ca or options.tls_cert
        self._addresses = url.addresses(5671 if secure else 5672)
        self._tls: ssl.SSLContext | None = None
        self._repair = False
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

    async def load_tls(self) -> None:
        """Read the files again, so that a renewed certificate is used from the next connection."""
        self._tls = await asyncio.to_thread(self._options.ssl_context, required=self._amqps)

    def demote(self, link: Link) -> None:
        """Try this link's host last."""
        self._addresses.sort(key=lambda address: _address(*address) == link.peer.address)

    async def connect(self, purpose: str, heartbeat: int) -> Link:
        failures = []
        for host, port in list(self._addresses):
            try:
                link = await self._connect(host, port, purpose, heartbeat)
            except Disconnected as error:
                failures.append(str(error))
            else:
                self._addresses.sort(key=lambda address: address != (host, port))
                return link
        raise Disconnected("; ".join(sorted(failures)))

    async def _connect(self, host: str, port: int, purpose: str, heartbeat: int) -> Link:
        query = {
            "heartbeat": heartbeat,
            "auth": self._options.auth,
            "name": f"{self._name} {purpose}",
        }
        peer, socket = Peer(_address(host, port)), Socket(host, port, self._tls, self._repair)
        with translating(peer):
            connection = _Connection(f"{self._url}?{urlencode(query)}", transport_factory=socket)
            # Closing a silent TLS stream takes half a minute, so cut it before cancelling.
            attempt = asyncio.ensure_future(connection.connect())
            try:
                await asyncio.wait([attempt], timeout=CONNECT_TIMEOUT)
                if not attempt.done():
                    raise TimeoutError
                attempt.result()
            except BaseException as error:
                socket.abort()
                attempt.cancel()
                await asyncio.gather(attempt, return_exceptions=True)
                await connection.close()
                if isinstance(error, Exception):
                    raise translate_connect(error, peer, self._user, socket.refusal()) from None
                raise
        connection.closing.add_done_callback(self._on_closed)
        return Link(connection, socket, peer)

    def _on_closed(self, closing: asyncio.Future[object]) -> None:
        error = None if closing.cancelled() else closing.exception()
        if isinstance(error, aiormq.InvalidFrameError | OverflowError | RecursionError):
            self._repair = True


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
