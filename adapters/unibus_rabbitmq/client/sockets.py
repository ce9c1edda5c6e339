"""The socket under a connection, supplied through the client's `TransportFactory`.

The client keeps its own socket to itself. This one can be cut, can have its frames repaired, and
remembers the broker's last words.
"""

import asyncio
import base64
import ssl
import struct
from contextlib import suppress
from typing import Any

import aiormq
import pamqp.decode
import pamqp.frame
from aiormq import spec
from pamqp.constants import FRAME_HEADER, FRAME_HEADER_SIZE
from pamqp.exceptions import PAMQPException
from pamqp.header import ContentHeader

from unibus_rabbitmq.wire import as_text

_UNDECODABLE = (ValueError, ArithmeticError, OSError, RecursionError)
_FIXED_SIZES = {"octet": 1, "timestamp": 8}
_CHUNK = 8 * 1024
_READS_IN_A_TURN = 100
"""About a dozen messages, however large they are."""


class PacedReader(asyncio.StreamReader):
    """Gives the client what has arrived a few messages at a time, with a turn of the loop between.

    The client makes some thirty objects for each message. Given a whole window at once, they would
    all be alive together for the garbage collector to visit, and consuming would take over a tenth
    more CPU. This relies on the client calling nothing but `readexactly` and `at_eof`.
    """

    latest = b""
    repairer: "Repairer | None" = None
    unread = 0
    """Bytes that have arrived, and are not in the chunk yet."""
    _chunk = b""
    _at = _reads = 0

    def feed_data(self, data: Any) -> None:
        self.latest = data
        if self.repairer is not None:
            data = self.repairer.feed(data)
        self.unread += len(data)
        super().feed_data(data)

    def at_eof(self) -> bool:
        return self._at == len(self._chunk) and super().at_eof()

    async def readexactly(self, n: int) -> bytes:
        if self._at + n > len(self._chunk):
            await self._refill(n)
        self._reads += 1
        start = self._at
        self._at = end = start + n
        return self._chunk[start:end]

    async def _refill(self, n: int) -> None:
        if not self.unread:
            self._reads = 0
        elif self._reads >= _READS_IN_A_TURN:
            self._reads = 0
            await asyncio.sleep(0)
        rest = self._chunk[self._at :]
        data = await self.read(_CHUNK)
        if (missing := n - len(rest) - len(data)) > 0:
            data += await super().readexactly(missing)
        self.unread -= len(data)
        self._chunk, self._at = rest + data, 0


class Socket(aiormq.TransportFactory):
    """One TCP or TLS stream, which can be cut when the broker does not take part in closing it."""

    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None, repair: bool) -> None:
        self._host, self._port, self._tls = host, port, tls
        self._reader = PacedReader()
        self._reader.repairer = Repairer() if repair else None
        self._transport: asyncio.Transport | None = None

    async def create(
        self, url: object, **kwargs: Any
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        loop = asyncio.get_running_loop()
        protocol = asyncio.StreamReaderProtocol(self._reader)
        self._transport, _ = await loop.create_connection(
            lambda: protocol, self._host, self._port, ssl=self._tls
        )
        return self._reader, asyncio.StreamWriter(self._transport, protocol, self._reader, loop)

    @property
    def unread(self) -> bool:
        """Whether more has arrived than the client has read."""
        return self._reader.unread >= _CHUNK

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


class Repairer:
    """Passes on whole frames, with their content headers made decodable.

    A binary correlation id, or a timestamp in nanoseconds, makes the client drop the connection,
    and the broker then delivers the same message again. After that has happened once, frames pass
    through here, and such a property arrives as Base64 in a header `amqp-raw-NAME`.
    """

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes) -> bytes:
        pending, frames = self._pending, []
        pending += data
        while len(pending) >= FRAME_HEADER_SIZE:
            kind, channel, size = struct.unpack_from(">BHI", pending)
            end = FRAME_HEADER_SIZE + size + 1
            if len(pending) < end:
                break
            frame = bytes(pending[:end])
            del pending[:end]
            frames.append(_repaired(frame, channel) if kind == FRAME_HEADER else frame)
        return b"".join(frames)


def _repaired(frame: bytes, channel: int) -> bytes:
    body_size, flags = struct.unpack_from(">4xQH", frame, FRAME_HEADER_SIZE)
    rest = frame[FRAME_HEADER_SIZE + 14 : -1]
    good: dict[str, Any] = {}
    raw: dict[str, str] = {}
    for name in spec.Basic.Properties.attributes():
        if not flags & spec.Basic.Properties.flags[name]:
            continue
        kind = spec.Basic.Properties.amqp_type(name)
        prefix = {"shortstr": 1, "table": 4}.get(kind, 0)
        end = _FIXED_SIZES.get(kind) or prefix + int.from_bytes(rest[:prefix])
        field, rest = rest[:end], rest[end:]
        try:
            good[name] = pamqp.decode.by_type(field, kind)[1]
        except _UNDECODABLE:
            raw[f"amqp-raw-{name.replace('_', '-')}"] = base64.b64encode(field[prefix:]).decode()
    if not raw:
        return frame
    properties = spec.Basic.Properties()
    for name, value in good.items():
        setattr(properties, name, value)
    properties.timestamp = None  # Never read, and not every one that decodes encodes again.
    properties.headers = {
        name: value if isinstance(value, int) else as_text(value)
        for name, value in (good.get("headers", {}) | raw).items()
    }
    return pamqp.frame.marshal(ContentHeader(0, body_size, properties), channel)
