"""Opening and closing, counted, so that blocks can nest and repeat."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable

from unibus.errors import NotOpen
from unibus.runtime.connection import Connection

_pid = os.getpid()
"""Kept, because asking is a system call, and every publish has to know."""


def _refresh_pid() -> int:
    global _pid
    _pid = os.getpid()
    return _pid


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_refresh_pid)


class Opener:
    """Holds one connection for as long as anybody has entered."""

    def __init__(self) -> None:
        self._connection: Connection | None = None
        self._users = 0
        self._turn: tuple[int, asyncio.AbstractEventLoop, asyncio.Lock] | None = None
        self._inherited: list[Connection] = []

    @property
    def open(self) -> bool:
        return self._connection is not None

    @property
    def running(self) -> bool:
        return self._connection is not None and self._connection.running

    async def enter(self, connect: Callable[[], Awaitable[Connection]]) -> None:
        async with self._take_turn():
            if self._connection is None:
                self._connection = await connect()
            self._users += 1

    async def exit(self) -> None:
        async with self._take_turn():
            self._users = max(0, self._users - 1)
            if not self._users and (connection := self._connection) is not None:
                self._connection = None
                await connection.close()

    def current(self) -> Connection:
        """The connection, if it is open in this process and this event loop."""
        connection = self._connection
        if connection is None:
            raise NotOpen('The bus is not open. Use it inside "async with bus:", or use bus.sync.')
        if connection.loop is not asyncio.get_running_loop() or connection.pid != _pid:
            where = "event loop" if connection.pid == os.getpid() else "process, before a fork"
            raise NotOpen(f"The bus was opened in another {where}. From here, use bus.sync.")
        return connection

    def _take_turn(self) -> asyncio.Lock:
        """The lock on opening and closing, which like a connection belongs to one event loop."""
        # A server that forks from C need not run Python's fork hooks.
        pid, loop = _refresh_pid(), asyncio.get_running_loop()
        if self._turn is None or self._turn[:2] != (pid, loop):
            if (stale := self._connection) is not None:
                if stale.pid == pid and not stale.loop.is_closed():
                    raise NotOpen("This bus is open in another event loop.")
                # Kept, because collecting it could close sockets that the parent still uses.
                self._inherited.append(stale)
            self._connection, self._users = None, 0
            self._turn = pid, loop, asyncio.Lock()
        return self._turn[2]
