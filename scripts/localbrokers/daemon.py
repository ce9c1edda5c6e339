"""A background process that owns one broker between runs of `scripts/brokers`.

It takes commands on a Unix socket, so no stored pid is ever signalled. The
working directory is the state folder, because a socket's path is limited to
about 100 bytes.
"""

import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from . import Broker, Unavailable, start


class NotRunning(RuntimeError):
    """No daemon has this broker."""


def send(name: str, command: str) -> str:
    """Have the daemon run `start`, `kill` or `stop`, and return the broker's URL."""
    with socket.socket(socket.AF_UNIX) as connection:
        try:
            connection.connect(f"{name}.sock")
            connection.sendall(f"{command}\n".encode())
            with connection.makefile() as replies:
                reply = replies.readline()
        except (FileNotFoundError, ConnectionError):
            reply = ""
    if not reply:
        raise NotRunning(f"{name} is not up; run `scripts/brokers up {name}`")
    return _decode(reply)


def launch(name: str, script: Path) -> str:
    """Start a daemon, and return the broker's URL once it is ready."""
    log = Path(f"{name}.log").absolute()
    with log.open("w") as errors:
        process = subprocess.Popen(
            [sys.executable, script, "serve", name],
            env={**os.environ, "UNIBUS_BROKERS_DIR": str(Path.cwd())},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        )
    assert process.stdout is not None
    with process.stdout:
        reply = process.stdout.readline()
    if not reply:
        raise Unavailable(f"{name} did not start; see {log}")
    return _decode(reply)


def serve(name: str) -> None:
    """The daemon's main function. Reports to `launch` on standard output."""
    path = Path(f"{name}.sock")
    try:
        broker = start(name)
    except Unavailable as error:
        os.write(1, _encode(error=str(error)))
        return
    with broker, socket.socket(socket.AF_UNIX) as listener:
        print(f"data and logs: {broker.dir}", file=sys.stderr, flush=True)
        path.unlink(missing_ok=True)
        listener.bind(str(path))
        path.chmod(0o600)
        inode = path.stat().st_ino
        listener.listen()
        listener.settimeout(1)
        # Fails, and so stops the broker, if `up` was interrupted meanwhile.
        os.write(1, _encode(url=broker.url))
        # Without its socket, as after `git clean`, nothing could ever stop this broker.
        while path.exists() and path.stat().st_ino == inode:
            with suppress(TimeoutError, ConnectionError), listener.accept()[0] as connection:
                _obey(connection, broker, path)


def _obey(connection: socket.socket, broker: Broker, path: Path) -> None:
    connection.settimeout(5)
    command = connection.recv(64).strip()
    try:
        if command == b"start":
            broker.start()
        elif command == b"kill":
            broker.kill()
        elif command == b"stop":
            broker.stop()
            path.unlink()
    except Unavailable as error:
        connection.sendall(_encode(error=str(error)))
    else:
        connection.sendall(_encode(url=broker.url))


def _encode(url: str = "", error: str = "") -> bytes:
    return json.dumps({"url": url, "error": error}).encode() + b"\n"


def _decode(line: str) -> str:
    reply = json.loads(line)
    if reply["error"]:
        raise Unavailable(reply["error"])
    return str(reply["url"])
