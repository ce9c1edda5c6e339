"""Logging in, a connection that never reconnects by itself, and its channels."""

from __future__ import annotations

import asyncio
import ssl
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeAlias
from urllib.parse import quote, urlencode

import aiormq

from unibus.driver import Resource, UnibusError
from unibus.driver.config import Config, filter_client_logs, first_reachable, host_port, tls_failure
from unibus.driver.tasks import Tasks, cancel_and_wait, gather_all, spawn, uninterrupted
from unibus.errors import AccessDenied, BrokerError, ConfigError, Disconnected, NotFound
from unibus_rabbitmq.client.errors import Peer, keeps_log_record, translating
from unibus_rabbitmq.client.sockets import Socket
from unibus_rabbitmq.settings import RabbitOptions, addresses

CONNECT_TIMEOUT = 4.0
CLOSE_TIMEOUT = 0.7
POOL_SIZE = 64
# The client's `close` returns ahead of some tasks of its own, which it gives no handle on. With
# the socket gone they wait for nothing but each other.
_TURNS_TO_END = 16

ALARM_POLL = 0.25

_Publish: TypeAlias = Coroutine[Any, Any, Any]


class _Client(aiormq.Connection):
    # With a full write queue the client skips its answer to a channel error, and later writes
    # publishes on the closed channel, which costs the connection. The core bounds what is queued.
    FRAME_BUFFER_SIZE = 0


class AmqpConnection:
    def __init__(
        self, url: str, socket: Socket, peer: Peer, on_closed: Callable[[AmqpConnection], None]
    ) -> None:
        self.client = _Client(url, transport_factory=socket)
        self.peer = peer
        self.socket = socket
        self._on_closed = on_closed
        self._idle: dict[bool, list[aiormq.Channel]] = {False: [], True: []}
        self._slots = asyncio.Semaphore(POOL_SIZE)
        self._tasks = Tasks()
        self._number = 0
        self._opening: asyncio.Task[BaseException | None] | None = None
        self._closing: asyncio.Task[None] | None = None

    async def open(self) -> BaseException | None:
        """Return why the handshake failed, if it did. The connection has been closed then."""
        # In a task, because a cancelled client closes a silent TLS stream for half a minute.
        self._opening = opening = spawn(self._handshake())
        error: BaseException | None = ConnectionAbortedError()
        try:
            await asyncio.wait([opening], timeout=CONNECT_TIMEOUT)
            if self._closing is None:
                error = opening.result() if opening.done() else TimeoutError()
        finally:
            if error:
                await uninterrupted(self.close())
        return error

    async def _handshake(self) -> BaseException | None:
        with translating(self.peer):
            try:
                await self.client.connect()
            except (Exception, asyncio.CancelledError) as error:
                return error
        return None

    @property
    def alive(self) -> bool:
        return self._closing is None and self.client.is_opened

    @property
    def blocked(self) -> bool:
        """Whether the broker has stopped reading from this connection because of an alarm."""
        # The client says so only by making this wait.
        ready = self.client.ready()
        try:
            ready.send(None)
        except StopIteration:
            return False
        ready.close()
        return self.alive

    @property
    def frame_max(self) -> int:
        return self.client.connection_tune.frame_max

    async def channel(self, *, confirms: bool = False) -> aiormq.Channel:
        """Open a channel, which the caller must `discard`."""
        if not self.alive:
            raise Disconnected(f"{self.peer}: the connection is closed")
        # The client's own numbering can pass the broker's limit, and can reuse a number before the
        # broker has heard that it is free.
        limit = self.client.connection_tune.channel_max or 65535
        if len(self.client.channels) >= limit:
            raise BrokerError(
                f"{self.peer} allows {limit} channels on a connection, and "
                "each partition needs one. Raise its channel_max."
            )
        self._number = self._number % limit + 1
        while self._number in self.client.channels:
            self._number = self._number % limit + 1
        with translating(self.peer):
            channel = await self.client.channel(
                self._number, publisher_confirms=confirms, frame_buffer_size=0
            )
        assert isinstance(channel, aiormq.Channel)
        return channel

    def discard(self, channel: aiormq.Channel) -> None:
        """Close a channel without waiting for a broker that may be silent."""
        if self.alive and not channel.is_closed:
            self.start_task(partial(self.close_channel, channel))

    def start_task(
        self, work: Callable[[], Coroutine[Any, Any, None]]
    ) -> asyncio.Task[None] | None:
        """Run something in the background, at the longest until the connection closes."""
        if self._closing is not None:
            return None
        return self._tasks.spawn(work())

    async def close_channel(self, channel: aiormq.Channel) -> None:
        with suppress(UnibusError), translating(self.peer):
            await channel.close(aiormq.ChannelClosed(None, None))

    async def lend(self, *, confirms: bool) -> aiormq.Channel:
        """A channel for the caller alone, since any error or cancellation closes it."""
        idle = self._idle[confirms]
        await self._slots.acquire()
        try:
            while idle:
                channel = idle.pop()
                # The client frees the number when the broker's close arrives, but sets `is_closed`
                # some turns after it has answered. A publish in between would cost the connection.
                if not channel.is_closed and self.client.channels.get(channel.number) is channel:
                    return channel
            return await self.channel(confirms=confirms)
        except BaseException:
            self._slots.release()
            raise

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

    async def look(self, queue: str) -> tuple[int, int]:
        """A queue's ready messages and active consumers, or zeros if it is slow to answer."""
        async with self.borrow() as channel:
            found = await channel.queue_declare(queue, passive=True)
        return found.message_count or 0, found.consumer_count or 0

    async def count(self, queue: str) -> int:
        return (await self.look(queue))[0]

    async def consumers(self, queue: str) -> int:
        return (await self.look(queue))[1]

    async def delete(self, *queues: str, exchanges: Iterable[str] = ()) -> None:
        async with self.borrow() as channel:
            for exchange in exchanges:
                await channel.exchange_delete(exchange)
            for queue in queues:
                await channel.queue_delete(queue)

    async def bind(self, bindings: Iterable[Resource]) -> None:
        async with self.borrow() as channel:
            for binding in bindings:
                settings = binding.settings
                to_queue = settings["destination_type"] == "queue"
                bind = channel.queue_bind if to_queue else channel.exchange_bind
                route = settings["destination"], settings["source"], settings["routing_key"]
                await bind(*route, arguments=settings["arguments"])

    async def has_queue(self, queue: str) -> bool:
        with suppress(NotFound):
            await self.count(queue)
            return True
        return False

    async def has_exchange(self, exchange: str) -> bool:
        with suppress(NotFound):
            async with self.borrow() as channel:
                await channel.exchange_declare(exchange, passive=True)
            return True
        return False

    async def close(self) -> None:
        """Return once the socket and every task are gone. If cancelled, the closing goes on."""
        if self._closing is None:
            self._closing = spawn(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        if not self.client.is_opened:
            self.socket.abort()
        # The client waits for the broker's answer, and for a TLS stream's end, for much longer.
        timer = asyncio.get_running_loop().call_later(CLOSE_TIMEOUT, self.socket.abort)
        try:
            await cancel_and_wait([self._opening])
            with suppress(UnibusError), translating(self.peer):
                await self.client.close(aiormq.AMQPConnectionError("the connection is closed"))
        finally:
            timer.cancel()
            self.socket.abort()
        await cancel_and_wait(self._tasks)
        for _ in range(_TURNS_TO_END):
            await asyncio.sleep(0)
        self._on_closed(self)


async def confirms(connection: AmqpConnection, calls: list[_Publish]) -> list[BaseException | None]:
    """Run the publishes, and return how each ended. Gives up if an alarm begins."""
    loop = asyncio.get_running_loop()
    timer: asyncio.TimerHandle

    # The client has no callback for an alarm, and a publish would just wait until it is over.
    def look_for_alarm() -> None:
        nonlocal timer
        if connection.blocked:
            alarm.reschedule(loop.time())
        else:
            timer = loop.call_later(ALARM_POLL, look_for_alarm)

    timer = loop.call_later(ALARM_POLL, look_for_alarm)
    try:
        async with asyncio.timeout(None) as alarm:
            with translating(connection.peer) as block:
                if len(calls) != 1:
                    return await _in_tasks(calls)
                try:
                    await calls[0]
                except (Exception, asyncio.CancelledError) as error:
                    if block.cancelled:
                        raise
                    return [error]
                return [None]
    except TimeoutError:
        # Not Busy: the broker will read these messages when the alarm ends.
        raise BrokerError(connection.peer.blocked()) from None
    finally:
        timer.cancel()


async def _in_tasks(calls: list[_Publish]) -> list[BaseException | None]:
    loop = asyncio.get_running_loop()
    # The client has no publish that returns before its confirm, so each needs a task.
    tasks = [asyncio.Task(call, loop=loop) for call in calls]
    try:
        # The last is usually confirmed last, so a batch shares one wait.
        for task in reversed(tasks):
            if not task.done():
                await asyncio.wait([task])
    except BaseException:
        await cancel_and_wait(tasks)
        for task in tasks:
            if task.done() and not task.cancelled():
                task.exception()  # Or asyncio would log that nobody looked at it.
        raise
    return [asyncio.CancelledError() if task.cancelled() else task.exception() for task in tasks]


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
        filter_client_logs("aiormq", keeps_log_record)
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
        if error := await connection.open():
            raise self._explain(error, peer, socket.refusal())
        return connection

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
        reason = reply or str(error) or "the connection was closed"
        return tls_failure(error, str(peer)) or Disconnected(f"{peer}: {reason}")

    def _on_closed(self, closing: asyncio.Future[object]) -> None:
        error = None if closing.cancelled() else closing.exception()
        if isinstance(error, aiormq.InvalidFrameError | OverflowError | RecursionError):
            self._repair = True
