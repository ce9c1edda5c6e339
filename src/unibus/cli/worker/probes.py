"""Liveness and readiness over HTTP.

Served on the worker's own event loop, so a loop that is stuck fails both.
"""

import asyncio
import contextlib
import json
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from http import HTTPStatus
from typing import TypeAlias

from unibus import Health
from unibus.cli.output import CommandError
from unibus.driver.tasks import Tasks, cancel_and_wait

Check: TypeAlias = Callable[[str], Awaitable[Health]]
"""Gives the answer to "/livez" or "/readyz"."""

_REQUEST_TIMEOUT = 15.0


@contextlib.asynccontextmanager
async def serving(check: Check, where: tuple[str, int] | socket.socket) -> AsyncIterator[str]:
    """Answer until the block ends. Yields a line that says where."""
    requests = Tasks()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        requests.spawn(_serve(check, reader, writer))

    host, port = where if isinstance(where, tuple) else where.getsockname()
    try:
        if isinstance(where, tuple):
            server = await asyncio.start_server(accept, host, port)
        else:
            server = await asyncio.start_server(accept, sock=where)
    except OSError as error:
        raise CommandError(f"Cannot serve health on {host}:{port}: {error.strerror}.") from None
    try:
        address = f"http://{host}:{server.sockets[0].getsockname()[1]}"
        yield f"Health: {address}/livez and {address}/readyz"
    finally:
        server.close()
        await cancel_and_wait(list(requests))


async def ask(address: tuple[str, int], path: str) -> Health:
    """Another process's answer. Raises `OSError` or `ValueError` if it has gone."""
    reader, writer = await asyncio.open_connection(*address, limit=2**24)
    with contextlib.closing(writer):
        writer.write(f"GET {path} HTTP/1.1\r\n\r\n".encode())
        while (await reader.readline()).strip():
            pass
        # Not to the end: a child that a handler forks meanwhile keeps the connection open.
        said = json.loads(await reader.readline())
    return Health(said["reasons"], said["warnings"])


async def _serve(check: Check, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    # A client that hangs up, stalls or does not speak HTTP is not the worker's trouble.
    with contextlib.closing(writer), contextlib.suppress(OSError, ValueError):
        async with asyncio.timeout(_REQUEST_TIMEOUT):
            method, target, _ = (await reader.readline()).decode().split()
            while (await reader.readline()).strip():
                pass
            if (path := target.partition("?")[0]) in ("/livez", "/readyz"):
                health = await check(path)
                status = HTTPStatus.OK if health.ok else HTTPStatus.SERVICE_UNAVAILABLE
            else:
                status = HTTPStatus.NOT_FOUND
                health = Health({"path": "Ask for /livez or /readyz."})
            said = {"reasons": dict(health.reasons), "warnings": dict(health.warnings)}
            body = json.dumps({"ok": health.ok, **said}) + "\n"
            writer.write(
                f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: application/json\r\n"
                f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
                f"{'' if method == 'HEAD' else body}".encode()
            )
            await writer.drain()
