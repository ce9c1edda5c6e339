"""A connection that never reconnects by itself, and its channels."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import aiormq

from unibus.driver import (
    BrokerError,
    Disconnected,
    NotFound,
    Resource,
    UnibusError,
    cancel_and_wait,
    spawn,
    uninterrupted,
)
from unibus_rabbitmq.client.calls import translating
from unibus_rabbitmq.client.sockets import Socket
from unibus_rabbitmq.errors import Peer

CONNECT_TIMEOUT = 4.0
CLOSE_TIMEOUT = 0.7
POOL_SIZE = 64
# The client's `close` returns ahead of some tasks of its own, which it gives no handle on. With
# the socket gone they wait for nothing but each other.
_TURNS_TO_END = 16


class HandshakeFailed(Exception):
    def __init__(self, cause: BaseException) -> None:
        self.cause = cause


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
        self._socket = socket
        self._on_closed = on_closed
        self._idle: dict[bool, list[aiormq.Channel]] = {False: [], True: []}
        self._slots = asyncio.Semaphore(POOL_SIZE)
        self._tasks: set[asyncio.Task[None]] = set()
        self._number = 0
        self._opening: asyncio.Task[BaseException | None] | None = None
        self._closing: asyncio.Task[None] | None = None

    async def open(self) -> None:
        """Raises `HandshakeFailed`. A connection that did not open has been closed."""
        # In a task, because a cancelled client closes a silent TLS stream for half a minute.
        self._opening = opening = spawn(self._handshake())
        try:
            await asyncio.wait([opening], timeout=CONNECT_TIMEOUT)
            if self._closing is not None:
                raise HandshakeFailed(ConnectionAbortedError())
            if error := opening.result() if opening.done() else TimeoutError():
                raise HandshakeFailed(error)
        except BaseException:
            await uninterrupted(self.close())
            raise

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

    @property
    def unread(self) -> bool:
        """Whether more has arrived than the client has read."""
        return self._socket.unread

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
        task = spawn(work())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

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
        return not channel.is_closed and self.client.channels.get(channel.number) is channel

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
            self._socket.abort()
        # The client waits for the broker's answer, and for a TLS stream's end, for much longer.
        timer = asyncio.get_running_loop().call_later(CLOSE_TIMEOUT, self._socket.abort)
        try:
            await cancel_and_wait([self._opening])
            with suppress(UnibusError), translating(self.peer):
                await self.client.close(aiormq.AMQPConnectionError("the connection is closed"))
        finally:
            timer.cancel()
            self._socket.abort()
        await cancel_and_wait(self._tasks)
        for _ in range(_TURNS_TO_END):
            await asyncio.sleep(0)
        self._on_closed(self)
