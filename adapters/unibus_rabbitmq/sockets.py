"""The socket under a connection, supplied through the client's `TransportFactory`."""

from __future__ import annotations

import asyncio
import ssl
from contextlib import suppress
from typing import Any

import aiormq
import pamqp.frame
from pamqp.exceptions import PAMQPException

from unibus_rabbitmq.repair import Repairer


class _Reader(asyncio.StreamReader):
    latest = b""
    repairer: Repairer | None = None

    def feed_data(self, data: Any) -> None:
        self.latest = data
        super().feed_data(data if self.repairer is None else self.repairer.feed(data))


class _Writer(asyncio.StreamWriter):
    """Joins the writes of one turn of the loop, so that a batch costs one system call."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._gathered: list[Any] = []

    def write(self, data: Any) -> None:
        if not self._gathered:
            asyncio.get_running_loop().call_soon(self._flush)
        self._gathered.append(data)

    def _flush(self) -> None:
        gathered, self._gathered = self._gathered, []
        if gathered and not self.is_closing():
            super().write(b"".join(gathered))

    async def drain(self) -> None:
        self._flush()
        await super().drain()


class Socket(aiormq.TransportFactory):
    """One TCP or TLS stream, which can be cut when the broker does not take part in closing it."""

    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None, repair: bool) -> None:
        self._host, self._port, self._tls = host, port, tls
        self._reader = _Reader()
        self._reader.repairer = Repairer() if repair else None
        self._transport: asyncio.Transport | None = None

    async def create(
        self, url: object, **kwargs: Any
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        loop = asyncio.get_running_loop()
        self._transport, protocol = await loop.create_connection(
            lambda: asyncio.StreamReaderProtocol(self._reader),
            self._host,
            self._port,
            ssl=self._tls,
        )
        return self._reader, _Writer(self._transport, protocol, self._reader, loop)

    def abort(self) -> None:
        if self._transport is not None:
            self._transport.abort()

    def refusal(self) -> str:
        """Why the broker ended the handshake.

        The client drops this text, and only it tells a forbidden virtual host from one that is
        still starting.
        """
        with suppress(PAMQPException, ValueError):
            frame = pamqp.frame.unmarshal(bytes(self._reader.latest))[2]
            if isinstance(frame, aiormq.spec.Connection.Close):
                return frame.reply_text or ""
        return ""
