"""Loopback ports that stay reserved while nothing listens on them."""

import fcntl
import os
import random
import socket
from contextlib import suppress
from pathlib import Path

from .install import Unavailable

HOST = "127.0.0.1"

# Not TMPDIR: every process on the machine has to look in the same place.
_LOCKS = Path("/tmp/unibus-ports")


def _candidates() -> list[int]:
    """Ports that the kernel never gives to an outgoing connection, shuffled."""
    try:
        low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
    except OSError:
        low, high = 32768, 65535
    usual = range(20000, 24000)
    ports = [port for port in usual if not low <= port <= high]
    ports = ports or [*range(1024, low), *range(high + 1, 65536)] or list(usual)
    # The global generator may be seeded alike in every test process.
    random.Random().shuffle(ports)
    return ports


def _claim(port: int) -> int:
    lock = os.open(_LOCKS / str(port), os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o644)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with socket.socket() as trial:
            trial.bind((HOST, port))
    except OSError:
        os.close(lock)
        raise
    return lock


class Ports:
    """Reservations that last until `release`, or until this process ends."""

    def __init__(self) -> None:
        self._locks: list[int] = []
        self._untried = _candidates()
        with suppress(FileExistsError):
            _LOCKS.mkdir()
            _LOCKS.chmod(0o1777)

    def take(self) -> int:
        while self._untried:
            port = self._untried.pop()
            with suppress(OSError):
                self._locks.append(_claim(port))
                return port
        raise Unavailable(f"no loopback port could be reserved; check that {_LOCKS} is writable")

    def release(self) -> None:
        while self._locks:
            os.close(self._locks.pop())
