"""A worker in another process, which a case can signal or kill."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from collections import deque
from typing import Any

from unibus.testing.contract.history import History, Run

KILL = getattr(signal, "SIGKILL", signal.SIGTERM)
"""On Windows, SIGTERM ends a process at once, and becomes its exit code."""


class Process:
    """The parent's side of `child.py`."""

    def __init__(self, history: History, number: int) -> None:
        self.number = number
        self.reports: dict[str, Any] = {}
        self.exit_code: int | None = None
        """Set once the process has ended and all that it wrote has been read."""
        self._history = history
        self._output: deque[str] = deque(maxlen=5)
        self._process: asyncio.subprocess.Process | None = None
        self._reader: asyncio.Task[None] | None = None

    async def start(self, **plan: Any) -> None:
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "unibus.testing.contract.child"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            limit=2**24,
            start_new_session=True,  # Ctrl-C is for the parent, which then cleans up.
        )
        self._reader = asyncio.create_task(self._read(self._process))
        # Not in the arguments, where any user of the machine could read the URL's password.
        self._tell(json.dumps(plan, default=os.fspath))

    def open_gate(self) -> None:
        """Let the handlers that were told to wait go on, and later ones not wait."""
        self._tell("open")

    def signal(self, number: int) -> None:
        # Not Process.send_signal, which polls and so can take the exit code away from asyncio.
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._process.pid, number)

    async def kill(self) -> None:
        self.signal(KILL)
        if self._reader:
            await asyncio.shield(self._reader)

    def _tell(self, line: str) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.write(f"{line}\n".encode())

    async def _read(self, process: asyncio.subprocess.Process) -> None:
        running: dict[int, Run] = {}
        while process.stdout and (line := (await process.stdout.readline())):
            text, marker, event = line.decode(errors="replace").rstrip().partition("\x01")
            if text:
                self._output.append(text)
            match json.loads(event) if marker else None:
                case ["start", number, when, id, attempt, key]:
                    running[number] = Run(id, attempt, key, self.number, when)
                    self._history.runs.append(running[number])
                case ["end", number, when, outcome]:
                    run = running.pop(number)
                    run.ended, run.outcome = when, outcome
                case ["report", name, value]:
                    self.reports[name] = value
        code = await process.wait()
        if process.stdin:
            process.stdin.close()
        for run in running.values():
            # The moment of death is unknown, and a successor may have started before now.
            run.ended, run.outcome = run.started, "killed"
        self.exit_code = code

    def __str__(self) -> str:
        state = "is running" if self.exit_code is None else f"exited with {self.exit_code}"
        output = "".join(f"\n  {line[:200]}" for line in self._output)
        return f"Process {self.number} {state}.{output}"
