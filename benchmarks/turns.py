"""Trials that take turns, so that figures which are compared are measured moments apart.

A shared machine changes its speed by a quarter every few seconds. So the processes of a heat are
alive together, and only one at a time may work. Before each stretch a trial says which place in
the programme it has reached, and the one that is furthest behind goes next.
"""

import asyncio
import json
import socket
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TextIO

TURN_TIMEOUT = 120


class Turns:
    """A trial's side, on the socket that is its standard input."""

    def __init__(self) -> None:
        self._socket = socket.socket(fileno=0)
        self._socket.setblocking(False)

    async def take(self, *place: int) -> None:
        """End the present turn, and wait for the next. The loop runs on, for the heartbeats."""
        loop = asyncio.get_running_loop()
        await loop.sock_sendall(self._socket, f"{json.dumps(place)}\n".encode())
        if not await loop.sock_recv(self._socket, 1):
            raise SystemExit("The benchmark has ended.")


def run_heat(commands: Sequence[tuple[list[str], dict[str, str]]], cwd: Path) -> list[bool]:
    """Run commands, each with its environment, and say of each whether it succeeded."""
    with ExitStack() as stack:
        processes, lines = [], []
        for command, environment in commands:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                # FastStream logs two lines for each message.
                process = subprocess.Popen(
                    command, cwd=cwd, env=environment, stdin=theirs, stdout=subprocess.DEVNULL
                )
                stack.enter_context(process)
                stack.callback(process.kill)
                ours.settimeout(TURN_TIMEOUT)
                lines.append(stack.enter_context(ours.makefile("rw")))
            processes.append(process)
        places = {index: _place(line, processes[index]) for index, line in enumerate(lines)}
        while waiting := [(place, index) for index, place in places.items() if place is not None]:
            _, index = min(waiting)
            with suppress(OSError):
                print(file=lines[index], flush=True)
            places[index] = _place(lines[index], processes[index])
        return [process.returncode == 0 for process in processes]


def _place(line: TextIO, process: subprocess.Popen[bytes]) -> list[int] | None:
    """Wait until a trial wants its next turn. None if it has ended, or had to be ended."""
    try:
        if text := line.readline():
            return json.loads(text)
        process.wait(TURN_TIMEOUT)
    except (OSError, subprocess.TimeoutExpired):
        process.kill()
        process.wait()
    return None
