"""The client's private parts: its header code, and the tasks and socket that it fails to end.

It awaits none of its tasks. When a connection is reset with a write pending it fails halfway
through closing: no callback is made, and subscriptions live on. And it closes a socket only by
flushing it, which never ends if the server has stopped reading.

Both are found among an object's attributes, by their type. Unlike a look at the tasks' coroutines,
that works under a task factory which wraps them, as Sentry's does.
"""

import asyncio
from collections.abc import Iterable
from functools import lru_cache
from string import whitespace
from typing import Any, TypeVar

from nats.aio.client import Client
from nats.aio.subscription import Subscription
from nats.aio.transport import TcpTransport
from nats.protocol.command import hpub_cmd

T = TypeVar("T")

_END_ROUNDS, _END_SECONDS = 10, 0.05


def tasks_of(owner: Client | Subscription) -> set[asyncio.Task[Any]]:
    return set(_parts(owner, asyncio.Task))


def wants_certificate(client: Client) -> bool:
    """Whether the server's greeting, which the client keeps to itself, demanded one."""
    return any(part.get("tls_verify") for part in _parts(client, dict))


def abort_socket(client: Client) -> None:
    for transport in _parts(client, TcpTransport):
        for writer in _parts(transport, asyncio.StreamWriter):
            # One that has closed has nothing buffered, and some versions of asyncio fail on it.
            if not writer.is_closing() or _buffered(writer):
                writer.transport.abort()


async def end(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancel tasks until they have ended, since the client swallows some cancellations."""
    pending = set(tasks)
    for _ in range(_END_ROUNDS):
        for task in pending:
            task.add_done_callback(lambda task: task.cancelled() or task.exception())
        if not (pending := {task for task in pending if task.cancel()}):
            return
        await asyncio.wait(pending, timeout=_END_SECONDS)


def _buffered(writer: asyncio.StreamWriter) -> bool:
    try:
        return writer.transport.get_write_buffer_size() > 0
    except AttributeError:  # A TLS transport that has let go of its connection.
        return False


def _parts(owner: object, kind: type[T]) -> list[T]:
    return [part for part in vars(owner).values() if isinstance(part, kind)]


@lru_cache(maxsize=1024)
def _name(text: str) -> str | None:
    name = text.strip(whitespace)
    return name if name.isascii() and not any(map(str.isspace, name)) else None


class QuickClient(Client):
    """The client, with the same reading of headers. Its own looks at each character of each name,
    which is a fifth of the cost of handling a message.
    """

    async def connect(self, *args: Any, nkey: str | None = None, **options: Any) -> None:
        """The client takes a function that signs, and no public key to go with it."""
        self._public_nkey = nkey
        self._auth_configured = "signature_cb" in options
        await super().connect(*args, **options)

    async def _send_publish(
        self, subject: str, reply: str, payload: bytes, payload_size: int, headers: Any
    ) -> None:
        """Its own cleans each header in turn. Those of `wire.encode` need none of that."""
        if not headers or not "".join([*headers, *headers.values()]).isprintable():
            await super()._send_publish(subject, reply, payload, payload_size, headers)
            return
        block = "\r\n".join(["NATS/1.0", *map(": ".join, headers.items()), "\r\n"]).encode()
        await self._send_command(hpub_cmd(subject, reply, block, payload))
        if self._flush_queue is not None and self._flush_queue.empty():
            await self._flush_pending()

    @staticmethod
    def _parse_header_lines(raw: bytes) -> dict[str, str]:
        headers = {}
        for line in raw.decode(errors="replace").split("\r\n"):
            text, colon, value = line.partition(":")
            if colon and (name := _name(text)) is not None:
                headers[name] = value.strip(whitespace)
        return headers
