"""A TCP proxy that breaks connections on request."""

import asyncio
import socket
import struct
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Self

from .ports import HOST, Ports


class Proxy:
    """Forwards `port` to `target_port` on loopback, from a thread of its own.

    Every method has taken effect by the time it returns.
    """

    def __init__(self, target_port: int) -> None:
        self.target_port = target_port
        self._ports = Ports()
        self.port = self._ports.take()
        self._listener: socket.socket | None = None
        self._connections: set[asyncio.Task[None]] = set()
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="proxy", daemon=True)
        self._thread.start()
        self.accept()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def cut(self) -> None:
        """Reset the live connections. New ones are not affected."""
        self._run(self._cut())

    def refuse(self) -> None:
        """Refuse new connections. Live ones are not affected."""
        self._call(self._stop_listening)

    def accept(self) -> None:
        """Undo `refuse`."""
        self._call(self._listen)

    def stall(self) -> None:
        """Be a silent peer: hold all data and closes, on live and new connections."""
        self._call(self._flowing.clear)

    def resume(self) -> None:
        """Undo `stall` and deliver what was held."""
        self._call(self._flowing.set)

    def close(self) -> None:
        if self._loop.is_closed():
            return
        self.refuse()
        self.cut()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self._ports.release()

    def _run(self, work: Coroutine[object, object, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def _call(self, function: Callable[[], None]) -> None:
        async def call() -> None:
            function()

        self._run(call())

    def _listen(self) -> None:
        if self._listener is None:
            self._listener = socket.create_server((HOST, self.port))
            self._listener.setblocking(False)
            self._loop.add_reader(self._listener, self._admit)

    def _stop_listening(self) -> None:
        if self._listener is not None:
            self._admit()
            self._loop.remove_reader(self._listener)
            self._listener.close()
            self._listener = None

    def _admit(self) -> None:
        with suppress(BlockingIOError, ConnectionAbortedError):
            while self._listener is not None:
                task = self._loop.create_task(self._forward(self._listener.accept()[0]))
                self._connections.add(task)
                task.add_done_callback(self._connections.discard)

    async def _cut(self) -> None:
        self._admit()
        tasks = list(self._connections)
        # A task cancelled before its first step would never close its socket.
        await asyncio.sleep(0)
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _forward(self, client: socket.socket) -> None:
        with client, socket.socket() as server:
            try:
                for side in (client, server):
                    side.setblocking(False)
                    side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    _reset_on_close(side, True)
                await self._flowing.wait()
                await self._loop.sock_connect(server, (HOST, self.target_port))
                async with asyncio.TaskGroup() as group:
                    group.create_task(self._pump(client, server))
                    group.create_task(self._pump(server, client))
                for side in (client, server):
                    _reset_on_close(side, False)
            except* OSError:
                pass  # Closing passes the reset on to the other side.

    async def _pump(self, source: socket.socket, sink: socket.socket) -> None:
        try:
            while data := await self._loop.sock_recv(source, 65536):
                await self._flowing.wait()
                await self._loop.sock_sendall(sink, data)
                # Neither call yields while data keeps coming, which would starve `cut`.
                await asyncio.sleep(0)
        except OSError:
            await self._flowing.wait()
            raise
        await self._flowing.wait()
        sink.shutdown(socket.SHUT_WR)


def _reset_on_close(connection: socket.socket, on: bool) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", on, 0))
